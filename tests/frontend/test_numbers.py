"""Promotion, operators, casts and math."""

import math
import operator

import numpy as np
import pytest
from support import apply, assert_equal, poison, whole, wide

import tiledsl as tile
from tiledsl.ir.dtypes import DTYPES

INTEGERS = [dtype for dtype in DTYPES.values() if dtype.is_integer]
SPECIALS = [0.0, -0.0, 1.0, -1.5, 2.5, 3.0, -7.25, 1e10, 1e-40, np.inf, -np.inf, np.nan]


def extremes(dtype):
    low, high = dtype.limits
    values = [low, low + 1, -5, -1, 0, 1, 2, 7, dtype.bits, high - 1, high]
    return np.array([value for value in values if value >= low], dtype.numpy)


def stacked(functions, *arrays, dtype=None, **options):
    def each(*tiles):
        return tile.stack([function(*tiles) for function in functions])

    shape = (len(functions), *np.broadcast_shapes(*(array.shape for array in arrays)))
    return apply(each, *arrays, shape=shape, dtype=dtype, **options)


COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
BITWISE = [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_operators_match_numpy_at_the_extremes(device, dtype):
    a, b, shared = extremes(dtype)[:, None], extremes(dtype), ARITHMETIC + BITWISE + COMPARISONS
    with np.errstate(all="ignore"):
        expected = [f(a, b).astype(a.dtype) for f in (*shared, np.minimum, np.maximum, np.fmod)]
        unary = [-b, ~b, abs(b), b**3]
    assert_equal(stacked([*shared, tile.minimum, tile.maximum, tile.fmod], a, b), expected)
    assert_equal(stacked([operator.neg, operator.invert, abs, lambda t: t**3], b), unary)


@pytest.mark.parametrize("dtype", [tile.f16, tile.f32, tile.f64], ids=str)
def test_float_operators_match_numpy(device, dtype):
    shared = [*ARITHMETIC, operator.truediv, *COMPARISONS]
    with np.errstate(all="ignore"):
        b = np.array(SPECIALS).astype(dtype.numpy)
        a = b[:, None]
        expected = [f(a, b) for f in (*shared, np.minimum, np.maximum, np.fmod)]
        unary = [f(b) for f in (np.sqrt, np.floor, np.ceil, np.rint, np.abs, np.isnan, np.isinf)]
    assert_equal(stacked([*shared, tile.minimum, tile.maximum, tile.fmod], a, b), expected)
    ours = [tile.sqrt, tile.floor, tile.ceil, tile.round, tile.abs, tile.isnan, tile.isinf]
    assert_equal(stacked(ours, b), unary)


@pytest.mark.parametrize("spread", [20, 140])
def test_division_by_a_shared_divisor_is_correctly_rounded(device, spread):
    @tile.entry(num_warps=1)
    def divide(out: tile.Out, x: tile.Tensor, by: tile.Tensor):
        out.store(x.load_like(out) / by[tile.block_id(0)])

    random, rows = np.random.default_rng(0), 16384 if device == "cuda" else 48
    with np.errstate(all="ignore"):
        x, by = (np.float32(2 ** random.uniform(-spread, spread, s)) for s in ((rows, 512), rows))
        x[:, ::3] *= -1
        x[:, :2], x[9, 2:5] = (0, -0.0), (np.inf, -np.inf, 1e-45)
        by[:6] = 2 - 2**-23, 1, 3, -3, 2**24, np.inf
        expected = x / by[:, None]
    out = divide(tile.partition(poison(x.shape), (1, 512)), x, by)
    assert_equal(out, expected)
    assert_equal(np.signbit(out[out == 0]), np.signbit(expected[out == 0]))


def test_negative_division_floors_for_constants_too(device):
    def constants(_):
        return tile.stack([tile.stack((n // 2, n % 2)) for n in (-5, -4, -3, -2)]).T

    data, expected = np.array([-5, -4, -3, -2]), [[-3, -2, -2, -1], [1, 0, 1, 0]]
    assert_equal(apply(constants, data, shape=(2, 4)), expected)
    assert_equal(stacked([lambda t: t // 2, lambda t: t % 2], data), expected)


def test_float_remainder_is_exact(device):
    assert apply(lambda t: t % 3, np.array([1e10], np.float32)) == 1


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_floats_become_integers_by_saturating(device, dtype):
    x = np.array([2.9, -2.9, 1e30, -1e30, np.inf, np.nan], np.float32)
    low, high = dtype.limits
    expected = np.array([2, max(-2, low), high, low, high, 0], dtype.numpy)
    for source in (x, x.astype(np.float64), x.astype(tile.bf16.numpy)):
        assert_equal(apply(lambda t: t.astype(dtype), source, dtype=dtype), expected)


def test_casts_round_once(device):
    # Each lies just above a tie of the narrow type, and exactly on it once rounded to f32.
    assert apply(lambda t: t, np.array([1 + 2**-8 + 2**-40]), dtype=tile.bf16) == 1 + 2**-7
    assert apply(lambda t: t, np.array([1 + 2**-11 + 2**-40]), dtype=tile.f16) == 1 + 2**-10
    for source in (np.int32, np.int64, np.uint64):
        x = np.array([2**30 + 2**22 + 1], source)
        assert wide(apply(lambda t: t, x, dtype=tile.bf16)) == 2**30 + 2**23


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("bool", "i8", "i8"), ("i32", "i64", "i64"), ("i64", "f16", "f16"), ("f16", "bf16", "f32"),
        ("u8", "i8", "i16"), ("u32", "i16", "i64"), ("i8", 3, "i8"), ("i8", 0.5, "f32"),
        ("bf16", 0.1, "bf16"), ("bool", 1, "i64"),
    ],
)  # fmt: skip
def test_promotion(cpu, left, right, result):
    def is_promoted(_):
        other = tile.ones((), DTYPES[right]) if isinstance(right, str) else right
        return (tile.ones(4, DTYPES[left]) + other).dtype == DTYPES[result]

    assert apply(is_promoted, np.zeros(1, bool))


def test_narrow_floats_meet_python_numbers_in_f32(device):
    x = np.array([1e-3, 3e-3], np.float16)
    assert_equal(apply(lambda t: t * 100000.0, x), (x.astype(np.float32) * 1e5).astype(np.float16))


def test_narrow_sums_widen(device):
    halves = np.array([2048] + [1] * 1024, np.float16)
    assert apply(tile.sum, halves, shape=(), dtype=tile.f32) == 3072
    assert apply(tile.sum, np.full(256, 100, np.int8), shape=(), dtype=tile.i32) == 25600


def test_python_floats_keep_64_bits(device):
    @tile.entry
    def huge(out: tile.Out, parameter: float):
        variable, one = 2e50, tile.ones((), tile.f64)
        out.store(tile.stack((one + 2e50, one + variable, one + parameter)))

    assert_equal(huge(tile.partition(poison(3, tile.f64), (3,)), 2e50), [2e50] * 3)


def test_offsets_from_a_table_do_not_overflow(device):
    @tile.entry
    def offset(out: tile.Out, table: tile.Tensor):
        out.store(table[0] * 4096)

    table = np.array([600000], np.int32)
    assert offset(tile.partition(poison(1, tile.i64), (1,)), table) == 2457600000


def test_f32_products_are_true_f32(device):
    x = np.full((64, 64), 1 + 2**-12, np.float32)
    assert_equal(apply(operator.matmul, x, np.eye(64, dtype=np.float32)), x)


def test_precise_turns_off_fusing(device):
    x = np.array([1 + 2**-12], np.float32)
    assert apply(lambda t: t * t - 1, x, precise=True) == 2**-11
    assert apply(lambda t: tile.fma(t, t, -1), x, precise=True) == 2**-11 + 2**-24


def test_bitcast_clip_and_run_time_python_math(device):
    x = whole(8, limit=9)
    assert_equal(apply(lambda t: t.bitcast(tile.i32), x, dtype=tile.i32), x.view(np.int32))
    assert_equal(apply(lambda t: tile.clip(t, -2, 3), x), x.clip(-2, 3))
    assert apply(lambda t: math.sqrt(int(tile.sum(t * 0 + 2))), x, shape=()) == 4


def test_integer_powers_wrap_and_negative_ones_truncate(device):
    bases, exponents = np.int8([[-128], [-3], [-1], [0], [1], [2]]), np.int8([0, 1, 6, 7, 64, 127])
    assert_equal(apply(operator.pow, bases, exponents, shape=(6, 6)), bases**exponents)
    assert_equal(apply(lambda t: 2**t, exponents), np.int8(2) ** exponents)
    found = apply(operator.pow, bases, np.int8([-1, -2]), shape=(6, 2))
    assert found.tolist() == [[0, 0], [0, 0], [-1, 1], [0, 0], [1, 1], [0, 0]]
