"""Bounds and divisors of a kernel's integers, given the sizes of one launch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from ..core import Constant, Kernel, Op, Region, Value, slice_of
from ..dtypes import boolean, i64
from ..ops.control import Loop
from ..ops.memory import farthest_index, is_signed
from ..types import TileType
from .offsets import split_constant
from .symbols import gcd


class Range(NamedTuple):
    """Every value lies in `low..high` and is a multiple of `multiple` (0: it is zero)."""

    low: int
    high: int
    multiple: int

    @staticmethod
    def exactly(number: int) -> Range:
        return Range(number, number, abs(number))

    @property
    def point(self) -> int | None:
        return self.low if self.low == self.high else None

    @property
    def fits_i32(self) -> bool:
        return self.low > -(1 << 31) and self.high < 1 << 31


def hull(*ranges: Range) -> Range:
    lows, highs, multiples = zip(*ranges)
    return Range(min(lows), max(highs), gcd(*multiples))


def _add(a: Range, b: Range) -> Range:
    return Range(a.low + b.low, a.high + b.high, gcd(a.multiple, b.multiple))


def _neg(a: Range) -> Range:
    return Range(-a.high, -a.low, a.multiple)


def _mul(a: Range, b: Range) -> Range:
    corners = a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high
    return Range(min(corners), max(corners), a.multiple * b.multiple)


def _floordiv(a: Range, b: Range) -> Range | None:
    if b.low <= 0:
        return None
    if a.point is not None and b.point is not None:
        return Range.exactly(a.low // b.low)
    corners = a.low // b.low, a.low // b.high, a.high // b.low, a.high // b.high
    divides = b.point is not None and a.multiple % b.low == 0
    return Range(min(corners), max(corners), a.multiple // b.low if divides else 1)


def _mod(a: Range, b: Range) -> Range | None:
    if b.low <= 0:
        return None
    if a.point is not None and b.point is not None:
        return Range.exactly(a.low % b.low)
    return Range(0, b.high - 1, gcd(a.multiple, b.multiple))


def _and(a: Range, b: Range) -> Range | None:
    if b.high < 0 and b.point is not None and (1 << 63) % -b.low == 0:  # As in `n & ~63`.
        return _mul(Range(a.low // -b.low, a.high // -b.low, 1), _neg(b))
    bounds = [each.high for each in (a, b) if each.low >= 0]
    return Range(0, min(bounds), 1) if bounds else None


def _shr(a: Range, b: Range) -> Range | None:
    if b.low < 0 or b.high >= 32:
        return None
    corners = a.low >> b.low, a.low >> b.high, a.high >> b.low, a.high >> b.high
    return Range(min(corners), max(corners), 1)


def _extreme(pick: Callable[[int, int], int]) -> Callable[[Range, Range], Range]:
    def rule(a: Range, b: Range) -> Range:
        if a.high <= b.low or b.high <= a.low:
            lesser, greater = (a, b) if a.high <= b.low else (b, a)
            return lesser if pick is min else greater
        return Range(pick(a.low, b.low), pick(a.high, b.high), gcd(a.multiple, b.multiple))

    return rule


RULES: dict[str, Callable[..., Range | None]] = {
    "add": _add,
    "sub": lambda a, b: _add(a, _neg(b)),
    "neg": _neg,
    "mul": _mul,
    "floordiv": _floordiv,
    "mod": _mod,
    "and": _and,
    "shr": _shr,
    "minimum": _extreme(min),
    "maximum": _extreme(max),
    "select": lambda test, a, b: hull(a, b) if test.point is None else a if test.point else b,
    **dict.fromkeys(("cast", "broadcast", "reshape", "permute", "slice", "cat"), hull),
}


def _decided(is_true: bool, is_false: bool) -> Range:
    return Range(int(is_true), int(not is_false), 1)


def _equal(a: Range, b: Range) -> Range:
    return _decided(a.point is not None and a.point == b.point, a.high < b.low or b.high < a.low)


def _not(a: Range) -> Range:
    return _decided(not a.high, bool(a.low))


_TESTS: dict[str, Callable[..., Range]] = {
    "eq": _equal,
    "ne": lambda a, b: _not(_equal(a, b)),
    "lt": lambda a, b: _decided(a.high < b.low, a.low >= b.high),
    "le": lambda a, b: _decided(a.high <= b.low, a.low > b.high),
    "not": _not,
    "and": _extreme(min),
    "or": _extreme(max),
}
"""The rules for scalar bools, which decide a `select`, or count as 0 or 1."""
_MOST_TERMS = 32
_ARRAY_SIZES = "dim", "stride"
_OTHERS = "blocks", "for", "if", "overlap", "overhang", "tile_start", "iota"


def is_integral(value: Value) -> bool:
    return isinstance(value.type, TileType) and not value.type.dtype.is_float


def tracked_ops(kernel: Kernel) -> list[Op]:
    """The ops that `IntegerRanges` learns from, in program order. An `if` follows its arms."""
    integers = (op for op in kernel.find("select", "cast") if _is_integer_scalar(op.result))
    deciding = slice_of([op.operands[0] for op in integers if op.operands[0].dtype is boolean])

    def is_tracked(op: Op) -> bool:
        if op.kind in _TESTS and op.result.dtype is boolean:
            is_test = op.result.type == TileType(boolean) and op.result in deciding
            return is_test and all(map(is_integral, op.operands))
        has_rule = op.kind in RULES and all(map(is_integral, op.operands + op.results))
        return has_rule or op.kind in _ARRAY_SIZES + _OTHERS

    def walk(region: Region) -> Iterator[Op]:
        for op in region.ops:
            inner = [each for region in op.regions for each in walk(region)]
            yield from (*inner, op) if op.kind == "if" else (op, *inner)

    return list(filter(is_tracked, walk(kernel.body)))


def _is_integer_scalar(value: Value) -> bool:
    return value.is_scalar and value.dtype.is_integer


def _has_literal(value: Value) -> bool:
    op = value.made_by("add", "sub")
    return op is not None and isinstance(op.operands[1], Constant)


class Sizes(NamedTuple):
    """Of an array, or of all those in a list."""

    extents: Sequence[Range]
    strides: Sequence[Range]


class IntegerRanges:
    """Interval arithmetic. What is loaded may be anything.

    An integer that a loop carries is first taken to keep its first value. While the body shows
    otherwise, it loses its bounds and some of its divisor, and everything is worked out again.
    """

    def __init__(
        self, ops: Sequence[Op], numbers: dict[Value, int], sizes: Mapping[Value, Sizes]
    ) -> None:
        """For a list, `sizes` has an entry for each `item` of it too."""
        self._sizes, self._later = sizes, dict[Value, Range]()
        loops = [Loop.of(op) for op in ops if op.kind == "for"]
        carried = [
            (carry, yielded)
            for loop in loops
            for carry, yielded in zip(loop.carries, loop.body.yielded)
            if _is_integer_scalar(carry)
        ]
        while True:
            self._picked = dict[Value, Value]()
            """The operand that a `minimum` or a `maximum` always is."""
            self._ranges = {value: Range.exactly(number) for value, number in numbers.items()}
            for op in ops:
                self._visit(op)
            if not sum(self._widens(*pair) for pair in carried):
                return

    def _widens(self, carry: Value, yielded: Value) -> bool:
        known, both = self[carry], hull(self[carry], self[yielded])
        if both != known:
            self._later[carry] = Range(*carry.dtype.limits, both.multiple)
        return both != known

    def _visit(self, op: Op) -> None:
        inputs = [self[operand] for operand in op.operands if is_integral(operand)]
        if op.kind in _ARRAY_SIZES:
            if sizes := self._sizes.get(op.operands[0]):
                self._learn(op.result, sizes[_ARRAY_SIZES.index(op.kind)][op["axis"]])
        elif op.kind == "blocks":
            for index, extent in zip(op.results, inputs):
                self._learn(index, Range(0, max(extent.high - 1, 0), 1))
        elif op.kind == "for":
            loop = Loop.of(op)
            self._learn(loop.counter, _loop_index(*inputs[:3]))
            for first, carry, result in zip(loop.initial, loop.carries, op.results):
                if _is_integer_scalar(carry):
                    self._learn(carry, hull(self[first], self._later.get(carry, self[first])))
                    self._learn(result, self[carry])
        elif op.kind == "if":
            for result, *arms in zip(op.results, *(region.yielded for region in op.regions)):
                if _is_integer_scalar(result):
                    self._learn(result, hull(*(self[arm] for arm in arms)))
        elif op.kind == "overlap":
            self._learn(op.result, _overlap(*inputs, size=op["size"], signed=is_signed(op)))
        elif op.kind == "overhang":
            self._learn(op.result, _overhang(*inputs, size=op["size"]))
        elif op.kind == "tile_start":
            self._learn(op.result, _tile_start(*inputs, size=op["size"]))
        elif op.kind == "iota":
            self._learn(op.result, Range(0, op.result.shape[0] - 1, 1))
        elif op.kind in _TESTS and op.result.dtype is boolean:
            self._learn(op.result, _TESTS[op.kind](*inputs))
        elif op.kind in ("add", "sub") and all(map(_has_literal, (op.result, op.operands[0]))):
            # `i + 3 - 7` is a multiple of 4 if `i` is.
            (terms, number), ends = split_constant(op.result), RULES[op.kind](*inputs)
            multiple = gcd(number, *(self[term].multiple for term in terms))
            self._learn(op.result, ends and ends._replace(multiple=multiple))
        elif op.kind in ("sub", "minimum", "maximum") and op.result.type == TileType(i64):
            self._learn(op.result, self._by_difference(op))
        elif op.result.dtype is not boolean or op.kind == "select":
            self._learn(op.result, RULES[op.kind](*inputs))

    def _by_difference(self, op: Op) -> Range | None:
        """Both ends of `x[i : i + n]` vary, so their intervals alone would lose its size."""
        left, right = op.operands
        difference = _add(self[left], _neg(self[right]))
        if self[left].point is None and self[right].point is None and difference.fits_i32:
            cancelled = self._sum([(left, 1), (right, -1)])
            difference = cancelled if cancelled.fits_i32 else difference  # Else a term has wrapped.
        if op.kind == "sub":
            return difference
        if difference.high <= 0 or difference.low >= 0:
            takes_left = (difference.high <= 0) == (op.kind == "minimum")
            self._picked[op.result] = left if takes_left else right
            return self[self._picked[op.result]]
        return RULES[op.kind](self[left], self[right])

    def _sum(self, terms: list[tuple[Value, int]]) -> Range:
        """Of values times weights. Each is taken apart, so that the terms they share can cancel."""
        weights: dict[Value, int] = {}
        for value, weight in terms:  # The list grows.
            if len(terms) < _MOST_TERMS and (parts := self._parts(value)):
                terms += [(part, weight * factor) for part, factor in parts]
            else:
                weights[value] = weights.get(value, 0) + weight
        return reduce(_add, (_mul(self[value], Range.exactly(n)) for value, n in weights.items()))

    def _parts(self, value: Value) -> list[tuple[Value, int]]:
        if value in self._picked:
            return [(self._picked[value], 1)]
        if (op := value.made_by("add", "sub", "mul")) is None:
            return []
        left, right = op.operands
        if op.kind != "mul":
            return [(left, 1), (right, 1 if op.kind == "add" else -1)]
        if (factor := self[right].point) is not None:
            return [(left, factor)]
        return [] if (factor := self[left].point) is None else [(right, factor)]

    def __getitem__(self, value: Value) -> Range:
        if (interval := self._ranges.get(value)) is not None:
            return interval
        if isinstance(value, Constant):
            return Range.exactly(int(value.number))
        return Range(*value.dtype.limits, 1)

    def holds(self, test: Op) -> bool:
        """Whether an `lt` or an `le` of integers is true everywhere."""
        low, high = (self[operand] for operand in test.operands)
        return low.high + (test.kind == "lt") <= high.low

    def _learn(self, value: Value, interval: Range | None) -> None:
        if interval is None:
            return
        least, greatest = value.dtype.limits
        if interval.low < least or interval.high > greatest:
            # Wrapping keeps only the power-of-two part of a divisor.
            interval = Range(least, greatest, gcd(interval.multiple, 1 << value.dtype.bits))
        self._ranges[value] = (
            Range.exactly(interval.low) if interval.low == interval.high else interval
        )


def _loop_index(start: Range, stop: Range, step: Range) -> Range:
    multiple = gcd(start.multiple, step.multiple) or 1
    low = start.low if step.low >= 0 else min(start.low, stop.low + 1)
    high = max(stop.high - 1, low) if step.low >= 0 else max(start.high, stop.high - 1, low)
    return Range(low, max(high // multiple * multiple, low), multiple)


def _tile_start(index: Range, *, size: int) -> Range:
    farthest = farthest_index(size)
    if index.low < -farthest or index.high > farthest:
        low, high = (min(max(end, -farthest), farthest) for end in index[:2])
        index = Range(low, high, 1)
    return _mul(index, Range.exactly(size))


def _overlap(origin: Range, limit: Range, *, size: int, signed: bool) -> Range:
    least = min(max(limit.low - origin.high, 0), size) if signed or origin.low >= 0 else 0
    return Range(least, size, gcd(origin.multiple, limit.multiple, size))


def _overhang(origin: Range, *, size: int) -> Range:
    return Range(0, min(max(-origin.low, 0), size), gcd(origin.multiple, size))
