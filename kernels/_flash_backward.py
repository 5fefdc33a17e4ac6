"""The gradients of the kernels of `flash`, given their result `y` and their `lse`.

With options, those of `attention` are derived from `linearised_attention`. The others are written
out: they are faster, and a derived pass cannot give a ragged array's keys one owner each.
"""

from collections.abc import Sequence

import tiledsl as tile

from ._device import scores
from ._device.online_softmax import LOG2_E
from ._device.rows import LEAST_F32
from ._device.scores import Head, Options, depths_of, rows_like

_CHUNK = 1024


@tile.entry
def linearised_attention(
    out: tile.Out,
    q: tile.Tensor,
    k: tile.Tensor,
    v: tile.Tensor,
    y: tile.Tensor,
    lse: tile.Tensor,
    scale: float,
    causal: tile.Const[bool],
    start: int,
    BN: tile.Const[int],
    options: Options,
) -> None:
    """It is never run. It has attention's gradients, and its plain sums need nothing saved.

    Weights that `lse` divides have a `total` of 1, and there `acc / total` changes as
    `acc - total * y` does.
    """
    b, h = tile.block_id(0), tile.block_id(1) // (q.shape[1] // k.shape[1])
    head = Head(options, scale, causal, start, b, tile.block_id(1))
    BM, (D, DV), row = out.shape[2], depths_of(options, out), out.origin[2]
    tq, first = rows_like(q, out, D), start + row
    top = tile.maximum(lse[b, head.h, row : row + BM].load(), LEAST_F32)[:, None]
    ks, vs = k[b, h].partition((BN, D)), v[b, h].partition((BN, DV))
    acc, total = tile.zeros((BM, DV)), tile.zeros((BM, 1))
    low, high = scores.key_tiles(head, first, BM, BN, ks.count[0])
    for j in range(low, high):
        s, factor = scores.capped(head, tq @ ks.load((j, 0)).T)
        s, factor = scores.adjusted(head, s, factor, first, j * BN)
        p, kept = tile.exp(s * factor - top), scores.survivors(head, first, j * BN, s.shape)
        total += tile.sum(p, axis=1, keepdims=True)
        acc = tile.mma((p if kept is None else p * kept).astype(v.dtype), vs.load((j, 0)), acc)
    if options.sinks is not None:
        total += tile.exp(scores.of_head(options.sinks, head) - top)
    out.store(acc - total * rows_like(y, out, DV))


def _through_cap(head: Head, ds: tile.Tile, capped: tile.Tile) -> tile.Tile:
    return ds if head.options.softcap is None else ds * (1 - capped * capped)


def _query_gradient(
    head: Head,
    rows: tuple[tile.Tile, tile.Tile, tile.Tile, tile.Tile],
    k: tile.Tensor,
    v: tile.Tensor,
    first: int,
    BN: int,
    dbias: tile.Sum | None = None,
) -> tile.Tile:
    """`rows` has `q`, `dy`, `lse` in base 2, and `delta`, for the queries from position `first`."""
    tq, tdy, top, mean_dp = rows
    (BM, D), DV = tq.shape, tdy.shape[1]
    ks, vs = k.partition((BN, D)), v.partition((BN, DV))
    acc, (low, high) = tile.zeros((BM, D)), scores.key_tiles(head, first, BM, BN, ks.count[0])
    for j in range(low, high):
        tk = ks.load((j, 0))
        s, dp = tq @ tk.T, tdy @ vs.load((j, 0)).T
        capped, factor = scores.capped(head, s)
        s, factor = scores.adjusted(head, capped, factor, first, j * BN)
        kept = scores.survivors(head, first, j * BN, s.shape)
        p = tile.exp2(s * (factor * LOG2_E) - top)
        ds = p * ((dp if kept is None else dp * kept) - mean_dp[:, None])
        if dbias is not None:
            repeats = tuple(axis for axis in (0, 1) if scores.repeats(dbias, 2 + axis))
            part = scores.part_of(dbias, head, first, j * BN, s.shape)
            part.add(ds.sum(repeats, keepdims=True) if repeats else ds)
        acc = tile.mma(_through_cap(head, ds, capped).astype(k.dtype), tk, acc)
    return acc * head.scale


def _add_key_gradients(
    head: Head,
    sums: tuple[tile.Tile, tile.Tile],
    keys: Sequence[tile.Tile],
    rows: Sequence[tile.Tensor],
    first_key: int,
    BM: int,
    may_see_none: bool,
) -> tuple[tile.Tile, tile.Tile]:
    """Adds what one head gives to `dk / scale` and `dv`. `rows` has `q`, `dy`, `lse` and `delta`.

    Scores are transposed here, so that a row of each tile belongs to one of the piece's keys.
    """
    (sum_dk, sum_dv), (tk, tv), (q, dy, lse, delta) = sums, keys, rows
    qs, dys = q.partition((BM, tk.shape[1])), dy.partition((BM, tv.shape[1]))
    low, high = scores.query_tiles(head, first_key, BM, tk.shape[0], qs.count[0])
    for i in range(low, high):
        top, mean_dp = [x.partition((BM,)).load((i,)) for x in (lse, delta)]
        tq, tdy = qs.load((i, 0)), dys.load((i, 0))
        s, dp, first = tk @ tq.T, tv @ tdy.T, head.start + i * BM
        capped, factor = scores.capped(head, s)
        s, factor = scores.adjusted(head, capped.T, factor, first, first_key)
        kept = scores.survivors(head, first, first_key, s.shape)
        p = tile.exp2(s.T * (factor * LOG2_E) - _in_base_two(top, may_see_none))
        sum_dv = tile.mma((p if kept is None else p * kept.T).astype(q.dtype), tdy, sum_dv)
        ds = p * ((dp if kept is None else dp * kept.T) - mean_dp)
        sum_dk = tile.mma(_through_cap(head, ds, capped).astype(q.dtype), tq, sum_dk)
    return sum_dk, sum_dv


