"""Bounds and divisors of a kernel's integers, given the sizes of one launch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..core import Constant, Kernel, Op, Value
from ..ops.memory import farthest_index, is_signed
from ..types import TileType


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


def _hull(*ranges: Range) -> Range:
    lows, highs, multiples = zip(*ranges)
    return Range(min(lows), max(highs), math.gcd(*multiples))


def _add(a: Range, b: Range) -> Range:
    return Range(a.low + b.low, a.high + b.high, math.gcd(a.multiple, b.multiple))


def _neg(a: Range) -> Range:
    return Range(-a.high, -a.low, a.multiple)


def _mul(a: Range, b: Range) -> Range:
    corners = a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high
    return Range(min(corners), max(corners), a.multiple * b.multiple)


def _floordiv(a: Range, b: Range) -> Range | None:
    if b.low <= 0:
        return None
    corners = a.low // b.low, a.low // b.high, a.high // b.low, a.high // b.high
    divides = b.point is not None and a.multiple % b.low == 0
    return Range(min(corners), max(corners), a.multiple // b.low if divides else 1)


def _mod(a: Range, b: Range) -> Range | None:
    if b.low <= 0:
        return None
    if a.point is not None and b.point is not None:
        return Range.exactly(a.low % b.low)
    return Range(0, b.high - 1, math.gcd(a.multiple, b.multiple))


def _extreme(pick: Callable[[int, int], int]) -> Callable[[Range, Range], Range]:
    def rule(a: Range, b: Range) -> Range:
        if a.high <= b.low or b.high <= a.low:
            lesser, greater = (a, b) if a.high <= b.low else (b, a)
            return lesser if pick is min else greater
        return Range(pick(a.low, b.low), pick(a.high, b.high), math.gcd(a.multiple, b.multiple))

    return rule


RULES: dict[str, Callable[..., Range | None]] = {
    "add": _add,
    "sub": lambda a, b: _add(a, _neg(b)),
    "neg": _neg,
    "mul": _mul,
    "floordiv": _floordiv,
    "mod": _mod,
    "minimum": _extreme(min),
    "maximum": _extreme(max),
    "select": lambda _, a, b: _hull(a, b),
    **dict.fromkeys(("cast", "broadcast", "reshape", "permute", "slice", "cat"), _hull),
}


def is_integral(value: Value) -> bool:
    return isinstance(value.type, TileType) and not value.type.dtype.is_float


def tracked_ops(kernel: Kernel) -> list[Op]:
    """The ops that `IntegerRanges` learns from, in program order."""
    return [
        op
        for op in kernel.body.walk()
        if op.kind in ("dim", "blocks", "for", "overlap", "overhang", "tile_start", "iota")
        or (op.kind in RULES and all(map(is_integral, op.operands + op.results)))
    ]


class IntegerRanges:
    """Interval arithmetic. What is loaded, or carried round a loop, may be anything."""

    def __init__(
        self,
        ops: Sequence[Op],
        numbers: dict[Value, int],
        shapes: dict[Value, Sequence[int]],
        item_extents: Mapping[Value, Sequence[Range]] = {},
    ) -> None:
        """`item_extents` says, for each list, what the extents of its arrays have in common."""
        self._ranges = {value: Range.exactly(number) for value, number in numbers.items()}
        for op in ops:
            inputs = [self[operand] for operand in op.operands if is_integral(operand)]
            if op.kind == "dim":
                if op.operands[0] in shapes:
                    self._learn(op.result, Range.exactly(shapes[op.operands[0]][op["axis"]]))
                elif (item := op.operands[0].made_by("item")) and item.operands[0] in item_extents:
                    self._learn(op.result, item_extents[item.operands[0]][op["axis"]])
            elif op.kind == "blocks":
                for index, extent in zip(op.results, inputs):
                    self._learn(index, Range(0, max(extent.high - 1, 0), 1))
            elif op.kind == "for":
                self._learn(op.regions[0].arguments[0], _loop_index(*inputs[:3]))
            elif op.kind == "overlap":
                self._learn(op.result, _overlap(*inputs, size=op["size"], signed=is_signed(op)))
            elif op.kind == "overhang":
                self._learn(op.result, _overhang(*inputs, size=op["size"]))
            elif op.kind == "tile_start":
                self._learn(op.result, _tile_start(*inputs, size=op["size"]))
            elif op.kind == "iota":
                self._learn(op.result, Range(0, op.result.shape[0] - 1, 1))
            elif op.result.dtype.kind != "bool":
                self._learn(op.result, RULES[op.kind](*inputs))

    def __getitem__(self, value: Value) -> Range:
        if (interval := self._ranges.get(value)) is not None:
            return interval
        if isinstance(value, Constant):
            return Range.exactly(int(value.number))
        return Range(*value.dtype.limits, 1)

    def _learn(self, value: Value, interval: Range | None) -> None:
        if interval is None:
            return
        least, greatest = value.dtype.limits
        if interval.low < least or interval.high > greatest:
            # Wrapping keeps only the power-of-two part of a divisor.
            interval = Range(least, greatest, math.gcd(interval.multiple, 1 << value.dtype.bits))
        self._ranges[value] = (
            Range.exactly(interval.low) if interval.low == interval.high else interval
        )


def _loop_index(start: Range, stop: Range, step: Range) -> Range:
    multiple = math.gcd(start.multiple, step.multiple) or 1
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
    return Range(least, size, math.gcd(origin.multiple, limit.multiple, size))


def _overhang(origin: Range, *, size: int) -> Range:
    return Range(0, min(max(-origin.low, 0), size), math.gcd(origin.multiple, size))
