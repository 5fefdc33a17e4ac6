"""Kernels that pick elements: by index, at random, or by rank."""

import math

import tiledsl as tile

from ._device.loads import widened


@tile.entry
def embedding(out: tile.Out, table: tile.Tensor, indices: tile.Tensor) -> None:
    (i, j), (H, W) = out.origin, out.shape
    out.store(table[indices[i : i + H], j : j + W].load(pad=math.nan if out.dtype.is_float else 0))


@tile.entry
def dropout(out: tile.Out, x: tile.Tensor, p: float, seed: int) -> None:
    assert out.ndim == 1, "`out` must be flat"
    kept = tile.rand(seed, out.origin[0] + tile.iota(out.shape[0])) >= p
    out.store(tile.where(kept, widened(out, x)[0] * (1 / (1 - p)), 0))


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
        places = origins[i * rows + tile.iota(rows)[:, None], places]
    values.store(best)
    indices.store(places)


def _least(dtype: tile.DType) -> float:
    return -math.inf if dtype.is_float else dtype.limits[0]


@tile.entry
def run_maxima(out: tile.Out, x: tile.Tensor, run: tile.Const[int]) -> None:
    """The greatest of each `run` neighbours of a row."""
    (rows, runs), i, j = out.shape, tile.block_id(0), tile.block_id(1)
    t = x.partition((rows, runs * run)).load((i, j), pad=_least(x.dtype))
    out.store(tile.max(t.reshape((rows, runs, run)), axis=2))


@tile.entry
def topk_of_runs(
    values: tile.Out,
    indices: tile.Out,
    x: tile.Tensor,
    maxima: tile.Tensor,
    runs: tile.Const[int],
    run: tile.Const[int],
) -> None:
    """The `k` greatest values of a row lie in the `k` runs with the greatest `run_maxima`.

    A piece has shape (1, k), and a row has at most `runs` runs.
    """
    assert values.shape[0] == 1 and maxima.shape[1] <= runs
    k, i = values.shape[1], tile.block_id(0)
    _, chosen = tile.topk(maxima[i].partition((runs,)).load((0,)), k)
    starts = tile.sort(chosen.astype(tile.i32)) * run  # In order, so that ties go to the first
    candidates = x[i].gather(starts[:, None] + tile.iota(run, tile.i32), pad=_least(x.dtype))
    best, places = tile.topk(candidates.reshape((-1,)), k)
    values.store(best)
    indices.store(starts)  # Indexing a tile would compare every pair of places.
    indices.store(indices[0][places // run] + places % run)
