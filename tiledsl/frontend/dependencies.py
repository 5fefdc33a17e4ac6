"""Globals and closure values are compiled in as constants. This notices when one changes."""

from __future__ import annotations

import functools
import struct
import types
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

MISSING = object()


class _Identity:
    """Compares by identity, and keeps its object alive so that the identity is not reused."""

    __slots__ = ("target",)

    def __init__(self, target: object) -> None:
        self.target = target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.target is other.target

    def __hash__(self) -> int:
        return id(self.target)


def fingerprint(value: Any, depth: int = 0) -> Hashable:
    """Equal for values that compile alike. 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    if type(value) is int:
        return value
    if isinstance(value, np.generic):
        return fingerprint(value.item())
    if isinstance(value, float):
        return struct.pack("d", value)
    if value is None or isinstance(value, int | str):
        return type(value).__name__, value
    if isinstance(value, range):
        return range, value.start, value.stop, value.step
    if depth < 8:  # A closure or a list may hold itself.
        if isinstance(value, tuple | list):
            return type(value), *(fingerprint(item, depth + 1) for item in value)
        if isinstance(value, dict):
            return dict, fingerprint(list(value.items()), depth)
        if isinstance(value, set | frozenset):
            return frozenset(fingerprint(item, depth + 1) for item in value)
        if isinstance(value, types.MethodType):  # Each read of a method makes a new object.
            return types.MethodType, fingerprint((value.__func__, value.__self__), depth)
        if type(value) is functools.partial:
            return "partial", fingerprint((value.func, value.args, value.keywords), depth)
        if isinstance(value, types.FunctionType) and depth < 5:  # Its cells lie 3 deeper.
            # A lambda written at a call site is a new object on every call.
            cells = [read_cell(cell) for cell in value.__closure__ or ()]
            captured = cells, value.__defaults__, value.__kwdefaults__
            origin = _Identity(value.__code__), _Identity(value.__globals__)
            return origin, fingerprint(captured, depth + 2)
    return _Identity(value)


def read_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _can_change(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_can_change, value))
    return isinstance(value, list | dict | set)


class Dependencies:
    def __init__(self) -> None:
        self._watched: dict[Hashable, tuple[Callable[[], Any], Any, Hashable]] = {}

    def watch(self, key: Hashable, read: Callable[[], Any]) -> Any:
        """Read a value from the host now, and again before each launch."""
        value = read()
        if key not in self._watched:
            unchanged = object() if _can_change(value) else value
            self._watched[key] = read, unchanged, fingerprint(value)
        return value

    def hold(self) -> bool:
        for read, unchanged, expected in self._watched.values():
            value = read()
            if value is not unchanged and fingerprint(value) != expected:
                return False
        return True
