"""Host functions for the kernels of `flash`."""

import math

import tiledsl as tile

from .. import flash as kernels
from .._private import planned
from .._tiling import configs, pieces
from . import transformer
from .arguments import (
    INDICES,
    as_flag,
    as_float,
    as_integer,
    check,
    check_axes,
    check_offsets,
    output,
    outputs,
    refuse,
)
from .arrays import Array, empty
from .launch import over_positions

_DEEPEST_HEAD = 256
_LEAST_SCALE = 1e-37
_FEW_PARTS = 8


def _check_heads(q: Array, k: Array, v: Array, q_axes: str, k_axes: str) -> tile.DType:
    """In every layout, the heads come second and the depth last."""
    dtype = check("q", q)
    check("k", k, [dtype])
    check_axes("q", q, *q_axes.split(", "))
    check_axes("k", k, *k_axes.split(", "))
    heads, depth = q.shape[1], q.shape[-1]
    if not 1 <= depth <= _DEEPEST_HEAD:
        raise refuse("q", f"has a depth of {depth}, which is not from 1 to {_DEEPEST_HEAD}")
    if not k.shape[1] or heads % k.shape[1]:
        raise refuse("k", f"has {k.shape[1]} heads, which do not divide the {heads} of `q`")
    check("k", k, shape=(*k.shape[:-1], depth))
    check("v", v, [dtype], k.shape)
    return dtype


def _check_batches(q: Array, k: Array, v: Array) -> tile.DType:
    dtype = _check_heads(q, k, v, *["batch, heads, sequence, depth"] * 2)
    check("k", k, shape=(q.shape[0], *k.shape[1:]))
    if q.shape[2] and not k.shape[2]:
        raise refuse("k", "has no keys to attend to")
    return dtype


def _with_positive_scale(q: Array, scale: float | None) -> tuple[Array, float, int]:
    """`q` and a scale that give the same scores, and the sign that `q` was multiplied by."""
    scale = q.shape[-1] ** -0.5 if scale is None else as_float("scale", scale)
    if not -math.inf < scale < math.inf:
        raise refuse("scale", f"is {scale}, which is not finite")
    if scale >= _LEAST_SCALE:
        return q, scale, 1
    sign = -1 if scale <= -_LEAST_SCALE else 0
    return transformer.scale(q, sign), -scale if sign else 1.0, sign


def _as_start(start: int) -> int:
    return as_integer("start", start, 0, 1 << 30)


def _seen(q: Array, causal: bool, start: int, *keys: Array) -> tuple[Array, ...]:
    """Without the keys that no query sees. A cache may hold NaN there, and `0 * NaN` is NaN."""
    end = start + q.shape[2]
    return tuple(x[:, :, :end] for x in keys) if causal and end < keys[0].shape[2] else keys


@tile.entry
def _clear(out: tile.Out) -> None:
    out.store(0)


def _in_heads(array: Array, config: configs.Config) -> object:
    return tile.partition(array, (1, 1, *config.piece)[: array.ndim])


@planned
def attention(
    q: Array,
    k: Array,
    v: Array,
    causal: bool = False,
    scale: float | None = None,
    *,
    start: int = 0,
    return_lse: bool = False,
    out: Array | tuple[Array, Array] | None = None,
) -> Array:
    """`softmax(q @ k.mT * scale) @ v`, for arrays of shape (batch, heads, sequence, depth).

    `k` and `v` may have fewer heads, each for a group of those of `q`. `scale` defaults to
    `depth ** -0.5`. If `causal`, query `i` sees keys 0 to `start + i`. With `return_lse`, the
    result is a pair, whose second part is each query's `log(sum(exp(scores)))` in f32.
    """
    dtype, start, causal = _check_batches(q, k, v), _as_start(start), as_flag("causal", causal)
    if as_flag("return_lse", return_lse):
        y, lse = outputs(out, q, (q.shape, dtype), (q.shape[:-1], tile.f32), q=q, k=k, v=v)
    else:
        y, lse = output(out, q, q.shape, dtype, q=q, k=k, v=v), None
    q, scale, _ = _with_positive_scale(q, scale)
    k, v = _seen(q, causal, start, k, v)
    config = configs.for_attention(q.shape[2], q.shape[3], dtype, causal)
    partitions = _in_heads(y, config), _in_heads(lse, config) if return_lse else None
    config.applied_to(kernels.attention)(*partitions, q, k, v, scale, causal, start, config.step)
    return (y, lse) if return_lse else y


