"""Attention of one query for each sequence, against keys of shape (pages, heads, page size, depth).

`out` has shape (parts, batch, heads, depth), and each part attends to its share of the keys.
A piece holds heads of one group, which read their keys once. Of the `options`, the window and the
cap are taken. Keys before the window are not read, since their slots may have been given up.
"""

import math

import tiledsl as tile

from ._device import online_softmax as online
from ._device import scores
from ._device.rows import LEAST_F32
from ._device.scores import Head, Options


def _seen_keys(lengths: tile.Tensor, most: int, options: Options) -> tuple[int, int]:
    """The first of this block's sequence, and the one after its last."""
    length = min(lengths[tile.block_id(1)], most)
    return max(length - options.window, 0) if options.has_window else 0, length


def _share(low: int, high: int) -> tuple[int, int]:
    """This block's part of those trips."""
    part, size = tile.block_id(0), tile.cdiv(high - low, tile.num_blocks(0))
    return low + part * size, min(low + (part + 1) * size, high)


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
    BN: tile.Const[int],
    size: tile.Const[int],
    options: Options,
) -> None:
    """A trip takes `BN` keys of one page of that `size`."""
    assert scale > 0 and size == k.shape[2]
    b, h = tile.block_id(1), out.origin[2] // (q.shape[1] // k.shape[1])
    (heads, D), head = out.shape[2:], Head(options, scale, False, 0, b, h)
    oldest, length = _seen_keys(lengths, table.shape[1] * size, options)
    per_page = tile.cdiv(size, BN)
    high = length // size * per_page + tile.cdiv(length % size, BN)
    low = oldest // size * per_page + oldest % size // BN if options.has_window else 0
    first, last = _share(low, high)  # After the load, its division would cost 23 more registers.
    tq, state = q.load_like(out).reshape((heads, D)), online.begin(heads, D)
    for j in range(first, last):
        page, used = table[b, j // per_page], length - j // per_page * size
        stale = max(oldest - j // per_page * size, 0) if options.has_window else 0
        keys, place = slice(stale if options.has_window else None, used), j % per_page - stale // BN
        tk, tv = [x[page, h, keys].partition((BN, D)).load((place, 0)) for x in (k, v)]
        s, factor = scores.capped(head, tq @ tk.T, tq.dtype)
        state = online.add(state, s, factor if 0 <= page < k.shape[0] else math.nan, tv)
    y, log_sum = online.finish(state)
    out.store(y)
    if lse is not None:
        lse.store(log_sum)


@tile.entry
def gathered_attention(
    out: tile.Out,
    lse: tile.Out | None,
    q: tile.Tensor,
    k: tile.Tensor,
    v: tile.Tensor,
    table: tile.Tensor,
    lengths: tile.Tensor,
    scale: float,
    BN: tile.Const[int],
    size: tile.Const[int],
    options: Options,
) -> None:
    """A trip gathers `BN` keys from any pages, at the cost of an index for each."""
    assert scale > 0 and size == k.shape[2]
    b, h = tile.block_id(1), out.origin[2] // (q.shape[1] // k.shape[1])
    (heads, D), head = out.shape[2:], Head(options, scale, False, 0, b, h)
    oldest, length = map(int, _seen_keys(lengths, table.shape[1] * size, options))
    tq, state = q.load_like(out).reshape((heads, D)), online.begin(heads, D)
    is_lost = tile.zeros((BN,), tile.bool)
    for j in range(*_share(0, tile.cdiv(length - oldest, BN))):
        keys = oldest + j * BN + tile.iota(BN)
        pages = table[b].gather((keys // size,), keys < length, pad=-1)
        places = pages[:, None], keys[:, None] % size, tile.iota(D)
        tk, tv = [x[:, h].gather(places, pad=0) for x in (k, v)]
        s, factor = scores.capped(head, tq @ tk.T, tq.dtype)
        state = online.add(state, tile.where(keys < length, s, -math.inf), factor, tv)
        is_lost |= (keys < length) & ((pages < 0) | (pages >= k.shape[0]))
    y, log_sum = [tile.where(is_lost.any(), math.nan, each) for each in online.finish(state)]
    out.store(y)
    if lse is not None:
        lse.store(log_sum)


@tile.entry
def merge_attention(
    out: tile.Out, parts: tile.Tensor, lse: tile.Tensor, most: tile.Const[int]
) -> None:
    """Joins up to `most` parts. A piece is one head of one sequence."""
    assert parts.shape[0] <= most
    b, h = tile.block_id(0), tile.block_id(1)
    logs = lse[:most, b, h].load()[:, None]
    weights = tile.exp(logs - tile.maximum(tile.max(logs), LEAST_F32))
    ys, total = parts[:most, b, h, : out.shape[2]].load(), tile.sum(weights)
    out.store(tile.sum(ys * weights, axis=0) * tile.where(total == 0, 0, 1 / total))
