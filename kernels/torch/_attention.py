"""Attention. docs/attention.md describes its options."""

import inspect
from typing import Any

import torch
from torch import Tensor

import tiledsl as tile

from .._host import flash
from .._host.arguments import as_integer
from ._operators import Function, check_constant, define, like
from ._products import _autocast

_PLAIN = "bool causal, float? scale, SymInt start"
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? alibi_slopes,"
    " Tensor? mask, Tensor? key_mask, Tensor? seed, SymInt? window, float? softcap, float dropout,"
    " bool causal, float? scale"
)
_NAMES = tuple(each.split()[-1] for each in _INPUTS.split(","))
_GIVEN = "Tensor dy, Tensor y, Tensor lse, bool learns_bias, bool learns_sinks"
_GRADIENTS = "(Tensor, Tensor, Tensor, Tensor, Tensor)"
"""That of a bias or of sinks is empty unless it is asked for."""


def _new(x: Tensor, depth: int, transposed: bool) -> Tensor:
    if not transposed or x.ndim != 4:
        return x.new_empty((*x.shape[:-1], depth))
    batch, heads, length, _ = x.shape
    strides = length * heads * depth, depth, heads * depth, 1
    return x.new_empty_strided((batch, heads, length, depth), strides)


def _new_results(q: Tensor, v: Tensor, transposed: bool = False) -> tuple[Tensor, Tensor]:
    y = _new(q, v.shape[-1] if v.ndim else 1, transposed)
    return y, q.new_empty(q.shape[:-1], dtype=torch.float32)


def _new_gradients(
    learns: tuple[bool, ...], inputs: tuple[Any, ...], transposed: bool = False
) -> tuple[Tensor, ...]:
    learned = [
        like(x) if wanted else inputs[0].new_empty(0) for x, wanted in zip(inputs[3:], learns)
    ]
    return *[_new(x, x.shape[-1], transposed) for x in inputs[:3]], *learned


def _keywords(inputs: tuple[Any, ...], **others: Any) -> dict[str, Any]:
    return dict(zip(_NAMES[3:], inputs[3:]), **others)


def _into(gradients: tuple[Tensor, ...], learns: tuple[bool, ...]) -> dict[str, Any]:
    dbias, dsinks = [x if wanted else None for x, wanted in zip(gradients[3:], learns)]
    return {"out": gradients[:3], "dbias": dbias, "dsinks": dsinks}


def _dense(*inputs: Any) -> tuple[Tensor, Tensor]:
    (q, k, v), (start, transposed) = inputs[:3], inputs[-2:]
    out = _new_results(q, v, transposed)
    flash.attention(q, k, v, **_keywords(inputs, start=start, return_lse=True, out=out))
    return out


