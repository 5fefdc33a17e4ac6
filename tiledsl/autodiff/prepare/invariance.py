"""Follows a change in one value through a kernel, to prove that it cancels.

Let that value move by some `d`. Each other value then stays put, or is shifted by `slope * d`, or
is scaled by `exp(slope * d)`; or else nothing is known of it.
"""

from __future__ import annotations

import enum
import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ...ir.core import Constant, Op, Region, Value, number_of
from ...ir.dtypes import f64
from ...ir.folding import repeated_scalar
from ...ir.ops.control import Loop
from ...ir.ops.tiles import combiner_kind
from ...ir.types import unit_reshape_axes
from ..flow import WRITES, written_tile


class Kind(enum.Enum):
    STEADY = enum.auto()
    SHIFTED = enum.auto()
    SCALED = enum.auto()
    ZERO = enum.auto()
    """It is as good as scaled by anything."""
    INFINITE = enum.auto()
    """It is as good as shifted or scaled by anything. So is a NaN."""
    UNKNOWN = enum.auto()


class Change(NamedTuple):
    kind: Kind
    slope: float = 0.0
    factors: frozenset[tuple[Value, int]] = frozenset()
    """Scalars, each with a power, by which the slope is multiplied."""
    axes: tuple[int, ...] = ()
    """Of this value, along which each long axis of `d` lies."""

    @property
    def is_steady(self) -> bool:
        return self.kind in (Kind.STEADY, Kind.ZERO, Kind.INFINITE)

    def rests_on(self, values: set[Value]) -> bool:
        return any(factor in values for factor, _ in self.factors)

    def times(self, number: float, factor: Value | None = None, power: int = 1) -> Change:
        powers = Counter(dict(self.factors))
        powers.update({factor: power} if factor else {})
        factors = frozenset(item for item in powers.items() if item[1])
        return self._replace(slope=self.slope * number, factors=factors)


STEADY, UNKNOWN = Change(Kind.STEADY), Change(Kind.UNKNOWN)
_POWERS = {"neg": 1.0, "abs": 1.0, "rcp": -1.0, "sqrt": 0.5, "rsqrt": -0.5}
_FUNCTIONS = {
    (Kind.SHIFTED, "neg"): (Kind.SHIFTED, -1.0),
    (Kind.SHIFTED, "exp"): (Kind.SCALED, 1.0),
    (Kind.SHIFTED, "exp2"): (Kind.SCALED, math.log(2)),
    (Kind.SCALED, "log"): (Kind.SHIFTED, 1.0),
    (Kind.SCALED, "log2"): (Kind.SHIFTED, 1 / math.log(2)),
    **{(Kind.SCALED, kind): (Kind.SCALED, power) for kind, power in _POWERS.items()},
}
"""The kind of a function's result, and the factor of its slope."""


def defined_in(op: Op) -> set[Value]:
    regions = [region for each in op.walk() for region in each.regions]
    return {v for each in op.walk() for v in each.results}.union(*(r.arguments for r in regions))


def shift_of(value: Value) -> Change:
    return Change(Kind.SHIFTED, 1.0, axes=tuple(a for a, n in enumerate(value.shape) if n > 1))


def tested_for_infinity(condition: Value) -> Value | None:
    """The value that it compares with an infinity, if it does."""
    test = unspread(condition, "not").made_by("eq", "ne", "lt", "le")
    others = [v for v in test.operands if not math.isinf(number_of(v) or 0)] if test else []
    return unspread(others[0], "abs") if len(others) == 1 else None


def guarded_by(select: Op) -> tuple[Value, Value] | None:
    """If it gives a number only where some value is infinite: that value, and its other arm."""
    if (tested := tested_for_infinity(condition := select.operands[0])) is None:
        return None
    takes_first = True
    while negation := (condition := unspread(condition)).made_by("not"):
        condition, takes_first = negation.operands[0], not takes_first
    assert condition.op is not None
    numbers = (number_of(each) or 0 for each in condition.op.operands)
    takes_first = takes_first == getattr(operator, condition.op.kind)(*numbers)
    usual, other = select.operands[1:][:: 1 if takes_first else -1]
    if (inner := tested.made_by("select")) and (guard := guarded_by(inner)):
        tested = guard[1]
    return None if number_of(other) is None else (tested, usual)


