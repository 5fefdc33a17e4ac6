"""Replacements for norms, MLPs and the layers that hold them."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import torch as T
from ._checks import activation_of, is_served, is_watched, why_not_fused
from ._subclasses import Forward, runs


def norm(self: nn.Module, original: Forward, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs or len(args) != 1 or not _can_normalise(self, *args):
        return original(self, *args, **kwargs)
    y = T.rms_norm(args[0], self.weight, self.variance_epsilon)
    dtype = self.weight.dtype
    return y if y.dtype == dtype else y.to(torch.promote_types(y.dtype, dtype))


def gemma_norm(self: nn.Module, original: Forward, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs or len(args) != 1 or not _can_normalise(self, *args):
        return original(self, *args, **kwargs)
    return T.rms_norm(args[0], self.weight, self.eps, offset=1.0)


def _can_normalise(module: nn.Module, x: Tensor) -> bool:
    return is_served(x) and is_served(module.weight)


def is_our_norm(module: nn.Module) -> bool:
    return (runs(module, norm) or runs(module, gemma_norm)) and not is_watched(module)


def mlp(self: nn.Module, original: Forward, x: Tensor) -> Tensor:
    activation = activation_of(self.act_fn)
    if activation is None or not is_served(x):
        return original(self, x)
    gate, up, down = self.gate_proj, self.up_proj, self.down_proj
    if why_not_fused(gate) or why_not_fused(up):
        if activation != "silu":
            return original(self, x)
        return down(_swiglu(gate(x), up(x)))
    if why_not_fused(down):
        return down(T.gated_linear(x, gate.weight, up.weight, activation))
    return T.gated_mlp(x, gate.weight, up.weight, down.weight, activation)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if is_served(gate) and is_served(up) and gate.dtype == up.dtype:
        return T.swiglu(gate, up)
    return nn.functional.silu(gate) * up


def why_mlp_is_not_fused(module: nn.Module) -> str | None:
    if activation_of(module.act_fn) is None:
        return f"its activation, {type(module.act_fn).__name__}, is not the library's or has hooks"
    for name in "gate_proj", "up_proj", "down_proj":
        if reason := why_not_fused(getattr(module, name)):
            return f"{name} {reason}"
    return None


def _add_and_normalise(module: nn.Module, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """`module(residual + x)`, and the sum."""
    if is_our_norm(module) and _can_normalise(module, x) and is_served(residual):
        if runs(module, gemma_norm):
            return T.add_rms_norm(x, residual, module.weight, module.eps, offset=1.0)
        if module.weight.dtype == residual.dtype:
            return T.add_rms_norm(x, residual, module.weight, module.variance_epsilon)
    total = residual + x
    return module(total), total


def _add_mlp(module: nn.Module, x: Tensor, residual: Tensor) -> Tensor:
    """`residual + module(x)`."""
    may_skip = runs(module, mlp) and not is_watched(module) and is_served(x)
    activation = activation_of(module.act_fn) if may_skip else None
    if activation is None or why_mlp_is_not_fused(module):
        return residual + module(x)
    weights = module.gate_proj.weight, module.up_proj.weight, module.down_proj.weight
    return T.gated_mlp(x, *weights, activation, residual=residual)


def layer(
    self: nn.Module, original: Forward, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if args or "attention_mask" not in kwargs:
        return original(self, hidden_states, *args, **kwargs)
    x, _ = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **kwargs)
    x, residual = _add_and_normalise(self.post_attention_layernorm, x, hidden_states)
    return _add_mlp(self.mlp, x, residual)


def gemma_layer(
    self: nn.Module, original: Forward, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if args:
        return original(self, hidden_states, *args, **kwargs)
    x, _ = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **kwargs)
    x = self.post_attention_layernorm(x)
    x, residual = _add_and_normalise(self.pre_feedforward_layernorm, x, hidden_states)
    return residual + self.post_feedforward_layernorm(self.mlp(x))
