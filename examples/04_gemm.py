"""Tutorial 4: z += x @ y, for any dtype and tile sizes.

`partition` cuts an input into a grid of tiles, and the loop walks along the shared axis. A
`tile.Const` is compiled into the kernel. With f16 or bf16 arrays and pieces of (128, 256), this
same source becomes a pipeline on the tensor cores.
"""

import numpy as np

import tiledsl as tile


@tile.entry
def gemm(z: tile.Out, x: tile.Tensor, y: tile.Tensor, BK: tile.Const[int]):
    assert x.shape[1] == y.shape[0]
    BM, BN = z.shape
    i, j = tile.block_id(0), tile.block_id(1)
    xs, ys = x.partition((BM, BK)), y.partition((BK, BN))
    acc = z.load().astype(tile.f32)
    for k in range(xs.count[1]):
        acc = tile.mma(xs.load((i, k)), ys.load((k, j)), acc)
    z.store(acc)


if __name__ == "__main__":
    x, y, z = np.random.default_rng(0).standard_normal((3, 64, 64), dtype=np.float32)
    expected = z + x.astype(np.float64) @ y
    gemm(tile.partition(z, (16, 16)), x, y, BK=8)
    np.testing.assert_allclose(z, expected, atol=1e-4)
    print("largest error:", np.abs(z - expected).max())
