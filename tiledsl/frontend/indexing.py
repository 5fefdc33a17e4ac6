"""Gather, scatter and atomics on a view."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..errors import CompileError
from ..ir.core import Constant, Value, number_of
from ..ir.dtypes import boolean, i64
from ..ir.ops.indexed import has_atomic
from ..ir.types import Shape, TileType, resized
from . import arithmetic, boxes, gaps, integers, shapes
from . import promotion as rules
from .axis_ranges import AxisRange, Span
from .boxes import Box
from .context import builder
from .gaps import Gap, Gaps
from .tiles import Tile, describe, number

if TYPE_CHECKING:
    from .views import Tensor


@dataclass
class Places:
    """The elements of a view's array that a tile's positions name, and the values that go there."""

    array: Value
    shape: Shape
    values: list[Value]
    indices: list[Value] = field(default_factory=list)
    gaps: Gaps = ()
    is_inside: Gaps = ()
    """Being outside along an axis that the tile does not have leaves no gap."""

    @staticmethod
    def of_indices(view: Tensor, indices: Any, mask: Any, values: Sequence[Any]) -> Places:
        listed = indices if isinstance(indices, tuple) else (indices,)
        if len(listed) != view.ndim:
            raise CompileError(f"{view} needs a tuple of {view.ndim} indices, not {len(listed)}")
        for index in listed:
            if not rules.dtype_of(index).is_integer:
                raise CompileError(f"an index must be an integer, not {describe(index)}")
            if isinstance(index, int):
                rules.as_view_index(index)
        for value in values:
            rules.expect_convertible(value, view.dtype, "store")
        operands = [*listed, *values, *([] if mask is None else [mask])]
        shape = rules.broadcast_shapes(*map(rules.shape_of, operands))
        tiles = [arithmetic.astype(value, view.dtype).broadcast(shape) for value in values]
        places = Places(view._array, shape, [each._value for each in tiles])
        places.leave_out([*listed, *values], mask)
        along = dict(zip(view._axes, listed))
        for axis, extent in enumerate(view._clipped()._ranges):
            if extent.fixed_count is None:
                places.keep(places.add_index(*extent.resolved(along[axis])))
            else:
                places.add_fixed(extent)
        return places

    @staticmethod
    def of_box(view: Tensor, box: Box, mask: Any, values: Sequence[Any]) -> Places:
        """It has the gaps that a load of the box would have."""
        build, shape = builder(), boxes.shape_of(view, box)
        if mask is not None and rules.broadcast_shapes(shape, rules.shape_of(mask)) != shape:
            raise CompileError(f"{describe(mask)} is no mask for a tile of shape {shape}")
        tiles = [boxes.fitted(view, shape, value) for value in values]
        places = Places(view._array, shape, [each._value for each in tiles])
        places.leave_out(tiles, mask)
        for axis, span in enumerate(box):
            if span.size == 1:
                places.add_fixed(span.within.at(span.offset))
                continue
            line = resized((1,) * len(shape), view._axes.index(axis), span.size)
            if rows := span.within.rows:
                tests = places.add_index(rows.within, _rows_of(span).reshape(line))
                places.keep([functools.reduce(functools.partial(build.elementwise, "and"), tests)])
            else:
                index = (number(span.origin) + shapes.iota(span.size)).reshape(line)
                places.indices.append(build.broadcast(index._value, shape))
        places.gaps = gaps.union(places.gaps, boxes.edges(view, box))
        return places

    def leave_out(self, operands: Sequence[Any], mask: Any) -> None:
        """The positions that an operand lacks, or that the mask rules out."""
        missing = [self.widened(rules.gaps_of(each), each) for each in (*operands, mask)]
        self.gaps = gaps.union(self.gaps, *missing)
        self.keep([] if mask is None else [rules.coerce(mask, boolean)])

    def add_fixed(self, extent: AxisRange) -> None:
        assert extent.fixed_count is not None
        self.indices.append(extent.start)
        self.is_inside += (Gap((), builder().elementwise("ne", extent.fixed_count, 0)),)

    def add_index(self, extent: AxisRange, place: Any) -> list[Value]:
        """Gives the tests of whether it is inside."""
        build, index = builder(), rules.coerce(place, i64)
        origin = extent.origin(index)
        tests = [build.elementwise("le", 0, index), build.elementwise("lt", index, extent.size)]
        if extent.limit is not None:
            tests.append(build.elementwise("lt", origin, extent.limit))
        self.indices.append(build.broadcast(origin, self.shape) if origin.shape else origin)
        return tests

    def keep(self, tests: Sequence[Value]) -> None:
        """Only the positions at which all of these hold."""
        self.gaps = gaps.union(self.gaps, *map(self.gap, tests))

    def widened(self, missing: Gaps, operand: Any) -> Gaps:
        return gaps.widened(missing, len(rules.shape_of(operand)), len(self.shape))

    def gap(self, test: Value) -> Gaps:
        if test == Constant(True, boolean):
            return ()
        axes = [axis for axis, size in enumerate(test.shape) if size > 1]
        gap = gaps.from_mask(test, test.shape, axes, builder().location)
        return gaps.widened((gap,), test.rank, len(self.shape))

    def operands(self) -> list[Value]:
        mask = gaps.present([*self.gaps, *self.is_inside], self.shape)
        return [self.array, mask, *self.indices, *self.values]


def _rows_of(span: Span) -> Tile:
    """The indices at a span's positions. Past its edges, they mean nothing."""
    assert span.within.rows is not None
    indices, first = Tile(span.within.rows.indices), number_of(span.origin)
    if first is not None and 0 <= first <= indices.size - span.size:
        return indices[first : first + span.size]
    return span.within.rows.at(number(span.origin) + shapes.iota(span.size))


def gather(view: Tensor, where: Any, mask: Any, pad: Any) -> Tile:
    places = places_of(view, where, mask)
    value = builder().value("gather", places.operands(), TileType(view.dtype, places.shape))
    if pad is None:
        return Tile(value, places.gaps)
    outside = [*places.gaps, *places.is_inside]
    return Tile(gaps.filled(value, outside, arithmetic.filler(pad, view.dtype)))


def places_of(view: Tensor, where: Any, mask: Any, values: Sequence[Any] = ()) -> Places:
    """`where` is a box, or an index for each axis."""
    view._note_read()
    make = Places.of_box if isinstance(where, list) else Places.of_indices
    return make(view, where, mask, values)


def scatter(view: Tensor, where: Any, t: Any, mask: Any) -> None:
    view._expect_writable()
    builder().op("scatter", places_of(view, where, mask, [t]).operands())


def atomic(view: Tensor, operation: str, where: Any, mask: Any, *values: Any) -> Tile:
    if not has_atomic(operation, view.dtype):
        kinds = "integers" if operation in ("and", "or", "xor") else "numbers"
        raise CompileError(f"atomic_{operation} takes {kinds} of 16 bits or more, not {view.dtype}")
    if operation in ("max", "min"):
        values = (integers.saturated(values[0], view.dtype),)
    build, places = builder(), places_of(view, where, mask, values)
    # Every thread holds a scalar, but only one may update it, so it becomes a tile of one element.
    places.values = [build.broadcast(value, places.shape or (1,)) for value in places.values]
    old = build.op("atomic", places.operands(), [places.values[0].type], operation=operation)
    return Tile(build.reshape(old.result, places.shape), places.gaps)
