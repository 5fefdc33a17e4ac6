"""Factors that are computed, and so reach shared memory from registers."""

import pytest
from support import assert_equal, poison, whole, wide

import tiledsl as tile


@tile.entry
def chained(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
    scores = (x[:64, :32].load() @ y[:32, :64].load()).astype(x.dtype)
    z.store(scores.T @ x[:64, :32].load())


def test_a_product_s_result_is_stored_in_whole_fragments(device):
    x, y, z = whole((64, 32), tile.f16, limit=2), whole((32, 64), tile.f16, 1, 2), poison((64, 32))
    arguments = tile.partition(z, z.shape), x, y
    assert_equal(chained(*arguments), (wide(x) @ wide(y)).T @ wide(x))
    assert "stmatrix" in chained.compile(*arguments, target="sm_90a").ptx


@tile.entry
def normalised(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
    t = y[:144, :16].load()
    t = t - tile.max(t, axis=1, keepdims=True)
    t = t - tile.sum(t * t, axis=1, keepdims=True)
    z.store(x[:16, :144].load() @ t.astype(x.dtype))


@pytest.mark.parametrize("warps", [3, 5])
def test_rows_that_only_resemble_fragments(device, warps):
    x, y = whole((16, 144), tile.f16), whole((144, 18), seed=1)[:, :16]
    t = y - y.max(axis=1, keepdims=True)
    z = normalised.options(num_warps=warps)(tile.partition(poison((16, 16)), (16, 16)), x, y)
    assert_equal(z, wide(x) @ (t - (t * t).sum(axis=1, keepdims=True)))
