"""Making tiles, and moving their elements. Gaps move with the data."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from ..errors import CompileError
from ..ir.core import Constant, Value
from ..ir.dtypes import DType, boolean, f32, i64
from ..ir.types import TileType, resized
from . import arithmetic, gaps, weak
from . import promotion as rules
from .context import builder, kernel_only
from .lists import FrozenList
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


@weak.preserved
def _pick(t: Tile, axis: int, index: Tile) -> Tile:
    """The slice of size 1 at a run-time index, which counts from the end if it is negative.

    Only one position survives the mask, so an OR of the bits brings it to every thread.
    """
    build, size = builder(), t.shape[axis]
    if index.shape:
        raise CompileError(
            "a tile's index must be a scalar; use tile.where for a mask, or gather from a view"
        )
    position = Tile(rules.as_index(index, "a tile's index"), is_number=True)
    position = arithmetic.select(position < 0, position + size, position)
    chosen = iota(size).reshape(resized((1,) * t.ndim, axis, size)) == position

    def picked(value: Value) -> Value:
        bits = value.dtype if value.dtype is boolean else value.dtype._unsigned
        masked = arithmetic.select(
            chosen, Tile(build.elementwise("bitcast", value, dtype=bits)), False
        )
        joined = build.reduce(
            masked._value, axis, Constant(0, bits), functools.partial(build.elementwise, "or")
        )
        return build.elementwise("bitcast", joined, dtype=value.dtype)

    missing = []
    for gap in t._gaps:
        if axis in gap.axes:
            is_missing = build.elementwise("not", gaps.along([gap], t.shape, gap.axes))
            mask = build.elementwise("not", picked(is_missing))
            gap = gaps.from_mask(mask, mask.shape, gap.axes, gap.source)
        missing.append(gap)
    return Tile(picked(t._value), tuple(missing))


def _items(key: Any) -> list[Any]:
    """`t[0, 2]` has two items, and `t[[0, 2]]` has one."""
    return list(key) if isinstance(key, tuple) and not isinstance(key, FrozenList) else [key]


def expand_key(key: Any, rank: int) -> list[Any]:
    """A subscript with an item for each axis, and None for each new one."""
    items = _items(key)
    dots = [place for place, item in enumerate(items) if item is Ellipsis]
    used = sum(item is not None for item in items) - len(dots)
    if used > rank or len(dots) > 1:
        raise CompileError(f"too many indices: there are {rank} axes")
    place = dots[0] if dots else len(items)
    items[place : place + 1] = [slice(None)] * (rank - used)
    return items


def _listed(t: Tile, items: list[Any]) -> Tile:
    """A subscript in which a list of indices picks positions along one axis, as in NumPy."""
    indices = [n for n, item in enumerate(items) if isinstance(item, tuple | int | Tile)]
    place, *others = (n for n in indices if isinstance(items[n], tuple))
    listed = items[place]
    if others or not listed or any(rules.dtype_of(index) is boolean for index in listed):
        raise CompileError(
            "a tile takes one list of one or more integers as an index; index in two steps, or"
            " use tile.where for a mask"
        )
    parts = [subscript(t, (*items[:place], index, *items[place + 1 :])) for index in listed]
    # The new axis goes first if a slice, a None or a `...` parts the list from another index.
    is_together = indices[-1] - indices[0] < len(indices)
    whole = expand_key(tuple(items), t.ndim)
    axis = next(n for n, item in enumerate(whole) if isinstance(item, tuple | int | Tile))
    return stack(parts, axis if is_together else 0)


def subscript(t: Tile, key: Any) -> Tile:
    t = rules.as_tile(t)
    shape, axis, items = [], 0, expand_key(key, t.ndim)
    if any(isinstance(item, tuple) for item in items):
        return _listed(t, _items(key))
    for item in items:
        if item is None:
            shape.append(1)
            continue
        everything = range(t.shape[axis])
        if isinstance(item, slice):
            bounds = [bound for bound in (item.start, item.stop, item.step) if bound is not None]
            rules.constant_ints(bounds, "a tile's slice")
            if not everything[item]:
                raise CompileError(f"this slice of {len(everything)} positions is empty")
            shape.append(len(everything[item]))
        elif isinstance(item, Tile):
            t, axis = _pick(t, axis, item), axis + 1
            continue
        else:
            (index,) = rules.constant_ints((item,), "a tile's index")
            if not -len(everything) <= index < len(everything):
                raise CompileError(f"index {index} is outside an axis of size {len(everything)}")
            item = slice(everything[index], everything[index] + 1)
        t = take(t, axis, everything[item])
        axis += 1
    return reshape(t, shape)
