"""Unrolls a short `for` over a constant range, where a run-time loop cannot do what it says.

An error that unrolling would cure is noted with the loops that are to blame. If it ends the trace,
the kernel is traced again with those unrolled. So a kernel that needs none gets none.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..errors import Location
from ..ir.core import Value

MAX_TRIPS = 64
Place = tuple[str, int]
"""The file and the line of a loop, for all the calls that inline it."""


def _place(loop: Location | None) -> Place:
    assert loop is not None
    return loop.file, loop.line


class Unrolling:
    def __init__(self, chosen: set[Place]) -> None:
        self.chosen = chosen
        """They are kept from trace to trace."""
        self._short: set[Place] = set()
        self._blamed: dict[str, set[Place]] = {}
        """By an error's message, which is all that a variable keeps of it until it is read."""
        self._sources: dict[Value, tuple[Place, Sequence[Value]]] = {}

    def applies(self, loop: Location | None, trips: range) -> bool:
        if trips[MAX_TRIPS:]:
            return False
        self._short.add(_place(loop))
        return _place(loop) in self.chosen

    def note_values(
        self, loop: Location | None, values: Iterable[Value], inputs: Sequence[Value]
    ) -> None:
        """`values` are a run-time loop's own, and `inputs` decide how often it runs."""
        self._sources |= dict.fromkeys(values, (_place(loop), inputs))

    def blame_loop(self, message: str, loop: Location | None) -> None:
        self._blamed.setdefault(message, set()).add(_place(loop))

    def blame_same(self, message: str, cause: str) -> None:
        self._blamed.setdefault(message, set()).update(self._blamed.get(cause, ()))

    def blame_values(self, message: str, values: Iterable[Value]) -> None:
        """The error is that `values` are not constants."""
        pending, seen = list(values), set[Value]()
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            if value in self._sources:
                loop, inputs = self._sources[value]
                self._blamed.setdefault(message, set()).add(loop)
                pending += inputs
            elif value.op is not None:
                pending += value.op.operands

    def may_cure(self, message: str) -> bool:
        """Choose the loops that are to blame for an error, and say if there are new ones."""
        found = (self._blamed.get(message, set()) & self._short) - self.chosen
        self.chosen |= found
        return bool(found)
