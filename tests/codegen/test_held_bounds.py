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
    [(64, 0, ""), (63, 0, "lt"), (65, 1, ""), (64, 1, "lt"), (64, -1, "le"), (60, -1, "le lt")],
)
def test_only_the_bounds_that_can_be_crossed_are_checked(device, size, shift, checks):
    z, x = tile.partition(poison(64), (32,)), whole(size)
    assert_equal(shifted(z, x, shift), np.pad(x, 8, constant_values=7)[8 + shift :][:64])
    text = shifted.compile(z, x, shift).scheduled_ir
    assert [test for test in ("le", "lt") if f"= {test}(" in text] == checks.split()


def test_a_launch_that_crosses_a_bound_does_not_replay_one_that_kept_to_it(device):
    z, x = tile.device.empty(64), tile.device.asarray(whole(66))
    for shift in (0, 0, 2, 3, -1, 1):
        shifted(z.partition((32,)), x, shift)
        assert_equal(z.numpy(), np.pad(x.numpy(), 8, constant_values=7)[8 + shift :][:64])
