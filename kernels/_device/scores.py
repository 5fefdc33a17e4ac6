"""What attention's options make of the products of queries and keys, and which tiles they hide.

A key's position is its index in its sequence, and a query's is `start` more than its index.
"""

import math
from typing import Any, NamedTuple

import tiledsl as tile

_HIDING_BIAS = -(2.0**24)
"""A bias of this or less, which would leave a score no fraction, hides its key."""
_ROUGH_CAP = 64
"""A tanh from a sigmoid takes a third of the instructions, but its error does not shrink near 0.
Up to this cap, that error in a score is far below the rounding of a weight to 16 bits."""


class Options(NamedTuple):
    """Each array that has a value for a score has the axes (batch, heads, queries, keys), and
    repeats along those of size 1."""

    has_window: tile.Const[bool] = False
    window: int = 0
    softcap: tile.Const[float | None] = None
    slopes: tile.Tensor | None = None
    sinks: tile.Tensor | None = None
    mask: tile.Tensor | None = None
    bias: tile.Tensor | None = None
    padding: tuple[tile.Tensor, tile.Tensor] | None = None
    """What `flash.find_padding` writes."""
    dropout: tuple[float, int] | None = None
    """The probability, and the seed."""
    depths: tile.Const[tuple[int, int] | None] = None
    """Of the keys and of the values, if they differ."""


class Head(NamedTuple):
    """One head of one sequence."""

    options: Options
    scale: float
    causal: bool
    start: int
    b: int
    h: int
    origin: tuple[int, int] = (0, 0)
    """Its first query and key, in arrays that hold sequences end to end."""