def unspread(value: Value, *others: str) -> Value:
    while op := value.made_by("broadcast", "reshape", "permute", "cast", *others):
        (value,) = op.operands
    return value


class Changes:
    """With `is_exact`, `d` is any size, so a comparison may change too. Otherwise it is tiny."""

    def __init__(self, given: Mapping[Value, Change], *, is_exact: bool = False) -> None:
        self.given, self.known, self.is_exact = given, dict(given), is_exact
        self.are_writes_steady = True

    def __getitem__(self, value: Value) -> Change:
        if value in self.known:
            return self.known[value]
        scalar = repeated_scalar(value) if value.op or isinstance(value, Constant) else None
        number = number_of(scalar) if scalar and scalar.dtype.is_float else None
        if number is None or (number and math.isfinite(number)):
            return STEADY
        return Change(Kind.INFINITE if number else Kind.ZERO)

    def follow(self, region: Region) -> list[Change]:
        """Gives the changes of what it yields."""
        for op in region.ops:
            if op.kind in WRITES:
                operands = op.operands if self.is_exact else [written_tile(op)]
                self.are_writes_steady &= all(self[each].is_steady for each in operands)
            if op.reads(self.known):
                found = zip(op.results, self._of_results(op))
                self.known.update({value: self.given.get(value, each) for value, each in found})
        return [self[each] for each in region.yielded]

    def _of_results(self, op: Op) -> Sequence[Change]:
        changes, count = [self[each] for each in op.operands], len(op.results)
        if op.kind in ("for", "if"):
            controls = changes[: 3 if op.kind == "for" else 1]
            self.are_writes_steady &= all(each.is_steady for each in controls)
            return self._of_loop(op, changes[3:]) if op.kind == "for" else self._of_branch(op)
        if op.kind == "with_gradient":
            if self.is_exact or op.attributes.get("twins"):
                return changes[:count] if self.is_exact else changes[count:]
            return [STEADY if all(each.is_steady for each in changes[count:]) else UNKNOWN] * count
        inside = [self[v] for region in op.regions for each in region.ops for v in each.operands]
        if all(each.is_steady for each in changes + inside):
            return [STEADY] * count
        if count != 1 or (UNKNOWN in changes and (self.is_exact or op.result.dtype.is_float)):
            return [UNKNOWN] * count
        if op.result.dtype.is_float:
            return [self._of_float(op, changes)]
        return [STEADY if not self.is_exact or tested_for_infinity(op.result) else UNKNOWN]

    def _of_branch(self, op: Op) -> list[Change]:
        return [_alike(arms, y) for y, *arms in zip(op.results, *map(self.follow, op.regions))]

    def _of_loop(self, op: Op, carried: list[Change]) -> list[Change]:
        loop, were_steady, own = Loop.of(op), self.are_writes_steady, defined_in(op)
        # A value that each trip makes anew moves by another `d` in each.
        renewed = own.difference(op.results).intersection(self.given)
        is_renewed = not all(self.given[value].is_steady for value in renewed)
        for _ in range(2 * len(carried) + 1):
            self.are_writes_steady = were_steady
            self.known.update(zip(loop.carries, carried))
            ends = [
                UNKNOWN if each.rests_on(own) or (is_renewed and not each.is_steady) else each
                for each in self.follow(loop.body)
            ]
            before, carried = carried, list(map(_alike, zip(carried, ends), loop.carries))
            if carried == before:
                return carried
        self.are_writes_steady = False
        return [UNKNOWN] * len(carried)

    def _of_float(self, op: Op, changes: list[Change]) -> Change:
        kind, (first, *others), result = op.kind, changes, op.result
        if kind in ("cast", "broadcast", "reshape", "permute"):
            return _moved(op, first)
        if kind in ("add", "sub"):
            return _sum(first, others[0], result, -1 if kind == "sub" else 1)
        if kind in ("mul", "div", "fma"):
            product = _product(op, first, others[0])
            return _sum(product, others[1], result) if kind == "fma" else product
        guard = guarded_by(op) if kind == "select" else None
        if guard and guard[0] in self.given and _is_multiple(guard[1], guard[0]):
            return self[guard[1]]  # A number may stand in for an infinite maximum.
        if kind in ("select", "fill_edge", "maximum", "minimum"):
            return _alike({"select": others, "fill_edge": changes[::2]}.get(kind, changes), result)
        if kind == "reduce" and op["axis"] not in first.axes:
            allowed = "maximum", "minimum", *["add"] * (first.kind is Kind.SCALED)
            return first if combiner_kind(op) in allowed else UNKNOWN
        if kind == "mma":
            for side, factor in enumerate(changes[:2]):
                if factor.kind is Kind.SHIFTED or set(factor.axes) - {side}:
                    return UNKNOWN
            return _sum(_plus(first, others[0], result), others[1], result)
        if (first.kind, kind) in _FUNCTIONS:
            new, number = _FUNCTIONS[first.kind, kind]
            return first.times(number)._replace(kind=new)
        return UNKNOWN


