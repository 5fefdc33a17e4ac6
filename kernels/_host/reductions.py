"""Host functions for the kernels of `reductions`."""

import math

import tiledsl as tile

from .. import movement
from .. import reductions as kernels
from .._tiling.pieces import along, replaced
from .arguments import as_axis, as_flag, check, check_rank, output, refuse
from .arrays import Array, empty, is_dense, with_new_axes
from .launch import over_positions, reshaped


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
    if x.ndim > 1 and set(out.shape) == {1} and is_dense(x):
        out, x = out.reshape(1), x.reshape(-1)
    if x.shape == out.shape:
        over_positions(movement.copy, [out], [x])
    while x.shape != out.shape:
        # The longest axis goes first, which leaves the least to read again.
        axis = max(
            (i for i in range(x.ndim) if x.shape[i] != out.shape[i]), key=lambda i: x.shape[i]
        )
        x = _partial_sums(x, axis, out)


def _partial_sums(x: Array, axis: int, out: Array | None = None) -> Array:
    """One sum for each block along `axis`. They go to `out` if they have its shape."""
    piece, trips = along(x.shape, axis)
    shape = replaced(x.shape, axis, max(tile.cdiv(x.shape[axis], piece[axis] * trips), 1))
    if out is None or out.shape != shape:
        out = empty(x, shape, tile.f32)
    pieces = tile.partition(out, replaced(piece, axis, 1))
    return kernels.partial_sums(pieces, x, axis, piece[axis], trips)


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
        totals = cumsum(_partial_sums(x, axis), axis, reverse)
    spans = *piece[:axis], None if totals is None else span, *piece[axis + 1 :]
    return kernels.cumsum(tile.partition(out, spans), x, totals, axis, piece[axis], reverse)
