"""Python numbers that meet tiles: floats keep their 64 bits, and integers their value."""

import operator

import numpy as np
import pytest
from support import assert_equal, poison

import tiledsl as tile
from tiledsl.ir.dtypes import DTYPES

INTEGERS = [dtype for dtype in DTYPES.values() if dtype.is_integer]
X = np.array([1.0, -1.0, 3.0, -0.5])


def in_a_loop(m, t, i, p):
    weight, number = m.full(4, 0.1), 0.3
    for _ in range(3):
        weight, number = weight * m.where(t > 0, 0.7, p), number + i * 0.1
    return weight + t * number


def from_a_number_in_a_loop(m, t, i, p):
    least = 1e300
    for _ in range(2):
        least = m.minimum(least, t * 1e299) + 1e298
    return least


WITH_FLOATS = [
    lambda m, t, i, p: t * m.where(t > 0, 0.1, 2e50),
    lambda m, t, i, p: m.where(t > 0, p, 1e-60),
    lambda m, t, i, p: m.where(t > 2, 0.1, m.where(t > 0, 0.2, i)),
    lambda m, t, i, p: t + (1 - m.where(t > 0, 0.1, p)) ** 2,
    lambda m, t, i, p: t * (i * 0.1 + p),
    lambda m, t, i, p: t * ((t > 0) * 0.1),
    lambda m, t, i, p: t * (i / 3) + m.sqrt(i),
    lambda m, t, i, p: (i * -0.1) % 0.3 + (i * 0.1) // 0.1,
    lambda m, t, i, p: m.maximum(i, 1.1) + m.clip(i, p, 2.1) + m.clip(t, -0.1, 1e50),
    lambda m, t, i, p: m.full(4, 0.1) + m.full(4, p),
    lambda m, t, i, p: m.stack((0.1, p, 2e50, 1)),
    lambda m, t, i, p: m.flip((i * 0.1).reshape((2, 2)).T).reshape((4,)),
    lambda m, t, i, p: t * (i * 0.1)[1:][2],
    lambda m, t, i, p: (
        t * m.sum(i * 0.1) + m.max(i * p) + m.cumsum(i * 0.1, 0) + m.mean(i[1:] * i[1:])
    ),
    lambda m, t, i, p: m.sort(i * -0.1) + (i * 0.1) @ (i * p),
    lambda m, t, i, p: t * (0.1 if p > 0 else 2e50),
    lambda m, t, i, p: t * (m.where(t > 0, 0.1, p) if p > 0 else i * 0.3),
    lambda m, t, i, p: np.flip(i * 0.1) if m is np else m.topk(i * 0.1, 4)[0],
    in_a_loop,
    from_a_number_in_a_loop,
]


def test_python_floats_keep_their_bits_on_the_way_to_f64(device):
    @tile.entry(precise=True)
    def kernel(out: tile.Mut, x: tile.Tensor, p: float):
        t = x.partition((4,)).load((0,), pad=0)
        for row, function in enumerate(WITH_FLOATS):
            out[row].partition((4,)).store((0,), function(tile, t, tile.iota(4), p))

    out = poison((len(WITH_FLOATS), 4), tile.f64)
    kernel[1](out, X, 0.7)
    expected = [function(np, X, np.arange(4), 0.7) for function in WITH_FLOATS]
    np.testing.assert_allclose(out, expected, rtol=1e-15)


def test_f64_gaps_are_filled_with_all_the_bits(device):
    @tile.entry
    def kernel(out: tile.Out, x: tile.Tensor, p: float, s: tile.f64):
        t, padded = (x.partition((2,)).load((0,), pad) for pad in (None, 2e50))
        weak = tile.where(t > 0, 0.1, 0.2).fill(p)
        out.store(tile.stack((padded, t.fill(p), t.fill(s), weak, x.gather(tile.iota(2), pad=p))))

    out = kernel(tile.partition(poison((5, 2), tile.f64), (5, 2)), np.ones(1), 0.3, 0.7)
    assert out.tolist() == [[1, 2e50], [1, 0.3], [1, 0.7], [0.1, 0.3], [1, 0.3]]


def test_a_float_with_a_dtype_of_its_own_stays_rounded(device):
    @tile.entry
    def kernel(out: tile.Out):
        weak = carried = tile.full(1, 0.1)
        assert weak.dtype == tile.f32 and (weak * tile.ones(1, tile.f16)).dtype == tile.f32
        for _ in range(2):
            carried = carried * tile.ones(1)
        firm = weak.astype(tile.f32), tile.full(1, 0.1, tile.f32), tile.zeros(1) + 0.1, carried
        out.store(tile.cat([each.astype(tile.f64) for each in firm]))

    assert_equal(kernel(tile.partition(poison(4, tile.f64), (4,))), np.full(4, 0.1, np.float32))


def test_a_weak_float_that_meets_no_f64_costs_no_f64():
    @tile.entry
    def kernel(out: tile.Out, x: tile.Tensor):
        total = tile.full(4, 0.1)
        for _ in range(x.shape[0]):
            total += tile.where(x.load_like(out, 0) > 0, 0.1, 0.2) * tile.iota(4)
        out.store(total)

    x = tile.spec((4,), tile.f32)
    assert "f64" not in kernel.compile(x.partition((4,)), x, target="sm_90a").ir


