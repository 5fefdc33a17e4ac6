"""Chooses a replacement for each module."""

import copy
from collections.abc import Iterable

from torch import nn
from transformers import PreTrainedConfig

from . import _attention, _experts, _layers, _loss, _masks, _norms
from ._families import PREFIXES, role_of, why_not_stock
from ._report import Report
from ._subclasses import Forward, original_class, replace_forward

_PARTS = {
    "attention": ("decoder",),
    "rope": ("attention", "rotary"),
    "norms": ("norm",),
    "mlp": ("mlp", "experts"),
    "residuals": ("layer",),
    "loss": ("loss",),
}
"""What `leave` may name, and the roles of those modules."""


def patch(model: nn.Module, *, leave: Iterable[str] = ()) -> Report:
    """Makes a model of `transformers` run the library's operations, in place.

    `leave` names parts that keep the original code: "attention", "rope", "norms", "mlp",
    "residuals" or "loss". The model gets its own copy of its config.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, not {type(model).__name__}")
    leave = [leave] if isinstance(leave, str) else list(leave)
    for part in leave:
        if part not in _PARTS:
            raise ValueError(f"`leave` has {part!r}, which is not one of {', '.join(_PARTS)}")
    found = {name: module for name, module in model.named_modules() if role_of(module)}
    if not found:
        families = ", ".join(PREFIXES.values())
        return Report(left={"": f"{type(model).__name__} has no module of these: {families}"})

    _copy_configs(model)
    for module in found.values():
        _restore(module)
    report, left_roles = Report(), {role for part in leave for role in _PARTS[part]}
    for name, module in found.items():
        role = role_of(module)
        reason = "`leave` names it" if role in left_roles else why_not_stock(module)
        reason = reason or (_why_attention_is_left(module, model) if role == "decoder" else None)
        if reason is None:
            report.replaced[name], reason = _replace(module)
        if reason is not None:
            report.left[name] = reason
    return report


def _copy_configs(model: nn.Module) -> None:
    """The choice of attention is kept there, and other models may share the object."""
    copies: dict[int, object] = {}
    originals = [(module, vars(module).get("config")) for module in model.modules()]
    for module, config in originals:
        if isinstance(config, PreTrainedConfig):
            module.config = copy.deepcopy(config, copies)


def _restore(module: nn.Module) -> None:
    """Undoes an earlier patch, so that the report is true of a second."""
    replace_forward(module, None)
    role = role_of(module)
    if role == "decoder" and module.config._attn_implementation in _masks.IMPLEMENTATIONS:
        config = module.config
        config._attn_implementation = _masks.IMPLEMENTATIONS[config._attn_implementation]
    elif role == "experts":
        _experts.choose(module.config, is_ours=False)


def _why_attention_is_left(decoder: nn.Module, model: nn.Module) -> str | None:
    config = decoder.config
    name = config._attn_implementation  # Another decoder with this config may have set it
    implementation = _masks.IMPLEMENTATIONS.get(name, name)
    if implementation not in _masks.IMPLEMENTATIONS.values():
        return f"its attention is {implementation}, and ours stands in for sdpa or eager"
    if config.output_attentions:
        return "its config asks for attention's weights"
    if getattr(config, "use_bidirectional_attention", False):
        return "its attention is not causal"
    is_capped = config.model_type == "gemma2" and config.attn_logit_softcapping is not None
    if is_capped and implementation == "sdpa":
        return 'sdpa does not apply its soft cap: load it with attn_implementation="eager"'
    # Every decoder with this config would pass our description of a mask through these.
    for module in model.modules():
        if vars(module).get("config") is config and "layers" in module._modules:
            layers = list(module.layers)
            for each in (module, *layers, *(getattr(x, "self_attn", x) for x in layers)):
                if role_of(each) is None or why_not_stock(each):
                    return f"a {type(each).__name__} may need its mask as a tensor"
                if getattr(each, "head_dim", 0) > _attention.DEEPEST_HEAD:
                    return f"its heads are deeper than {_attention.DEEPEST_HEAD}"
    return None


def _replace(module: nn.Module) -> tuple[str, str | None]:
    """What the module now runs, and why a part of that is not in use at present."""
    name, role = original_class(module).__name__, role_of(module)
    is_gemma, replacement, reason = name.startswith("Gemma"), None, None
    if role == "decoder":
        original = module.config._attn_implementation.removeprefix("tiledsl_")
        module.config._attn_implementation = f"tiledsl_{original}"
        what, replacement = "attention, with no mask built", _masks.decoder
    elif role == "attention":
        what, replacement = "rotary embedding of queries and keys", _attention_for(name)
    elif role == "rotary":
        what, replacement = "tables marked for the rotary embedding", _attention.rotary
    elif role == "norm":
        what, replacement = "RMS norm", _norms.gemma_norm if is_gemma else _norms.norm
    elif role == "layer":
        what, replacement = "fused residuals", _layers.gemma_layer if is_gemma else _layers.layer
    elif role == "mlp":
        what, replacement, reason = "gated MLP", _layers.mlp, _layers.why_mlp_is_not_fused(module)
    elif role == "experts":
        _experts.choose(module.config, is_ours=True)
        what, reason = "grouped products", _experts.why_not_served(module)
    else:
        what, replacement = "lm_head fused with the loss", _loss.causal_lm
        reason = _loss.why_loss_is_not_fused(module)
    if replacement is not None:
        replace_forward(module, replacement)
    return what, reason


def _attention_for(name: str) -> Forward:
    if name.startswith(("Qwen3", "Gemma3")):
        return _attention.normed_attention
    return _attention.capped_attention if name.startswith("Gemma2") else _attention.attention
