"""Operators and conversions: promotion, broadcasting and the joining of gaps."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ..errors import CompileError
from ..ir.core import Constant, Value
from ..ir.dtypes import DType, boolean, f32, f64, i64, tf32, u64
from ..ir.ops.elementwise import ARITHMETIC
from ..ir.types import TileType
from . import gaps, gradients, integers, weak
from . import promotion as rules
from .context import builder, trace
from .tiles import Tile, number

_ON_BOOL_TILES = {"add": "or", "mul": "and"}
_SYMBOLS = {"shl": "<<", "shr": ">>", "and": "&", "or": "|", "xor": "^", "not": "~", "neg": "-"}


_NEGATIVE_EXPONENT = "an integer's exponent must be 0 or more; convert the base to a float"


def binary(kind: str, a: Any, b: Any) -> Tile:
    if kind == "pow":
        return power(a, b)
    is_short_shift = kind == "shl" and type(b) is int and 0 <= b < 32
    if is_short_shift and rules.is_number(a) and rules.dtype_of(a) is i64:
        return apply("mul", a, 1 << b)  # Facts follow a product.
    if kind in ("floordiv", "mod") and rules.promote([a, b]).is_float:
        return _float_mod(a, b) if kind == "mod" else _divmod_part(a, b, 0)
    return apply(kind, a, b)


def _divmod_part(a: Any, b: Any, part: int) -> Tile:
    result = _float_divmod(a, b)[part]
    return weak.with_twin(result, [a, b], lambda *wide: _float_divmod(*wide)[part])


def _float_mod(a: Any, b: Any) -> Tile:
    differentiable = gradients.derivative(lambda y, a, b: (1, -(a // b)))
    return differentiable(lambda a, b: _divmod_part(a, b, 1))(a, b)


def apply(kind: str, *operands: Any) -> Tile:
    row, dtype = ARITHMETIC[kind], rules.promote(operands)
    numbers = all(map(rules.is_number, operands))
    for operand in operands:
        rules.expect_arithmetic(rules.dtype_of(operand))
    if dtype is tf32:
        dtype = f32
    elif row.kinds == ("float",) and not dtype.is_float:
        dtype = f64 if numbers else f32
    elif dtype is boolean and numbers and (kind == "not" or "bool" not in row.kinds):
        dtype = i64
    elif dtype is boolean and kind in _ON_BOOL_TILES:
        return apply(_ON_BOOL_TILES[kind], *operands)
    if dtype.kind not in row.kinds:
        name = _SYMBOLS.get(kind, kind)
        raise CompileError(f"`{name}` does not take {dtype} values; convert them with .astype")
    if dtype.is_integer and len(operands) == 2 and not numbers:
        exact = integers.exactly(kind, operands[0], operands[1], dtype)
        if exact is not None:
            return exact
    working = _working_dtype(dtype, operands, row.compares)
    values = [rules.coerce(operand, working) for operand in operands]
    result = combine(kind, values, operands, boolean if row.compares else dtype, numbers)
    return result if numbers else weak.with_twin(result, operands, functools.partial(apply, kind))


def _working_dtype(dtype: DType, operands: Sequence[Any], compares: bool) -> DType:
    """A Python number that `dtype` may not hold is met in a wider type, where that matters."""

    def held(operand: Any) -> bool:
        if isinstance(operand, Tile):
            return not operand._is_number
        if dtype.is_float:
            return bool(Constant(operand, dtype).number == operand)
        return rules.fits(operand, dtype)

    numbers = [operand for operand in operands if rules.is_number(operand)]
    has_integers = any(not rules.is_number(o) and not o.dtype.is_float for o in operands)
    if compares and dtype is f32 and numbers and has_integers:
        # f32 would round both the Python float and integers past 2^24.
        return f32 if held(numbers[0]) and abs(numbers[0]) < 1 << 24 else f64
    if dtype is boolean or all(map(held, operands)):
        return dtype
    if dtype.is_float:
        return f32 if dtype.bits < 32 else dtype
    return i64 if compares and dtype is not u64 else dtype


def combine(
    kind: str,
    values: Sequence[Value],
    operands: Sequence[Any],
    dtype: DType,
    numbers: bool,
    **attributes: Any,
) -> Tile:
    build = builder()
    shape = rules.broadcast_shapes(*(value.shape for value in values))
    aligned = [build.broadcast(value, shape) if value.shape else value for value in values]
    if kind == "inline_ptx":
        result = build.value(kind, aligned, TileType(dtype, shape), **attributes)
    else:
        result = build.cast(build.elementwise(kind, *aligned), dtype)
    missing = gaps.union(
        *(gaps.widened(rules.gaps_of(o), v.rank, len(shape)) for o, v in zip(operands, values))
    )
    if numbers and not missing:
        return number(result)  # type: ignore[no-any-return]
    return Tile(result, missing)


def select(condition: Any, a: Any, b: Any) -> Tile:
    spreads = bool(rules.shape_of(condition))
    dtype = rules.promote([a, b], as_tile=spreads)
    values = [rules.coerce(condition, boolean), rules.coerce(a, dtype), rules.coerce(b, dtype)]
    numbers = not spreads and rules.is_number(a) and rules.is_number(b)
    result = combine("select", values, [condition, a, b], dtype, numbers)
    if numbers:
        return result
    return weak.with_twin(result, [a, b], functools.partial(select, condition))


def _float_divmod(a: Any, b: Any) -> tuple[Tile, Tile]:
    """Python's floored quotient and remainder, from the exact truncated remainder."""
    dtype = rules.promote([a, b])
    if dtype.bits == 16:
        promoted = (o if rules.is_number(o) else astype(o, dtype) for o in (a, b))
        quotient, remainder = _float_divmod(*(astype(operand, f32) for operand in promoted))
        return astype(quotient, dtype), astype(remainder, dtype)
    truncated, plain = apply("fmod", a, b), apply("div", a, b)
    overshoots = (truncated != 0) & ((truncated < 0) != (b < 0))
    remainder = apply("copysign", select(overshoots, truncated + b, truncated), b)
    whole = apply("round", (a - truncated) / b - select(overshoots, 1, 0))
    return select(b == 0, plain, select(whole == 0, apply("copysign", 0, plain), whole)), remainder


