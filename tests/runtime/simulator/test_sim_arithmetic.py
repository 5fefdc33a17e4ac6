"""Scalar instructions against NumPy, Python's integers and exact fractions."""

import itertools
import operator
from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.sim_harness import evaluate

FLOATS = {"f16": np.float16, "bf16": bfloat16, "f32": np.float32, "f64": np.float64}
INTEGERS = {
    f"{sign}{bits}": np.dtype(f"{kind}{bits // 8}")
    for sign, kind in (("s", "i"), ("u", "u"))
    for bits in (16, 32, 64)
}
ROUNDINGS = ["rn", "rz", "rm", "rp"]


def integers(dtype, seed):
    """All pairs of edge values across seeds 0 and 1, then values of every magnitude."""
    limits, rng = np.iinfo(dtype), np.random.default_rng(seed)
    edges = [limits.min, limits.max, 0, 1, -1 if limits.min else limits.max - 1]
    pairs = np.array([pair[seed % 2] for pair in itertools.product(edges, edges)], dtype)
    random = rng.integers(limits.min, limits.max, 100, dtype)
    return np.concatenate([pairs, random >> rng.integers(0, limits.bits, 100).astype(dtype)])


def wrapped(values, dtype):
    dtype = np.dtype(dtype)
    return np.array([x % (1 << 8 * dtype.itemsize) for x in values], np.uint64).astype(dtype)


def floats(dtype, seed, spread=6):
    rng = np.random.default_rng(seed)
    return np.ldexp(rng.uniform(-1, 1, 128), rng.integers(-spread, spread, 128)).astype(dtype)


def assert_same_bits(actual, expected):
    raw = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(raw), np.array(expected, actual.dtype).view(raw))


def rounded(exact, dtype, mode):
    """Rounds a fraction by comparing it with the neighbours of a first guess."""
    raw = f"u{np.dtype(dtype).itemsize}"
    guess = int(np.array(abs(float(exact))).astype(dtype).view(raw))
    sign = -1 if exact < 0 else 1
    neighbours = {
        sign * Fraction(float(np.array(bits, raw).view(dtype))): bits
        for bits in range(max(guess - 1, 0), guess + 2)
    }
    if mode == "rn":
        return float(min(neighbours, key=lambda x: (abs(x - exact), neighbours[x] % 2)))
    if mode == "rm" or (mode == "rz" and exact > 0):
        return float(max(x for x in neighbours if x <= exact))
    return float(min(x for x in neighbours if x >= exact))


def quotient(a, b):
    return int(Fraction(a, b))


@pytest.mark.parametrize("type_", INTEGERS)
def test_integer_arithmetic_wraps(type_):
    dtype = INTEGERS[type_]
    a, b = integers(dtype, 0), integers(dtype, 1)
    b[b == 0] = 7
    meanings = {
        "add": operator.add,
        "sub": operator.sub,
        "mul.lo": operator.mul,
        "mul.hi": lambda x, y: x * y >> 8 * dtype.itemsize,
        "div": quotient,
        "rem": lambda x, y: x - y * quotient(x, y),
        "min": min,
        "max": max,
    }
    for name, meaning in meanings.items():
        expected = wrapped(map(meaning, a.tolist(), b.tolist()), dtype)
        np.testing.assert_array_equal(evaluate(f"{name}.{type_} d, a, b;", dtype, a, b), expected)


@pytest.mark.parametrize("type_", INTEGERS)
def test_shifts_clamp_their_count(type_):
    a = integers(INTEGERS[type_], 0)
    counts = np.arange(len(a), dtype=np.uint32) * 7 % 80
    for code, meaning in (
        (f"shl.b{type_[1:]}", operator.lshift),
        (f"shr.{type_}", operator.rshift),
    ):
        expected = wrapped(map(meaning, a.tolist(), counts.tolist()), a.dtype)
        np.testing.assert_array_equal(evaluate(f"{code} d, a, b;", a.dtype, a, counts), expected)


def signed(value, bits):
    value %= 1 << bits
    return value - (value >> bits - 1 << bits)


