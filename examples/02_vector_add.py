"""Tutorial 2: cut the output into pieces, and each block computes one.

`x.load_like(z)` is the tile of `x` that lies where this block's piece of `z` lies. A piece may hang
over the edge of its array: those positions are neither read nor written.
"""

import numpy as np

import tiledsl as tile


@tile.entry
def add(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
    z.store(x.load_like(z) + y.load_like(z))


if __name__ == "__main__":
    x, y = tile.device.randn((32, 32), seed=1), tile.device.randn((32, 32), seed=2)
    z = add(tile.device.empty((32, 32)).partition((4, 4)), x, y)
    np.testing.assert_array_equal(z.numpy(), x.numpy() + y.numpy())
    print("64 blocks added 4x4 pieces; the first row starts", z.numpy()[0, :4])
