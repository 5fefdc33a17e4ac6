"""The variables of a function being inlined, or of a comprehension."""

from __future__ import annotations

import builtins
import difflib
import types
from dataclasses import dataclass, field
from typing import Any

from ..errors import CompileError, Location
from .cells import EMPTY, Cell
from .context import NeedsTuples, trace
from .fingerprints import MISSING
from .host_values import as_variable
from .lists import current
from .source import Source
from .syntax import Comprehension, names_of


@dataclass(frozen=True)
class Unusable:
    """Stands for a variable that has no single value here. Only reading it is an error."""

    reason: str
    location: Location | None = None
    is_unset: bool = False
    """Whether the only trouble is that some path has not set it."""
    iterators: tuple[Location | None, ...] = ()
    """Where the iterators were made that could not be merged."""

    def error(self) -> Exception:
        if self.iterators:
            return NeedsTuples(self.iterators, is_valid_python=True)
        return CompileError(self.reason, self.location)


def settled(value: Any) -> Any:
    """A variable that is about to be merged, with its lists as they are on this path."""
    try:
        return current(value)
    except CompileError as error:
        return Unusable(error.message)


@dataclass(eq=False)
class Frame:
    function: types.FunctionType
    """The host function whose globals and closure are in view."""
    source: Source
    caller: Location | None
    enclosing: Frame | None = None
    """For a scope inside a kernel: the frame that it was made in."""
    comprehension: Comprehension | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    assigned_at: dict[str, Location | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.local, shared = names_of(self.comprehension or self.source.definition)
        self.cells = {name: Cell(name) for name in shared}

    def owner(self, name: str) -> Frame | None:
        """The frame that `name` is a variable of; None if it is the host's."""
        frame: Frame | None = self
        while frame is not None and name not in frame.local and name not in frame.variables:
            frame = frame.enclosing
        return frame

    def key(self, name: str) -> str:
        """What stands for the variable where paths are merged: its cell, if it has one."""
        owner = self.owner(name)
        return owner.cells.get(name, name) if owner else name

    def peek(self, name: str) -> Any:
        """The value of one of this frame's own variables, or EMPTY."""
        return self.cells[name].value if name in self.cells else self.variables.get(name, EMPTY)

    def store(self, name: str, value: Any) -> None:
        if name in self.cells:
            self.cells[name].set(value)
        else:
            self.variables[name] = value

    def lookup(self, name: str) -> Any:
        if (owner := self.owner(name)) is None:
            return self._from_host(name)
        value = owner.peek(name)
        if isinstance(value, Unusable):
            raise value.error()
        if value is EMPTY:
            is_hidden = owner.enclosing is not None and owner.enclosing.owner(name) is not None
            advice = f"; to assign the outer one, declare it `nonlocal {name}`" * is_hidden
            raise CompileError(f"`{name}` is used before it is set{advice}")
        return value

    def _from_host(self, name: str) -> Any:
        function, watch = self.function, trace().dependencies.watch
        names, captured = function.__globals__, function.__code__.co_freevars
        if name in captured:
            value = watch("@.cell_contents", (function.__closure__ or ())[captured.index(name)])
        elif name in names:
            value = watch(f"@[{name!r}]", names)
        else:
            watch(f"{name!r} in @", names)
            value = getattr(builtins, name, MISSING)
        if value is MISSING:
            known, frame = list(names), self
            while frame.enclosing is not None:
                known, frame = [*frame.local, *known], frame.enclosing
            advice = did_you_mean(name, [*frame.local, *known])
            raise CompileError(f"`{name}` is not defined{advice}")
        return as_variable(value, name)


def did_you_mean(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, [k for k in known if not k.startswith("_")], n=1)
    return f"; did you mean `{close[0]}`?" if close else ""
