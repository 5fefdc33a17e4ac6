"""Functions of each position. A result lacks what any operand lacks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from ..frontend import arithmetic, weak
from ..frontend import functions as fn
from ..frontend import promotion as rules
from ..frontend.context import kernel_only
from ..frontend.functions import binary_function, unary_function, where
from ..frontend.gradients import derivative
from ..frontend.tiles import Operand, Tile, number
from ..ir.dtypes import boolean, f32, f64

_HUGE = 2.0**28
"""Past this, x * x + 1 is x * x even in f64."""

add = binary_function("add", "a + b.")
subtract = binary_function("sub", "a - b.", "subtract")
multiply = binary_function("mul", "a * b.", "multiply")
divide = binary_function("div", "a / b.", "divide")
floor_divide = binary_function("floordiv", "a // b.", "floor_divide")
remainder = binary_function("mod", "a % b.", "remainder")
copysign = binary_function("copysign", "The size of `a`, with the sign of `b`.")
bitwise_and = binary_function("and", "a & b.", "bitwise_and")
bitwise_or = binary_function("or", "a | b.", "bitwise_or")
bitwise_xor = binary_function("xor", "a ^ b.", "bitwise_xor")
bitwise_left_shift = binary_function("shl", "a << b.", "bitwise_left_shift")
bitwise_right_shift = binary_function("shr", "a >> b.", "bitwise_right_shift")
equal = binary_function("eq", "a == b.", "equal")
not_equal = binary_function("ne", "a != b.", "not_equal")
less = binary_function("lt", "a < b.", "less")
less_equal = binary_function("le", "a <= b.", "less_equal")
negative = unary_function("neg", "-x.", "negative")
bitwise_invert = unary_function("not", "~x.", "bitwise_invert")


@kernel_only
def greater(a: Operand, b: Operand) -> Tile:
    """a > b."""
    return less(b, a)


@kernel_only
def greater_equal(a: Operand, b: Operand) -> Tile:
    """a >= b."""
    return less_equal(b, a)


@kernel_only
def logical_not(x: Operand) -> Tile:
    """Whether each value is zero."""
    return ~arithmetic.astype(x, boolean)


@kernel_only
def logical_and(a: Operand, b: Operand) -> Tile:
    """Whether neither is zero."""
    return arithmetic.astype(a, boolean) & arithmetic.astype(b, boolean)


@kernel_only
def logical_or(a: Operand, b: Operand) -> Tile:
    """Whether either is not zero."""
    return arithmetic.astype(a, boolean) | arithmetic.astype(b, boolean)


@kernel_only
def logical_xor(a: Operand, b: Operand) -> Tile:
    """Whether just one is zero."""
    return arithmetic.astype(a, boolean) ^ arithmetic.astype(b, boolean)


@kernel_only
def positive(x: Operand) -> Operand:
    """+x."""
    rules.dtype_of(x)
    return +x


@kernel_only
def real(x: Operand) -> Operand:
    """`x` itself, since there are no complex dtypes."""
    return positive(x)


@kernel_only
def conj(x: Operand) -> Operand:
    """`x` itself, since there are no complex dtypes."""
    return positive(x)


@kernel_only
def square(x: Operand) -> Tile:
    """x * x."""
    return multiply(x, x)


@kernel_only
def reciprocal(x: Operand) -> Tile:
    """1 / x, correctly rounded."""
    return divide(1, x)


@kernel_only
@derivative(lambda y, x: [x > 0])
def relu(x: Operand) -> Tile:
    """maximum(x, 0)."""
    return fn.maximum(x, 0)


@kernel_only
@derivative(lambda y, x: [0])
def sign(x: Operand) -> Tile:
    """-1, 0 or 1, in the dtype of `x`. NaN stays NaN."""
    positives = where(greater(x, 0), 1, x)
    return positives if rules.dtype_of(x).kind == "unsigned" else where(less(x, 0), -1, positives)


@kernel_only
def trunc(x: Operand) -> Tile:
    """Round toward zero. The dtype stays."""
    return where(less(x, 0), fn.ceil(x), fn.floor(x))


@kernel_only
def isfinite(x: Operand) -> Tile:
    """Whether each value is neither infinite nor NaN."""
    return logical_not(fn.isinf(x) | fn.isnan(x))


@kernel_only
def signbit(x: Operand) -> Tile:
    """Whether each value is negative, or is -0.0."""
    return less(copysign(1, x), 0)


def in_floats(function: Callable[..., Tile]) -> Callable[..., Tile]:
    """Works in f32 or f64 and rounds once, with the dtypes that `exp` takes and gives."""

    @functools.wraps(function)
    def worked(*operands: Operand) -> Any:
        rules.expect_arithmetic(dtype := rules.promote(operands))
        are_numbers = all(map(rules.is_number, operands))
        working = f64 if are_numbers or dtype is f64 else f32
        result = function(*(arithmetic.astype(operand, working) for operand in operands))
        if are_numbers and not result._gaps:
            return number(result._value)
        if dtype.is_float and dtype.bits == 16:
            return result.astype(dtype)
        return weak.with_twin(result, operands, function)

    return worked


@kernel_only
@in_floats
def acos(x: Tile, /) -> Tile:
    """The inverse of `cos`."""
    return fn.atan2(fn.sqrt((1 - x) * (1 + x)), x)


@kernel_only
@in_floats
def asin(x: Tile, /) -> Tile:
    """The inverse of `sin`."""
    return fn.atan2(x, fn.sqrt((1 - x) * (1 + x)))


@kernel_only
@in_floats
def atan(x: Tile, /) -> Tile:
    """The inverse of `tan`."""
    return fn.atan2(x, 1)


@kernel_only
@in_floats
def acosh(x: Tile, /) -> Tile:
    """The inverse of `cosh`."""
    near = fn.log1p(x - 1 + fn.sqrt((x - 1) * (x + 1)))
    return where(x < 1, math.nan, where(x > _HUGE, fn.log(x) + math.log(2), near))


@kernel_only
@in_floats
@derivative(lambda y, x: [fn.where(abs(x) > _HUGE, 1 / abs(x), 1 / fn.sqrt(1 + x * x))])
def asinh(x: Tile, /) -> Tile:
    """The inverse of `sinh`."""
    size = abs(x)
    near = fn.log1p(size + x * x / (1 + fn.sqrt(1 + x * x)))
    return copysign(where(size > _HUGE, fn.log(size) + math.log(2), near), x)


@kernel_only
@in_floats
@derivative(lambda y, x: [1 / ((1 - x) * (1 + x))])
def atanh(x: Tile, /) -> Tile:
    """The inverse of `tanh`."""
    return copysign(fn.log1p(2 * abs(x) / (1 - abs(x))) / 2, x)


@kernel_only
@in_floats
@derivative(lambda y, x: [math.log10(math.e) / x])
def log10(x: Tile, /) -> Tile:
    """The logarithm to base 10."""
    rough = fn.log(x) * math.log10(math.e)
    # The floor of the result counts digits only if powers of ten come out whole.
    return where(fn.pow(10, fn.round(rough)) == x, fn.round(rough), rough)


@kernel_only
@in_floats
@derivative(lambda y, a, b: (a / y, b / y))
def hypot(a: Tile, b: Tile, /) -> Tile:
    """sqrt(a * a + b * b), with no overflow on the way."""
    longer, shorter = fn.maximum(abs(a), abs(b)), fn.minimum(abs(a), abs(b))
    length = where(longer == 0, 0, longer * fn.sqrt(1 + square(shorter / longer)))
    return where(fn.isinf(a) | fn.isinf(b), math.inf, length)


@kernel_only
@in_floats
@derivative(lambda y, a, b: (fn.sigmoid(a - b), fn.sigmoid(b - a)))
def logaddexp(a: Tile, b: Tile, /) -> Tile:
    """log(exp(a) + exp(b)), with no overflow on the way."""
    apart = where(a == b, 0, abs(a - b))  # Equal infinities have no difference.
    return fn.maximum(a, b) + fn.log1p(fn.exp(-apart))


@kernel_only
@in_floats
def softplus(x: Tile, /) -> Tile:
    """log(1 + exp(x)), with no overflow on the way."""
    return logaddexp(x, 0)


@kernel_only
@in_floats
def silu(x: Tile, /) -> Tile:
    """x * sigmoid(x)."""
    return x * fn.sigmoid(x)
