"""Ragged partitions: which rows of which segment a block owns.

The host cannot read the offsets, so the grid has a slot for every piece that there could be.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..ir.core import Constant, Kernel, Op, Region, Value
from ..ir.dtypes import i64
from ..ir.rewrite import Rewriter
from ..ir.segments import Segments, clipped
from ..ir.types import TileType
from .context import builder
from .views import AxisRange, Out


class Place(NamedTuple):
    segment: Value
    start: Value
    stop: Value
    """Of the segment, and inside the array whatever the offsets are."""
    origin: Value
    is_used: Value
    """Whether the slot has any rows."""


def slots(offsets: Value, rows: Value, size: int | None) -> Value:
    """The grid's first extent."""
    calculate, count = builder().elementwise, Segments(builder(), offsets, rows).count
    return count if size is None else calculate("add", calculate("floordiv", rows, size), count)


def find_place(offsets: Value, rows: Value, size: int | None, slot: Value) -> Place:
    build, calculate = builder(), builder().elementwise
    segments = Segments(build, offsets, rows)
    if size is None:
        start, stop = segments.bounds(slot)
        return Place(slot, start, stop, start, calculate("lt", start, stop))
    found = build.op("find_piece", [offsets, rows, slot], [TileType(i64)] * 2, size=size)
    # Clipping tells the facts that an index made of the segment or the origin is inside.
    last = calculate("maximum", calculate("sub", segments.count, 1), 0)
    segment, piece = clipped(build, found.results[0], last), found.results[1]
    start, stop = segments.bounds(segment)
    origin = calculate("add", start, calculate("mul", piece, size))
    is_used = calculate("and", calculate("le", 0, piece), calculate("lt", origin, stop))
    return Place(segment, start, stop, clipped(build, origin, rows), is_used)


def ragged_piece(out: Out, place: Place, size: int | None) -> Out:
    """`out`, with its first axis moved to `place`."""
    if size is None:
        rows = AxisRange(place.start, builder().elementwise("sub", place.stop, place.start))
    else:
        rows = AxisRange(place.origin, Constant(size, i64), place.stop)
    out = replace(out, _ranges=(rows, *out._ranges[1:]), _segment=place[:3])
    return replace(out, _whole=out._elements())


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
