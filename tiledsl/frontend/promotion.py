"""Which dtype operands meet in, and the checks that turn Python values into IR values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import CompileError
from ..ir.core import Constant, Value, number_of
from ..ir.dtypes import (
    BY_LONG_NAME,
    DTYPES,
    DType,
    boolean,
    f8e8m0,
    f32,
    f64,
    i32,
    i64,
    spelled,
    u64,
)
from ..ir.types import Shape
from .context import builder
from .gaps import Gaps
from .tiles import CONSTANT_ADVICE, Tile, describe, not_constant

MAX_TILE_SIZE = 1 << 20


def level(dtype: DType) -> int:
    """0 for bool, 1 for integers and 2 for floats."""
    return 2 if dtype.is_float else int(dtype.is_integer)


def dtype_of(operand: Any) -> DType:
    if isinstance(operand, Tile):
        return operand.dtype
    if isinstance(operand, int | float):
        return boolean if isinstance(operand, bool) else i64 if isinstance(operand, int) else f64
    advice = "; make one tile of it with tile.asarray" if isinstance(operand, tuple) else ""
    advice = getattr(operand, "_as_tile_advice", advice)
    raise CompileError(f"expected a tile or a number, not {describe(operand)}{advice}")


def is_number(operand: Any) -> bool:
    """Whether this is a Python number, known now or only at run time."""
    return not isinstance(operand, Tile) or operand._is_number


def shape_of(operand: Any) -> Shape:
    return operand.shape if isinstance(operand, Tile) else ()


def gaps_of(operand: Any) -> Gaps:
    return operand._gaps if isinstance(operand, Tile) else ()


def join(a: DType, b: DType) -> DType:
    if a is b or level(a) != level(b):
        return max(a, b, key=level)
    if a.kind == b.kind:
        needs_range = f8e8m0 in (a, b) and max(a.bits, b.bits) == 16
        return f32 if a.bits == b.bits or needs_range else max(a, b, key=lambda dtype: dtype.bits)
    signed, unsigned = (a, b) if a.kind == "signed" else (b, a)
    if unsigned.bits == 64:
        raise CompileError(f"no integer type holds both {a} and {b}; convert one with .astype")
    return DTYPES[f"i{max(signed.bits, 2 * unsigned.bits)}"]


def promote(operands: Sequence[Any], *, as_tile: bool = False) -> DType:
    """Python numbers alone stay 64 bits wide, unless the result is to be a tile."""
    widest = max(map(dtype_of, operands), key=level)
    dtypes = [operand.dtype for operand in operands if not is_number(operand)]
    if not dtypes and not as_tile:
        return widest
    result = boolean
    for dtype in dtypes:
        result = join(result, dtype)
    if level(widest) > level(result):
        return f32 if widest.is_float else i64
    return result


def accumulator_dtype(dtype: DType) -> DType:
    return dtype if dtype.bits >= 32 and not dtype.is_storage else f32 if dtype.is_float else i32


def fits(literal: int, dtype: DType) -> bool:
    return dtype.limits[0] <= literal <= dtype.limits[1]


def coerce(operand: Any, dtype: DType) -> Value:
    """The IR value of a tile or a number, converted to `dtype`."""
    if isinstance(operand, Tile):
        if dtype is f64 and operand._twin is not None:
            return operand._twin
        return builder().cast(operand._value, dtype)
    if dtype_of(operand) is i64 and dtype.is_integer and not fits(operand, dtype):
        raise CompileError(f"{operand} does not fit {dtype}; widen the tile with .astype")
    return Constant(operand, dtype)


def expect_arithmetic(dtype: DType) -> None:
    if dtype.is_fp8:
        raise CompileError(f"{dtype} has no arithmetic; convert it with .astype first")


def expect_convertible(operand: Any, dtype: DType, action: str) -> None:
    """Refuse conversions that lose a value's kind: they have to be written out."""
    if level(dtype_of(operand)) > level(dtype):
        raise CompileError(
            f"cannot {action} {describe(operand)} as {dtype}, which would lose values;"
            f" convert it first with .astype(tile.{dtype})"
        )


