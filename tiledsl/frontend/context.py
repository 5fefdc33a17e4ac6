"""The state of the kernel being traced, which the language's functions build into."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

from ..errors import CompileError, Location, TileError
from ..ir.builder import Builder
from ..ir.core import Constant, Op, Value
from ..ir.verifier import is_launch_constant
from .dependencies import Dependencies
from .probes import Probes
from .source import Definition, Source
from .unrolling import Unrolling

P = ParamSpec("P")
R = TypeVar("R")


class NeedsTuples(Exception):
    """The kernel has to be traced again, with tuples for the iterators made at these places."""

    def __init__(self, places: Sequence[Location | None], *, is_valid_python: bool) -> None:
        self.places = dict.fromkeys(places, is_valid_python)


@dataclass
class TraceUsage:
    """What `surprises.py` needs to know of a trace."""

    definitions: set[Definition] = field(default_factory=set)
    read: set[ast.Name] = field(default_factory=set)
    names: dict[Value, set[str]] = field(default_factory=dict)
    """For each array that can be written, the names that its views have had."""
    rebound: list[tuple[Any, str, Location | None]] = field(default_factory=list)
    """Each writable view whose name was given a tile or a number."""
    unread: dict[tuple[Any, str], Any] = field(default_factory=dict)
    """Those of them that have not been read since, by frame and name."""
    skips: int = 0
    """How often a constant condition has left code out, be it only the failure of an `assert`."""
    shared_writes: int = 0
    """Assignments by `:=` or to a `nonlocal`, and changes to lists."""


@dataclass
class Trace:
    builder: Builder
    call: Callable[..., Any]
    """Calls any function as the kernel would, inlining it."""
    tuples: dict[Location | None, bool]
    """Where an iterator is made a tuple, and whether that departs from what Python would do."""
    probes: Probes
    unrolling: Unrolling
    arguments: Sequence[Any] = ()
    """For `tile.static`: this launch's scalar, or something with a `shape`, for each parameter."""
    keeps_rules: bool = False
    """Whether the trace is to be differentiated, so that functions leave their rules in it."""
    is_combining: bool = False
    """Inside the function of a reduction or a scan, which can hold no rules."""
    block_ids: Sequence[Value] = ()
    grid: Sequence[Value] = ()
    dependencies: Dependencies = field(default_factory=Dependencies)
    pieces_read: dict[str, set[str | None]] = field(default_factory=dict)
    """For each array parameter, the `Out`s whose pieces it was read at; None for anywhere else."""
    calls: list[tuple[Any, Any]] = field(default_factory=list)
    """The frame and the location of each call under way."""
    call_depth: int = 0
    statements: int = 0
    steps: float = 0
    values_built: int = 0
    """The builder's size at the last step."""
    loop_depth: int = 0
    unrolled_trips: int = 1
    """The product of the trips of the unrolled loops around this point."""
    journals: list[tuple[int, dict[Any, Any]]] = field(default_factory=list)
    """For each open `cells.undone`: when it was opened, and what the cells held then."""
    inlined: dict[Any, tuple[Source, Any]] = field(default_factory=dict)
    """The source and the signature of each host function that has been called."""
    constants: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    """Lists and long tuples of the host, by their ids, each with what the kernel sees of it."""
    has_changed_a_list: bool = False
    chosen: dict[int, Any] = field(default_factory=dict)
    """The values that come out of a run-time branch or loop, by their ids."""
    widened: set[int] = field(default_factory=set)
    """The levels of the Python numbers that a branch or loop has merged with wider ones."""
    usage: TraceUsage = field(default_factory=TraceUsage)
    warnings: dict[tuple[str, str, int], Location] = field(default_factory=dict)
    """They are given once each, and only if the kernel compiles."""

    def warn(self, message: str, location: Location | None = None) -> None:
        if location := location or self.builder.location:
            self.warnings.setdefault((message, location.file, location.line), location)

    def check(self, condition: Value, message: Sequence[str | Value], *, always: bool) -> Op | None:
        """Fail with `message` unless `condition` holds, as early as that can be known.

        With `always`, the host may check it even if the block would not get here.
        """
        text, shown = split_message(message)
        if isinstance(condition, Constant):
            if not condition.number:
                raise CompileError("?".join(text))
            return None
        operands, body = [condition, *shown], self.builder.scopes[0].region
        if (always or len(self.builder.scopes) == 1) and is_launch_constant(body, operands):
            return self.builder.op("require", operands, depth=0, text=text)
        return self.builder.op("assert", [condition], text=("?".join(text),))  # It has no values.


def split_message(parts: Sequence[str | R]) -> tuple[tuple[str, ...], list[R]]:
    """The text around each part that is not a string, and those parts."""
    text, others = [""], []
    for part in parts:
        if isinstance(part, str):
            text[-1] += part
        else:
            others.append(part)
            text.append("")
    return tuple(text), others


ACTIVE: ContextVar[Trace | None] = ContextVar("trace", default=None)


def trace() -> Trace:
    active = ACTIVE.get()
    if active is None:
        raise TileError("tiles and views exist only while a @tile.entry kernel is compiled")
    return active


def builder() -> Builder:
    return trace().builder


FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""The language's functions by name, through which a tile's methods and NumPy's find them."""


def kernel_only(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function of the language, so that calling it on the host says what is wrong."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        if ACTIVE.get() is None:
            raise TileError(f"tile.{function.__name__} works only inside a @tile.entry kernel")
        return function(*args, **kwargs)

    FUNCTIONS[function.__name__] = guarded
    return guarded
