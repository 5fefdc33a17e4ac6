"""Run-time loops: the variables that a body assigns become values that the loop carries."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

from ..errors import CompileError, Location
from ..ir.builder import Scope
from ..ir.core import Constant, Region, Value
from ..ir.dtypes import boolean, f64, i32, i64
from ..ir.ops.effects import Effect
from ..ir.ops.kinds import KINDS
from ..ir.types import TileType
from . import cells, choices, gaps, integers, weak
from . import promotion as rules
from .context import builder, trace
from .gaps import ALWAYS, NEVER, Gap, Gaps
from .lists import FrozenList, entangle
from .merging import (
    UNSET,
    Form,
    Mismatch,
    Variables,
    common_nest,
    is_numeric,
    is_resized,
    pairs,
    placeholder,
    quoted,
    rebuild,
    same,
)
from .scopes import Unusable
from .tiles import Tile

_ORDERING = frozenset(("minimum", "maximum", "lt", "le"))


@dataclass
class _Carry:
    """One leaf of a variable that a loop assigns, as far as tracing has understood it."""

    first: Any
    form: Form | None
    """None for something that is not a number or a tile, and so has to stay as it is."""
    later_gaps: Gaps
    """The gaps that every trip leaves behind."""
    occasional_gaps: Gaps = ()
    """Those that only some trips do. For each, the loop carries whether it is there."""
    mask_axes: tuple[tuple[int, ...], ...] = ()
    """Gaps that each trip makes of the last one's are carried as masks: one along each of these."""
    stays_weak: bool = True

    @property
    def has_twin(self) -> bool:
        """A float that starts weak is carried in f64 too."""
        return self.form is not None and weak.needs_twin(self.form.dtype, [self.first])

    def first_values(self, uses: Collection[str]) -> list[Value]:
        """`uses` are the kinds of the ops that read the leaf in the body."""
        assert self.form is not None
        # A Python integer that starts a search, as in `best = min(best, t)`, must not wrap.
        is_bound = not _ORDERING.isdisjoint(uses) and {*_ORDERING, "select", "yield"} >= {*uses}
        first = integers.saturated(self.first, self.form.dtype) if is_bound else self.first
        flags = (
            Constant(gap in rules.gaps_of(self.first), boolean) for gap in self.occasional_gaps
        )
        return [*self.values(first), *flags, *self.masks(())]

    def values(self, leaf: Any) -> list[Value]:
        assert self.form is not None
        twins = [weak.twin_of(leaf, self.form.shape)] if self.has_twin else []
        return [self.form.value(leaf), *twins]

    def masks(self, missing: Sequence[Gap]) -> list[Value]:
        assert self.form is not None
        shape, masks = self.form.shape, []
        for axes in self.mask_axes:
            mask = gaps.along([gap for gap in missing if {*gap.axes} == {*axes}], shape, axes)
            masks.append(gaps.from_mask(mask, shape, axes, None).value)
        return masks

    def types(self) -> list[TileType]:
        if self.form is None:
            return []
        dtypes = [self.form.dtype, *[f64] * self.has_twin]
        own = [TileType(dtype, self.form.shape) for dtype in dtypes]
        sizes = [tuple(self.form.shape[axis] for axis in axes) for axes in self.mask_axes]
        return own + [TileType(boolean, s) for s in [()] * len(self.occasional_gaps) + sizes]

    def at(self, values: Iterator[Value], has_started: Callable[[], Value]) -> Any:
        """The leaf that holds the first value until `has_started`, and a later one after."""
        if self.form is None:
            return self.first
        value, first = next(values), rules.gaps_of(self.first)
        twin = next(values) if self.has_twin else None
        flags, missing = dict(zip(self.occasional_gaps, values)), []
        for gap in gaps.union(first, self.later_gaps, flags):
            if gap in flags or (gap in first) == (gap in self.later_gaps):
                applies = flags.get(gap, ALWAYS)
            else:
                applies = builder().elementwise("xor", has_started(), gap in first)
            missing.append(gaps.only_when(gap, applies, self.form.shape))
        missing += [Gap(axes, mask) for axes, mask in zip(self.mask_axes, values)]
        twin = twin if self.stays_weak else None
        return Tile(value, tuple(missing), is_number=self.form.is_number, twin=twin)

    def learn(self, form: Form, conditions: dict[Gap, Value], changing: Sequence[Gap]) -> bool:
        """Take in what a trip leaves behind. True if that is nothing new."""
        known = self.form, set(self.later_gaps), self.occasional_gaps, self.mask_axes
        axes = [*self.mask_axes, *(tuple(sorted(gap.axes)) for gap in changing)]
        self.mask_axes = tuple(dict.fromkeys(axes))
        sometimes = (gap for gap, applies in conditions.items() if applies != ALWAYS)
        self.form, self.occasional_gaps = form, gaps.union(self.occasional_gaps, sometimes)
        self.later_gaps = tuple(gap for gap in conditions if gap not in self.occasional_gaps)
        return known == (form, set(self.later_gaps), self.occasional_gaps, self.mask_axes)


