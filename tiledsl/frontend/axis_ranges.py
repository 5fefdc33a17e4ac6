"""One axis of a view: the part of an array's axis that it covers, and how that narrows."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..errors import CompileError, Location
from ..ir.core import Constant, Value, number_of
from ..ir.dtypes import i32, i64
from ..ir.types import TileType
from . import negative_indices
from . import promotion as rules
from .context import builder, trace
from .tiles import Tile

ZERO, NO_SKIP = Constant(0, i64), Constant(0, i32)
_DEPTH = 16


@dataclass(frozen=True)
class Span:
    """`size` positions of a range from `offset`. Those in `skip:count` are inside."""

    within: AxisRange
    offset: Value
    size: int
    may_overhang: bool = False
    """Without this, as for a partition's tile, a negative offset puts it all outside."""

    @property
    def origin(self) -> Value:
        return self.within.origin(self.offset)

    @property
    def count(self) -> Value:
        within, build, type = self.within, builder(), TileType(i32)
        if within.fixed_count is not None:
            return within.fixed_count
        details = {"size": self.size} | ({"signed": True} if self.may_overhang else {})
        count = build.value("overlap", [self.offset, within.size], type, **details)
        if within.limit is None:
            return count
        in_array = build.value("overlap", [self.origin, within.limit], type, **details)
        return build.elementwise("minimum", count, in_array)

    @property
    def skip(self) -> Value:
        if not self.may_overhang:
            return NO_SKIP
        return builder().value("overhang", [self.offset], TileType(i32), size=self.size)


class Window(NamedTuple):
    """A slice of constant length, as it was written: `length` positions from `offset`."""

    within: AxisRange
    offset: Value
    length: int
    shifts_at: Location | None = None
    """Where it was written, if it is known to start below 0 somewhere."""


@dataclass(frozen=True)
class AxisRange:
    """The part of one array axis that a view covers."""

    start: Value
    size: Value
    limit: Value | None = None
    """Where the array ends, if the range may hang over that, as a piece does."""
    fixed_count: Value | None = None
    """Once an index has removed the axis: 1 if that index is inside the view, else 0."""
    window: Window | None = None
    """What a load or a store of the whole view goes by. The other fields have the slice clipped."""

    def origin(self, offset: Value) -> Value:
        return builder().elementwise("add", self.start, offset)

    @property
    def length(self) -> int | None:
        """The size of the tile that holds all of this range, if there is one."""
        return self.window.length if self.window else number_of(self.size)

    def whole(self) -> Span:
        assert self.length is not None
        within, offset, size, _ = self.window or Window(self, ZERO, self.length)
        return Span(within, offset, size, size > 1 and not _is_never_negative(offset))

    def clipped(self) -> AxisRange:
        """The range for any use but a window's, in which a negative start means 0."""
        if self.window is None:
            return self
        if self.window.shifts_at is not None:
            if isinstance(self.window.offset, Constant):
                rules.as_view_index(self.window.offset.number)
            trace().warn(negative_indices.SHIFTS, self.window.shifts_at)
        return replace(self, window=None)

    def indexed(self, item: Any) -> AxisRange:
        own, index = self.clipped(), as_index(item)
        return AxisRange(own.origin(index), Constant(1, i64), None, Span(own, index, 1).count)

    def sliced(self, item: slice) -> AxisRange:
        if item.step is not None and (isinstance(item.step, Tile) or item.step != 1):
            raise CompileError("a view's slice has no step; pass a strided array instead")
        if item.start is None and item.stop is None:
            return self
        stop = None if item.stop is None else as_index(item.stop)
        length = None if stop is None else _distance(item.start, item.stop)
        is_window = length is not None and length > 0
        if is_window and isinstance(item.start, int) and number_of(self.size) is None:
            start: Value | None = rules.coerce(
                item.start, i64
            )  # As at the first of unrolled trips.
        else:
            start = None if item.start is None else as_index(item.start)
        shifts = start is not None and negative_indices.starts_below_zero(start)
        own = self.clipped()
        part = own.between(start, stop)
        if length and is_window and number_of(part.size) is None:
            where = builder().location if shifts else None
            return replace(part, window=Window(own, start or ZERO, length, where))
        if shifts:
            trace().warn(negative_indices.SHIFTS)
        return part

    def between(self, start: Value | None, stop: Value | None) -> AxisRange:
        calculate = builder().elementwise

        def clipped(bound: Value, least: Value) -> Value:
            return calculate("minimum", calculate("maximum", bound, least), self.size)

        first = ZERO if start is None else clipped(start, ZERO)
        last = self.size if stop is None else clipped(stop, first)
        return replace(self, start=self.origin(first), size=calculate("sub", last, first))


def as_index(item: Any) -> Value:
    index = rules.as_view_index(item)
    negative_indices.check(index)
    return index


def _distance(start: Any, stop: Any) -> int | None:
    """`stop - start`, if the run-time terms of the two cancel."""
    terms: Counter[Value | None] = Counter()

    def add(value: Value, weight: int, depth: int = _DEPTH) -> None:
        op = value.made_by("add", "sub", "neg", "mul", "shl", "cast") if depth else None
        if isinstance(value, Constant):
            terms[None] += weight * value.number
        elif op is None:
            terms[value] += weight
        elif op.kind in ("add", "sub"):
            add(op.operands[0], weight, depth - 1)
            add(op.operands[1], weight if op.kind == "add" else -weight, depth - 1)
        else:
            first, last = op.operands[0], op.operands[-1]
            if op.kind == "mul" and isinstance(first, Constant):
                first, last = last, first
            if op.kind == "neg":
                add(first, -weight, depth - 1)
            elif op.kind == "cast" and first.dtype.is_integer and value.dtype.bits >= 32:
                add(first, weight, depth - 1)
            elif op.kind == "mul" and isinstance(last, Constant):
                add(first, weight * last.number, depth - 1)
            elif op.kind == "shl" and isinstance(last, Constant) and 0 <= last.number < 32:
                add(first, weight << last.number, depth - 1)
            else:
                terms[value] += weight

    for bound, sign in ((stop, 1), (start, -1)):
        if isinstance(bound, Tile) and bound.dtype.is_integer:
            add(bound._value, sign)
        elif isinstance(bound, int):
            terms[None] += sign * bound
        elif bound is not None:
            return None
    constant = terms.pop(None, 0)
    return None if any(terms.values()) else constant


def _is_never_negative(value: Value, depth: int = 4) -> bool:
    """Short of an overflow, after which a window is far outside either way."""
    if isinstance(value, Constant):
        return bool(value.number >= 0)
    if not depth:
        return False
    for scope in builder().scopes:
        if scope.bounds and scope.region.arguments[0] is value:
            return all(_is_never_negative(bound, depth - 1) for bound in scope.bounds[::2])
    if op := value.made_by("add", "mul", "floordiv", "minimum", "maximum"):
        known = (_is_never_negative(operand, depth - 1) for operand in op.operands)
        return any(known) if op.kind == "maximum" else all(known)
    return value.made_by("blocks", "dim") is not None
