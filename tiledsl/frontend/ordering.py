"""Positions of extremes, sorting and top-k, written over the primitives."""

from __future__ import annotations

import math

from ..errors import CompileError
from ..ir.dtypes import DType, boolean, f32, i16, i32, i64, u16, u32, u64
from ..ir.types import resized
from . import functions, gaps, gradients, reductions, shapes, weak
from . import promotion as rules
from .context import builder, kernel_only
from .tiles import Operand, Tile

MOST_SELECTED = 16
"""Up to this many of the greatest cost less to find one by one than to sort."""
Words = tuple[Tile, ...]
"""Unsigned integers that are compared in turn."""


def positions(t: Tile, axis: int, dtype: DType = i32) -> Tile:
    """The position along `axis`, shaped to broadcast against `t`."""
    return shapes.iota(t.shape[axis], dtype).reshape(resized((1,) * t.ndim, axis, t.shape[axis]))


def _keys(t: Tile, *, descending: bool, merges_zeros: bool) -> Tile:
    """Unsigned integers that order as the values do, with NaN as the greatest. No gaps."""
    t = Tile(t._value)
    if t.dtype.is_storage:
        t = t.astype(f32)
    bits = t.astype(t.dtype._unsigned) if t.dtype is boolean else t.bitcast(t.dtype._unsigned)
    top, ones = 1 << bits.dtype.bits - 1, bits.dtype.limits[1]
    if t.dtype.is_float:
        bits = functions.where(t == 0, 0, bits) if merges_zeros else bits
        bits = functions.where(t != t, ones, functions.where(bits >= top, ~bits, bits | top))
    elif t.dtype.kind == "signed":
        bits = bits ^ top
    return ~bits if descending else bits


def _values(keys: Tile, dtype: DType, *, descending: bool) -> Tile:
    bits, top = ~keys if descending else keys, 1 << keys.dtype.bits - 1
    if dtype.is_float:
        bits = functions.where(bits >= top, bits ^ top, ~bits)
        return bits.bitcast(dtype if dtype.bits in (16, 64) else f32).astype(dtype)
    return (bits ^ top if dtype.kind == "signed" else bits).astype(dtype)


def _ranked(t: Tile, keys: Tile, index: Tile, widest: int = 64) -> Words:
    """Words that order by key and then by index, with missing positions after all others."""
    is_short = keys.dtype.bits <= 16 and math.prod(index.shape) < 1 << 15
    half, whole = (u16, u32) if is_short else (u32, u64)
    keys = Tile(keys._value, t._gaps).fill(keys.dtype.limits[1])
    index = Tile(index.astype(half).broadcast(t.shape)._value, t._gaps).fill(half.limits[1])
    if keys.dtype is u64 or whole.bits > widest:
        return keys, index
    return (keys.astype(whole) << half.bits | index.astype(whole),)


def _unranked(words: Words, key_dtype: DType) -> tuple[Tile, Tile]:
    """The keys and the indices. That of a missing position is -1."""
    if len(words) == 2:
        return words[0], words[1].astype(i32)
    half = i16 if words[0].dtype is u32 else i32
    return (words[0] >> half.bits).astype(key_dtype), words[0].astype(half)


def _precedes(a: Words, b: Words) -> Tile:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


def _choose(condition: Tile, a: Words, b: Words) -> Words:
    return tuple(functions.where(condition, *pair) for pair in zip(a, b))


def _least(words: Words, axis: int) -> Words:
    identities = tuple(word.dtype.limits[1] for word in words)
    least: Words = reductions.reduce(
        words, axis, identities, lambda a, b: _choose(_precedes(a, b), a, b)
    )
    return least


def _first_extreme(operand: Operand, axis: int | None, keepdims: bool, greatest: bool) -> Tile:
    t = rules.as_tile(operand)
    axes = tuple(range(t.ndim)) if axis is None else (rules.as_axis(axis, t.ndim),)
    t = Tile((t.astype(f32) if t.dtype.is_storage else t)._value, t._gaps)
    extreme = (reductions.max if greatest else reductions.min)(t, axes, keepdims=True)
    is_it = (t == extreme) | (t != t) if t.dtype.is_float else t == extreme
    index = (
        shapes.iota(math.prod(t.shape), i32).reshape(t.shape)
        if axis is None
        else positions(t, axes[0])
    )
    none = i32.limits[1]
    first = reductions.min(functions.where(is_it, index, none), axes, keepdims)
    return functions.where(first == none, 0, first).astype(i64)


