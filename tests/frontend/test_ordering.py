"""argmax, sorting, top-k, run-time tile indices and random numbers."""

import numpy as np
import pytest
from support import apply, assert_equal, poison, whole, wide

import tiledsl as tile

DTYPES = [tile.f32, tile.bf16, tile.f64, tile.i8, tile.i64, tile.u32, tile.bool]


def data(shape, dtype):
    x = whole(shape, dtype, limit=9)
    if dtype.is_float:
        x.flat[[1, 4, 7, 8]] = np.nan, np.inf, -np.inf, -0.0
    return x


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_argmax_and_argmin_take_the_first(device, dtype):
    x = data((6, 50), dtype)
    for axis in (0, 1, None):
        both = apply(
            lambda t, a=axis: tile.stack((tile.argmax(t, a), tile.argmin(t, a))),
            x,
            shape=(2, *np.shape(x.argmax(axis))),
            dtype=tile.i64,
        )
        assert_equal(both, [wide(x).argmax(axis), wide(x).argmin(axis)])


def test_argmax_finds_nan_and_skips_gaps(device):
    for values, first in (
        ([np.nan, np.inf], 0),
        ([np.inf, np.nan], 1),
        ([-np.inf, -np.inf], 0),
        ([-2, -1], 1),
    ):
        x = np.array(values, np.float32)
        assert apply(tile.argmax, x, shape=(), dtype=tile.i64, tiles=[(8,)]) == first
    flipped = apply(
        lambda t: tile.argmax(t[::-1]), x * np.inf, shape=(), dtype=tile.i64, tiles=[(8,)]
    )
    assert flipped == 6


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sort_and_argsort(device, dtype):
    x = data((5, 12), dtype)
    assert_equal(apply(tile.sort, x), np.sort(wide(x)))
    assert_equal(apply(lambda t: tile.sort(t, 0, descending=True), x), np.sort(wide(x), 0)[::-1])
    assert_equal(apply(tile.argsort, x, dtype=tile.i64), np.argsort(wide(x), kind="stable"))


def test_a_sort_that_spans_warps(device):
    x = whole(700, limit=1000)
    assert_equal(apply(tile.sort, x, tiles=[(768,)], piece=(768,)), np.sort(x))


@pytest.mark.parametrize("descending", [False, True])
def test_missing_positions_sort_last(device, descending):
    x, expected = np.array([[3, np.nan, 1], [2, 2, -5]], np.float32), poison((2, 8))
    expected[:, :3] = np.nan_to_num(np.sort(x)[:, :: -1 if descending else 1], nan=50)

    def ordered(t):
        t = tile.sort(tile.flip(t, 1), descending=descending)
        return tile.where(tile.isnan(t), 50, t)

    assert_equal(apply(ordered, x, shape=(2, 8), tiles=[(2, 8)]), expected)


def test_topk(device):
    x = whole((4, 60), limit=9)
    order = np.argsort(-x, kind="stable")[:, :5]
    both = apply(lambda t: tile.stack(tile.topk(t, 5)), x, shape=(2, 4, 5), tiles=[(4, 64)])
    assert_equal(both, [np.take_along_axis(x, order, 1), order])


@pytest.mark.parametrize("dtype", [tile.f32, tile.f64, tile.i32, tile.u64], ids=str)
def test_topk_takes_the_least_values_once_each_and_no_missing_one(device, dtype):
    least = -np.inf if dtype.is_float else dtype.limits[0]
    x, expected = np.array([[least, 3, least, least]], dtype.numpy), poison((1, 6), tile.i64)
    expected[0, :4] = 1, 0, 2, 3
    order = apply(lambda t: tile.topk(t, 6)[1], x, shape=(1, 6), dtype=tile.i64, tiles=[(1, 64)])
    assert_equal(order, expected)


def test_a_run_time_index_into_a_tile(device):
    @tile.entry
    def row(out: tile.Out, x: tile.Tensor, i: int):
        out.store(x.partition((8, 40)).load((0, 0))[i])

    x = data((6, 40), tile.f32)
    for i, expected in (0, x[0]), (5, x[5]), (-3, x[5]), (6, poison(40)), (8, np.zeros(40)):
        assert (
            row(tile.partition(poison(40), (40,)), x, i).tobytes() == np.float32(expected).tobytes()
        )


@tile.entry
def draw(out: tile.Out, function: tile.Const[object], seed: int, first: int = 0):
    out.store(function(seed, first + out.origin[0] + tile.iota(out.shape[0])))


def philox(seed, counter):
    words, keys = [counter % 2**32, counter >> 32, 0, 0], [seed % 2**32, seed >> 32]
    for _ in range(10):
        (high0, low0), (high1, low1) = (
            divmod(words[0] * 0xD2511F53, 2**32),
            divmod(words[2] * 0xCD9E8D57, 2**32),
        )
        words = [high1 ^ words[1] ^ keys[0], low1, high0 ^ words[3] ^ keys[1], low0]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return words


def test_random_bits_are_philox(device):
    def bits(*arguments):
        return list(draw(tile.partition(poison(8, tile.u32), (8,)), tile.randint, *arguments))

    # The known answer for a key and a counter of zero, from the Random123 library.
    assert bits(0)[:4] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    seed, counter = 0x123456789ABCDEF, 1 << 40
    assert bits(seed, 4 * counter) == philox(seed, counter) + philox(seed, counter + 1)


def test_uniform_and_normal_values(device):
    def values(function, dtype=tile.f32):
        return draw(tile.partition(poison(8192, dtype), (1024,)), function, 42)

    assert_equal(values(tile.rand), (values(tile.randint, tile.u32) >> 8) / 2**24)
    normal = values(tile.randn)
    assert abs(normal.mean()) < 0.04 and abs(normal.std() - 1) < 0.03
    assert abs(np.corrcoef(normal[::2], normal[1::2])[0, 1]) < 0.05
