"""Loops of several products that depend on each other: their order, and that they stay right."""

import itertools
import re

import pytest
from support import assert_equal, poison
from support.recurrences import PARTS, expected, inputs, recurrence

import tiledsl as tile

HOPPER = pytest.mark.devices("sim-sm_90a", "cuda")
ORDERS = list(itertools.permutations(PARTS))


@tile.entry
def masked(o: tile.Out, x: tile.Tensor):
    rows, state = o.origin[0] + tile.iota(64)[:, None], tile.zeros(o.shape)
    for c in range(x.shape[0] // 64):
        t = x.partition(o.shape).load((c, 0), pad=0)
        scores = tile.where(rows >= c * 64 + tile.iota(64), t @ t.T, 0)
        state = scores + t @ state.astype(tile.f16)
    o.store(state)


def check(sizes, how, **options):
    arrays = inputs(*sizes)
    o = tile.partition(poison(arrays[2].shape), (1, None, sizes[3]))
    assert_equal(recurrence.options(**options)(o, *arrays, how), expected(arrays, how))


def compiled(order, DK=128, DV=128):
    q, v = (tile.spec((128, 2048, depth), tile.f16) for depth in (DK, DV))
    gates, how = tile.spec((128, 2048), tile.f32), (64, order, "values")
    return recurrence.compile(v.partition((1, None, DV)), q, q, v, gates, how, target="sm_90a")


@HOPPER
@pytest.mark.parametrize(
    ("order", "weighs"), list(zip(ORDERS, itertools.cycle(["keys", "values"])))
)
def test_the_parts_of_a_trip_come_in_any_order(device, order, weighs):
    check((3, 192, 64, 64), (64, order, weighs), stages=2)


@HOPPER
@pytest.mark.parametrize(("length", "stages"), [(256, None), (150, None), (128, 1)])
def test_two_warpgroups_share_the_products(device, length, stages):
    check((1, length, 128, 128), (64, PARTS, "values"), stages=stages)


@pytest.mark.parametrize("order", [PARTS, ("cross", "inner", "update")])
def test_a_scan_and_the_store_of_a_factor_run_under_products(order):
    code, running, covered = compiled(order), 0, set()
    for kind, pending in re.findall(r"(\w+)\((?:.*pending=(\d))?", code.scheduled_ir):
        running = int(pending) if pending else running + (kind == "mma")
        covered |= {kind} if running else set()
    assert {"scan", "reduce", "shared_store"} <= covered
    assert not code._compilation.assembly.serialises_wgmma


def test_an_interleaved_loop_still_has_its_masks_peeled():
    x = tile.spec((4096, 64), tile.f16)
    text = masked.compile(x.partition((64, 64)), x, target="sm_90a").scheduled_ir
    assert text.count("wait_mma(pending=0)") > 1


def test_scores_that_two_warpgroups_need_are_not_read_back():
    text = compiled(PARTS).scheduled_ir
    assert "warps=(4, 2)" in text and "shared<f16[64, 64]" in text
    assert not re.search(r"relayout.*f16\[64, 64\]", text)
