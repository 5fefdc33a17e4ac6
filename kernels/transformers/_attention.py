"""Attention, as a function of the attention interface, and the rotary embedding before it."""

import functools
import sys
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, StaticCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .. import torch as T
from . import _projections
from ._checks import is_served, is_watched
from ._families import stock_class
from ._masks import IMPLEMENTATIONS, Mask, describe
from ._norms import is_our_norm
from ._subclasses import Forward, runs

DEEPEST_HEAD = 256
_CAPTURING = "transformers.utils.output_capturing"
"""Its hooks stay on a model once any output has been asked for."""
_OTHER_SCORES = "position_bias", "s_aux"
"""Arguments that other families pass, which change the result."""


def attend(
    implementation: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The attention interface's function. Heads come second, but third in the result."""
    mask = attention_mask
    if not isinstance(mask, Mask) or not _serves(implementation, module, query, key, mask, kwargs):
        dense = mask.dense(implementation, query) if isinstance(mask, Mask) else mask
        original = _function(module, implementation)
        return original(module, query, key, value, dense, **kwargs)  # type: ignore[no-any-return]
    options = {
        "scale": kwargs.get("scaling"),
        "window": mask.window,
        "softcap": kwargs.get("softcap"),
        "dropout": kwargs.get("dropout", 0.0),
    }
    if mask.offsets is not None:
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
        y = T.varlen_attention(q, k, v, mask.offsets.to(q.device), True, **options)
        return y.unflatten(0, (query.shape[0], -1)), None
    real = None if mask.keys is None else mask.keys.to(key.device)
    start = key.shape[2] - query.shape[2]
    y = T.attention(query, key, value, True, start=start, key_mask=real, transposed=True, **options)
    return y.transpose(1, 2), None


def _serves(
    implementation: str, module: nn.Module, q: Tensor, k: Tensor, mask: Mask, kwargs: dict[str, Any]
) -> bool:
    if implementation == "eager":  # It also gives the weights, which someone may read
        hooks = (hook.__module__ for hook in module._forward_hooks.values())
        if kwargs.get("output_attentions") or any(h != _CAPTURING for h in hooks):
            return False
    elif kwargs.get("softcap") is not None:  # sdpa ignores it or refuses it
        return False
    return (
        is_served(q)
        and q.shape[-1] <= DEEPEST_HEAD
        and mask.shape[2:] == (q.shape[2], k.shape[2])
        and module.is_causal
        and kwargs.get("dropout", 0.0) < 1
        and all(kwargs.get(name) is None for name in _OTHER_SCORES)
    )


def _function(module: nn.Module, implementation: str) -> Any:
    """Each family has its own eager function."""
    if implementation != "eager":
        return ALL_ATTENTION_FUNCTIONS[implementation]
    return sys.modules[stock_class(module).__module__].eager_attention_forward


def attention(self: nn.Module, original: Forward, *args: Any, **kwargs: Any) -> Any:
    """The module's `forward`, in which one kernel rotates queries and keys."""
    return (
        _rotated(self, **kwargs) if _can_rotate(args, kwargs) else original(self, *args, **kwargs)
    )


def capped_attention(self: nn.Module, original: Forward, *args: Any, **kwargs: Any) -> Any:
    if not _can_rotate(args, kwargs):
        return original(self, *args, **kwargs)
    return _rotated(self, softcap=self.attn_logit_softcapping, **kwargs)


def normed_attention(self: nn.Module, original: Forward, *args: Any, **kwargs: Any) -> Any:
    if not (_can_rotate(args, kwargs) and _has_our_norms(self)):
        return original(self, *args, **kwargs)
    return _rotated(self, (self.q_norm, self.k_norm), **kwargs)


def _has_our_norms(module: nn.Module) -> bool:
    """Gemma's norms would see their axes in another order, which only ours are sure to allow."""
    return is_our_norm(module.q_norm) and is_our_norm(module.k_norm)


def normalise_and_attend(
    norm: nn.Module, module: nn.Module, x: Tensor, kwargs: dict[str, Any]
) -> Tensor:
    """`module(norm(x))`. If no one else sees what it is given, it takes the norm as well."""
    is_ours = runs(module, attention) or runs(module, capped_attention)
    if (
        (is_ours or (runs(module, normed_attention) and _has_our_norms(module)))
        and not is_watched(module)
        and _can_rotate((), {**kwargs, "hidden_states": x})
        and _projections.can_fuse(norm, (module.q_proj, module.k_proj, module.v_proj), x)
    ):
        return module(hidden_states=x, input_norm=norm, **kwargs)[0]
    return module(hidden_states=norm(x), **kwargs)[0]


class Tables(NamedTuple):
    """Each holds its angles twice, which tables from other code need not."""

    cos: Tensor
    sin: Tensor


def rotary(self: nn.Module, original: Forward, *args: Any, **kwargs: Any) -> Tables:
    return Tables(*original(self, *args, **kwargs))


def _can_rotate(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    x, tables = kwargs.get("hidden_states"), kwargs.get("position_embeddings")
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    return (
        not args
        and x is not None
        and is_served(x)
        and x.ndim == 3
        and isinstance(tables, Tables)
        and all(is_served(table) and not table.requires_grad for table in tables)
        and (cache is None or type(cache) in (DynamicCache, StaticCache))
    )


def _rotated(
    module: nn.Module,
    norms: tuple[nn.Module, nn.Module] | None = None,
    /,
    *,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Any = None,
    past_key_values: Any = None,
    input_norm: nn.Module | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    cache = kwargs.pop("cache", past_key_values)  # Its later name
    rows, depth = hidden_states.shape[:2], module.head_dim
    projections = module.q_proj, module.k_proj, module.v_proj
    if input_norm is None:
        projected = [projection(hidden_states) for projection in projections]
    else:
        projected = _projections.project(input_norm, projections, hidden_states)
    q, k, v = [each.view(*rows, -1, depth) for each in projected]
    if norms is not None:
        q, k = norms[0](q), norms[1](k)
    q, k = T.rope_qk(q, k, *[table[..., : depth // 2] for table in position_embeddings])
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if cache is not None:
        k, v = cache.update(k, v, module.layer_idx)
    y, weights = _function(module, module.config._attn_implementation or "eager")(
        *(module, q, k, v, attention_mask),
        dropout=module.attention_dropout if module.training else 0.0,
        scaling=module.scaling,
        sliding_window=_window(module),
        **kwargs,
    )
    return module.o_proj(y.reshape(*rows, -1)), weights


def _window(module: nn.Module) -> int | None:
    """Mistral and Mixtral keep it in the config."""
    of_model = getattr(module.config, "sliding_window", None)
    return module.__dict__.get("sliding_window", of_model)  # type: ignore[no-any-return]


for _name, _original in IMPLEMENTATIONS.items():
    AttentionInterface.register(_name, functools.partial(attend, _original))
    AttentionMaskInterface.register(_name, functools.partial(describe, _original))
