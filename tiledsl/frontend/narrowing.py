"""Subscripts of views."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..errors import CompileError
from ..ir.dtypes import boolean
from . import advice, restriding, shapes, subscripts
from . import promotion as rules
from .tiles import describe

if TYPE_CHECKING:
    from .views import Tensor, View


def element_indices(view: Tensor, key: Any) -> tuple[Any, ...] | None:
    """If `key` indexes every axis, and some by tiles: the indices of that gather or scatter."""
    items = subscripts.expand_key(key, view.ndim)
    if all(map(subscripts.is_index, items)) and any(map(subscripts.is_advanced, items)):
        return tuple(map(_index_tile, items))
    return None


def narrowed(view: View, key: Any) -> View:
    items = subscripts.expand_key(key, rank := view.ndim)
    picks = [_index_tile(item) for item in items if subscripts.is_advanced(item)]
    if len(picks) > 1 or any(each.ndim > 1 for each in picks):
        raise CompileError(advice.VIEW_INDICES)
    kept = []
    for axis, item in zip(view._axes, (item for item in items if item is not None)):
        if isinstance(item, slice) and not _is_unit(item.step):
            view = restriding.stepped(view, axis, item)
        else:
            ranges = list(view._ranges)
            if isinstance(item, slice):
                ranges[axis] = ranges[axis].sliced(item)
            elif subscripts.is_advanced(item):
                ranges[axis] = ranges[axis].picked(picks[0])
            else:
                ranges[axis] = ranges[axis].indexed(item)
            view = replace(view, _ranges=tuple(ranges))
        if view._ranges[axis].fixed_count is None:
            kept.append(axis)
    view = replace(view, _axes=tuple(kept))
    left = [i for i in items if subscripts.is_advanced(i) or not subscripts.is_index(i)]
    for place, item in enumerate(left):
        if item is None:
            view = restriding.with_new_axis(view, place)
    if picks:
        order = list(view._axes)
        picked = order.pop(next(n for n, item in enumerate(left) if subscripts.is_advanced(item)))
        order.insert(subscripts.place_of_new_axes(subscripts.items_of(key), rank), picked)
        view = replace(view, _axes=tuple(order))
    return view


def _is_unit(step: Any) -> bool:
    return step is None or (isinstance(step, int) and step == 1)


def _index_tile(item: Any) -> Any:
    if isinstance(item, tuple) and item:
        return shapes.stack([rules.as_tile(_index_tile(each)) for each in item])
    if rules.shape_of(item) and item.dtype is boolean:
        raise CompileError(advice.VIEW_MASKS)
    if isinstance(item, tuple) or not rules.dtype_of(item).is_integer:
        raise CompileError(f"a view's indices are integers, not {describe(item)}; use // or int()")
    if isinstance(item, int):
        rules.as_view_index(item)
    return item
