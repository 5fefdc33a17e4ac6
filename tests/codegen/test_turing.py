"""sm_75 lacks instructions that every other target has, and must give the same values."""

import re

import numpy as np
import pytest
from support import apply, assert_equal, poison, whole, wide
from support.strides import strided
from tiledsl.kernels.products import gemm

import tiledsl as tile
from tiledsl.codegen import toolchain


@pytest.fixture(params=["sim", "cuda"], autouse=True)
def turing(request, monkeypatch):
    """The simulator knows every target's instructions, so ptxas has to see the code too."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    monkeypatch.setenv("TILEDSL_DEVICE", request.param)
    monkeypatch.setenv("TILEDSL_TARGET", "sm_75")
    to_ptx = toolchain.to_ptx

    def checked(text, target):
        ptx = to_ptx(text, target)
        assert toolchain.assemble(ptx, target).cubin
        return ptx

    monkeypatch.setattr(toolchain, "to_ptx", checked)


@pytest.mark.parametrize(
    ("dtype", "strides"),
    [
        (tile.f16, ("dense", "dense")),
        (tile.f16, ("shifted", "transposed")),
        (tile.f8e4m3, ("dense", "transposed")),
        (tile.i8, ("dense", "transposed")),
        (tile.u8, ("padded", "dense")),
        (tile.bf16, ("transposed", "padded")),
        (tile.tf32, ("dense", "dense")),
    ],
    ids=str,
)
def test_products(dtype, strides):
    x, y = map(strided, (whole((40, 80), dtype), whole((80, 28), dtype, 1)), strides)
    total, tiles = tile.f32 if dtype.is_float else tile.i32, [(48, 96), (96, 32)]

    def multiply(a, b):
        return a.astype(dtype) @ b.astype(dtype)

    out = apply(multiply, x, y, shape=(40, 28), dtype=total, piece=(48, 32), tiles=tiles)
    assert_equal(out, wide(x) @ wide(y))


def test_a_loop_copies_in_vectors_and_says_why_it_has_one_stage():
    x, y, z = whole((60, 72), tile.f16), whole((72, 64), tile.f16, 1), poison((60, 64))
    kernel, arguments = gemm.options(stages=3), (tile.partition(z, (64, 64)), x, y, 32)
    assert_equal(kernel(*arguments), wide(x) @ wide(y))
    compiled = kernel.compile(*arguments)
    assert set(re.findall(r"ld\.global\S+|cp\.async|m16n8k\d+", compiled.ptx)) == {
        "ld.global.nc.v4.b32",
        "m16n8k8",
    }
    assert "sm_75 has no asynchronous copies" in " ".join(compiled.explain().split())


def test_an_fma_of_bf16_rounds_once():
    """Each product is a tie, which a term too small for f32 or f64 to keep must break."""
    rows = [(17, 17, 2**-100, 290), (17, 17, -(2**-100), 288), (17, 19, -(2**-100), 322)]
    rows += [(17, 17, 0, 288), (2**100, 2**28, -(2**127), 2**127), (1, np.nan, 1, np.nan)]
    *operands, expected = np.array(rows, np.float64).T.astype(tile.bf16.numpy, order="C")
    assert_equal(apply(tile.fma, *operands), expected)


def test_casts_to_bf16_round_to_even_and_keep_nan():
    x = np.float32([257, 259, 257.01, -3.4e38, 1e-40, np.inf, 0, 0])
    x.view(np.uint32)[-2:] = 0x7F800001, 0xFFFFFFFF
    with np.errstate(invalid="ignore"):
        assert_equal(apply(lambda t: t, x, dtype=tile.bf16), x.astype(tile.bf16.numpy))


@pytest.mark.parametrize("dtype", [tile.f16, tile.bf16, tile.f32], ids=str)
def test_minimum_and_maximum_pass_nan_on(dtype):
    a, b = np.array([[1, np.nan, 3, -np.inf], [2, 0, np.nan, 4]], dtype.numpy)
    out = apply(lambda s, t: tile.maximum(s, t) + 8 * tile.minimum(s, t), a, b)
    assert_equal(out, [10, np.nan, np.nan, -np.inf])