@kernel_only
def argmax(t: Operand, axis: int | None = None, keepdims: bool = False) -> Tile:
    """The first position of the greatest value, or of NaN. With no axis, in the flattened tile."""
    return _first_extreme(t, axis, keepdims, greatest=True)


@kernel_only
def argmin(t: Operand, axis: int | None = None, keepdims: bool = False) -> Tile:
    """The first position of the least value, or of NaN. With no axis, in the flattened tile."""
    return _first_extreme(t, axis, keepdims, greatest=False)


def _exchanged(words: Words, axis: int, bit: int, stage: int) -> Words:
    """Each position meets the one whose index differs in `bit`, and keeps one of their values.

    Runs of `2 ** stage` rise and fall in turn.
    """
    shape, position = words[0].shape, positions(words[0], axis)

    def partner(word: Tile) -> Tile:
        pairs = word.reshape((*shape[:axis], -1, 2, 1 << bit, *shape[axis + 1 :]))
        both: Tile = reductions.reduce(pairs, axis + 1, 0, lambda a, b: a ^ b, keepdims=True)
        return (pairs ^ both).reshape(shape)

    others = tuple(map(partner, words))
    keeps_lesser = (position >> bit & 1) == (position >> stage & 1)
    if len(words) == 1 and words[0].dtype.bits <= 32:
        pair = *words, *others
        return (functions.where(keeps_lesser, functions.minimum(*pair), functions.maximum(*pair)),)
    return _choose(_precedes(words, others) == keeps_lesser, words, others)


def _lesser_halves(words: Words, axis: int, run: int) -> Words:
    """Of each rising run and the falling one after it, the lesser half, as a bitonic run."""
    before, after = words[0].shape[:axis], words[0].shape[axis + 1 :]
    pairs = tuple(word.reshape((*before, -1, 2, run, *after)) for word in words)
    return tuple(word.reshape((*before, -1, *after)) for word in _least(pairs, axis + 1))


def _bitonic(words: Words, axis: int, count: int) -> Words:
    """The `count` least, in order. Once runs of that length are sorted, each merge drops half."""
    size = words[0].shape[axis]
    length, stages = 1 << (size - 1).bit_length(), (count - 1).bit_length()
    if length > size:
        extra = resized(words[0].shape, axis, length - size)
        words = tuple(
            shapes.cat((w, shapes.full(extra, w.dtype.limits[1], w.dtype)), axis) for w in words
        )
    for stage in range(1, length.bit_length()):
        if stage > stages:
            words = _lesser_halves(words, axis, 1 << stages)
        for bit in reversed(range(min(stage, stages))):
            words = _exchanged(words, axis, bit, min(stage, stages))
    return tuple(shapes.take(word, axis, range(count)) for word in words)


def _by_selection(words: Words, axis: int, count: int, of_floats: bool) -> Words:
    """The `count` least, in order, found one at a time. The last word tells positions apart.

    One that is taken becomes all ones. No float has such a key, so its index can stay.
    """
    shape, marked = resized(words[0].shape, axis, count), 1 if of_floats else len(words)
    found = tuple(shapes.full(shape, 0, word.dtype) for word in words)
    for turn in range(count):
        least = [reductions.min(words[0], axis, keepdims=True)]
        if len(words) > 1:
            tied = functions.where(words[0] == least[0], words[1], words[1].dtype.limits[1])
            least.append(reductions.min(tied, axis, keepdims=True))
        found = _choose(positions(found[0], axis) == turn, tuple(least), found)
        is_taken = words[-1] == least[-1]
        words = _all_ones(is_taken, words[:marked]) + words[marked:]
    return found[:marked] + _all_ones(found[0] == found[0].dtype.limits[1], found[marked:])


def _all_ones(condition: Tile, words: Words) -> Words:
    return tuple(functions.where(condition, word.dtype.limits[1], word) for word in words)


def _sorted_gaps(t: Tile, axis: int) -> gaps.Gaps:
    """Missing positions sort last, where the gap of an edge already is."""
    crossing = gaps.crossing(t._gaps, [axis])
    if all(gap.is_edge for gap in crossing):
        return t._gaps
    axes = {each for gap in crossing for each in gap.axes}
    mask = Tile(gaps.along(crossing, t.shape, axes))
    present = positions(t, axis) < reductions.sum(mask, axis, keepdims=True)
    moved = gaps.from_mask(present._value, present.shape, axes, builder().location)
    return (*(gap for gap in t._gaps if gap not in crossing), moved)


