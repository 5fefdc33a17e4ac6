"""Positions of extremes, sorting and top-k, written over the primitives."""

from __future__ import annotations

import math
from typing import Any

from ..errors import CompileError
from ..ir.dtypes import DType, boolean, f32, i32, i64, u32, u64
from ..ir.types import resized
from . import functions, gaps, reductions, shapes
from . import promotion as rules
from .context import builder, kernel_only
from .tiles import Operand, Tile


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


def _ranked(t: Tile, keys: Tile, index: Tile) -> tuple[Tile, ...]:
    """Words that order by key and then by index, with missing positions after all others."""
    keys = Tile(keys._value, t._gaps).fill(keys.dtype.limits[1])
    index = Tile(index.astype(u32).broadcast(t.shape)._value, t._gaps).fill(u32.limits[1])
    return (keys, index) if keys.dtype is u64 else (keys.astype(u64) << 32 | index.astype(u64),)


def _precedes(a: tuple[Tile, ...], b: tuple[Tile, ...]) -> Tile:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


def _choose(condition: Tile, a: tuple[Tile, ...], b: tuple[Tile, ...]) -> tuple[Tile, ...]:
    return tuple(functions.where(condition, *pair) for pair in zip(a, b))


def _first_extreme(operand: Operand, axis: int | None, keepdims: bool, greatest: bool) -> Tile:
    t = rules.as_tile(operand)
    axes = tuple(range(t.ndim)) if axis is None else (rules.as_axis(axis, t.ndim),)
    keys = _keys(t, descending=greatest, merges_zeros=True)
    if not greatest and t.dtype.is_float:  # NaN wins a minimum too.
        wide = t.astype(f32) if t.dtype.is_storage else t
        keys = functions.where(Tile((wide != wide)._value), 0, keys)
    index = (
        shapes.iota(math.prod(t.shape), i32).reshape(t.shape)
        if axis is None
        else positions(t, axes[0])
    )
    words = tuple(Tile(word._value, t._gaps) for word in _ranked(t, keys, index))
    identities = tuple(word.dtype.limits[1] for word in words)
    least = reductions.reduce(
        words, axes, identities, lambda a, b: _choose(_precedes(a, b), a, b), keepdims
    )
    return functions.maximum(least[-1].astype(i32), 0).astype(i64)


@kernel_only
def argmax(t: Operand, axis: int | None = None, keepdims: bool = False) -> Tile:
    """The first position of the greatest value, or of NaN. With no axis, in the flattened tile."""
    return _first_extreme(t, axis, keepdims, greatest=True)


@kernel_only
def argmin(t: Operand, axis: int | None = None, keepdims: bool = False) -> Tile:
    """The first position of the least value, or of NaN. With no axis, in the flattened tile."""
    return _first_extreme(t, axis, keepdims, greatest=False)


def _bitonic(words: tuple[Tile, ...], axis: int) -> tuple[Tile, ...]:
    """Sort by a network in which each position meets the one whose index differs in a bit."""
    size = words[0].shape[axis]
    length = 1 << (size - 1).bit_length()
    if length > size:
        extra = resized(words[0].shape, axis, length - size)
        words = tuple(
            shapes.cat((w, shapes.full(extra, w.dtype.limits[1], w.dtype)), axis) for w in words
        )
    shape, position = words[0].shape, positions(words[0], axis)

    def partner(word: Tile, distance: int) -> Tile:
        pairs = word.reshape((*shape[:axis], -1, 2, distance, *shape[axis + 1 :]))
        both: Tile = reductions.reduce(pairs, axis + 1, 0, lambda a, b: a ^ b, keepdims=True)
        return (pairs ^ both).reshape(shape)

    for stage in range(1, length.bit_length()):
        for bit in reversed(range(stage)):
            others = tuple(partner(word, 1 << bit) for word in words)
            keeps_lesser = (position >> bit & 1) == (position >> stage & 1)
            words = _choose(_precedes(words, others) == keeps_lesser, words, others)
    return tuple(shapes.take(word, axis, range(size)) for word in words)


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
def sort(t: Tile, axis: int = -1, descending: bool = False) -> Tile:
    """The values in order along an axis. NaN is the greatest, and missing positions come last."""
    t = rules.as_tile(t)
    axis, keys = rules.as_axis(axis, t.ndim), _keys(t, descending=descending, merges_zeros=False)
    (keys,) = _bitonic((Tile(keys._value, t._gaps).fill(keys.dtype.limits[1]),), axis)
    return Tile(_values(keys, t.dtype, descending=descending)._value, _sorted_gaps(t, axis))


def _sort_stably(operand: Tile, axis: Any, descending: bool) -> tuple[Tile, Tile]:
    t = rules.as_tile(operand)
    axis, keys = rules.as_axis(axis, t.ndim), _keys(t, descending=descending, merges_zeros=True)
    words = _bitonic(_ranked(t, keys, positions(t, axis)), axis)
    ordered = words[0] if len(words) == 2 else (words[0] >> 32).astype(keys.dtype)
    values, order = (
        _values(ordered, t.dtype, descending=descending),
        words[-1].astype(u32).astype(i64),
    )
    missing = _sorted_gaps(t, axis)
    return Tile(values._value, missing), Tile(order._value, missing)


@kernel_only
def argsort(t: Tile, axis: int = -1, descending: bool = False) -> Tile:
    """The positions that `sort` takes its values from. Equal values keep their order."""
    return _sort_stably(t, axis, descending)[1]


@kernel_only
def topk(t: Tile, k: int, axis: int = -1) -> tuple[Tile, Tile]:
    """The `k` greatest values along an axis, greatest first, and their positions."""
    values, order = _sort_stably(t, axis, descending=True)
    axis, (count,) = rules.as_axis(axis, values.ndim), rules.constant_ints((k,), "topk's k")
    if not 1 <= count <= values.shape[axis]:
        raise CompileError(f"k must be from 1 to the axis's size, {values.shape[axis]}, not {k}")
    return shapes.take(values, axis, range(count)), shapes.take(order, axis, range(count))
