"""NumPy's elementwise functions, beyond the standard's. A result lacks what any operand lacks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..errors import CompileError
from ..frontend import functions as fn
from ..frontend import limits, weak
from ..frontend import promotion as rules
from ..frontend.gradients import derivative, with_pullback
from ..frontend.numpy_calls import numpy_form
from ..frontend.reductions import as_floats
from ..frontend.tiles import Operand, Tile
from ..ir.dtypes import f32, f64, i32, i64, u8
from .creation import asarray
from .data_types import finfo
from .elementwise import copysign, floor_divide, in_floats, isfinite, remainder, trunc
from .manipulation import unstack


def _passing_over_nan(pick: Callable[..., Tile]) -> Callable[..., Tile]:
    @derivative(lambda y, a, b: (y == a, y != a))
    def passing(a: Any, b: Any) -> Tile:
        return fn.where(fn.isnan(a), b, fn.where(fn.isnan(b), a, pick(a, b)))

    return passing


@derivative(lambda y, x: [1 / (3 * y * y)])
def _cbrt(x: Tile) -> Tile:
    rough = fn.pow(abs(x), 1 / 3)  # A third is inexact, which one step of Newton's makes up for.
    better = rough + (abs(x) / (rough * rough) - rough) / 3
    return copysign(fn.where(isfinite(x) & (x != 0), better, rough), x)


_IN_FLOATS: dict[str, Callable[..., Tile]] = {
    "cbrt": _cbrt,
    "deg2rad": lambda x: x * (math.pi / 180),
    "degrees": lambda x: x * (180 / math.pi),
    "heaviside": lambda x, at_0: fn.where(x == 0, at_0, fn.where(fn.isnan(x), x, x > 0)),
    "rad2deg": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    "sinc": lambda x: fn.where(x == 0, 1, fn.sin(math.pi * x) / (math.pi * x)),
}
_FORMS: dict[str, Callable[..., Any]] = {
    **{name: in_floats(function) for name, function in _IN_FLOATS.items()},
    "divmod": lambda a, b: (floor_divide(a, b), remainder(a, b)),
    "fmax": _passing_over_nan(fn.maximum),
    "fmin": _passing_over_nan(fn.minimum),
    "isneginf": lambda x: fn.isinf(x) & (x < 0),
    "isposinf": lambda x: fn.isinf(x) & (x > 0),
}
for _name, _form in _FORMS.items():
    numpy_form(_name)(_form)


@derivative(lambda y, x: [1])
def _fraction(x: Tile) -> Tile:
    return copysign(fn.where(fn.isinf(x), 0, x - trunc(x)), x)


@numpy_form("modf")
def _modf(x: Tile) -> tuple[Tile, Tile]:
    return _fraction(x := x * 1.0), trunc(x)


def _in_own_floats(x: Operand) -> tuple[Tile, Callable[[Tile], Tile]]:
    """`x` in f32 or f64, and what takes a result back to its dtype."""
    rules.expect_arithmetic(dtype := rules.dtype_of(x))
    wide = as_floats(x, f64 if dtype is f64 else None)
    return wide, lambda result: result.astype(dtype if dtype.is_float else f32)


@numpy_form("ldexp")
def _ldexp(x: Operand, exponent: Operand) -> Tile:
    if not rules.dtype_of(exponent).is_integer:
        raise CompileError("the exponent of ldexp is an integer; convert it with .astype(int)")
    wide, narrowed = _in_own_floats(x)
    info = finfo(wide)
    bias = (1 << info.bits - info.nmant - 2) - 1
    rest = fn.clip(Tile(rules.index_value(exponent), rules.gaps_of(exponent)), -3 * bias, 3 * bias)
    factors = []
    for _ in range(3):
        rest -= (part := fn.clip(rest, 1 - bias, bias))
        factors.append(
            ((part + bias).astype(wide.dtype._unsigned) << info.nmant).bitcast(wide.dtype)
        )
    # With the farthest factor last, only the last product can round.
    result = narrowed(wide * factors[2] * factors[1] * factors[0])
    return weak.with_twin(result, [x], lambda twin: _ldexp(twin, exponent))


@numpy_form("frexp")
def _frexp(x: Operand) -> tuple[Tile, Tile]:
    wide, narrowed = _in_own_floats(x)
    info = finfo(wide)
    is_subnormal, half = abs(wide) < info.tiny, (1 << info.bits - info.nmant - 2) - 2
    bits = abs(fn.where(is_subnormal, wide * 2.0**64, wide)).bitcast(wide.dtype._unsigned)
    fraction = (bits & (1 << info.nmant) - 1 | half << info.nmant).bitcast(wide.dtype)
    exponent = (bits >> info.nmant).astype(i32) - half - is_subnormal.astype(i32) * 64
    is_plain = isfinite(wide) & (wide != 0)
    fraction = fn.where(is_plain, copysign(fraction, wide), wide)
    exponent = fn.where(is_plain, exponent, 0)
    fraction = with_pullback(fraction, wide, lambda g: _ldexp(g, -exponent))
    return narrowed(fraction), exponent


@numpy_form("bitwise_count")
def _bitwise_count(x: Operand) -> Tile:
    if (x := rules.as_tile(x)).dtype.is_float:
        raise CompileError(f"bitwise_count takes integers, not {x}; use .bitcast")
    if not x.dtype.is_integer:
        return x.astype(u8)
    bits = abs(x).bitcast(x.dtype._unsigned)
    ones = bits.dtype.limits[1]
    bits -= bits >> 1 & ones // 3  # Each pair of bits holds its count, then each four, each byte.
    bits = (bits & ones // 5) + (bits >> 2 & ones // 5)
    bits = bits + (bits >> 4) & ones // 17
    return (bits * (ones // 255) >> bits.dtype.bits - 8).astype(u8)


@numpy_form("polyval")
def _polyval(p: Any, x: Any) -> Any:
    x, coefficients = asarray(x) if isinstance(x, tuple) else x, p
    if not isinstance(p, tuple):
        coefficients = unstack(p)
    limits.spend(len(coefficients))
    result = fn.where(True, False, x)
    for coefficient in coefficients:
        result = result * x + coefficient
    return result


@numpy_form("select")
def _select(condlist: tuple[Tile, ...], choicelist: tuple[Any, ...], default: Any = 0) -> Any:
    if not condlist or len(condlist) != len(choicelist):
        raise CompileError("np.select takes some conditions, and a choice for each")
    for condition, choice in reversed(list(zip(condlist, choicelist))):
        default = fn.where(condition, choice, default)
    return default


@numpy_form("unravel_index")
def _unravel_index(indices: Any, shape: Any) -> tuple[Any, ...]:
    rest, places = indices if rules.is_number(indices) else asarray(indices, i64), []
    for size in reversed(shape[1:] if isinstance(shape, tuple) else ()):
        places.append(rest % size)
        rest //= size
    return rest, *places[::-1]
