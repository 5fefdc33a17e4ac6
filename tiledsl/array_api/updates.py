"""`t.at[index].set(value)` and `.add(value)`: a scatter into a copy of a tile.

As in any scatter, a missing value or index writes nothing. The copy has the gaps of `t`.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any

from ..errors import CompileError
from ..frontend import arithmetic, reductions, shapes, subscripts, weak
from ..frontend import promotion as rules
from ..frontend.functions import where
from ..frontend.numpy_calls import implements
from ..frontend.tiles import Operand, Tile, describe
from ..ir.dtypes import boolean, i32
from ..ir.types import Shape, resized
from .creation import asarray
from .manipulation import moveaxis, pad, repeat


@implements("at")
@dataclass(frozen=True, eq=False)
class At:
    _tile: Tile

    def __getitem__(self, key: Any) -> Selection:
        return Selection(rules.as_tile(self._tile), key)

    def __repr__(self) -> str:
        return "`.at`"


@dataclass(frozen=True, eq=False)
class Selection:
    _tile: Tile
    _key: Any
    _as_tile_advice = "; finish it with .set(value) or .add(value)"

    def __repr__(self) -> str:
        return "`.at[index]`"

    def set(self, value: Operand) -> Tile:
        """A copy that has `value` at these positions. Of repeated indices, the last wins."""
        return _set(self._tile, self._key, _operand(value))

    def add(self, value: Operand) -> Tile:
        """A copy that has `value` added at these positions, once for each time one is named."""
        return _add(self._tile, self._key, _operand(value))


def _operand(value: Any) -> Operand:
    return asarray(value) if isinstance(value, tuple) else value


def _set(t: Tile, key: Any, value: Operand) -> Tile:
    hits, values = _writes(t, key, _converted(value, t).astype(t.dtype))
    if len(values) == 1:
        is_hit = reductions.any(hits, 0)
    else:
        order = shapes.iota(len(values), i32).reshape(resized((1,) * hits.ndim, 0, -1))
        last = reductions.max(where(hits, order, -1), 0)
        is_hit, values = last >= 0, Tile(subscripts.picked(values._value, order == last, 0))
    result = Tile(where(is_hit, values[0], t)._value, t._gaps)
    return weak.with_twin(result, [t, value], lambda wide, new: _set(wide, key, new))


def _add(t: Tile, key: Any, value: Operand) -> Tile:
    rules.expect_arithmetic(t.dtype)
    wide = rules.accumulator_dtype(t.dtype)
    hits, values = _writes(t, key, _converted(value, t).astype(wide))
    nothing = -0.0 if wide.is_float else 0  # Adding 0.0 would change a -0.0.
    total = reductions.reduce(where(hits, values, nothing), 0, nothing, operator.add)
    result: Tile = (t.astype(wide) + total).astype(t.dtype)
    return weak.with_twin(result, [t, value], lambda wide, new: _add(wide, key, new))


def _converted(value: Any, t: Tile) -> Tile:
    """A number takes the tile's dtype, as in a store. A tile keeps its own."""
    if not isinstance(value, Tile):
        return Tile(arithmetic.filler(value, t.dtype))
    rules.expect_convertible(value, t.dtype, "store")
    return arithmetic.astype(value, t.dtype) if value._is_number else value


