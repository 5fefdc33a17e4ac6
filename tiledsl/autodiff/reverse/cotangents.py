"""A cotangent, with the positions at which it is known to be zero.

A missing position, or an arm that was not chosen, may hold NaN, and zero times that is NaN. So
masks travel beside a cotangent, as gaps do beside a tile, and are applied only where it is
combined. Where a mask cannot follow, later products test the cotangent for zero instead.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...ir.builder import Builder
from ...ir.core import Constant, Value, number_of
from ...ir.dtypes import boolean, i32
from ...ir.folding import is_true
from ...ir.padding import positions
from ...ir.types import Shape, TileType, regrouping, resized
from ..terms import Term


class Mask(NamedTuple):
    """For an edge, `value` counts the positions kept along `axis`. Otherwise it is a bool scalar,
    or a bool tile that broadcasts."""

    value: Value
    axis: int | None = None

    @property
    def axes(self) -> set[int]:
        if self.axis is not None:
            return {self.axis}
        return {axis for axis, size in enumerate(self.value.shape) if size > 1}

    def kept(self, build: Builder, shape: Shape) -> Value:
        """As bools, of the rank of `shape` unless it is a scalar."""
        if self.axis is None:
            return self.value
        narrow = resized((1,) * len(shape), self.axis, shape[self.axis])
        return build.elementwise("lt", positions(build, narrow, self.axis), self.value)


def masks_of(build: Builder, condition: Value, wanted: bool = True) -> list[Mask]:
    """A conjunction is taken apart, since a test along one axis can outlive one along two."""
    if op := condition.made_by("broadcast", "not", "and" if wanted else "or"):
        wanted = wanted != (op.kind == "not")
        return [mask for each in op.operands for mask in masks_of(build, each, wanted)]
    condition = condition if wanted else build.elementwise("not", condition)
    if not Mask(condition).axes:
        condition = build.reshape(condition, ())
    return [] if is_true(condition) else [Mask(condition)]


def edges_of(build: Builder, count: Value, axis: int | None, size: int) -> list[Mask]:
    """The masks for the first `count` of `size` positions."""
    if size == 1 or axis is None:
        return masks_of(build, build.elementwise("lt", 0, count))
    counts = least_of(count)
    # The gaps that leave a loop are there only if it ran, and are often the piece's own.
    return [
        Mask(each, axis)
        for each in counts
        if (number_of(each) or 0) < size
        and not (
            (choice := each.made_by("select"))
            and all(arm in counts or number_of(arm) == size for arm in choice.operands[1:])
        )
    ]


def least_of(count: Value) -> list[Value]:
    op = count.made_by("minimum")
    return [*least_of(op.operands[0]), *least_of(op.operands[1])] if op else [count]


def zeroed(build: Builder, tile: Value, masks: Iterable[Mask]) -> Value:
    zero, kept = Constant(0, tile.dtype), Term(build, Constant(True, boolean))
    for mask in masks:
        if mask.axis is None:
            kept &= build.broadcast(mask.value, tile.shape)
        else:
            tile = build.value("fill_edge", [tile, mask.value, zero], tile.type, axis=mask.axis)
    return Term(build, tile).where(kept, zero).value


class Zeros(enum.IntEnum):
    """What a cotangent's zeros may stand for, besides its masks."""

    NOTHING = 0
    WEIGHTS = 1
    """The exponentials of scores of -inf."""
    MASKS = 2