def as_tile(operand: Any) -> Tile:
    """A tile with a dtype of its own, which for a Python float is a weak f32."""
    if not is_number(operand):
        return operand  # type: ignore[no-any-return]
    dtype = promote([operand], as_tile=True)
    twin = coerce(operand, f64) if dtype is f32 else None
    return Tile(coerce(operand, dtype), gaps_of(operand), twin=twin)


def as_scalar(operand: Any, role: str) -> Any:
    dtype_of(operand)
    if shape_of(operand):
        raise CompileError(f"{role} must be a scalar, not {describe(operand)}")
    if gaps_of(operand):
        raise CompileError(f"{role} may be missing here; give it a value with .fill(value)")
    return operand


def as_index(operand: Any, role: str) -> Value:
    if not dtype_of(as_scalar(operand, role)).is_integer:
        raise CompileError(f"{role} must be an integer, not {describe(operand)}; use // or int()")
    return index_value(operand)


def index_value(operand: Any) -> Value:
    if dtype_of(operand) is u64:  # Past 2^63 it must stay far, and not turn negative.
        operand = Tile(builder().elementwise("minimum", operand._value, i64.limits[1]))
    return coerce(operand, i64)


def as_view_index(index: Any) -> Value:
    if shape_of(index) or isinstance(index, tuple):
        raise CompileError(f"an index into a view is a scalar; for {describe(index)}, use .gather")
    value = as_index(index, "an index into a view")
    if (number_of(value) or 0) < 0:
        raise CompileError(
            f"view indices do not wrap, so {index} is not allowed; count from .shape"
        )
    return value


def as_dtype(dtype: Any) -> DType:
    """NumPy's, PyTorch's and Python's serve too, and "int8". Not "i8": in NumPy it is our i64."""
    if found := BY_LONG_NAME.get(dtype) if isinstance(dtype, str) else spelled(dtype):
        return found
    raise CompileError(f"expected a dtype such as tile.f32, not {describe(dtype)}")


def constant_ints(values: Any, role: str) -> tuple[int, ...]:
    items = tuple(values) if isinstance(values, tuple | list | range) else (values,)
    for item in items:
        if isinstance(item, bool) or not isinstance(item, int):
            advice = CONSTANT_ADVICE if isinstance(item, Tile) else ""
            found = describe(item)
            fault = f"{role} must be made of constant integers, not {found}{advice}"
            raise not_constant(fault, *items)
    return items


def as_shape(shape: Any) -> Shape:
    sizes = constant_ints(shape, "a tile's shape")
    if any(size <= 0 for size in sizes):
        raise CompileError(f"a tile's sizes must be positive, not {sizes}")
    if np.prod(sizes, dtype=object) > MAX_TILE_SIZE:
        raise CompileError(
            f"a tile of shape {sizes} is past the limit of {MAX_TILE_SIZE} elements;"
            " loop over smaller tiles"
        )
    return sizes


def as_axes(axes: Any, rank: int) -> tuple[int, ...]:
    if isinstance(axes, float) or shape_of(axes):
        raise CompileError(
            f"expected an axis, not {describe(axes)}; to compare position by position, use"
            " tile.maximum or tile.minimum"
        )
    listed = constant_ints(axes, "an axis")
    for axis in listed:
        if not -rank <= axis < rank:
            raise CompileError(
                f"there is no axis {axis} among {rank}; they count from 0, or back from -1"
            )
    if len({axis % rank for axis in listed}) < len(listed):
        raise CompileError(f"{listed} names an axis twice")
    return tuple(axis % rank for axis in listed)


def as_axis(axis: Any, rank: int) -> int:
    if isinstance(axis, tuple) or axis is None:
        raise CompileError(f"expected one axis, not {axis}")
    return as_axes(axis, rank)[0]


def as_permutation(axes: Any, rank: int) -> tuple[int, ...]:
    order = as_axes(axes, rank)
    if len(order) != rank:
        raise CompileError(f"a permutation must name all {rank} axes, not {order}")
    return order


def broadcast_shapes(*shapes: Shape) -> Shape:
    try:
        return as_shape(np.broadcast_shapes(*shapes))
    except ValueError:
        listed = " and ".join(str(shape) for shape in shapes if shape)
        raise CompileError(
            f"shapes {listed} do not broadcast; line their axes up with t[:, None] or reshape"
        ) from None
