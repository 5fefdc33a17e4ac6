"""Host functions for the kernels of `flash`, `_flash_backward`, `_flash_unordered` and `_paged`."""

import math
from typing import Any

import tiledsl as tile

from .. import _flash_backward as backward
from .. import _flash_unordered as unordered
from .. import _paged as paged
from .. import flash as kernels
from .. import movement
from .._device.scores import Options
from .._private import maximum, planned, run_backward
from .._tiling import configs, pieces
from ..transformer import scale as scale_kernel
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
from .scores import FARTHEST, as_options, is_plain, like_scores

_DEEPEST_HEAD = 256
_LEAST_SCALE = 1e-37
_FEW_PARTS = 8
_CLEARING_BLOCKS = 128
_QUERIES_TO_PREPARE = 32
_varlen_bias_backward = backward.varlen_query_backward.options(ordered=False)
"""In order, each ragged piece would need a copy of the whole gradient."""


def _check_heads(q: Array, k: Array, v: Array, q_axes: str, k_axes: str) -> tile.DType:
    """In every layout, the heads come second and the depth last."""
    dtype = check("q", q)
    check("k", k, [dtype])
    check("v", v, [dtype])
    check_axes("q", q, *q_axes.split(", "))
    check_axes("k", k, *k_axes.split(", "))
    check_axes("v", v, *k_axes.split(", "))
    heads = q.shape[1]
    for name, depth in ("q", q.shape[-1]), ("v", v.shape[-1]):
        if not 1 <= depth <= _DEEPEST_HEAD:
            raise refuse(name, f"has a depth of {depth}, which is not from 1 to {_DEEPEST_HEAD}")
    if not k.shape[1] or heads % k.shape[1]:
        raise refuse("k", f"has {k.shape[1]} heads, which do not divide the {heads} of `q`")
    check("k", k, shape=(*k.shape[:-1], q.shape[-1]))
    check("v", v, shape=(*k.shape[:-1], v.shape[-1]))
    return dtype


def _check_batches(q: Array, k: Array, v: Array) -> tile.DType:
    dtype = _check_heads(q, k, v, *["batch, heads, sequence, depth"] * 2)
    check("k", k, shape=(q.shape[0], *k.shape[1:]))
    return dtype


def _check_sequences(
    q: Array, k: Array, v: Array, offsets: Array, key_offsets: Array | None
) -> tuple[tile.DType, Array]:
    """Also gives the offsets of the keys."""
    dtype = _check_heads(q, k, v, *["tokens, heads, depth"] * 2)
    check_offsets("offsets", offsets, q.shape[0])
    if key_offsets is None:
        check("k", k, shape=(q.shape[0], *k.shape[1:]))
        key_offsets = offsets
    check_offsets("key_offsets", key_offsets, k.shape[0], offsets.shape)
    return dtype, key_offsets


def _result_shape(q: Array, v: Array) -> pieces.Shape:
    return *q.shape[:-1], v.shape[-1]


def _check_results(dy: Array, y: Array, lse: Array, q: Array, v: Array, dtype: tile.DType) -> None:
    check("dy", dy, [dtype], _result_shape(q, v))
    check("y", y, [dtype], _result_shape(q, v))
    check("lse", lse, [tile.f32], q.shape[:-1])


def _scores_shape(q: Array, k: Array) -> pieces.Shape:
    return (*q.shape[:3], k.shape[2]) if q.ndim == 4 else (q.shape[1], q.shape[0], k.shape[0])


def _options(
    q: Array, k: Array, v: Array, causal: bool, start: int | None, given: dict[str, Any]
) -> Options:
    """`start` is None for sequences laid end to end."""
    *_, queries, keys = shape = _scores_shape(q, k)
    if start is None:
        reach = maximum(queries, keys)
    else:
        reach = start + queries if causal else maximum(start + queries, keys - start)
    depths = None if q.shape[-1] == v.shape[-1] else (int(q.shape[-1]), int(v.shape[-1]))
    return as_options(q, shape, reach, **given)._replace(depths=depths)


