"""`embedding`, `dropout` and `topk`."""

import numpy as np
import pytest
from support import assert_close, assert_equal, normal, whole, wide
from support.library import scattered

import tiledsl as tile
from tiledsl import kernels as K


@pytest.mark.parametrize(
    ("depth", "dtype", "index"), [(1100, tile.bf16, np.int64), (13, tile.f32, np.int32)], ids=str
)
def test_embedding(device, depth, dtype, index):
    table, indices = normal((9, depth), dtype), index([[3, 8, 0], [9, 3, -1]]).T
    expected = np.where(
        ((indices >= 0) & (indices < 9))[..., None], wide(table)[indices % 9], np.nan
    )
    assert_equal(K.embedding(table, indices), expected)


@tile.entry
def uniform(out: tile.Out, seed: int):
    out.store(tile.rand(seed, tile.iota(out.shape[0])))


@pytest.mark.parametrize("dtype", [tile.f32, tile.bf16], ids=str)
def test_dropout(device, monkeypatch, dtype):
    x = normal((3, 701), dtype)
    out = K.dropout(x, 0.25, seed=7)
    monkeypatch.setenv("TILEDSL_DEVICE", "cpu")
    kept = uniform(tile.partition(np.empty(x.size, np.float32), (x.size,)), 7) >= 0.25
    assert 0.7 < kept.mean() < 0.8
    assert_close(out, wide(x) * kept.reshape(x.shape) / 0.75)


def test_dropout_follows_the_seed_and_not_the_strides(cpu):
    x = normal((30, 7))
    assert_equal(K.dropout(scattered(x), 0.5, 1), K.dropout(x, 0.5, 1))
    assert (K.dropout(x, 0.5, 2) != K.dropout(x, 0.5, 1)).any()
    assert_equal(K.dropout(x, 0, 1), x)
    assert_equal(K.dropout(x, 1, 1), 0 * x)


def check_topk(shape, k, dtype):
    x = whole(shape, dtype, limit=200)
    x[..., -1], x[..., 1] = 200, -np.inf
    order = np.argsort(-wide(x), axis=-1, kind="stable")[..., :k]
    values, indices = K.topk(x, k)
    assert_equal(indices, order)
    assert_equal(values, np.take_along_axis(x, order, axis=-1))


@pytest.mark.parametrize(
    ("shape", "k", "dtype"), [((3, 21), 21, tile.f32), ((1026,), 5, tile.bf16)], ids=str
)
def test_topk(device, shape, k, dtype):
    check_topk(shape, k, dtype)


@pytest.mark.parametrize(("length", "k"), [(3900, 250), (5200, 250), (2049, 1), (9001, 7)])
def test_topk_in_rounds_and_by_runs(cpu, length, k):
    check_topk((2, 1, length), k, tile.f16)


def test_topk_of_a_long_row_with_few_finite_values(device):
    x = np.full(2051, -np.inf, np.float32)
    x[[700, 2050]] = np.nan, 1
    values, indices = K.topk(x, 3)
    assert_equal(indices, [700, 2050, 0])
    assert_equal(values, x[indices])


@pytest.mark.parametrize(
    ("k", "dtype"), [(1, tile.f16), (50, tile.bf16), (1024, tile.f32)], ids=str
)
def test_topk_of_a_vocabulary(gpu, k, dtype):
    check_topk((3, 50257), k, dtype)
