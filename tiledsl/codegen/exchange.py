"""Plans for ops that move elements between threads.

A relayout, reshape, slice or cat is a set of sides: tiles whose positions map linearly to one
numbering of the elements. If every thread already holds what it needs, registers are only renamed.
Otherwise the sources write to shared memory and the result reads it, in rounds if it is large.
If no element leaves its warp, each warp does that alone, in a part of the memory of its own.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..ir.core import Op, Value
from ..ir.types import Layout, Shape, dense_strides
from . import layouts, warp_layouts
from .access_facts import VECTOR_BYTES
from .layouts import Table
from .targets import KIB, WARP

EXCHANGES = ("relayout", "reshape", "slice", "cat")
ROUND_BYTES = 32 * KIB
_LINE_BYTES = 128


class Side(NamedTuple):
    """Position `p` of the tile is element `base + sum(p * weights)`."""

    layout: Layout
    shape: Shape
    weights: Shape
    base: int = 0

    def element(self, position: Any) -> Any:
        return sum((p * weight for p, weight in zip(position, self.weights)), self.base)

    def tables(self, first_threads: int | None = None) -> tuple[Table, Any]:
        """The element in each register of each thread, and whether it is inside the tile."""
        rank = len(self.shape)
        threads, registers = (
            layouts.table(d, rank) for d in (self.layout.threads, self.layout.registers)
        )
        positions = threads[:first_threads, None, :] + registers[None, :, :]
        inside = (positions < np.array(self.shape, np.int64)).all(axis=2)
        return positions @ np.array(self.weights, np.int64) + self.base, inside

    def vector(self, itemsize: int) -> tuple[int | None, int]:
        """The axis and the length of the aligned runs that a thread can move at once."""
        for axis, weight in enumerate(self.weights):
            if weight == 1 and self.shape[axis] > 1:
                others = (w for a, w in enumerate(self.weights) if a != axis and self.shape[a] > 1)
                limits = VECTOR_BYTES // itemsize, self.shape[axis], self.base
                return axis, math.gcd(layouts.run_length(self.layout, axis), *limits, *others)
        return None, 1


@dataclass(frozen=True)
class ThroughShared:
    sources: tuple[Side, ...]
    result: Side
    itemsize: int
    size: int
    parts: int = 1
    """With more than one, the sides are those of a warp."""
    swizzle: tuple[int, int] = (0, 0)
    """A shift and a mask: a byte offset is XORed with itself, shifted down and masked."""

    @property
    def round_size(self) -> int:
        return min(self.size, (ROUND_BYTES >> (self.parts - 1).bit_length()) // self.itemsize)

    @property
    def part_bytes(self) -> int:
        return layouts.round_up(self.round_size * self.itemsize, _LINE_BYTES)

    @property
    def nbytes(self) -> int:
        return self.parts * self.part_bytes

    def offset(self, index: Any) -> Any:
        """The byte offset of an element, counted from the first one of its round."""
        byte, (shift, mask) = index * self.itemsize, self.swizzle
        return _swizzled(byte, shift, mask) if mask else byte

    def wavefronts(self, side: Side, swizzles: list[tuple[int, int]]) -> Table:
        """For each swizzle, how many passes over the banks a warp needs for its part of `side`."""
        vector = side.vector(self.itemsize)[1]
        width = max(vector * self.itemsize, 4)
        indices, banks = side.tables(WARP)[0], _LINE_BYTES // width
        starts = np.flatnonzero(indices[0] % vector == 0)
        # Wide accesses go a half or a quarter of a warp at a time, in phases.
        sample = indices[:, starts[:8]].T.reshape(-1, banks) * self.itemsize
        shifts, masks = np.array(swizzles).T[:, :, None, None]
        phases = np.sort(_swizzled(sample, shifts, masks).reshape(-1, banks) // width)
        is_new = np.diff(phases, prepend=phases[:, :1] - 1) != 0
        places = np.arange(len(phases))[:, None] * banks + phases % banks
        words = np.bincount(places[is_new], minlength=phases.size).reshape(len(swizzles), -1, banks)
        passes: Table = words.max(axis=2).sum(axis=1)
        return passes * len(starts) // len(starts[:8])


def _swizzled(byte: Any, shift: Any, mask: Any) -> Any:
    return byte ^ (byte // (1 << shift) & mask)


Renaming = tuple[tuple[int, int] | None, ...]
"""For each register of the result: which register of which source. None is padding."""


def plan(op: Op, threads: int) -> Renaming | ThroughShared:
    parts = threads // WARP if "in_warps" in op.attributes else 1

    def form(value: Value) -> tuple[Layout, Shape]:
        if parts > 1:
            return warp_layouts.of_one_warp(value.layout, value.rank)
        return (value.layout if value.shape else layouts.single(threads)), value.shape

    attributes = tuple(op.attributes.get(name, 0) for name in ("axis", "start", "step"))
    sources = tuple(map(form, op.operands))
    return _plan(op.kind, sources, form(op.result), attributes, op.result.dtype.itemsize, parts)


@functools.lru_cache(maxsize=256)
def _plan(
    kind: str,
    sources: tuple[tuple[Layout, Shape], ...],
    result: tuple[Layout, Shape],
    attributes: Shape,
    itemsize: int,
    parts: int,
) -> Renaming | ThroughShared:
    axis, start, step = attributes
    whole = result[1] if kind == "cat" else sources[0][1]

    def staged(fastest: int | None) -> ThroughShared:
        weights = wanted = dense_strides(whole, fastest)
        sides, base = [], 0
        for source in sources:
            sides.append(Side(*source, weights, base))
            base += source[1][axis] * weights[axis] if kind == "cat" else 0
        if kind == "reshape":
            wanted = dense_strides(result[1])
        elif kind == "slice":
            wanted = tuple(w * step if a == axis else w for a, w in enumerate(weights))
        first = start * weights[axis] if kind == "slice" else 0
        ends = tuple(sides), Side(*result, wanted, first)
        return ThroughShared(*ends, itemsize, math.prod(whole), parts)

    if (renaming := _renaming(staged(None))) is not None:
        return renaming
    ends = (sources[0][0], result[0]) if kind != "reshape" else ()
    axes = dict.fromkeys(
        d.axis for end in ends for d in end.threads + end.registers if d.stride == 1
    )
    candidates = (_best_swizzle(staged(fastest)) for fastest in axes or [None])
    return min(candidates, key=lambda pair: pair[0])[1]


def _best_swizzle(plain: ThroughShared) -> tuple[int, ThroughShared]:
    """The plan with the fewest wavefronts, after their number."""
    sides = *plain.sources, plain.result
    grain = max(4, *(side.vector(plain.itemsize)[1] * plain.itemsize for side in sides))
    # Pieces trade places within a line, as bits of the line's number say.
    swizzles = [plain.swizzle] + [
        (shift, _LINE_BYTES - piece)
        for piece in (4, 8, 16, 32, 64)
        for shift in range(1, 14)
        if piece >= grain and _LINE_BYTES <= piece << shift < plain.part_bytes
    ]
    costs = np.sum([plain.wavefronts(side, swizzles) for side in sides], axis=0)
    return int(costs.min()), replace(plain, swizzle=swizzles[costs.argmin()])


def _renaming(sides: ThroughShared) -> Renaming | None:
    wanted, needed = sides.result.tables()
    held = [side.tables() for side in sides.sources]
    renaming: list[tuple[int, int] | None] = []
    for register in range(wanted.shape[1]):
        threads = np.flatnonzero(needed[:, register])
        if not len(threads):
            renaming.append(None)
            continue
        elements, first = wanted[threads, register], threads[0]
        matches = [
            (number, int(candidate))
            for number, (indices, inside) in enumerate(held)
            for candidate in np.flatnonzero((indices[first] == elements[0]) & inside[first])
            if np.array_equal(indices[threads, candidate], elements)
            and inside[threads, candidate].all()
        ]
        if not matches:
            return None
        renaming.append(matches[0])
    return tuple(renaming)
