"""`K.quantize` and `K.scaled_matmul`."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support import assert_equal, normal, poison, wide
from support.blackwell import block_scaled, cases

import tiledsl as tile
from tiledsl import kernels as K
from tiledsl.runtime import driver

FORMATS = ["mxfp8", "mxfp4", "nvfp4"]


def quantized(x, name):
    """The codes of the numbers, one a byte, and the scales."""
    groups = wide(x).reshape(*x.shape[:-1], -1, 16 if name == "nvfp4" else 32)
    peak = abs(groups).max(-1, keepdims=True)
    element, most = (tile.f8e4m3.numpy, 448) if name == "mxfp8" else (ml_dtypes.float4_e2m1fn, 6)
    if name == "nvfp4":
        sixth = peak.astype(np.float32) * np.float32(1 / 6)
        scales = wide(sixth.clip(2.0**-9, 448).astype(tile.f8e4m3.numpy))
    else:
        exponents = np.floor(np.log2(peak + 1e-300)) - np.floor(np.log2(most))
        scales = 2.0 ** exponents.clip(-127)
    codes = (groups / scales).clip(-most, most).astype(np.float32).astype(element).view(np.uint8)
    return codes.reshape(x.shape), scales[..., 0]


@pytest.mark.devices("cpu", "sim-sm_90a", "cuda")
@cases("name", ["mxfp4"], ["mxfp8", "nvfp4"])
def test_quantize(device, name):
    x = normal((2, 9, 288), tile.f32) * 2.0 ** np.arange(-27, 27, 3, dtype="f4").reshape(2, 9, 1)
    x = x.astype(tile.bf16.numpy)
    x[0, 0, :32], x[0, 1, :32], x[0, 2, :32] = 0, np.arange(32) / 4 - 1.75, 1e-38
    values, scales = K.quantize(x, name)
    codes, (expected_codes, expected_scales) = values.view(np.uint8), quantized(x, name)
    if name != "mxfp8":
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(x.shape)
    assert_equal(codes, expected_codes)
    assert_equal(wide(scales), expected_scales)


@pytest.mark.parametrize("name", FORMATS)
def test_a_group_that_is_not_finite_gets_a_scale_of_nan(cpu, name):
    x = np.ones((3, 32), np.float32)
    x[0, 3], x[1, 3] = np.nan, -np.inf
    assert np.isnan(wide(K.quantize(x, name)[1])[:, 0]).tolist() == [True, True, False]


@pytest.mark.devices("cpu", "sim", "cuda")
@cases(
    "rows, left, right",
    [] if driver.why_no_gpu() else [(5, "bf16", "mxfp4"), (140, "nvfp4", "nvfp4")],
    [*itertools.product([3, 140], ["bf16", *FORMATS], FORMATS)],
)
def test_scaled_matmul(device, rows, left, right):
    (*a, exact_a), (*w, exact_w) = (
        block_scaled(rows, 1056, left, 0),
        block_scaled(136, 1056, right, 2),
    )
    assert_equal(K.scaled_matmul(*a, *w, out=poison((rows, 136))), exact_a @ exact_w.T)


@pytest.mark.parametrize(("name", "error"), [("mxfp8", 0.05), ("mxfp4", 0.2), ("nvfp4", 0.15)])
def test_a_quantized_product_is_near_the_real_one(cpu, name, error):
    x, w = normal((2, 3, 160)), normal((40, 160), seed=1)
    y = K.scaled_matmul(*K.quantize(x, name), *K.quantize(w, name))
    assert y.dtype == tile.bf16.numpy
    assert np.linalg.norm(wide(y) - x @ w.T) < error * np.linalg.norm(x @ w.T)


def test_mistakes(cpu):
    x = normal((4, 64), tile.bf16)
    w, scales = K.quantize(x, "mxfp4")
    for words, call in {
        "`format` must be one of": lambda: K.quantize(x, "fp4"),
        "rows of 48, which is no multiple of 32": lambda: K.quantize(x[:, :48], "mxfp8"),
        "`w` has rows of 64 numbers, but `a` has 32": lambda: K.scaled_matmul(
            x[:, :32], None, w, scales
        ),
        "`w_scale` has shape": lambda: K.scaled_matmul(x, None, w, scales[:, :1]),
        "`a` has dtype f4e2m1, not bf16": lambda: K.scaled_matmul(w, None, w, scales),
        "`w` has dtype u8": lambda: K.scaled_matmul(x, None, w.view(np.uint8), scales),
    }.items():
        with pytest.raises(tile.LaunchError, match=words):
            call()
