"""Functions that work on the bits of numbers."""

from __future__ import annotations

import functools
import operator
from dataclasses import replace

from ..errors import CompileError
from ..frontend import arithmetic, gaps, shapes
from ..frontend import promotion as rules
from ..frontend.context import builder, kernel_only
from ..frontend.functions import floor, isnan, where
from ..frontend.numpy_calls import implements
from ..frontend.tiles import Operand, Tile, describe, number
from ..ir.dtypes import DType, boolean, f32, f64, tf32, u8, u32
from .data_types import finfo, mantissa_bits
from .elementwise import copysign


def _reread(t: Tile, dtype: DType) -> Tile:
    return Tile(builder().elementwise("bitcast", t._value, dtype=dtype), t._gaps)


@implements("bitcast")
def bitcast(t: Tile, dtype: DType) -> Tile:
    """The lowest bits come first, as in memory. A result lacks what any of its parts lacks."""
    if (dtype := rules.as_dtype(dtype)) is tf32:
        raise CompileError("not every bit pattern is a tf32; bitcast to f32, then use .astype")
    if dtype is boolean and t.dtype is not boolean:
        raise CompileError("not every byte is a bool; write `t != 0`")
    if dtype.bits == t.dtype.bits:
        return _reread(t, dtype)
    bits = t.astype(u8) if t.dtype is boolean else _reread(t, t.dtype._unsigned)
    if dtype.bits != bits.dtype.bits:
        bits = _resized(bits, dtype._unsigned, f"cannot bitcast {t} to {dtype}")
    return _reread(bits, dtype)


def _resized(t: Tile, dtype: DType, fault: str) -> Tile:
    old, new, last = t.dtype.bits, dtype.bits, t.ndim - 1
    if not t.shape:
        raise CompileError(f"{fault}: another width scales the last axis, so add one with t[None]")
    if t.shape[last] * old % new:
        raise CompileError(f"{fault}: the last axis must be a multiple of {new // old}")
    # An edge stays an edge, which stores and reductions take more cheaply than a mask.
    edges = [gap for gap in t._gaps if gap.is_edge and gap.axes == (last,)]
    edges = edges if t.shape[last] * old > new else []
    t = Tile(t._value, tuple(gap for gap in t._gaps if gap not in edges))
    if new < old:
        parts = [(t >> shift).astype(dtype) for shift in range(0, old, new)]
        t = Tile(shapes.stack([Tile(part._value) for part in parts], -1)._value, t._gaps)
        t = t.reshape(*t.shape[:last], -1)
    else:
        parts = [t[..., n :: new // old].astype(dtype) << n * old for n in range(new // old)]
        t = functools.reduce(operator.or_, parts)
    kind, ratio = ("mul", old // new) if new < old else ("floordiv", new // old)
    scaled = [replace(gap, value=builder().elementwise(kind, gap.value, ratio)) for gap in edges]
    return Tile(t._value, gaps.union(t._gaps, scaled))


@kernel_only
def nextafter(a: Operand, b: Operand) -> Tile:
    """The float next to `a`, on the side of `b`."""
    rules.expect_arithmetic(dtype := rules.promote([a, b]))
    dtype = dtype if dtype.is_float and dtype is not tf32 else f32
    are_numbers = rules.is_number(a) and rules.is_number(b)
    x, y = (arithmetic.astype(each, f64 if are_numbers else dtype) for each in (a, b))
    bits = _reread(x, x.dtype._unsigned)
    moved = _reread(where((x < y) == (x > 0), bits + 1, bits - 1), x.dtype)
    least = _reread(_reread(y, bits.dtype) & (1 << bits.dtype.bits - 1) | 1, x.dtype)
    result = where(isnan(x), x, where(isnan(y) | (x == y), y, where(x == 0, least, moved)))
    return number(result._value) if are_numbers and not result._gaps else result


@implements("astype")
def stochastically_rounded(t: Tile, dtype: DType, random: Tile) -> Tile:
    """`random / 2**32` of a step is added to the size of each value, which is then truncated."""
    dtype = rules.as_dtype(dtype)
    if rules.dtype_of(random) is not u32:
        raise CompileError(
            f"`random` is a u32 tile, such as tile.randint(seed, offsets), not {describe(random)}"
        )
    if not t.dtype.is_float or dtype is boolean:
        raise CompileError(
            f"only floats round at random, to floats or integers; not {t} to {dtype}"
        )
    shape = rules.broadcast_shapes(t.shape, random.shape)
    x = t.astype(f64 if f64 in (t.dtype, dtype) else f32).broadcast(shape)
    if dtype.is_integer:
        return _whole(x, random).astype(dtype)
    if dtype is x.dtype:
        return Tile(x._value, gaps.union(x._gaps, random.broadcast(shape)._gaps))

    bits, dropped = _reread(x, x.dtype._unsigned), mantissa_bits(x.dtype) - mantissa_bits(dtype)
    noise = random.astype(bits.dtype)
    noise = noise >> 32 - dropped if dropped < 32 else noise << dropped - 32
    rounded = _reread((bits + noise) >> dropped << dropped, x.dtype)
    if (tiny := finfo(dtype).smallest_normal) > finfo(x.dtype).smallest_normal:
        step = finfo(dtype).smallest_subnormal  # Under `tiny`, the steps stop shrinking.
        rounded = where(abs(x) < tiny, _whole(x * (1 / step), random) * step, rounded)
    return where(isnan(x), x, rounded).astype(dtype)


def _whole(x: Tile, random: Tile) -> Tile:
    """In integers, since the sum of a fraction and `random / 2**32` would itself be rounded."""
    whole = floor(abs(x))
    carries = ((abs(x) - whole) * 2.0**32).astype(u32) > ~random
    return copysign(where(carries, whole + 1, whole), x)