@dataclass
class _ViewCarry:
    """A view, a partition or a pointer. The loop carries only those of its values that change."""

    first: Any
    form: choices.Form
    changing: tuple[int, ...] = ()

    def first_values(self, uses: Collection[str] = ()) -> list[Value]:
        values = choices.values_of(self.first, self.form) if self.changing else []
        return [values[place] for place in self.changing]

    def types(self) -> list[TileType]:
        return [self.form.types()[place] for place in self.changing]

    def at(self, values: Iterator[Value], has_started: Callable[[], Value]) -> Any:
        if not self.changing and self.form == choices.form_of(self.first):
            return self.first
        carried, first = dict(zip(self.changing, values)), choices.values_of(self.first, self.form)
        return self.form.made_of([carried.get(*pair) for pair in enumerate(first)])

    def learn(self, last: Any) -> list[Value] | None:
        """What a trip that leaves `last` behind yields; or None, if that is something new."""
        if (form := self.form.meet(choices.form_of(last))) is None:
            raise Mismatch(self.first, last)
        known = self.form, self.changing
        old, new = (choices.values_of(leaf, form) for leaf in (self.first, last))
        changing = {*self.changing} if form == self.form else set()
        changing |= {place for place, value in enumerate(new) if value != old[place]}
        self.form, self.changing = form, tuple(sorted(changing))
        return [new[place] for place in self.changing] if known == (form, self.changing) else None


def _carry_of(leaf: Any) -> _Carry | _ViewCarry:
    if form := choices.form_of(leaf):
        return _ViewCarry(leaf, form)
    return _Carry(leaf, Form.of(leaf) if is_numeric(leaf) else None, rules.gaps_of(leaf))