def _check_learned(given: dict[str, Any], **gradients: Array | None) -> None:
    for name, gradient in gradients.items():
        if gradient is not None:
            if (array := given.get(name[1:])) is None:
                raise refuse(name, f"is given, but `{name[1:]}` is not")
            dtype = check(name[1:], array)
            output(gradient, array, array.shape, dtype, name=name, **{name[1:]: array})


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
    return as_integer("start", start, -FARTHEST, FARTHEST)


def _seen(q: Array, causal: bool, start: int, *keys: Array) -> tuple[Array, ...]:
    """Without the keys that no query sees. A cache may hold NaN there, and `0 * NaN` is NaN."""
    end = maximum(start + q.shape[2], 0)
    return tuple(x[:, :, :end] for x in keys) if causal and end < keys[0].shape[2] else keys


def _in_heads(array: Array, config: configs.Config) -> object:
    return tile.partition(array, (1, 1, config.piece[0], array.shape[-1])[: len(array.shape)])


def _in_sequences(array: Array, config: configs.Config, offsets: Array) -> object:
    piece = (config.piece[0], 1, array.shape[-1])[: array.ndim]
    return tile.partition(array, piece, offsets=offsets)


def _results(
    out: Array, return_lse: bool, q: Array, k: Array, v: Array, dtype: tile.DType
) -> tuple[Array, ...]:
    """`y`, and `lse` or None."""
    if as_flag("return_lse", return_lse):
        forms = (_result_shape(q, v), dtype), (q.shape[:-1], tile.f32)
        return outputs(out, q, *forms, q=q, k=k, v=v)
    return output(out, q, _result_shape(q, v), dtype, q=q, k=k, v=v), None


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
    **options: Any,
) -> Array:
    """`softmax(q @ k.mT * scale) @ v`, for arrays of shape (batch, heads, sequence, depth).

    `k` and `v` may have fewer heads, each for a group of those of `q`. `scale` defaults to
    `depth ** -0.5`. If `causal`, query `i` sees keys 0 to `start + i`. With `return_lse`, the
    result is a pair, whose second part is each query's `log(sum(exp(scores)))` in f32.

    The `options` are `window`, `softcap`, `alibi_slopes`, `sinks`, `mask`, `bias`, `key_mask`,
    `dropout` and `seed`, as in docs/attention.md.
    """
    dtype, start, causal = _check_batches(q, k, v), _as_start(start), as_flag("causal", causal)
    y, lse = _results(out, return_lse, q, k, v, dtype)
    q, scale, _ = _with_positive_scale(q, scale)
    checked = _options(q, k, v, causal, start, options)
    k, v = _seen(q, causal, start, k, v)
    config = configs.for_attention(q.shape[2], q.shape[3], dtype, causal, checked)
    partitions = _in_heads(y, config), _in_heads(lse, config) if return_lse else None
    settings = scale, causal, start, config.step, None if is_plain(checked) else checked
    config.applied_to(kernels.attention)(*partitions, q, k, v, *settings)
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
    dbias: Array | None = None,
    dsinks: Array | None = None,
    ordered: bool = True,
    **options: Any,
) -> tuple[Array, Array, Array]:
    """`(dq, dk, dv)`, where `y, lse = attention(q, k, v, ..., return_lse=True)`.

    `dbias` and `dsinks` receive the gradients of those options. Unless `ordered`, `dq` may be
    added up by atomics, which is faster for long sequences and does not repeat its bits.
    """
    dtype, start, causal = _check_batches(q, k, v), _as_start(start), as_flag("causal", causal)
    _check_results(dy, y, lse, q, v, dtype)
    _check_learned(options, dbias=dbias, dsinks=dsinks)
    forms, depth = [(x.shape, dtype) for x in (q, k, v)], q.shape[-1]
    dq, dk, dv = outputs(out, dy, *forms, dy=dy, q=q, k=k, v=v, y=y, lse=lse)
    q, scale, sign = _with_positive_scale(q, scale)
    checked, settings = _options(q, k, v, causal, start, options), (scale, causal, start)
    dbias = like_scores("dbias", dbias, _scores_shape(q, k))
    k, v, *of_keys = _seen(q, causal, start, k, v, dk, dv)

    may_reorder = not as_flag("ordered", ordered) and is_plain(checked) and not causal
    if may_reorder and (tiles := configs.for_unordered_gradients(k.shape[2], depth, dtype)):
        _add_gradients((dq, dk, dv), (dy, q, k, v), y, lse, scale, tiles)
    elif is_plain(checked) and start >= 0:
        config = configs.for_gradients(q.shape[2], depth, dtype, checked)
        delta = empty(dy, lse.shape, tile.f32)
        partitions = _in_heads(dq, config), _in_heads(delta, config)
        backward.attention_query_backward(*partitions, dy, q, k, v, y, lse, *settings, config.step)
        config = configs.for_gradients(k.shape[2], depth, dtype, checked, accumulators=2)
        partitions = _in_heads(of_keys[0], config), _in_heads(of_keys[1], config)
        backward.attention_key_backward(
            *partitions, dy, q, k, v, lse, delta, *settings, config.step
        )
    else:
        config = configs.for_derived_gradients(q.shape[2], k.shape[2], depth, dtype, checked)
        names = "q", "k", "v", "options.bias", "options.sinks"
        wanted = {n: x for n, x in zip(names, (dq, *of_keys, dbias, dsinks)) if x is not None}
        values = _in_heads(tile.spec(dy.shape, dtype), config), q, k, v, y, lse, *settings
        run_backward(backward.linearised_attention, wanted, dy, *values, config.step, checked)
    if k.shape != dk.shape:
        for gradient in dk, dv:
            over_positions(movement.fill, [gradient[:, :, k.shape[2] :]], [], 0.0)
    if sign != 1:
        transformer.scale(dq, sign, out=dq)
    return dq, dk, dv