@planned
def attention_backward(
    dy: Array,
    q: Array,
    k: Array,
    v: Array,
    y: Array,
    lse: Array,
    causal: bool = False,
    scale: float | None = None,
    *,
    start: int = 0,
    out: tuple[Array, Array, Array] | None = None,
) -> tuple[Array, Array, Array]:
    """`(dq, dk, dv)`, where `y, lse = attention(q, k, v, ..., return_lse=True)`."""
    dtype, start, causal = _check_batches(q, k, v), _as_start(start), as_flag("causal", causal)
    check("dy", dy, [dtype], q.shape)
    check("y", y, [dtype], q.shape)
    check("lse", lse, [tile.f32], q.shape[:-1])
    forms, depth = [(x.shape, dtype) for x in (q, k, v)], q.shape[-1]
    dq, dk, dv = outputs(out, dy, *forms, dy=dy, q=q, k=k, v=v, y=y, lse=lse)
    q, scale, sign = _with_positive_scale(q, scale)
    k, v, *of_keys = _seen(q, causal, start, k, v, dk, dv)
    delta, settings = empty(dy, lse.shape, tile.f32), (scale, causal, start)

    config = configs.for_gradients(q.shape[2], depth, dtype)
    partitions = _in_heads(dq, config), _in_heads(delta, config)
    kernels.attention_query_backward(*partitions, dy, q, k, v, y, lse, *settings, config.step)
    config = configs.for_gradients(k.shape[2], depth, dtype, accumulators=2)
    partitions = _in_heads(of_keys[0], config), _in_heads(of_keys[1], config)
    kernels.attention_key_backward(*partitions, dy, q, k, v, lse, delta, *settings, config.step)
    if k.shape != dk.shape:
        for gradient in dk, dv:
            over_positions(_clear, [gradient[:, :, k.shape[2] :]], [])
    if sign != 1:
        transformer.scale(dq, sign, out=dq)
    return dq, dk, dv


@planned
def varlen_attention(
    q: Array,
    k: Array,
    v: Array,
    offsets: Array,
    causal: bool = False,
    scale: float | None = None,
    *,
    key_offsets: Array | None = None,
    out: Array | None = None,
) -> Array:
    """`attention` within each of several sequences, in arrays of shape (tokens, heads, depth).

    Sequence `s` has the tokens from `offsets[s]` to `offsets[s + 1]`. Its keys lie at the same
    place, or at `key_offsets`. If `causal`, its last query sees all of its keys.
    """
    dtype = _check_heads(q, k, v, *["tokens, heads, depth"] * 2)
    (tokens, _, depth), causal = q.shape, as_flag("causal", causal)
    check_offsets("offsets", offsets, tokens)
    if key_offsets is None:
        check("k", k, shape=(tokens, *k.shape[1:]))
        key_offsets = offsets
    check_offsets("key_offsets", key_offsets, k.shape[0], offsets.shape)
    out = output(out, q, q.shape, dtype, q=q, k=k, v=v)
    q, scale, _ = _with_positive_scale(q, scale)
    config = configs.for_attention(tokens, depth, dtype, causal=True)
    pieces = tile.partition(out, (config.piece[0], 1, config.piece[1]), offsets=offsets)
    kernel = config.applied_to(kernels.varlen_attention)
    kernel(pieces, q, k, v, key_offsets, scale, causal, config.step)
    return out


@planned
def paged_attention(
    q: Array,
    k: Array,
    v: Array,
    table: Array,
    lengths: Array,
    scale: float | None = None,
    *,
    out: Array | None = None,
) -> Array:
    """`attention` of one query for each sequence, in `q` of shape (batch, heads, depth).

    `k` and `v` have shape (pages, heads, page size, depth). Sequence `b` has the first
    `lengths[b]` keys of the pages `table[b]`.
    """
    dtype = _check_heads(q, k, v, "batch, heads, depth", "pages, heads, page size, depth")
    batch, heads, depth = q.shape
    check("table", table, INDICES)
    check_axes("table", table, "batch", "pages")
    check("table", table, INDICES, (batch, table.shape[1]))
    check("lengths", lengths, INDICES, (batch,))
    if not k.shape[2]:
        raise refuse("k", "has pages of no keys")
    out = output(out, q, q.shape, dtype, q=q, k=k, v=v)
    q, scale, _ = _with_positive_scale(q, scale)
    config = configs.for_decoding(q.shape, k.shape, table.shape[1], dtype)
    kernel = config.applied_to(kernels.paged_attention)
    inputs = q, k, v, table, lengths, scale, config.step, k.shape[2]
    if config.parts == 1:
        kernel(_in_heads(out[None], config), None, *inputs)
        return out
    ys, lse = (empty(q, (config.parts, *shape), tile.f32) for shape in (q.shape, (batch, heads)))
    kernel(_in_heads(ys, config), _in_heads(lse, config), *inputs)
    most = max(pieces.power_of_two(config.parts), _FEW_PARTS)
    return kernels.merge_attention(tile.partition(out, (1, 1, depth)), ys, lse, most)
