"""What Python's own functions mean inside a kernel."""

from __future__ import annotations

import functools
import math
import operator
import types
from collections.abc import Callable, Iterable, MappingView
from typing import Any

import numpy as np

from ..errors import CompileError
from ..ir.core import Value, number_of
from ..ir.dtypes import DType, boolean, f64, i64
from . import functions, limits, merging, operators, text
from . import promotion as rules
from .array_lists import ViewList
from .context import FUNCTIONS, kernel_only, trace
from .host_values import as_constant, observe
from .iterators import (
    DONE,
    Items,
    Iterator,
    LoopRange,
    RangeItems,
    Reversed,
    as_sequence,
    drained,
    enumerated,
    items_of,
    iterate,
    zipped,
)
from .lists import FrozenList
from .operators import truth
from .tiles import Tile, describe, number
from .views import Tensor


class Partial(functools.partial[Any]):
    """One that a kernel makes, and so that no launch needs to look at again."""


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
        items = items_of(values[0]) if len(values) == 1 else values
        limits.spend(len(items))
        levels = {rules.level(rules.dtype_of(item)) for item in items}
        trace().widened |= levels - {max(levels, default=0)}  # Python would keep the item's type.
        merging.note_chosen(result := functools.reduce(pick, items))
        return result

    return extreme


def _conversion(dtype: DType, name: str) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if rules.shape_of(value):
            raise CompileError(f"{name}() takes a scalar; convert a tile with .astype")
        return number(rules.coerce(rules.as_scalar(value, f"the argument of {name}()"), dtype))

    return convert


def _on_numbers(name: str) -> Callable[..., Any]:
    def on_numbers(*values: Any) -> Any:
        if any(map(rules.shape_of, values)):
            raise CompileError(f"Python's math takes scalars; use tile.{name}")
        return FUNCTIONS[name](*map(_to_float, values))

    return on_numbers


def _whole(name: str) -> Callable[[Any], Any]:
    def whole(value: Any, /) -> Any:
        if rules.shape_of(value):
            raise CompileError(f"Python's {name} does not take a tile; use tile.{name}")
        return _to_int(FUNCTIONS[name](value))

    return whole


def _to_int(value: Any) -> Any:
    """Facts follow only integers, so a rounded `n / 64` is one where f64 holds the dividend."""
    rounded = _conversion(i64, "int")(value)
    if not (isinstance(value, Tile) and value.dtype is f64) or value._gaps:
        return rounded
    rounding = value._value.made_by("floor", "ceil", "trunc")
    if not (quotient := _integer_quotient(rounding.operands[0] if rounding else value._value)):
        return rounded
    n, divisor = quotient
    is_exact = (n >= 0) & (n < 1 << 53)
    exact = (n + (divisor - 1 if value._value.made_by("ceil") else 0)) // divisor
    choices = is_exact._value, exact._value, rounded._value
    return Tile(trace().builder.elementwise("select", *choices), is_number=True)


def _integer_quotient(value: Value) -> tuple[Tile, int] | None:
    """The parts of `n / 64`."""
    if division := value.made_by("div"):
        cast, divisor = division.operands[0].made_by("cast"), number_of(division.operands[1]) or 0
        if cast and cast.operands[0].dtype is i64 and 1 <= divisor < 1 << 31 and not divisor % 1:
            return Tile(cast.operands[0], is_number=True), int(divisor)
    return None


def _round(value: Any, ndigits: Any = None) -> Any:
    if ndigits is not None:
        raise CompileError("round takes no digits with a run-time value; scale it, and scale back")
    return _whole("round")(value)


def _log(value: Any, base: Any = None, /) -> Any:
    log = _on_numbers("log")
    return log(value) if base is None else log(value) / log(base)


def _sum(values: Any, start: Any = 0) -> Any:
    if isinstance(values, Tile):
        raise CompileError("Python's sum does not reduce a tile; use tile.sum")
    items = items_of(values)
    limits.spend(len(items))
    return functools.reduce(functools.partial(operators.operate, operator.add), items, start)


def _length(sized: Any) -> Any:
    sized = as_sequence(sized)
    return sized.__len__() if isinstance(sized, Tensor | ViewList | tuple) else observe(len, sized)


def _reversed(items: Any) -> Iterator:
    if isinstance(items, LoopRange):
        return RangeItems(reversed, items.reversed(), lambda count: count)
    items = as_sequence(items)
    if isinstance(items, FrozenList):
        return Reversed(items)
    return Items(items[::-1] if isinstance(items, range) else items_of(items)[::-1])


def _any_or_all(function: Callable[[Any], bool]) -> Callable[[Any], Any]:
    def decide(items: Any, /) -> Any:
        if not isinstance(items, Iterator) and not text.is_run_time(items):
            limits.spend_on_items(limits.size_of(items))
            return observe(function, items)
        if function is any:
            return operators.any_of(iterate(items), lambda item: item)
        return operators.negation(operators.any_of(iterate(items), operators.negation))

    return decide


