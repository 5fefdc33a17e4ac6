"""Tutorial 5: a softmax that reads and writes each element once.

A piece holds whole rows. If it is wider than they are, the reductions skip the missing positions,
so there is no mask to write and no padding value to choose.
"""

import numpy as np

import tiledsl as tile


@tile.entry
def softmax(out: tile.Out, x: tile.Tensor):
    rows = x.load_like(out)
    e = tile.exp(rows - tile.max(rows, axis=1, keepdims=True))
    out.store(e / tile.sum(e, axis=1, keepdims=True))


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((4, 8), dtype=np.float32)
    out = softmax(tile.partition(np.empty_like(x), (2, 8)), x)
    np.testing.assert_allclose(out, np.exp(x) / np.exp(x).sum(axis=1, keepdims=True), rtol=1e-5)
    print("each row sums to", out.sum(axis=1))
