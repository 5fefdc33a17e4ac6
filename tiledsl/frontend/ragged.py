"""Ragged partitions: which rows of which segment a block owns.

The host cannot read the offsets, so the grid has a slot for every piece that there could be.
Segment `g` has the slots from `offsets[g] // size + g`, which leaves at most one spare after it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..ir.core import Constant, Kernel, Op, Region, Value
from ..ir.dtypes import boolean, i32, i64
from ..ir.rewrite import Rewriter
from ..ir.types import TileType
from .context import builder
from .views import ZERO, AxisRange, Out, dim

_ONE = Constant(1, i64)
_MOST_HALVINGS = Constant(64, i64)


class Place(NamedTuple):
    segment: Value
    start: Value
    stop: Value
    """Of the segment, and inside the array whatever the offsets are."""
    origin: Value
    is_used: Value
    """Whether the slot has any rows."""


def _segments(offsets: Value) -> Value:
    calculate = builder().elementwise
    return calculate("maximum", calculate("sub", dim(offsets, 0), 1), 0)


def slots(offsets: Value, rows: Value, size: int | None) -> Value:
    """The grid's first extent."""
    calculate, segments = builder().elementwise, _segments(offsets)
    return (
        segments if size is None else calculate("add", calculate("floordiv", rows, size), segments)
    )


def _clipped(value: Value, least: Value, greatest: Value) -> Value:
    calculate = builder().elementwise
    return calculate("minimum", calculate("maximum", value, least), greatest)


def _offset(offsets: Value, index: Value, rows: Value) -> Value:
    build = builder()
    count = build.value("overlap", [index, dim(offsets, 0)], TileType(i32), size=1)
    offset = build.value("load", [offsets, index, count], TileType(offsets.dtype), axes=())
    return _clipped(build.cast(offset, i64), ZERO, rows)


def _first_slot(segment: Value, start: Value, size: int) -> Value:
    calculate = builder().elementwise
    return calculate("add", calculate("floordiv", start, size), segment)


def _search(offsets: Value, rows: Value, size: int, slot: Value) -> Value:
    """The last segment whose first slot is not past `slot`, by bisection."""
    build, calculate, segments = builder(), builder().elementwise, _segments(offsets)
    types = [TileType(boolean), TileType(i64), TileType(i64)]
    with build.region(Value(TileType(i64)), *map(Value, types)) as body:
        low, high = body.arguments[2:]
        middle = calculate("floordiv", calculate("add", low, high), 2)
        is_reached = calculate(
            "le", _first_slot(middle, _offset(offsets, middle, rows), size), slot
        )
        low = calculate("select", is_reached, middle, low)
        high = calculate("select", is_reached, high, middle)
        build.finish([calculate("lt", calculate("add", low, 1), high), low, high])
    operands = [ZERO, _MOST_HALVINGS, _ONE, calculate("lt", 1, segments), ZERO, segments]
    found = build.op("for", operands, types, [body], breaks=True).results[1]
    # Saying what its bounds are lets the facts prove that an index made of it is inside.
    return _clipped(found, ZERO, calculate("maximum", calculate("sub", segments, 1), 0))


def find_place(offsets: Value, rows: Value, size: int | None, slot: Value) -> Place:
    calculate = builder().elementwise
    segment = slot if size is None else _search(offsets, rows, size, slot)
    start = _offset(offsets, segment, rows)
    stop = calculate("maximum", _offset(offsets, calculate("add", segment, 1), rows), start)
    if size is None:
        return Place(segment, start, stop, start, calculate("lt", start, stop))
    piece = calculate("sub", slot, _first_slot(segment, start, size))
    origin = calculate("add", start, calculate("mul", piece, size))
    is_used = calculate("and", calculate("le", 0, piece), calculate("lt", origin, stop))
    is_used = calculate("and", is_used, calculate("lt", 0, _segments(offsets)))
    return Place(segment, start, stop, _clipped(origin, ZERO, rows), is_used)


def ragged_piece(out: Out, place: Place, size: int | None) -> Out:
    """`out`, with its first axis moved to `place`."""
    if size is None:
        rows = AxisRange(place.start, builder().elementwise("sub", place.stop, place.start))
    else:
        rows = AxisRange(place.origin, Constant(size, i64), place.stop)
    out = replace(out, _ranges=(rows, *out._ranges[1:]), _segment=place[:3])
    return replace(out, _whole=out._form())


class SkipSpareSlots(Rewriter):
    """Puts a branch round the ops from `first` on.

    They are traced outside it, so that an assert at the top level is still the host's to check.
    """

    def __init__(self, kernel: Kernel, first: int, is_used: Value) -> None:
        super().__init__(kernel)
        self.first, self.is_used = first, is_used

    def run(self) -> Kernel:
        build, ops = self.builder, self.kernel.body.ops
        self.visit(ops[: self.first])
        location = build.location
        with build.region() as work:
            self.visit(ops[self.first :])
        build.location = location
        build.op("if", [self[self.is_used]], regions=[work, Region()])
        return self.finish()

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind != "require":
            return self.copy(op)
        for operand in self.operands(op):
            self.builder.hoist(operand)
        return self.builder.op(op.kind, self.operands(op), depth=0, **op.attributes).results
