"""Attention and its gradients, for arrays of shape (batch, heads, sequence, depth).

`k` and `v` may have fewer heads than `q`, and then each serves a group of neighbouring ones.
If `causal`, query `i` sees keys 0 to `start + i`. `lse` is each query's `log(sum(exp(scores)))`.
"""

import math

import tiledsl as tile

from ._device import online_softmax as online
from ._device.online_softmax import LOG2_E
from ._device.rows import LEAST_F32


def _hide_later_keys(scores: tile.Tile, first_query: int, first_key: int) -> tile.Tile:
    queries, keys = first_query + tile.iota(scores.shape[0]), first_key + tile.iota(scores.shape[1])
    return tile.where(keys <= queries[:, None], scores, -math.inf)


def _attend(
    tq: tile.Tile, k: tile.Tensor, v: tile.Tensor, scale: float, first: int | None, BN: int
) -> tuple[tile.Tile, tile.Tile]:
    """The result and `lse` of queries on one head. Given the `first` one's place, it is causal."""
    BM, D = tq.shape
    ks, vs = k.partition((BN, D)), v.partition((BN, D))
    state = online.begin(BM, D)
    for j in range(ks.count[0] if first is None else min(ks.count[0], tile.cdiv(first + BM, BN))):
        s = tq @ ks.load((j, 0)).T
        s = s if first is None else _hide_later_keys(s, first, j * BN)
        state = online.add(state, s, scale, vs.load((j, 0)))
    return online.finish(state)


@tile.entry
def attention(
    out: tile.Out,
    lse: tile.Out | None,
    q: tile.Tensor,
    k: tile.Tensor,
    v: tile.Tensor,
    scale: float,
    causal: tile.Const[bool] = False,
    start: int = 0,
    BN: tile.Const[int] = 128,
) -> None:
    assert scale > 0 and start >= 0
    b, h = tile.block_id(0), tile.block_id(1) // (q.shape[1] // k.shape[1])
    tq = q.load_like(out).reshape(out.shape[2:])
    first = start + out.origin[2] if causal else None
    y, log_sum = _attend(tq, k[b, h], v[b, h], scale, first, BN)
    out.store(y)
    if lse is not None:
        lse.store(log_sum)


@tile.entry
def varlen_attention(
    out: tile.Out,
    q: tile.Tensor,
    k: tile.Tensor,
    v: tile.Tensor,
    key_offsets: tile.Tensor,
    scale: float,
    causal: tile.Const[bool],
    BN: tile.Const[int] = 128,
) -> None:
    """For sequences laid end to end, in arrays of shape (tokens, heads, depth).

    `out` has a segment for each sequence. Queries are the last of their sequence.
    """
    assert scale > 0
    (BM, _, D), h = out.shape, tile.block_id(1) // (q.shape[1] // k.shape[1])
    low, high = key_offsets[out.segment], key_offsets[out.segment + 1]
    first = (high - low) - (out.segment_range[1] - out.origin[0]) if causal else None
    tq = q.load_like(out).reshape((BM, D))
    y, _ = _attend(tq, k[low:high, h], v[low:high, h], scale, first, BN)
    out.store(y[:, None])


