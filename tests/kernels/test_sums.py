"""`sum` and `cumsum`, on sizes that take one launch and on sizes that take several."""

import numpy as np
import pytest
from support import assert_close, assert_equal, normal, poison, whole, wide
from support.library import scattered

import tiledsl as tile
from tiledsl import kernels as K

CASES = [
    ((37, 1001), None, tile.f32),
    ((5, 4500), -1, tile.bf16),
    ((300, 131), 0, tile.f16),
    ((3, 21, 5), 1, tile.f32),
]


@pytest.mark.parametrize(("shape", "axis", "dtype"), CASES, ids=str)
@pytest.mark.parametrize("name", ["sum", "cumsum"])
def test_against_float64(device, name, shape, axis, dtype):
    x = normal(shape, dtype)
    out = getattr(K, name)(x, axis)
    assert out.dtype == x.dtype
    assert_close(out, getattr(np, name)(wide(x), axis))


@pytest.mark.parametrize("axis", [None, (), 0, (0, 2), (-1, 1)], ids=str)
@pytest.mark.parametrize("shape", [(3, 4, 5), (1, 1, 1), (3, 0, 5)], ids=str)
def test_axes_of_a_strided_sum(cpu, shape, axis):
    x = scattered(whole(shape))
    assert_equal(K.sum(x, axis), x.sum(axis))
    assert_equal(K.sum(x, axis, keepdims=True), x.sum(axis, keepdims=True))


def test_several_axes_at_once(device):
    x = whole((70, 3, 130))
    assert_equal(K.sum(x, (0, 2)), x.sum((0, 2)))


def test_a_narrow_sum_into_f32_is_not_rounded(cpu):
    x = np.ones(1001, tile.bf16.numpy)
    assert K.sum(x, out=poison(())) == 1001
    assert_equal(K.cumsum(x, 0, out=poison(1001)), np.arange(1, 1002))


@pytest.mark.parametrize(("shape", "axis"), [((37 * 1001,), 0), ((70, 3), 0)], ids=str)
def test_cumsum_from_the_end(device, shape, axis):
    x = whole(shape)
    assert_equal(K.cumsum(x, axis, reverse=True), np.flip(np.flip(x, axis).cumsum(axis), axis))


def test_cumsum_in_place(device):
    x = whole(37 * 1001)
    expected = x.cumsum()
    assert_equal(K.cumsum(x, 0, out=x), expected)


def test_millions_of_elements(gpu):
    x = whole((3001, 4099), limit=1)
    for axis in (None, 0, 1):
        assert_equal(K.sum(x, axis), wide(x).sum(axis))
        assert_equal(K.cumsum(x, axis), wide(x).cumsum(axis))
