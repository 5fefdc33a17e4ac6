"""Casts of f8e8m0, which is only an exponent, and so has neither a sign nor a zero.

They are written by its bits, since passes take it that a cast turns clear bits into zero.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .core import Constant, Value
from .dtypes import LEAST_SCALE_BITS, SCALE_NAN, DType, bf16, f8e8m0, i32, u8, u16

if TYPE_CHECKING:
    from .builder import Builder

_MANTISSA_BITS = 23


def from_scale(build: Builder, scale: Value, dtype: DType) -> Value:
    """As f32 or bf16, which have its exponents. The least is a subnormal."""
    calculate = build.elementwise
    code = build.cast(calculate("bitcast", scale, dtype=u8), u16 if dtype is bf16 else i32)
    power = calculate("bitcast", calculate("shl", code, dtype.bits - 9), dtype=dtype)
    # Those bits make the first code 0, and the last one infinite.
    power = calculate("maximum", power, Constant(2.0**-127, dtype))
    return calculate("add", power, calculate("sub", power, power))


def to_scale(build: Builder, value: Value) -> Value:
    """The nearest to an f32, with ties going up. It saturates at both ends."""
    calculate, half = build.elementwise, 1 << _MANTISSA_BITS - 1
    bits = calculate("bitcast", value, dtype=i32)
    capped = calculate("minimum", bits, SCALE_NAN - 1 << _MANTISSA_BITS)
    code = calculate("shr", calculate("add", capped, half), _MANTISSA_BITS)
    code = calculate("select", calculate("lt", bits, LEAST_SCALE_BITS * 3 // 2), 0, code)
    code = calculate("select", calculate("ne", value, value), SCALE_NAN, code)
    return calculate("bitcast", build.cast(code, u8), dtype=f8e8m0)