class LoopTracer:
    """Traces a loop's body again until the form and the gaps of all that it carries settle."""

    MAX_TRACES = 12

    def __init__(self, bounds: list[Value], before: Variables, assigned: Sequence[str]) -> None:
        self.bounds, self.variables = bounds, dict(before)
        self.location, self.since, self.is_entangled = builder().location, cells.now(), False
        self.where = f"the loop on line {self.location.line}" if self.location else "a loop"
        self.carries: dict[str, list[_Carry | _ViewCarry]] = {}
        for name in assigned:
            if name not in before:
                reason = f"`{name}` is first set inside {self.where}; set it before the loop"
                self.variables[name] = Unusable(reason, is_unset=True)
            elif not isinstance(before[name], Unusable):
                self._carry(name)

    def _carry(self, name: str) -> None:
        first = self.variables[name]
        self.carries[name] = [_carry_of(leaf) for leaf, _ in pairs(first, first)]

    def run(
        self,
        body: Callable[[Tile, Variables], Variables],
        assigned_at: dict[str, Location | None],
        starts: Value | None,
    ) -> Variables:
        """If the loop can end early, `starts` is the first value of the first variable assigned."""
        build, breaks = builder(), {} if starts is None else {"breaks": True}
        note_values = trace().unrolling.note_values
        for _ in range(self.MAX_TRACES):
            carried = [c for carries in self.carries.values() for c in carries]
            types = [type for carry in carried for type in carry.types()]
            index, arguments = Value(TileType(i64)), [Value(type) for type in types]
            with build.inside(Scope(Region([index, *arguments]), bounds=self.bounds)) as region:
                note_values(self.location, region.arguments, self.bounds)
                started = self.started = build.elementwise("ne", index, self.bounds[0])
                inside = self._variables(arguments, lambda started=started: started)  # type: ignore[misc]
                after = body(Tile(index, is_number=True), inside)
                build.location = self.location
                yielded = self._settle(after, assigned_at, len(build.scopes) - 1)
                build.finish(yielded or [])
            if yielded is not None:
                first = _first_values(carried, region)
                loop = build.op("for", self.bounds + first, types, [region], None, **breaks)
                note_values(self.location, loop.results, self.bounds)
                return self._variables(loop.results, lambda: self._has_trips(starts))
        raise CompileError("the dtypes of this loop's variables never settle; give them dtypes")

    def _has_trips(self, starts: Value | None) -> Value:
        build, (start, stop, step) = builder(), self.bounds
        calculate = build.elementwise
        falls = calculate("lt", step, 0)
        low, high = calculate("select", falls, stop, start), calculate("select", falls, start, stop)
        high = calculate("select", calculate("eq", step, 0), low, high)
        # As an `overlap`, a launch can settle this and drop it. `high - low` could wrap.
        trips = build.value("overlap", [low, high], TileType(i32), size=1)
        from_below = calculate("and", calculate("lt", low, 0), calculate("lt", low, high))
        return calculate("and", starts or 1, calculate("or", calculate("ne", trips, 0), from_below))

    def _variables(self, values: Sequence[Value], has_started: Callable[[], Value]) -> Variables:
        variables, remaining = dict(self.variables), iter(values)
        for name, carries in self.carries.items():
            leaves = [carry.at(remaining, has_started) for carry in carries]
            for leaf, carry in zip(leaves, carries):
                if isinstance(carry, _Carry) and carry.form:
                    leaf._value.name = name.strip("$").replace(" ", "_")
            variables[name] = rebuild(variables[name], iter(leaves))
        return variables

    def _settle(
        self, after: Variables, assigned_at: dict[str, Location | None], depth: int
    ) -> list[Value] | None:
        """What the body yields; or None, if this trace taught something new."""
        settled, yielded = True, list[Value]()
        for name, carries in list(self.carries.items()):
            fault = after[name] if isinstance(after[name], Unusable) else None
            if self.variables[name] is UNSET and after[name] is not UNSET and fault is None:
                self.variables[name], settled = placeholder(after[name]), False
                self._carry(name)
                continue
            # A trip that never sets it, or that has returned, may hand on any value.
            final = self.variables[name] if after[name] is UNSET else after[name]
            try:
                # An empty tuple has no carry, and yet it may grow.
                leaves = () if fault else pairs(self.variables[name], final)
                for (first, last), carry in zip(leaves, chain(carries, repeat(_carry_of(None)))):
                    if carry.form is None or first is not carry.first:
                        if not same(first, last):
                            raise Mismatch(first, last)
                        continue
                    if isinstance(carry, _ViewCarry):
                        values = carry.learn(last)
                        settled &= values is not None
                        yielded += values or ()
                        continue
                    form = carry.form.meet(Form.of(last)) if is_numeric(last) else None
                    if form is None:
                        raise Mismatch(first, last)
                    whole = rules.gaps_of(first)
                    conditions = gaps.conditions(rules.gaps_of(last), form.shape, whole)
                    changing = [
                        gaps.only_when(gap, conditions.pop(gap), form.shape)
                        for gap in self._changing(name, conditions, depth)
                    ]
                    settled &= carry.learn(form, conditions, changing)
                    flags = (conditions.get(gap, NEVER) for gap in carry.occasional_gaps)
                    carry.stays_weak = weak.needs_twin(form.dtype, [last])
                    yielded += *carry.values(last), *flags, *carry.masks(changing)
            except Mismatch as mismatch:
                fault = Unusable(
                    f"{quoted(name)} is {mismatch.args[0]} before {self.where}, but"
                    f" {mismatch.args[1]} here; a loop carries only tiles and numbers that keep"
                    " their dtype and shape. Start it in that form, or convert it"
                    f" back{mismatch.advice}",
                    assigned_at.get(name),
                    iterators=mismatch.iterators,
                )
                # A list's cell goes from None to a list when a trip changes it.
                if is_resized(*mismatch.values) or isinstance(mismatch.values[1], FrozenList):
                    trace().unrolling.blame_loop(fault.reason, self.location)
            except CompileError as error:
                fault = Unusable(error.message, assigned_at.get(name))
            if fault is not None:
                self.variables[name], settled = fault, False
                del self.carries[name]
        if not settled:
            return None
        before = {name: self.variables[name] for name in self.carries}
        merged = {name: common_nest(value, after[name]) for name, value in before.items()}
        self.variables |= merged
        if not self.is_entangled and entangle((*before.values(),), (*merged.values(),), self.since):
            self.is_entangled = True
            return None
        return yielded

    def _changing(self, name: str, missing: Iterable[Gap], depth: int) -> list[Gap]:
        """The gaps that are made inside the loop. One of a trip's own would spoil a sum."""
        changing = [gap for gap in missing if builder().depth(gap.value) >= depth]
        for gap in changing:
            if not _follows_from_gaps(gap.value, depth, self.started):
                source = f" from the load at {gap.source}" if gap.source else ""
                raise CompileError(
                    f"{quoted(name)} is carried round a loop with missing positions{source},"
                    " which differ from trip to trip. Call .fill(identity) on the value being"
                    " accumulated, as in `total += tile.exp(t).fill(0)`"
                )
        return changing


def _first_values(carried: Sequence[_Carry | _ViewCarry], body: Region) -> list[Value]:
    uses: dict[Value, set[str]] = {argument: set() for argument in body.arguments}
    for op in body.walk():
        for operand in op.operands:
            if operand in uses:
                uses[operand].add(op.kind)
    first: list[Value] = []
    for carry in carried:
        if carry.types():
            first += carry.first_values(uses[body.arguments[1 + len(first)]])
    return first


def _follows_from_gaps(value: Value, depth: int, started: Value) -> bool:
    """Whether all that it takes from the trip of a loop is the gaps that the trip begins with."""
    pending, seen = [value], {started}
    while pending:
        if (each := pending.pop()) in seen or builder().depth(each) < depth:
            continue
        seen.add(each)
        if (op := each.op) is None:
            if each.dtype is not boolean:
                return False
        elif op.kind in ("for", "if") or KINDS[op.kind].effect is not Effect.PURE:
            return False
        else:
            pending += op.operands
    return True