def _writes(t: Tile, key: Any, value: Tile) -> tuple[Tile, Tile]:
    """Whether each write reaches each position of `t`, and with what value.

    Both are whole, and broadcast with `t` after a first axis that counts the writes. That axis is
    long only if the index has lists or tiles, and for the values only if they differ along it.
    """
    given, masks = _without_masks(t, subscripts.items_of(key))
    if masks and (value.shape or any(map(subscripts.is_advanced, given))):
        raise CompileError(
            "a mask takes one scalar, and no list or tile of indices beside it; to take values"
            " from a tile of the same shape, write `tile.where(mask, value, t)`"
        )
    value = _fitted(value, t[tuple(given)].shape)
    items = subscripts.expand_key(tuple(given), t.ndim)
    indices = subscripts.index_tiles(t, items)
    shape = rules.broadcast_shapes(*(index.shape for index in indices.values()))
    first = subscripts.place_of_new_axes(given, t.ndim) if indices else 0
    value = moveaxis(value, range(first, first + len(shape)), range(len(shape)))
    writes, rest = value.shape[: len(shape)], value.shape[len(shape) :]
    value = value if math.prod(writes) == 1 else value.broadcast(shape + rest)

    # Each slice has an axis of the value, and so does each None, which is dropped.
    sizes = iter(rest)
    sized = [(item, 1 if subscripts.is_index(item) else next(sizes)) for item in items]
    value = value.reshape(-1, *(size for item, size in sized if item is not None))
    hits, column = shapes.full(resized((1,) * value.ndim, 0, math.prod(shape)), True), t[None]
    for axis, item in enumerate((item for item in items if item is not None), 1):
        if isinstance(item, slice):
            positions = range(column.shape[axis])[item]
            hits &= _among(column, axis, positions)
            value = _spread(value, axis, positions, column.shape[axis])
        else:
            index = rules.as_tile(indices.get(axis - 1, item))
            index = index.broadcast(shape).reshape(hits.shape[:1] + (1,) * t.ndim)
            hits &= subscripts.chosen(column, axis, index)
    for mask in masks:
        hits &= mask
    hits &= Tile(shapes.full(value.shape, True)._value, value._gaps) if value._gaps else True
    return hits.fill(False), Tile(value._value)


def _without_masks(t: Tile, items: list[Any]) -> tuple[list[Any], list[Tile]]:
    """The items with whole slices in place of each mask, and the masks lined up with `t`."""
    plain: list[Any] = []
    found = {}
    for item in items:
        if isinstance(item, Tile) and item.dtype is boolean and item.shape:
            plain += [whole := slice(None), *[slice(None)] * (item.ndim - 1)]
            found[id(whole)] = item
        else:
            plain.append(item)
    masks = []
    axes = (item for item in subscripts.expand_key(tuple(plain), t.ndim) if item is not None)
    for axis, item in enumerate(axes):
        if (mask := found.get(id(item))) is not None:
            if mask.shape != (covered := t.shape[axis : axis + mask.ndim]):
                raise CompileError(f"a mask of shape {mask.shape} cannot index axes of {covered}")
            masks.append(mask[(..., *[None] * (t.ndim - axis - mask.ndim))])
    return plain, masks


def _fitted(value: Tile, shape: Shape) -> Tile:
    """With the rank of `shape`, to which it has to broadcast."""
    sizes = (1,) * len(shape) + value.shape
    extra, own = sizes[: value.ndim], sizes[value.ndim :]
    if math.prod(extra) > 1 or any(size not in (1, wanted) for size, wanted in zip(own, shape)):
        raise CompileError(f"cannot put {describe(value)} in positions of shape {shape}")
    return value.reshape(own)


def _among(t: Tile, axis: int, positions: range) -> Operand:
    if len(positions) == t.shape[axis]:
        return True
    places = shapes.iota(t.shape[axis], i32).reshape(resized((1,) * t.ndim, axis, -1))
    low, high, step = min(positions), max(positions), min(abs(positions.step), t.shape[axis])
    is_inside = (places >= low) & (places <= high)
    return is_inside if step == 1 else is_inside & (places % step == low % step)


def _spread(value: Tile, axis: int, positions: range, size: int) -> Tile:
    """`value` along an axis of `size`, with its elements at `positions` and anything between."""
    if value.shape[axis] == 1:
        return value
    value = shapes.flip(value, axis) if positions.step < 0 else value
    value, low = repeat(value, abs(positions.step), axis), min(positions)
    value = shapes.take(value, axis, range(min(value.shape[axis], size - low)))
    widths = low, size - low - value.shape[axis]
    return pad(value, [widths if each == axis else (0, 0) for each in range(value.ndim)])
