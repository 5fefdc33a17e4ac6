"""Indexing a tile: by constants, by run-time scalars and by tiles."""

from __future__ import annotations

import functools
from typing import Any

from ..errors import CompileError
from ..ir.core import Constant, Value
from ..ir.dtypes import boolean
from ..ir.ops.sums import wide_dtype
from ..ir.types import resized
from . import advice, arithmetic, gaps, gradients, weak
from . import promotion as rules
from .context import builder, kernel_only, trace
from .lists import FrozenList
from .shapes import iota, reshape, stack, take
from .tiles import Tile, describe, not_constant


def chosen(t: Tile, axis: int, index: Tile) -> Tile:
    """True at the place along `axis` that `index` names. A negative one counts from the end."""
    size, index = t.shape[axis], Tile(rules.index_value(index), index._gaps)
    place = arithmetic.select(index < 0, index + size, index)
    return iota(size).reshape(resized((1,) * t.ndim, axis, size)) == place


def picked(value: Value, is_chosen: Tile, axis: int) -> Value:
    """Only one position survives the mask, so an OR of the bits brings it to every thread.

    Its gradient is that of a sum.
    """
    build = builder()
    bits = value.dtype if value.dtype is boolean else value.dtype._unsigned
    masked = arithmetic.select(
        is_chosen, Tile(build.elementwise("bitcast", value, dtype=bits)), False
    )
    either = functools.partial(build.elementwise, "or")
    joined = build.reduce(masked._value, axis, Constant(0, bits), either)
    result = build.elementwise("bitcast", joined, dtype=value.dtype)
    if not value.dtype.is_float or not trace().keeps_rules:
        return result
    terms = arithmetic.select(is_chosen, Tile(build.cast(value, wide_dtype(value.dtype))), 0)._value
    total = build.sum(terms, axis)
    return gradients.with_rule([result], [total], lambda g: [g])[0]


def _picked_mask(gap: gaps.Gap, t: Tile, is_chosen: Tile, axis: int) -> Value:
    """True where the chosen position is present, or none is chosen."""
    is_missing = builder().elementwise("not", gaps.along([gap], t.shape, gap.axes))
    return builder().elementwise("not", picked(is_missing, is_chosen, axis))


@weak.preserved
def _pick(t: Tile, axis: int, index: Tile) -> Tile:
    """The slice of size 1 at a run-time index, which counts from the end if it is negative."""
    is_chosen = chosen(t, axis, Tile(rules.as_index(index, "a tile's index")))
    missing = []
    for gap in t._gaps:
        if axis in gap.axes:
            mask = _picked_mask(gap, t, is_chosen, axis)
            gap = gaps.from_mask(mask, mask.shape, gap.axes, gap.source)
        missing.append(gap)
    return Tile(picked(t._value, is_chosen, axis), tuple(missing))


@kernel_only
@weak.preserved
def take_along_axis(t: Tile, indices: Tile, axis: int = -1) -> Tile:
    """At each position, the element of `t` whose place along `axis` is the index there.

    It compares every index with every place, so a view's `gather` suits long axes better.
    """
    t, indices = rules.as_tile(t), rules.as_tile(indices)
    axis = rules.as_axis(axis, t.ndim)
    _expect_integers(indices)
    if indices.ndim != t.ndim:
        raise CompileError(f"{indices} needs as many axes as {t}; add them with None")

    # The indices keep `axis`, and the places of `t` get a new axis after it.
    before = (slice(None),) * axis
    source, places = t[(*before, None)], Tile(indices._value)
    is_chosen = chosen(source, axis + 1, places[(*before, slice(None), None)])
    missing = []
    for gap in source._gaps:
        if axis + 1 in gap.axes:
            mask = _picked_mask(gap, source, is_chosen, axis + 1)
            long = [each for each, extent in enumerate(mask.shape) if extent > 1]
            gap = gaps.from_mask(mask, mask.shape, long, gap.source)
        missing.append(gap)
    result = Tile(picked(source._value, is_chosen, axis + 1), tuple(missing))
    result = reshape(result, result.shape[: axis + 1] + result.shape[axis + 2 :])
    return Tile(result._value, gaps.union(result._gaps, indices._gaps))


def _expect_integers(index: Any) -> None:
    if rules.dtype_of(index) is boolean:
        raise CompileError(f"a tile cannot be indexed by a mask: {advice.MASKS}")
    if not rules.dtype_of(index).is_integer:
        raise CompileError(
            f"a tile's indices are integers, not {describe(index)}; use .astype(int)"
        )


