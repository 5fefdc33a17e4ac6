"""How a loop counts: the integers that it steps, and the comparison that ends its work."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import NamedTuple

from ..core import Op, Value, number_of
from ..dtypes import boolean, i64
from ..ops.control import Loop, ends_early
from ..ops.effects import Effect
from ..ops.kinds import KINDS
from .offsets import Terms, terms_of

LONGEST_STEP = 1 << 20
"""No loop lives to wrap an i64 by such steps."""
_OPPOSITES = {"lt": "ge", "le": "gt", "eq": "ne", "ne": "eq"}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


class Outcome(NamedTuple):
    """That a scalar bool has one of its two values."""

    test: Value
    is_true: bool

    @staticmethod
    def of(test: Value, is_true: bool) -> Outcome:
        """Without the ops that only copy or negate the test."""
        if op := test.made_by("not"):
            return Outcome.of(op.operands[0], not is_true)
        arms = [number_of(arm) for arm in op.operands[1:]] if (op := test.made_by("select")) else []
        if op and arms in ([True, False], [False, True]):
            return Outcome.of(op.operands[0], is_true == arms[0])
        return Outcome(test, is_true)

    @property
    def opposite(self) -> Outcome:
        return Outcome(self.test, not self.is_true)

    def arm(self, op: Op) -> int | None:
        """Which arm an `if` or a `select` then takes, if that is known."""
        if op.kind not in ("if", "select"):
            return None
        return {self: 0, self.opposite: 1}.get(Outcome.of(op.operands[0], True))

    def resolved(self, value: Value) -> Value:
        """What `value` then is."""
        if (op := value.op) is None or (arm := self.arm(op)) is None:
            return value
        if op.kind == "select":
            return self.resolved(op.operands[1 + arm])
        return self.resolved(op.regions[arm].yielded[op.results.index(value)])


class Limit(NamedTuple):
    """A trip is needed only while `factor * counter + offset` has its relation to `bound`."""

    counter: Value
    factor: int
    offset: int
    relation: str
    bound: Value | int
    guard: Outcome | None
    """What holds in those trips, if the loop tests it before its work. Else the first trip is
    not tested."""


class Trips:
    def __init__(self, op: Op, grid: Container[Value], used: Container[Value]) -> None:
        self.op, self.loop, self.grid, self.used = op, Loop.of(op), grid, used
        body = self.loop.body
        self.inside = {*body.arguments, *(value for each in body.walk() for value in each.results)}
        self.goes_on = Outcome.of(body.yielded[0], True) if ends_early(op) else None
        self.steps = {self.loop.counter: terms_of(self.loop.step), **dict(self._carried_steps())}
        """What each trip adds to the loop's own counter, and to the carries that also count."""

    @property
    def is_endless(self) -> bool:
        """Whether it has the bounds of a `while`."""
        bounds = list(map(number_of, self.loop.bounds))
        return ends_early(self.op) and bounds == [0, i64.limits[1], 1]

    def _carried_steps(self) -> Iterator[tuple[Value, Terms]]:
        for carry, yielded in zip(self.loop.carries, self.loop.body.yielded):
            if carry.dtype.is_integer:
                step = terms_of(self.goes_on.resolved(yielded) if self.goes_on else yielded)
                if step.pop(carry, 0) == 1 and all(map(self._is_fixed, step)):
                    yield carry, step

    def _is_fixed(self, term: Value | None) -> bool:
        return term is None or (term.is_scalar and term not in self.inside)

    def direction(self, counter: Value) -> int:
        """1 if it rises and -1 if it falls; 0 if that is unknown, or if it may wrap."""
        step = self.steps[counter]
        signs = {1 if weight > 0 else -1 for weight in step.values()}
        is_short = all(abs(weight) <= LONGEST_STEP for weight in step.values())
        is_known = all(term is None or term in self.grid for term in step) and len(signs) == 1
        is_wide = counter.is_scalar and counter.dtype is i64
        return signs.pop() if is_known and is_short and is_wide else 0

    def limit(self) -> Limit | None:
        if self.goes_on:
            return self._limit(self.goes_on)
        tests = (op.operands[0] for op in self.loop.body.ops if op.kind == "if")
        guards = (Outcome.of(test, is_true) for test in tests for is_true in (True, False))
        return next(filter(None, map(self._limit, guards)), None)

    def _limit(self, needed: Outcome) -> Limit | None:
        if not (comparison := self._comparison(needed)):
            return None
        moving, relation, bound = comparison
        counters = [term for term in moving if term in self.steps]
        if len(counters) != 1 or (counter := counters[0]) is None:
            return None
        factor, step = moving.pop(counter), self.steps[counter]
        guard = needed if self._is_idle(needed.opposite) else None
        if not guard:  # The test is then about the next trip.
            for term, weight in step.items():
                moving[term] = moving.get(term, 0) - factor * weight
        offset = moving.pop(None, 0)

        relations = {1: ["lt", "le"], -1: ["gt", "ge"], 0: []}[direction := self.direction(counter)]
        if direction and self.goes_on and factor == 1 and step.keys() == {None}:
            relations.append("ne")
        is_small = 0 < factor <= LONGEST_STEP and abs(offset) <= LONGEST_STEP
        can_count = counter is self.loop.counter or self.is_endless
        if relation in relations and is_small and can_count and not any(moving.values()):
            limit = Limit(counter, factor, offset, relation, bound, guard)
            return limit if guard or self.goes_on else None
        return None

    def _comparison(self, outcome: Outcome) -> tuple[Terms, str, Value | int] | None:
        """The side that changes from trip to trip, its relation to the other, and that."""
        op = outcome.test.made_by("cast", *_OPPOSITES)
        if op is None or op.operands[0].dtype is not i64 or op.result.dtype is not boolean:
            return None
        relation = "ne" if op.kind == "cast" else op.kind
        relation = relation if outcome.is_true else _OPPOSITES[relation]
        left, right = op.operands[0], op.operands[-1]
        if op.kind == "cast":
            return terms_of(left), relation, 0
        if self._is_fixed(left):
            left, relation, right = right, _MIRRORED[relation], left
        return (terms_of(left), relation, right) if self._is_fixed(right) else None

    def _is_idle(self, outcome: Outcome) -> bool:
        """Whether a trip in which `outcome` holds changes nothing that is seen later."""
        loop = self.loop
        for op in loop.body.ops:
            run = op if (arm := outcome.arm(op)) is None or not op.regions else op.regions[arm]
            if any(KINDS[each.kind].effect is Effect.WRITES for each in run.walk()):
                return False
        carried = zip(loop.carries, loop.body.yielded, self.op.results)
        return all(
            result not in self.used or outcome.resolved(yielded) is carry
            for carry, yielded, result in carried
        )
