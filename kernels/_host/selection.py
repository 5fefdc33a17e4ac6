"""Host functions for the kernels of `selection`."""

import math

import tiledsl as tile

from .. import selection as kernels
from .._private import planned
from .._tiling import pieces
from .._tiling.configs import with_options
from .arguments import (
    INDICES,
    as_float,
    as_integer,
    check,
    check_axes,
    output,
    outputs,
    refuse,
)
from .arrays import Array, empty
from .launch import matrix_shape, over_positions, reshaped, writing_as
from .promotion import INTEGERS, NUMBERS, REALS

_LARGEST_K = 1024
_SORTED_AT_ONCE = 4096


@planned
def embedding(table: Array, indices: Array, *, out: Array | None = None) -> Array:
    """`table[indices]`. An index that is negative or too large gives a row of NaN, or else 0."""
    dtype = check("table", table, NUMBERS)
    check_axes("table", table, "rows", "columns")
    check("indices", indices, INDICES)
    out = output(out, table, (*indices.shape, table.shape[1]), dtype, table=table)
    shape = matrix_shape(out)
    piece = pieces.elementwise(shape)
    with writing_as(out, shape) as rows:
        kernels.embedding(tile.partition(rows, piece), table, reshaped(indices, shape[:1]))
    return out


@planned
def dropout(x: Array, p: float, seed: int, *, out: Array | None = None) -> Array:
    """`x / (1 - p)`, with each element set to 0 with probability `p`.

    The seed and an element's row-major index decide, so the gradient is `dropout(dy, p, seed)`.
    """
    dtype, p = check("x", x, REALS), as_float("p", p)
    if not 0 <= p <= 1:
        raise refuse("p", f"is {p}, which is not from 0 to 1")
    seed = as_integer("seed", seed, *tile.i64.limits)
    out, shape = output(out, x, x.shape, dtype), (math.prod(x.shape),)
    with writing_as(out, shape) as flat:
        over_positions(kernels.dropout, [flat], [reshaped(x, shape)], p, seed)
    return out


@planned
def topk(x: Array, k: int, *, out: tuple[Array, Array] | None = None) -> tuple[Array, Array]:
    """The `k` greatest values along the last axis, descending, and their indices in i64.

    NaN is the greatest value, and of equal values the earlier comes first.
    """
    dtype = check("x", x, (*REALS, *INTEGERS))
    k = as_integer("k", k, int(not x.ndim), min(matrix_shape(x)[1], _LARGEST_K))
    shape = (*x.shape[:-1], k)[: x.ndim]
    values, indices = outputs(out, x, (shape, dtype), (shape, tile.i64), x=x)
    if not k:
        return values, indices
    x = reshaped(x, matrix_shape(x))
    with (
        writing_as(values, (x.shape[0], k)) as best,
        writing_as(indices, (x.shape[0], k)) as places,
    ):
        # This leaves about as many maxima to rank as there are values in the best runs.
        run = pieces.power_of_two(math.isqrt(x.shape[1] // pieces.power_of_two(k)))
        if x.shape[1] > _SORTED_AT_ONCE // 2 and run >= 4 and run * k <= _SORTED_AT_ONCE:
            _topk_by_runs((best, places), x, run, dtype)
        else:
            _topk_in_rounds((best, places), x, dtype)
    return values, indices


def _sorting(kernel: tile.Kernel, elements: int) -> tile.Kernel:
    """A sorting network is unrolled, so few elements for each thread keep its code short."""
    return with_options(kernel, int(min(tile.cdiv(elements, 256), 16)))


def _topk_by_runs(outs: tuple[Array, Array], x: Array, run: int, dtype: tile.DType) -> None:
    maxima = empty(x, (x.shape[0], tile.cdiv(x.shape[1], run)), dtype)
    kernels.run_maxima(tile.partition(maxima, (1, max(pieces.LOOPED // run, 1))), x, run)
    runs, piece = pieces.power_of_two(maxima.shape[1]), (1, outs[0].shape[1])
    _sorting(kernels.topk_of_runs, runs)(
        *(tile.partition(out, piece) for out in outs), x, maxima, runs, run
    )


def _topk_in_rounds(outs: tuple[Array, Array], x: Array, dtype: tile.DType) -> None:
    k, origins = outs[0].shape[1], None
    chunk = max(pieces.ELEMENTWISE, 4 * pieces.power_of_two(k))
    while x.shape[1] > chunk:
        whole, rest = divmod(x.shape[1], chunk)
        shape = x.shape[0], whole * k + min(rest, k)
        survivors = empty(x, shape, dtype), empty(x, shape, tile.i64)
        _topk_round(survivors, x, origins, k, chunk)
        x, origins = survivors
    _topk_round(outs, x, origins, k, chunk)


def _topk_round(
    outs: tuple[Array, Array], x: Array, origins: Array | None, k: int, elements: int
) -> None:
    rows, chunk = pieces.fitted(x.shape, elements)
    kernel = _sorting(kernels.topk, rows * chunk)
    kernel(*(tile.partition(out, (rows, k)) for out in outs), x, origins, chunk)
