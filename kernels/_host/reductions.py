"""Host functions for the kernels of `reductions`."""

import math

import tiledsl as tile

from .. import movement
from .. import reductions as kernels
from .._private import planned
from .._tiling.pieces import along, replaced
from .arguments import as_axis, as_flag, check, check_rank, output, refuse
from .arrays import Array, empty, is_dense, with_new_axes
from .launch import over_positions, reshaped


@planned
def sum(
    x: Array,
    axis: int | tuple[int, ...] | None = None,
    keepdims: bool = False,
    *,
    out: Array | None = None,
) -> Array:
    """The sum along one axis, several, or all. `out` may also be f32."""
    dtype, keepdims = check("x", x), as_flag("keepdims", keepdims)
    given = range(x.ndim) if axis is None else axis if isinstance(axis, tuple | list) else (axis,)
    axes = tuple(as_axis(each, x.ndim) for each in given)
    if len(set(axes)) < len(axes):
        raise refuse("axis", f"is {axis}, which repeats an axis")
    shape = tuple(1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes)
    out = output(out, x, shape, dtype, tile.f32)
    sum_into(out if keepdims else with_new_axes(out, axes), x)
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
    """The running sum along an axis, or of the flattened array. `out` may also be f32."""
    dtype, reverse = check("x", x), as_flag("reverse", reverse)
    if axis is None:
        axis, x = 0, reshaped(x, (math.prod(x.shape),))
    check_rank("x", x, 1)
    axis = as_axis(axis, x.ndim)
    out = output(out, x, x.shape, dtype, tile.f32)
    piece, trips = along(x.shape, axis)
    span, totals = piece[axis] * trips, None
    if span < x.shape[axis]:
        sums = empty(x, replaced(x.shape, axis, tile.cdiv(x.shape[axis], span)), tile.f32)
        pieces = tile.partition(sums, replaced(piece, axis, 1))
        totals = cumsum(kernels.partial_sums(pieces, x, axis, piece[axis], trips), axis, reverse)
    spans = *piece[:axis], None if totals is None else span, *piece[axis + 1 :]
    return kernels.cumsum(tile.partition(out, spans), x, totals, axis, piece[axis], reverse)
