"""Weak floats: tiles that are f32 only because no operand had a float dtype of its own.

`tile.where(mask, 0.1, 0.2)` and `tile.iota(n) * 0.1` are such tiles. Each is traced with a twin
that is worked in f64, and that stands in for it where it is converted to f64. An unused twin is
pruned like any other op.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from ..ir.core import Value
from ..ir.dtypes import DType, f32, f64
from . import promotion as rules
from .context import builder
from .tiles import Tile

P = ParamSpec("P")


def needs_twin(dtype: DType, operands: Sequence[Any]) -> bool:
    """Whether a result of `dtype` that is made from `operands` is weak."""
    return dtype is f32 and all(
        rules.is_number(each) or not each.dtype.is_float or each._twin is not None
        for each in operands
    )


def twin_of(operand: Any, shape: tuple[int, ...]) -> Value:
    return builder().broadcast(rules.coerce(operand, f64), shape)


def widened(operand: Any) -> Tile:
    return Tile(rules.coerce(operand, f64), rules.gaps_of(operand))


def with_twin(result: Tile, operands: Sequence[Any], again: Callable[..., Tile]) -> Tile:
    """`again` makes `result` anew from its `operands` in f64."""
    if not needs_twin(result.dtype, operands):
        return result
    return Tile(result._value, result._gaps, twin=again(*map(widened, operands))._value)


def preserved(function: Callable[P, Tile]) -> Callable[P, Tile]:
    """The result is weak if the first argument is, an operand or a tuple, and no dtype is given."""
    name = next(iter(inspect.signature(function).parameters))

    @functools.wraps(function)
    def preserving(*args: Any, **kwargs: Any) -> Tile:
        result, first = function(*args, **kwargs), args[0] if args else kwargs.pop(name)
        if kwargs.get("dtype") is not None:
            return result
        is_tuple = isinstance(first, tuple | list)

        def again(*wide: Tile) -> Tile:
            arguments: Any = wide if is_tuple else wide[0], *args[1:]
            return function(*arguments, **kwargs)

        return with_twin(result, first if is_tuple else [first], again)

    return preserving
