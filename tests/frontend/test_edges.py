"""The edge rule: missing positions take part in nothing."""

import numpy as np
import pytest
from support import apply, assert_close, assert_equal, normal, poison, whole, wide

import tiledsl as tile

X = whole((5, 6)) - 10
NAN = np.nan


def hanging(function, shape, x=X, size=(8, 8)):
    """`function` of a tile that hangs over the edges of `x`."""
    return apply(function, x, shape=shape, tiles=[size])


def padded(values, shape):
    out = poison(shape)
    out[tuple(map(slice, np.shape(values)))] = values
    return out


def test_variance_ignores_the_padding(device):
    x = np.array([1, 2, 3], np.float32)
    assert_close(hanging(lambda t: tile.mean((t - tile.mean(t)) ** 2), (), x, (4,)), 2 / 3)


@pytest.mark.parametrize("name", ["sum", "max", "min", "mean"])
def test_reductions_close_gaps_along_their_axis_and_keep_the_others(device, name):
    ours, numpys = getattr(tile, name), getattr(np, name)
    assert_equal(hanging(lambda t: ours(t, 0), (8,)), padded(numpys(X, 0), (8,)))
    assert_equal(
        hanging(lambda t: ours(t, 1, keepdims=True), (8, 1)), padded(numpys(X, 1)[:, None], (8, 1))
    )
    assert_equal(hanging(ours, ()), numpys(X))


def test_with_nothing_present_the_result_is_the_identity(device):
    nothing = np.zeros(0, np.float32)
    both = hanging(lambda t: tile.stack((tile.max(t), tile.prod(t))), (2,), nothing, (4,))
    assert_equal(both, [-np.inf, 1])


def test_gaps_move_through_a_reshape(device):
    ones = np.ones(70, np.float32)
    assert hanging(lambda t: tile.sum(tile.max(t.reshape((4, 32)), 1)), (), ones, (128,)) == 3
    assert_equal(
        hanging(lambda t: tile.mean(t.reshape((4, 32)), 1), (4,), ones, (128,)), [1, 1, 1, NAN]
    )
    assert_equal(hanging(lambda t: t.reshape((2, 32)), (2, 32)), padded(X, (8, 8)).reshape(2, 32))


def test_gaps_move_through_flips_slices_and_permutes(device):
    full = padded(X, (8, 8))
    assert_equal(hanging(lambda t: tile.flip(t, 1).T, (8, 8)), full[:, ::-1].T)
    assert_equal(hanging(lambda t: t[3:, 1::2], (5, 4)), full[3:, 1::2])
    assert_equal(hanging(lambda t: tile.cat((t[6], t[2])), (16,)), np.r_[full[6], full[2]])


def test_scans_skip_gaps_and_keep_them(device):
    expected = padded(X[:, ::-1].cumsum(1)[:, ::-1], (8, 8))
    assert_equal(hanging(lambda t: tile.cumsum(t, 1, reverse=True), (8, 8)), expected)


def test_where_is_missing_even_in_the_arm_not_chosen(device):
    assert_equal(hanging(lambda t: tile.where(True, 1.0, t), (8, 8)), padded(X * 0 + 1, (8, 8)))


def test_fill_and_pad_give_full_tiles(device):
    @tile.entry
    def rows(out: tile.Out, x: tile.Tensor):
        out.store(x.partition((1, 8)).load((tile.block_id(0), 0), pad=7))

    expected = np.nan_to_num(padded(X, (8, 8)), nan=7)
    assert_equal(hanging(lambda t: t.fill(7), (8, 8)), expected)
    assert_equal(rows(tile.partition(poison((8, 8)), (1, 8)), X), expected)


@pytest.mark.parametrize("dtype", [tile.f32, tile.f16], ids=str)
def test_mma_skips_what_either_side_lacks(device, dtype):
    a, b = whole((50, 20), dtype), whole((32, 30), dtype, 1)
    b[20:] = np.inf
    product = apply(
        lambda a, b: (a + 1) @ b, a, b, shape=(64, 32), dtype=tile.f32, tiles=[(64, 32), (32, 32)]
    )
    assert_equal(product, padded((wide(a) + 1) @ wide(b[:20]), (64, 32)))


def test_a_branch_keeps_the_gaps_of_the_arm_taken(device):
    @tile.entry
    def either(out: tile.Out, x: tile.Tensor, ragged: bool):
        out.store(x.partition((8,)).load((0,)) if ragged else tile.ones(8))

    assert_equal(either(tile.partition(poison(8), (8,)), X[0], True), padded(X[0], (8,)))
    assert_equal(either(tile.partition(poison(8), (8,)), X[0], False), np.ones(8))


