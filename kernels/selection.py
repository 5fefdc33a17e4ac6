"""Kernels that pick elements: by index, at random, or by rank."""

import math

import tiledsl as tile

from ._loads import as_f32


@tile.entry
def embedding(out: tile.Out, table: tile.Tensor, indices: tile.Tensor) -> None:
    rows = indices.partition(out.shape[:1]).load((tile.block_id(0),))
    columns = out.origin[1] + tile.iota(out.shape[1])
    out.store(table.gather((rows[:, None], columns), pad=math.nan))


@tile.entry
def dropout(out: tile.Out, x: tile.Tensor, p: float, seed: int) -> None:
    assert out.ndim == 1, "`out` must be flat"
    kept = tile.rand(seed, out.origin[0] + tile.iota(out.shape[0])) >= p
    out.store(tile.where(kept, as_f32(x, out) * (1 / (1 - p)), 0))


@tile.entry
def topk(
    values: tile.Out,
    indices: tile.Out,
    x: tile.Tensor,
    origins: tile.Tensor | None,
    chunk: tile.Const[int],
) -> None:
    """A piece, of shape (rows, k), gets the greatest of one chunk of each of its rows.

    If `x` is the result of an earlier round, `origins` has the indices that came with it.
    """
    (rows, k), i, j = values.shape, tile.block_id(0), tile.block_id(1)
    best, places = tile.topk(x.partition((rows, chunk)).load((i, j)), k)
    places += j * chunk
    if origins is not None:
        places = origins.gather((i * rows + tile.iota(rows)[:, None], places))
    values.store(best)
    indices.store(places)
