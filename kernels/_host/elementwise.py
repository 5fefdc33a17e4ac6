"""Host functions for the kernels of `elementwise`."""

import math

import tiledsl as tile

from .. import elementwise as kernels
from .._private import planned
from .arguments import as_float, check, output, refuse
from .arrays import Array, dtype_of, is_array
from .launch import as_arrays, elementwise, over_positions, shape_of
from .promotion import (
    NUMBERS,
    REALS,
    Operand,
    as_python,
    common_dtype,
    countable,
    dtype_of_number,
    first_array,
    fractional,
    holds,
)


def _are_bools(a: Operand, b: Operand) -> bool:
    return common_dtype({"a": a, "b": b}) is tile.bool


@planned
def add(a: Operand, b: Operand, *, out: Array | None = None) -> Array:
    """`a + b`."""
    if _are_bools(a, b) or (is_array(a) and is_array(b) and dtype_of(a) is not dtype_of(b)):
        return sum2(a, b, out=out)  # `kernels.add` promotes as the language does.
    return elementwise(kernels.add, out, a=a, b=b)


@planned
def sub(a: Operand, b: Operand, *, out: Array | None = None) -> Array:
    """`a - b`."""
    if _are_bools(a, b):
        raise refuse("b", "holds bools, as `a` does, and those have no difference")
    return elementwise(kernels.sub, out, a=a, b=b)


@planned
def mul(a: Operand, b: Operand, *, out: Array | None = None) -> Array:
    """`a * b`."""
    return elementwise(kernels.minimum if _are_bools(a, b) else kernels.mul, out, a=a, b=b)


@planned
def div(a: Operand, b: Operand, *, out: Array | None = None) -> Array:
    """`a / b`."""
    return elementwise(kernels.div, out, rule=fractional, a=a, b=b)


@planned
def pow(a: Operand, b: Operand, *, out: Array | None = None) -> Array:
    """`a ** b`."""
    return elementwise(kernels.pow, out, rule=countable, a=a, b=b)


@planned
def fmod(a: Operand, b: Operand, *, out: Array | None = None) -> Array:
    """The remainder of `a / b`, with the sign of `a`."""
    return elementwise(kernels.fmod, out, rule=countable, a=a, b=b)


@planned
def minimum(a: Operand, b: Operand, *, out: Array | None = None) -> Array:
    """The lesser of `a` and `b`, or NaN if either is."""
    return elementwise(kernels.minimum, out, a=a, b=b)


@planned
def maximum(a: Operand, b: Operand, *, out: Array | None = None) -> Array:
    """The greater of `a` and `b`, or NaN if either is."""
    return elementwise(kernels.maximum, out, a=a, b=b)


@planned
def sum2(a: Operand, b: Operand, *, out: Array | None = None) -> Array:
    """`a + b`."""
    return elementwise(kernels.maximum if _are_bools(a, b) else kernels.sum2, out, a=a, b=b)


@planned
def mean2(a: Operand, b: Operand, *, out: Array | None = None) -> Array:
    """`(a + b) / 2`."""
    return elementwise(kernels.mean2, out, rule=fractional, a=a, b=b)


def _compare(kernel: tile.Kernel, a: Operand, b: Operand, out: Array | None) -> Array:
    operands = {"a": a, "b": b}
    dtype, like = common_dtype(operands), first_array(operands)
    for name, each in ("a", a), ("b", b):
        if not (is_array(each) or holds(dtype, each)):  # It can still be compared.
            dtype = tile.i64 if each < 0 else tile.u64
            if not holds(dtype, each):
                operands[name], dtype = -math.inf if each < 0 else math.inf, tile.f32
    out = output(out, like, shape_of(operands), tile.bool, *REALS)
    over_positions(kernel, [out], as_arrays(operands, like, dtype))
    return out


@planned
def equal(a: Operand, b: Operand, *, out: Array | None = None) -> Array:
    """`a == b`, as bools, or as 0 and 1 in a float `out`."""
    return _compare(kernels.equal, a, b, out)


@planned
def greater(a: Operand, b: Operand, *, out: Array | None = None) -> Array:
    """`a > b`, as bools, or as 0 and 1 in a float `out`."""
    return _compare(kernels.greater, a, b, out)


@planned
def greater_equal(a: Operand, b: Operand, *, out: Array | None = None) -> Array:
    """`a >= b`, as bools, or as 0 and 1 in a float `out`."""
    return _compare(kernels.greater_equal, a, b, out)


@planned
def less(a: Operand, b: Operand, *, out: Array | None = None) -> Array:
    """`a < b`, as bools, or as 0 and 1 in a float `out`."""
    return _compare(kernels.less, a, b, out)


@planned
def less_equal(a: Operand, b: Operand, *, out: Array | None = None) -> Array:
    """`a <= b`, as bools, or as 0 and 1 in a float `out`."""
    return _compare(kernels.less_equal, a, b, out)


@planned
def where(condition: Array, a: Operand, b: Operand, *, out: Array | None = None) -> Array:
    """`a` where `condition` is true or not zero, and `b` elsewhere."""
    check("condition", condition, NUMBERS)
    operands = {"a": a, "b": b}
    dtype = common_dtype(operands)
    out = output(out, condition, shape_of({"condition": condition, **operands}), dtype)
    over_positions(kernels.where, [out], [condition, *as_arrays(operands, condition, dtype)])
    return out


def as_bounds(low: float | None, high: float | None) -> tuple[float, float]:
    return (
        -math.inf if low is None else as_float("low", as_python(low)),
        math.inf if high is None else as_float("high", as_python(high)),
    )


@planned
def clip(x: Array, low: Operand = None, high: Operand = None, *, out: Array | None = None) -> Array:
    """`x` raised to `low` and then lowered to `high`. A bound of None does nothing."""
    dtype = check("x", x, NUMBERS)
    if dtype.is_float and not (is_array(low) or is_array(high)):
        return elementwise(kernels.clip, out, *as_bounds(low, high), x=x)
    if dtype.is_integer:  # A bound that can never apply need not fit.
        low = None if dtype_of_number(low) is tile.i64 and low < dtype.limits[0] else low
        high = None if dtype_of_number(high) is tile.i64 and high > dtype.limits[1] else high
    bounds = {name: each for name, each in (("low", low), ("high", high)) if each is not None}
    operands = {"x": x, **bounds}
    dtype = common_dtype(operands)
    out = output(out, x, shape_of(operands), dtype)
    arrays = as_arrays(operands, x, dtype)

    def launch(piece: object, *given: Array) -> None:
        named = dict(zip(operands, given))
        kernels.clip_by_arrays(piece, named["x"], named.get("low"), named.get("high"))

    over_positions(launch, [out], arrays)
    return out
