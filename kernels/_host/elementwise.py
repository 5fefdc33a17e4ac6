"""Host functions for the kernels of `elementwise`."""

import math

import tiledsl as tile

from .. import elementwise as kernels
from .._private import planned
from .arguments import FLOATS, as_float, check, common_dtype, common_shape, output
from .arrays import Array
from .launch import elementwise, over_positions

CONDITIONS = tile.bool, *FLOATS


@planned
def add(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """`a + b`."""
    return elementwise(kernels.add, out, a=a, b=b)


@planned
def sub(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """`a - b`."""
    return elementwise(kernels.sub, out, a=a, b=b)


@planned
def mul(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """`a * b`."""
    return elementwise(kernels.mul, out, a=a, b=b)


@planned
def div(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """`a / b`."""
    return elementwise(kernels.div, out, a=a, b=b)


@planned
def pow(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """`a ** b`."""
    return elementwise(kernels.pow, out, a=a, b=b)


@planned
def fmod(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """The remainder of `a / b`, with the sign of `a`."""
    return elementwise(kernels.fmod, out, a=a, b=b)


@planned
def minimum(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """The lesser of `a` and `b`, or NaN if either is."""
    return elementwise(kernels.minimum, out, a=a, b=b)


@planned
def maximum(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """The greater of `a` and `b`, or NaN if either is."""
    return elementwise(kernels.maximum, out, a=a, b=b)


@planned
def sum2(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """`a + b`."""
    return elementwise(kernels.sum2, out, a=a, b=b)


@planned
def mean2(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """`(a + b) / 2`."""
    return elementwise(kernels.mean2, out, a=a, b=b)


def _compare(kernel: tile.Kernel, a: Array, b: Array, out: Array | None) -> Array:
    common_dtype(a=a, b=b)
    out = output(out, a, common_shape(a=a.shape, b=b.shape), *CONDITIONS)
    over_positions(kernel, [out], [a, b])
    return out


@planned
def equal(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """`a == b`, as bools, or as 0 and 1 in a float `out`."""
    return _compare(kernels.equal, a, b, out)


@planned
def greater(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """`a > b`, as bools, or as 0 and 1 in a float `out`."""
    return _compare(kernels.greater, a, b, out)


@planned
def greater_equal(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """`a >= b`, as bools, or as 0 and 1 in a float `out`."""
    return _compare(kernels.greater_equal, a, b, out)


@planned
def less(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """`a < b`, as bools, or as 0 and 1 in a float `out`."""
    return _compare(kernels.less, a, b, out)


@planned
def less_equal(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """`a <= b`, as bools, or as 0 and 1 in a float `out`."""
    return _compare(kernels.less_equal, a, b, out)


@planned
def where(condition: Array, a: Array, b: Array, *, out: Array | None = None) -> Array:
    """`a` where `condition` is true or not zero, and `b` elsewhere."""
    check("condition", condition, CONDITIONS)
    dtype = common_dtype(a=a, b=b)
    shape = common_shape(condition=condition.shape, a=a.shape, b=b.shape)
    out = output(out, condition, shape, dtype)
    over_positions(kernels.where, [out], [condition, a, b])
    return out


def as_bounds(low: float | None, high: float | None) -> tuple[float, float]:
    return (
        -math.inf if low is None else as_float("low", low),
        math.inf if high is None else as_float("high", high),
    )


@planned
def clip(
    x: Array, low: float | None = None, high: float | None = None, *, out: Array | None = None
) -> Array:
    """`x` raised to `low` and then lowered to `high`. A bound of None does nothing."""
    return elementwise(kernels.clip, out, *as_bounds(low, high), x=x)