@dataclass(frozen=True)
class Cotangent:
    build: Builder
    tile: Value
    """In f32 or f64."""
    masks: tuple[Mask, ...] = ()
    pending: frozenset[Mask] = frozenset()
    """The masks whose positions may not hold zeros yet."""
    zeros: Zeros = Zeros.NOTHING

    @property
    def value(self) -> Value:
        return self.but_for(())

    def masked(self, masks: Iterable[Mask], *, are_applied: bool = False) -> Cotangent:
        new = [mask for mask in dict.fromkeys(masks) if mask not in self.masks]
        pending = self.pending.union(() if are_applied else new)
        return replace(self, masks=(*self.masks, *new), pending=pending)

    def applied(self, chooses: Callable[[Mask], object] = lambda mask: True) -> Cotangent:
        chosen = [mask for mask in self.masks if mask in self.pending and chooses(mask)]
        tile = zeroed(self.build, self.tile, chosen)
        return replace(self, tile=tile, pending=self.pending.difference(chosen))

    def but_for(self, kept: Collection[Mask]) -> Value:
        """Its tile, with every other mask applied."""
        return self.applied(lambda mask: mask not in kept).tile

    def without(self, chooses: Callable[[Mask], object], *, leaves_zeros: bool = True) -> Cotangent:
        """Applies some masks, and forgets them."""
        kept = tuple(mask for mask in self.masks if not chooses(mask))
        zeros = Zeros.MASKS if leaves_zeros and kept != self.masks else self.zeros
        return replace(self.applied(chooses), masks=kept, zeros=zeros)

    def combined_along(self, axes: set[int]) -> Cotangent:
        """Ready to be summed along `axes`. Only an edge never leaves a sum empty."""
        inside = self.without(lambda mask: mask.axis in axes, leaves_zeros=False)
        return inside.without(lambda mask: mask.axes & axes)

    def holding(self, tile: Value) -> Cotangent:
        """After arithmetic, which may have put NaN where there were zeros."""
        tile = self.build.broadcast(tile, self.tile.shape) if tile.is_scalar else tile
        return replace(self, tile=tile, pending=frozenset(self.masks))

    def moved(self, tile: Value, move: Callable[[Mask], Mask] = lambda mask: mask) -> Cotangent:
        new = {mask: move(mask) if mask.axes else mask for mask in self.masks}
        masks, pending = (
            tuple(dict.fromkeys(new.values())),
            frozenset(map(new.__getitem__, self.pending)),
        )
        return replace(self, tile=tile, masks=masks, pending=pending)

    def permuted(self, axes: Shape) -> Cotangent:
        def move(mask: Mask) -> Mask:
            if mask.axis is None:
                return Mask(self.build.permute(mask.value, axes))
            return Mask(mask.value, axes.index(mask.axis))

        return self.moved(self.build.permute(self.tile, axes), move)

    def reshaped(self, shape: Shape) -> Cotangent:
        build, old = self.build, self.tile.shape

        def move(mask: Mask) -> Mask:
            groups = [pair for pair in regrouping(old, shape) if mask.axes.intersection(pair[0])]
            before, after = ([axis for pair in groups for axis in pair[n]] for n in (0, 1))
            if mask.axis is not None and len(before) == len(after) == 1:
                return Mask(mask.value, *after)
            spread = build.broadcast(mask.kept(build, old), _only(old, before))
            return Mask(build.reshape(spread, _only(shape, after)))

        g = self.moved(build.reshape(self.tile, shape), move)
        before, after = (sum(len(mask.axes) == 1 for mask in each.masks) for each in (self, g))
        return replace(g, zeros=Zeros.MASKS) if after < before else g

    def sliced(self, axis: int, places: range) -> Cotangent:
        build, shape = self.build, self.tile.shape

        def move(mask: Mask) -> Mask:
            if axis not in mask.axes:
                return mask
            if mask.axis is not None and places.step == 1 and len(places) > 1:
                ends = [Constant(places.start, i32), mask.value]
                return Mask(build.value("overlap", ends, TileType(i32), size=len(places)), axis)
            part = build.slice(mask.kept(build, shape), axis, places)
            return Mask(part if Mask(part).axes else build.reshape(part, ()))

        return self.moved(build.slice(self.tile, axis, places), move)

    def summed_to(self, shape: Shape) -> Cotangent:
        """The adjoint of broadcasting from `shape`."""
        sizes = zip(self.tile.shape, shape or (1,) * self.tile.rank)
        axes = [axis for axis, (have, want) in enumerate(sizes) if have != want]
        ready = self.combined_along(set(axes))
        tile = functools.reduce(self.build.sum, axes, ready.tile)
        return replace(ready, tile=self.build.reshape(tile, shape))

    def __add__(self, other: Cotangent) -> Cotangent:
        first, second = (
            each.without(
                lambda mask: mask not in self.masks or mask not in other.masks, leaves_zeros=False
            )
            for each in (self, other)
        )
        is_lost = len(first.masks) < min(len(self.masks), len(other.masks))
        zeros = Zeros.MASKS if is_lost else max(self.zeros, other.zeros)
        tile = self.build.elementwise("add", first.tile, second.tile)
        return replace(first, tile=tile, pending=first.pending | second.pending, zeros=zeros)

    def outliving(self) -> Cotangent:
        """With only the masks that are still in scope after the builder's innermost region."""
        build = self.build
        for mask in self.masks:
            build.hoist(mask.value)
        return self.without(lambda mask: build.depth(mask.value) >= len(build.scopes) - 1)


def _only(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
