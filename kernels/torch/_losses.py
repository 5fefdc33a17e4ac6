"""Cross-entropy, of logits or of the linear layer that would make them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import tiledsl as tile

from .. import transformer as kernels
from .._host import linear_loss, losses
from .._host.arguments import as_choice
from .._host.arrays import Array, dense_like
from .._host.launch import over_positions
from .._private import planned
from .._tiling import pieces
from ._operators import (
    _is_unwatched,
    check_constant,
    define,
    like_needed,
    like_second,
    named,
    needs_gradient,
    with_blanks,
)
from ._products import _autocast

# Stored programs call the operators without these.
_OPTIONS = (
    "Tensor? class_weights=None, str reduction='none', float label_smoothing=0., float z_loss=0.,"
    " float? softcap=None"
)
_NAMES = "class_weights", "reduction", "label_smoothing", "z_loss", "softcap"


def _like_loss(x: Tensor, reduction: str) -> Tensor:
    return x.new_empty(x.shape[:-1] if reduction == "none" else (), dtype=torch.float32)


_cross_entropy_backward = define(
    "cross_entropy_backward(Tensor dy, Tensor logits, Tensor targets, SymInt ignore_index,"
    f" {_OPTIONS}) -> Tensor",
    lambda *given: losses.cross_entropy_backward(*given[:4], **dict(zip(_NAMES, given[4:]))),
    like_second,
)


def _cross_entropy_gradient(
    dy: Tensor,
    logits: Tensor,
    targets: Tensor,
    ignore_index: int,
    class_weights: Tensor | None,
    reduction: str,
    label_smoothing: float,
    z_loss: float,
    softcap: float | None,
) -> Tensor:
    options = class_weights, reduction, label_smoothing, z_loss, softcap
    return _cross_entropy_backward(dy, logits, targets, ignore_index, *options)


_cross_entropy = define(
    f"cross_entropy(Tensor logits, Tensor targets, SymInt ignore_index, {_OPTIONS}) -> Tensor",
    lambda *given: losses.cross_entropy(*given[:3], **dict(zip(_NAMES, given[3:]))),
    lambda logits, targets, index, weights=None, reduction="none", *_: _like_loss(
        logits, reduction
    ),
    _cross_entropy_gradient,
)

_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
_LEARNED = "x", "weight", "bias"
_LINEAR = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor targets, SymInt ignore_index, SymInt? chunk,"
    " Tensor? class_weights, str reduction, float label_smoothing, float z_loss, float? softcap"
)


def _keywords(values: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(("x", "weight", "bias", "targets", "ignore_index", "chunk", *_NAMES), values))


def _run_backward(dy: Tensor | None, *given: Any) -> tuple[Tensor, ...]:
    """The loss, and the gradients that the last argument asks for."""
    loss, *found = linear_loss.linear_cross_entropy_backward(
        dy, **_keywords(given), wrt=named(_LEARNED, given[-1]), return_loss=True
    )
    return loss, *with_blanks(found, given[-1], given[0])


_linear_backward = define(
    f"linear_cross_entropy_backward(Tensor dy, {_LINEAR}, bool[] needed)"
    " -> (Tensor, Tensor, Tensor)",
    lambda *given: _run_backward(*given)[1:],
    lambda dy, *given: like_needed(given[:3], given[-1]),
)


def _linear_gradient(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    ignore_index: int,
    chunk: int | None,
    class_weights: Tensor | None,
    reduction: str,
    label_smoothing: float,
    z_loss: float,
    softcap: float | None,
    needed: tuple[bool, ...],
) -> Any:
    options = ignore_index, chunk, class_weights, reduction, label_smoothing, z_loss, softcap
    return _linear_backward(dy, x, weight, bias, targets, *options, needed[:3])


_linear = define(
    f"linear_cross_entropy({_LINEAR}) -> Tensor",
    lambda *given: linear_loss.linear_cross_entropy(**_keywords(given)),
    lambda *given: _like_loss(given[0], _keywords(given)["reduction"]),
    _linear_gradient,
)


@planned
def _scaled(factor: Array, x: Array) -> Array:
    over_positions(kernels.scale, [out := dense_like(x)], [x], factor)
    return out


# It takes the input so that autograd sees the dependence, and refuses a second derivative.
_scaled_backward = define(
    "scaled_backward(Tensor dy, Tensor gradient, Tensor input) -> Tensor",
    lambda dy, gradient, input: _scaled(dy, gradient),
    like_second,
)


@tile.entry
def _rescale(x: tile.Mut, factor: float, size: tile.Const[int]) -> None:
    """The factor is most often 1, and then this touches no memory."""
    tiles = x.partition((size,))
    for j in range(tile.block_id(0), tiles.count[0] if factor != 1 else 0, tile.num_blocks(0)):
        tiles.store((j,), tiles.load((j,)).astype(tile.f32) * factor)


def _times(dy: Tensor, gradient: Tensor, input: Tensor | None) -> Tensor:
    """In place, if the backward pass is a plain one that will not run again."""
    is_plain = type(dy) is type(gradient) is Tensor and _is_unwatched()
    if not is_plain or torch.is_grad_enabled() or _keeps_graph() or torch.compiler.is_compiling():
        return _scaled_backward(dy, gradient, input)
    _rescale[16 * pieces.ENOUGH_BLOCKS](gradient.view(-1), dy, pieces.LOOPED)
    return gradient


def _formed_gradient(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    of_x: Tensor,
    of_weight: Tensor,
    of_bias: Tensor,
    needed: Sequence[bool],
) -> list[Tensor | None]:
    formed = zip((of_x, of_weight, of_bias), (x, weight, bias), needed)
    return [_times(dy, each, input) if wanted else None for each, input, wanted in formed]


_linear_with_gradients = define(
    f"linear_cross_entropy_with_gradients({_LINEAR}, bool[] formed)"
    " -> (Tensor y, Tensor of_x, Tensor of_weight, Tensor of_bias)",
    lambda *given: _run_backward(None, *given),
    lambda *given: (_like_loss(given[0], "sum"), *like_needed(given[:3], given[-1])),
    _formed_gradient,
)


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    ignore_index: int = -100,
    *,
    reduction: str = "none",
    label_smoothing: float = 0.0,
    class_weights: Tensor | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """The loss of each row, in f32; or their "mean" or "sum". Classes come last."""
    check_constant(class_weights=class_weights)
    reduction = as_choice("reduction", reduction, losses.REDUCTIONS)
    options = class_weights, reduction, label_smoothing, z_loss, softcap
    return _cross_entropy(logits, targets, ignore_index, *options)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    class_weights: Tensor | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    chunk: int | None = None,
) -> Tensor:
    """`cross_entropy(x @ weight.T + bias, targets)`, with `chunk` rows of logits at a time."""
    check_constant(class_weights=class_weights)
    reduction = as_choice("reduction", reduction, losses.REDUCTIONS)
    learned = _autocast(x), _autocast(weight), bias
    options = ignore_index, chunk, class_weights, reduction, label_smoothing, z_loss, softcap
    needed = needs_gradient(*learned)
    # In f16, gradients that were formed before the loss is scaled would underflow.
    dtypes = [each.dtype for each in learned if isinstance(each, Tensor)]
    if any(needed) and reduction != "none" and torch.float16 not in dtypes:
        return _linear_with_gradients(*learned, targets, *options, needed)[0]
    return _linear(*learned, targets, *options)
