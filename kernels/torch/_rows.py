"""Operations along the last axis."""

import torch
from torch import Tensor

from .._host import losses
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
    "rms_norm_backward(Tensor dy, Tensor x, Tensor? weight, float eps) -> (Tensor, Tensor)",
    host.rms_norm_backward,
    lambda dy, x, weight, eps: (like(x), _like_weight(x, weight)),
)
_rms_norm = define(
    "rms_norm(Tensor x, Tensor? weight, float eps) -> Tensor",
    host.rms_norm,
    like,
    lambda dy, x, weight, eps: _rms_norm_backward(dy, x, weight, eps),
)


def _residual_rms_norm_gradient(
    dy: Tensor, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    dx, dweight = _rms_norm_backward(dy, x.float() + residual, weight, eps)
    return dx, dx, dweight


_residual_rms_norm = define(
    "residual_rms_norm(Tensor x, Tensor residual, Tensor? weight, float eps) -> Tensor",
    host.residual_rms_norm,
    like,
    _residual_rms_norm_gradient,
)

_cross_entropy_backward = define(
    "cross_entropy_backward(Tensor dy, Tensor logits, Tensor targets, SymInt ignore_index)"
    " -> Tensor",
    losses.cross_entropy_backward,
    like_second,
)
_cross_entropy = define(
    "cross_entropy(Tensor logits, Tensor targets, SymInt ignore_index) -> Tensor",
    losses.cross_entropy,
    lambda logits, targets, ignore_index: logits.new_empty(targets.shape, dtype=torch.float32),
    lambda dy, logits, targets, ignore_index: _cross_entropy_backward(
        dy, logits, targets, ignore_index
    ),
)


def softmax(x: Tensor) -> Tensor:
    """`exp(x) / sum(exp(x))`."""
    return _softmax(x)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`."""
    return _layer_norm(x, weight, bias, eps)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * weight`."""
    return _rms_norm(x, weight, eps)


def residual_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`rms_norm(x + residual, weight, eps)`, with the sum kept in f32."""
    return _residual_rms_norm(x, residual, weight, eps)


def cross_entropy(logits: Tensor, targets: Tensor, ignore_index: int = -100) -> Tensor:
    """The loss of each row, in f32, as with PyTorch's `reduction="none"`. Classes come last."""
    return _cross_entropy(logits, targets, ignore_index)
