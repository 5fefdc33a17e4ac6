"""The variables of a function being inlined, and the host values that it can see."""

from __future__ import annotations

import builtins
import difflib
import functools
import types
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import CompileError, Location
from .context import trace
from .dependencies import MISSING, read_cell
from .lists import FrozenList
from .source import Source


@dataclass(frozen=True)
class Unusable:
    """Stands for a variable that has no single value here. Only reading it is an error."""

    reason: str
    location: Location | None = None
    is_unset: bool = False
    """Whether the only trouble is that some path has not set it."""


@dataclass(eq=False)
class Frame:
    function: types.FunctionType
    """The host function whose globals and closure are in view."""
    source: Source
    caller: Location | None
    enclosing: Frame | None = None
    """For a function defined inside a kernel: the frame that it was defined in."""
    variables: dict[str, Any] = field(default_factory=dict)
    assigned_at: dict[str, Location | None] = field(default_factory=dict)

    def lookup(self, name: str) -> Any:
        if name in self.variables:
            value = self.variables[name]
            if isinstance(value, Unusable):
                raise CompileError(value.reason, value.location)
            return value
        if self.enclosing is not None:
            return self.enclosing.lookup(name)
        value = self._from_host(name)
        if value is MISSING:
            known = [*filter(str.isidentifier, self.variables), *self.function.__globals__]
            raise CompileError(f"`{name}` is not defined{did_you_mean(name, known)}")
        return as_constant(value, name)

    def _from_host(self, name: str) -> Any:
        code, watch = self.function.__code__, trace().dependencies.watch
        if name in code.co_freevars:
            cell = (self.function.__closure__ or ())[code.co_freevars.index(name)]
            return watch(id(cell), functools.partial(read_cell, cell))
        if name in code.co_varnames:
            raise CompileError(f"`{name}` is used before it is set")
        names = self.function.__globals__
        if name not in names:
            return getattr(builtins, name, MISSING)
        return watch((id(names), name), functools.partial(names.get, name, MISSING))


def as_constant(value: Any, name: str) -> Any:
    """A host value as a kernel sees it: lists are frozen, and NumPy scalars are Python numbers."""
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (list, tuple):
        kind = FrozenList if type(value) is list else tuple
        return kind(as_constant(item, name) for item in value)
    if not isinstance(value, type) and hasattr(value, "__dlpack__"):
        raise CompileError(f"`{name}` is an array outside the kernel; pass it as an argument")
    return value


def did_you_mean(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, [k for k in known if not k.startswith("_")], n=1)
    return f"; did you mean `{close[0]}`?" if close else ""
