"""The gradients of the kernels of `flash`, given their result `y` and their `lse`.

With options, those of `attention` are derived from `linearised_attention`. The others are written
out: they are faster, and a derived pass cannot give a ragged array's keys one owner each.
"""

from collections.abc import Callable, Sequence

import tiledsl as tile

from ._device import scores
from ._device.online_softmax import LOG2_E
from ._device.rows import LEAST_F32
from ._device.scores import Head, Options, depths_of, range_of, rows_like

NOTES_ALIGNMENT = 4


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
        s, factor = scores.capped(head, tq @ ks.load((j, 0)).T, tq.dtype)
        s, factor = scores.adjusted(head, s, factor, first, j * BN)
        p, kept = tile.exp(s * factor - top), scores.survivors(head, first, j * BN, s.shape)
        total += tile.sum(p, axis=1, keepdims=True)
        acc = tile.mma((p if kept is None else p * kept).astype(v.dtype), vs.load((j, 0)), acc)
    if options.sinks is not None:
        total += tile.exp(scores.of_head(options.sinks, head) - top)
    out[0, 0].store(acc - total * rows_like(y, out, DV))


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
        capped, factor = scores.capped(head, s, tq.dtype)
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
    q: tile.Tensor,
    dy: tile.Tensor,
    notes_of: Callable[[int], Sequence[tile.Tile]],
    first_key: int,
    BM: int,
) -> tuple[tile.Tile, tile.Tile]:
    """Adds what one head gives to `dk / scale` and `dv`.

    `notes_of` gives `lse` in base 2 and `delta` for a tile of queries. Scores are transposed here,
    so that a row of each tile belongs to one of the piece's keys.
    """
    (sum_dk, sum_dv), (tk, tv) = sums, keys
    qs, dys = q.partition((BM, tk.shape[1])), dy.partition((BM, tv.shape[1]))
    low, high = scores.query_tiles(head, first_key, BM, tk.shape[0], qs.count[0])
    for i in range(low, high):
        top, mean_dp = notes_of(i)
        tq, tdy = qs.load((i, 0)), dys.load((i, 0))
        s, dp, first = tk @ tq.T, tv @ tdy.T, head.start + i * BM
        capped, factor = scores.capped(head, s, tq.dtype)
        s, factor = scores.adjusted(head, capped.T, factor, first, first_key)
        kept = scores.survivors(head, first, first_key, s.shape)
        p = tile.exp2(s.T * (factor * LOG2_E) - top)
        sum_dv = tile.mma((p if kept is None else p * kept.T).astype(q.dtype), tdy, sum_dv)
        ds = p * ((dp if kept is None else dp * kept.T) - mean_dp)
        sum_dk = tile.mma(_through_cap(head, ds, capped).astype(q.dtype), tq, sum_dk)
    return sum_dk, sum_dv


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
        head = Head(Options(), scale, causal, start, b, h)

        def notes_of(i: int, h: int = h) -> Sequence[tile.Tile]:
            top, mean_dp = [x[b, h].partition((BM,)).load((i,)) for x in (lse, delta)]
            return top * LOG2_E, mean_dp

        rows = q[b, h], dy[b, h], notes_of
        sum_dk, sum_dv = _add_key_gradients(head, (sum_dk, sum_dv), keys, *rows, first_key, BM)
    dk.store(sum_dk * scale)
    dv.store(sum_dv)


def _first_note(out: tile.Out, first_token: int) -> int:
    """Each sequence's notes start on 16 bytes, so that they can be loaded ahead."""
    return (first_token // NOTES_ALIGNMENT + out.segment) * NOTES_ALIGNMENT


@tile.entry
def varlen_query_backward(
    dq: tile.Out,
    notes: tile.Mut,
    dbias: tile.Sum | None,
    dsinks: tile.Sum | None,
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
    """`notes` gets each query's `lse` in base 2 and its `delta`, for `varlen_key_backward`."""
    assert scale > 0
    h, (D, DV) = tile.block_id(1) // (q.shape[1] // k.shape[1]), depths_of(options, dq)
    low, high = range_of(key_offsets, dq, k)
    head = scores.packed(
        options, scale, causal, dq, tile.block_id(1), dq.segment_range, (low, high)
    )
    BM, row, end = dq.shape[0], dq.origin[0] - dq.segment_range[0], dq.segment_range[1]
    tq, tdy, ty = rows_like(q, dq, D), rows_like(dy, dq, DV), rows_like(y, dq, DV)
    mean_dp = tile.sum(tdy.astype(tile.f32) * ty, axis=1)
    # That of a query that sees no key is made finite, or its weights would be NaN.
    top = tile.maximum(lse[:end][dq.origin[0] : dq.origin[0] + BM, head.h] * LOG2_E, LEAST_F32)
    first = _first_note(dq, dq.segment_range[0]) + row
    notes[0, head.h, first : first + BM], notes[1, head.h, first : first + BM] = top, mean_dp
    if dsinks is not None and options.sinks is not None:
        weights = tile.exp2(scores.of_head(options.sinks, head) * LOG2_E - top)
        dsinks[head.h].add(-tile.sum(weights * mean_dp))
    rows, keys = (tq, tdy, top[:, None], mean_dp), (k[low:high, h], v[low:high, h])
    dq.store(_query_gradient(head, rows, *keys, head.start + row, BN, dbias)[:, None])


@tile.entry
def varlen_key_backward(
    dk: tile.Out,
    dv: tile.Out,
    dy: tile.Tensor,
    q: tile.Tensor,
    k: tile.Tensor,
    v: tile.Tensor,
    notes: tile.Tensor,
    offsets: tile.Tensor,
    scale: float,
    causal: tile.Const[bool],
    BM: tile.Const[int],
    options: Options,
) -> None:
    """Here the outputs have the segments of the keys, and `offsets` those of the queries."""
    assert scale > 0
    group, first_key = q.shape[1] // k.shape[1], dk.origin[0] - dk.segment_range[0]
    low, high = range_of(offsets, dk, q)
    keys = rows_like(k, dk, dk.shape[2]), rows_like(v, dv, dv.shape[2])
    sum_dk, sum_dv = tile.zeros(keys[0].shape), tile.zeros(keys[1].shape)
    for h in range(tile.block_id(1) * group, (tile.block_id(1) + 1) * group):
        head = scores.packed(options, scale, causal, dk, h, (low, high), dk.segment_range)

        def notes_of(i: int, h: int = h) -> Sequence[tile.Tile]:
            first = _first_note(dk, low) + i * BM
            return [notes[n, h, first : first + BM].load(pad=0) for n in (0, 1)]

        rows = q[low:high, h], dy[low:high, h], notes_of
        sum_dk, sum_dv = _add_key_gradients(head, (sum_dk, sum_dv), keys, *rows, first_key, BM)
    dk.store(sum_dk[:, None] * scale)
    dv.store(sum_dv[:, None])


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