def _add_gradients(
    gradients: tuple[Array, ...],
    inputs: tuple[Array, ...],
    y: Array,
    lse: Array,
    scale: float,
    config: configs.Config,
) -> None:
    (dq, dk, dv), dy, piece = gradients, inputs[0], (1, 1, _QUERIES_TO_PREPARE, config.piece[1])
    padded = *lse.shape[:2], tile.cdiv(lse.shape[2], config.step) * config.step
    sums, notes = empty(dy, (*padded, piece[3]), tile.f32), empty(dy, (2, *padded), tile.f32)
    unordered.prepare_queries(tile.partition(sums, piece), notes, dy, y, lse)
    partitions = _in_heads(dk, config), _in_heads(dv, config)
    unordered.attention_backward(*partitions, sums, *inputs, notes, scale, config.step)
    scale_kernel(tile.partition(dq, piece), sums[:, :, : dq.shape[2]], scale)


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
    return_lse: bool = False,
    out: Array | tuple[Array, Array] | None = None,
    **options: Any,
) -> Array:
    """`attention` within each of several sequences, in arrays of shape (tokens, heads, depth).

    Sequence `s` has the tokens from `offsets[s]` to `offsets[s + 1]`. Its keys lie at the same
    place, or at `key_offsets`. Its last query has the position of its last key.
    """
    dtype, key_offsets = _check_sequences(q, k, v, offsets, key_offsets)
    (y, lse), causal = _results(out, return_lse, q, k, v, dtype), as_flag("causal", causal)
    q, scale, _ = _with_positive_scale(q, scale)
    checked = _options(q, k, v, causal, None, options)
    config = configs.for_attention(q.shape[0], q.shape[2], dtype, True, checked)
    partitions = [None if x is None else _in_sequences(x, config, offsets) for x in (y, lse)]
    kernel = config.applied_to(kernels.varlen_attention)
    kernel(*partitions, q, k, v, key_offsets, scale, causal, config.step, checked)
    return (y, lse) if return_lse else y


@planned
def clear_outside(y: Array, lse: Array, offsets: Array) -> None:
    """Gives zeros to the tokens of no sequence."""
    backward.clear_outside[_CLEARING_BLOCKS](((y, offsets), (lse[..., None], offsets)))