@pytest.mark.parametrize(
    ("code", "meaning"),
    [
        ("popc.b32 d, a;", lambda a, b: a.bit_count()),
        ("clz.b32 d, a;", lambda a, b: 32 - a.bit_length()),
        ("bfind.u32 d, a;", lambda a, b: a.bit_length() - 1),
        ("brev.b32 d, a;", lambda a, b: int(f"{a:032b}"[::-1], 2)),
        ("bfe.u32 d, a, 5, 9;", lambda a, b: a >> 5 & 511),
        ("bfe.s32 d, a, 5, 9;", lambda a, b: signed(a >> 5, 9)),
        ("bfe.s32 d, a, 28, 9;", lambda a, b: signed(a >> 28, 4)),
        ("bfe.s32 d, a, 3, 0;", lambda a, b: 0),
        ("bfi.b32 d, a, b, 8, 12;", lambda a, b: b & ~0xFFF00 | (a & 0xFFF) << 8),
        ("szext.wrap.s32 d, a, 39;", lambda a, b: signed(a, 7)),
        ("shf.l.wrap.b32 d, a, a, b;", lambda a, b: a << b % 32 | a >> 32 - b % 32),
        ("shf.r.clamp.b32 d, a, b, 40;", lambda a, b: b),
        ("prmt.b32 d, a, b, 0x5410U;", lambda a, b: (b & 0xFFFF) << 16 | a & 0xFFFF),
        ("prmt.b32 d, a, 0, 0x9991U;", lambda a, b: signed(a >> 8, 8)),
        ("lop3.b32 d, a, b, 255, 0x6A;", lambda a, b: a & b ^ 255),
        ("cvt.s32.s8 d, a;", lambda a, b: signed(a, 8)),
        ("cvt.sat.u8.s32 d, a;", lambda a, b: min(max(signed(a, 32), 0), 255)),
        ("mov.b32 {%h0, %h1}, a; mov.b32 d, {%h1, %h0};", lambda a, b: a << 16 | a >> 16),
        (
            "mad.wide.s32 %rd5, a, b, -5; mov.b64 {_, d}, %rd5;",
            lambda a, b: signed(a, 32) * signed(b, 32) - 5 >> 32,
        ),
        ("add.cc.u32 d, a, b; addc.u32 d, 4, 0;", lambda a, b: 4 + (a + b >> 32)),
        ("sub.cc.u32 d, a, b; subc.u32 d, 4, 0;", lambda a, b: 4 - (a < b)),
        (
            "setp.lt.s32 %p0, a, b; setp.lo.xor.u32 %p1|%p2, a, b, !%p0; selp.b32 d, 3, -4, %p2;",
            lambda a, b: 3 if (a < b) != (signed(a, 32) < signed(b, 32)) else -4,
        ),
    ],
)
def test_bit_manipulation(code, meaning):
    a, b = integers(np.uint32, 0), integers(np.uint32, 1)
    expected = wrapped(map(meaning, a.tolist(), b.tolist()), np.uint32)
    np.testing.assert_array_equal(evaluate(code, np.uint32, a, b), expected)


@pytest.mark.parametrize(
    ("type_", "mode"),
    [("f16", "rn"), ("bf16", "rn"), *itertools.product(["f32", "f64"], ROUNDINGS)],
)
def test_float_arithmetic_rounds_once(type_, mode):
    dtype = FLOATS[type_]
    a, b, c = (floats(dtype, seed) for seed in range(3))
    c[::2] = -(a * b)[::2]  # cancellation leaves only what an unfused product would lose
    for code, meaning in (
        (f"fma.{mode}.{type_} d, a, b, c;", lambda x, y, z: x * y + z),
        (f"sub.{mode}.{type_} d, a, b;", lambda x, y, z: x - y),
        (f"mul.{mode}.{type_} d, a, b;", lambda x, y, z: x * y),
    ):
        exact = [meaning(*(Fraction(float(x)) for x in xs)) for xs in zip(a, b, c)]
        actual = evaluate(code, dtype, a, b, c).astype(np.float64)
        np.testing.assert_array_equal(actual, [rounded(x, dtype, mode) for x in exact])


def test_fma_is_right_where_float64_would_round_twice():
    a, b, c = (np.float32([x]) for x in (1 + 2**-12, 1 + 2**-12, 2**-80))
    assert evaluate("fma.rn.f32 d, a, b, c;", np.float32, a, b, c) == 1 + 2**-11 + 2**-23


def test_fma_f64_at_the_ends_of_the_range():
    a = np.array([1e308, 1e308, 3e-200, 1e308, np.inf, -0.0])
    b = np.array([2.0, 4.0, 1e-120, 4.0, 0.0, 1.0])
    c = np.array([-1e308, 0.0, 5e-324, -np.inf, 1.0, -0.0])
    tiny = float(Fraction(3e-200) * Fraction(1e-120) + Fraction(5e-324))
    actual = evaluate("fma.rn.f64 d, a, b, c;", np.float64, a, b, c)
    np.testing.assert_array_equal(actual, [1e308, np.inf, tiny, -np.inf, np.nan, 0.0])
    assert np.signbit(actual[-1])


@pytest.mark.parametrize("mode", ROUNDINGS)
@pytest.mark.parametrize(
    ("result", "source"),
    [("f32", "f64"), ("f16", "f32"), ("bf16", "f64"), ("f32", "s64"), ("f64", "u64")],
)
def test_conversions_round_by_their_mode(result, source, mode):
    a = floats(FLOATS[source], 0, 14) if source in FLOATS else integers(INTEGERS[source], 0)
    if source == "f64":
        a[0] = 1 + 2**-8 + 2**-40  # a tie for bf16 after rounding to f32
    actual = evaluate(f"cvt.{mode}.{result}.{source} d, a;", FLOATS[result], a)
    expected = [rounded(Fraction(x), FLOATS[result], mode) for x in a.tolist()]
    np.testing.assert_array_equal(actual.astype(np.float64), expected)


