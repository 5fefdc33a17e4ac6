"""Host functions for the kernels of `gradients`."""

from typing import TypeAlias

import tiledsl as tile

from .. import gradients as kernels
from .._private import planned
from .arguments import check, check_broadcasts, common_shape, output, outputs
from .arrays import Array, empty, with_new_axes
from .elementwise import as_bounds
from .launch import over_positions
from .promotion import NUMBERS, REALS, promoted
from .reductions import sum_into

Pair: TypeAlias = tuple[Array, Array]


def _from_dy(kernel: tile.Kernel, out: Pair | None, dy: Array, *others: Array) -> Pair:
    dtype = check("dy", dy, REALS)
    da, db = outputs(out, dy, (dy.shape, dtype), (dy.shape, dtype))
    over_positions(kernel, [da, db], [dy, *others])
    return da, db


def _from_operands(kernel: tile.Kernel, out: Pair | None, dy: Array, a: Array, b: Array) -> Pair:
    """Each gradient is summed over the axes along which its operand was broadcast."""
    a_dtype, b_dtype = check("a", a, REALS), check("b", b, REALS)
    shape = common_shape(a=a.shape, b=b.shape)
    wide = promoted(check("dy", dy, REALS, shape), a_dtype, b_dtype, tile.f32)
    da, db = outputs(out, dy, (a.shape, a_dtype), (b.shape, b_dtype))
    terms = [each if each.shape == shape else empty(dy, shape, wide) for each in (da, db)]
    over_positions(kernel, terms, [dy, a, b])
    for gradient, term in zip((da, db), terms):
        if term is not gradient:
            sum_into(with_new_axes(gradient, tuple(range(len(shape) - gradient.ndim))), term)
    return da, db


@planned
def sub_backward(dy: Array, *, out: Pair | None = None) -> Pair:
    """The gradients of `a - b`, in the shape of `dy`."""
    return _from_dy(kernels.sub_backward, out, dy)


@planned
def sum2_backward(dy: Array, *, out: Pair | None = None) -> Pair:
    """The gradients of `a + b`, in the shape of `dy`."""
    return _from_dy(kernels.sum2_backward, out, dy)


@planned
def mean2_backward(dy: Array, *, out: Pair | None = None) -> Pair:
    """The gradients of `(a + b) / 2`, in the shape of `dy`."""
    return _from_dy(kernels.mean2_backward, out, dy)


@planned
def mul_backward(dy: Array, a: Array, b: Array, *, out: Pair | None = None) -> Pair:
    """The gradients of `a * b`, in the shapes of `a` and `b`."""
    return _from_operands(kernels.mul_backward, out, dy, a, b)


@planned
def div_backward(dy: Array, a: Array, b: Array, *, out: Pair | None = None) -> Pair:
    """The gradients of `a / b`, in the shapes of `a` and `b`."""
    return _from_operands(kernels.div_backward, out, dy, a, b)


@planned
def pow_backward(dy: Array, a: Array, b: Array, *, out: Pair | None = None) -> Pair:
    """The gradients of `a ** b`, in the shapes of `a` and `b`."""
    return _from_operands(kernels.pow_backward, out, dy, a, b)


@planned
def minimum_backward(dy: Array, a: Array, b: Array, *, out: Pair | None = None) -> Pair:
    """The gradients of `minimum(a, b)`, in the shapes of `a` and `b`."""
    return _from_operands(kernels.minimum_backward, out, dy, a, b)


@planned
def maximum_backward(dy: Array, a: Array, b: Array, *, out: Pair | None = None) -> Pair:
    """The gradients of `maximum(a, b)`, in the shapes of `a` and `b`."""
    return _from_operands(kernels.maximum_backward, out, dy, a, b)


@planned
def where_backward(dy: Array, condition: Array, *, out: Pair | None = None) -> Pair:
    """The gradients of `where(condition, a, b)`, in the shape of `dy`."""
    check("dy", dy, REALS)
    check("condition", condition, NUMBERS)
    check_broadcasts("condition", condition, dy.shape)
    return _from_dy(kernels.where_backward, out, dy, condition)


@planned
def clip_backward(
    dy: Array,
    x: Array,
    low: float | None = None,
    high: float | None = None,
    *,
    out: Array | None = None,
) -> Array:
    """The gradient of `clip(x, low, high)`: `dy` from bound to bound, both included."""
    dtype = check("x", x, REALS)
    check("dy", dy, REALS, x.shape)
    out = output(out, dy, x.shape, dtype)
    over_positions(kernels.clip_backward, [out], [dy, x], *as_bounds(low, high))
    return out
