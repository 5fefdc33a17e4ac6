"""Reads the integers of a loop's body as linear functions of its index."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ....ir.builder import Builder
from ....ir.core import Constant, Op, Value, number_of
from ....ir.dtypes import i32, i64

_LARGEST = (1 << 31) - 1


@dataclass(frozen=True)
class Linear:
    """A sum of scalars times whole numbers, plus something in `low..high` at each position."""

    terms: tuple[tuple[Value, int], ...] = ()
    low: int = 0
    high: int = 0
    mass: int = 0
    """No partial sum is larger than this, plus the sizes of the terms."""

    @staticmethod
    def between(low: int, high: int) -> Linear:
        return Linear((), low, high, max(-low, high))

    def __add__(self, other: Linear | int) -> Linear:
        other = Linear.between(other, other) if isinstance(other, int) else other
        ends = self.low + other.low, self.high + other.high
        return Linear(self.terms + other.terms, *ends, self.mass + other.mass)

    def __mul__(self, factor: int) -> Linear:
        terms = tuple((value, weight * factor) for value, weight in self.terms)
        low, high = sorted((self.low * factor, self.high * factor))
        return Linear(terms, low, high, self.mass * abs(factor))

    def __sub__(self, other: Linear) -> Linear:
        return self + other * -1

    def slope(self, index: Value) -> int:
        return sum(weight for value, weight in self.terms if value is index)

    @property
    def safe_size(self) -> int:
        """While no scalar is larger than this, nothing on the way to the sum wraps."""
        return (_LARGEST - self.mass) // max(sum(abs(weight) for _, weight in self.terms), 1)


def total(build: Builder, terms: Iterable[tuple[Value, int]], offset: int) -> Value:
    result: Value = Constant(offset, i64)
    for value, weight in terms:
        term = build.elementwise("mul", build.cast(value, i64), weight)
        result = build.elementwise("add", result, term)
    return result


def _is_far_bound(clamp: Op) -> bool:
    """Such a bound changes nothing while the scalars keep to a sum's `safe_size`."""
    bound = number_of(clamp.operands[1]) or 0
    return bool(bound > _LARGEST if clamp.kind == "minimum" else bound < -_LARGEST)


class Reader:
    def __init__(self, loop: Op) -> None:
        (body,) = loop.regions
        self.index = body.arguments[0]
        self.inside = {*body.arguments[1:], *(v for op in body.walk() for v in op.results)}
        self.known: dict[Value, Linear | None] = {}

    def read(self, value: Value, depth: int = 16) -> Linear | None:
        if value not in self.known:
            is_index = value.dtype in (i32, i64) and depth
            form = self._read(value, depth - 1) if is_index else None
            self.known[value] = form if form and len(form.terms) <= 16 else None
        return self.known[value]

    def _read(self, value: Value, depth: int) -> Linear | None:
        if isinstance(value, Constant):
            return Linear.between(value.number, value.number)
        if value.is_scalar and value not in self.inside:
            return Linear(((value, 1),))
        if value.made_by("iota"):
            return Linear.between(0, value.shape[0] - 1)
        if (clamp := value.made_by("minimum", "maximum")) and _is_far_bound(clamp):
            return self.read(clamp.operands[0], depth)
        op = value.made_by("add", "sub", "mul", "neg", "cast", "broadcast", "reshape", "permute")
        if op is None:
            return None
        first, last = (self.read(op.operands[place], depth) for place in (0, -1))
        if first is None or last is None:
            return None
        if op.kind == "mul":
            factor, other = (first, last) if isinstance(op.operands[0], Constant) else (last, first)
            return other * factor.low if any(isinstance(v, Constant) for v in op.operands) else None
        if op.kind in ("add", "sub"):
            return first + last if op.kind == "add" else first - last
        return first * -1 if op.kind == "neg" else first
