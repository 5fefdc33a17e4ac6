"""Floating-point results with a single rounding, in each of the four rounding modes.

An exact result is carried as a float64 and the error of that float64. Rounding the pair "to odd"
keeps enough of it for a second rounding, to any narrower type, to be the correct one.
"""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from .values import F32, F64, TYPES, Array, DType, bits_of

_BF16 = TYPES["bf16"].dtype
_SPLITTER = 2.0**27 + 1


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and what it lacks of the exact one."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _halves(a: Array) -> tuple[Array, Array]:
    scaled = a * _SPLITTER
    high = scaled - (scaled - a)
    return high, a - high


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _redirect(nearest: Array, error: Array, mode: str) -> Array:
    """Turns a result rounded to nearest into one rounded by `mode`, given the error's sign."""
    negative = np.signbit(nearest)
    below, above = error > 0, error < 0
    too_large = np.where(negative, below, above)
    truncated = bits_of(nearest) - too_large
    if mode == "odd":
        truncated |= below | above
    elif mode != "rz":
        truncated += (below | above) & (negative == (mode == "rm"))
    result: Array = truncated.view(nearest.dtype)
    return result


def round_to(dtype: DType, mode: str, value: Array, error: Array | None = None) -> Array:
    """Rounds the exact `value + error`, where `value` is the float64 nearest to it."""
    if dtype == F64.dtype:
        return value if error is None or mode == "rn" else _redirect(value, error, mode)
    if error is not None and np.count_nonzero(error):
        value = _redirect(value, error, "odd")
    if dtype == _BF16:
        # ml_dtypes converts through float32, which would round twice.
        nearest = round_to(F32.dtype, "odd", value).astype(dtype)
    else:
        nearest = value.astype(dtype)
    if mode == "rn":
        return nearest
    return _redirect(nearest, value - nearest.astype(np.float64), mode)


def fused_multiply_add(a: Array, b: Array, c: Array, mode: str) -> Array:
    if a.dtype == F64.dtype:
        result = _fused_multiply_add_f64(a, b, c, mode)
    else:
        product = a.astype(np.float64) * b.astype(np.float64)
        result = round_to(a.dtype, mode, *two_sum(product, c.astype(np.float64)))
    if mode == "rm":
        # Only when rounding down does an exact cancellation give -0.
        either_negative = (np.signbit(a) ^ np.signbit(b)) | np.signbit(c)
        result = np.where((result == 0) & either_negative, -abs(result), result)
    return result


def _fused_multiply_add_f64(a: Array, b: Array, c: Array, mode: str) -> Array:
    product, product_error = _two_product(a, b)
    total, total_error = two_sum(product, c)
    tail = _redirect(*two_sum(total_error, product_error), "odd")
    result = round_to(F64.dtype, mode, *two_sum(total, tail))

    finite_factors = np.isfinite(a) & np.isfinite(b)
    ordinary = finite_factors & np.isfinite(c) & (a != 0) & (b != 0)
    result = np.where(ordinary, result, np.where(finite_factors & np.isinf(c), c, product + c))
    # The error terms are exact only away from overflow and underflow.
    extreme = ordinary & ~(np.isfinite(result) & np.isfinite(tail) & (abs(product) > 1e-270))
    for index in np.flatnonzero(extreme):
        exact = Fraction(a[index]) * Fraction(b[index]) + Fraction(c[index])
        result[index] = _round_fraction(exact, mode)
    return result


def _round_fraction(exact: Fraction, mode: str) -> float:
    try:
        nearest = float(exact)
    except OverflowError:
        nearest = math.inf if exact > 0 else -math.inf
    error = (exact > nearest) - (exact < nearest)
    return float(round_to(F64.dtype, mode, np.array([nearest]), np.array([error]))[0])


def flush_subnormals(values: Array) -> Array:
    exponent_mask = bits_of(np.array(np.inf, values.dtype))
    bits = bits_of(values)
    sign = bits & (1 << 8 * values.itemsize - 1)
    return np.where(bits & exponent_mask, bits, sign).view(values.dtype)


def saturate(values: Array) -> Array:
    """Clamps to [0, 1], with NaN as 0."""
    return np.where(values > 0, np.minimum(values, 1), 0).astype(values.dtype)


def to_tf32(data: Array) -> Array:
    """The nearest, as f32s. `data` may be the bytes of f32s."""
    bits = data.view(np.uint32)
    rounded = (bits + 0xFFF + (bits >> 13 & 1)) >> 13 << 13
    return np.where(np.isnan(data.view(np.float32)), np.uint32(0x7FFFE000), rounded).view(
        np.float32
    )
