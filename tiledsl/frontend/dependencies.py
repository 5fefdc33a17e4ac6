"""Globals and closure values are compiled in as constants. This notices when one changes."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from .fingerprints import MISSING, are_alike, can_change, fingerprint

_QUICK_TEST = """\
def test():
    try:
        return {} or hold()
    except Exception:
        return hold()
"""


class _Watch(NamedTuple):
    expression: str
    owner: Any
    unchanged: Any
    """If the expression gives this very object, it has not changed."""
    expected: Hashable
    is_fresh: bool
    """Whether it makes a new object each time, as a property may."""


@functools.lru_cache(maxsize=4096)
def _reader(expression: str) -> Callable[[Any], Any]:
    reader: Callable[[Any], Any] = eval(f"lambda owner: {expression.replace('@', 'owner', 1)}")
    return reader


def _read(expression: str, owner: Any) -> Any:
    try:
        return _reader(expression)(owner)
    except (AttributeError, KeyError, ValueError):
        if expression == "@()":
            raise
        return MISSING


class Dependencies:
    """Each is a Python expression, such as `@.gain`, in which `@` stands for a host object."""

    def __init__(self) -> None:
        self._watched: dict[Hashable, _Watch] = {}

    def watch(self, expression: str, owner: Any) -> Any:
        """Read a variable now, and again before each launch. MISSING if there is none."""
        value = _read(expression, owner)
        if (key := (expression, id(owner))) not in self._watched:
            self._add(key, expression, owner, value, is_fresh=False)
        return value

    def watch_code(self, key: Hashable, expression: str, owner: Any) -> tuple[Any, bool]:
        """The same for a read that may run any code, and whether a launch is able to repeat it."""
        value = _read(expression, owner)
        if key not in self._watched:
            try:  # With no trace in its context, as at a launch.
                again = contextvars.Context().run(_read, expression, owner)
            except Exception:
                return value, False
            is_fresh = again is not value and fingerprint(again) != fingerprint(value)
            self._add(key, expression, owner, value, is_fresh)
        return value, True

    def _add(self, key: Hashable, expression: str, owner: Any, value: Any, is_fresh: bool) -> None:
        unchanged = object() if can_change(value) else value
        self._watched[key] = _Watch(expression, owner, unchanged, fingerprint(value), is_fresh)

    def hold(self) -> bool:
        for expression, owner, unchanged, expected, is_fresh in self._watched.values():
            try:
                value = _read(expression, owner)
            except Exception:  # A new trace reports it, at its line.
                return False
            if value is not unchanged:
                found = fingerprint(value)
                if found != expected and not (is_fresh and are_alike(found, expected)):
                    return False
        return True

    def quick_test(self) -> Callable[[], bool]:
        """`hold`, written out so that it costs little while each is the very same object."""
        tests, names = [], dict[str, Any](hold=self.hold)
        for n, watch in enumerate(self._watched.values()):
            names[f"owner{n}"], names[f"unchanged{n}"] = watch.owner, watch.unchanged
            read = watch.expression.replace("@", f"owner{n}", 1)
            tests.append(f"({read}) is unchanged{n}")
        exec(_QUICK_TEST.format(" and ".join(tests) or "True"), names)
        return names.pop("test")  # type: ignore[no-any-return]
