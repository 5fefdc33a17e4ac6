"""The views that need other strides than their array's: steps, new axes and reshaping."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import CompileError
from ..ir.core import Constant, Value, number_of
from ..ir.dtypes import i64
from ..ir.types import ArrayType, TileType
from . import promotion as rules
from . import shapes
from .axis_ranges import ZERO, AxisRange, dim, window_length
from .context import builder, trace
from .tiles import number

if TYPE_CHECKING:
    from .views import Tensor, View

ONE: Value = Constant(1, i64)


class Axis(NamedTuple):
    """An axis of an array, and the part of it that a view covers."""

    extent: Value
    stride: Value
    range: AxisRange


def stride(array: Value, axis: int) -> Value:
    return builder().value("stride", [array], TileType(i64), axis=axis)


def axes_of(view: Tensor) -> list[Axis]:
    extents = [dim(view._array, axis) for axis in range(view._array.rank)]
    return list(map(Axis, extents, view._strides(), view._ranges))


def restride(array: Value, offset: Value, sizes: Sequence[Value]) -> Value:
    """`sizes` are the extents, and then the strides."""
    if earlier := array.made_by("restride"):
        array, offset = earlier.operands[0], _calculate("add", earlier.operands[1], offset)
    type = ArrayType(array.dtype, len(sizes) // 2)
    return builder().value("restride", [array, offset, *sizes], type)


def _calculate(kind: str, *operands: Value | int) -> Value:
    return builder().elementwise(kind, *operands)


def _rebuilt(view: View, offset: Value, axes: Sequence[Axis], order: Sequence[int]) -> View:
    extents, strides, ranges = zip(*axes)
    array = restride(view._array, offset, [*extents, *strides])
    return replace(view, _array=array, _ranges=ranges, _axes=tuple(order))


def with_new_axis(view: View, place: int) -> View:
    axes = [*axes_of(view), Axis(ONE, ZERO, AxisRange(ZERO, ONE))]
    return _rebuilt(view, ZERO, axes, [*view._axes[:place], len(axes) - 1, *view._axes[place:]])


def stepped(view: View, axis: int, item: slice) -> View:
    """The view with a slice that has a step, along an axis of its array."""
    own, step = view._ranges[axis].clipped(), rules.as_index(item.step, "a slice's step")
    if step == ZERO:
        raise CompileError("a slice's step cannot be zero")
    length, written = window_length(item), None
    if (number_of(step) or 0) < 0:
        view, step = _reversed(view, axis), _calculate("neg", step)
        start, stop = (each and _mirrored(each, own.size) for each in own.bounds(item, None))
        if step != ONE:  # NumPy moves a start that is past the end, and all the others with it.
            start, length = _calculate("maximum", start or ZERO, 0), None
    else:
        message = "a slice's step must be positive, or a negative constant, not ", step
        trace().check(_calculate("lt", 0, step), message, always=False)
        start, stop = own.bounds(item, length)
        written = start
    phase = _calculate("mod", start or ZERO, step)
    view = view if step == ONE else _every(view, axis, phase, step)
    first = _calculate("floordiv", start or ZERO, step)
    last = stop and _count(_calculate("maximum", stop, 0), phase, step)
    part = view._ranges[axis].part(first, last, length).starting_at(written)
    return _with_range(view, axis, part)


def _with_range(view: View, axis: int, new: AxisRange) -> View:
    return replace(view, _ranges=(*view._ranges[:axis], new, *view._ranges[axis + 1 :]))


def _mirrored(bound: Value, size: Value) -> Value:
    return _calculate("sub", _calculate("sub", size, 1), _calculate("maximum", bound, -1))


def _count(stop: Value, first: Value, step: Value) -> Value:
    """`len(range(first, stop, step))`, where `first` is less than a step past `stop`."""
    last = _calculate("sub", _calculate("sub", stop, first), 1)
    return _calculate("add", _calculate("floordiv", last, step), 1)


def _reversed(view: View, axis: int) -> View:
    own = view._ranges[axis].clipped()
    if own.limit is not None:  # Its missing positions would come first, as only rows' can.
        if (size := number_of(own.size)) is None:
            raise CompileError(
                f"{view} may hang over its array's end, so it runs backwards only if its size is"
                " a constant; reverse it first, and then slice it"
            )
        return _with_range(view, axis, own.picked(shapes.iota(size)[::-1]) if size else own)
    return _spaced(view, axis, _calculate("sub", own.size, 1), Constant(-1, i64), own.size)


def _every(view: View, axis: int, first: Value, step: Value) -> View:
    """The positions of an axis from `first`, which is less than `step`, to the view's end."""
    own, limit = view._ranges[axis].clipped(), None
    if own.limit is not None:
        room = _calculate("maximum", _calculate("sub", own.limit, own.start), 0)
        limit = _count(_calculate("minimum", room, own.size), first, step)
    return _spaced(view, axis, first, step, _count(own.size, first, step), limit)


