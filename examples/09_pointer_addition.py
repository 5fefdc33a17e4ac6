"""Tutorial 9: raw pointers, for memory that is not an array that tiledsl knows.

A pointer has no shape, so nothing checks it: the kernel makes views of it, and the launch names the
grid. From there on views work as always, edges included.
"""

import numpy as np

import tiledsl as tile


def tiles_of(pointer, length, size):
    return tile.view(pointer, (length,)).partition((size,))


@tile.entry
def add(
    z: tile.Pointer[tile.f32],
    x: tile.Pointer[tile.f32],
    y: tile.Pointer[tile.f32],
    length: int,
    SIZE: tile.Const[int] = 4,
):
    zs, xs, ys = (tiles_of(pointer, length, SIZE) for pointer in (z, x, y))
    index = (tile.block_id(0),)
    zs.store(index, xs.load(index) + ys.load(index))


if __name__ == "__main__":
    x, y, z = tile.device.arange(32, tile.f32), tile.device.ones(32), tile.device.empty(32)
    add[32 // 4](z.ptr, x.ptr, y.ptr, 32)
    np.testing.assert_array_equal(z.numpy(), np.arange(32) + 1)
    print(z.numpy())
