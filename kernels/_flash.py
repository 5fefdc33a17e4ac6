"""Host functions for the kernels of `flash`."""

import math

import tiledsl as tile

from . import _tiles, _transformer
from . import flash as kernels
from ._arguments import as_float, as_integer, check, output, outputs, refuse
from ._arrays import Array, empty

_AXES = "batch", "heads", "sequence", "depth"
_DEEPEST_HEAD = 256
_LEAST_SCALE = 1e-37


def _check_heads(q: Array, k: Array, v: Array) -> tile.DType:
    dtype = check("q", q)
    for name, array in (("q", q), ("k", k)):
        check(name, array, [dtype])
        if array.ndim != len(_AXES):
            raise refuse(name, f"has shape {tuple(array.shape)}, not ({', '.join(_AXES)})")
    heads, depth = q.shape[1], q.shape[-1]
    if not 1 <= depth <= _DEEPEST_HEAD:
        raise refuse("q", f"has a depth of {depth}, which is not from 1 to {_DEEPEST_HEAD}")
    if not k.shape[1] or heads % k.shape[1]:
        raise refuse("k", f"has {k.shape[1]} heads, which do not divide the {heads} of `q`")
    check("k", k, shape=(q.shape[0], *k.shape[1:-1], depth))
    check("v", v, [dtype], k.shape)
    if q.shape[2] and not k.shape[2]:
        raise refuse("k", "has no keys to attend to")
    return dtype


def _with_positive_scale(q: Array, scale: float | None) -> tuple[Array, float, int]:
    """`q` and a scale that give the same scores, and the sign that `q` was multiplied by."""
    scale = q.shape[-1] ** -0.5 if scale is None else as_float("scale", scale)
    if not math.isfinite(scale):
        raise refuse("scale", f"is {scale}, which is not finite")
    if scale >= _LEAST_SCALE:
        return q, scale, 1
    sign = -1 if scale <= -_LEAST_SCALE else 0
    return _transformer.scale(q, sign), -scale if sign else 1.0, sign


def _as_start(start: int) -> int:
    return as_integer("start", start, 0, 1 << 30)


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
    dtype, start = _check_heads(q, k, v), _as_start(start)
    q, scale, _ = _with_positive_scale(q, scale)
    if return_lse:
        y, lse = outputs(out, q, (q.shape, dtype), (q.shape[:-1], tile.f32))
    else:
        y, lse = output(out, q, q.shape, dtype), None
    rows, keys = _tiles.for_attention(q.shape, dtype)
    pieces = tile.partition(y, (1, 1, rows, q.shape[-1]))
    lse_pieces = tile.partition(lse, (1, 1, rows)) if return_lse else None
    kernels.attention(pieces, lse_pieces, q, k, v, scale, bool(causal), start, keys)
    return (y, lse) if return_lse else y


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
    dtype, start, depth = _check_heads(q, k, v), _as_start(start), q.shape[-1]
    check("dy", dy, [dtype], q.shape)
    check("y", y, [dtype], q.shape)
    check("lse", lse, [tile.f32], q.shape[:-1])
    q, scale, sign = _with_positive_scale(q, scale)
    dq, dk, dv = outputs(out, dy, *((x.shape, dtype) for x in (q, k, v)))
    delta, settings = empty(dy, lse.shape, tile.f32), (scale, bool(causal), start)

    rows, keys = _tiles.for_query_gradient(q.shape, dtype)
    pieces = tile.partition(dq, (1, 1, rows, depth)), tile.partition(delta, (1, 1, rows))
    kernels.attention_query_backward(*pieces, dy, q, k, v, y, lse, *settings, keys)
    keys, rows = _tiles.for_key_gradient(k.shape, dtype)
    pieces = tile.partition(dk, (1, 1, keys, depth)), tile.partition(dv, (1, 1, keys, depth))
    kernels.attention_key_backward(*pieces, dy, q, k, v, lse, delta, *settings, rows)
    if sign != 1:
        _transformer.scale(dq, sign, out=dq)
    return dq, dk, dv
