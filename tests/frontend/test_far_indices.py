"""Indices, bounds and steps so large that arithmetic on them could wrap."""

import itertools

import numpy as np
import pytest
from support import assert_equal, poison, whole

import tiledsl as tile

LEAST, MOST = tile.i64.limits
FAR = [2**62, 2**62 + 1, -(2**62), LEAST, LEAST + 1, MOST, 2**64 // 3 + 1, 2**32, 2**30, -(2**32)]


@tile.entry
def copy_tile(out: tile.Mut, written: tile.Mut, x: tile.Tensor, i: int, size: tile.Const[int]):
    out.partition((size,)).store((0,), x.partition((size,)).load((i,), pad=-1))
    written[1:].partition((size,)).store((i,), 7)


@tile.entry
def copy_listed_tiles(out: tile.Out, x: tile.Tensor, indices: tile.Tensor):
    out.store(x.partition(out.shape[1:]).load((indices[tile.block_id(0)],), pad=-1))


@pytest.mark.parametrize("size", [3, 4])
def test_a_far_tile_is_outside(device, size):
    x = np.arange(2.0 * size)
    for index in FAR:
        out, written = np.zeros(size), np.zeros(9)
        copy_tile[1](out, written, x, index, size)
        assert (out == -1).all() and not written.any(), index
    for indices in np.array([1, *FAR]), np.array([1, 2**63, 2**62, 2**64 - 1], np.uint64):
        out = poison((len(indices), size))
        copy_listed_tiles(tile.partition(out, (1, size)), x, indices)
        assert_equal(out[0], x[size:])
        assert (out[1:] == -1).all()


def test_a_far_constant_tile_is_outside(device):
    @tile.entry
    def kernel(out: tile.Out, x: tile.Tensor):
        out.store(x.partition((4,)).load((2**62,), pad=-1))

    assert (kernel(tile.partition(poison(4), (4,)), np.arange(8.0)) == -1).all()


def test_a_far_factor_adds_nothing_to_a_product(device):
    @tile.entry
    def kernel(out: tile.Out, a: tile.Tensor, b: tile.Tensor, tiles: tile.Tensor):
        total = tile.zeros((64, 64))
        for n in range(tiles.shape[0]):
            left = a.partition((64, 32)).load((0, tiles[n]))
            total = tile.mma(left, b.partition((32, 64)).load((tiles[n], 0)), total)
        out.store(total)

    a, b = whole((64, 64), tile.f16), whole((64, 64), tile.f16, seed=1)
    out = kernel(tile.partition(poison((64, 64)), (64, 64)), a, b, np.array([2**59, 1, 2**27]))
    assert_equal(out, a[:, 32:] @ b[32:])


@pytest.mark.parametrize("bounds", [(1, 2, MOST), (0, 2, 2**62 + 3), (MOST - 2, MOST, 1)])
def test_no_copy_runs_ahead_past_a_wrapped_index(device, bounds):
    @tile.entry
    def kernel(out: tile.Out, a: tile.Tensor, start: int, stop: int, step: tile.Const[int]):
        total = tile.zeros((64, 64))
        for n in range(start, stop, step):
            factor = a.partition((64, 32)).load((0, n - start))
            total = tile.mma(factor, factor.T, total)
        out.store(total)

    out = kernel(tile.partition(poison((64, 64)), (64, 64)), np.ones((64, 64), np.float16), *bounds)
    assert (out == 32 * len(range(*bounds))).all()


def test_far_slices_scalars_and_gathers(device):
    @tile.entry
    def kernel(out: tile.Out, x: tile.Tensor, indices: tile.Tensor):
        i, row = indices[tile.block_id(0)], x[2:]
        parts = [part.partition((2,)).load((0,), pad=-1) for part in (row[i:], row[:i])]
        gathered = row.gather((tile.full(2, i),), pad=-1)
        out.store(tile.cat((*parts, gathered, tile.stack((row[i], (tile.iota(4) + 1)[i])))))

    for indices in np.array(FAR), np.array([2**63, 2**64 - 1], np.uint64):
        out = kernel(tile.partition(poison((len(indices), 8)), (1, 8)), np.arange(8.0), indices)
        slices = np.where(indices[:, None] > 0, [-1, -1, 2, 3], [2, 3, -1, -1])
        assert_equal(out[:, :4], slices)
        assert (out[:, 4:] == [-1, -1, 0, 0]).all()


@tile.entry
def walk(out: tile.Out, bounds: tile.Tensor, x: tile.Tensor, fixed: tile.Const[int | None]):
    start, stop, step = [bounds[tile.block_id(0), n] for n in tile.static_range(3)]
    count, last, seen = 0, 0, tile.zeros(2, tile.i64)
    for i in range(start, stop, fixed or step):
        count, last, seen = count + 1, i, x.partition((2,)).load((0,))
        if count == 5:
            break
    out.store(tile.stack((count, last, tile.sum(seen * 0 + 1))))


@pytest.mark.parametrize("fixed", [None, 1, -1, 2, -3, 2**62, LEAST])
def test_a_range_is_pythons_whatever_its_bounds(device, fixed):
    ends = [LEAST, LEAST + 2, -5, 0, MOST - 2, MOST]
    steps = [fixed] if fixed else [1, -2, 3, 2**62, MOST, LEAST]
    bounds, expected = list(itertools.product(ends, ends, steps)), []
    for each in bounds:
        trips = list(itertools.islice(range(*each), 5))
        # Once a trip has run, `seen` lacks its second position.
        expected.append([len(trips), trips[-1], 1] if trips else [0, 0, 2])
    out = tile.partition(poison((len(bounds), 3), tile.i64), (1, 3))
    assert_equal(walk(out, np.array(bounds), np.ones(1, np.int64), fixed), expected)


def test_a_pointer_moves_back_by_an_unsigned_number(device):
    @tile.entry
    def kernel(p: tile.Pointer[tile.i64], back: tile.u8, size: int):
        tile.view(p + 3 - back, 1)[0] = tile.view(p, size, 0).partition((8,)).count[0]

    x = np.zeros(300, np.int64)
    size = MOST if device != "cpu" else 2**59 + 1  # NumPy refuses a larger view.
    kernel[1](x, 2, size)
    assert x[1] == -(-size // 8) and np.count_nonzero(x) == 1


def test_near_indices_pay_nothing():
    def scheduled(index):
        x = tile.spec((1001,), tile.f32)
        return copy_tile[1].compile(x, x, x, index, 4, target="sm_90a").scheduled_ir

    assert str(MOST // 4) in scheduled(2**62) and str(MOST // 4) not in scheduled(5)


def test_a_loop_between_loaded_bounds_still_gets_trips_without_masks():
    @tile.entry
    def kernel(out: tile.Out, q: tile.Tensor, k: tile.Tensor, bounds: tile.Tensor):
        total = tile.zeros((64, 1))
        for j in range(bounds[0], bounds[1]):
            scores = q.load_like(out) @ k.partition((64, 64)).load((j, 0)).T
            total += tile.sum(tile.exp(scores), 1, keepdims=True)
        out.store(total)

    q, k = tile.spec((64, 64), tile.f16), tile.spec((1000, 64), tile.f16)
    compiled = kernel.compile(
        q.partition((64, 64)), q, k, tile.spec((2,), tile.i64), target="sm_80"
    )
    assert "edge=" in compiled.scheduled_ir
