"""Functions that move a tile's elements. Gaps travel with their positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import CompileError
from ..frontend import limits, shapes, weak
from ..frontend import promotion as rules
from ..frontend.context import kernel_only
from ..frontend.numpy_calls import anywhere
from ..frontend.tiles import Operand, Tile
from ..ir.dtypes import u64
from ..ir.types import Shape, resized

Axes = int | Sequence[int]
_PAD_MODES = "constant", "edge", "reflect", "symmetric", "wrap"


@kernel_only
def ravel(t: Operand) -> Tile:
    """The elements in one row."""
    return shapes.reshape(t, -1)


@kernel_only
def broadcast_to(t: Operand, shape: Axes) -> Tile:
    """Repeat along new leading axes and axes of size 1."""
    return shapes.broadcast(t, shape)


@kernel_only
def broadcast_arrays(*tiles: Operand) -> tuple[Tile, ...]:
    """Each tile, broadcast to the shape that they make together."""
    shape = rules.broadcast_shapes(*map(rules.shape_of, tiles))
    return tuple(shapes.broadcast(each, shape) for each in tiles)


@anywhere
def broadcast_shapes(*shapes: Axes) -> Shape:
    """The shape that tiles of these shapes make together."""
    return rules.broadcast_shapes(*(rules.constant_ints(shape, "a shape") for shape in shapes))


@kernel_only
def concat(tiles: Sequence[Tile], axis: int | None = 0) -> Tile:
    """Join tiles along an axis, or with None, all their elements in one row."""
    return shapes.cat([ravel(t) for t in tiles]) if axis is None else shapes.cat(tiles, axis)


@kernel_only
def unstack(t: Tile, *, axis: int = 0) -> tuple[Tile, ...]:
    """The parts of a tile along an axis, without that axis."""
    moved = moveaxis(t, axis, 0)
    limits.spend(len(moved))
    return tuple(moved[index] for index in range(len(moved)))


@kernel_only
def expand_dims(t: Operand, axis: Axes = 0) -> Tile:
    """New axes of size 1, at these places of the result."""
    t = rules.as_tile(t)
    rank = t.ndim + len(rules.constant_ints(axis, "an axis"))
    added = rules.as_axes(axis, rank)
    return t[tuple(None if each in added else slice(None) for each in range(rank))]


@kernel_only
def squeeze(t: Operand, axis: Axes | None = None) -> Tile:
    """Drop some axes of size 1; by default, all."""
    t = rules.as_tile(t)
    units = [each for each, size in enumerate(t.shape) if size == 1]
    dropped = units if axis is None else rules.as_axes(axis, t.ndim)
    if not set(dropped) <= set(units):
        raise CompileError(f"cannot squeeze axis {axis} of {t}, whose size is not 1")
    return t.reshape([size for each, size in enumerate(t.shape) if each not in dropped])


@kernel_only
def transpose(t: Operand, axes: Sequence[int] | None = None) -> Tile:
    """Reorder the axes; by default, reverse them."""
    return rules.as_tile(t).T if axes is None else shapes.permute(t, axes)


@kernel_only
def swapaxes(t: Tile, first: int, second: int) -> Tile:
    """Exchange two axes."""
    order = list(range(rank := rules.as_tile(t).ndim))
    a, b = rules.as_axis(first, rank), rules.as_axis(second, rank)
    order[a], order[b] = b, a
    return shapes.permute(t, order)


@kernel_only
def matrix_transpose(t: Tile) -> Tile:
    """Exchange the last two axes."""
    return swapaxes(t, -2, -1)


@kernel_only
def moveaxis(t: Tile, source: Axes, destination: Axes) -> Tile:
    """Move some axes to new places. The others keep their order."""
    rank = rules.as_tile(t).ndim
    old, new = rules.as_axes(source, rank), rules.as_axes(destination, rank)
    if len(old) != len(new):
        raise CompileError(f"cannot move {len(old)} axes to {len(new)} places")
    others, moved = (each for each in range(rank) if each not in old), dict(zip(new, old))
    return shapes.permute(t, [moved[n] if n in moved else next(others) for n in range(rank)])


@kernel_only
def roll(t: Tile, shift: Axes | Tile, axis: Axes | None = None) -> Tile:
    """Move each position on by `shift`, and those that leave the tile to its start."""
    t = rules.as_tile(t)
    if axis is None:
        return roll(ravel(t), shift, 0).reshape(t.shape)
    if isinstance(shift, Tile):
        size = t.shape[axis := rules.as_axis(axis, t.ndim)]
        shift = shift % size if shift.dtype is u64 else shift  # As an index it would saturate.
        shift = Tile(rules.as_index(shift, "a shift")) % size
        return t[(*[slice(None)] * axis, shapes.iota(size) - shift)]
    shifts, axes = rules.constant_ints(shift, "a shift"), rules.constant_ints(axis, "an axis")
    for places, each in zip(*(side.tolist() for side in np.broadcast_arrays(shifts, axes))):
        each = rules.as_axis(each, t.ndim)
        if cut := -places % (size := t.shape[each]):
            halves = [shapes.take(t, each, part) for part in (range(cut, size), range(cut))]
            t = shapes.cat(halves, each)
    return t


def _repeated(t: Tile, axis: int, count: int, *, is_whole: bool) -> Tile:
    """`count` copies of each position along an axis, or of the whole axis."""
    if count == 1:
        return t
    copies = expand_dims(t, place := axis + (not is_whole))
    copies = copies.broadcast(resized(copies.shape, place, count))
    return copies.reshape(resized(t.shape, axis, t.shape[axis] * count))


@kernel_only
def repeat(t: Operand, repeats: Axes, axis: int | None = None) -> Tile:
    """Each position a constant number of times, along an axis or in the flattened tile."""
    t = ravel(t) if axis is None else rules.as_tile(t)
    counts = rules.constant_ints(repeats, "the number of repeats")
    axis = rules.as_axis(axis or 0, t.ndim)
    if len(counts) == 1:
        return _repeated(t, axis, counts[0], is_whole=False)
    if len(counts) != t.shape[axis]:
        raise CompileError(
            f"{len(counts)} numbers of repeats cannot serve {t.shape[axis]} positions"
        )
    limits.spend(len(counts))
    parts = [(shapes.take(t, axis, range(n, n + 1)), count) for n, count in enumerate(counts)]
    return shapes.cat([repeat(part, count, axis) for part, count in parts if count], axis)


@kernel_only
def tile(t: Operand, reps: Axes) -> Tile:
    """Copies of the whole tile, so many along each of the last axes."""
    t, counts = rules.as_tile(t), rules.constant_ints(reps, "the number of copies")
    t = t[(None,) * (len(counts) - t.ndim)]
    for axis, count in enumerate(counts, t.ndim - len(counts)):
        t = _repeated(t, axis, count, is_whole=True)
    return t


@kernel_only
@weak.preserved
def pad(t: Tile, pad_width: Any, mode: str = "constant", *, constant_values: Operand = 0) -> Tile:
    """Add positions before and after each axis: `constant_values`, or copies of the tile's own."""
    t = rules.as_tile(t)
    if mode not in _PAD_MODES:
        raise CompileError(f"pad has only the modes {', '.join(_PAD_MODES)}; not {mode!r}")
    value = rules.as_scalar(constant_values, "the value to pad with")
    for axis, widths in enumerate(np.broadcast_to(pad_width, (t.ndim, 2)).tolist()):
        if mode != "constant":
            t = _padded_with_copies(t, axis, widths, mode)
            continue
        before, after = (
            [shapes.full(resized(t.shape, axis, width), value, t.dtype)] if width else []
            for width in widths
        )
        t = shapes.cat([*before, t, *after], axis)
    return t


def _padded_with_copies(t: Tile, axis: int, widths: Sequence[int], mode: Any) -> Tile:
    limits.spend(sum(widths))
    places = np.pad(np.arange(size := t.shape[axis]), widths, mode).tolist()
    before, after = (
        [shapes.take(t, axis, range(n, n + 1)) for n in side]
        for side in (places[: widths[0]], places[widths[0] + size :])
    )
    return shapes.cat([*before, t, *after], axis)


concatenate, permute_dims = concat, transpose
