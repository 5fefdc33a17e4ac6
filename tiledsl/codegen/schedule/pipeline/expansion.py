"""Expands a loop whose ops have stages into a software pipeline.

An op's lead is how many trips ahead it runs: in step `i` it does the work of trip `i + lead`. Steps
before the first hold only ops that run ahead. A lead of -1 runs an op one trip late; then the first
step is peeled, and one more follows the last. What a later step needs of an earlier one is carried,
except that arithmetic is done again.
"""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ....ir.core import Kernel, Op, Value, number_of
from ....ir.dtypes import i64, u64
from ....ir.ops.control import Loop, ends_early
from ....ir.rewrite import Rewriter
from .dependences import Dependences, is_arithmetic

Schedule = Mapping[Op, int]
"""The lead of each op of a loop's body, in the order in which a step runs them."""


class Instance(NamedTuple):
    """A value of the loop's body, in the trip that is `lead` ahead of the step."""

    value: Value
    lead: int


def can_expand(loop: Op) -> bool:
    """A loop that breaks would leave work in flight."""
    return not ends_early(loop) and bool(number_of(Loop.of(loop).step))


def carried(dependences: Dependences, schedule: Schedule) -> list[Instance]:
    """What each step takes from the one before."""
    loop, makers = dependences.loop, dependences.makers
    found: dict[Instance, None] = {}
    seen: set[Instance] = set()

    def is_late(value: Value) -> bool:
        return value in makers and schedule[makers[value]] < 0

    pending = [Instance(carry, 0) for carry in dependences.successors]
    pending += [Instance(v, lead) for op, lead in schedule.items() for v in dependences.inputs(op)]
    for value, lead in pending:
        if not dependences.varies(value) or Instance(value, lead) in seen:
            continue
        seen.add(Instance(value, lead))
        following, op = dependences.successors.get(value), makers.get(value)
        if following and (lead > 0 or (lead == 0 and is_late(following))):
            pending.append(Instance(following, lead - 1))
        elif op and lead > 0 and is_arithmetic(op):
            pending += [Instance(each, lead) for each in dependences.inputs(op)]
        elif value is loop.counter and lead >= 0:
            continue
        elif op is None or lead < schedule[op]:
            found[Instance(value, lead)] = None
            pending.append(Instance(value, lead + 1))
    return list(found)


class Expander(Rewriter):
    """A pass gives it the schedules, and overrides `run_op` for the ops that change with them."""

    def __init__(self, kernel: Kernel, schedules: Mapping[Op, Schedule]) -> None:
        super().__init__(kernel)
        self.schedules = schedules

    def rewrite(self, op: Op) -> Sequence[Value]:
        return _Pipeline(self, op).build() if op in self.schedules else self.copy(op)

    def run_op(self, op: Op, step: Step) -> Sequence[Value]:
        """Builds one trip's `op`. The copies of its operands are that trip's."""
        return self.rewrite(op)


class Step(NamedTuple):
    is_trip: Value | None
    """For an op that runs ahead: whether the loop has the trip that it works for."""
    has_late_ops: bool