@pytest.mark.parametrize("trips", [0, 1, 3])
def test_a_carry_gets_its_gaps_only_once_a_trip_has_run(device, trips):
    @tile.entry
    def counts(out: tile.Out, x: tile.Tensor, trips: int):
        t, seen = tile.ones(8), 0.0
        for _ in range(trips):
            seen += tile.sum(t * 0 + 1)
            t = t + x.partition((8,)).load((0,))
        out.store(t + 100 * seen)

    seen = 8 + 6 * (trips - 1) if trips else 0
    expected = padded(1 + trips * X[0] + 100 * seen, (8,)) if trips else np.ones(8)
    assert_equal(counts(tile.partition(poison(8), (8,)), X[0], trips), expected)


@pytest.mark.parametrize("first", [0, 2, 5])
def test_a_carry_that_only_some_trips_update(device, first):
    @tile.entry
    def late(out: tile.Out, x: tile.Tensor, first: int):
        t = tile.ones((2, 4))
        for i in range(4):
            if i < first:
                continue
            t = t + x.partition((1, 8)).load((i, 0)).reshape((2, 4))
        out.store(t)

    expected = 1 + padded(X[first:4].sum(0), (8,)) if first < 4 else np.ones(8)
    assert_equal(late(tile.partition(poison((2, 4)), (2, 4)), X, first), expected.reshape(2, 4))


def test_many_branches_keep_one_gap(cpu):
    @tile.entry
    def steps(out: tile.Out, x: tile.Tensor, n: int, count: tile.Const[int]):
        t = tile.zeros(8)
        for i in tile.static_range(count):
            if n > i:
                t += x.partition((8,)).load((0,))
        out.store(t)

    out = tile.partition(poison(8), (8,))
    assert_equal(steps(out, X[0], 3, 40), padded(3 * X[0], (8,)))
    assert steps.compile(out, X[0], 3, 40).ir.count("minimum") == 1


@pytest.mark.parametrize("trips", [0, 3])
def test_gaps_that_a_trip_only_moves_are_carried(device, trips):
    def step(t):
        return tile.cat((t[:, 1:], t[:, :1]), 1)[::-1] + 1

    @tile.entry
    def turned(out: tile.Out, x: tile.Tensor, trips: int):
        t = x.partition(out.shape).load((0, 0))
        for _ in range(trips):
            t = step(t)
        out.store(t.fill(99) + t.sum(0).fill(-99))

    expected = padded(X, (8, 8))
    for _ in range(trips):
        expected = np.roll(expected, -1, 1)[::-1] + 1
    sums = np.nansum(expected, 0)
    expected = np.nan_to_num(expected, nan=99) + np.where(np.isnan(expected).all(0), -99, sums)
    assert_equal(turned(tile.partition(poison((8, 8)), (8, 8)), X, trips), expected)


def test_a_gap_that_the_counter_picks_is_refused(cpu):
    def total(t):
        sums = tile.zeros(8)
        for row in range(8):
            sums += t[row]
        return sums

    with pytest.raises(tile.CompileError, match="differ from trip to trip"):
        hanging(total, (8,))


def test_gaps_that_change_from_trip_to_trip_are_refused_at_any_size(device):
    @tile.entry
    def total(out: tile.Out, x: tile.Tensor, fills: tile.Const[bool]):
        row, sums = x.partition((16,)), tile.zeros(16)
        for j in range(row.count[0]):
            e = tile.exp(row.load((j,)))
            sums += e.fill(0) if fills else e
        out.store(tile.sum(sums))

    out = tile.partition(poison(1), (1,))
    with pytest.raises(tile.CompileError, match=r"from the load at .*test_edges.py.*\.fill"):
        total(out, normal(32), False)
    assert_close(total(out, normal(37), True), [np.exp(wide(normal(37))).sum()])


@pytest.mark.parametrize(("start", "stop"), [(2, 5), (-3, 2), (4, 99), (5, 1), (99, 100)])
def test_slices_clip_to_the_view(device, start, stop):
    @tile.entry
    def part(out: tile.Mut, x: tile.Tensor, start: int, stop: int):
        t = x[1, start:stop].partition((8,)).load((0,))
        out[0, start:stop].partition((8,)).store((0,), t.fill(-1))
        out[1, 0], out[1, 1], out[1, 2] = tile.sum(t), x[start, stop], x[1:][start - 3, 0]
        out[stop + 2, 0] = 5

    out, expected, kept = poison((2, 6)), poison((2, 6)), slice(max(start, 0), stop)
    expected[0, kept] = X[1, kept]
    inside = X[start, stop] if 0 <= start < 5 and stop < 6 else 0
    expected[1, :3] = X[1, kept].sum(), inside, X[1:][start - 3, 0] if 3 <= start < 7 else 0
    part[1](out, X, start, stop)
    assert_equal(out, expected)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_slice_broadcasts_like_an_array(device, rows):
    @tile.entry
    def shifted(out: tile.Out, x: tile.Tensor, rows: int):
        out.store(x[2 : 2 + rows, 1:].load_like(out))

    x = normal((9, 7))
    out = shifted(tile.partition(poison((5, 6)), (4, 4)), x, rows)
    assert_equal(out, np.broadcast_to(x[2 : 2 + rows, 1:], (5, 6)))
