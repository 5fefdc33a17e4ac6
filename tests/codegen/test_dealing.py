"""However a persistent kernel orders its pieces, it runs each once, and its blocks end together."""

import itertools
import math

import numpy as np
import pytest
from support import assert_equal, whole, wide

import tiledsl as tile
from tiledsl.codegen.schedule.context import PassContext
from tiledsl.codegen.schedule.dealing import Slope, find_slope, sorted_ids
from tiledsl.codegen.schedule.simplify import simplify
from tiledsl.codegen.targets import Options, find_target
from tiledsl.ir.builder import Builder
from tiledsl.ir.core import Constant, Region

RANGES = {
    "rising": lambda ids, trips: range(ids[1] + 1),
    "falling": lambda ids, trips: range(ids[0], 8),
    "sliding": lambda ids, trips: range(ids[1], ids[1] + 2),
    "window": lambda ids, trips: range(max(ids[1] - 2, 0), ids[1] + 1),
    "loaded": lambda ids, trips: range(trips[ids[0], ids[1]]),
    "loaded and rising": lambda ids, trips: range(min(trips[ids[0], 0], ids[2] + 1)),
}


@tile.entry
def uneven(z: tile.Out, x: tile.Tensor, trips: tile.Tensor, walk: tile.Const[object]):
    acc, xs = z.load()[0], x.partition((64, 16))
    for k in walk([tile.block_id(axis) for axis in range(3)], trips):
        acc = tile.mma(xs.load((k, 0), pad=0), x.partition((16, 16)).load((0, 0)).T, acc)
    z.store(acc)


def check(grid, walk):
    x, trips = whole((64 * 10, 16), tile.f16), abs(whole(grid[:2], tile.i32))
    products = np.concatenate([wide(x) @ wide(x[:16]).T, np.zeros((64 * grid[1], 16))])
    z = np.ones((grid[0], 64 * grid[1], 16 * grid[2]), np.float32)
    expected = wide(z).reshape(grid[0], grid[1], 64, grid[2], 16)
    for h, i, j in np.ndindex(grid):
        expected[h, i, :, j] += products.reshape(-1, 64, 16)[RANGES[walk]((h, i, j), trips)].sum(0)
    found = uneven(tile.partition(z, (1, 64, 16)), x, trips, RANGES[walk])
    assert_equal(found, expected.reshape(z.shape))


@pytest.mark.parametrize("grid", [(1, 1, 1), (1, 5, 1), (7, 3, 1), (3, 4, 3)], ids=str)
@pytest.mark.parametrize("walk", RANGES)
def test_each_piece_runs_once(device, grid, walk):
    check(grid, walk)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("grid", [(37, 9, 5), (11, 23, 31)], ids=str)
@pytest.mark.parametrize("walk", RANGES)
def test_each_piece_runs_once_in_many_waves(device, grid, walk):
    check(grid, walk)


@pytest.mark.parametrize("walk", RANGES)
def test_only_work_that_is_loaded_tapers(walk):
    z, x = tile.spec((8, 640, 16), tile.f32), tile.spec((640, 16), tile.f16)
    arguments = z.partition((1, 64, 16)), x, tile.spec((8, 10), tile.i32), RANGES[walk]
    kernel = tile.ir.parse(uneven.compile(*arguments, target="sm_90a").scheduled_ir)
    assert ("tapers" in kernel.attributes) == ("loaded" in walk)


@pytest.mark.parametrize(
    ("walk", "slope"),
    [
        *(("rising", (1, True)), ("falling", (0, False)), ("window", (1, True))),
        *(("sliding", None), ("loaded", None), ("loaded and rising", (2, True))),
    ],
)
def test_work_that_rises_or_falls_is_noticed(walk, slope):
    z, x = tile.spec((8, 640, 16), tile.f32), tile.spec((640, 16), tile.f16)
    arguments = z.partition((1, 64, 16)), x, tile.spec((8, 10), tile.i32), RANGES[walk]
    assert find_slope(tile.ir.parse(uneven.compile(*arguments, target="sm_90a").ir)) == slope


@pytest.mark.parametrize(
    ("walk", "slope"),
    [
        (lambda ids, trips: range(0, 2 * ids[1] + 1, 2), (1, True)),
        (lambda ids, trips: range(2 * ids[1], 20, 2), (1, False)),
        (lambda ids, trips: range(2 * ids[1], 2 * ids[1] + 4, 2), None),
        (lambda ids, trips: reversed(range(ids[1] + 1)), (1, True)),
        (lambda ids, trips: range(10 - ids[1]), (1, False)),
    ],
)
def test_a_slope_is_the_same_with_any_step(walk, slope):
    z, x = tile.spec((8, 640, 16), tile.f32), tile.spec((640, 16), tile.f16)
    kernel = tile.ir.parse(uneven.compile(z.partition((1, 64, 16)), x, x, walk).ir)
    assert find_slope(simplify(kernel, PassContext(find_target("sm_90a"), Options()))) == slope


@pytest.mark.parametrize("grid", [(16, 32), (32, 32), (40, 24), (64, 32), (12, 128)], ids=str)
@pytest.mark.parametrize("rises", [True, False])
def test_causal_work_is_shared_evenly(grid, rises):
    build, work, places = Builder(Region()), np.zeros(132), []
    *extents, workers = (Constant(number, tile.i32) for number in (*grid, len(work)))
    for turn in range(math.prod(grid)):
        ids = sorted_ids(build, Constant(turn, tile.i32), extents, Slope(1, rises), workers)
        places.append(tuple(each.number for each in ids))
        work[turn % len(work)] += places[-1][1] + 2 if rises else grid[1] - places[-1][1] + 1
    assert sorted(places) == list(itertools.product(*map(range, grid)))
    assert work.max() < 1.05 * work.mean()
