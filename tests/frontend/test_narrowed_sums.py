"""A `tile.Sum` takes steps, new axes, shapes and rows, and goes through branches and loops."""

import numpy as np
import pytest
from support import assert_equal, poison, whole

import tiledsl as tile


def stepped(s, t, i):
    s[::2, 1::2][:2, :4] += t
    s[:2, ::-1][:, :4] -= t


def reshaped(s, t, i):
    s.reshape(-1)[5 * i : 5 * i + 4] += t[0]


def own_part(s, t, i):
    s[None, i, ::2][:, :4] += t[1]


def rows(s, t, i):
    s[[3, 0], :4] += t
    s[1:, :4][i : i + 1] -= t[0]


def carried(s, t, i):
    part = s[1] if i else s.T[2]
    for _ in range(i + 1):
        part[:4] += t[0]
        part = part[1:]


@tile.entry
def add(s: tile.Sum, x: tile.Tensor, function: tile.Const[object]):
    i = tile.block_id(0)
    function(s, x[i, :2, :4].load(), i)


@pytest.mark.parametrize("function", [stepped, reshaped, own_part, rows, carried])
def test_the_total_is_numpys(device, function):
    x, expected = whole((3, 2, 4)), np.zeros((4, 8), np.float32)
    for i in range(3):
        function(expected, x[i], i)
    assert_equal(add[3](poison((8, 4)).T, x, function), expected)


def test_elements_that_tiles_choose_count_every_repeat(device):
    @tile.entry
    def kernel(counts: tile.Sum, pairs: tile.Sum, x: tile.Tensor):
        t = x.partition((4,)).load(tile.block_id(0))
        counts[t] += 3
        counts[t] -= 2
        pairs[t[:, None], t].add(1)

    counts, pairs = kernel[2](poison(3), poison((2, 2), tile.i8), np.array([1, 0, 1, 1, 2, 5, 0]))
    assert (counts.tolist(), pairs.tolist()) == ([2, 3, 1], [[2, 3], [3, 9]])


def test_two_sums_cannot_change_places(cpu):
    @tile.entry
    def kernel(a: tile.Sum, b: tile.Sum):
        (a if tile.block_id(0) else b)[0].add(1)

    with pytest.raises(tile.CompileError, match="add to it on each path"):
        kernel[2](poison(1), poison(1))


def test_a_sum_can_only_be_added_to(cpu):
    @tile.entry
    def kernel(a: tile.Sum):
        a[:4] *= 2

    with pytest.raises(tile.CompileError, match="can only be added to"):
        kernel[2](poison(4))
