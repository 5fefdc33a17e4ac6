"""Inserts a barrier wherever two threads may touch the same bytes, and one of them writes.

The analysis carries the accesses made since the last barrier. It covers shared memory by byte
ranges, and global memory by array, so that a block's own accesses keep program order.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from ....ir.core import Kernel, Op, Region, Value, number_of
from ....ir.ops.effects import MemoryEffect
from ....ir.ops.indexed import INDEXED
from ....ir.ops.kinds import memory_effects
from ....ir.ops.memory import Access, accessed_tile
from ....ir.ops.scheduled import COPY_FOR
from ....ir.ops.tiles import is_asynchronous
from ....ir.types import SharedType
from ... import layouts
from ...buffers import alloc_behind
from ...scratch import bytes_needed
from ...targets import WARP
from ..specialise import memories
from .effects import ring_allocations


class _Touch(NamedTuple):
    array: Value | None
    """None for shared memory."""
    start: int
    stop: int
    writes: bool
    owners: Hashable = None
    """Equal for accesses that give every address to the same one thread, or, if they are
    realigned or `in_warps`, to the same warp, which meets at the start of each."""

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


def insert_barriers(kernel: Kernel) -> None:
    _Inserter(kernel).region(kernel.body, frozenset())


def _refills(loop: Op) -> list[Op]:
    """The copies of a pipelined loop. Its own barrier has freed the slots that they fill."""
    waits = [op for op in loop.regions[0].ops if op.kind == "wait_copies"]
    rings = [
        each.op for wait in waits for each in wait.operands if each.op and each.op["slots"] > 1
    ]
    copies = (op for op in loop.walk() if op.kind in COPY_FOR.values())
    return [op for op in copies if alloc_behind(op.operands[-1]) in rings]


class _Inserter:
    def __init__(self, kernel: Kernel) -> None:
        self.threads = WARP * kernel.attributes["warps"]
        self.memories, self.users = (
            memories(kernel, kernel.attributes.get("aliases", ())),
            kernel.users(),
        )
        self.in_rings = ring_allocations(kernel)
        self.refills = {op for loop in kernel.find("for") for op in _refills(loop)}
        # Blocks never share what they write, so a persistent kernel's outer loop does not count.
        self.outer = [
            op for outer in kernel.find("warp_specialise") for r in outer.regions for op in r.ops
        ]
        self.varying = {
            value
            for loop in kernel.find("for")
            if loop not in self.outer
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
            while (after := _joined(pending, self.trip(op, pending))) != pending:
                pending = after
        elif op.kind in ("if", "warp_specialise"):
            return _joined(*(self.region(inner, pending) for inner in op.regions))
        return pending

    def trip(self, loop: Op, pending: Pending) -> Iterable[_Touch]:
        left = self.region(loop.regions[0], pending)
        return (touch for touch in left if touch.array is None or loop not in self.outer)

    def has_scratch(self, op: Op) -> bool:
        """Such an op writes its scratch, passes a barrier of its own, and reads."""
        return "scratch" in op.attributes and "in_warps" not in op.attributes

    def shared(self, op: Op, writes: bool) -> _Touch:
        start = op["offset" if op.kind == "alloc" else "scratch"]
        return _Touch(None, start, start + bytes_needed(op, self.threads), writes)

    def touches(self, op: Op) -> tuple[list[_Touch], list[_Touch]]:
        """The accesses that must not race with earlier ones, and those that later ones must not."""
        if self.has_scratch(op):
            return [self.shared(op, writes=True)], [self.shared(op, writes=False)]
        if "in_warps" in op.attributes:
            whole = self.shared(op, writes=True)
            own = [whole._replace(owners=(whole.start, whole.stop))]
            return own, own
        if op.kind == "wait_copies":  # Others may look at what was copied only from now.
            return [], [self.shared(alloc_behind(each), writes=True) for each in op.operands]
        if op.kind == "wait_mma":  # A product reads until now, through any barrier since its issue.
            ops = (inner for each in op.operands if each.op for inner in each.op.walk())
            return [], [
                touch for each in filter(is_asynchronous, ops) for touch in self.touches(each)[1]
            ]
        if op in self.refills:
            return [], []
        if op.kind == "if" and [each.kind for each in op.walk()][-1] in COPY_FOR.values():
            # A barrier inside would have to be passed again for the next trip's copies.
            return [touch for each in op.regions[0].ops for touch in self.touches(each)[0]], []
        found = [(self.touch(op, *pair), pair[1]) for pair in memory_effects(op)]
        return (
            [touch for touch, _ in found if touch],
            [touch for touch, effect in found if touch and not (effect.writes and effect.until)],
        )

    def touch(self, op: Op, memory: Value, effect: MemoryEffect) -> _Touch | None:
        if isinstance(memory.type, SharedType):
            if (allocation := alloc_behind(memory)) in self.in_rings:  # Mbarriers order those.
                return None
            touch = self.shared(allocation, effect.writes)
            return touch._replace(owners=allocation) if effect.per_warp else touch
        # Global memory is reached asynchronously only where no other access can conflict.
        if effect.until or op.attributes.get("read_only"):
            return None
        return _Touch(self.memories[memory], 0, 1, effect.writes, self.owners(op))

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
