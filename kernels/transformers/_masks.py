"""Describes a causal mask, so that no matrix of queries by keys is built."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from ._subclasses import Forward

IMPLEMENTATIONS = {"tiledsl_sdpa": "sdpa", "tiledsl_eager": "eager"}
"""Our names in the attention interface, and the one that each stands in for."""


@dataclass(frozen=True)
class Mask:
    """Stands for a causal mask of four axes, in which the last query is at the last key."""

    shape: tuple[int, ...]
    window: int | None = None
    keys: Tensor | None = None
    """Which keys of each row are not padding."""
    offsets: Tensor | None = None
    """Where each packed sequence starts, among the tokens of all rows, and where the last ends."""
    ndim: ClassVar[int] = 4

    def contiguous(self) -> "Mask":
        """`generate` asks this of a mask that it has made ahead."""
        return self

    def dense(self, implementation: str, like: Tensor) -> Tensor | None:
        """The mask that `transformers` would have made."""
        batch, _, queries, keys = self.shape
        is_plain = self.window is None and self.keys is None and self.offsets is None
        if implementation == "sdpa" and is_plain and queries in (1, keys):
            return None
        positions = torch.arange(keys, device=like.device)
        ahead = positions[keys - queries :, None] - positions
        seen = (ahead >= 0) & (ahead < (self.window or keys))
        if self.keys is not None:
            seen = seen & self.keys[:, None, None]
        if self.offsets is not None:
            tokens = torch.arange(batch * keys, device=like.device).view(batch, 1, keys)
            sequences = torch.bucketize(tokens, self.offsets, right=True)
            seen = seen & (sequences[..., None] == sequences[..., None, :])
        seen = seen.expand(self.shape)
        if implementation == "sdpa":
            return seen
        return torch.where(seen, like.new_zeros(()), torch.finfo(like.dtype).min)


def describe(implementation: str, **arguments: Any) -> Any:
    """The mask interface's function. What a `Mask` cannot say, the original function builds."""
    padding, window = arguments.get("attention_mask"), arguments.get("local_size")
    queries, keys = arguments["q_length"], arguments["kv_length"]
    first_query, first_key = arguments.get("q_offset", 0), arguments.get("kv_offset", 0)
    window = window if window is not None and window < keys else None
    if isinstance(padding, Mask):
        return replace(padding, window=padding.window or window)
    # Only a plain causal mask may be skipped. A static cache has slots after the last query's.
    if (
        arguments.get("allow_is_causal_skip")
        and not isinstance(first_query, Tensor)
        and first_query + queries == first_key + keys
        and (padding is None or padding.shape == (arguments["batch_size"], first_key + keys))
    ):
        real = None if padding is None else _unless_all(padding[:, first_key:])
        mask = Mask((arguments["batch_size"], 1, queries, keys), window, real)
        if implementation == "sdpa" or _every_query_sees_a_key(mask):
            return mask
    return ALL_MASK_ATTENTION_FUNCTIONS[implementation](**arguments)


def _unless_all(real: Tensor) -> Tensor | None:
    """It waits for the device, as the original does, since attention is faster with no padding."""
    return real if torch.compiler.is_compiling() or not real.all() else None


def _every_query_sees_a_key(mask: Mask) -> bool:
    """One that sees none gets zeros from us and sdpa, but the mean of all values from eager."""
    if mask.keys is None:
        return True
    if torch.compiler.is_compiling():
        return False
    seen = mask.keys.cumsum(-1)
    if mask.window is not None:
        seen = seen - nn.functional.pad(seen, (mask.window, -mask.window))
    return bool(seen[:, -mask.shape[2] :].all())


def decoder(self: nn.Module, original: Forward, *args: Any, **kwargs: Any) -> Any:
    """Finds packed sequences itself, where `transformers` would look for them.

    That would wait for the device even with no positions given, and hide its result in a closure.
    """
    tokens = args[0] if args else kwargs.get("input_ids")
    tokens = kwargs.get("inputs_embeds") if tokens is None else tokens
    if len(args) <= 1 and tokens is not None and tokens.ndim > 1 and _may_be_packed(self, kwargs):
        (batch, length), positions = tokens.shape[:2], kwargs.get("position_ids")
        offsets = None if positions is None else _offsets(positions.expand(batch, length))
        kwargs["attention_mask"] = Mask((batch, 1, length, length), offsets=offsets)
    return original(self, *args, **kwargs)


def _may_be_packed(decoder: nn.Module, kwargs: dict[str, Any]) -> bool:
    """Only a causal batch with no mask and no cache is."""
    config, use_cache = decoder.config, kwargs.get("use_cache")
    is_checkpointed = (
        decoder.gradient_checkpointing and decoder.training and torch.is_grad_enabled()
    )
    return (
        config._attn_implementation in IMPLEMENTATIONS
        and all(kwargs.get(name) is None for name in ("attention_mask", "cache", "past_key_values"))
        and (is_checkpointed or not (config.use_cache if use_cache is None else use_cache))
        and kwargs.get("is_causal", getattr(config, "is_causal", True)) is True
        and not getattr(config, "use_bidirectional_attention", False)
    )


def _offsets(positions: Tensor) -> Tensor | None:
    """A sequence starts wherever a position is not one more than the last."""
    starts = (torch.diff(positions, prepend=positions[:, :1]) != 1).flatten()
    starts = nn.functional.pad(starts, (0, 1), value=True)
    if torch.compiler.is_compiling():  # Their number must be known, so empty ones fill it up
        places = torch.arange(len(starts), device=starts.device)
        return torch.where(starts, places, len(starts) - 1).sort().values
    offsets = starts.nonzero()[:, 0]
    return offsets if len(offsets) > len(positions) + 1 else None
