"""Host functions for the kernels of `normalization`. They work along the last axis."""

from collections.abc import Sequence

import tiledsl as tile

from .. import normalization as kernels
from .._private import backward_of, planned
from .._tiling.pieces import for_rows
from .arguments import as_float, check, check_rank, output, outputs
from .arrays import Array, empty
from .launch import matrix_shape, over_positions, reshaped, writing_as

_LAYER_NORM_BACKWARD = backward_of(kernels.layer_norm, 0, 1, 2)
_RMS_NORM_BACKWARD = backward_of(kernels.rms_norm, 0, 2)


def _check_rows(name: str, x: Array, **vectors: Array | None) -> tile.DType:
    dtype = check(name, x)
    check_rank(name, x, 1)
    for vector_name, vector in vectors.items():
        if vector is not None:
            check(vector_name, vector, shape=x.shape[-1:])
    return dtype


@planned
def softmax(x: Array, *, out: Array | None = None) -> Array:
    """`exp(x) / sum(exp(x))`."""
    dtype = _check_rows("x", x)
    out, shape = output(out, x, x.shape, dtype), matrix_shape(x)
    piece, chunk = for_rows(shape)
    with writing_as(out, shape) as rows:
        if chunk is None:
            kernels.softmax(tile.partition(rows, piece), reshaped(x, shape))
        else:
            kernels.online_softmax(tile.partition(rows, piece), reshaped(x, shape), chunk)
    return out


@planned
def softmax_backward(dy: Array, y: Array, *, out: Array | None = None) -> Array:
    """The gradient of `x`, where `y` is `softmax(x)`."""
    dtype = _check_rows("y", y)
    check("dy", dy, shape=y.shape)
    out = output(out, dy, y.shape, dtype)
    return _over_rows(kernels.softmax_backward, out, [dy, y], held=2)


def _over_rows(
    kernel: tile.Kernel, out: Array, inputs: Sequence[Array | None], *others: object, held: int = 1
) -> Array:
    """Launch `kernel(out, *inputs, *others, chunk)`, with `out` and the inputs as matrices."""
    shape = matrix_shape(out)
    piece, chunk = for_rows(shape, held)
    matrices = [None if array is None else reshaped(array, shape) for array in inputs]
    with writing_as(out, shape) as rows:
        kernel(tile.partition(rows, piece), *matrices, *others, chunk)
    return out


@planned
def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    out: Array | None = None,
) -> Array:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`."""
    dtype = _check_rows("x", x, weight=weight, bias=bias)
    out = output(out, x, x.shape, dtype)
    return _over_rows(kernels.layer_norm, out, [x], weight, bias, as_float("eps", eps))


@planned
def rms_norm(
    x: Array, weight: Array | None = None, eps: float = 1e-5, *, out: Array | None = None
) -> Array:
    """`x / sqrt(mean(x * x) + eps) * weight`."""
    return _rms_norm(x, None, weight, eps, out)


@planned
def residual_rms_norm(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    eps: float = 1e-5,
    *,
    out: Array | None = None,
) -> Array:
    """`rms_norm(x + residual, weight, eps)`, with the sum kept in f32."""
    check("x", x)
    check("residual", residual, shape=x.shape)
    return _rms_norm(x, residual, weight, eps, out)


def _rms_norm(
    x: Array, residual: Array | None, weight: Array | None, eps: float, out: Array | None
) -> Array:
    dtype = _check_rows("x", x, weight=weight)
    out = output(out, x, x.shape, dtype)
    return _over_rows(kernels.rms_norm, out, [x, residual], weight, as_float("eps", eps))


@planned
def layer_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None = None,
    eps: float = 1e-5,
    *,
    out: Sequence[Array] | None = None,
) -> tuple[Array, ...]:
    """`(dx, dweight, dbias)`. The last two have the dtype of `weight`, or else of `x`."""
    return _norm_backward(dy, x, weight, eps, out, centred=True)


@planned
def rms_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None = None,
    eps: float = 1e-5,
    *,
    out: Sequence[Array] | None = None,
) -> tuple[Array, ...]:
    """`(dx, dweight)`. `dweight` has the dtype of `weight`, or else of `x`."""
    return _norm_backward(dy, x, weight, eps, out, centred=False)


@tile.entry
def _ones(out: tile.Out) -> None:
    out.store(1)


def _norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None,
    eps: float,
    out: Sequence[Array] | None,
    centred: bool,
) -> tuple[Array, ...]:
    dtype, eps = _check_rows("x", x, weight=weight), as_float("eps", eps)
    check("dy", dy, shape=x.shape)
    vector = x.shape[-1:], dtype if weight is None else check("weight", weight)
    dx, *vectors = outputs(out, dy, (x.shape, dtype), *[vector] * (2 if centred else 1), dy=dy, x=x)
    if not x.shape[-1]:
        return dx, *vectors
    if weight is None:
        over_positions(_ones, [weight := empty(dy, *vector)], [])
    shape = matrix_shape(x)
    dy, x, (piece, chunk) = reshaped(dy, shape), reshaped(x, shape), for_rows(shape, held=2)
    # Nothing reads the bias, so the weight can stand in for it.
    inputs = (x, weight, weight) if centred else (x, None, weight)
    with writing_as(dx, shape) as rows:
        backward = _LAYER_NORM_BACKWARD if centred else _RMS_NORM_BACKWARD
        backward(tile.partition(rows, piece), *vectors, dy, *inputs, eps, chunk)
    return dx, *vectors
