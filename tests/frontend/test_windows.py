"""A slice of constant length loads and stores in place, and clips for every other use."""

import numpy as np
import pytest
from support import assert_equal, poison, whole

import tiledsl as tile


def window(x, starts, shape, pad=0):
    """What a window of `x` holds."""
    result = np.full(shape, pad, x.dtype)
    for at in np.ndindex(*shape):
        place = tuple(start + offset for start, offset in zip(starts, at))
        if all(0 <= index < size for index, size in zip(place, x.shape)):
            result[at] = x[place]
    return result


@tile.entry
def blur(out: tile.Out, x: tile.Tensor):
    (i, j), (H, W) = out.origin, out.shape
    h = x[i - 1 : i + H + 1, j - 1 : j + W + 1].load(pad=0)
    out.store(h[:-2, 1:-1] + h[2:, 1:-1] + h[1:-1, :-2] + h[1:-1, 2:])


@pytest.mark.parametrize("shape", [(8, 32), (9, 21), (1, 1)])
def test_a_halo(device, shape):
    x = whole(shape)
    h = np.pad(x, 1)
    expected = h[:-2, 1:-1] + h[2:, 1:-1] + h[1:-1, :-2] + h[1:-1, 2:]
    assert_equal(blur(tile.partition(poison(shape), (4, 16)), x), expected)


FAR = [-(2**63), -(2**32), 2**32, 2**63 - 2]


@tile.entry
def at_each(loaded: tile.Mut, sums: tile.Mut, stored: tile.Mut, x: tile.Tensor, at: tile.Tensor):
    n = tile.block_id(0)
    i = at[n]
    loaded[n, :8].store(x[2:8][i : i + 8].load(pad=-1))
    sums[n] = tile.sum(x[2:8][i : i + 8].load() + 1)
    stored[n, 2:8][i : i + 8].store(tile.iota(8) + 1)


def test_positions_outside_the_view_are_missing_on_either_side(device):
    x, starts = np.arange(10, 20, dtype=np.int32), [*range(-9, 8), *FAR]
    loaded, sums, stored = (np.zeros((len(starts), *s), np.int32) for s in ((8,), (), (10,)))
    at_each[len(starts)](loaded, sums, stored, x, np.array(starts))
    assert_equal(loaded, [window(x[2:8], [i], [8], -1) for i in starts])
    assert_equal(sums, [window(x[2:8] + 1, [i], [8]).sum() for i in starts])
    assert_equal(stored, [np.pad(window(np.arange(1, 9), [-i], [6]), 2) for i in starts])


LENGTHS = [
    lambda x, i: x[i * 4 : (i + 1) * 4],
    lambda x, i: x[4 * i : 4 + i * 4],
    lambda x, i: x[i << 2 : (i + 1) << 2],
    lambda x, i: x[i * 4 :][:4],
    lambda x, i: x[i * 4 : i * 4 + 4][...],
    lambda x, i: x[(n := tile.i32(i * 4)) : n + 4],
    lambda x, i: x[(n := tile.u64(i * 4)) : n + 4],
]


@pytest.mark.parametrize("narrow", LENGTHS)
def test_ways_to_write_a_constant_length(cpu, narrow):
    @tile.entry
    def copy(out: tile.Out, x: tile.Tensor):
        out.store(narrow(x, tile.block_id(0)).load())

    x = whole(10)
    assert_equal(copy(tile.partition(poison(10), (4,)), x), x)


@pytest.mark.filterwarnings("ignore::tiledsl.CompileWarning")
def test_every_other_use_clips(cpu):
    @tile.entry
    def uses(out: tile.Out, x: tile.Tensor, i: int):
        w = x[i : i + 4]
        first = w.partition((1,)).load((0,))[0]
        assert out[2:100].load().shape == (4,)
        out.store(tile.stack([w.shape[0], w[0], first, w.gather(0), w[1:][0], w[0:1].load()[0]]))

    out = uses(tile.partition(np.zeros(6, np.int64), (6,)), np.arange(10, 20), -1)
    assert out.tolist() == [3, 10, 10, 10, 11, 10]


