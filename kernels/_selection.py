"""Host functions for the kernels of `selection`."""

import math

import tiledsl as tile

from . import _pieces
from . import selection as kernels
from ._arguments import INDICES, as_float, as_integer, check, check_rank, output, outputs, refuse
from ._arrays import Array, empty
from ._launch import matrix_shape, over_positions, reshaped, writing_as

_LARGEST_K = 1024


def embedding(table: Array, indices: Array, *, out: Array | None = None) -> Array:
    """`table[indices]`. An index that is negative or too large gives a row of NaN."""
    dtype = check("table", table)
    if table.ndim != 2:
        raise refuse("table", f"has shape {tuple(table.shape)}, but must be a matrix")
    check("indices", indices, INDICES)
    out = output(out, table, (*indices.shape, table.shape[1]), dtype)
    shape = matrix_shape(out)
    piece = _pieces.fitted(shape, _pieces.ELEMENTWISE)
    with writing_as(out, shape) as rows:
        kernels.embedding(tile.partition(rows, piece), table, reshaped(indices, shape[:1]))
    return out


def dropout(x: Array, p: float, seed: int, *, out: Array | None = None) -> Array:
    """`x / (1 - p)`, with each element set to 0 with probability `p`.

    The seed and an element's row-major index decide, so the gradient is `dropout(dy, p, seed)`.
    """
    dtype, p = check("x", x), as_float("p", p)
    if not 0 <= p <= 1:
        raise refuse("p", f"is {p}, which is not from 0 to 1")
    seed = as_integer("seed", seed, *tile.i64.limits)
    out, shape = output(out, x, x.shape, dtype), (math.prod(x.shape),)
    with writing_as(out, shape) as flat:
        over_positions(kernels.dropout, [flat], [reshaped(x, shape)], p, seed)
    return out


def topk(x: Array, k: int, *, out: tuple[Array, Array] | None = None) -> tuple[Array, Array]:
    """The `k` greatest values along the last axis, descending, and their indices in i64.

    NaN is the greatest value, and of equal values the earlier comes first.
    """
    dtype = check("x", x)
    check_rank("x", x, 1)
    k = as_integer("k", k, 1, min(x.shape[-1], _LARGEST_K))
    values, indices = outputs(out, x, ((*x.shape[:-1], k), dtype), ((*x.shape[:-1], k), tile.i64))
    x, origins = reshaped(x, matrix_shape(x)), None
    chunk, count = max(_pieces.ELEMENTWISE, 4 * _pieces.power_of_two(k)), x.shape[0]
    if x.shape[1] > 2 * chunk and (run := _run_length(x.shape[1], k)) >= 4:
        x, origins = _best_runs(x, k, run, dtype)
    while x.shape[1] > chunk:
        whole, rest = divmod(x.shape[1], chunk)
        shape = count, whole * k + min(rest, k)
        survivors = empty(x, shape, dtype), empty(x, shape, tile.i64)
        _topk_round(survivors, x, origins, k, chunk)
        x, origins = survivors
    with writing_as(values, (count, k)) as best, writing_as(indices, (count, k)) as places:
        _topk_round((best, places), x, origins, k, chunk)
    return values, indices


def _run_length(length: int, k: int) -> int:
    """One that leaves about as many maxima to rank as candidates."""
    even = _pieces.power_of_two(math.isqrt(length // k) + 1) // 2
    return min(even, 2 * _pieces.LOOPED // _pieces.power_of_two(k), 128)


def _best_runs(x: Array, k: int, run: int, dtype: tile.DType) -> tuple[Array, Array]:
    """The `k` runs with the greatest maxima, which hold the `k` greatest, and their places."""
    count = x.shape[0]
    maxima = empty(x, (count, tile.cdiv(x.shape[1], run)), dtype)
    kernels.run_maxima(tile.partition(maxima, (1, 2 * _pieces.ELEMENTWISE // run)), x, run)
    _, runs = topk(maxima, k)
    outs = empty(x, (count, k, run), dtype), empty(x, (count, k, run), tile.i64)
    piece = 1, _pieces.power_of_two(k), run
    kernels.gather_runs(*(tile.partition(out, piece) for out in outs), x, runs)
    return outs[0].reshape(count, k * run), outs[1].reshape(count, k * run)


def _topk_round(
    outs: tuple[Array, Array], x: Array, origins: Array | None, k: int, elements: int
) -> None:
    rows, chunk = _pieces.fitted(x.shape, elements)
    # A sorting network is unrolled, so few elements for each thread keep its code short.
    kernel = kernels.topk.options(num_warps=tile.cdiv(rows * chunk, 256))
    kernel(*(tile.partition(out, (rows, k)) for out in outs), x, origins, chunk)