@pytest.mark.parametrize(
    ("code", "dtype", "expected"),
    [
        ("cvt.rni.s32.f32", np.int32, [2, -2, 2**31 - 1, -(2**31), 0, 0]),
        ("cvt.rmi.s32.f32", np.int32, [2, -2, 2**31 - 1, -(2**31), 0, -1]),
        ("cvt.rmi.ftz.s32.f32", np.int32, [2, -2, 2**31 - 1, -(2**31), 0, 0]),
        ("cvt.rpi.u32.f32", np.uint32, [3, 0, 2**32 - 1, 0, 0, 0]),
        ("cvt.rzi.s64.f32", np.int64, [2, -1, 2**63 - 1, -(2**63), -(2**63), 0]),
        ("cvt.sat.f32.f32", np.float32, [1, 0, 1, 0, 0, 0]),
        ("cvt.rz.f16.f32", np.float16, [2.5, -1.5, 65504, -np.inf, np.nan, 0]),
        ("cvt.rzi.f32.f32", np.float32, [2, -1, 2.0**100, -np.inf, np.nan, 0]),
    ],
)
def test_conversions_of_special_values(code, dtype, expected):
    a = np.float32([2.5, -1.5, 2.0**100, -np.inf, np.nan, -1e-40])
    np.testing.assert_array_equal(evaluate(f"{code} d, a;", dtype, a), np.array(expected, dtype))


@pytest.mark.parametrize("type_", ["f16", "bf16", "f32"])
def test_packed_arithmetic_works_on_both_halves(type_):
    a, b = floats(FLOATS[type_], 0), floats(FLOATS[type_], 1)
    pair = f"u{2 * a.itemsize}"
    code = f"mul.rn.{type_}x2 d, a, b;"
    actual = evaluate(code, pair, a.view(pair), b.view(pair), target="sm_100")
    assert_same_bits(actual.view(a.dtype), a * b)


def test_mixed_precision_widens_all_but_the_addend():
    a, c = floats(bfloat16, 0), floats(np.float32, 1)
    actual = evaluate("sub.rn.f32.bf16 d, a, b;", np.float32, a, c, target="sm_100")
    assert_same_bits(actual, a.astype(np.float32) - c)


def test_packing_conversion_puts_its_first_operand_on_top():
    a, b = floats(np.float32, 0), floats(np.float32, 1)
    actual = evaluate("cvt.rn.bf16x2.f32 d, a, b;", np.uint32, a, b).view(bfloat16)
    assert_same_bits(actual, np.stack([b, a], axis=1).reshape(-1))


def test_extrema_order_zeros_and_choose_about_nan():
    a, b = np.float32([0.0, -0.0, np.nan, 1]), np.float32([-0.0, 0.0, 2, np.nan])
    assert_same_bits(evaluate("min.f32 d, a, b;", np.float32, a, b), [-0.0, -0.0, 2, 1])
    assert_same_bits(evaluate("max.f32 d, a, b;", np.float32, a, b), [0.0, 0.0, 2, 1])
    actual = evaluate("max.NaN.f32 d, a, b;", np.float32, a, b)
    np.testing.assert_array_equal(actual, [0, 0, np.nan, np.nan])


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("setp.ne.f32 %p0, a, b", [1, 0, 1, 0]),
        ("setp.neu.f32 %p0, a, b", [1, 0, 1, 1]),
        ("setp.ge.f32 %p0, a, b", [0, 1, 1, 0]),
        ("setp.leu.f32 %p0, a, b", [1, 1, 0, 1]),
        ("setp.nan.f32 %p0, a, b", [0, 0, 0, 1]),
        ("setp.eq.ftz.f32 %p0, a, 0f00000000", [1, 0, 0, 0]),
        ("testp.finite.f32 %p0, a", [1, 1, 0, 0]),
        ("testp.subnormal.f32 %p0, a", [1, 0, 0, 0]),
    ],
)
def test_float_comparisons(test, expected):
    a, b = np.float32([1e-40, 1, np.inf, np.nan]), np.ones(4, np.float32)
    assert evaluate(f"{test}; selp.u32 d, 1, 0, %p0;", np.uint32, a, b).tolist() == expected


@pytest.mark.parametrize(
    ("code", "meaning"),
    [
        ("ex2.approx.ftz.f32 d, a;", lambda a, b: 2**a),
        ("lg2.approx.f32 d, a;", lambda a, b: np.log2(a)),
        ("rsqrt.approx.f32 d, a;", lambda a, b: a**-0.5),
        ("rcp.rn.f32 d, a;", lambda a, b: 1 / a),
        ("sqrt.rn.f32 d, a;", lambda a, b: a**0.5),
        ("sin.approx.f32 d, b;", lambda a, b: np.sin(b)),
        ("tanh.approx.f32 d, b;", lambda a, b: np.tanh(b)),
        ("div.full.f32 d, a, b;", np.divide),
        ("div.approx.f32 d, a, b;", np.divide),
        ("copysign.f32 d, b, a;", np.copysign),
    ],
)
def test_float_functions(code, meaning):
    a, b = abs(floats(np.float32, 0)), floats(np.float32, 1)
    expected = meaning(a.astype(np.float64), b.astype(np.float64))
    np.testing.assert_allclose(evaluate(code, np.float32, a, b), expected, rtol=1e-7)
