"""Tutorial 8: a small network as three launches, relu((data @ w0) @ w1).

Launches are asynchronous and keep their order, so only `.numpy()` waits. Both products use one
helper, which is inlined. Each batch of data is independent of the others.
"""

import tiledsl as tile


def product(x, y, row, column, BM, BN, BK):
    xs, ys = x.partition((BM, BK)), y.partition((BK, BN))
    acc = tile.zeros((BM, BN), tile.f32)
    for k in range(xs.count[1]):
        acc = tile.mma(xs.load((row, k)), ys.load((k, column)), acc)
    return acc


@tile.entry
def gemm(z: tile.Out, x: tile.Tensor, y: tile.Tensor, BK: tile.Const[int]):
    z.store(product(x, y, tile.block_id(0), tile.block_id(1), *z.shape, BK))


@tile.entry
def matvec(z: tile.Out, x: tile.Tensor, column: tile.Tensor, BK: tile.Const[int]):
    z.store(product(x, column, tile.block_id(0), 0, z.shape[0], 1, BK).reshape(z.shape))


@tile.entry
def relu(z: tile.Out):
    z.store(tile.maximum(z.load(), 0))


def mlp(data, w0, w1, size=4):
    hidden = tile.device.empty((data.shape[0], w0.shape[1]), data.dtype)
    out = tile.device.empty(data.shape[0], data.dtype)
    gemm(hidden.partition((size, size)), data, w0, size)
    matvec(out.partition((size,)), hidden, w1[:, None], size)
    return relu(out.partition((size,)))


if __name__ == "__main__":
    w0, w1 = tile.device.ones((16, 16)), tile.device.ones(16)
    batches = [tile.device.ones((16, 16)) for _ in range(2)]
    for out in [mlp(data, w0, w1) for data in batches]:
        assert (out.numpy() == 256).all()
        print(out.numpy())
