"""Run-time `if` and `for`: variables become results of branches, and values carried round loops.

Each variable is merged on its own. One that cannot be becomes `Unusable`, which is an error only
if the kernel goes on to read it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..errors import CompileError, Location
from ..ir.builder import Scope
from ..ir.core import Constant, Region, Value
from ..ir.dtypes import DType, i32, i64
from ..ir.types import Shape, TileType
from . import gaps
from . import promotion as rules
from .context import builder
from .dependencies import fingerprint
from .gaps import Gap, Gaps
from .scopes import Unusable
from .tiles import Tile, describe

Variables = dict[str, Any]


class Form(NamedTuple):
    dtype: DType
    shape: Shape
    is_number: bool

    @staticmethod
    def of(leaf: Any) -> Form:
        return Form(rules.dtype_of(leaf), rules.shape_of(leaf), rules.is_number(leaf))

    def meet(self, other: Form) -> Form | None:
        """The form that holds both. Only Python numbers adapt."""
        if self == other:
            return self
        loose, firm = sorted((self, other), key=lambda f: (not f.is_number, rules.level(f.dtype)))
        adapts = loose.is_number and rules.level(loose.dtype) <= rules.level(firm.dtype)
        return firm if adapts else None

    def value(self, leaf: Any) -> Value:
        return builder().broadcast(rules.coerce(leaf, self.dtype), self.shape)

    def tile(self, value: Value, missing: Gaps) -> Tile:
        return Tile(value, missing, is_number=self.is_number)


class _Mismatch(Exception):
    """Two values of a variable cannot become one."""


def _pairs(a: Any, b: Any) -> Iterator[tuple[Any, Any]]:
    """The matching leaves of two nests of tuples."""
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        for left, right in zip(a, b):
            yield from _pairs(left, right)
    else:
        yield a, b


def _rebuild(nest: Any, leaves: Iterator[Any]) -> Any:
    if not isinstance(nest, tuple):
        return next(leaves)
    items = [_rebuild(item, leaves) for item in nest]
    return nest._make(items) if hasattr(nest, "_make") else tuple(items)


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, Tile | int | float)


def _same(a: Any, b: Any) -> bool:
    return a is b or fingerprint(a) == fingerprint(b)


def _common_form(a: Any, b: Any) -> Form:
    form = Form.of(a).meet(Form.of(b)) if _is_numeric(a) and _is_numeric(b) else None
    if form is None:
        raise _Mismatch(describe(a), describe(b))
    return form


def branch(condition: Value, arms: Sequence[Callable[[], Variables]]) -> Variables:
    """Trace both arms of an `if`, and merge the variables that they end with."""
    build = builder()
    location, scopes, outcomes = build.location, [Scope(Region()), Scope(Region())], []
    for scope, arm in zip(scopes, arms):
        with build.inside(scope):
            outcomes.append(arm())
    build.location = location
    first, second = outcomes
    op_results: list[Value] = []
    yields: list[list[Value]] = [[], []]

    def result_of(*makers: Callable[[], Value]) -> Value:
        for scope, make, values in zip(scopes, makers, yields):
            with build.inside(scope):
                values.append(make())
        op_results.append(Value(yields[0][-1].type))
        return op_results[-1]

    def merge_gap(gap: Gap, shape: Shape, arm: int) -> Gap:
        makers = [lambda: gap.value, lambda: gaps.nothing_missing(gap, shape)]
        return replace(gap, value=result_of(*(makers[::-1] if arm else makers)))

    def merge_leaf(a: Any, b: Any) -> Any:
        if _same(a, b):
            return a
        form = _common_form(a, b)
        value = result_of(lambda: form.value(a), lambda: form.value(b))
        own = rules.gaps_of(a), rules.gaps_of(b)
        missing = [
            gap if gap in own[1 - arm] else merge_gap(gap, form.shape, arm)
            for arm in (0, 1)
            for gap in own[arm]
        ]
        return form.tile(value, gaps.union(missing))

    merged: Variables = {}
    where = f"the `if` on line {location.line}" if location else "an `if`"
    for name in first | second:
        a, b = first.get(name, None), second.get(name, None)
        if name not in first or name not in second:
            merged[name] = Unusable(f"`{name}` is set on only one branch of {where}; set it before")
        elif isinstance(a, Unusable) or isinstance(b, Unusable):
            merged[name] = a if isinstance(a, Unusable) else b
        else:
            try:
                merged[name] = _rebuild(a, iter([merge_leaf(*pair) for pair in _pairs(a, b)]))
            except _Mismatch as fault:
                merged[name] = Unusable(
                    f"`{name}` is {fault.args[0]} on one branch of {where} and {fault.args[1]} on"
                    " the other; only tiles and numbers of one dtype and shape can differ"
                )
    for scope, values in zip(scopes, yields):
        with build.inside(scope):
            build.finish(values)
    build.adopt(build.op("if", [condition], regions=[s.region for s in scopes]), op_results)
    return merged


@dataclass
class _Carry:
    """One leaf of a variable that a loop assigns, as far as tracing has understood it."""

    first: Any
    form: Form | None
    """None for something that is not a number or a tile, and so has to stay as it is."""
    later_gaps: Gaps
    """The gaps that every trip leaves behind."""

    def at(self, value: Value, has_started: Callable[[], Value]) -> Tile:
        """The tile that holds the first value until `has_started`, and a later one after."""
        assert self.form is not None
        first, missing = rules.gaps_of(self.first), []
        for gap in gaps.union(first, self.later_gaps):
            if gap not in first:
                gap = gaps.only_when(gap, has_started(), self.form.shape)
            elif gap not in self.later_gaps:
                waiting = builder().elementwise("not", has_started())
                gap = gaps.only_when(gap, waiting, self.form.shape)
            missing.append(gap)
        return self.form.tile(value, tuple(missing))


class Loop:
    """Traces a loop's body again until the form and the gaps of all that it carries settle."""

    MAX_TRACES = 12

    def __init__(self, bounds: list[Value], before: Variables, assigned: Sequence[str]) -> None:
        self.bounds, self.variables = bounds, dict(before)
        self.location = builder().location
        self.where = f"the loop on line {self.location.line}" if self.location else "a loop"
        self.carries: dict[str, list[_Carry]] = {}
        for name in assigned:
            if name not in before:
                reason = f"`{name}` is first set inside {self.where}; set it before the loop"
                self.variables[name] = Unusable(reason)
            elif not isinstance(before[name], Unusable):
                self.carries[name] = [
                    _Carry(leaf, Form.of(leaf) if _is_numeric(leaf) else None, rules.gaps_of(leaf))
                    for leaf, _ in _pairs(before[name], before[name])
                ]

    def run(
        self,
        body: Callable[[Tile, Variables], Variables],
        assigned_at: dict[str, Location | None],
    ) -> Variables:
        build = builder()
        for _ in range(self.MAX_TRACES):
            carried = [c for carries in self.carries.values() for c in carries if c.form]
            types = [TileType(c.form.dtype, c.form.shape) for c in carried if c.form]
            index, arguments = Value(TileType(i64)), [Value(type) for type in types]
            with build.region(index, *arguments) as region:
                started = build.elementwise("ne", index, self.bounds[0])
                inside = self._variables(arguments, lambda started=started: started)  # type: ignore[misc]
                after = body(Tile(index, is_number=True), inside)
                build.location = self.location
                yielded = self._settle(after, assigned_at, len(build.scopes) - 1)
                build.finish(yielded or [])
            if yielded is not None:
                first = [c.form.value(c.first) for c in carried if c.form]
                loop = build.op("for", self.bounds + first, types, [region])
                return self._variables(loop.results, self._has_trips)
        raise CompileError("the dtypes of this loop's variables never settle; give them dtypes")

    def _has_trips(self) -> Value:
        build, (start, stop, step) = builder(), self.bounds
        forward, backward = (
            build.elementwise("sub", stop, start),
            build.elementwise("sub", start, stop),
        )
        signed = build.elementwise("select", build.elementwise("lt", step, 0), backward, forward)
        distance = build.elementwise("select", build.elementwise("eq", step, 0), 0, signed)
        # As an `overlap`, a launch can settle this and drop it.
        trips = build.value("overlap", [Constant(0, i64), distance], TileType(i32), size=1)
        return build.elementwise("ne", trips, 0)

    def _variables(self, values: Sequence[Value], has_started: Callable[[], Value]) -> Variables:
        variables, remaining = dict(self.variables), iter(values)
        for name, carries in self.carries.items():
            leaves = [c.at(next(remaining), has_started) if c.form else c.first for c in carries]
            for leaf, carry in zip(leaves, carries):
                if carry.form:
                    leaf._value.name = name
            variables[name] = _rebuild(variables[name], iter(leaves))
        return variables

    def _settle(
        self, after: Variables, assigned_at: dict[str, Location | None], depth: int
    ) -> list[Value] | None:
        """What the body yields; or None, if this trace taught something new."""
        settled, yielded = True, []
        for name, carries in list(self.carries.items()):
            fault = after[name] if isinstance(after[name], Unusable) else None
            try:
                pairs = [] if fault else _pairs(self.variables[name], after[name])
                for carry, (first, last) in zip(carries, pairs):
                    if carry.form is None or first is not carry.first:
                        if not _same(first, last):
                            raise _Mismatch(describe(first), describe(last))
                        continue
                    form = carry.form.meet(Form.of(last)) if _is_numeric(last) else None
                    if form is None:
                        raise _Mismatch(describe(first), describe(last))
                    missing = _steady_gaps(name, rules.gaps_of(last), depth)
                    settled &= form == carry.form and set(missing) == set(carry.later_gaps)
                    carry.form, carry.later_gaps = form, missing
                    yielded.append(form.value(last))
            except _Mismatch as mismatch:
                fault = Unusable(
                    f"`{name}` is {mismatch.args[0]} before {self.where}, but {mismatch.args[1]}"
                    " here; a loop carries only tiles and numbers that keep their dtype and shape."
                    " Start it in that form, or convert it back",
                    assigned_at.get(name),
                )
            except CompileError as error:
                fault = Unusable(error.message, assigned_at.get(name))
            if fault is not None:
                self.variables[name], settled = fault, False
                del self.carries[name]
        return yielded if settled else None


def _steady_gaps(name: str, missing: Gaps, depth: int) -> Gaps:
    """The gaps that are the same in every trip. Any other must hide behind one of those."""
    steady = tuple(gap for gap in missing if builder().depth(gap.value) < depth)
    for gap in missing:
        part = gap
        while part not in steady:
            choice = part.value.made_by("select")
            if choice is None:
                source = f" from the load at {gap.source}" if gap.source else ""
                raise CompileError(
                    f"`{name}` is carried round a loop with missing positions{source}, which differ"
                    " from trip to trip. Call .fill(identity) on the value being accumulated,"
                    " as in `total += tile.exp(t).fill(0)`"
                )
            part = replace(part, value=choice.operands[1])  # Undoes `gaps.only_when`.
    return steady
