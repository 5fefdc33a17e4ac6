"""Lists inside a kernel."""

from __future__ import annotations

import operator
import types
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..errors import CompileError
from .cells import Cell
from .context import trace

_UNKNOWN = object()
_CHANGED = (
    "a run-time branch or loop may have changed this list under another name, or by a"
    " method; loop over tile.static_range, or in place of `a += b`, write `a = a + b`"
)


class Identity:
    """The Python list that a `FrozenList` shows."""

    def __init__(self, sources: Iterable[Identity]) -> None:
        self.latest = Cell("a list", None)
        """What changes have made of it. Anything but a list or None means there is no telling."""
        own = list[Cell]()
        self.groups: dict[int, list[Cell]] = {}
        """Each holds the cells of the lists that may be one list, after a run-time choice."""
        self.join({id(own): own})
        for source in sources:
            self.join(source.groups)

    def join(self, groups: dict[int, list[Cell]]) -> None:
        for key in groups.keys() - self.groups:
            self.groups[key] = groups[key]
            groups[key].append(self.latest)


class FrozenList(tuple[Any, ...]):
    """A list. It serves as a tuple, except where Python or NumPy tells the two apart.

    A change makes a new one, where Python changes the old. `current` leads from the old to the new.
    """

    identity: Identity

    def __new__(cls, items: Iterable[Any] = (), *sources: FrozenList) -> FrozenList:
        made = super().__new__(cls, items)
        made.identity = Identity(each.identity for each in sources)
        return made

    def __repr__(self) -> str:
        return repr(list(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FrozenList) and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def become(self, items: Iterable[Any]) -> FrozenList:
        trace().has_changed_a_list = True
        trace().usage.shared_writes += 1
        for group in self.identity.groups.values():
            for cell in group:
                cell.set(_UNKNOWN)
        successor = FrozenList(items)
        successor.identity = self.identity
        self.identity.latest.set(successor)
        return successor


@dataclass(frozen=True, eq=False)
class Change:
    """One of the methods that change a list, bound to it."""

    owner: FrozenList
    name: str

    NAMES = "append", "extend", "insert", "pop", "reverse", "clear"
    stands_for = types.BuiltinMethodType

    def __repr__(self) -> str:
        return f"a list's `{self.name}`"

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        old = current(self.owner)
        hosts = (seen for _, seen in trace().constants.values() if isinstance(seen, FrozenList))
        if any(old.identity.groups.keys() & seen.identity.groups.keys() for seen in hosts):
            raise CompileError("a kernel cannot change a list of the host's; copy it: list(...)")
        items = list(old)
        result = getattr(items, self.name)(*args, **kwargs)
        old.become(items)
        return result


class ListOrTuple(tuple[Any, ...]):
    """Which of the two it is depends on a run-time branch or loop."""


def current(value: Any) -> Any:
    """`value`, with each list in it as changes have left it."""
    if not isinstance(value, tuple | dict) or not trace().has_changed_a_list:
        return value
    if isinstance(value, dict):
        entries = tuple(dict.values(value))
        return value if (latest := current(entries)) is entries else dict(zip(value, latest))
    while isinstance(value, FrozenList):
        successor = value.identity.latest.value
        if successor is None or successor is value:
            break
        if not isinstance(successor, FrozenList):
            trace().unrolling.blame_same(_CHANGED, getattr(successor, "reason", ""))
            raise CompileError(_CHANGED)
        value = successor
    if not nested_in(value) or all(map(operator.is_, items := list(map(current, value)), value)):
        return value
    made = getattr(value, "_make", type(value))(items)
    if isinstance(value, FrozenList):
        made.identity = value.identity
    return made


def _identities(value: Any) -> list[Identity]:
    own = [value.identity] if isinstance(value, FrozenList) else []
    return own + [each for item in nested_in(value) for each in _identities(item)]


def entangle(before: tuple[Any, ...], after: tuple[Any, ...], since: int) -> bool:
    """If a loop moves older lists between its variables, take each to be any of them, and say so.

    `after` is `before` merged with what a trip leaves, and the loop began at `since`.
    """
    known = {key for each in _identities(before) for key in each.groups}
    lists = _identities(after)
    groups = {key: group for each in lists for key, group in each.groups.items()}
    are_shared = sum(len(each.groups) for each in lists) > len(groups)
    if not are_shared and all(groups[key][0].made_at > since for key in groups.keys() - known):
        return False
    for each in lists:
        each.join(groups)
    return True


def nested_in(value: tuple[Any, ...]) -> list[Any]:
    """The items that can hold a list. It is quick for a long table that has none."""
    has_any = any(issubclass(kind, tuple | dict) for kind in set(map(type, value)))
    return [item for item in value if isinstance(item, tuple | dict)] if has_any else []
