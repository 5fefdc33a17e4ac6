"""Indices that a launch's sizes keep inside their array are not checked."""

import numpy as np
import pytest
from support import assert_equal, poison, whole

import tiledsl as tile


@tile.entry
def shifted(z: tile.Out, x: tile.Tensor, shift: int):
    z.store(x.gather((z.origin[0] + shift + tile.iota(32),), pad=7))


@pytest.mark.parametrize(
    ("size", "shift", "checks"),
    [(64, 0, ""), (63, 0, "lt"), (65, 1, ""), (64, 1, "lt"), (64, -1, "le"), (60, -1, "u32")],
)
def test_only_the_bounds_that_can_be_crossed_are_checked(device, size, shift, checks):
    z, x = tile.partition(poison(64), (32,)), whole(size)
    assert_equal(shifted(z, x, shift), np.pad(x, 8, constant_values=7)[8 + shift :][:64])
    text = shifted.compile(z, x, shift).scheduled_ir
    tests = tile.ir.parse(text).find("le", "lt")
    assert [
        "u32" if op.operands[0].dtype is tile.u32 else op.kind for op in tests
    ] == checks.split()


def test_a_launch_that_crosses_a_bound_does_not_take_the_plan_of_one_that_kept_to_it(device):
    z, x = tile.device.empty(64), tile.device.asarray(whole(66))
    for shift in (0, 0, 2, 3, -1, 1):
        shifted(z.partition((32,)), x, shift)
        assert_equal(z.numpy(), np.pad(x.numpy(), 8, constant_values=7)[8 + shift :][:64])


@tile.entry
def looks_up(z: tile.Out, codes: tile.Tensor, table: tile.Tensor):
    z.store(table.gather((codes.load_like(z) & 15,)))


@pytest.mark.parametrize(("entries", "vector"), [(16, 8), (15, 1)])
def test_gaps_that_cannot_occur_do_not_narrow_a_store(device, entries, vector):
    codes, table = np.arange(1024).astype(np.uint8), whole(entries, tile.f16)
    z = tile.partition(poison(1024, tile.f16), (1024,))
    assert_equal(looks_up(z, codes, table), np.append(table, np.nan)[codes & 15])
    (store,) = tile.ir.parse(looks_up.compile(z, codes, table).scheduled_ir).find("store")
    assert store["vector"] == vector


@tile.entry
def less_peaks(z: tile.Out, x: tile.Tensor):
    groups = x.load_like(z).reshape(-1, 32)
    z.store((groups - groups.max(1, keepdims=True)).reshape(z.shape))


@pytest.mark.parametrize(("size", "vector"), [(1024, 8), (1000, 8), (996, 4), (999, 1)])
def test_an_edge_that_is_reshaped_and_reduced_keeps_its_vectors(device, size, vector):
    x, z = whole(size, tile.f16), tile.partition(poison(size, tile.f16), (512,))
    peaks = np.maximum.reduceat(x, range(0, size, 32)).repeat(32)[:size]
    assert_equal(less_peaks(z, x), x - peaks)
    kernel = tile.ir.parse(less_peaks.compile(z, x).scheduled_ir)
    assert [store["vector"] for store in kernel.find("store")] == [vector]
    assert len(kernel.find("reduce")) == (1 if size == 1024 else 2)
