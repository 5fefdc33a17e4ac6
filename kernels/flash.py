"""Attention, for arrays of shape (batch, heads, sequence, depth).

`k` and `v` may have fewer heads than `q`, and then each serves a group of neighbouring ones.
If `causal`, query `i` sees keys 0 to `start + i`. `lse` is each query's `log(sum(exp(scores)))`.
"""

import math

import tiledsl as tile

from ._device import online_softmax as online
from ._device import scores
from ._device.scores import Head, Options, depths_of, range_of, rows_like


def _attend(
    head: Head, tq: tile.Tile, k: tile.Tensor, v: tile.Tensor, first: int, BN: int, DV: int
) -> tuple[tile.Tile, tile.Tile]:
    """The result and `lse` of the queries from position `first`."""
    BM, D = tq.shape
    ks, vs = k.partition((BN, D)), v.partition((BN, DV))
    state, (low, high) = online.begin(BM, DV), scores.key_tiles(head, first, BM, BN, ks.count[0])
    for j in range(low, high):
        s, factor = scores.capped(head, tq @ ks.load((j, 0)).T, tq.dtype)
        s, factor = scores.adjusted(head, s, factor, first, j * BN)
        kept = scores.survivors(head, first, j * BN, s.shape)
        state = online.add(state, s, factor, vs.load((j, 0)), kept)
    if head.options.sinks is not None:
        state = online.add_sink(state, scores.of_head(head.options.sinks, head))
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
    options: Options | None = None,
) -> None:
    assert scale > 0
    b, h = tile.block_id(0), tile.block_id(1) // (q.shape[1] // k.shape[1])
    options = Options() if options is None else options
    head = Head(options, scale, causal, start, b, tile.block_id(1))
    D, DV = depths_of(options, out)
    tq = rows_like(q, out, D)
    y, log_sum = _attend(head, tq, k[b, h], v[b, h], start + out.origin[2], BN, DV)
    out.store(y)
    if lse is not None:
        lse.store(log_sum)


@tile.entry
def varlen_attention(
    out: tile.Out,
    lse: tile.Out | None,
    q: tile.Tensor,
    k: tile.Tensor,
    v: tile.Tensor,
    key_offsets: tile.Tensor,
    scale: float,
    causal: tile.Const[bool],
    BN: tile.Const[int],
    options: Options,
) -> None:
    """For sequences laid end to end, in arrays of shape (tokens, heads, depth).

    `out` has a segment for each sequence. Queries are the last of their sequence.
    """
    assert scale > 0
    h = tile.block_id(1) // (q.shape[1] // k.shape[1])
    low, high = range_of(key_offsets, out, k)
    head = scores.packed(
        options, scale, causal, out, tile.block_id(1), out.segment_range, (low, high)
    )
    first, (D, DV) = head.start + out.origin[0] - out.segment_range[0], depths_of(options, out)
    y, log_sum = _attend(head, rows_like(q, out, D), k[low:high, h], v[low:high, h], first, BN, DV)
    out.store(y[:, None])
    if lse is not None:
        lse.store(log_sum[:, None])


@tile.entry
def find_padding(
    biases: tile.Out, spans: tile.Out, key_mask: tile.Tensor, chunk: tile.Const[int]
) -> None:
    """For a row of `key_mask`: a bias of 0 or -inf for each key, and the range of the real ones."""
    row, first, end = key_mask[tile.block_id(0)].partition((chunk,)), key_mask.shape[1], 0
    for j in range(row.count[0]):
        is_real, keys = row.load((j,), pad=0) != 0, j * chunk + tile.iota(chunk)
        biases[0].partition((chunk,)).store((j,), tile.where(is_real, 0, -math.inf))
        first = min(first, int(tile.where(is_real, keys, first).min()))
        end = max(end, int(tile.where(is_real, keys + 1, 0).max()))
    spans[0, 0], spans[0, 1] = first, end