def _dense_backward(dy: Tensor, y: Tensor, lse: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    learns, inputs = rest[:2], rest[2:]
    (q, k, v), (start, transposed) = inputs[:3], inputs[-2:]
    gradients = _new_gradients(learns, inputs, transposed)
    keywords = _keywords(inputs, start=start, **_into(gradients, learns))
    flash.attention_backward(dy, q, k, v, y, lse, **keywords)
    return gradients


def _packed(*inputs: Any) -> tuple[Tensor, Tensor]:
    (q, k, v), (offsets, key_offsets) = inputs[:3], inputs[-2:]
    out = _new_results(q, v)
    keywords = _keywords(inputs, key_offsets=key_offsets, return_lse=True, out=out)
    flash.varlen_attention(q, k, v, offsets, **keywords)
    flash.clear_outside(*out, offsets)
    return out


def _packed_backward(dy: Tensor, y: Tensor, lse: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    learns, inputs = rest[:2], rest[2:]
    (q, k, v), (offsets, key_offsets) = inputs[:3], inputs[-2:]
    gradients = _new_gradients(learns, inputs)
    keywords = _keywords(inputs, key_offsets=key_offsets, **_into(gradients, learns))
    flash.varlen_attention_backward(dy, q, k, v, y, lse, offsets, **keywords)
    return gradients


def _gradient_by(backward: Function, *others: str) -> Function:
    """Its signature asks for every input to be saved."""

    def gradient(dy: Tensor, y: Tensor, lse: Tensor, needed: tuple[bool, ...], *inputs: Any) -> Any:
        return backward(dy, y, lse, *needed[3:5], *inputs)

    names = "dy", "y", "extra", "needed", *_NAMES, *others
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    gradient.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return gradient


_attention_backward = define(
    "attention_backward(Tensor dy, Tensor q, Tensor k, Tensor v, Tensor y, Tensor lse,"
    f" {_PLAIN}) -> (Tensor, Tensor, Tensor)",
    lambda *arguments: flash.attention_backward(*arguments[:-1], start=arguments[-1]),
    lambda dy, q, k, v, *_: (like(q), like(k), like(v)),
)
_attention = define(
    f"attention(Tensor q, Tensor k, Tensor v, {_PLAIN}) -> (Tensor, Tensor)",
    lambda *arguments: flash.attention(*arguments[:-1], start=arguments[-1], return_lse=True),
    lambda q, k, v, *_: _new_results(q, v),
    lambda dy, q, k, v, y, extra, causal, scale, start: _attention_backward(
        dy, q, k, v, y, extra, causal, scale, start
    ),
)
_general_backward = define(
    f"general_attention_backward({_GIVEN}, {_INPUTS}, SymInt start, bool transposed)"
    f" -> {_GRADIENTS}",
    _dense_backward,
    lambda dy, y, lse, *rest: _new_gradients(rest[:2], rest[2:], rest[-1]),
)
_general = define(
    f"general_attention({_INPUTS}, SymInt start, bool transposed) -> (Tensor, Tensor)",
    _dense,
    lambda q, k, v, *rest: _new_results(q, v, rest[-1]),
    _gradient_by(_general_backward, "start", "transposed"),
)
_varlen_backward = define(
    f"varlen_attention_backward({_GIVEN}, {_INPUTS}, Tensor offsets, Tensor? key_offsets)"
    f" -> {_GRADIENTS}",
    _packed_backward,
    lambda dy, y, lse, *rest: _new_gradients(rest[:2], rest[2:]),
)
_varlen = define(
    f"varlen_attention({_INPUTS}, Tensor offsets, Tensor? key_offsets) -> (Tensor, Tensor)",
    _packed,
    lambda q, k, v, *_: _new_results(q, v),
    _gradient_by(_varlen_backward, "offsets", "key_offsets"),
)


def _seed_for(q: Tensor, dropout: float, seed: int | Tensor | None) -> Tensor | None:
    """It stays on the device, so that a CUDA graph draws another each time."""
    if isinstance(seed, Tensor) or not isinstance(q, Tensor):
        return seed
    if isinstance(dropout, Tensor) or not dropout:
        return None
    if seed is None:
        return torch.randint(2**62, (), device=q.device)
    seed = seed if isinstance(seed, torch.SymInt) else as_integer("seed", seed, *tile.i64.limits)
    return torch.full((), seed, dtype=torch.int64, device=q.device)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    scale: float | None = None,
    *,
    start: int = 0,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    key_mask: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    """`softmax(q @ k.mT * scale) @ v`, for tensors of shape (batch, heads, sequence, depth).

    If `transposed`, the result and the gradients lie in memory as (batch, sequence, heads, depth).
    """
    q, k, v = _autocast(q), _autocast(k), _autocast(v)
    has_arrays = not (bias is None and sinks is None and alibi_slopes is None and mask is None)
    is_adjusted = has_arrays or not (key_mask is None and window is None and softcap is None)
    if not (is_adjusted or dropout or transposed):
        return _attention(q, k, v, causal, scale, start)[0]
    check_constant(alibi_slopes=alibi_slopes)
    arrays = bias, sinks, alibi_slopes, mask, key_mask, _seed_for(q, dropout, seed)
    return _general(q, k, v, *arrays, window, softcap, dropout, causal, scale, start, transposed)[0]


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    causal: bool = False,
    scale: float | None = None,
    *,
    key_offsets: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    key_mask: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
) -> Tensor:
    """`attention` within each of several sequences, in tensors of shape (tokens, heads, depth).

    Sequence `s` has the tokens from `offsets[s]` to `offsets[s + 1]`, and any others get zeros.
    """
    q, k, v = _autocast(q), _autocast(k), _autocast(v)
    check_constant(alibi_slopes=alibi_slopes)
    arrays = bias, sinks, alibi_slopes, mask, key_mask, _seed_for(q, dropout, seed)
    numbers = window, softcap, dropout, causal, scale
    return _varlen(q, k, v, *arrays, *numbers, offsets, key_offsets)[0]
