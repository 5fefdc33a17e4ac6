"""Works out a power with a small literal exponent by products and roots. `pow` takes some 80
instructions for each element."""

from __future__ import annotations

import math

from ...ir.builder import Builder
from ...ir.core import Constant, Value, number_of
from ...ir.dtypes import f32

EXPONENTS = {-2, -1.5, -1, -0.5, 0.5, 1, 1.5, 2, 2.5, 3, 4, 5}
"""With these, the roundings stay within the bound on `pow`'s error."""
LARGER_EXPONENTS = {*range(-16, -2), *range(6, 17)}
"""With these they would not, so each rounding error is carried along and added at the end."""


def cheaper_power(build: Builder, base: Value, exponent: Value) -> Value | None:
    """Zeros, infinities and NaNs give what `pow` gives."""
    if (number := number_of(exponent)) not in EXPONENTS and number not in LARGER_EXPONENTS:
        return None
    calculate, x = build.elementwise, build.cast(base, f32) if base.dtype.bits < 32 else base
    if number % 1 == 0:
        return build.cast(_whole_power(build, x, int(number)), base.dtype)
    size, is_lowest = calculate("abs", x), calculate("eq", x, Constant(-math.inf, x.dtype))
    # The powers of -0 and -inf are those of 0 and inf.
    x = calculate("select", calculate("or", is_lowest, calculate("eq", x, 0)), size, x)
    power = calculate("sqrt" if number > 0 else "rsqrt", x)
    for _ in range(int(abs(number))):
        power = calculate("mul" if number > 0 else "div", power, size)
    return build.cast(power, base.dtype)


def _whole_power(build: Builder, x: Value, number: int) -> Value:
    calculate, zero = build.elementwise, Constant(0, x.dtype)
    factor = x if number > 0 else calculate("div", 1, x)
    excess = calculate("fma", calculate("neg", x), factor, 1)
    first = factor, zero if number > 0 else calculate("mul", excess, factor)

    def times(a: tuple[Value, Value], b: tuple[Value, Value]) -> tuple[Value, Value]:
        product = calculate("mul", a[0], b[0])
        error = calculate("fma", a[0], b[0], calculate("neg", product))
        return product, calculate("fma", a[1], b[0], calculate("fma", a[0], b[1], error))

    power = first
    for bit in f"{abs(number):b}"[1:]:
        power = times(times(power, power), first) if bit == "1" else times(power, power)
    rounded, error = power
    if number in EXPONENTS:
        return rounded
    # Zeros and infinities have no error that is smaller than they are.
    is_small = calculate("lt", calculate("abs", error), calculate("abs", rounded))
    return calculate("select", is_small, calculate("add", rounded, error), rounded)
