"""`tile.static`."""

import numpy as np
import pytest
from support import assert_equal, poison, whole
from support.parameter_kernels import row_sums

import tiledsl as tile


def test_a_size_becomes_a_tiles_shape(device):
    for columns in 5, 16, 5:
        x = whole((7, columns))
        assert_equal(row_sums(tile.partition(poison(7), (4,)), x), x.sum(axis=1))


def test_each_value_is_one_variant():
    @tile.entry
    def rounded(out: tile.Out, n: int):
        out.store(tile.ones(tile.static(tile.cdiv(n, 8) * 8)).sum())

    def compiled(n):
        return rounded.compile(tile.spec(4, tile.f32).partition((4,)), n)

    first = compiled(1)
    assert compiled(9) is not first and compiled(8) is first
    assert "static=8" in first.ir and str(tile.ir.parse(first.ir)) == first.ir


def test_one_static_value_may_decide_which_others_are_asked_for(cpu):
    @tile.entry
    def pick(out: tile.Out, x: tile.Tensor, is_wide: bool):
        for _ in range(out.array_shape[0]):
            shape = tile.static(x.shape) if tile.static(is_wide) else (tile.static(3), 1)
            out.store(tile.ones(shape).sum())

    calls = [((2, 5), True), ((2, 5), False), ((4, 5), True), ((9, 9), False), ((2, 5), True)]
    results = [pick(tile.partition(poison(1), (1,)), np.ones(s), w)[0] for s, w in calls]
    assert results == [10, 3, 20, 3, 10]
    assert sum(map(len, pick._definition.traces.values())) == 3


@pytest.mark.parametrize(
    ("what", "message"),
    [
        (lambda x, n: tile.block_id(0), "does not know this at launch"),
        (lambda x, n: x[0] + 1, "does not know this at launch"),
        (lambda x, n: n, "does not know this at launch"),
        (lambda x, n: x.shape[0] / 2, "takes an integer, or a tuple of them, not a run-time float"),
        (lambda x, n: tile.iota(4), "takes an integer"),
    ],
)
def test_what_the_host_does_not_know_is_refused(cpu, what, message):
    @tile.entry
    def kernel(x: tile.Tensor, n: int):
        tile.static(what(x, n))

    with pytest.raises(tile.CompileError, match=message):
        kernel[1](np.arange(3), np.array(2))