def _spaced(
    view: View, axis: int, first: Value, step: Value, size: Value, limit: Value | None = None
) -> View:
    """`size` positions of an axis, of which those from `limit` on are missing."""
    own = view._ranges[axis].clipped()
    if own.rows is not None:
        steps = shapes.iota(own.rows.indices.shape[0]) * number(step)
        rows = own.rows._replace(indices=own.rows.at(number(own.origin(first)) + steps)._value)
        return _with_range(view, axis, AxisRange(ZERO, size, rows=rows))
    axes = axes_of(view)
    old = axes[axis].stride
    axes[axis] = Axis(limit or size, _calculate("mul", old, step), AxisRange(ZERO, size, limit))
    return _rebuilt(view, _calculate("mul", own.origin(first), old), axes, view._axes)


def reshaped(view: View, shape: Sequence[Any]) -> View:
    view = view._clipped()
    axes = axes_of(view)
    old = [axes[axis] for axis in view._axes]
    if any(each.range.limit or each.range.rows for each in old):
        raise CompileError(
            f"{view} is a piece or a choice of rows, and has no strides that could give another"
            " shape; reshape the tile that is loaded or stored"
        )
    sizes = _sizes(view, shape, _product([each.range.size for each in old]))
    strides, fits = _strides([(each.range.size, each.stride) for each in old], sizes)
    message = f"the strides of `{view._name}` do not allow this reshape; pass a contiguous array"
    trace().check(fits, [message], always=True)
    starts = (_calculate("mul", each.range.start, each.stride) for each in old)
    offset = _combined("add", [ZERO, *starts])
    new = [Axis(size, step, AxisRange(ZERO, size)) for size, step in zip(sizes, strides)]
    fixed = [each for each in axes if each.range.fixed_count is not None]
    return _rebuilt(view, offset, new + fixed, range(len(new)))


def _combined(kind: str, values: Iterable[Value]) -> Value:
    return functools.reduce(functools.partial(_calculate, kind), values)


def _product(sizes: Sequence[Value]) -> Value:
    return _combined("mul", [ONE, *sizes])


def _sizes(view: View, shape: Sequence[Any], total: Value) -> list[Value]:
    """The new shape with its -1 worked out, checked to have `total` elements."""
    sizes = [rules.as_index(size, "a view's size") for size in shape]
    unknown = [place for place, size in enumerate(sizes) if (number_of(size) or 0) < 0]
    if not sizes or len(unknown) > 1 or any(sizes[place] != Constant(-1, i64) for place in unknown):
        raise CompileError("a view's new shape needs one size or more, of which one may be -1")
    for place in unknown:
        sizes[place] = _calculate("floordiv", total, _product(sizes[:place] + sizes[place + 1 :]))
    # Dividing, unlike multiplying, cannot wrap round to the right answer.
    left, tests = total, [_calculate("le", 0, size) for size in sizes]
    for size in sizes:
        left = _calculate("floordiv", left, size)
    tests.append(_calculate("eq", _product(sizes), total))
    tests.append(_calculate("eq", left, _calculate("minimum", total, 1)))
    shown = [part for size in sizes for part in (", ", _shown(size))][1:]
    message = f"cannot reshape `{view._name}`, of ", _shown(total), " elements, to (", *shown, ")"
    trace().check(_combined("and", tests), message, always=True)
    return sizes


def _shown(size: Value) -> str | Value:
    return str(size.number) if isinstance(size, Constant) else size


def _strides(
    old: Sequence[tuple[Value, Value]], sizes: Sequence[Value]
) -> tuple[list[Value], Value]:
    """The strides for `sizes`, given the old sizes and strides, and whether they can exist.

    Old axes form runs in which one stride leads to the next. No new axis may span two runs.
    """
    both, either = (functools.partial(_calculate, kind) for kind in ("and", "or"))
    inners = [_product(sizes[place + 1 :][::-1]) for place in range(len(sizes))]
    strides: list[Value] = [ZERO] * len(sizes)
    inner, fits = ONE, _calculate("eq", ZERO, 0)
    expected: Value = ZERO
    for size, step in reversed(old):
        is_long = _calculate("lt", 1, size)
        starts_run = both(
            is_long, either(_calculate("eq", inner, 1), _calculate("ne", step, expected))
        )
        is_cut = _combined("or", (_calculate("eq", inner, each) for each in inners))
        fits = both(fits, either(_calculate("not", starts_run), is_cut))
        for place, each in enumerate(inners):
            in_run = _calculate("mul", _calculate("floordiv", each, inner), step)
            reaches = both(starts_run, _calculate("le", inner, each))
            strides[place] = _calculate("select", reaches, in_run, strides[place])
        expected = _calculate("select", is_long, _calculate("mul", step, size), expected)
        inner = _calculate("mul", inner, size)
    return strides, either(fits, _calculate("eq", inner, 0))
