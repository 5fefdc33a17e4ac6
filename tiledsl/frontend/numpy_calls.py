"""NumPy's functions and `ndarray`'s methods, as the language's functions of the same name."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import CompileError
from .context import FUNCTIONS

if TYPE_CHECKING:
    from .tiles import Tile

_UNRELATED = {"broadcast"}
_OURS_ALONE = {"keepdims", "reverse", "descending"}
"""At the place of each, NumPy has another parameter, such as `dtype`."""


@functools.cache
def _names() -> dict[int, str]:
    return {id(vars(np)[name]): name for name in FUNCTIONS.keys() & vars(np).keys() - _UNRELATED}


def name_of(function: Any) -> str | None:
    """Our name for one of NumPy's functions."""
    return _names().get(id(function))


def as_numpy_has_it(name: str) -> Callable[..., Tile]:
    """The function `name`, for callers who have NumPy's order of parameters in mind."""

    def call(*args: Any, **kwargs: Any) -> Any:
        function = FUNCTIONS[name]
        for parameter in _OURS_ALONE & {*list(inspect.signature(function).parameters)[: len(args)]}:
            raise CompileError(
                f"{name} takes only an axis by position here; give `{parameter}` by name, and"
                " convert with .astype"
            )
        return function(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = f"`tile.{name}` of this tile."
    return call
