"""The dtype of an elementwise result, by NumPy's rules, and the numbers among its operands."""

import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

import tiledsl as tile

from .._private import Symbolic, value_of
from .arguments import FLOATS, check, refuse
from .arrays import Array, is_array

Operand: TypeAlias = Array
"""Or a number."""
Rule: TypeAlias = Callable[[tile.DType], tile.DType]

REALS: tuple[tile.DType, ...] = *FLOATS, tile.f64
INTEGERS: tuple[tile.DType, ...] = (
    *(tile.i8, tile.i16, tile.i32, tile.i64),
    *(tile.u8, tile.u16, tile.u32, tile.u64),
)
NUMBERS: tuple[tile.DType, ...] = *REALS, *INTEGERS, tile.bool


@functools.cache
def promoted(*dtypes: tile.DType) -> tile.DType:
    """NumPy has no bf16. It meets others as f16 does, and gives f32 with that."""
    common = np.result_type(*(np.float16 if each is tile.bf16 else each.numpy for each in dtypes))
    if common == np.float16 and tile.bf16 in dtypes:
        return tile.f32 if tile.f16 in dtypes else tile.bf16
    return next(each for each in NUMBERS if each is not tile.bf16 and each.numpy == common)


def fractional(dtype: tile.DType) -> tile.DType:
    """The dtype of a quotient."""
    return dtype if dtype.is_float else tile.f64


def countable(dtype: tile.DType) -> tile.DType:
    """The dtype of a power or a remainder, which bools do not have."""
    return tile.i8 if dtype is tile.bool else dtype


def summed(dtype: tile.DType) -> tile.DType:
    """The dtype of a sum along an axis."""
    return dtype if dtype.is_float else tile.u64 if dtype.kind == "unsigned" else tile.i64


def as_python(value: Any) -> Any:
    """A NumPy scalar's own arithmetic would overflow."""
    return value.item() if isinstance(value, (np.number, np.bool_)) else value


def dtype_of_number(value: Any) -> tile.DType | None:
    """None for anything else. A NumPy scalar counts as the Python number that it holds."""
    value = value_of(value)
    if isinstance(value, bool | np.bool_):
        return tile.bool
    if isinstance(value, numbers.Real | Symbolic):
        return tile.i64 if isinstance(value, numbers.Integral) else tile.f64
    return None


def _kind(dtype: tile.DType) -> int:
    return 2 if dtype.is_float else int(dtype.is_integer)


def common_dtype(operands: Mapping[str, Operand]) -> tile.DType:
    """A number takes the dtype of the arrays, unless it is of a higher kind."""
    dtypes, weak = list[tile.DType](), list[tile.DType]([tile.bool])
    for name, operand in operands.items():
        if not is_array(operand) and (own := dtype_of_number(operand)):
            weak.append(own)
        else:
            dtypes.append(check(name, operand, NUMBERS))
    common, highest = promoted(tile.bool, *dtypes), max(weak, key=_kind)
    return highest if _kind(highest) > _kind(common) else common


def holds(dtype: tile.DType, number: Any) -> bool:
    return dtype.is_float or bool(dtype.limits[0] <= as_python(number) <= dtype.limits[1])


def first_array(operands: Mapping[str, Operand]) -> Array:
    """The result is of its kind."""
    for operand in operands.values():
        if is_array(operand):
            return operand
    raise refuse(next(iter(operands)), "must be an array, since no other argument is one")
