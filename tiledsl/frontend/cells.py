"""State that an expression or a call can change: the targets of `:=` and `nonlocal`, and iterators.

Both arms of a run-time `if` are traced, and a loop's body more than once. So what each of those
writes to a cell is undone, and then merged as a variable is.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .context import trace

EMPTY: Any = object()
now = itertools.count().__next__


class Cell(str):
    """It is its own name, so that it can be a key among variables. It equals only itself."""

    value: Any
    made_at: int

    def __new__(cls, name: str, value: Any = EMPTY) -> Cell:
        cell = super().__new__(cls, name)
        cell.value, cell.made_at = value, now()
        return cell

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__

    def set(self, value: Any) -> None:
        if journals := trace().journals:
            opened_at, earlier = journals[-1]
            if self.made_at < opened_at:
                earlier.setdefault(self, self.value)
        self.value = value


@contextmanager
def undone(
    read: Callable[[Any], Any] = lambda value: value, since: int | None = None
) -> Iterator[dict[str, Any]]:
    """Undo what the block writes to cells that are older than it, or than `since`.

    The dict then has what `read` made of each written value, at the end of the block.
    """
    journals, earlier, written = trace().journals, dict[Any, Any](), dict[str, Any]()
    journals.append((now() if since is None else since, earlier))
    try:
        yield written
    finally:
        journals.pop()
        written |= {cell: read(cell.value) for cell in earlier}
        for cell, value in earlier.items():
            cell.value = value


def commit(variables: dict[str, Any]) -> dict[str, Any]:
    """Write the entries that are cells, and give the others."""
    for name, value in variables.items():
        if type(name) is Cell:
            name.set(value)
    return {name: value for name, value in variables.items() if type(name) is not Cell}