@kernel_only
@weak.preserved
def sort(t: Tile, axis: int = -1, descending: bool = False) -> Tile:
    """The values in order along an axis. NaN is the greatest, and missing positions come last."""
    t = rules.as_tile(t)
    axis, keys = rules.as_axis(axis, t.ndim), _keys(t, descending=descending, merges_zeros=False)
    (keys,) = _bitonic(
        (Tile(keys._value, t._gaps).fill(keys.dtype.limits[1]),), axis, t.shape[axis]
    )
    values = Tile(_values(keys, t.dtype, descending=descending)._value, _sorted_gaps(t, axis))
    return gradients.with_pullback(values, t, lambda g: _unsorted(g, t, axis, descending))


def _unsorted(g: Tile, t: Tile, axis: int, descending: bool) -> Tile:
    """Puts each of `g` where the sorted value beside it came from, by sorting on that place."""
    size, keys = t.shape[axis], _keys(t, descending=descending, merges_zeros=True)
    keys = Tile(keys._value, t._gaps).fill(keys.dtype.limits[1])
    words = _bitonic(_ranked(Tile(t._value), keys, positions(t, axis)), axis, size)
    if rest := size - g.shape[axis]:
        g = shapes.cat((g, shapes.zeros(resized(g.shape, axis, rest), g.dtype)), axis)
    order = _unranked(words, keys.dtype)[1].astype(u32)
    return _bitonic((order, g.bitcast(g.dtype._unsigned)), axis, size)[1].bitcast(g.dtype)


def _spread(g: Tile, order: Tile, axis: int, size: int) -> Tile:
    """The same for a few values, whose places are known."""
    spread = shapes.zeros(resized(g.shape, axis, size), g.dtype)
    for turn in range(g.shape[axis]):
        value, place = (shapes.take(each, axis, range(turn, turn + 1)) for each in (g, order))
        spread = functions.where(positions(spread, axis) == place, value, spread)
    return spread


def _sort_stably(t: Tile, axis: int, descending: bool, count: int) -> tuple[Tile, Tile]:
    keys = _keys(t, descending=descending, merges_zeros=True)
    is_few = count <= MOST_SELECTED and 4 * count <= t.shape[axis]
    words = _ranked(t, keys, positions(t, axis), widest=32 if is_few else 64)
    if is_few:
        words = _by_selection(words, axis, count, t.dtype.is_float)
    else:
        words = _bitonic(words, axis, count)
    keys, order = _unranked(words, keys.dtype)
    missing = _sorted_gaps(t, axis)
    if count < t.shape[axis]:
        missing = gaps.sliced(missing, t.shape, axis, range(count))
    values = _values(keys, t.dtype, descending=descending)
    return Tile(values._value, missing), Tile(order.astype(i64)._value, missing)


@kernel_only
def argsort(t: Tile, axis: int = -1, descending: bool = False) -> Tile:
    """The positions that `sort` takes its values from. Equal values keep their order."""
    t = rules.as_tile(t)
    axis = rules.as_axis(axis, t.ndim)
    return _sort_stably(t, axis, descending, t.shape[axis])[1]


@kernel_only
def topk(t: Tile, k: int, axis: int = -1) -> tuple[Tile, Tile]:
    """The `k` greatest values along an axis, greatest first, and their positions."""
    t = rules.as_tile(t)
    axis, (count,) = rules.as_axis(axis, t.ndim), rules.constant_ints((k,), "topk's k")
    if not 1 <= count <= t.shape[axis]:
        raise CompileError(f"k must be from 1 to the axis's size, {t.shape[axis]}, not {k}")
    values, order = _sort_stably(t, axis, descending=True, count=count)

    def pullback(g: Tile) -> Tile:
        if count > MOST_SELECTED:
            return _unsorted(g, t, axis, descending=True)
        return _spread(g, Tile(order._value), axis, t.shape[axis])

    values = gradients.with_pullback(values, t, pullback)
    return weak.with_twin(values, [t], lambda wide: topk(wide, k, axis)[0]), order
