"""Every host function compiles for every target at any strides, and its usual tiles fit whole."""

import re

import numpy as np
import pytest
from support.strides import STRIDES, strided

import tiledsl as tile
from tiledsl import kernels as K
from tiledsl.codegen.targets import TARGETS
from tiledsl.codegen.toolchain import find_ptxas

ONE_OF_EACH_SIZE = ["sm_75", "sm_89", "sm_90a"]


@pytest.fixture
def compiled(target, cpu, monkeypatch):
    """The kernels that host functions would have launched."""
    kernels = []

    def only_compile(kernel, *arguments):
        kernels.append(kernel.compile(*arguments))
        assert kernels[-1]._launch_info.shared_bytes <= TARGETS[target].shared_bytes
        return getattr(arguments[0], "array", None)

    monkeypatch.setenv("TILEDSL_TARGET", target)
    monkeypatch.setattr(tile.Kernel, "__call__", only_compile)
    return kernels


def fit_whole(kernels):
    return [
        k.name
        for k in kernels
        if not any("whole tiles" in r.missed for r in k._compilation.remarks)
    ]


def blank(*shape, dtype=tile.i32):
    return np.zeros(shape, dtype.numpy)


@pytest.mark.parametrize("target", ONE_OF_EACH_SIZE)
@pytest.mark.parametrize("dtype", [tile.f16, tile.f32], ids=str)
@pytest.mark.parametrize("depth", [128, 256])
def test_attention(compiled, depth, dtype):
    x = blank(1, 16, 257, depth, dtype=dtype)
    y, lse = K.attention(x, x, x, return_lse=True)
    K.attention_backward(y, x, x, x, y, lse)
    K.varlen_attention(*[x[0].swapaxes(0, 1)] * 3, blank(2))
    K.paged_attention(x[:, :, 0], x[:, :1], x[:, :1], blank(1, 1), blank(1))
    assert len(fit_whole(compiled)) == 6


@pytest.mark.skipif(not find_ptxas(), reason="needs ptxas")
def test_registers_leave_room_for_one_wave_of_paged_attention():
    q, pages = tile.spec((32, 32, 128), tile.bf16), tile.spec((8192, 8, 16, 128), tile.bf16)
    call = q, pages, pages, tile.spec((32, 256), tile.i32), tile.spec(32, tile.i64)
    variants = tile.precompile(K.paged_attention, [call], target="sm_90a")
    (kernel,) = [each for each in variants if each.name == "paged_attention"]
    assert re.search(r"Occupancy +10 blocks", kernel.explain())


@pytest.mark.parametrize("target", TARGETS)
def test_attention_backward_with_a_transposed_gradient(compiled):
    x = blank(1, 2, 256, 128, dtype=tile.bf16)
    K.attention_backward(strided(x, "transposed"), x, x, x, x, blank(1, 2, 256, dtype=tile.f32))
    assert len(compiled) == 2


@pytest.mark.parametrize("target", ["sm_75"])
@pytest.mark.parametrize(("strides", "depth"), list(zip(STRIDES, [198, 256, 128, 177, 96])))
def test_attention_backward_at_any_strides(compiled, strides, depth):
    x = blank(1, 2, 200, depth, dtype=tile.f16)
    odd = strided(x, strides)
    K.attention_backward(odd, x, odd, x, odd, blank(1, 2, 200, dtype=tile.f32), causal=True)
    assert len(compiled) == 2


@pytest.mark.parametrize("target", ONE_OF_EACH_SIZE)
@pytest.mark.parametrize("dtype", [tile.bf16, tile.f32, tile.tf32, tile.f8e4m3], ids=str)
@pytest.mark.parametrize("sides", [(32, 16384), (512, 2048), (4096, 2048)], ids=str)
def test_matmul(compiled, sides, dtype):
    a, b = (blank(side, 1008, dtype=dtype) for side in sides)
    K.matmul(a, b.T, bias=blank(*sides, dtype=tile.f32), tf32=dtype is tile.tf32)
    assert fit_whole(compiled) in (["fused_gemm"], ["partial_gemm", "merge_products"])


@pytest.mark.parametrize("target", ONE_OF_EACH_SIZE)
@pytest.mark.parametrize("dtype", [tile.f16, tile.f32], ids=str)
def test_grouped_and_int4_matmul(compiled, dtype):
    a = blank(4096, 512, dtype=dtype)
    K.grouped_matmul(a, a.T[None], blank(2))
    K.int4_matmul(a, blank(512, 64), a[:512, :4])
    assert fit_whole(compiled) == ["grouped_gemm", "int4_gemm"]
