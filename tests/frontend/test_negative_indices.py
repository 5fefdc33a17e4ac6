"""A view's index that turns negative at run time gets a warning, and its advice works."""

import warnings

import numpy as np
import pytest
from support import assert_equal, poison

import tiledsl as tile

X = np.arange(1.0, 9.0)


def in_a_loop(x, i, n):
    total = 0.0
    for j in range(n):
        total += tile.sum(x[j * 4 - 1 :].partition((4,)).load((0,)))


def guarded(x, i, n):
    if i == 0:
        return
    print(x[i - 1 :][0])


def in_later_blocks(x, i, n):
    for _ in range(i):
        print(x[i - 1 :][0])


def from_the_second_trip(x, i, n):
    for j in range(1, n):
        print(x[j - 1 :][0])


SHIFTS = [
    lambda x, i, n: x[i - 1 :],
    lambda x, i, n: x[i - n : i + n],
    lambda x, i, n: x[i - 1 : i + 3].partition((2,)),
    lambda x, i, n: x[i - 1 : i + 3][0],
    lambda x, i, n: x[i - n // 2 :],
    lambda x, i, n: x[i - (n - 1) :],
    lambda x, i, n: x[(tile.block_id(0) - 1) * n :],
    lambda x, i, n: [x[i + step :] for step in (-2, -1, 0, 1)],
    in_a_loop,
]
FROM_THE_END = [
    lambda x, i, n: x[-n:],
    lambda x, i, n: x[:-n],
    lambda x, i, n: x[-1 - i],
    lambda x, i, n: x.partition((2,)).load((-n,)),
]
MEANT = [
    lambda x, i, n: x[max(i - 1, 0) :],
    lambda x, i, n: x[(i - 1 if i else 0) :],
    lambda x, i, n: x[i - i % n :],
    lambda x, i, n: x[(i - 1) % n :],
    lambda x, i, n: x[x.shape[0] - n :],
    lambda x, i, n: x[1 - n :],
    lambda x, i, n: x[i - int(x[0]) :],
    lambda x, i, n: x[: i - 1],
    lambda x, i, n: x[i - 1 : i + 3].load(),
    lambda x, i, n: x[i - 1],
    lambda x, i, n: x.partition((2,)).load((i - 1,)),
    guarded,
    in_later_blocks,
    from_the_second_trip,
]


@tile.entry
def indexes(out: tile.Out, x: tile.Tensor, n: int, function: tile.Const[object]):
    _ = function(x, out.origin[0], n)
    out.store(0)


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        indexes(tile.partition(np.zeros(8), (4,)), X, 3, function)
    return [each for each in caught if each.category is tile.CompileWarning]


@pytest.mark.parametrize("function", SHIFTS + FROM_THE_END)
def test_one_warning_at_the_line(cpu, function):
    (warning,) = warnings_of(function)
    assert ("data shifts" if function in SHIFTS else "from the end") in str(warning.message)
    line = function.__code__.co_firstlineno + 3 * (function is in_a_loop)
    assert (warning.filename, warning.lineno) == (__file__, line)


@pytest.mark.parametrize("function", MEANT)
def test_no_warning(cpu, function):
    assert not warnings_of(function)


def test_the_shifted_halo_keeps_its_result_and_the_advice_gives_the_stencil(device):
    @tile.entry
    def stencil(out: tile.Out, x: tile.Tensor, by_window: tile.Const[bool]):
        start = out.origin[0] - 1
        if by_window:
            h = x[start : start + 6].load(pad=0)
        else:
            h = x[start:].partition((6,)).load((0,), pad=0)
        out.store(h[:-2] + h[1:-1] + h[2:])

    expected = np.convolve(X, np.ones(3), "same")
    with warnings.catch_warnings():
        warnings.simplefilter("error", tile.CompileWarning)
        assert_equal(stencil(tile.partition(poison(8), (4,)), X, True), expected)
    with pytest.warns(tile.CompileWarning, match=r"v\[start : start \+ 64\]\.load\(pad=0\)"):
        shifted = stencil(tile.partition(poison(8), (4,)), X, False)
    assert_equal(shifted, [*expected[1:5], *expected[4:]])
