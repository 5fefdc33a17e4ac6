"""`matmul` against float64."""

import math

import numpy as np
import pytest
from support import FLOATS, assert_close, assert_equal, normal, poison, whole, wide

import tiledsl as tile
from tiledsl import kernels as K


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ((70, 136), (136, 72), tile.bf16),
        ((37, 50), (50, 21), tile.f32),
        ((2, 1, 40, 72), (3, 72, 24), tile.f16),
        ((2, 5, 67), (67,), tile.bf16),
    ],
    ids=str,
)
def test_matmul(device, left, right, dtype):
    a, b = normal(left, dtype), normal(right, dtype, 1)
    out = K.matmul(a, b)
    assert out.dtype == dtype.numpy
    assert_close(out, wide(a) @ wide(b))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((4, 5), (2, 5, 3)),
        ((2, 4, 5), (5, 3)),
        ((4, 0), (0, 3)),
        ((0, 4, 5), (5, 3)),
    ],
    ids=str,
)
def test_shapes_are_as_in_numpy(cpu, left, right):
    a, b = whole(left, tile.f16), whole(right, tile.f16, 1)
    expected = wide(a) @ wide(b)
    assert_equal(K.matmul(a, b), expected)
    assert_equal(K.matmul(a.T.copy().T, b, out=poison(expected.shape[::-1]).T), expected)


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu_erf": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    tile.tanh: np.tanh,
}


def check_fused(activation, dtype):
    a, b, bias = normal((70, 24), dtype), normal((24, 72), dtype, 1), normal(72, dtype, 2)
    expected = ACTIVATIONS[activation](wide(a) @ wide(b) + wide(bias))
    assert_close(K.matmul(a, b, bias=bias, activation=activation), expected)


def test_bias_and_activation(device):
    check_fused("gelu", tile.bf16)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(cpu, activation):
    check_fused(activation, tile.f32)


@pytest.mark.parametrize(
    ("left", "right", "term"),
    [
        ((2, 4, 5), (5, 3), (2, 4, 3)),
        ((2, 4, 5), (5, 3), (4, 1)),
        ((2, 4, 5), (5, 3), ()),
        ((2, 4, 5), (5,), (4,)),
        ((5,), (2, 5, 3), (2, 3)),
        ((5,), (5,), ()),
    ],
    ids=str,
)
def test_scale_and_bias_broadcast_to_the_result(cpu, left, right, term):
    a, b = whole(left), whole(right, seed=1)
    scale, bias = (np.asarray(whole(term, tile.f16, seed)) for seed in (2, 3))
    assert_equal(K.matmul(a, b, scale=scale, bias=bias), a @ b * scale + bias)


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [(tile.i8, tile.i8, tile.i32), (tile.f8e4m3, tile.f8e4m3, tile.bf16)],
    ids=str,
)
def test_factors_of_eight_bits(device, left, right, result):
    a, b = whole((70, 144), left, limit=2), whole((40, 144), right, 1, limit=2).T
    out = K.matmul(a, b)
    assert out.dtype == result.numpy
    assert_equal(out, wide(a) @ wide(b))


def test_tf32_rounds_the_factors(device):
    a, b = whole((70, 40)), whole((40, 24), seed=1)
    assert_equal(K.matmul(a * np.float32(1 + 2**-13), b, tf32=True), a @ b)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
@pytest.mark.parametrize("sizes", [(2100, 2056, 200), (1500, 1401, 99), (3, 9000, 264)], ids=str)
def test_matmul_in_large_pieces(gpu, sizes, batch, dtype):
    m, n, k = sizes
    a, b = normal((*batch, m, k), dtype), normal((*batch, n, k), dtype, 1).swapaxes(-1, -2)
    assert_close(K.matmul(a, b), wide(a) @ wide(b))
