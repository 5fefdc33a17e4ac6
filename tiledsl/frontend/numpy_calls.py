"""How NumPy's functions and `ndarray`'s methods find the language's, which `array_api` defines."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ..errors import CompileError
from . import advice
from .context import FUNCTIONS

if TYPE_CHECKING:
    from .tiles import Tile

F = TypeVar("F", bound=Callable[..., Any])

MEMBERS: dict[str, Callable[..., Any]] = {}
"""What does the work of those members of a tile that are no function's."""
NUMPY_FORMS: dict[str, Callable[..., Any]] = {}
"""By their names in `numpy`: functions that `tile` lacks, or that take other parameters there."""
INDEXERS: dict[int, Callable[[Any], Any]] = {}
"""What a subscript of `np.mgrid` and its like does, by their ids."""

_UNRELATED = {"broadcast"}
_KEYWORDS = {
    "bincount": {"length": "minlength"},
    "clip": {"min": "low", "max": "high", "a_min": "low", "a_max": "high"},
    "eye": {"N": "rows", "M": "columns"},
    "full": {"fill_value": "value"},
    "full_like": {"fill_value": "value"},
    "swapaxes": {"axis1": "first", "axis2": "second"},
}
_MAKERS = (
    "arange array asarray empty eye full identity indices linspace logspace ones tri zeros"
    " blackman hamming hanning tril_indices triu_indices"
)
MAKERS = set(_MAKERS.split())
"""They give a tile even of constants."""
_IDLE = {
    "copy": {"array", "asarray", "astype", "meshgrid", "nan_to_num", "reshape"},
    "device": {*MAKERS, "astype", "empty_like", "full_like", "ones_like", "zeros_like"},
    "stable": {"sort", "argsort"},
    "optimize": {"einsum"},
}
"""Keywords that can make no difference to a tile, each with the functions that take it."""


def anywhere(function: F) -> F:
    """Mark a function of the language that the host may call too."""
    FUNCTIONS[function.__name__] = function
    return function


def implements(member: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        MEMBERS[member] = function
        return function

    return register


def numpy_form(name: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        function.__name__ = function.__qualname__ = name
        NUMPY_FORMS[name] = function
        return function

    return register


def _key(function: Any) -> Hashable:
    """Each read of a ufunc's method makes a new object."""
    owner = getattr(function, "__self__", None)
    return (owner, function.__name__) if isinstance(owner, np.ufunc) else id(function)


@functools.cache
def _names() -> dict[Hashable, str]:
    names = [*sorted(FUNCTIONS.keys() & vars(np).keys() - _UNRELATED), *NUMPY_FORMS]
    return {_key(operator.attrgetter(name)(np)): name for name in names}


def name_of(function: Any) -> str | None:
    """The name of one of NumPy's functions, if tiles have a counterpart."""
    return _names().get(_key(function))


def is_numpys(function: Any) -> bool:
    owner = getattr(function, "__self__", function)
    module = getattr(function, "__module__", None) or ""
    return module.partition(".")[0] == "numpy" or isinstance(owner, np.ufunc) or is_random(function)


def is_random(function: Any) -> bool:
    owner = getattr(function, "__self__", function)
    return (getattr(owner, "__module__", None) or "").startswith("numpy.random")


def counterpart(name: str) -> Callable[..., Any]:
    return NUMPY_FORMS.get(name) or FUNCTIONS[name]


def method(name: str) -> Callable[..., Tile]:
    """`ndarray`'s method `name`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return counterpart(name)(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = f"`tile.{name}` of this tile."
    return call


def our_keywords(name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords of a call to `name`, which may be NumPy's or the array API standard's."""
    ours, renamed = {}, _KEYWORDS.get(name, {})
    if kwargs.pop("out", None) is not None:
        raise CompileError("tiles are immutable, so there is no `out`; assign the result")
    for keyword, value in kwargs.items():
        if (new := renamed.get(keyword, keyword)) in ours:
            raise TypeError(f"{name}() got multiple values for argument '{keyword}'")
        if name not in _IDLE.get(keyword, ()):
            ours[new] = value
    return ours


def refusal(function: Any) -> str:
    """The error for one of NumPy's functions that has no counterpart."""
    name = getattr(function, "__name__", type(function).__name__)
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
        name = f"{owner.__name__}.{name}"
    return f"NumPy's {name} has no counterpart for tiles{advice.instead_of(name)}"


def advice_for(name: str) -> str | None:
    """For an attribute that a tile or `tiledsl` lacks. None if it may be a misspelling."""
    numpys = vars(np).get(name)
    if ours := name_of(numpys) or (name in FUNCTIONS and name):
        return f"; use {'tile' if ours in FUNCTIONS else 'np'}.{ours}"
    return None if numpys is None and name not in advice.INSTEAD else advice.instead_of(name)
