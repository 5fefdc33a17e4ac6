"""Sums across blocks, each written as one kernel with a `tile.Sum`."""

import functools

import torch

import tiledsl as tile

from .case import Case, named, normal


@tile.entry
def column_sums_kernel(total: tile.Sum, x: tile.Tensor, piece: tile.Const[tuple[int, int]]):
    i, j = tile.block_id(0), tile.block_id(1)
    total.partition(piece[1:]).add((j,), x.partition(piece).load((i, j)).sum(axis=0))


def column_sums(rows, columns):
    out, x = normal(columns), normal(rows, columns)
    contenders = {
        "tiledsl": [
            functools.partial(column_sums_kernel[tuple(map(tile.cdiv, x.shape, p))], out, x, p)
            for p in [(128, 64), (64, 128), (32, 256)]
        ],
        "PyTorch": [functools.partial(torch.sum, x, 0, out=out)],
    }
    return Case(out, x.float().sum(0), (x.nbytes + out.nbytes) / 1e9, "GB/s", contenders)


@tile.entry
def weight_gradient_kernel(
    dw: tile.Sum, x: tile.Tensor, dy: tile.Tensor, piece: tile.Const[tuple[int, int]]
):
    part, i, j = tile.block_id(0), tile.block_id(1), tile.block_id(2)
    xs, dys = x.T.partition((piece[0], 64)), dy.partition((64, piece[1]))
    acc = tile.zeros(piece)
    for k in range(part, dys.count[0], tile.num_blocks(0)):
        acc = tile.mma(xs.load((i, k)), dys.load((k, j)), acc)
    dw.partition(piece).add((i, j), acc)


def weight_gradient(m, n, k):
    """`x.T @ dy`, in as many parts as give each multiprocessor a block."""
    out, x, dy = normal(m, n), normal(k, m), normal(k, n)
    processors = torch.cuda.get_device_properties().multi_processor_count

    def launch(piece):
        rows, columns = map(tile.cdiv, out.shape, piece)
        grid = max(processors // (rows * columns), 1), rows, columns
        return functools.partial(weight_gradient_kernel[grid], out, x, dy, piece)

    contenders = {
        "tiledsl": [launch(piece) for piece in [(128, 256), (256, 128), (128, 128)]],
        "PyTorch": [functools.partial(torch.mm, x.T, dy, out=out)],
    }
    return Case(out, x.T.float() @ dy.float(), 2 * m * n * k / 1e12, "TFLOP/s", contenders)


MEMORY_CASES = named(column_sums, "bf16", (32768, 4096))
PRODUCT_CASES = named(weight_gradient, "bf16", (1024, 1024, 65536))