def _is_multiple(value: Value, source: Value) -> bool:
    if (value := unspread(value, "neg")) is source:
        return True
    if op := value.made_by("select"):
        guard = guarded_by(op)
        return guard is not None and _is_multiple(guard[1], source)
    op = value.made_by("mul", "div")
    return op is not None and any(_is_multiple(each, source) for each in op.operands)


def _moved(op: Op, change: Change) -> Change:
    if op.kind == "permute":
        return change._replace(axes=tuple(map(op["axes"].index, change.axes)))
    if op.kind != "reshape":
        return change
    if (moves := unit_reshape_axes(op.operands[0].shape, op.result.shape)) is None:
        return UNKNOWN
    return change._replace(axes=tuple(moves[axis] for axis in change.axes))


def _alike(changes: Iterable[Change], value: Value) -> Change:
    """Of a value that is one of several."""
    found, *others = sorted(changes, key=lambda each: each.kind in (Kind.ZERO, Kind.INFINITE))
    for other in others:
        is_absorbed = other.kind is Kind.ZERO and found.kind is Kind.SCALED
        if found.is_steady and other.is_steady:
            found = found if found == other else STEADY
        elif other.kind is not Kind.INFINITE and not is_absorbed:
            is_same = found.kind is other.kind and _plus(found, other.times(-1), value).is_steady
            found = found if is_same else UNKNOWN
    return found


def _sum(a: Change, b: Change, result: Value, sign: int = 1) -> Change:
    is_scaled = Kind.SCALED in (a.kind, b.kind)
    return _alike([a, b], result) if is_scaled else _plus(a, b.times(sign), result)


def _product(op: Op, a: Change, b: Change) -> Change:
    power = -1 if op.kind == "div" else 1
    if Kind.SHIFTED not in (a.kind, b.kind):
        return _plus(a, b.times(power), op.result)
    is_first = a.kind is Kind.SHIFTED
    (shifted, other), factor = (a, b) if is_first else (b, a), op.operands[is_first]
    if not other.is_steady or not factor.is_scalar or (power < 0 and not is_first):
        return UNKNOWN
    if (number := number_of(factor)) is None:
        return shifted.times(1, factor, power)
    return shifted.times(number**power) if number and math.isfinite(number) else UNKNOWN


def _plus(a: Change, b: Change, value: Value) -> Change:
    """Adds two slopes. They cancel if they do within the rounding of constants such as log(2)."""
    if a.is_steady or b.is_steady:
        return STEADY if a.is_steady and b.is_steady else b if a.is_steady else a
    if a.kind is Kind.UNKNOWN or a._replace(slope=0) != b._replace(slope=0):
        return UNKNOWN
    cancels = math.isclose(a.slope, -b.slope, rel_tol=1e-15 if value.dtype is f64 else 3e-7)
    return STEADY if cancels else a._replace(slope=a.slope + b.slope)
