"""Lists inside a kernel."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..errors import CompileError
from .cells import Cell
from .context import builder, trace


class FrozenList(tuple[Any, ...]):
    """A list. It serves as a tuple, except where Python or NumPy tells the two apart.

    `+=` makes a new one, where Python changes the old. So the old one may not be read again.
    """

    changes: tuple[Cell, ...]
    """Where each list that this may be was changed, if it was."""

    def __new__(cls, items: Iterable[Any] = (), *same_as: FrozenList) -> FrozenList:
        made = super().__new__(cls, items)
        inherited = dict.fromkeys(cell for each in same_as for cell in each.changes)
        made.changes = tuple(inherited) or (Cell("a list", None),)
        return made

    def __repr__(self) -> str:
        return repr(list(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FrozenList) and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def retire(self) -> None:
        trace().has_changed_a_list = True
        for cell in self.changes:
            cell.set(builder().location)


def expect_current(value: tuple[Any, ...]) -> None:
    if isinstance(value, FrozenList) and any(cell.value is not None for cell in value.changes):
        raise CompileError(
            "this list was changed under another name, which a kernel cannot follow;"
            " in place of `a += b`, write `a = a + b`"
        )
    for item in nested_in(value):
        expect_current(item)


def nested_in(value: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """The items that are tuples or lists. It is quick for a long table that has none."""
    has_any = any(issubclass(kind, tuple) for kind in set(map(type, value)))
    return [item for item in value if isinstance(item, tuple)] if has_any else []