def _in_base_two(lse: tile.Tile, may_see_none: bool) -> tile.Tile:
    """That of a query that sees no key is made finite, or its weights would be NaN."""
    return tile.maximum(lse * LOG2_E, LEAST_F32) if may_see_none else lse * LOG2_E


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
    top = _in_base_two(lse.load_like(delta).reshape((BM, 1)), False)
    head = Head(Options(), scale, causal, start, b, tile.block_id(1))
    dq.store(_query_gradient(head, (tq, tdy, top, mean_dp), k[b, h], v[b, h], first, BN))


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
    assert scale > 0 and start >= 0
    b, group = tile.block_id(0), q.shape[1] // k.shape[1]
    (BN, D), first_key = dk.shape[2:], dk.origin[2]
    keys = [x.load_like(dk).reshape((BN, D)) for x in (k, v)]
    sum_dk, sum_dv = tile.zeros((BN, D)), tile.zeros((BN, D))
    for h in range(tile.block_id(1) * group, (tile.block_id(1) + 1) * group):
        head, rows = (
            Head(Options(), scale, causal, start, b, h),
            [x[b, h] for x in (q, dy, lse, delta)],
        )
        sum_dk, sum_dv = _add_key_gradients(
            head, (sum_dk, sum_dv), keys, rows, first_key, BM, False
        )
    dk.store(sum_dk * scale)
    dv.store(sum_dv)


@tile.entry
def varlen_query_backward(
    dq: tile.Out,
    delta: tile.Out,
    dbias: tile.Sum | None,
    dy: tile.Tensor,
    q: tile.Tensor,
    k: tile.Tensor,
    v: tile.Tensor,
    y: tile.Tensor,
    lse: tile.Tensor,
    key_offsets: tile.Tensor,
    scale: float,
    causal: tile.Const[bool],
    BN: tile.Const[int],
    options: Options,
) -> None:
    assert scale > 0
    h, (D, DV) = tile.block_id(1) // (q.shape[1] // k.shape[1]), depths_of(options, dq)
    low, high = key_offsets[dq.segment], key_offsets[dq.segment + 1]
    head = scores.packed(
        options, scale, causal, dq, tile.block_id(1), dq.segment_range, (low, high)
    )
    tq, tdy, ty = rows_like(q, dq, D), rows_like(dy, dq, DV), rows_like(y, dq, DV)
    mean_dp = tile.sum(tdy.astype(tile.f32) * ty, axis=1)
    delta.store(mean_dp[:, None])
    rows = tq, tdy, _in_base_two(lse.load_like(delta), True), mean_dp
    first = (high - low) - (dq.segment_range[1] - dq.origin[0])
    dq.store(_query_gradient(head, rows, k[low:high, h], v[low:high, h], first, BN, dbias)[:, None])


@tile.entry
def varlen_key_backward(
    dk: tile.Out,
    dv: tile.Out,
    dy: tile.Tensor,
    q: tile.Tensor,
    k: tile.Tensor,
    v: tile.Tensor,
    lse: tile.Tensor,
    delta: tile.Tensor,
    offsets: tile.Tensor,
    scale: float,
    causal: tile.Const[bool],
    BM: tile.Const[int],
    options: Options,
) -> None:
    """Here the outputs have the segments of the keys, and `offsets` those of the queries."""
    assert scale > 0
    group, first_key = q.shape[1] // k.shape[1], dk.origin[0] - dk.segment_range[0]
    low, high = offsets[dk.segment], offsets[dk.segment + 1]
    keys = rows_like(k, dk, dk.shape[2]), rows_like(v, dv, dv.shape[2])
    sum_dk, sum_dv = tile.zeros(keys[0].shape), tile.zeros(keys[1].shape)
    for h in range(tile.block_id(1) * group, (tile.block_id(1) + 1) * group):
        head = scores.packed(options, scale, causal, dk, h, (low, high), dk.segment_range)
        rows = [x[low:high, h] for x in (q, dy, lse, delta)]
        sum_dk, sum_dv = _add_key_gradients(head, (sum_dk, sum_dv), keys, rows, first_key, BM, True)
    dk.store(sum_dk[:, None] * scale)
    dv.store(sum_dv[:, None])


@tile.entry
def varlen_sinks_backward(
    dsinks: tile.Out, sinks: tile.Tensor, lse: tile.Tensor, delta: tile.Tensor, offsets: tile.Tensor
) -> None:
    """A piece is one head."""
    h, total = tile.block_id(0), tile.zeros(_CHUNK)
    tokens = slice(offsets[0], offsets[offsets.shape[0] - 1])
    tops, means = [x[tokens, h].partition((_CHUNK,)) for x in (lse, delta)]
    for j in range(tops.count[0]):
        weights = tile.exp(sinks[h].fill(0) - tile.maximum(tops.load((j,)), LEAST_F32))
        total -= (weights * means.load((j,))).fill(0)
    dsinks.store(total.sum())


@tile.entry
def clear_outside(outs: tuple[tuple[tile.Mut, tile.Tensor], ...]) -> None:
    """For each array and its offsets: zeros for the tokens of no sequence."""
    for x, offsets in outs:
        piece = 1, 16, tile.static(x.shape[2])
        for rest in x[: offsets[0]], x[offsets[offsets.shape[0] - 1] :]:
            pieces = rest.partition(piece)
            for i in range(tile.block_id(0), pieces.count[0], tile.num_blocks(0)):
                for j in range(pieces.count[1]):
                    pieces.store((i, j, 0), 0)