@planned
def varlen_attention_backward(
    dy: Array,
    q: Array,
    k: Array,
    v: Array,
    y: Array,
    lse: Array,
    offsets: Array,
    causal: bool = False,
    scale: float | None = None,
    *,
    key_offsets: Array | None = None,
    out: tuple[Array, Array, Array] | None = None,
    dbias: Array | None = None,
    dsinks: Array | None = None,
    **options: Any,
) -> tuple[Array, Array, Array]:
    """As `attention_backward`, for `varlen_attention`. Tokens of no sequence get zeros."""
    dtype, key_offsets = _check_sequences(q, k, v, offsets, key_offsets)
    _check_results(dy, y, lse, q, v, dtype)
    _check_learned(options, dbias=dbias, dsinks=dsinks)
    forms, causal = [(x.shape, dtype) for x in (q, k, v)], as_flag("causal", causal)
    dq, dk, dv = outputs(out, dy, *forms, dy=dy, q=q, k=k, v=v, y=y, lse=lse)
    q, scale, sign = _with_positive_scale(q, scale)
    checked = _options(q, k, v, causal, None, options)
    dbias = like_scores("dbias", dbias, _scores_shape(q, k))
    backward.clear_outside[_CLEARING_BLOCKS](((dq, offsets), (dk, key_offsets), (dv, key_offsets)))

    slots = (q.shape[0] // backward.NOTES_ALIGNMENT + offsets.shape[0]) * backward.NOTES_ALIGNMENT
    notes, inputs = empty(q, (2, q.shape[1], slots), tile.f32), (dy, q, k, v)
    config = configs.for_gradients(q.shape[0], q.shape[2], dtype, checked)
    kernel = backward.varlen_query_backward if dbias is None else _varlen_bias_backward
    settings = key_offsets, scale, causal, config.step, checked
    kernel(_in_sequences(dq, config, offsets), notes, dbias, dsinks, *inputs, y, lse, *settings)
    config = configs.for_packed_keys(k.shape[0], q.shape[2], dtype, checked)
    partitions = [_in_sequences(x, config, key_offsets) for x in (dk, dv)]
    settings = offsets, scale, causal, config.step, checked
    backward.varlen_key_backward(*partitions, *inputs, notes, *settings)
    if sign != 1:
        transformer.scale(dq, sign, out=dq)
    return dq, dk, dv


@planned
def paged_attention(
    q: Array,
    k: Array,
    v: Array,
    table: Array,
    lengths: Array,
    scale: float | None = None,
    *,
    window: int | None = None,
    softcap: float | None = None,
    out: Array | None = None,
) -> Array:
    """`attention` of one query for each sequence, in `q` of shape (batch, heads, depth).

    `k` and `v` have shape (pages, heads, page size, depth). Sequence `b` has the first
    `lengths[b]` keys of the pages `table[b]`, or the last `window` of those.
    """
    dtype = _check_heads(q, k, v, "batch, heads, depth", "pages, heads, page size, depth")
    check("v", v, shape=k.shape)
    batch, heads, depth = q.shape
    check("table", table, INDICES)
    check_axes("table", table, "batch", "pages")
    check("table", table, INDICES, (batch, table.shape[1]))
    check("lengths", lengths, INDICES, (batch,))
    if not k.shape[2]:
        raise refuse("k", "has pages of no keys")
    out = output(out, q, q.shape, dtype, q=q, k=k, v=v)
    q, scale, _ = _with_positive_scale(q, scale)
    keys = table.shape[1] * k.shape[2]
    options = as_options(q, (heads, 1, keys), keys, window=window, softcap=softcap)
    config = configs.for_decoding(q.shape, k.shape, table.shape[1], dtype, options.window)
    kernel = config.applied_to(
        paged.paged_attention if config.warps == 1 else paged.gathered_attention
    )
    inputs = q, k, v, table, lengths, scale, config.step, k.shape[2], options
    if config.parts == 1:
        kernel(_in_heads(out[None], config), None, *inputs)
        return out
    ys, lse = (empty(q, (config.parts, *shape), tile.f32) for shape in (q.shape, (batch, heads)))
    kernel(_in_heads(ys, config), _in_heads(lse, config), *inputs)
    most = max(pieces.power_of_two(config.parts), _FEW_PARTS)
    return paged.merge_attention(tile.partition(out, (1, 1, depth)), ys, lse, most)
