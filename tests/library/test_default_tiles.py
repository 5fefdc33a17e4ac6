"""The largest default tiles fit shared memory. sm_89 has the least, and Hopper has its own."""

import numpy as np
import pytest

import tiledsl as tile
from tiledsl import kernels as K


@pytest.fixture(params=["sm_89", "sm_90a"])
def compiled(request, cpu, monkeypatch):
    """The names of the kernels that host functions would have launched."""
    names = []

    def only_compile(kernel, *arguments):
        names.append(kernel.compile(*arguments, target=request.param).name)
        return getattr(arguments[0], "array", None)

    monkeypatch.setenv("TILEDSL_TARGET", request.param)
    monkeypatch.setattr(tile.Kernel, "__call__", only_compile)
    return names


def blank(*shape, dtype=tile.i32):
    return np.zeros(shape, dtype.numpy)


@pytest.mark.parametrize("dtype", [tile.bf16, tile.f32], ids=str)
@pytest.mark.parametrize("depth", [128, 256])
def test_attention(compiled, depth, dtype):
    x = blank(1, 16, 257, depth, dtype=dtype)
    y, lse = K.attention(x, x, x, return_lse=True)
    K.attention_backward(y, x, x, x, y, lse)
    K.varlen_attention(*[x[0].swapaxes(0, 1)] * 3, blank(2))
    K.paged_attention(x[:, :, 0], x[:, :1], x[:, :1], blank(1, 1), blank(1))
    assert len(compiled) == 6


@pytest.mark.parametrize("dtype", [tile.bf16, tile.f32, tile.tf32, tile.f8e4m3], ids=str)
@pytest.mark.parametrize("sides", [(32, 16384), (512, 2048), (4096, 2048)], ids=str)
def test_matmul(compiled, sides, dtype):
    a, b = (blank(side, 1008, dtype=dtype) for side in sides)
    K.matmul(a, b.T, bias=blank(*sides, dtype=tile.f32), tf32=dtype is tile.tf32)
    assert compiled in (["fused_gemm"], ["partial_gemm", "merge_products"])


@pytest.mark.parametrize("dtype", [tile.bf16, tile.f32], ids=str)
def test_grouped_and_int4_matmul(compiled, dtype):
    a = blank(4096, 512, dtype=dtype)
    K.grouped_matmul(a, a.T[None], blank(2))
    K.int4_matmul(a, blank(512, 64), a[:512, :4])
    assert compiled == ["grouped_gemm", "int4_gemm"]