def test_integers_are_compared_exactly_with_python_floats(device):
    @tile.entry
    def kernel(out: tile.Out, x: tile.Tensor, n: int):
        t = x.partition((3,)).load((0,))
        out.store(tile.stack((t < n / 2, t > 16777216.0, t < 3.0000000001, t < 3.5)))

    x, n = np.array([3, 2**24, 2**24 + 1], np.int32), 2**25 + 1
    out = kernel(tile.partition(np.zeros((4, 3), bool), (4, 3)), x, n)
    assert_equal(out, [x < n / 2, x > 16777216.0, x < 3.0000000001, x < 3.5])


def or_zero(function):
    return lambda a, b: function(a, b) if b else 0


def fmod(a, b):
    return abs(a) % abs(b) * (1 if a >= 0 else -1)


EXACT = {
    **{f: f for f in (operator.add, operator.sub, operator.mul, operator.and_, operator.xor)},
    **{f: f for f in (operator.lt, operator.ge, operator.eq, operator.ne)},
    operator.floordiv: or_zero(operator.floordiv),
    operator.mod: or_zero(operator.mod),
    operator.lshift: lambda a, b: a << b if 0 <= b < 64 else 0,
    operator.rshift: lambda a, b: a >> (b if 0 <= b < 64 else 64),
    tile.fmod: or_zero(fmod),
    tile.cdiv: or_zero(lambda a, b: -(-a // b)),
    tile.minimum: min,
    tile.maximum: max,
}
OPERATIONS = tuple(EXACT)


@tile.entry
def with_each_number(out: tile.Out, x: tile.Tensor, numbers: tile.Tensor):
    t, n = x.partition(out.shape[-1:]).load((0,)), numbers[tile.block_id(0)]
    for row, function in enumerate(OPERATIONS):
        out[0, row, 0].store(function(t, n))
        out[0, row, 1].store(function(n, t))


@pytest.mark.parametrize("dtype", [tile.i8, tile.u8, tile.i32, tile.u32, tile.u64], ids=str)
def test_a_run_time_integer_keeps_its_value_beside_a_narrow_tile(device, dtype):
    (low, high), period = dtype.limits, 2**dtype.bits
    values = [v for v in (low, low + 1, -44, -1, 0, 1, 3, 100, high - 1, high) if v >= low]
    numbers = {0, 3, -1, -3, 300, low, low - 1, high, high + 1, -high, period, period + 1}
    numbers = sorted(n for n in numbers | set(tile.i64.limits) if -(2**63) <= n < 2**63)

    def expected(function, a, b):
        exact = EXACT[function](a, b)
        saturates = function in (tile.minimum, tile.maximum)
        return min(max(exact, low), high) if saturates else (exact - low) % period + low

    out = poison((len(numbers), len(EXACT), 2, len(values)), dtype)
    pieces = tile.partition(out, (1, *out.shape[1:]))
    with_each_number(pieces, np.array(values, dtype.numpy), np.array(numbers))
    for n, results in zip(numbers, out.tolist()):
        for function, (first, second) in zip(EXACT, results):
            assert first == [expected(function, v, n) for v in values], (function, n)
            assert second == [expected(function, n, v) for v in values], (function, n)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_a_bound_outside_the_dtype_does_not_clip(device, dtype):
    @tile.entry
    def kernel(out: tile.Out, x: tile.Tensor, low: int, high: int):
        t = x.load_like(out)
        out.store(tile.clip(tile.clip(t, low, high), -(2**70), 2**70))

    x = np.array([*dtype.limits, 0, 100], dtype.numpy)
    for low, high in (-300, 299), (-(2**40), 2**40):
        out = kernel(tile.partition(poison(4, dtype), (4,)), x, low, high)
        assert out.tolist() == [min(max(value, low), high) for value in x.tolist()]


def test_a_constant_bound_that_would_always_win_is_refused(cpu):
    @tile.entry
    def kernel(out: tile.Out):
        out.store(tile.maximum(out.load(), 300))

    with pytest.raises(tile.CompileError, match="300 does not fit u8"):
        kernel(tile.partition(poison(4, tile.u8), (4,)))


def test_a_number_that_starts_a_loop_keeps_its_order_or_its_low_bits(device):
    @tile.entry
    def kernel(out: tile.Out, x: tile.Tensor, n: int):
        least, greatest, total = n, -n, n
        for i in range(x.shape[0]):
            t = tile.max(x[i].partition((2,)).load((0,), pad=0))
            least, total = min(least, t), total + t
            if t > greatest:
                greatest = t
        out.store(tile.stack((least, greatest, total)))

    x = np.array([[200, 0], [100, 0]], np.uint8)
    out = kernel(tile.partition(poison(3, tile.u8), (3,)), x, 300)
    assert out.tolist() == [100, 200, 600 % 256]


def test_atomic_extremes_do_not_wrap_their_number(device):
    @tile.entry
    def kernel(x: tile.Mut, n: int):
        x.atomic_min(0, n)
        x.atomic_max(1, -n)

    x = np.array([7, -7], np.int32)
    kernel[1](x, 2**32 + 1)
    assert x.tolist() == [7, -7]
