"""Python's tools for iterating, and for reading attributes by name, inside a kernel."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..errors import CompileError
from . import host_values, limits
from . import promotion as rules
from .context import trace
from .fingerprints import MISSING
from .iterators import DONE, Items, Zip, items_of, iterate


class _Map(Zip):
    def __init__(self, function: Any, /, *iterables: Any) -> None:
        map(id, *[()] * len(iterables))  # Python words the complaint about their number.
        super().__init__(iterables)
        self.function, self.stands_for, self.runs_code = function, map, True

    def advance(self) -> Any:
        items = super().advance()
        return DONE if items is DONE else trace().call(self.function, *items)


def _unrolled(items: Iterable[Any]) -> Items:
    first = tuple(itertools.islice(items, limits.MAX_UNROLLED_TRIPS + 1))
    if len(first) > limits.MAX_UNROLLED_TRIPS:
        raise CompileError(
            f"unrolling this is past the limit of {limits.MAX_UNROLLED_TRIPS} trips;"
            " use `for` statements over range(...)"
        )
    return Items(first)


def _product(*iterables: Any, repeat: int = 1) -> Items:
    limits.expect_unrollable(repeat)
    return _unrolled(itertools.product(*map(items_of, iterables), repeat=repeat))


def _selections(function: Callable[..., Iterable[Any]]) -> Callable[..., Items]:
    return lambda iterable, *args, **kwargs: _unrolled(
        function(items_of(iterable), *args, **kwargs)
    )


def _ndindex(*shape: Any) -> Items:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    if min(sizes := rules.constant_ints(sizes, "the sizes of np.ndindex"), default=0) < 0:
        raise CompileError("the sizes of np.ndindex cannot be negative")
    return _product(*map(range, sizes))


def _reduce(function: Any, iterable: Any, result: Any = DONE, /) -> Any:
    iterator = iterate(iterable)
    if result is DONE and (result := iterator.advance()) is DONE:
        raise CompileError("functools.reduce has no items, and no initial value")
    while (item := iterator.advance()) is not DONE:
        result = trace().call(function, result, item)
    return result


def _attribute(owner: Any, name: Any) -> Any:
    if not isinstance(name, str) or not name.isidentifier():
        raise CompileError(f"an attribute's name is a constant identifier, not {name!r}")
    return host_values.attribute(owner, name)


def _getattr(owner: Any, name: str, default: Any = MISSING, /) -> Any:
    value = _attribute(owner, name)
    if value is MISSING and default is MISSING:
        raise CompileError(f"{owner!r} has no `{name}`")
    return default if value is MISSING else host_values.as_constant(value, name)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    map: _Map,
    getattr: _getattr,
    hasattr: lambda owner, name, /: _attribute(owner, name) is not MISSING,
    functools.reduce: _reduce,
    itertools.product: _product,
    itertools.permutations: _selections(itertools.permutations),
    itertools.combinations: _selections(itertools.combinations),
    np.ndindex: _ndindex,
}
BY_ID = {id(function): ours for function, ours in _FUNCTIONS.items()}
"""What a kernel calls may not be hashable."""
