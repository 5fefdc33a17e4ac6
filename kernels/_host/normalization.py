"""Host functions for the kernels of `normalization`. They work along the last axis."""

from collections.abc import Sequence

import tiledsl as tile

from .. import normalization as kernels
from .._private import backward_of, planned
from .._tiling.pieces import along, for_rows
from .arguments import as_float, check, check_rank, output, outputs
from .arrays import Array, dense_like, empty
from .launch import full, matrix_shape, reshaped, writing_as
from .promotion import promoted

_LONGEST_DERIVED = 16384
"""Of a layer norm's rows. Over a cluster, its derived gradient is the slower."""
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
    dtype = check("x", x)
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
    dtype = check("y", y)
    check("dy", dy, shape=y.shape)
    out = output(out, dy, y.shape, dtype)
    return _over_rows(kernels.softmax_backward, out, [dy, y], held=2)


def _over_rows(
    kernel: tile.Kernel,
    out: Array,
    inputs: Sequence[Array | None],
    *others: object,
    held: int = 1,
    last: tuple[object, ...] = (),
) -> Array:
    """Launch `kernel(out, *inputs, *others, chunk, *last)`, with `out` and inputs as matrices."""
    shape = matrix_shape(out)
    piece, chunk = for_rows(shape, held)
    matrices = [None if array is None else reshaped(array, shape) for array in inputs]
    with writing_as(out, shape) as rows:
        kernel(tile.partition(rows, piece), *matrices, *others, chunk, *last)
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
    x: Array,
    weight: Array | None = None,
    eps: float = 1e-5,
    *,
    offset: float = 0.0,
    out: Array | None = None,
) -> Array:
    """`x / sqrt(mean(x * x) + eps) * (weight + offset)`."""
    return _rms_norm(x, None, weight, eps, as_float("offset", offset), out)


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
    return _rms_norm(x, residual, weight, eps, 0.0, out)


def _rms_norm(
    x: Array,
    residual: Array | None,
    weight: Array | None,
    eps: float,
    offset: float,
    out: Array | None,
) -> Array:
    dtype = _check_rows("x", x, weight=weight)
    out, eps = output(out, x, x.shape, dtype), as_float("eps", eps)
    return _over_rows(kernels.rms_norm, out, [x, residual], weight, eps, last=(offset,))


@planned
def add_rms_norm(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    eps: float = 1e-5,
    *,
    offset: float = 0.0,
    out: Sequence[Array] | None = None,
) -> tuple[Array, ...]:
    """`(rms_norm(total, weight, eps, offset=offset), total)`, where `total` is `x + residual`."""
    _check_rows("x", x, weight=weight)
    check("residual", residual, shape=x.shape)
    eps, offset = as_float("eps", eps), as_float("offset", offset)
    form, shape = (x.shape, promoted(check("x", x), check("residual", residual))), matrix_shape(x)
    y, total = outputs(out, x, form, form, x=x, residual=residual)
    with writing_as(total, shape) as rows:
        last = offset, tile.partition(rows, for_rows(shape)[0])
        _over_rows(kernels.rms_norm, y, [x, residual], weight, eps, last=last)
    return y, total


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
    offset: float = 0.0,
    skip: Array | None = None,
    out: Sequence[Array] | None = None,
) -> tuple[Array, ...]:
    """`(dx + skip, dweight)`. `dweight` has the dtype of `weight`, or else of `x`."""
    return _norm_backward(dy, x, weight, eps, out, False, as_float("offset", offset), skip)


def _norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None,
    eps: float,
    out: Sequence[Array] | None,
    centred: bool,
    offset: float = 0.0,
    skip: Array | None = None,
) -> tuple[Array, ...]:
    dtype, eps = _check_rows("x", x, weight=weight), as_float("eps", eps)
    check("dy", dy, shape=x.shape)
    if skip is not None:
        check("skip", skip, shape=x.shape)
    vector = x.shape[-1:], dtype if weight is None else check("weight", weight)
    dx, *vectors = outputs(out, dy, (x.shape, dtype), *[vector] * (2 if centred else 1), dy=dy, x=x)
    if not x.shape[-1]:
        return dx, *vectors
    if weight is None:
        weight = full(dy, *vector, 1)
    shape = matrix_shape(x)
    dy, x, (piece, chunk) = reshaped(dy, shape), reshaped(x, shape), for_rows(shape, held=2)
    with writing_as(dx, shape) as rows:
        gradients = tile.partition(rows, piece), *vectors
        if centred and shape[1] > _LONGEST_DERIVED:
            moments = tuple(empty(dy, (shape[0], 1), tile.f32) for _ in range(3))
            columns = tuple(tile.partition(each, (piece[0], 1)) for each in moments)
            kernels.long_layer_norm_backward(gradients[0], columns, dy, x, weight, eps, chunk)
            part, _ = along(shape, 0)
            grid = tuple(map(tile.cdiv, shape, part))
            kernels.long_layer_norm_sums[grid](*vectors, moments, dy, x, part)
        elif centred:  # Nothing reads the bias, so the weight can stand in for it.
            _LAYER_NORM_BACKWARD(*gradients, dy, x, weight, weight, eps, chunk)
        elif skip is None:
            _RMS_NORM_BACKWARD(*gradients, dy, x, None, weight, eps, chunk, offset, None)
        else:  # With no residual, the kernel's `total` is a copy of `x`, whose cotangent is `skip`.
            both, total = (dy, reshaped(skip, shape)), tile.partition(dense_like(x), piece)
            _RMS_NORM_BACKWARD(*gradients, both, x, None, weight, eps, chunk, offset, total)
    return dx, *vectors
