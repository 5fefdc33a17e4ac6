"""Fingerprints of host values, which are equal for values that compile alike."""

from __future__ import annotations

import dataclasses
import decimal
import enum
import fractions
import functools
import struct
import types
from collections.abc import Hashable, ItemsView, Iterator, KeysView, ValuesView
from typing import Any

import numpy as np

from ..ir.dtypes import DType

MISSING = object()
# Each read of a method makes a new object.
_BUILT_IN_METHODS = types.BuiltinMethodType, types.MethodWrapperType
_BY_TEXT = complex, bytes, range, decimal.Decimal, fractions.Fraction
_CONTAINERS = list, dict, set, bytearray, types.MappingProxyType, KeysView, ValuesView, ItemsView
_FUNCTIONS = types.FunctionType, types.MethodType, functools.partial, *_BUILT_IN_METHODS
_PLAIN = *_FUNCTIONS, *_BY_TEXT, *_CONTAINERS, tuple, frozenset, slice, int, float, str
_BUILT_IN = {list, dict, set, frozenset}


class _Identity:
    """Compares by identity, and keeps its object alive so that the identity is not reused."""

    __slots__ = ("target",)

    def __init__(self, target: object) -> None:
        self.target = target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.target is other.target

    def __hash__(self) -> int:
        return id(self.target)


def fingerprint(value: Any, seen: dict[int, tuple[int, Any]] | None = None) -> Hashable:
    """1, 1.0 and True differ, and so do 0.0 and -0.0.

    An object that is not a plain value counts by identity; what a kernel reads of it is watched.
    """
    kind: Any = type(value)
    if kind is int or kind is str or value is None:
        return value  # type: ignore[no-any-return]
    if kind is float:
        return struct.pack("d", value)
    if kind is bool:
        return bool, value
    if kind is tuple:
        return tuple, *[fingerprint(item, seen) for item in value]
    if kind is DType:
        return DType, value.name
    if isinstance(value, np.generic):
        return fingerprint(value.item())
    if not _is_plain(kind):
        return _Identity(value)
    if seen is None:
        seen = {}
    elif id(value) in seen:  # A closure or a list may hold itself.
        return "again", seen[id(value)][0]
    if not isinstance(value, tuple):
        seen[id(value)] = len(seen), value
    if kind is types.FunctionType:
        return _of_function(value, seen)
    return kind, *[fingerprint(part, seen) for part in _parts(value)]


@functools.lru_cache(maxsize=1024)
def _is_plain(kind: type) -> bool:
    options = getattr(kind, "__dataclass_params__", None)
    is_record = bool(options and options.frozen and options.eq)
    return (is_record or issubclass(kind, _PLAIN)) and not issubclass(kind, enum.Enum)


def _of_function(function: types.FunctionType, seen: dict[int, tuple[int, Any]]) -> Hashable:
    """A lambda written at a call site is new on every call. This is part of a launch's time."""
    origin = _Identity(function.__code__), _Identity(function.__globals__)
    state = function.__defaults__, function.__kwdefaults__, function.__dict__ or None
    cells = [fingerprint(read_cell(cell), seen) for cell in function.__closure__ or ()]
    return *origin, any(state) and fingerprint(state, seen), *cells


def _parts(value: Any) -> tuple[Any, ...]:
    """All that a plain value consists of."""
    kind = type(value)
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if kind in _BUILT_IN_METHODS:
        return value.__qualname__, value.__self__
    if kind is slice:
        return value.start, value.stop, value.step
    if isinstance(value, _BY_TEXT):
        return (repr(value),)
    attributes = () if kind in _BUILT_IN else tuple(getattr(value, "__dict__", {}).items())
    if isinstance(
        value, tuple | list | set | frozenset | bytearray | KeysView | ValuesView | ItemsView
    ):
        return attributes, *value
    if isinstance(value, dict | types.MappingProxyType):
        return attributes, *value.items()
    if isinstance(value, functools.partial):
        return attributes, value.func, value.args, *value.keywords.items()
    for base in (int, float, str):
        if isinstance(value, base):
            return attributes, base.__repr__(value)
    return attributes or tuple(getattr(value, each.name) for each in dataclasses.fields(value))


def are_alike(a: Any, b: Any, depth: int = 8) -> bool:
    """Compare two fingerprints, taking objects that are not the same one by their state."""
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(are_alike(*pair, depth) for pair in zip(a, b))
    if a == b or not (depth and type(a) is type(b) is _Identity):
        return bool(a == b)
    first, second = _state(a.target), _state(b.target)
    return first is not None and are_alike(first, second, depth - 1)


def _state(value: Any) -> Hashable:
    """What a copy is made from. None for an object that has only its identity."""
    try:
        recipe = value.__reduce_ex__(2)
    except TypeError:
        return None
    if isinstance(recipe, str) or type(value) is object:
        return None
    return fingerprint(tuple(tuple(p) if isinstance(p, Iterator) else p for p in recipe))


def read_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def can_change(value: Any) -> bool:
    """Whether a kernel may read something in `value` that changes while it stays one object."""
    if isinstance(value, tuple):
        return any(map(can_change, value))
    if isinstance(value, (types.MethodType, *_BUILT_IN_METHODS)):
        return can_change(value.__self__)
    return isinstance(value, _CONTAINERS)
