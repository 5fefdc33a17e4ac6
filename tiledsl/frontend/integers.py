"""Integer tiles that meet a Python integer which their dtype may not hold.

Each result is the exact one, wrapped to the tile's dtype. For `+`, `-`, `*` and the bitwise
operators, wrapping the number first gives that. The others are here, and stay in the tile's dtype
where they can, since 64-bit work on every element is slow.
"""

from __future__ import annotations

from typing import Any

from ..ir.dtypes import DType, i64, u64
from ..ir.ops.elementwise import ARITHMETIC
from . import arithmetic
from . import promotion as rules
from .tiles import Tile


def may_not_fit(operand: Any, dtype: DType) -> bool:
    """Whether this is a run-time Python integer that may lie outside the integer `dtype`."""
    if not (isinstance(operand, Tile) and operand._is_number and dtype.is_integer) or dtype is i64:
        return False
    cast = operand._value.made_by("cast")
    source = cast.operands[0].dtype if cast else operand.dtype
    source = i64 if source.is_float else source
    return not all(rules.fits(end, dtype) for end in source.limits)


def saturated(operand: Any, dtype: DType) -> Any:
    """The nearest value that `dtype` holds, for a number that is only compared."""
    if not may_not_fit(operand, dtype):
        return operand
    low, high = dtype.limits
    raised = arithmetic.apply("maximum", operand, low)
    return raised if dtype is u64 else arithmetic.apply("minimum", raised, high)


def exactly(kind: str, a: Any, b: Any, dtype: DType) -> Tile | None:
    """The result, or None if converting the operands to `dtype` gives it."""
    if kind in ("minimum", "maximum"):
        return _extreme(kind, a, b, dtype)
    if not (may_not_fit(a, dtype) or may_not_fit(b, dtype)):
        return None
    if ARITHMETIC[kind].compares:
        return _compared(kind, a, b) if dtype is u64 else None
    if kind in ("shl", "shr") and rules.is_number(b):
        count = arithmetic.select((b >= 0) & (b < dtype.bits), b, dtype.bits)
        return arithmetic.apply(kind, a, count.astype(dtype))
    if kind in ("floordiv", "mod", "fmod") and rules.is_number(b):
        return _divided(kind, a, b)
    if kind in ("floordiv", "mod", "fmod", "shr"):
        if dtype is u64:
            return _of_signed(kind, a, b)
        return arithmetic.apply(kind, a, b.astype(i64)).astype(dtype)
    return None


def _extreme(kind: str, a: Any, b: Any, dtype: DType) -> Tile | None:
    low, high = dtype.limits

    def bound(operand: Any) -> Any:
        if not isinstance(operand, int):
            return saturated(operand, dtype)
        # A constant that would always win is still refused.
        return min(operand, high) if kind == "minimum" else max(operand, low)

    if rules.is_number(a) == rules.is_number(b):
        return None
    return arithmetic.apply(kind, *(arithmetic.astype(bound(each), dtype) for each in (a, b)))


def _compared(kind: str, a: Tile, b: Tile) -> Tile:
    """No dtype holds both a u64 and a negative number."""
    number, if_negative = (a, (-1, 0)) if a._is_number else (b, (0, -1))
    outcome = bool(ARITHMETIC[kind].function(*if_negative))
    plain = arithmetic.apply(kind, a.astype(u64), b.astype(u64))
    return arithmetic.select(number < 0, outcome, plain)


def _divided(kind: str, t: Tile, n: Tile) -> Tile:
    """A divisor too large for the dtype leaves all of `t` over. The divisor 0 stands in for it."""
    dtype, (low, high) = t.dtype, t.dtype.limits
    if dtype.kind == "unsigned":
        fits, divisor = (True if dtype is u64 else (n >= -high) & (n <= high)), abs(n)
    elif kind == "fmod":
        fits, divisor = (n >= low) & (n <= -low), n
    else:
        fits, divisor = (n >= low) & (n <= high), n
    divisor = arithmetic.astype(arithmetic.select(fits, divisor, 0), dtype)
    rest = arithmetic.select(
        fits, arithmetic.apply(kind if kind == "fmod" else "mod", t, divisor), t
    )
    if kind == "fmod":
        return rest
    overshoots = (rest != 0) & ((rest < 0) != (n < 0))
    if kind == "mod":
        return arithmetic.select(overshoots, rest + n, rest)
    quotient = t // divisor
    if dtype.kind == "unsigned":
        quotient = arithmetic.select(n < 0, -quotient, quotient)
    return quotient - overshoots.astype(dtype)


def _of_signed(kind: str, n: Tile, t: Tile) -> Tile:
    """A number that may be negative, divided or shifted by a u64."""
    if kind == "fmod":
        rest = arithmetic.apply(kind, abs(n).astype(u64), t)
        return arithmetic.select(n < 0, -rest, rest)
    # Rounding down is symmetric about -1/2, where `~` reflects.
    part = arithmetic.apply(kind, arithmetic.select(n < 0, ~n, n).astype(u64), t)
    reflects = n < 0 if kind == "shr" else (n < 0) & (t != 0)
    return arithmetic.select(reflects, t + ~part if kind == "mod" else ~part, part)
