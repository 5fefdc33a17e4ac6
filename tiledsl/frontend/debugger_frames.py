"""Python frames that stand for a kernel's, for a debugger to stop in.

Each has the user's file, line and globals, and lasts for one stop. So between stops the debugger
is detached, and `Session` works out from its last command where it wants the next one.
"""

from __future__ import annotations

import ast
import bdb
import functools
import math
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..errors import Location

# These take their functions from a constant, so that the frame has only the user's names.
_CALLER = "'link'.enter()"
# Before Python 3.13, pdb stops only where a line starts, and a jump backward counts as that.
_NEW_LINE = "for () in ((),): pass" if sys.version_info < (3, 13) else ""
_INNERMOST = f"{_CALLER}\n{_NEW_LINE}\n'link'.tracer = 'link'.gettrace()\n'link'.settrace(None)"


class Activation(NamedTuple):
    """One of the calls under way."""

    location: Location
    first_line: int
    globals: dict[str, Any]
    variables: dict[str, Any]


class _Link:
    """What a frame calls. None of it is Python, which a debugger would step into."""

    gettrace, settrace = sys.gettrace, sys.settrace

    def __init__(self, enter: Callable[[], Any]) -> None:
        self.enter, self.tracer = enter, None


def _code(text: str, call: Activation, link: _Link) -> types.CodeType:
    tree, here = ast.parse(text), call.location
    for node in ast.walk(tree):
        line = here.line - call.first_line + 1
        vars(node).update(
            lineno=line, end_lineno=line, col_offset=here.column, end_col_offset=here.end_column
        )
    code = compile(tree, here.file, "exec", dont_inherit=True)
    return code.replace(
        co_name=here.function,
        co_qualname=here.function,
        co_firstlineno=call.first_line,
        co_consts=tuple(link if each == "link" else each for each in code.co_consts),
    )


def _frames_from(frame: types.FrameType | None) -> list[types.FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


class Session:
    """The debugging of one launch."""

    def __init__(self) -> None:
        self.debugger: bdb.Bdb | None = None
        self.target: tuple[float, float] = 0, 0
        """It stops in fewer calls than the first, or in as many and from the second line on."""

    def open(self, stack: Sequence[Activation], /, *args: Any, **kwargs: Any) -> None:
        """Call `breakpoint(...)` as the innermost of `stack`."""
        self._stop(stack, functools.partial(breakpoint, *args, **kwargs))

    def reach(self, here: Location, depth: int, stack: Callable[[], Sequence[Activation]]) -> None:
        """A statement is about to run, inside `depth` calls."""
        if (debugger := self.debugger) is None:
            return
        is_wanted = (-depth, here.line) >= (-self.target[0], self.target[1])

        def resume() -> None:
            frame = sys._getframe(1)
            if is_wanted or debugger.break_here(frame):
                debugger.set_trace(frame)
            else:
                declined.append(True)

        declined: list[bool] = []
        if is_wanted or debugger.get_breaks(here.file, here.line):
            target = self.target
            self._stop(stack(), resume)
            if declined:
                self.debugger, self.target = debugger, target

    def _stop(self, stack: Sequence[Activation], action: Callable[[], Any]) -> None:
        innermost = link = _Link(action)
        depths = {}
        for depth, call in reversed(list(enumerate(stack, 1))):
            code = _code(_INNERMOST if link is innermost else _CALLER, call, link)
            depths[id(code)] = depth
            link = _Link(functools.partial(exec, code, call.globals, call.variables))
        # A debugger or a coverage tool may be tracing the host's code, and goes on afterwards.
        tracer, outer = sys.gettrace(), {f: f.f_trace for f in _frames_from(sys._getframe())}
        try:
            link.enter()
        finally:
            for frame, own in outer.items():
                frame.f_trace = own
            sys.settrace(tracer)
        debugger = getattr(innermost.tracer, "__self__", None)
        self.debugger = debugger if isinstance(debugger, bdb.Bdb) else None
        if self.debugger is not None:
            goal, line = self.debugger.stopframe, self.debugger.stoplineno
            if line < 0:  # continue
                self.target = 0, 0
            else:  # step; or next, until and return
                self.target = math.inf if goal is None else depths.get(id(goal.f_code), 1), line
