"""Inserts a barrier wherever two threads may touch the same bytes, and one of them writes.

The analysis carries the accesses made since the last barrier. It covers shared memory by byte
ranges, and global memory by array, so that a block's own accesses keep program order.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from ....ir.core import Kernel, Op, Region, Value, number_of
from ....ir.indexed_ops import INDEXED
from ....ir.memory_ops import ACCESSES, WRITES, Access, accessed_tile, parameter_behind
from ....ir.types import SharedType
from ... import layouts
from ...buffers import alloc_behind
from ...scratch import bytes_needed
from ...targets import WARP
from ..specialise import memories


class _Touch(NamedTuple):
    array: Value | None
    """None for shared memory."""
    start: int
    stop: int
    writes: bool
    owners: Hashable = None
    """Equal for accesses that give every address to the same one thread, or, if they are
    realigned, to the same warp, which meets at the start of each."""

    def races(self, other: _Touch) -> bool:
        overlaps = self.array is other.array and self.start < other.stop and other.start < self.stop
        same_threads = self.owners is not None and self.owners == other.owners
        return overlaps and (self.writes or other.writes) and not same_threads


Pending = frozenset[_Touch]


def _joined(*groups: Iterable[_Touch]) -> Pending:
    """Touches that differ only in their owners become one with none, which races as they do."""
    owners: dict[_Touch, Hashable] = {}
    for touch in itertools.chain(*groups):
        place = touch._replace(owners=None)
        owners[place] = touch.owners if owners.get(place, touch.owners) == touch.owners else None
    return frozenset(place._replace(owners=each) for place, each in owners.items())


def insert_barriers(kernel: Kernel, aliases: Sequence[tuple[int, int]]) -> Kernel:
    _Inserter(kernel, aliases).region(kernel.body, frozenset())
    return kernel


class _Inserter:
    def __init__(self, kernel: Kernel, aliases: Sequence[tuple[int, int]]) -> None:
        self.threads = WARP * kernel.attributes["warps"]
        self.memories, self.users = memories(kernel, aliases), kernel.users()
        self.ring_allocations = {
            alloc_behind(Access.of(op).rest[0]) for op in kernel.find("tma_load")
        }
        # Blocks never share what they write, so a persistent kernel's outer loop does not count.
        outer = [
            op for roles in kernel.find("warp_specialise") for r in roles.regions for op in r.ops
        ]
        self.varying = {
            value
            for loop in kernel.find("for")
            if loop not in outer
            for op in loop.regions[0].walk()
            for value in (*op.results, *loop.regions[0].arguments)
        }

    def region(self, region: Region, pending: Pending) -> Pending:
        ops = []
        for op in region.ops:
            checked, left = self.touches(op)
            if any(new.races(old) for new in checked for old in pending):
                ops.append(Op("barrier", location=op.location))
                pending = frozenset()
            ops.append(op)
            if op.kind == "barrier" or self.has_scratch(op):
                pending = frozenset()
            pending = self.nested(op, _joined(pending, left) if left else pending)
        region.ops = ops
        return pending

    def nested(self, op: Op, pending: Pending) -> Pending:
        if op.kind == "for":
            while (after := _joined(pending, self.region(op.regions[0], pending))) != pending:
                pending = after
        elif op.kind in ("if", "warp_specialise"):
            return _joined(*(self.region(inner, pending) for inner in op.regions))
        return pending

    def has_scratch(self, op: Op) -> bool:
        """Such an op writes its scratch, passes a barrier of its own, and reads."""
        return "scratch" in op.attributes

    def shared(self, op: Op, writes: bool) -> _Touch:
        start = op["offset" if op.kind == "alloc" else "scratch"]
        return _Touch(None, start, start + bytes_needed(op, self.threads), writes)

    def touches(self, op: Op) -> tuple[list[_Touch], list[_Touch]]:
        """The accesses that must not race with earlier ones, and those that later ones must not."""
        if self.has_scratch(op):
            return [self.shared(op, writes=True)], [self.shared(op, writes=False)]
        if op.kind in ACCESSES and not op.attributes.get("read_only"):
            array = parameter_behind(op.operands[0])
            touch = _Touch(self.memories[array], 0, 1, op.kind in WRITES, self.owners(op))
            return [touch], [touch]
        if op.kind == "tma_store":
            # Each warp keeps to its own part of it, but others may have used those bytes.
            allocation = alloc_behind(Access.of(op).rest[1])
            touch = self.shared(allocation, writes=True)._replace(owners=allocation)
            return [touch], [touch]
        if op.kind not in ("shared_store", "shared_load", "copy_async", "wait_copies", "mma"):
            return [], []
        allocations = [alloc_behind(v) for v in op.operands if isinstance(v.type, SharedType)]
        touches = [
            self.shared(allocation, op.kind not in ("mma", "shared_load"))
            for allocation in allocations
            if allocation not in self.ring_allocations
        ]
        # A copy may write from when it starts, but others may look only after its wait.
        return (
            [] if op.kind == "wait_copies" else touches,
            [] if op.kind == "copy_async" else touches,
        )

    def owners(self, op: Op) -> Hashable:
        if op.kind in INDEXED:
            # Updates that commute, and whose old values go unread, need no order among them.
            commutes = op.kind == "atomic" and op["operation"] not in ("exchange", "cas")
            return op["operation"] if commutes and op.result not in self.users else None
        access, tile = Access.of(op), accessed_tile(op)
        layout = tile.layout if tile.is_tile else layouts.single(self.threads)
        if op.kind == "load" and layouts.is_replicated(layout):
            return None
        steady = all(map(self.keeps_alignment, access.origins, access.box(tile.shape)))
        steady = steady and access.array not in self.varying
        return (
            (
                access.array if access.array.op else None,
                *access.origins,
                access.axes,
                tile.shape,
                layout,
                "warp_buffers" in op.attributes,
            )
            if steady
            else None
        )

    def keeps_alignment(self, origin: Value, size: int) -> bool:
        """Whether, from trip to trip, an origin moves only by whole tiles."""
        if size == 1 or origin not in self.varying:
            return True
        if (op := origin.made_by("mul")) is not None:
            return any(number_of(factor) == size for factor in op.operands)
        op = origin.made_by("add", "cast")
        return op is not None and all(self.keeps_alignment(part, size) for part in op.operands)
