"""Host functions for the kernels of `reductions`."""

import math

import tiledsl as tile

from .. import movement
from .. import reductions as kernels
from .._private import planned
from .._tiling.pieces import along, replaced
from .arguments import FLOATS, as_axis, as_flag, check, output, refuse
from .arrays import Array, empty, is_dense, with_new_axes
from .launch import over_positions, reshaped
from .promotion import NUMBERS, summed


def _dtypes(x: Array) -> tuple[tile.DType, ...]:
    """Those that a result may have. The first is the default, and terms are added in the last."""
    dtype = summed(check("x", x, NUMBERS))
    return (dtype, tile.f32) if dtype in FLOATS else (dtype,)


@planned
def sum(
    x: Array,
    axis: int | tuple[int, ...] | None = None,
    keepdims: bool = False,
    *,
    out: Array | None = None,
) -> Array:
    """The sum along one axis, several, or all. Halves may go to an f32 `out`."""
    dtypes, keepdims = _dtypes(x), as_flag("keepdims", keepdims)
    given = range(x.ndim) if axis is None else axis if isinstance(axis, tuple | list) else (axis,)
    axes = tuple(as_axis(each, x.ndim) for each in given)
    if len(set(axes)) < len(axes):
        raise refuse("axis", f"is {axis}, which repeats an axis")
    shape = tuple(1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes)
    out = output(out, x, shape, *dtypes)
    sum_into(out if keepdims or not x.ndim else with_new_axes(out, axes), x)
    return out


def sum_into(out: Array, x: Array) -> None:
    """Sum along the axes where `out`, which has the rank of `x`, has an extent of 1."""
    if x.ndim > 1 and all(extent == 1 for extent in out.shape) and is_dense(x):
        out, x = out.reshape(1), x.reshape(-1)
    axes = tuple(axis for axis in range(x.ndim) if x.shape[axis] != out.shape[axis])
    if not axes:
        return over_positions(movement.copy, [out], [x])
    piece, _ = along(x.shape, max(axes, key=x.shape.__getitem__))
    kernels.sum[tuple(map(tile.cdiv, x.shape, piece))](out, x, piece, axes)


@planned
def cumsum(
    x: Array, axis: int | None = None, reverse: bool = False, *, out: Array | None = None
) -> Array:
    """The running sum along an axis, or of the flattened array. Halves may go to an f32 `out`."""
    dtypes, reverse = _dtypes(x), as_flag("reverse", reverse)
    if axis is None:
        axis, x = 0, reshaped(x, (math.prod(x.shape),))
    axis, out = as_axis(axis, x.ndim), output(out, x, x.shape, *dtypes)
    if not x.ndim:
        return sum(x, out=out)
    piece, trips = along(x.shape, axis)
    span, totals = piece[axis] * trips, None
    if span < x.shape[axis]:
        sums = empty(x, replaced(x.shape, axis, tile.cdiv(x.shape[axis], span)), dtypes[-1])
        pieces = tile.partition(sums, replaced(piece, axis, 1))
        totals = cumsum(kernels.partial_sums(pieces, x, axis, piece[axis], trips), axis, reverse)
    spans = *piece[:axis], None if totals is None else span, *piece[axis + 1 :]
    return kernels.cumsum(tile.partition(out, spans), x, totals, axis, piece[axis], reverse)