def key_tiles(head: Head, first_query: int, BM: int, BN: int, count: int) -> tuple[int, int]:
    """The range of those that any of `BM` queries may see."""
    options, low, high = head.options, 0, count
    if head.causal or options.has_window:
        ahead = 0 if head.causal else options.window - 1
        high = min(high, tile.cdiv(first_query + BM + ahead, BN))
    if options.has_window:
        low = max(first_query - options.window + 1, 0) // BN
    if options.padding is not None:
        spans = options.padding[1]
        first, end = [spans[min(head.b, spans.shape[0] - 1), n] - head.origin[1] for n in (0, 1)]
        low, high = max(low, first // BN), min(high, tile.cdiv(end, BN))
    return low, high


def query_tiles(head: Head, first_key: int, BM: int, BN: int, count: int) -> tuple[int, int]:
    """The range of those that may see any of `BN` keys."""
    options, low, high = head.options, 0, count
    if head.causal or options.has_window:
        ahead = 0 if head.causal else options.window - 1
        low = max(first_key - ahead - head.start, 0) // BM
    if options.has_window:
        high = min(high, tile.cdiv(first_key + BN + options.window - 1 - head.start, BM))
    return low, high


def repeats(x: tile.Tensor | tile.Sum, axis: int) -> bool:
    return tile.static(min(x.shape[axis], 2)) == 1


def part_of(
    x: tile.Tensor | tile.Sum, head: Head, first_query: int, first_key: int, shape: tuple[int, ...]
) -> Any:
    """The window of `x` that broadcasts to a tile of scores."""
    place = head.b, head.h, head.origin[0] + first_query - head.start, head.origin[1] + first_key
    b, h, i, j = [0 if repeats(x, axis) else at for axis, at in enumerate(place)]
    rows, columns = [1 if repeats(x, 2 + axis) else size for axis, size in enumerate(shape)]
    return x[b, h, i : i + rows, j : j + columns]


def _positions(
    first_query: int, first_key: int, shape: tuple[int, ...], dtype: tile.DType = tile.i64
) -> tuple[tile.Tile, tile.Tile]:
    queries, keys = first_query + tile.iota(shape[0], dtype), first_key + tile.iota(shape[1], dtype)
    return queries[:, None], keys


def capped(head: Head, products: tile.Tile, dtype: tile.DType) -> tuple[tile.Tile, float]:
    """A tile, and the positive number that makes scores of it. The factors had that dtype."""
    cap = head.options.softcap
    if cap is None:
        return products, head.scale
    if dtype.bits > 16 or cap > _ROUGH_CAP:
        return tile.tanh(products * (head.scale / cap)), cap
    return 2 * tile.sigmoid(products * (2 * head.scale / cap)) - 1, cap


def adjusted(
    head: Head, s: tile.Tile, factor: float, first_query: int, first_key: int
) -> tuple[tile.Tile, float]:
    """The same, with the biases added, and -inf for each key that is hidden."""
    options, place = head.options, (first_query, first_key, s.shape)
    if options.slopes is not None:
        queries, keys = _positions(*place, tile.i32)
        slope = of_head(options.slopes, head) / factor
        s = s - slope * abs((keys - queries).astype(tile.f32))
    if options.bias is not None:
        bias = part_of(options.bias, head, *place).load(pad=0).astype(tile.f32)
        s, factor = s * factor + tile.where(bias <= _HIDING_BIAS, -math.inf, bias), 1.0
    if options.padding is not None:
        s = s + part_of(options.padding[0], head, *place).load(pad=0)
    if options.mask is not None:
        s = tile.where(part_of(options.mask, head, *place).load(pad=False), s, -math.inf)
    queries, keys = _positions(*place)
    if head.causal:
        s = tile.where(keys <= queries, s, -math.inf)
    elif options.has_window:
        s = tile.where(keys < queries + options.window, s, -math.inf)
    if options.has_window:
        s = tile.where(queries - options.window < keys, s, -math.inf)
    return s, factor


def _mixed(x: tile.Tile) -> tile.Tile:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    return (x ^ (x >> 13)) * 0xC2B2AE35


def survivors(
    head: Head, first_query: int, first_key: int, shape: tuple[int, ...]
) -> tile.Tile | None:
    """For each weight: 0 if dropout takes it, and otherwise the factor that keeps the mean.

    Philox for each would cost more than all else, so it only seeds a hash for each head.
    """
    if head.options.dropout is None:
        return None
    p, seed = head.options.dropout
    queries, keys = [x.astype(tile.u32) for x in _positions(first_query, first_key, shape)]
    words = [tile.randint(seed, (head.b << 32) + 4 * head.h + n) for n in (0, 1)]
    bits = _mixed(_mixed(queries + words[0]) ^ (keys * 0x9E3779B1 + words[1]))
    return tile.where(bits >= int(p * 2**32), 1 / (1 - p), 0.0)


def of_head(x: tile.Tensor, head: Head) -> tile.Tile:
    value: tile.Tile = x[head.h]
    return value.fill(0).astype(tile.f32)


def range_of(offsets: tile.Tensor, out: tile.Out, x: tile.Tensor) -> tuple[int, int]:
    """The tokens of `x` in `out`'s sequence. Clipping them also lets positions have 32 bits."""
    low, high = [min(max(offsets[out.segment + n], 0), x.shape[0]) for n in (0, 1)]
    return low, max(low, high)


def packed(
    options: Options,
    scale: float,
    causal: bool,
    out: tile.Out,
    h: int,
    queries: tuple[int, ...],
    keys: tuple[int, ...],
) -> Head:
    """For `out`'s sequence, which has those ranges. Its last query is at its last key."""
    start = (keys[1] - keys[0]) - (queries[1] - queries[0])
    return Head(options, scale, causal, start, out.segment, h, (queries[0], keys[0]))


def depths_of(options: Options, out: tile.Out) -> tuple[int, int]:
    return (out.shape[-1],) * 2 if options.depths is None else options.depths


def rows_like(x: tile.Tensor, out: tile.Out, depth: int) -> tile.Tile:
    """The matrix of `x` that has the rows of `out`'s piece."""
    if depth == out.shape[-1]:
        return x.load_like(out).reshape((-1, depth))
    if out.ndim == 4:
        b, h, i, _ = out.origin
        rows = x[b, h, i : i + out.shape[2], :depth]
    else:
        i, h, _ = out.origin
        rows = x[: out.segment_range[1]][i : i + out.shape[0], h, :depth]
    loaded: tile.Tile = rows.load()
    return loaded
