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
        ((1030,), (1030, 21), tile.f32),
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


def test_a_product_adds_to_its_output(device):
    a, b, z = (
        whole((2, 35, 24), tile.f16),
        whole((24, 72), tile.f16, 1),
        whole((2, 35, 72), tile.f16),
    )
    expected = wide(a) @ wide(b) + z
    assert_equal(K.matmul(a, b, bias=z, out=z), expected)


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


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize(
    "dtypes", [(tile.i8,) * 2, (tile.f8e4m3, tile.f8e5m2), (tile.f32,) * 2], ids=str
)
@pytest.mark.parametrize("side", [21, 131])
def test_factors_that_lie_the_slow_way_round(device, dtypes, side):
    a, b = whole((2, 80, side), dtypes[0]).swapaxes(1, 2), whole((80, side), dtypes[1], 1)
    scale = whole((side, 1))
    out = K.matmul(a, b, scale=scale, tf32=True, out=poison((2, side, side)))
    assert_equal(out, wide(a) @ wide(b) * scale)


@pytest.mark.parametrize("dtype", [tile.f16, tile.i8], ids=str)
def test_a_deep_product_is_summed_in_parts(device, dtype):
    a, b = whole((3, 6200), dtype), whole((9, 6200), dtype, 1).T
    options = {"bias": whole(9), "activation": "relu"} if dtype.is_float else {}
    out = K.matmul(a, b, **options, out=poison((3, 9), tile.f32 if options else tile.i32))
    exact = wide(a) @ wide(b)
    assert_equal(out, np.maximum(exact + whole(9), 0) if options else exact)


def test_tf32_rounds_the_factors(device):
    a, b = whole((70, 40)), whole((40, 24), seed=1)
    assert_equal(K.matmul(a * np.float32(1 + 2**-13), b, tf32=True), a @ b)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
@pytest.mark.parametrize(
    "sizes",
    [(2100, 2056, 200), (1500, 1401, 99), (3, 9000, 264), (8100, 760, 72), (300, 264, 9000)],
    ids=str,
)
def test_matmul_in_large_pieces(gpu, sizes, batch, dtype):
    m, n, k = sizes
    a, b = normal((*batch, m, k), dtype), normal((*batch, n, k), dtype, 1).swapaxes(-1, -2)
    assert_close(K.matmul(a, b), wide(a) @ wide(b))


def check_groups(lengths, depth, columns, dtype):
    offsets = np.cumsum([1, *lengths])
    a = normal((offsets[-1] + 2, depth), dtype)
    b = normal((len(lengths), columns, depth), dtype, 1).swapaxes(1, 2)
    out = K.grouped_matmul(a, b, offsets, out=poison((len(a), columns), dtype))
    parts = [wide(rows) @ wide(own) for rows, own in zip(np.split(a, offsets)[1:], b)]
    assert_close(out[1:-2], np.concatenate(parts))
    assert np.isnan(wide(out[[0, -2, -1]])).all()


def test_grouped_matmul(device):
    check_groups([130, 0, 7], 72, 24, tile.bf16)


@pytest.mark.parametrize("lengths", [[5], [0, 0, 40, 0], [15, 16, 17, 1, 1, 1, 99]], ids=str)
def test_groups_of_any_length(cpu, lengths):
    check_groups(lengths, 5, 40, tile.f32)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_groups_in_large_pieces(gpu, dtype):
    check_groups([700, 0, 3, 1500, 128, 129], 200, 2056, dtype)


def check_int4(rows, columns, depth, group, dtype, has_zeros):
    a, rng = normal((*rows, depth), dtype), np.random.default_rng(1)
    nibbles = rng.integers(16, size=(columns, depth), dtype=np.uint8)
    packed = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(np.int32)
    scales = normal((columns, depth // group), dtype, 2)
    zeros = rng.integers(16, size=scales.shape).astype(dtype.numpy) if has_zeros else None
    centred = wide(nibbles) - (wide(zeros).repeat(group, 1) if has_zeros else 8)
    weights = (centred * wide(scales).repeat(group, 1)).astype(dtype.numpy)
    assert_close(K.int4_matmul(a, packed, scales, zeros), wide(a) @ wide(weights).T)


def test_int4_matmul(device):
    check_int4((3,), 40, 288, 96, tile.bf16, has_zeros=True)


@pytest.mark.parametrize(("rows", "group"), [((), 4), ((2, 20), 1200), ((1,), 75)], ids=str)
def test_int4_in_groups_of_any_length(cpu, rows, group):
    check_int4(rows, 9, 1200, group, tile.f16, has_zeros=False)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("rows", [1, 30, 333, 4001])
def test_int4_in_large_pieces(gpu, rows, dtype):
    check_int4((rows,), 1001, 1152, 128, dtype, has_zeros=rows == 30)
