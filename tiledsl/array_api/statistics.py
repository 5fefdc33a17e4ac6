"""Functions along an axis. Like the reductions that they are made of, they skip gaps."""

from __future__ import annotations

from collections.abc import Callable

from ..errors import CompileError
from ..frontend import functions as fn
from ..frontend import gaps, limits, reductions, shapes, weak
from ..frontend import promotion as rules
from ..frontend.context import kernel_only
from ..frontend.gradients import derivative
from ..frontend.reductions import Axes, as_floats, converted
from ..frontend.tiles import Operand, Tile
from ..ir.dtypes import DType, boolean, i32, i64
from ..ir.types import resized
from .elementwise import isfinite, square


@derivative(lambda y, x: [fn.where(y == 0, 0, 0.5 / y)])
def root_of_squares(x: Tile) -> Tile:
    """As for `abs`, its gradient at 0 is 0."""
    return fn.sqrt(x)


def count_present(t: Tile, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    return reductions.sum(Tile(shapes.ones(t.shape, i32)._value, t._gaps), axis, keepdims)


@kernel_only
@weak.preserved
def var(
    t: Operand,
    axis: Axes = None,
    *,
    dtype: DType | None = None,
    ddof: float = 0,
    correction: float = 0,
    keepdims: bool = False,
) -> Tile:
    """The variance, over a count less `ddof`, which the array API calls `correction`."""
    if ddof and correction:
        raise CompileError("ddof and correction are the same thing; give only one")
    t = as_floats(t, dtype)
    squares = square(t - reductions.mean(t, axis, keepdims=True))
    if not ddof and not correction:
        return converted(reductions.mean(squares, axis, keepdims), dtype)
    count = count_present(t, axis, keepdims=keepdims)
    divisor = fn.maximum(count.astype(t.dtype) - (ddof or correction), 0)
    return converted(reductions.sum(squares, axis, keepdims) / divisor, dtype)


@kernel_only
def std(
    t: Operand,
    axis: Axes = None,
    *,
    dtype: DType | None = None,
    ddof: float = 0,
    correction: float = 0,
    keepdims: bool = False,
) -> Tile:
    """The square root of `var`."""
    t = t if dtype is None else as_floats(t, dtype)  # In a narrow dtype, `var` may overflow.
    variance = var(t, axis, ddof=ddof, correction=correction, keepdims=keepdims)
    return converted(root_of_squares(variance), dtype)


@kernel_only
def count_nonzero(t: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """How many values are not zero, as i64."""
    return reductions.sum(rules.as_tile(t).astype(boolean), axis, keepdims).astype(i64)


@kernel_only
@weak.preserved
def logsumexp(t: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """log(sum(exp(t))), with no overflow on the way. It has the dtype of `mean`."""
    t = as_floats(t)
    peak = reductions.max(t, axis, keepdims=True)
    peak = fn.where(isfinite(peak), peak, 0)
    total = reductions.sum(fn.exp(t - peak), axis, keepdims)
    return fn.log(total) + peak.reshape(total.shape)


@kernel_only
@weak.preserved
def softmax(t: Operand, axis: Axes = -1) -> Tile:
    """exp(t) over its sum along an axis. Narrow floats are worked in f32, and rounded once."""
    dtype, wide = rules.as_tile(t).dtype, as_floats(t)
    powers = fn.exp(wide - reductions.max(wide, axis, keepdims=True))
    result = powers / reductions.sum(powers, axis, keepdims=True)
    return result.astype(dtype) if dtype.is_float and dtype.bits == 16 else result


def _slab(t: Tile, axis: int, value: Operand) -> Tile:
    """`value` at one more position along `axis`. It lacks the rows that `t` lacks."""
    value = rules.as_scalar(value, "a value to put beside a tile")
    slab = shapes.full(resized(t.shape, axis, 1), value, rules.promote([t, value]))
    along = gaps.crossing(t._gaps, [axis])
    slab = Tile(slab._value, tuple(gap for gap in t._gaps if gap not in along))
    return weak.with_twin(slab, [t, value], lambda wide, new: _slab(wide, axis, new))


def _cumulative(
    function: Callable[..., Tile],
    t: Tile,
    axis: int | None,
    dtype: DType | None,
    initial: int | None,
) -> Tile:
    if axis is None and len(rules.shape_of(t)) > 1:
        raise CompileError(f"{t} has several axes; name one")
    result = function(t, axis, dtype=dtype)
    if initial is None:
        return result
    axis = rules.as_axis(axis or 0, result.ndim)
    return shapes.cat((_slab(result, axis, bool(initial)), result), axis)


@kernel_only
@weak.preserved
def cumulative_sum(
    t: Tile, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Tile:
    """`cumsum`, with a 0 before it if `include_initial`."""
    return _cumulative(reductions.cumsum, t, axis, dtype, 0 if include_initial else None)


@kernel_only
@weak.preserved
def cumulative_prod(
    t: Tile, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Tile:
    """`cumprod`, with a 1 before it if `include_initial`."""
    return _cumulative(reductions.cumprod, t, axis, dtype, 1 if include_initial else None)


@kernel_only
def diff(
    t: Tile,
    n: int = 1,
    axis: int = -1,
    prepend: Operand | None = None,
    append: Operand | None = None,
) -> Tile:
    """Each position less the one before it, `n` times over. Missing where either is."""
    t = rules.as_tile(t)
    axis = rules.as_axis(axis, t.ndim)
    parts = [part for part in (prepend, t, append) if part is not None and (n or part is t)]
    t = shapes.cat([p if rules.shape_of(p) else _slab(t, axis, p) for p in parts], axis)  # type: ignore[misc]
    if not 0 <= rules.constant_ints((n,), "the order of diff")[0] < t.shape[axis]:
        raise CompileError(f"cannot take {n} differences of {t.shape[axis]} positions")
    limits.spend(n)
    for _ in range(n):
        places = range(t.shape[axis])
        later, earlier = shapes.take(t, axis, places[1:]), shapes.take(t, axis, places[:-1])
        t = later != earlier if t.dtype is boolean else later - earlier
    return t