def _integer_power(base: Any, exponent: Tile, dtype: DType) -> Tile:
    """By squaring. A tile with a negative exponent gives the true power, truncated."""
    if dtype is boolean:
        raise CompileError("`**` does not take bool values; convert them with .astype")
    if exponent._is_number:
        trace().check(rules.coerce(exponent >= 0, boolean), [_NEGATIVE_EXPONENT], always=False)
    exponent = astype(exponent, dtype if exponent.dtype is boolean else exponent.dtype)
    factor, result = astype(base, dtype), astype(1, dtype)
    # The power of an even base has wrapped to 0 once the exponent reaches 64.
    is_even = isinstance(base, int) and base % 2 == 0
    vanishes = exponent >> 6 != 0 if is_even else (exponent < 0) & (abs(factor) != 1)
    for bit in range(6 if is_even else exponent.dtype.bits):
        result, factor = select(exponent >> bit & 1, result * factor, result), factor * factor
    return select(vanishes, 0, result)


def power(base: Any, exponent: Any) -> Tile:
    dtype = rules.promote([base, exponent])
    if not isinstance(base, Tile) and not isinstance(exponent, Tile):
        return base**exponent  # type: ignore[no-any-return]
    if dtype.is_float:
        if not isinstance(exponent, Tile) and exponent == 2:
            if base._is_number:
                return apply("mul", base * type(exponent)(1), base)
            factor = astype(base, dtype)
            return weak.with_twin(factor * factor, [base], lambda wide: wide * wide)
        return apply("pow", base, exponent)
    if isinstance(exponent, Tile):
        raised = _integer_power(base, exponent, dtype)
        is_number = rules.is_number(base) and exponent._is_number
        return Tile(raised._value, raised._gaps, is_number=is_number)
    if exponent < 0:
        raise CompileError(_NEGATIVE_EXPONENT)
    result: Tile = base * 0 + 1
    for bit in f"{exponent:b}":
        result = result * result * base if bit == "1" else result * result
    return result


def astype(operand: Any, dtype: DType) -> Tile:
    return Tile(rules.coerce(operand, rules.as_dtype(dtype)), rules.gaps_of(operand))


def filler(value: Any, dtype: DType) -> Value:
    """The scalar that stands in gaps of a tile of `dtype`."""
    rules.as_scalar(value, "the value for missing positions")
    if isinstance(value, Tile) or Constant(value, dtype).number != value:
        rules.expect_convertible(value, dtype, "pad with")
    return rules.coerce(value, dtype)


def fill(tile: Tile, value: Any) -> Tile:
    result = gaps.filled(tile._value, tile._gaps, filler(value, tile.dtype))
    filled = Tile(result, is_number=tile._is_number)
    return weak.with_twin(filled, [tile, value], fill)
