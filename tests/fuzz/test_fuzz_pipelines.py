"""Random loops of products, large enough for every pass that pipelines them, on exact data.

TILEDSL_FUZZ_PIPELINES=N runs N of them, and TILEDSL_FUZZ_SEED picks others.
"""

import os
import random

import numpy as np
import pytest
from support import assert_equal, poison, whole, wide

import tiledsl as tile

COUNT = int(os.environ.get("TILEDSL_FUZZ_PIPELINES", 6))
SEED = os.environ.get("TILEDSL_FUZZ_SEED", "0")
MASKS = [
    lambda row, key, a: key <= row + a,
    lambda row, key, a: (key > row - a) & (key < row + 70),
    lambda row, key, a: (key + row) % 3 != 0,
]


@tile.entry
def pipeline(
    z: tile.Out,
    x: tile.Tensor,
    y: tile.Tensor,
    q: tile.Tensor | None,
    residual: tile.Tensor | None,
    ends: tile.Tensor | None,
    a: int,
    BK: tile.Const[int],
    keeps: tile.Const[object],
    grows: tile.Const[bool],
):
    """`x @ y`, or with `q`, `(q @ x.T) @ y`. The sum may be masked, or cut short."""
    (BM, BN), i, j = z.shape, tile.block_id(0), tile.block_id(1)
    if ends is not None:
        low, high = ends[0].fill(0), ends[1].fill(0)
        x, y = (x.T[low:high].T if q is None else x[low:high]), y[low:high]
    ys, acc = y.partition((BK, BN)), tile.zeros((BM, BN))
    queries = None if q is None else q.partition((BM, 64)).load((i, 0))
    for k in range(min(ys.count[0], i + 1) if grows else ys.count[0]):
        if q is None:
            left = x.partition((BM, BK)).load((i, k))
        else:
            left = queries @ x.partition((BK, 64)).load((k, 0)).T
        if keeps is not None:
            rows, keys = i * BM + tile.iota(BM)[:, None], k * BK + tile.iota(BK)
            left = tile.where(keeps(rows, keys, a), left, 1)
        acc = tile.mma(left.astype(y.dtype), ys.load((k, j)), acc)
    z.store(acc if residual is None else acc + residual.load_like(z))


@pytest.mark.devices("sim", "cuda")
@pytest.mark.parametrize("number", range(COUNT))
def test_a_random_pipeline(device, number):
    pick = random.Random(f"{SEED} {number}").choice
    piece, BK = (pick([16, 64, 72, 128, 128, 192]), pick([40, 64, 128])), pick([16, 48, 64, 64])
    m, n, k = (pick([1, 2, 3, 5]) * size - pick([0, 0, 8, 8, 3]) for size in (*piece, BK))
    m *= pick([1, 1, 40]) if device == "cuda" else 1  # Enough for more than one wave

    def array(shape, dtype=tile.f16):
        return np.asarray(whole(shape, dtype, pick(range(99)), 2), order=pick("CCF"))

    q, residual = pick([None, array((m, 64))]), pick([None, array((m, n))])
    x = array((m, k), pick([tile.f16, tile.f16, tile.i8])) if q is None else array((k, 64))
    y, a, keeps = array((k, n)), pick(range(-70, 200)), pick([None, None, *MASKS])
    ends = pick([None, np.array([pick([0, 0, 5]), pick(range(k + 9))])])
    grows, stages = pick([False, False, True]), pick([None, None, 1, 2, 3])
    z = poison((m, n), pick([tile.f16, tile.f16, tile.f32]))
    kernel = pipeline.options(stages=stages)
    kernel(tile.partition(z, piece), x, y, q, residual, ends, a, BK, keeps, grows)

    kept = slice(None) if ends is None else slice(*ends)
    left = (wide(x) if q is None else wide(q) @ wide(x).T)[:, kept]
    rows, keys = np.arange(m)[:, None], np.arange(left.shape[1])
    left = left if keeps is None else np.where(keeps(rows, keys, a), left, 1)
    left = left * (keys // BK <= rows // piece[0]) if grows else left
    expected = left @ wide(y)[kept] + (0 if residual is None else residual)
    assert_equal(z, expected.astype(z.dtype))