def _by_key(function: Any, args: list[Any], key: Any, options: dict[str, Any]) -> Any:
    """`min`, `max` or `sorted`, with a key that is inlined like any other function."""
    source = drained(args[0]) if function is sorted else args[0] if len(args) == 1 else tuple(args)
    if not isinstance(source, Iterator | Tile | Tensor | LoopRange):
        limits.spend_on_items(limits.size_of(source))
        source = Items(observe(tuple, source))
    iterator, items, keys = iterate(source), [], []
    while (item := iterator.advance()) is not DONE:
        items.append(item)
        keys.append(trace().call(key, item))
    if not items:
        return as_constant(function((), **options), "default")
    picked = function(range(len(items)), key=keys.__getitem__, **options)
    return FrozenList(items[n] for n in picked) if function is sorted else items[picked]


_to_float, _to_bool = _conversion(f64, "float"), _conversion(boolean, "bool")
_MATH = (
    "sqrt exp exp2 expm1 log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh"
    " asinh acosh atanh erf pow fmod hypot copysign isnan isinf isfinite"
)

_ON_RUN_TIME_VALUES: dict[Any, Callable[..., Any]] = {
    range: _range,
    min: _extreme(functions.minimum, "min"),
    max: _extreme(functions.maximum, "max"),
    sum: _sum,
    int: _to_int,
    float: _to_float,
    divmod: lambda a, b: (a // b, a % b),
    round: _round,
    math.log: _log,
    math.fabs: _on_numbers("abs"),
    **{getattr(math, name): _whole(name) for name in ("floor", "ceil", "trunc")},
    **{getattr(math, name): _on_numbers(name) for name in _MATH.split()},
}
_ON_ANY_VALUES: dict[Any, Callable[..., Any]] = {
    print: text.print_from_device,
    functools.partial: Partial,
    len: _length,
    tuple: lambda items=(): items_of(items),
    list: lambda items=(): FrozenList(items_of(items)),
    reversed: _reversed,
    enumerate: enumerated,
    zip: zipped,
    any: _any_or_all(any),
    all: _any_or_all(all),
    bool: lambda value=False, /: _to_bool(value) if isinstance(value, Tile) else truth(value),
    isinstance: operators.is_instance,
    str: functools.partial(text.formatted, str),
    operator.eq: operators.equal,
    operator.ne: operators.unequal,
    operator.is_: operators.identical,
    operator.is_not: lambda a, b: operators.negation(operators.identical(a, b)),
    operator.not_: operators.negation,
    operator.contains: operators.contains,
    **{each: functools.partial(operators.operate, each) for each in operators.ARITHMETIC.values()},
    **{
        getattr(operator, f"i{each.__name__.strip('_')}"): functools.partial(operators.update, each)
        for each in operators.ARITHMETIC.values()
        if each not in (operator.neg, operator.pos, operator.invert)
    },
}
_PURE = {abs, dict, pow, round, slice, sorted, np.finfo, np.iinfo}
_NOT_PURE = {operator.setitem, operator.delitem, operator.iconcat}
_PADDING = {"ljust", "rjust", "center", "zfill", "to_bytes"}


def call_host(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call something that cannot be inlined. Its result must depend only on its arguments."""
    if function in _ON_ANY_VALUES:
        return _ON_ANY_VALUES[function](*args, **kwargs)
    if function is operator.call and args:
        return trace().call(*args, **kwargs)
    if function in (min, max, sorted) and args and (key := kwargs.pop("key", None)) is not None:
        return _by_key(function, args, key, kwargs)
    owner = getattr(function, "__self__", None)
    is_record = isinstance(function, type) and issubclass(function, tuple)
    if not is_record and not isinstance(owner, dict):
        args = list(map(drained, args))
    run_time = text.is_run_time((*args, *kwargs.values()))
    joins_lists = function is sum and any(
        isinstance(s, tuple) for s in (*args[1:], *kwargs.values())
    )
    if (run_time or joins_lists) and function in _ON_RUN_TIME_VALUES:
        return _ON_RUN_TIME_VALUES[function](*args, **kwargs)
    if not is_record and not _is_pure(function, run_time):
        raise CompileError(
            f"{describe(function)} cannot be called inside a kernel; call it on the host,"
            " and pass the result"
        )
    _count_work(function, args)
    if isinstance(owner, str) and function.__name__ in ("format", "format_map", "join"):
        return text.formatted(function, *args, **kwargs)
    # Making a record or a dict reads nothing of what goes into it.
    is_container = is_record or (function is dict and not args)
    result = function(*args, **kwargs) if is_container else observe(function, *args, **kwargs)
    if isinstance(result, MappingView):
        result = tuple(result)  # type: ignore[arg-type]
    return as_constant(result, lambda: describe(function))


def _count_work(function: Any, args: list[Any]) -> None:
    limits.before_call(function, tuple(args))
    if function is math.prod and args:
        limits.before_product(args[0])
    elif getattr(function, "__name__", "") in _PADDING and args and isinstance(args[0], int):
        limits.spend_on_items(args[0])
    elif not isinstance(function, type) or function is dict:
        limits.spend_on_items(sum(map(limits.size_of, args)))


def _is_pure(function: Any, run_time: bool) -> bool:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, types.ModuleType) and owner.__name__ in ("math", "_operator"):
        return function not in _NOT_PURE
    if isinstance(owner, dict):
        return function.__name__ in ("get", "keys", "values", "items")
    if isinstance(function, np.ufunc):
        return not run_time
    known = function in _PURE or function in _ON_RUN_TIME_VALUES
    return known or isinstance(owner, str | int | float | tuple)
