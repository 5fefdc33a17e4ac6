"""Kernels that add along an axis. A block walks along it in tiles that are `depth` long."""

import tiledsl as tile

from ._tiling.pieces import replaced


@tile.entry
def partial_sums(
    out: tile.Out, x: tile.Tensor, axis: tile.Const[int], depth: tile.Const[int], trips: int
) -> None:
    """Along `axis`, each element of `out` is the sum of `trips` tiles. Pieces are 1 long there."""
    shape = replaced(out.shape, axis, depth)
    block = tuple([tile.block_id(each) for each in tile.static_range(x.ndim)])
    tiles, first = x.partition(shape), block[axis] * trips
    total = tile.zeros(shape)
    for j in range(first, min(first + trips, tiles.count[axis])):
        total += tiles.load(replaced(block, axis, j), pad=0)
    out.store(tile.sum(total, axis, keepdims=True))


@tile.entry
def cumsum(
    out: tile.Out,
    x: tile.Tensor,
    totals: tile.Tensor | None,
    axis: tile.Const[int],
    depth: tile.Const[int],
    reverse: tile.Const[bool] = False,
) -> None:
    """If several pieces lie along `axis`, `totals` has the running sum of whole pieces."""
    shape, across = replaced(out.shape, axis, depth), replaced(out.shape, axis, 1)
    tiles, sums = x.view_like(out).partition(shape), out.partition(shape)
    before = tile.zeros(across)
    if totals is not None:
        block = tuple([tile.block_id(each) for each in tile.static_range(x.ndim)])
        neighbour = replaced(block, axis, block[axis] + (1 if reverse else -1))
        before = totals.partition(across).load(neighbour, pad=0)
    for j in range(tiles.count[axis]):
        index = replaced((0,) * x.ndim, axis, tiles.count[axis] - 1 - j if reverse else j)
        t = tiles.load(index, pad=0)
        sums.store(index, before + tile.cumsum(t, axis, reverse))
        before += tile.sum(t, axis, keepdims=True)
