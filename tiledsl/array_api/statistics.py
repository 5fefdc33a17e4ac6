"""Functions along an axis. Like the reductions that they are made of, they skip gaps."""

from __future__ import annotations

from ..errors import CompileError
from ..frontend import functions as fn
from ..frontend import limits, reductions, shapes, weak
from ..frontend import promotion as rules
from ..frontend.context import kernel_only
from ..frontend.reductions import Axes
from ..frontend.tiles import Operand, Tile
from ..ir.dtypes import boolean, f32, f64, i32, i64
from .elementwise import isfinite, square


def _floats(t: Operand) -> Tile:
    t = rules.as_tile(t)
    return t.astype(f64 if t.dtype is f64 else f32)


@kernel_only
@weak.preserved
def var(
    t: Operand, axis: Axes = None, *, ddof: float = 0, correction: float = 0, keepdims: bool = False
) -> Tile:
    """The variance, over a count less `ddof`, which the array API calls `correction`."""
    if ddof and correction:
        raise CompileError("ddof and correction are the same thing; give only one")
    t = _floats(t)
    squares = square(t - reductions.mean(t, axis, keepdims=True))
    if not ddof and not correction:
        return reductions.mean(squares, axis, keepdims)
    count = reductions.sum(Tile(shapes.ones(t.shape, i32)._value, t._gaps), axis, keepdims)
    divisor = fn.maximum(count.astype(t.dtype) - (ddof or correction), 0)
    return reductions.sum(squares, axis, keepdims) / divisor


@kernel_only
def std(
    t: Operand, axis: Axes = None, *, ddof: float = 0, correction: float = 0, keepdims: bool = False
) -> Tile:
    """The square root of `var`."""
    return fn.sqrt(var(t, axis, ddof=ddof, correction=correction, keepdims=keepdims))


@kernel_only
def count_nonzero(t: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """How many values are not zero, as i64."""
    return reductions.sum(rules.as_tile(t).astype(boolean), axis, keepdims).astype(i64)


@kernel_only
@weak.preserved
def logsumexp(t: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """log(sum(exp(t))), with no overflow on the way. It has the dtype of `mean`."""
    t = _floats(t)
    peak = reductions.max(t, axis, keepdims=True)
    peak = fn.where(isfinite(peak), peak, 0)
    total = reductions.sum(fn.exp(t - peak), axis, keepdims)
    return fn.log(total) + peak.reshape(total.shape)


@kernel_only
@weak.preserved
def softmax(t: Operand, axis: Axes = -1) -> Tile:
    """exp(t) over its sum along an axis. Narrow floats are worked in f32, and rounded once."""
    dtype, wide = rules.as_tile(t).dtype, _floats(t)
    powers = fn.exp(wide - reductions.max(wide, axis, keepdims=True))
    result = powers / reductions.sum(powers, axis, keepdims=True)
    return result.astype(dtype) if dtype.is_float and dtype.bits == 16 else result


@kernel_only
def diff(t: Tile, n: int = 1, axis: int = -1) -> Tile:
    """Each position less the one before it, `n` times over. Missing where either is."""
    t = rules.as_tile(t)
    axis = rules.as_axis(axis, t.ndim)
    if not 0 <= rules.constant_ints((n,), "the order of diff")[0] < t.shape[axis]:
        raise CompileError(f"cannot take {n} differences of {t.shape[axis]} positions")
    limits.spend(n)
    for _ in range(n):
        places = range(t.shape[axis])
        later, earlier = shapes.take(t, axis, places[1:]), shapes.take(t, axis, places[:-1])
        t = later != earlier if t.dtype is boolean else later - earlier
    return t