def items_of(key: Any) -> list[Any]:
    """`t[0, 2]` has two items, and `t[[0, 2]]` has one."""
    return list(key) if isinstance(key, tuple) and not isinstance(key, FrozenList) else [key]


def expand_key(key: Any, rank: int) -> list[Any]:
    """A subscript with an item for each axis, and None for each new one."""
    items = items_of(key)
    dots = [place for place, item in enumerate(items) if item is Ellipsis]
    used = sum(item is not None for item in items) - len(dots)
    if used > rank or len(dots) > 1:
        raise CompileError(f"too many indices: there are {rank} axes")
    place = dots[0] if dots else len(items)
    items[place : place + 1] = [slice(None)] * (rank - used)
    return items


def is_advanced(item: Any) -> bool:
    return isinstance(item, tuple) or bool(rules.shape_of(item))


def is_index(item: Any) -> bool:
    return isinstance(item, tuple | int | Tile)


def place_of_new_axes(items: list[Any], rank: int) -> int:
    """Where the indices were; or first, if a slice, a None or a `...` parts two of them."""
    places = [place for place, item in enumerate(items) if is_index(item)]
    if places[-1] - places[0] >= len(places):
        return 0
    return next(n for n, item in enumerate(expand_key(tuple(items), rank)) if is_index(item))


def _constant_index(item: Any, size: int) -> int:
    (index,) = rules.constant_ints((item,), "a tile's index")
    if not -size <= index < size:
        raise CompileError(f"index {index} is outside an axis of size {size}")
    return index % size


def _index_tile(item: Any, size: int) -> Tile:
    if isinstance(item, tuple):
        if not item:
            raise CompileError("this list of indices is empty, and a tile cannot be")
        return stack([_index_tile(each, size) for each in item])
    _expect_integers(item)
    return rules.as_tile(item if isinstance(item, Tile) else _constant_index(item, size))


def index_tiles(t: Tile, items: list[Any]) -> dict[int, Tile]:
    """The lists and tiles of an expanded subscript, as tiles, by the axes that they index."""
    axes = enumerate(item for item in items if item is not None)
    return {axis: _index_tile(item, t.shape[axis]) for axis, item in axes if is_advanced(item)}


def _advanced(t: Tile, given: list[Any]) -> Tile:
    """A subscript with lists or tiles of indices, which broadcast together as in NumPy."""
    items, first = expand_key(tuple(given), t.ndim), place_of_new_axes(given, t.ndim)
    indices = list(index_tiles(t, items).values())
    shape = rules.broadcast_shapes(*(index.shape for index in indices))
    place = next(n for n, item in enumerate(items) if is_advanced(item))
    if len(indices) == 1 and isinstance(items[place], tuple) and len(shape) == 1:
        # Slices cost less than comparing every index with every place.
        keys = [(*items[:place], index, *items[place + 1 :]) for index in items[place]]
        return stack([subscript(t, key) for key in keys], first)

    t = subscript(t, tuple(slice(None) if is_advanced(item) else item for item in items))
    left = [item for item in items if is_advanced(item) or not is_index(item)]
    axes = [axis + len(shape) for axis, item in enumerate(left) if is_advanced(item)]
    t = reshape(t, t.shape[:first] + (1,) * len(shape) + t.shape[first:])
    for axis, index in zip(axes, indices):
        sizes = index.shape + (1,) * (t.ndim - first - len(shape))
        t = take_along_axis(t, reshape(index, (1,) * (t.ndim - len(sizes)) + sizes), axis)
    return reshape(t, [size for axis, size in enumerate(t.shape) if axis not in axes])


def subscript(t: Tile, key: Any) -> Tile:
    t = rules.as_tile(t)
    shape, axis, items = [], 0, expand_key(key, t.ndim)
    if any(map(is_advanced, items)):
        return _advanced(t, items_of(key))
    for item in items:
        if item is None:
            shape.append(1)
            continue
        everything = range(t.shape[axis])
        if isinstance(item, slice):
            bounds = [bound for bound in (item.start, item.stop, item.step) if bound is not None]
            if any(isinstance(bound, Tile) for bound in bounds):
                fault = f"a tile's slice must be made of constants{advice.SLICES}"
                raise not_constant(fault, *bounds)
            rules.constant_ints(bounds, "a tile's slice")
            if not everything[item]:
                raise CompileError(f"this slice of {len(everything)} positions is empty")
            shape.append(len(everything[item]))
        elif isinstance(item, Tile):
            t, axis = _pick(t, axis, item), axis + 1
            continue
        else:
            index = _constant_index(item, len(everything))
            item = slice(index, index + 1)
        t = take(t, axis, everything[item])
        axis += 1
    return reshape(t, shape)
