"""One axis of a view: the part of an array's axis that it covers, and how that narrows."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

from ..errors import Location
from ..ir.analysis.offsets import Terms, terms_of
from ..ir.core import Constant, Value, number_of
from ..ir.dtypes import i32, i64
from ..ir.types import TileType
from . import arithmetic, negative_indices
from . import promotion as rules
from .context import builder, trace
from .tiles import Tile, number

ZERO, NO_SKIP = Constant(0, i64), Constant(0, i32)
_LONGEST = 1 << 62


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


class Rows(NamedTuple):
    """The positions of a range that a tile of indices has picked."""

    within: AxisRange
    indices: Value
    """A tile of i64 along one axis, with -1 in place of a gap."""

    def at(self, places: Any) -> Tile:
        """The indices at a place, or a tile of places. Outside the tile, they mean nothing."""
        if isinstance(places, int):
            return Tile(self.indices)[places if 0 <= places < self.indices.shape[0] else 0]
        # A loop can carry the gaps that these make only if they are made outside it.
        return Tile(builder().lifted(_taken, self.indices, places._value), places._gaps)


def _taken(indices: Value, places: Value) -> Value:
    return Tile(indices)[Tile(places)]._value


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
    rows: Rows | None = None
    """With this, `start` and `size` count its indices, and not the array's positions."""
    shifts_at: Location | None = None
    """Where the window was written, if it is known to start below 0 somewhere."""

    def origin(self, offset: Value) -> Value:
        return builder().elementwise("add", self.start, offset)

    @property
    def length(self) -> int | None:
        """The size of the tile that holds all of this range, if there is one."""
        return self.window.length if self.window else number_of(self.size)

    def whole(self) -> Span:
        assert self.length is not None
        within, offset, size = self.window or Window(self, ZERO, self.length)
        return Span(within, offset, size, size > 1 and not _is_never_negative(offset))

    def clipped(self) -> AxisRange:
        """The range for any use but a window's, in which a negative start means 0."""
        if self.shifts_at is not None:
            if self.window and isinstance(self.window.offset, Constant):
                rules.as_view_index(self.window.offset.number)
            trace().warn(negative_indices.SHIFTS, self.shifts_at)
        return replace(self, window=None, shifts_at=None)

    def resolved(self, index: Any) -> tuple[AxisRange, Any]:
        """A range without `rows`, and the index into it, for a scalar or a tile of indices."""
        if self.rows is None:
            return self, index
        if not isinstance(index, int):
            index = Tile(rules.index_value(index), index._gaps)
        is_inside = (index >= 0) & (index < number(self.size))
        found = self.rows.at(number(self.start) + index)
        return self.rows.within, arithmetic.select(is_inside, found, -1)

    def indexed(self, item: Any) -> AxisRange:
        return self.clipped().at(as_index(item))

    def at(self, index: Value) -> AxisRange:
        own, place = self.resolved(number(index))
        index = rules.coerce(place, i64)
        return AxisRange(own.origin(index), Constant(1, i64), None, Span(own, index, 1).count)

    def picked(self, indices: Tile) -> AxisRange:
        within, indices = self.clipped().resolved(indices)
        rows = Rows(within, Tile(rules.index_value(indices), indices._gaps).fill(-1)._value)
        return AxisRange(ZERO, Constant(indices.size, i64), rows=rows)

    def sliced(self, item: slice) -> AxisRange:
        """By a slice without a step."""
        if item.start is None and item.stop is None:
            return self
        length = window_length(item)
        start, stop = self.bounds(item, length)
        whole = self.clipped()
        part = whole.part(start, stop, length)
        if part.length is None and (held := _held_window(item)):
            length, end = held
            part = replace(part, window=Window(whole.between(None, end), start or ZERO, length))
        return part.starting_at(start)

    def bounds(self, item: slice, length: int | None) -> tuple[Value | None, Value | None]:
        stop = None if item.stop is None else as_index(item.stop)
        if length and isinstance(item.start, int) and number_of(self.size) is None:
            return rules.coerce(item.start, i64), stop  # An unrolled trip may start at -1.
        return None if item.start is None else as_index(item.start), stop

    def starting_at(self, start: Value | None) -> AxisRange:
        """A start below 0 gets a warning, which for a window waits until it is clipped."""
        if start is None or not negative_indices.starts_below_zero(start):
            return self
        if self.window is None:
            trace().warn(negative_indices.SHIFTS)
            return self
        return replace(self, shifts_at=builder().location)

    def part(self, start: Value | None, stop: Value | None, length: int | None) -> AxisRange:
        """Clipped to the range; and a window, if that is not of constant size but `length` is."""
        part = self.between(start, stop)
        if length is None or number_of(part.size) is not None:
            return part
        return replace(part, window=Window(self, start or ZERO, length))

    def between(self, start: Value | None, stop: Value | None) -> AxisRange:
        calculate = builder().elementwise

        def clipped(bound: Value, least: Value) -> Value:
            return calculate("minimum", calculate("maximum", bound, least), self.size)

        first = ZERO if start is None else clipped(start, ZERO)
        last = self.size if stop is None else clipped(stop, first)
        return replace(self, start=self.origin(first), size=calculate("sub", last, first))


def dim(array: Value, axis: int) -> Value:
    return builder().value("dim", [array], TileType(i64), axis=axis)


def as_index(item: Any) -> Value:
    index = rules.as_view_index(item)
    negative_indices.check(index)
    return index


def window_length(item: slice) -> int | None:
    """How many positions a slice names, if that is a positive constant."""
    distance = _terms((item.stop, 1), (item.start, -1))
    step = _terms((1 if item.step is None else item.step, 1))
    if item.stop is None or not distance or not step or distance.keys() != step.keys():
        return None
    if step.keys() == {None}:
        has_start = step[None] > 0 or item.start is not None
        return (len(range(0, distance[None], step[None])[:_LONGEST]) or None) if has_start else None
    length, *others = {Fraction(distance[term], step[term]) for term in step}
    return int(length) if not others and length > 0 and length.denominator == 1 else None


def _held_window(item: slice) -> tuple[int, Value] | None:
    """The length and the end of `i : min(i + length, end)`."""
    is_number = isinstance(item.stop, Tile) and item.stop.dtype is i64
    if is_number and (least := item.stop._value.made_by("minimum")):
        for stop, end in (least.operands, least.operands[::-1]):
            if length := window_length(slice(item.start, number(stop))):
                return length, end
    return None


def constant_distance(start: Any, stop: Any) -> int | None:
    """`stop - start`, if the run-time terms of the two cancel."""
    terms = _terms((stop, 1), (start, -1))
    return None if terms is None or terms.keys() - {None} else terms.get(None, 0)


def _terms(*weighted: tuple[Any, int]) -> Terms | None:
    terms: Counter[Value | None] = Counter()
    for bound, sign in weighted:
        if isinstance(bound, Tile) and bound.dtype.is_integer:
            for term, weight in terms_of(bound._value, through_casts=True).items():
                terms[term] += sign * weight
        elif isinstance(bound, int):
            terms[None] += sign * bound
        elif bound is not None:
            return None
    return {term: weight for term, weight in terms.items() if weight}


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
