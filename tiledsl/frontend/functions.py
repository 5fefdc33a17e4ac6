"""The elementwise functions of the language."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

from ..errors import CompileError
from ..ir.analysis.symbols import Symbol
from ..ir.dtypes import DType, f32
from . import arithmetic, integers
from . import promotion as rules
from .arithmetic import apply
from .context import kernel_only
from .gradients import derivative
from .promotion import dtype_of
from .tiles import Operand, Tile


def unary_function(kind: str, summary: str, name: str = "") -> Callable[[Operand], Tile]:
    def function(x: Operand) -> Tile:
        return apply(kind, x)

    function.__name__ = function.__qualname__ = name or kind
    function.__doc__ = summary
    return kernel_only(function)


def binary_function(kind: str, summary: str, name: str = "") -> Callable[[Operand, Operand], Tile]:
    def function(a: Operand, b: Operand) -> Tile:
        return arithmetic.binary(kind, a, b)

    function.__name__ = function.__qualname__ = name or kind
    function.__doc__ = summary
    return kernel_only(function)


abs = unary_function("abs", "The absolute value.")
sqrt = unary_function("sqrt", "The square root, correctly rounded.")
rsqrt = unary_function("rsqrt", "1 / sqrt(x), by the hardware's approximation unless `precise`.")
exp = unary_function("exp", "e ** x, by the hardware's approximation unless `precise`.")
exp2 = unary_function("exp2", "2 ** x, by the hardware's approximation unless `precise`.")
expm1 = unary_function("expm1", "exp(x) - 1, accurate near zero.")
log = unary_function("log", "The natural logarithm.")
log2 = unary_function("log2", "The logarithm to base 2.")
log1p = unary_function("log1p", "log(1 + x), accurate near zero.")
sin = unary_function("sin", "The sine of an angle in radians.")
cos = unary_function("cos", "The cosine of an angle in radians.")
tan = unary_function("tan", "The tangent of an angle in radians.")
sinh = unary_function("sinh", "The hyperbolic sine.")
cosh = unary_function("cosh", "The hyperbolic cosine.")
tanh = unary_function("tanh", "The hyperbolic tangent.")
erf = unary_function("erf", "The error function.")
minimum = binary_function("minimum", "The lesser value at each position; NaN if either is.")
maximum = binary_function("maximum", "The greater value at each position; NaN if either is.")
fmod = binary_function("fmod", "The remainder with the sign of `a`, as in C; `%` has that of `b`.")
pow = binary_function("pow", "a ** b.")
atan2 = binary_function("atan2", "The angle of the point (b, a), in radians.")


def _rounded(kind: str, x: Any) -> Tile:
    return apply(kind, x) if dtype_of(x).is_float else x


@kernel_only
def floor(x: Operand) -> Tile:
    """Round down. The dtype stays."""
    return _rounded("floor", x)


@kernel_only
def ceil(x: Operand) -> Tile:
    """Round up. The dtype stays."""
    return _rounded("ceil", x)


@kernel_only
def round(x: Operand) -> Tile:
    """Round to the nearest whole number, ties to even. The dtype stays."""
    return _rounded("round", x)


@kernel_only
def fma(a: Operand, b: Operand, c: Operand) -> Tile:
    """a * b + c, rounded once."""
    if any(dtype_of(operand).is_float for operand in (a, b, c)):
        return apply("fma", a, b, c)
    return apply("add", apply("mul", a, b), c)


@kernel_only
def where(condition: Operand, a: Operand, b: Operand) -> Tile:
    """`a` where `condition` is not zero, and `b` elsewhere. Missing where any of them is."""
    return arithmetic.select(condition, a, b)


@kernel_only
def clip(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Tile:
    """Limit `x` to `low..high`. A bound of None is no bound."""
    raised = _at_least(x, x if low is None else low)
    return raised if high is None else _at_most(raised, high)


# Unlike a maximum's, the whole gradient of a tie goes to the value.
_at_least = derivative(lambda y, x, low: (x >= low, x < low))(maximum)
_at_most = derivative(lambda y, x, high: (x <= high, x > high))(minimum)


@kernel_only
def isnan(x: Operand) -> Tile:
    """Whether each value is NaN."""
    return apply("ne", x, x)


@kernel_only
def isinf(x: Operand) -> Tile:
    """Whether each value is infinite, of either sign."""
    return apply("eq", abs(x), math.inf) if dtype_of(x).is_float else isnan(x)


@kernel_only
@derivative(lambda y, x: [y * (1 - y)])
def sigmoid(x: Operand) -> Tile:
    """1 / (1 + exp(-x)). Narrow floats are worked in f32, and rounded once."""
    dtype = dtype_of(x)
    if dtype.is_float and dtype.bits == 16:
        return sigmoid(arithmetic.astype(x, f32)).astype(dtype)
    return apply("rcp", apply("add", 1.0, exp(apply("mul", x, -1.0))))


@kernel_only
def inline_ptx(text: str, *operands: Operand, dtype: DType) -> Tile:
    """Run PTX at each position: `$0` is the result, of `dtype`, and `$1`... are the operands.

    The text must have no other effect. The `cpu` device runs it in the simulator.
    """
    if not isinstance(text, str) or not text.isascii():
        raise CompileError("inline_ptx takes a constant ASCII string first")
    named = [int(number) for number in re.findall(r"\$(\d{1,9})", text)]
    if 0 not in named or max(named) > len(operands):
        raise CompileError(
            f"the PTX must write $0, and can name only $1 to ${len(operands)} beside it"
        )
    values = [rules.as_tile(operand)._value for operand in operands]
    return arithmetic.combine(
        "inline_ptx", values, operands, rules.as_dtype(dtype), False, text=text
    )


def cdiv(a: Any, b: Any) -> Any:
    """The quotient rounded up. It works on the host too."""
    if Symbol in (type(a), type(b)):  # A test of the remainder would leave a guard.
        return -(-a // b)
    # Unlike `%`, this remainder always fits the tile's dtype.
    is_narrow = isinstance(a, Tile) and not a._is_number and integers.may_not_fit(b, a.dtype)
    return a // b + ((fmod(a, b) if is_narrow else a % b) != 0)
