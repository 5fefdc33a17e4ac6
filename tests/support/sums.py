"""Kernels with a `tile.Sum`, and limits under which small launches are planned as large ones."""

import tiledsl as tile
from tiledsl.codegen.sums import planning


@tile.entry
def column_sums(total: tile.Sum, x: tile.Tensor, piece: tile.Const[tuple[int, ...]] = (8, 16)):
    i, j = tile.block_id(0), tile.block_id(1)
    total.partition(piece[1:]).add((j,), x.partition(piece).load((i, j)).sum(axis=0))


@tile.entry
def histogram(counts: tile.Sum, values: tile.Tensor, size: tile.Const[int] = 8):
    counts.scatter_add((values.partition((size,)).load((tile.block_id(0),)),), 1)


@tile.entry
def split_product(
    z: tile.Sum, x: tile.Tensor, y: tile.Tensor, sizes: tile.Const[tuple] = (64, 64, 32)
):
    (BM, BN, BK), part, i, j = sizes, tile.block_id(0), tile.block_id(1), tile.block_id(2)
    xs, ys, acc = x.partition((BM, BK)), y.partition((BK, BN)), tile.zeros((BM, BN))
    for k in range(part, xs.count[1], tile.num_blocks(0)):
        acc = tile.mma(xs.load((i, k)), ys.load((k, j)), acc)
    z.partition((BM, BN)).add((i, j), acc)


@tile.entry
def one_product_each(
    z: tile.Sum, x: tile.Tensor, y: tile.Tensor, sizes: tile.Const[tuple] = (64, 64, 32)
):
    (BM, BN, BK), k, i, j = sizes, tile.block_id(0), tile.block_id(1), tile.block_id(2)
    product = x.partition((BM, BK)).load((i, k)) @ y.partition((BK, BN)).load((k, j))
    z.partition((BM, BN)).add((i, j), product)


def anew(kernel):
    """The same kernel, with none of the plans that it has made."""
    return tile.entry(kernel.__wrapped__)


def limit_blocks(monkeypatch, blocks):
    monkeypatch.setattr(planning, "MANY_BLOCKS", blocks)
    monkeypatch.setattr(planning, "ENOUGH_BLOCKS", blocks // 2 + 1)
