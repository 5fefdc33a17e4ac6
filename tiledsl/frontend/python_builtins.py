"""What Python's own functions mean inside a kernel."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import CompileError
from ..ir.core import Value
from ..ir.dtypes import DType, boolean, f64, i64
from . import functions, text
from . import promotion as rules
from .context import kernel_only, trace
from .scopes import as_constant
from .tiles import Tile, describe, number
from .views import Tensor

MAX_UNROLLED_TRIPS = 4096


@dataclass(frozen=True)
class LoopRange:
    """A `range` with a run-time bound."""

    bounds: tuple[Any, Any, Any]

    def __repr__(self) -> str:
        return "a range with run-time bounds"


def items_of(iterable: Any) -> tuple[Any, ...]:
    """The items of something that is unpacked or unrolled."""
    if isinstance(iterable, LoopRange):
        raise CompileError("only a `for` statement can go over a range with run-time bounds")
    if isinstance(iterable, Tile | Tensor):
        iter(iterable)
    if not isinstance(iterable, tuple | range | str | dict):
        raise CompileError(f"cannot unpack or loop over {describe(iterable)}")
    if len(iterable) > MAX_UNROLLED_TRIPS:
        raise CompileError(
            f"unrolling {len(iterable)} trips is past the limit of {MAX_UNROLLED_TRIPS};"
            " use a `for` statement over range(...)"
        )
    return tuple(iterable)


@kernel_only
def static_range(*bounds: int) -> Iterable[int]:
    """Like `range`, but a loop over it is unrolled, so its variable is a constant."""
    return items_of(range(*rules.constant_ints(bounds, "the bounds of static_range")))


def _grid_axis(values: Iterable[Value], axis: int, default: int) -> int:
    if rules.constant_ints((axis,), "a grid axis")[0] < 0:
        raise CompileError(f"a grid axis cannot be negative, like {axis}")
    listed = list(values)
    result: int = number(listed[axis]) if axis < len(listed) else default
    return result


@kernel_only
def block_id(axis: int) -> int:
    """This block's place along an axis of the grid; 0 past the grid's rank."""
    return _grid_axis(trace().block_ids, axis, 0)


@kernel_only
def num_blocks(axis: int) -> int:
    """The grid's extent along an axis; 1 past the grid's rank."""
    return _grid_axis(trace().grid, axis, 1)


def _range(*bounds: Any) -> LoopRange:
    range(*[1] * len(bounds))  # Python words the complaint about their number.
    start, stop, *step = (0, *bounds) if len(bounds) == 1 else bounds
    return LoopRange((start, stop, *(step or [1])))


def _extreme(pick: Callable[[Any, Any], Tile], name: str) -> Callable[..., Any]:
    def extreme(*values: Any) -> Any:
        if len(values) == 1 and isinstance(values[0], Tile):
            raise CompileError(f"Python's {name} does not reduce a tile; use tile.{name}")
        return functools.reduce(pick, items_of(values[0]) if len(values) == 1 else values)

    return extreme


def _conversion(dtype: DType, name: str) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if rules.shape_of(value):
            raise CompileError(f"{name}() takes a scalar; convert a tile with .astype")
        return number(rules.coerce(rules.as_scalar(value, f"the argument of {name}()"), dtype))

    return convert


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    def on_numbers(*values: Any) -> Any:
        if any(map(rules.shape_of, values)):
            raise CompileError(f"Python's math takes scalars; use tile.{function.__name__}")
        return function(*map(_to_float, values))

    return on_numbers


def _sum(values: Any, start: Any = 0) -> Any:
    if isinstance(values, Tile):
        raise CompileError("Python's sum does not reduce a tile; use tile.sum")
    return sum(items_of(values), start)


_to_int, _to_float = _conversion(i64, "int"), _conversion(f64, "float")
_MATH = "sqrt exp exp2 expm1 log log2 log1p sin cos tan sinh cosh tanh erf atan2 pow fmod"

_ON_RUN_TIME_VALUES: dict[Any, Callable[..., Any]] = {
    range: _range,
    min: _extreme(functions.minimum, "min"),
    max: _extreme(functions.maximum, "max"),
    sum: _sum,
    int: _to_int,
    float: _to_float,
    bool: _conversion(boolean, "bool"),
    divmod: lambda a, b: (a // b, a % b),
    math.floor: lambda x: _to_int(functions.floor(x)),
    math.ceil: lambda x: _to_int(functions.ceil(x)),
    **{
        getattr(math, name): _on_numbers(getattr(functions, name))
        for name in (*_MATH.split(), "isnan", "isinf")
    },
}
_ON_ANY_VALUES: dict[Any, Callable[..., Any]] = {
    print: text.print_from_device,
    functools.partial: functools.partial,
    len: lambda sized: sized.__len__() if isinstance(sized, Tensor) else len(sized),
    tuple: lambda items=(): items_of(items),
    list: lambda items=(): items_of(items),
    reversed: lambda items: items[::-1] if isinstance(items, range) else items_of(items)[::-1],
    enumerate: lambda items, start=0: tuple(enumerate(items_of(items), start)),
    zip: lambda *lists, strict=False: tuple(zip(*map(items_of, lists), strict=strict)),
}
_PURE = {abs, all, any, dict, isinstance, pow, round, slice, sorted, str, np.finfo, np.iinfo}


def call_host(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call something that cannot be inlined. Its result must depend only on its arguments."""
    if function in _ON_ANY_VALUES:
        return _ON_ANY_VALUES[function](*args, **kwargs)
    run_time = text.is_run_time((*args, *kwargs.values()))
    if run_time and function in _ON_RUN_TIME_VALUES:
        return _ON_RUN_TIME_VALUES[function](*args, **kwargs)
    if not _is_pure(function, run_time):
        raise CompileError(
            f"{describe(function)} cannot be called inside a kernel; call it on the host,"
            " and pass the result"
        )
    result = function(*args, **kwargs)
    if isinstance(result, type({}.keys()) | type({}.values()) | type({}.items())):
        result = tuple(result)
    return as_constant(result, describe(function))


def _is_pure(function: Any, run_time: bool) -> bool:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, types.ModuleType) and owner.__name__ in ("math", "_operator"):
        return True
    if isinstance(owner, dict):
        return function.__name__ in ("get", "keys", "values", "items")
    if isinstance(function, np.ufunc):
        return not run_time
    is_record = isinstance(function, type) and issubclass(function, tuple)
    known = function in _PURE or function in _ON_RUN_TIME_VALUES
    return known or is_record or isinstance(owner, str | int | float | tuple)