@tile.entry
def paged_attention(
    out: tile.Out,
    lse: tile.Out | None,
    q: tile.Tensor,
    k: tile.Tensor,
    v: tile.Tensor,
    table: tile.Tensor,
    lengths: tile.Tensor,
    scale: float,
    BN: tile.Const[int] = 32,
    page_size: tile.Const[int | None] = None,
) -> None:
    """One query for each sequence, against keys of shape (pages, heads, page size, depth).

    `out` has shape (parts, batch, heads, depth), and each part attends to its share of the keys.
    A piece holds heads of one group, which read their keys once. A constant `page_size` saves
    each trip a division.
    """
    size = k.shape[2] if page_size is None else page_size
    assert scale > 0 and size == k.shape[2]
    part, b, h = tile.block_id(0), tile.block_id(1), out.origin[2] // (q.shape[1] // k.shape[1])
    heads, D = out.shape[2:]
    length, per_page = min(lengths[b], table.shape[1] * size), tile.cdiv(size, BN)
    tiles = length // size * per_page + tile.cdiv(length % size, BN)
    share = tile.cdiv(tiles, tile.num_blocks(0))
    tq, state = q.load_like(out).reshape((heads, D)), online.begin(heads, D)
    for j in range(part * share, min((part + 1) * share, tiles)):
        page, used = table[b, j // per_page], length - j // per_page * size
        tk, tv = [x[page, h, :used].partition((BN, D)).load((j % per_page, 0)) for x in (k, v)]
        state = online.add(state, tq @ tk.T, scale if 0 <= page < k.shape[0] else math.nan, tv)
    y, log_sum = online.finish(state)
    out.store(y)
    if lse is not None:
        lse.store(log_sum)


@tile.entry
def merge_attention(
    out: tile.Out, parts: tile.Tensor, lse: tile.Tensor, most: tile.Const[int]
) -> None:
    """Joins up to `most` parts of `paged_attention`. A piece is one head of one sequence."""
    assert parts.shape[0] <= most
    b, h = tile.block_id(0), tile.block_id(1)
    logs = lse[:most, b, h].load()[:, None]
    weights = tile.exp(logs - tile.maximum(tile.max(logs), LEAST_F32))
    ys, total = parts[:most, b, h, : out.shape[2]].load(), tile.sum(weights)
    out.store(tile.sum(ys * weights, axis=0) * tile.where(total == 0, 0, 1 / total))


@tile.entry
def attention_query_backward(
    dq: tile.Out,
    delta: tile.Out,
    dy: tile.Tensor,
    q: tile.Tensor,
    k: tile.Tensor,
    v: tile.Tensor,
    y: tile.Tensor,
    lse: tile.Tensor,
    scale: float,
    causal: tile.Const[bool] = False,
    start: int = 0,
    BN: tile.Const[int] = 64,
) -> None:
    """Also writes `delta`, each row's sum of `dy * y`, for `attention_key_backward`."""
    assert scale > 0 and start >= 0
    b, h = tile.block_id(0), tile.block_id(1) // (q.shape[1] // k.shape[1])
    (BM, D), first = dq.shape[2:], start + dq.origin[2]
    tq, tdy, ty = [x.load_like(dq).reshape((BM, D)) for x in (q, dy, y)]
    mean_dp = tile.sum(tdy.astype(tile.f32) * ty, axis=1)
    delta.store(mean_dp)
    top = lse.load_like(delta).reshape((BM, 1)) * LOG2_E
    ks, vs = k[b, h].partition((BN, D)), v[b, h].partition((BN, D))
    acc = tile.zeros((BM, D), tile.f32)
    for j in range(min(ks.count[0], tile.cdiv(first + BM, BN)) if causal else ks.count[0]):
        tk = ks.load((j, 0))
        s, dp = tq @ tk.T, tdy @ vs.load((j, 0)).T
        s = _hide_later_keys(s, first, j * BN) if causal else s
        ds = tile.exp2(s * (scale * LOG2_E) - top) * (dp - mean_dp[:, None])
        acc = tile.mma(ds.astype(k.dtype), tk, acc)
    dq.store(acc * scale)


@tile.entry
def attention_key_backward(
    dk: tile.Out,
    dv: tile.Out,
    dy: tile.Tensor,
    q: tile.Tensor,
    k: tile.Tensor,
    v: tile.Tensor,
    lse: tile.Tensor,
    delta: tile.Tensor,
    scale: float,
    causal: tile.Const[bool] = False,
    start: int = 0,
    BM: tile.Const[int] = 64,
) -> None:
    """Scores are transposed here, so that a row of each tile belongs to one of the piece's keys."""
    assert scale > 0 and start >= 0
    b, group = tile.block_id(0), q.shape[1] // k.shape[1]
    (BN, D), first_key = dk.shape[2:], dk.origin[2]
    tk, tv = [x.load_like(dk).reshape((BN, D)) for x in (k, v)]
    sum_dk, sum_dv = tile.zeros((BN, D), tile.f32), tile.zeros((BN, D), tile.f32)
    for h in range(tile.block_id(1) * group, (tile.block_id(1) + 1) * group):
        qs, dys = q[b, h].partition((BM, D)), dy[b, h].partition((BM, D))
        for i in range(max(first_key - start, 0) // BM if causal else 0, qs.count[0]):
            top, mean_dp = [x[b, h].partition((BM,)).load((i,)) for x in (lse, delta)]
            tq, tdy = qs.load((i, 0)), dys.load((i, 0))
            s, dp = tk @ tq.T, tv @ tdy.T
            s = _hide_later_keys(s.T, start + i * BM, first_key).T if causal else s
            p = tile.exp2(s * (scale * LOG2_E) - top * LOG2_E)
            sum_dv = tile.mma(p.astype(q.dtype), tdy, sum_dv)
            sum_dk = tile.mma((p * (dp - mean_dp)).astype(q.dtype), tq, sum_dk)
    dk.store(sum_dk * scale)
    dv.store(sum_dv)