class _Pipeline:
    def __init__(self, expander: Expander, op: Op) -> None:
        self.expander, self.builder, self.op = expander, expander.builder, op
        self.schedule, self.dependences = expander.schedules[op], Dependences(op)
        self.start, self.stop, self.stride, *self.initial = expander.operands(op)
        self.carried = carried(self.dependences, self.schedule)
        self.outside = expander.copies
        self.trips: dict[int, dict[Value, Value]] = defaultdict(dict)
        """The copies that each trip has so far, by its distance from the one with this index."""
        self.index = self.start

    def build(self) -> Sequence[Value]:
        build, loop, leads = self.builder, self.dependences.loop, self.schedule.values()
        if min(leads, default=0) >= 0:
            self.fill()
            return self.repeat(self.start, 0)
        with build.region() as some_trips:
            self.fill()
            self.step(0, range(0, max(leads) + 1))
            build.location = self.op.location
            self.repeat(build.elementwise("add", self.start, self.stride), 1)
            self.step(0, range(-1, 0))
            build.finish([self.resolve(carry, 0) for carry in loop.carries])
        with build.region() as no_trips:
            build.finish(self.initial)
        build.location, types = self.op.location, [value.type for value in self.initial]
        return build.op("if", [self.has_trip(self.start, 0)], types, [some_trips, no_trips]).results

    def fill(self) -> None:
        self.trips[0].update(zip(self.dependences.loop.carries, self.initial))
        most = max(self.schedule.values(), default=0)
        for now in range(-most, 0):
            self.step(now, range(-now, most + 1))

    def repeat(self, first: Value, now: int) -> list[Value]:
        """The loop, from step `now` on. Gives the carries that it has computed."""
        build, loop = self.builder, self.dependences.loop
        entering = [self.resolve(value, now + lead) for value, lead in self.carried]
        arguments = [Value(value.type, name=value.name) for value, _ in self.carried]
        index = Value(first.type, name=loop.counter.name)
        with build.region(index, *arguments) as body:
            self.enter(index, arguments)
            self.step(0, range(-1, max(self.schedule.values(), default=0) + 1))
            build.finish([self.resolve(value, lead + 1) for value, lead in self.carried])
        build.location, types = self.op.location, [value.type for value in arguments]
        operands = [first, self.stop, self.stride, *entering]
        self.enter(index, build.op("for", operands, types, [body], **self.op.attributes).results)
        return [self.trips[0][carry] for carry in loop.carries if carry in self.trips[0]]

    def enter(self, index: Value, state: Sequence[Value]) -> None:
        self.index, self.trips = index, defaultdict(dict)
        for (value, lead), copy in zip(self.carried, state):
            self.trips[lead][value] = copy

    def step(self, now: int, leads: range) -> None:
        for op, lead in self.schedule.items():
            if lead in leads:
                is_trip = self.has_trip(self.index, now + lead) if lead > 0 else None
                self.run(op, now + lead, Step(is_trip, -1 in leads))

    def run(self, op: Op, trip: int, step: Step | None = None) -> None:
        expander = self.expander
        for value in self.dependences.inputs(op):
            self.resolve(value, trip)
        expander.copies, self.builder.location = (
            ChainMap(self.trips[trip], self.outside),
            op.location,
        )
        expander.keep(op, expander.run_op(op, step) if step else expander.copy(op))
        expander.copies = self.outside

    def resolve(self, value: Value, trip: int) -> Value:
        dependences, copies = self.dependences, self.trips[trip]
        if not dependences.varies(value):
            return self.outside.get(value, value)
        if value in copies:
            return copies[value]
        if value is dependences.loop.counter:
            copies[value] = self.builder.cast(self.later(self.index, trip), value.dtype)
        elif value in dependences.successors:
            copies[value] = self.resolve(dependences.successors[value], trip - 1)
        else:
            assert is_arithmetic(dependences.makers[value])
            self.run(dependences.makers[value], trip)
        return copies[value]

    def later(self, index: Value, trips: int) -> Value:
        distance = trips * number_of(self.stride)
        return self.builder.elementwise("add", self.builder.cast(index, i64), distance)

    def has_trip(self, index: Value, ahead: int) -> Value:
        build, calculate, stride = self.builder, self.builder.elementwise, number_of(self.stride)
        low, high = (index, self.stop)[:: 1 if stride > 0 else -1]
        if not ahead:
            return calculate("lt", low, high)
        if index.dtype is not i64:
            ends = self.later(index, ahead), build.cast(self.stop, i64)
            return calculate("lt", *ends[:: 1 if stride > 0 else -1])
        # A later index may have wrapped, but the distance cannot.
        distance = build.cast(calculate("sub", high, low), u64)
        is_near = calculate("lt", min(ahead * abs(stride), u64.limits[1]), distance)
        return calculate("and", calculate("lt", low, high), is_near)
