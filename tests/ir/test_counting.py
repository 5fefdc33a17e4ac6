"""A loop that counts by hand becomes a loop over a range, and still does what Python does."""

import itertools
import sys

import numpy as np
import pytest

import tiledsl as tile


def mix(total, *values):
    for value in values:
        total = (total * 31 + value) % 1000003
    return total


def rises(a, b):
    total = 1
    while a < b:
        total, a = mix(total, a), a + 3
    return mix(total, a)


def falls(a, b):
    total, other = 1, 2 * a
    while a >= b:
        a -= 2
        total, other = mix(total, a, other), other + b
    return mix(total, a, other)


def fits(a, b):
    total = 1
    while 3 * a + 4 <= b:
        total, a = mix(total, a), a + 2
    return total


def meets(a, b):
    total, k, end = 1, a, a + 2 * abs(b)
    while k != end:
        total, k = mix(total, k), k + 2
    return total


def runs_out(a, b):
    total, left = 1, abs(b)
    while left:
        total, left, a = mix(total, a), left - 1, a + 5
    return total


def breaks_first(a, b):
    total = 1
    while True:
        if a > b:
            break
        total, a = mix(total, a), a + 1
    return mix(total, a)


def breaks_last(a, b):
    total = 1
    while True:
        total, a = mix(total, a), a - 1
        if a <= b:
            break
    return mix(total, a)


def breaks_between(a, b):
    total, k = 1, 0
    for i in range(a, 9, 2):
        total, k = mix(total, i), k + 1
        if k == b:
            break
        total += 1
    return mix(total, k)


def returns(a, b):
    for i in range(9, a, -1):
        if i < b:
            return i
    return -99


def guarded(a, b):
    total = 1
    for i in range(a, 9):
        if 2 * i < b:
            total = mix(total, i)
    return total


def guarded_and_counted(a, b):
    total = count = 0
    for i in range(a, 9):
        count += 1
        if i >= b:
            continue
        total = mix(total, i)
    return mix(total, count)


def skips_early_trips(a, b):
    total = 1
    for i in range(a, 9):
        if i > b:
            total = mix(total, i)
    return total


def wraps_its_count(a, b):
    k, total = tile.full((), 120 + a % 4, tile.i8), 1
    while k > 0:
        total, k = mix(total, int(k)), k + 3
    return total


@tile.entry
def run(out: tile.Mut, function: tile.Const[object], a: int, b: int):
    out[0] = function(a, b)


def result(function, a, b):
    run[1](out := np.zeros(1, np.int64), function, a, b)
    return out[0]


def traced(function):
    return run[1].compile(tile.spec(1, tile.i64), function, 0, 0).ir


COUNTED = rises, falls, fits, meets, runs_out, breaks_first, breaks_last, guarded


@pytest.mark.parametrize(
    "function", [*COUNTED, breaks_between, returns, guarded_and_counted, skips_early_trips]
)
def test_its_meaning_is_pythons(cpu, function):
    for a, b in itertools.product((-5, 0, 1, 4, 12), (-6, 0, 1, 3, 4, 11)):
        assert result(function, a, b) == function(a, b)
    assert function not in COUNTED or "breaks=true" not in traced(function)


@pytest.mark.parametrize("far", [sys.maxsize, -sys.maxsize - 1])
def test_a_bound_may_be_the_last_integer(cpu, far):
    for function in guarded, breaks_between, returns, *[fits, breaks_first] * (far < 0):
        assert result(function, 1, far) == function(1, far)
    assert far < 0 or result(breaks_last, 1, far) == breaks_last(1, far)


def test_a_narrow_count_still_wraps(cpu):
    assert result(wraps_its_count, 1, 0) == mix(1, 121, 124, 127)


@tile.entry
def strides(out: tile.Mut, x: tile.Tensor):
    row, columns = tile.block_id(0), tile.arange(8)
    while row < x.shape[0]:
        total = tile.zeros(8, tile.i64)
        for _ in range(3):
            total, columns = total + x.gather((row, columns), pad=0), columns + 8
        out[row], row, columns = total.sum(), row + tile.num_blocks(0), columns - 24


def test_a_step_of_the_grid_and_a_tile_that_counts(device):
    x, out = np.arange(7 * 20).reshape(7, 20), np.zeros(7, np.int64)
    strides[3](out, x)
    assert out.tolist() == x.sum(axis=1).tolist()
    assert "breaks=true" not in strides[3].compile(out, x).ir
