"""Merges a stencil's loads, so that a thread loads each element that it needs once.

In the merged tile's layout a thread's runs are longer than the distance to the next thread's, so
neighbours overlap. Each of the old loads is a slice of it, which only renames registers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...ir.analysis.windows import Windows, overlapping_windows
from ...ir.core import Constant, Kernel, Op, Value
from ...ir.dtypes import i32, i64
from ...ir.ops.memory import Access
from ...ir.rewrite import Rewriter
from ...ir.types import Layout, TileType, resized
from .. import layouts
from ..access_facts import AccessFacts, widest_run
from ..realignment import warp_buffer_bytes
from .context import PassContext


class _Side(NamedTuple):
    """Of the merged tile: how far it reaches past a window, and the windows at its two ends."""

    start: int
    extra: int
    first: Op
    last: Op
    vector: int


def mergeable_windows(kernel: Kernel) -> list[Windows]:
    return [
        windows
        for region in kernel.regions()
        for windows in overlapping_windows(
            op for op in region.ops if op.attributes.get("clipped") and op["read_only"]
        )
    ]


def merge_windows(kernel: Kernel, _: PassContext) -> Kernel:
    """Makes one load of those that overlap, where a thread then loads less."""
    groups = list(filter(_gains, mergeable_windows(kernel)))
    return _Merger(kernel, groups).run() if groups else kernel


def _sides(windows: Windows) -> list[_Side]:
    """Along the contiguous axis they are whole vectors, as a shifted load reads anyway."""
    sides = []
    for axis, offsets in enumerate(zip(*windows.values())):
        start, end = min(offsets), max(offsets)
        first, last = (list(windows)[offsets.index(each)] for each in (start, end))
        vector = 1
        if axis == first["contiguous"]:
            run = layouts.run_length(first.result.layout, axis)
            vector = math.gcd(run, widest_run(first), widest_run(last))
            start -= first.attributes.get("shift", 0) % vector
        sides.append(_Side(start, layouts.round_up(end - start, vector), first, last, vector))
    return sides


def _layout(load: Op, extras: Sequence[int]) -> Layout:
    return layouts.with_halo(load.result.layout, extras)


def _gains(windows: Windows) -> bool:
    load, extras = next(iter(windows)), [side.extra for side in _sides(windows)]
    merged, apart = _layout(load, extras), load.result.layout.register_count * len(windows)
    if merged.register_count > apart or any(map(warp_buffer_bytes, windows)):
        return False
    return len(layouts.register_places(merged, len(extras))) == merged.register_count


class _Merger(Rewriter):
    def __init__(self, kernel: Kernel, groups: list[Windows]) -> None:
        super().__init__(kernel)
        self.groups: dict[Op, tuple[Windows, list[_Side]]] = {}
        for windows in groups:
            self.groups |= dict.fromkeys(windows, (windows, _sides(windows)))
        self.merged: dict[Op, Value] = {}
        """By the first load of each group."""

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op not in self.groups:
            return self.copy(op)
        windows, sides = self.groups[op]
        if op is (leader := next(iter(windows))):
            self.merged[op] = self.load(op, windows[op], sides)
        tile, extras = self.merged[leader], [side.extra for side in sides]
        for axis, side in enumerate(sides):
            extras[axis] = 0
            shape = resized(tile.shape, axis, op.result.shape[axis])
            type, start = TileType(tile.dtype, shape, _layout(op, extras)), windows[op][axis]
            tile = self.builder.value(
                "slice", [tile], type, axis=axis, start=start - side.start, step=1
            )
        return [tile]

    def load(self, leader: Op, offsets: Sequence[int], sides: list[_Side]) -> Value:
        """It has an edge only where the window at that end has one."""
        build, old, shape = self.builder, Access.of(leader), list[int]()
        origins, counts = ([self[value] for value in each] for each in (old.origins, old.counts))
        array, skips, count_type = self[old.array], {}, TileType(i32)
        for axis, size, offset, side in zip(old.axes, leader.result.shape, offsets, sides):
            shape.append(size := size + side.extra)
            origins[axis] = origin = build.elementwise("add", origins[axis], side.start - offset)
            counts[axis] = Constant(size, i32)
            if not isinstance(Access.of(side.last).counts[axis], Constant):
                edge = origin, build.value("dim", [array], TileType(i64), axis=axis)
                counts[axis] = build.value("overlap", edge, count_type, size=size, signed=True)
            if axis in Access.of(side.first).skips:
                skips[axis] = build.value("overhang", [origin], count_type, size=size)
        new, along = Access(array, origins, counts, skips, [], old.axes), leader["contiguous"]
        facts = AccessFacts(along, sides[along].vector, sides[along].last["whole_vectors"])
        layout = _layout(leader, [side.extra for side in sides])
        type, details = TileType(array.dtype, tuple(shape), layout), facts.attributes()
        return build.value("load", new.place, type, **new.attributes, **details, read_only=True)
