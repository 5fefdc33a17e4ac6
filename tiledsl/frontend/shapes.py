"""Making tiles, and moving their elements. Gaps move with the data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..errors import CompileError
from ..ir.dtypes import DType, f32, i64
from ..ir.types import TileType, resized
from . import arithmetic, gaps, weak
from . import promotion as rules
from .context import builder, kernel_only
from .tiles import Operand, Tile


@kernel_only
def full(shape: int | Sequence[int], value: Operand, dtype: DType | None = None) -> Tile:
    """A tile with `value` everywhere. With no `dtype`, a Python float gives f32."""
    tile = rules.as_tile(value) if dtype is None else arithmetic.astype(value, dtype)
    return broadcast(tile, shape)


@kernel_only
def zeros(shape: int | Sequence[int], dtype: DType = f32) -> Tile:
    """A tile of zeros."""
    return full(shape, 0, dtype)


@kernel_only
def ones(shape: int | Sequence[int], dtype: DType = f32) -> Tile:
    """A tile of ones."""
    return full(shape, 1, dtype)


@kernel_only
def iota(n: int, dtype: DType = i64) -> Tile:
    """The row 0, 1, ..., n - 1."""
    dtype, shape = rules.as_dtype(dtype), rules.as_shape((n,))
    holds = dtype.is_integer and rules.fits(n, dtype)
    row = builder().value("iota", [], TileType(dtype if holds else i64, shape))
    return Tile(builder().cast(row, dtype))


@kernel_only
@weak.preserved
def reshape(t: Operand, shape: int | Sequence[int]) -> Tile:
    """The same elements in row-major order, in a new shape. One size may be -1."""
    t, sizes = rules.as_tile(t), rules.constant_ints(shape, "a tile's shape")
    size = math.prod(t.shape)
    given = -math.prod(sizes)
    if sizes.count(-1) == 1 and given and size % given == 0:
        sizes = resized(sizes, sizes.index(-1), size // given)
    if math.prod(sizes) != size:
        raise CompileError(
            f"cannot reshape {t} to {sizes}: it has {size} elements, so slice it or use tile.cat"
        )
    sizes = rules.as_shape(sizes)
    return Tile(builder().reshape(t._value, sizes), gaps.reshaped(t._gaps, t.shape, sizes))


@kernel_only
@weak.preserved
def broadcast(t: Operand, shape: int | Sequence[int]) -> Tile:
    """Repeat along new leading axes and axes of size 1, as `numpy.broadcast_to` does."""
    t, sizes = rules.as_tile(t), rules.as_shape(shape)
    if t.ndim > len(sizes) or any(a not in (1, b) for a, b in zip(t.shape[::-1], sizes[::-1])):
        raise CompileError(f"cannot broadcast {t} to {sizes}; only axes of size 1 stretch")
    missing = gaps.widened(t._gaps, t.ndim, len(sizes))
    return Tile(builder().broadcast(t._value, sizes), missing)


@kernel_only
@weak.preserved
def permute(t: Operand, axes: Sequence[int]) -> Tile:
    """Reorder the axes: axis `i` of the result is axis `axes[i]` of `t`."""
    t = rules.as_tile(t)
    order = rules.as_permutation(axes, t.ndim)
    destination = [order.index(axis) for axis in range(t.ndim)]
    return Tile(builder().permute(t._value, order), gaps.moved(t._gaps, destination))


def _parts(parts: Any) -> list[Tile]:
    if not isinstance(parts, tuple | list) or not parts:
        raise CompileError("expected a tuple of one or more tiles, as in tile.cat((a, b))")
    dtype = rules.promote(parts, as_tile=True)
    return [arithmetic.astype(part, dtype) for part in parts]


@kernel_only
@weak.preserved
def cat(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    """Join tiles end to end along an axis. Their other sizes must agree."""
    parts = _parts(tiles)
    axis = rules.as_axis(axis, parts[0].ndim)
    if len({(part.ndim, resized(part.shape, axis, 1)) for part in parts}) > 1:
        listed = " and ".join(str(part.shape) for part in parts)
        raise CompileError(
            f"cannot join shapes {listed} along axis {axis}; the other sizes must agree"
        )
    if len(parts) == 1:
        return parts[0]
    value = builder().cat([part._value for part in parts], axis)
    rules.as_shape(value.shape)
    return Tile(value, gaps.joined([(part._gaps, part.shape) for part in parts], axis))


@kernel_only
@weak.preserved
def stack(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    """Join tiles of one shape along a new axis."""
    parts = _parts(tiles)
    axis = rules.as_axis(axis, parts[0].ndim + 1)
    return cat([reshape(t, (*t.shape[:axis], 1, *t.shape[axis:])) for t in parts], axis)


@kernel_only
def flip(t: Tile, axis: int | Sequence[int] | None = None) -> Tile:
    """Reverse the order along some axes; by default, all."""
    t = rules.as_tile(t)
    for each in range(t.ndim) if axis is None else rules.as_axes(axis, t.ndim):
        t = take(t, each, range(t.shape[each])[::-1])
    return t


@weak.preserved
def take(t: Tile, axis: int, positions: range) -> Tile:
    if positions == range(t.shape[axis]):
        return t
    missing = gaps.sliced(t._gaps, t.shape, axis, positions)
    return Tile(builder().slice(t._value, axis, positions), missing)
