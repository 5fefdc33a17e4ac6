"""`breakpoint()`, and the values that a failed `assert` shows, on the `cpu` device."""

from __future__ import annotations

import ast
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..errors import DeviceError, Location
from ..ir.builder import Builder
from ..ir.core import Constant, Region, Value
from ..ir.dtypes import boolean
from ..ir.formatting import format_tile
from ..ir.ops.effects import Effect
from ..ir.ops.kinds import KINDS, Machine
from .cells import EMPTY
from .context import builder, trace
from .debugger_frames import Activation, Session
from .fingerprints import MISSING, read_cell
from .merging import UNSET
from .numpy_values import Known, Reader, Readers
from .probes import NeedsSteps
from .scopes import Frame, Unusable, settled
from .text import Field
from .tiles import Tile

_SESSIONS = weakref.WeakKeyDictionary[Machine, Session]()
_ALL = ["and", "yield"], ["minimum", "yield"]


@contextmanager
def _aside(region: Region) -> Iterator[Readers]:
    """Build in `region`, leaving no mark on the kernel."""
    state = trace()
    own, state.builder = state.builder, Builder(region)
    state.builder.location = own.location
    try:
        yield Readers()
    finally:
        state.builder = own


def _probe(readers: Readers, action: Callable[[Machine, Known], None]) -> None:
    needed = list(readers.needed)
    builder().op("probe", needed, action=lambda on, values: action(on, dict(zip(needed, values))))


def _names_in(node: ast.AST) -> list[str]:
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return [name.id for name in sorted(names, key=lambda name: (name.lineno, name.col_offset))]


def _variables(frame: Frame, names: Sequence[str]) -> dict[str, Any]:
    """Those of `names` that the kernel has set."""
    found = {}
    for name in names:
        if owner := frame.owner(name):
            value = settled(owner.peek(name))
            is_unset = isinstance(value, Unusable) and value.is_unset
            if value is not EMPTY and value is not UNSET and not is_unset:
                found[name] = value
    return found


def _activation(readers: Readers, frame: Frame, location: Location) -> Reader:
    function, definition = frame.function, frame.source.definition
    names = [*_names_in(frame.comprehension or definition), *sorted(frame.local)]
    variables = readers.each(_variables(frame, names))
    captured = list(zip(function.__code__.co_freevars, function.__closure__ or ()))

    def read(known: Known) -> Activation:
        outer = {name: read_cell(cell) for name, cell in captured if not frame.owner(name)}
        outer = {name: value for name, value in outer.items() if value is not MISSING}
        return Activation(
            location, definition.lineno, function.__globals__, outer | variables(known)
        )

    return read


def _stack(
    readers: Readers, calls: Sequence[tuple[Frame, Location]]
) -> Callable[[Machine, Known], list[Activation]]:
    activations = [_activation(readers, *call) for call in calls]

    def read(machine: Machine, known: Known) -> list[Activation]:
        stack = [activation(known) for activation in activations]
        for each in stack:
            each.variables["__block__"] = machine.block
        return stack

    return read


def open_debugger(*args: Any, **kwargs: Any) -> None:
    """What `breakpoint` is inside a kernel."""
    state = trace()
    if not state.probes.has_steps:
        raise NeedsSteps
    with _aside(region := Region()) as readers:
        stack, arguments = _stack(readers, state.calls), readers.of((args, kwargs))

        def stop(machine: Machine, known: Known) -> None:
            positional, named = arguments(known)
            session = _SESSIONS.setdefault(machine, Session())
            session.open(stack(machine, known), *positional, **named)

        _probe(readers, stop)
    state.probes.add(builder().scopes[-1].region, region.ops)


def before_statement(frame: Frame) -> None:
    """Let a debugger that a `breakpoint()` has opened step to here."""
    state, here = trace(), builder().location
    if not state.probes.has_steps or here is None:
        return
    calls = [*state.calls, (frame, here)]
    with _aside(region := Region()) as readers:
        stack, depth = _stack(readers, calls), len(calls)

        def reach(machine: Machine, known: Known) -> None:
            if session := _SESSIONS.get(machine):
                session.reach(here, depth, lambda: stack(machine, known))

        _probe(readers, reach)
    state.probes.add(builder().scopes[-1].region, region.ops)


def explain_failure(
    frame: Frame, test: ast.expr, message: Sequence[str | Field], making: Region
) -> None:
    """Give values to the `assert` op that was just built. `making` computes those of `message`."""
    region = builder().scopes[-1].region
    check = region.ops[-1]
    if any(KINDS[op.kind].effect is Effect.WRITES for op in making.walk()):
        return  # A message has no side effects.
    named = _variables(frame, _names_in(test))
    with _aside(failure := Region(ops=list(making.ops))) as readers:
        fields = readers.of(tuple(p.tile if isinstance(p, Field) else p for p in message))
        variables = readers.each({n: v for n, v in named.items() if isinstance(v, Tile)})
        mask = readers.of(Tile(_behind_all(check.operands[0])))

        def fail(machine: Machine, known: Known) -> None:
            text = "".join(
                _format(value, part.spec) if isinstance(part, Field) else part
                for part, value in zip(message, fields(known))
            )
            lines = [f"in block {machine.block}: {text}"]
            lines += [check.location.excerpt()] if check.location else []
            raise DeviceError("\n".join([*lines, *_details(variables(known), mask(known))]))

        _probe(readers, fail)
    with _aside(guarded := Region()):
        builder().op("if", check.operands[:1], regions=[Region(), failure])
    trace().probes.add(region, guarded.ops, before=check)


def _behind_all(condition: Value) -> Value:
    """The mask, if `condition` is `all` of one."""
    while op := condition.made_by("reshape", "reduce"):
        combiner = [inner.kind for region in op.regions for inner in region.ops]
        is_all = op.operands[1:] == [Constant(True, boolean)] and combiner in _ALL
        if op.kind == "reduce" and not is_all:
            break
        condition = op.operands[0]
    return condition


def _details(variables: dict[str, Any], mask: Any) -> Iterator[str]:
    if mask.size > 1:
        wrong = np.argwhere(~mask)
        first = f"[{', '.join(map(str, wrong[0]))}]"
        there = [
            f"{name}{first} = {_format(value[tuple(wrong[0])])}"
            for name, value in variables.items()
            if np.shape(value) == mask.shape
        ]
        where = f", where {' and '.join(there)}" if there else ""
        yield f"It is false at {len(wrong)} of {mask.size} positions, first at {first}{where}"
    for name, value in variables.items():
        yield f"{name} = " + _format(value).replace("\n", "\n" + " " * len(f"{name} = "))


def _format(value: Any, spec: str = "") -> str:
    values = np.ma.getdata(value)
    return format_tile(values, ~np.ma.getmaskarray(value), spec, 32 if values.ndim < 2 else 8)
