"""One small kernel for each core operation on tiles."""

import math

import numpy as np

import tiledsl as tile


@tile.entry
def reduce_sum(out: tile.Out, x: tile.Tensor, N: tile.Const[int] = 128):
    out.store(tile.reduce(x.partition((N,)).load((0,)), 0, 0, lambda a, b: a + b))


@tile.entry
def reduce_max(out: tile.Out, x: tile.Tensor, N: tile.Const[int] = 128):
    out.store(tile.reduce(x.partition((N,)).load((0,)), 0, -math.inf, lambda a, b: max(a, b)))


@tile.entry
def scan_in_place(x: tile.Out):
    x.store(tile.scan(x.load(), 0, 0, lambda earlier, later: earlier + later))


@tile.entry
def reduce_onto(x: tile.Out, counter: tile.Out):
    counter.store(counter.load() + tile.reduce(x.load(), 0, 0, lambda a, b: a + b))


@tile.entry
def cat(out: tile.Out, a: tile.Tensor, b: tile.Tensor):
    half = (out.shape[0] // 2,)
    out.store(tile.cat((a.partition(half).load((0,)), b.partition(half).load((0,)))))


@tile.entry
def broadcast(out: tile.Out, x: tile.Tensor):
    out.store(x.load_like(out) + tile.broadcast(tile.full((1,), 10, x.dtype), out.shape))


@tile.entry
def iota(out: tile.Out):
    out.store(out.origin[0] + tile.iota(out.shape[0]))


@tile.entry
def permute(out: tile.Out, x: tile.Tensor):
    rows, columns = out.shape
    piece = x.partition((columns, rows)).load((tile.block_id(1), tile.block_id(0)))
    out.store(tile.permute(piece, (1, 0)))


def whole(shape, dtype=np.float32):
    """An output that one block writes."""
    return tile.partition(np.zeros(shape, dtype), shape)


if __name__ == "__main__":
    ones, ramp = np.ones(128, np.float32), np.arange(128, dtype=np.float32)
    print("sum", reduce_sum(whole((1,)), ones))
    print("max", reduce_max(whole((1,)), ramp))
    print("scan", scan_in_place(tile.partition(ones.copy(), (128,)))[-4:])
    print("counter", reduce_onto(tile.partition(ones, (128,)), whole((1,)))[1])
    print("cat", cat(whole((128,)), ones[:64], 2 * ones[:64])[62:66])
    print("broadcast", broadcast(whole((128,)), ramp)[-4:])
    print("iota", iota(whole((128,), np.int32))[-4:])
    print("permute", permute(whole((16, 8)), ramp.reshape(8, 16))[0])
