"""Indexing a tile: by constants, by run-time scalars and by tiles."""

from __future__ import annotations

import functools
from typing import Any

from ..errors import CompileError
from ..ir.core import Constant, Value
from ..ir.dtypes import boolean
from ..ir.types import resized
from . import arithmetic, gaps, weak
from . import promotion as rules
from .context import builder, kernel_only
from .lists import FrozenList
from .shapes import iota, permute, reshape, stack, take
from .tiles import Tile


def _chosen(t: Tile, axis: int, index: Tile) -> Tile:
    """True at the place along `axis` that `index` names. A negative one counts from the end."""
    size = t.shape[axis]
    place = arithmetic.select(index < 0, index + size, index)
    return iota(size).reshape(resized((1,) * t.ndim, axis, size)) == place


def _picked(value: Value, chosen: Tile, axis: int) -> Value:
    """Only one position survives the mask, so an OR of the bits brings it to every thread."""
    build = builder()
    bits = value.dtype if value.dtype is boolean else value.dtype._unsigned
    masked = arithmetic.select(chosen, Tile(build.elementwise("bitcast", value, dtype=bits)), False)
    either = functools.partial(build.elementwise, "or")
    joined = build.reduce(masked._value, axis, Constant(0, bits), either)
    return build.elementwise("bitcast", joined, dtype=value.dtype)


def _picked_mask(gap: gaps.Gap, t: Tile, chosen: Tile, axis: int) -> Value:
    """True where the chosen position is present, or none is chosen."""
    is_missing = builder().elementwise("not", gaps.along([gap], t.shape, gap.axes))
    return builder().elementwise("not", _picked(is_missing, chosen, axis))


@weak.preserved
def _pick(t: Tile, axis: int, index: Tile) -> Tile:
    """The slice of size 1 at a run-time index, which counts from the end if it is negative."""
    chosen = _chosen(t, axis, Tile(rules.as_index(index, "a tile's index"), is_number=True))
    missing = []
    for gap in t._gaps:
        if axis in gap.axes:
            mask = _picked_mask(gap, t, chosen, axis)
            gap = gaps.from_mask(mask, mask.shape, gap.axes, gap.source)
        missing.append(gap)
    return Tile(_picked(t._value, chosen, axis), tuple(missing))


@kernel_only
@weak.preserved
def take_along_axis(t: Tile, indices: Tile, axis: int = -1) -> Tile:
    """At each position, the element of `t` whose place along `axis` is the index there.

    It compares every index with every place, so a view's `gather` suits long axes better.
    """
    t, indices = rules.as_tile(t), rules.as_tile(indices)
    axis = rules.as_axis(axis, t.ndim)
    if not indices.dtype.is_integer:
        raise CompileError(
            f"a tile's indices are integers, not {indices}; for a mask, use tile.where, since the"
            " result's shape must be constant"
        )
    if indices.ndim != t.ndim:
        raise CompileError(f"{indices} needs as many axes as {t}; add them with None")

    # The indices keep `axis`, and the places of `t` get a new axis after it.
    before = (slice(None),) * axis
    source, places = t[(*before, None)], Tile(rules.index_value(indices))
    chosen = _chosen(source, axis + 1, places[(*before, slice(None), None)])
    missing = []
    for gap in source._gaps:
        if axis + 1 in gap.axes:
            mask = _picked_mask(gap, source, chosen, axis + 1)
            long = [each for each, extent in enumerate(mask.shape) if extent > 1]
            gap = gaps.from_mask(mask, mask.shape, long, gap.source)
        missing.append(gap)
    result = Tile(_picked(source._value, chosen, axis + 1), tuple(missing))
    result = reshape(result, result.shape[: axis + 1] + result.shape[axis + 2 :])
    return Tile(result._value, gaps.union(result._gaps, indices._gaps))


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


def _is_advanced(item: Any) -> bool:
    return isinstance(item, tuple) or bool(rules.shape_of(item))


def _advanced(t: Tile, items: list[Any]) -> Tile:
    """A subscript in which a list or a tile of indices picks along one axis, as in NumPy."""
    indices = [n for n, item in enumerate(items) if isinstance(item, tuple | int | Tile)]
    place, *others = (n for n in indices if _is_advanced(items[n]))
    picks = items[place]
    is_list = isinstance(picks, tuple)
    if others or (is_list and (not picks or any(rules.dtype_of(i) is boolean for i in picks))):
        raise CompileError(
            "a tile takes one list or tile of one or more integers as an index; index in two"
            " steps, or use tile.where for a mask"
        )
    # The new axes go first if a slice, a None or a `...` parts the picks from another index.
    is_together = indices[-1] - indices[0] < len(indices)
    whole = expand_key(tuple(items), t.ndim)
    if is_list:
        parts = [subscript(t, (*items[:place], index, *items[place + 1 :])) for index in picks]
        axis = next(n for n, item in enumerate(whole) if isinstance(item, tuple | int | Tile))
        return stack(parts, axis if is_together else 0)
    t = subscript(t, (*items[:place], slice(None), *items[place + 1 :]))
    before = whole[: next(n for n, item in enumerate(whole) if item is picks)]
    axis = sum(not isinstance(item, int | Tile) for item in before)
    row = reshape(picks, resized((1,) * t.ndim, axis, picks.size))
    t = reshape(take_along_axis(t, row, axis), t.shape[:axis] + picks.shape + t.shape[axis + 1 :])
    new = range(axis, axis + picks.ndim)
    return t if is_together else permute(t, [*new, *range(axis), *range(new.stop, t.ndim)])


def subscript(t: Tile, key: Any) -> Tile:
    t = rules.as_tile(t)
    shape, axis, items = [], 0, expand_key(key, t.ndim)
    if any(map(_is_advanced, items)):
        return _advanced(t, _items(key))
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