def test_a_constant_start_below_zero_serves_only_as_a_window(cpu):
    @tile.entry
    def first(out: tile.Out, x: tile.Tensor, use: tile.Const[object]):
        out.store(use(x[-1:3]))

    out, x = tile.partition(poison(4), (4,)), np.float32([1, 2, 3, 4])
    assert_equal(first(out, x, lambda w: w.load(pad=9)), [9, 1, 2, 3])
    with pytest.raises(tile.CompileError, match="do not wrap"):
        first(out, x, lambda w: w[0])


def test_a_slice_of_run_time_length_is_no_window(cpu):
    @tile.entry
    def load(x: tile.Tensor, n: int):
        print(x[0:4, n : 2 * n].load())

    with pytest.raises(tile.CompileError, match=r"axis 1 .* \[i : i \+ 64\]"):
        load[1](whole((4, 4)), 1)


@tile.entry
def shifted_product(
    y: tile.Out, x: tile.Tensor, w: tile.Tensor, at: tile.Tensor, top: tile.Const[int]
):
    (BM, BN), (i, j) = y.shape, y.origin
    rows, i = x[top:] if top else x, i + at[0]
    acc = tile.zeros((BM, BN))
    for k in range(at[1] * 8, x.shape[1], 64):
        acc = tile.mma(rows[i : i + BM, k : k + 64].load(), w[k : k + 64, j : j + BN].load(), acc)
    y.store(acc.fill(0))


@pytest.mark.parametrize("top", [0, 11])
def test_factors_that_start_before_their_views(device, top):
    x, w = whole((60, 72), tile.f16), whole((72, 64), tile.f16, seed=1)
    for shift in (-5, 2**32):
        y = tile.partition(poison((64, 64)), (64, 64))
        product = x[top:].astype(np.float32) @ w.astype(np.float32)
        y = shifted_product(y, x, w, np.array([shift, -1]), top)
        assert_equal(y, window(product, (shift, 0), (64, 64)))


@tile.entry
def product(y: tile.Out, x: tile.Tensor, w: tile.Tensor, g: int):
    (BM, BN), (i, j) = y.shape, y.origin
    acc = tile.zeros((BM, BN))
    for k in range(g, x.shape[1], 64):
        acc = tile.mma(x[i : i + BM, k : k + 64].load(), w[g, k : k + 64, j : j + BN].load(), acc)
    y.store(acc)


@pytest.mark.parametrize(("target", "copy"), [("sm_90a", "tma_load"), ("sm_80", "copy_async")])
def test_windows_take_the_fast_paths_of_a_product(target, copy):
    x, w = tile.spec((512, 512), tile.bf16), tile.spec((2, 512, 512), tile.bf16)
    even = product.compile(tile.partition(x, (128, 128)), x, w, 0, target=target)
    at = tile.spec((2,), tile.i64)
    w = tile.spec((512, 512), tile.bf16)
    anywhere = shifted_product.compile(
        tile.partition(tile.spec((512, 512), tile.f32), (128, 128)), x, w, at, 0, target=target
    )
    assert "overlap(" not in even.scheduled_ir
    assert "overhang" not in even.scheduled_ir
    for compiled in (even, anywhere):
        assert copy in compiled.scheduled_ir
        assert "shared_store" not in compiled.scheduled_ir


@pytest.mark.parametrize("start", [-3, 0, 5, 12])
@pytest.mark.parametrize("end", [-1, 2, 7, 40])
def test_a_window_whose_end_is_held(cpu, start, end):
    @tile.entry
    def held(out: tile.Mut, x: tile.Tensor, start: int, end: int):
        out[:8] = x[start : min(end, start + 8)].load(pad=-1)
        out[8] = x[start : min(start + 8, end)].shape[0]

    x, out = np.arange(10), np.zeros(9, np.int64)
    held[1](out, x, start, end)
    expected = [n if 0 <= n < min(end, 10) else -1 for n in range(start, start + 8)]
    assert out.tolist() == [*expected, sum(n >= 0 for n in expected)]
