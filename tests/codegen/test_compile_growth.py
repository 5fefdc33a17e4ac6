"""The work of compiling an unrolled kernel, counted in calls, keeps in step with its size."""

import cProfile
import pstats
import re

import numpy as np
import pytest
from support import assert_equal, poison, whole

import tiledsl as tile


def row(x, start=0):
    return x[start:].partition((32,)).load((tile.block_id(0),))


def scalars(out, x, t, i):
    out[i] = x[i] * 2
    return t


def tiles(out, x, t, i):
    out.partition((32,)).store((i,), x.partition((32,)).load((i,)))
    return t


def shifted_loads(out, x, t, i):
    return t + row(x, i)


def branches_with_gaps(out, x, t, i):
    return t + row(x) if x[i] > 0 else t


def asserts(out, x, t, i):
    assert tile.max(t) < 100
    return t * 2 + 1


@tile.entry
def unrolled(out: tile.Mut, x: tile.Tensor, step: tile.Const[object], trips: tile.Const[int]):
    t = x.partition((32,)).load((0,), pad=0)
    for i in tile.static_range(trips):
        t = step(out, x, t, i)
    out.partition((32,)).store((0,), t)


def llvm_of(step, trips):
    x = tile.spec((10001,), tile.f32)
    return unrolled[999].compile(x, x, step, trips, target="sm_90a").llvm


@pytest.mark.parametrize("step", [scalars, tiles, shifted_loads, branches_with_gaps, asserts])
def test_each_trip_costs_the_same(step, monkeypatch):
    def calls(trips):
        with cProfile.Profile() as profile:
            llvm_of(step, trips)
        return pstats.Stats(profile).total_calls

    monkeypatch.setenv("TILEDSL_CACHE", "off")
    llvm_of(step, 2)
    few, more, most = calls(12), calls(24), calls(60)
    assert (most - more) / 36 < 1.01 * (more - few) / 12


def test_few_addresses_share_a_stride():
    """LLVM takes quadratic time in those that do."""
    llvm = llvm_of(scalars, 200)
    moves = dict(re.findall(r'(%v\d+) = call i64 asm "(mov.*?)"', llvm))
    strides = [moves.get(name, name) for name in re.findall(r"mul i64 \d+, (%[\w.]+)", llvm)]
    assert len(strides) >= 400 and max(map(strides.count, strides)) <= 70


def test_many_accesses_and_many_edges_give_the_right_values(device):
    @tile.entry
    def kernel(sums: tile.Out, copy: tile.Mut, x: tile.Tensor):
        total = tile.zeros(32)
        for i in tile.static_range(70):
            total += row(x, i)
            copy[i] = x[i]
        sums.store(total.fill(-1))

    x, copy = whole(180)[::2], poison(70)
    sums = poison(32)
    kernel(tile.partition(sums, (32,)), copy, x)
    assert_equal(sums, [*np.convolve(x, np.ones(70), "valid"), *[-1] * 11])
    assert_equal(copy, x[:70])
