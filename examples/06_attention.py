"""Tutorial 6: multi-head attention with an online softmax.

A block owns some query rows of one head, and walks along the keys. It keeps each row's greatest
score so far, and rescales its sums when that grows. Folding log2(e) into the scale lets it use
`exp2`, which is one instruction.
"""

import math

import numpy as np

import tiledsl as tile


@tile.entry
def attention(
    out: tile.Out, q: tile.Tensor, k: tile.Tensor, v: tile.Tensor, scale: float, BN: tile.Const[int]
):
    _, BM, D = out.shape
    batch, head = divmod(tile.block_id(0), q.shape[1])
    queries = q[batch, head].partition((BM, D)).load((tile.block_id(1), 0))
    keys, values = k[batch, head].partition((BN, D)), v[batch, head].partition((BN, D))

    top = tile.full((BM, 1), -math.inf, tile.f32)
    total, acc = tile.zeros((BM, 1), tile.f32), tile.zeros((BM, D), tile.f32)
    for j in range(keys.count[0]):
        scores = (queries @ keys.load((j, 0)).T) * (scale * math.log2(math.e))
        new_top = tile.maximum(top, tile.max(scores, axis=1, keepdims=True))
        weights, shrink = tile.exp2(scores - new_top), tile.exp2(top - new_top)
        total = total * shrink + tile.sum(weights, axis=1, keepdims=True)
        acc = tile.mma(weights.astype(v.dtype), values.load((j, 0)), acc * shrink)
        top = new_top
    out.store(acc / total)


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 32, 16), dtype=np.float32)
    out = np.empty((2, 32, 16), np.float32)
    attention(tile.partition(out, (1, 16, 16)), q, k, v, scale=0.25, BN=16)

    weights = np.exp(q @ k.swapaxes(2, 3) * 0.25)
    expected = (weights / weights.sum(axis=3, keepdims=True) @ v)[0]
    np.testing.assert_allclose(out, expected, atol=1e-5)
    print("largest error:", np.abs(out - expected).max())
