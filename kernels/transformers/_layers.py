"""Replacements for MLPs and the layers that hold them."""

from typing import Any

from torch import Tensor, nn

from .. import torch as T
from ._attention import normalise_and_attend
from ._checks import activation_of, is_served, is_watched, why_not_fused
from ._norms import can_normalise, eps_and_offset, gemma_norm, is_our_norm
from ._subclasses import Forward, runs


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
    is_ours = is_our_norm(module) and can_normalise(module, x) and is_served(residual)
    if is_ours and (runs(module, gemma_norm) or module.weight.dtype == residual.dtype):
        eps, offset = eps_and_offset(module)
        return T.add_rms_norm(x, residual, module.weight, eps, offset=offset)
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
    x = normalise_and_attend(self.input_layernorm, self.self_attn, hidden_states, kwargs)
    x, residual = _add_and_normalise(self.post_attention_layernorm, x, hidden_states)
    return _add_mlp(self.mlp, x, residual)


def gemma_layer(
    self: nn.Module, original: Forward, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if args:
        return original(self, hidden_states, *args, **kwargs)
    x = normalise_and_attend(self.input_layernorm, self.self_attn, hidden_states, kwargs)
    x = self.post_attention_layernorm(x)
    x, residual = _add_and_normalise(self.pre_feedforward_layernorm, x, hidden_states)
    return residual + self.post_feedforward_layernorm(self.mlp(x))
