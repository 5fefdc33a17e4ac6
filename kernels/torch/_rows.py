"""Operations along the last axis."""

import torch
from torch import Tensor

from .._host import normalization as host
from ._operators import define, like, like_second


def _like_weight(x: Tensor, weight: Tensor | None) -> Tensor:
    return (x if weight is None else weight).new_empty(x.shape[-1:])


_softmax_backward = define(
    "softmax_backward(Tensor dy, Tensor y) -> Tensor", host.softmax_backward, like_second
)
_softmax = define(
    "softmax(Tensor x) -> Tensor", host.softmax, like, lambda dy, y: _softmax_backward(dy, y)
)

_layer_norm_backward = define(
    "layer_norm_backward(Tensor dy, Tensor x, Tensor? weight, float eps)"
    " -> (Tensor, Tensor, Tensor)",
    host.layer_norm_backward,
    lambda dy, x, weight, eps: (like(x), _like_weight(x, weight), _like_weight(x, weight)),
)


def _layer_norm_gradient(
    dy: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    if bias is not None and bias.dtype != (x if weight is None else weight).dtype:
        # `dbias` comes in the dtype of the weight, where it might overflow.
        weight = (torch.ones_like(bias) if weight is None else weight).float()
    dx, dweight, dbias = _layer_norm_backward(dy, x, weight, eps)
    return dx, dweight, dbias


_layer_norm = define(
    "layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps) -> Tensor",
    host.layer_norm,
    like,
    _layer_norm_gradient,
)

_rms_norm_backward = define(
    "rms_norm_backward(Tensor dy, Tensor x, Tensor? weight, float eps, float offset=0.,"
    " Tensor? skip=None) -> (Tensor, Tensor)",
    lambda dy, x, weight, eps, offset=0.0, skip=None: host.rms_norm_backward(
        dy, x, weight, eps, offset=offset, skip=skip
    ),
    lambda dy, x, weight, *_: (like(x), _like_weight(x, weight)),
)
_rms_norm = define(
    "rms_norm(Tensor x, Tensor? weight, float eps, float offset=0.) -> Tensor",
    lambda x, weight, eps, offset=0.0: host.rms_norm(x, weight, eps, offset=offset),
    like,
    lambda dy, x, weight, eps, offset: _rms_norm_backward(dy, x, weight, eps, offset, None),
)


def _like_sums(x: Tensor, residual: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    total = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    return total, like(total)


def _add_rms_norm_gradient(
    dy: Tensor, dtotal: Tensor, total: Tensor, weight: Tensor | None, eps: float, offset: float
) -> tuple[Tensor, ...]:
    dx, dweight = _rms_norm_backward(dy, total, weight, eps, offset, dtotal)
    return dx, dx, dweight


_add_rms_norm = define(
    "add_rms_norm(Tensor x, Tensor residual, Tensor? weight, float eps, float offset)"
    " -> (Tensor y, Tensor total)",
    lambda *arguments: host.add_rms_norm(*arguments[:-1], offset=arguments[-1]),
    _like_sums,
    _add_rms_norm_gradient,
)


def _residual_rms_norm_gradient(
    dy: Tensor, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    dx, dweight = _rms_norm_backward(dy, x.float() + residual, weight, eps, 0.0, None)
    return dx, dx, dweight


_residual_rms_norm = define(
    "residual_rms_norm(Tensor x, Tensor residual, Tensor? weight, float eps) -> Tensor",
    host.residual_rms_norm,
    like,
    _residual_rms_norm_gradient,
)


def softmax(x: Tensor) -> Tensor:
    """`exp(x) / sum(exp(x))`."""
    return _softmax(x)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`."""
    return _layer_norm(x, weight, bias, eps)


def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-5, *, offset: float = 0.0
) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * (weight + offset)`."""
    return _rms_norm(x, weight, eps, offset)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    *,
    offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(total, weight, eps, offset=offset), total)`, where `total` is `x + residual`."""
    y, total = _add_rms_norm(x, residual, weight, eps, offset)
    return y, total


def residual_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`rms_norm(x + residual, weight, eps)`, with the sum kept in f32."""
    return _residual_rms_norm(x, residual, weight, eps)
