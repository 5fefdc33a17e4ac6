"""Kernels that add along axes. Given a `depth`, a block walks along one in tiles that long."""

import tiledsl as tile

from ._tiling.pieces import Shape, replaced


def _adding_in(result: tile.DType) -> tile.DType:
    return result if result.bits == 64 else tile.f32


@tile.entry
def sum(total: tile.Sum, x: tile.Tensor, piece: tile.Const[Shape], axes: tile.Const[Shape]) -> None:
    """The grid has a block for each `piece` of `x`. `total` has an extent of 1 along `axes`."""
    block = [tile.block_id(axis) for axis in range(x.ndim)]
    t = (
        x.partition(piece)
        .load(tuple(block))
        .astype(_adding_in(total.dtype))
        .sum(axes, keepdims=True)
    )
    total.partition(t.shape).add(tuple(0 if n in axes else i for n, i in enumerate(block)), t)


@tile.entry
def partial_sums(
    out: tile.Out, x: tile.Tensor, axis: tile.Const[int], depth: tile.Const[int], trips: int
) -> None:
    """Along `axis`, each element of `out` is the sum of `trips` tiles. Pieces are 1 long there."""
    shape = replaced(out.shape, axis, depth)
    block = tuple([tile.block_id(each) for each in tile.static_range(x.ndim)])
    tiles, first = x.partition(shape), block[axis] * trips
    total = tile.zeros(shape, _adding_in(out.dtype))
    # Backwards, so that the L2 cache still has the tiles that `cumsum` starts with.
    for j in range(min(first + trips, tiles.count[axis]) - 1, first - 1, -1):
        total += tiles.load(replaced(block, axis, j), pad=0).astype(total.dtype)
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
    before = tile.zeros(across, _adding_in(out.dtype))
    if totals is not None:
        block = tuple([tile.block_id(each) for each in tile.static_range(x.ndim)])
        neighbour = replaced(block, axis, block[axis] + (1 if reverse else -1))
        before = totals.partition(across).load(neighbour, pad=0)
    for j in range(tiles.count[axis]):
        index = replaced((0,) * x.ndim, axis, tiles.count[axis] - 1 - j if reverse else j)
        t = tiles.load(index, pad=0).astype(before.dtype)
        sums.store(index, before + tile.cumsum(t, axis, reverse))
        before += tile.sum(t, axis, keepdims=True)
