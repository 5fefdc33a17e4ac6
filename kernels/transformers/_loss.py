"""A causal model's loss, which never holds all the logits unless its caller reads them."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from .. import torch as T
from ._checks import is_served, why_not_fused
from ._families import stock_class
from ._outputs import DeferredLogits, MoeOutput, Output
from ._subclasses import Forward

_OWN_ARGUMENTS = "labels", "logits_to_keep", "return_dict"


def why_loss_is_not_fused(model: nn.Module) -> str | None:
    if model.loss_function is not ForCausalLMLoss:
        return "it has a loss function of its own"
    reason = why_not_fused(model.lm_head)
    return reason and f"lm_head {reason}"


def causal_lm(self: nn.Module, original: Forward, *args: Any, **kwargs: Any) -> Any:
    """With no gradients to save for, as in an evaluation, the logits are probably wanted."""
    kept, return_dict = kwargs.get("logits_to_keep", 0), kwargs.get("return_dict")
    if (
        len(args) > 1
        or kwargs.get("labels") is None
        or not torch.is_grad_enabled()
        or not (isinstance(kept, int) and kept == 0)
        or not (self.config.return_dict if return_dict is None else return_dict)
        or kwargs.get("output_router_logits", False) is None  # Releases differ on what that means
        or why_loss_is_not_fused(self)
    ):
        return original(self, *args, **kwargs)
    rest = {name: value for name, value in kwargs.items() if name not in _OWN_ARGUMENTS}
    if args:
        rest["input_ids"] = args[0]
    outputs = self.model(**rest, return_dict=True)
    hidden, weight = outputs.last_hidden_state, self.lm_head.weight
    softcap = self.config.final_logit_softcapping if "gemma" in self.config.model_type else None
    logits = DeferredLogits(hidden, weight, softcap)
    if is_served(hidden):
        loss = _loss(hidden, weight, softcap, **kwargs)
    else:
        loss = ForCausalLMLoss(logits.compute(), vocab_size=len(weight), **kwargs)
    others = {name: value for name, value in outputs.items() if name != "last_hidden_state"}
    if not hasattr(self, "router_aux_loss_coef"):
        return Output(loss=loss, logits=logits, **others)
    if outputs.router_logits is not None:
        others["aux_loss"] = _balancing_loss(
            self, outputs.router_logits, rest.get("attention_mask")
        )
        loss = loss + self.router_aux_loss_coef * others["aux_loss"].to(loss.device)
    return MoeOutput(loss=loss, logits=logits, **others)


def _loss(
    hidden: Tensor,
    weight: Tensor,
    softcap: float | None,
    /,
    labels: Tensor,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.reshape(hidden.shape[:-1]).to(hidden.device)
    reduction = "mean" if num_items_in_batch is None else "sum"
    loss = T.linear_cross_entropy(
        hidden, weight, targets, ignore_index=ignore_index, reduction=reduction, softcap=softcap
    )
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def _balancing_loss(model: nn.Module, router_logits: Any, mask: Tensor | None) -> Tensor:
    home = sys.modules[stock_class(model).__module__]
    counts = model.num_experts, model.num_experts_per_tok
    return home.load_balancing_loss_func(router_logits, *counts, mask)
