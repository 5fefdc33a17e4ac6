"""The kernels of examples/core_operations.py: their plain cases, then ragged random ones."""

import core_operations as core
import numpy as np
import pytest
from support import assert_close, assert_equal, normal, poison, whole, wide

import tiledsl as tile

ONES, RAMP = np.ones(128, np.float32), np.arange(128, dtype=np.float32)
RAGGED = [(1, 128), (77, 128), (700, 768), (4099, 5120)]


def out(shape, piece=None, dtype=tile.f32):
    return tile.partition(poison(shape, dtype), piece or shape)


def test_plain_cases(device):
    assert_equal(core.reduce_sum(out((1,)), ONES), [128])
    assert_equal(core.reduce_max(out((1,)), RAMP), [127])
    assert_equal(core.scan_in_place(tile.partition(ONES.copy(), (128,))), RAMP + 1)
    counter = tile.partition(np.zeros(1, np.float32), (1,))
    assert_equal(core.reduce_onto(tile.partition(ONES, (128,)), counter)[1], [128])
    assert_equal(core.cat(out((128,)), ONES[:64], 2 * ONES[:64]), [1] * 64 + [2] * 64)
    assert_equal(core.broadcast(out((128,)), RAMP), RAMP + 10)
    assert_equal(core.iota(out((128,), dtype=tile.i32)), np.arange(128))
    assert_equal(core.permute(out((16, 8)), RAMP.reshape(8, 16)), RAMP.reshape(8, 16).T)


@pytest.mark.parametrize(("length", "size"), RAGGED)
def test_reductions(device, length, size):
    x = normal(length) - 5  # Below zero, so that a zero in the padding would win the maximum.
    assert_close(core.reduce_sum(out((1,)), x, size), [wide(x).sum()])
    assert_equal(core.reduce_max(out((1,)), x, size), [x.max()])
    counter = tile.partition(np.full(1, 3, np.float32), (1,))
    assert_close(core.reduce_onto(tile.partition(x, (size,)), counter)[1], [wide(x).sum() + 3])


@pytest.mark.parametrize(("length", "size"), RAGGED)
def test_scan(device, length, size):
    x = normal(length)
    assert_close(core.scan_in_place(tile.partition(x.copy(), (size,))), wide(x).cumsum())


@pytest.mark.parametrize(("first", "second", "half"), [(64, 30, 64), (50, 64, 64), (97, 3, 100)])
def test_cat_keeps_gaps_in_place(device, first, second, half):
    a, b, expected = normal(first), normal(second, seed=1), poison(2 * half)
    expected[:first], expected[half : half + second] = a, b
    assert_equal(core.cat(out((2 * half,)), a, b), expected)


@pytest.mark.parametrize(("length", "size"), [(1, 128), (1000, 128), (1001, 96)])
def test_broadcast_and_iota(device, length, size):
    x = normal(length)
    assert_equal(core.broadcast(out((length,), (size,)), x), x + 10)
    assert_equal(core.iota(out((length,), (size,), tile.i32)), np.arange(length))


@pytest.mark.parametrize("dtype", [tile.f32, tile.bf16, tile.i64, tile.bool], ids=str)
@pytest.mark.parametrize(
    ("shape", "piece"), [((37, 21), (16, 8)), ((136, 72), (64, 64)), ((50, 100), (24, 96))]
)
def test_permute(device, shape, piece, dtype):
    x = whole(shape[::-1], dtype, limit=100 if dtype is not tile.bool else 1)
    assert_equal(core.permute(out(shape, piece, dtype), x), x.T)
