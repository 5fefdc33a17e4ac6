"""The declared effects of ops, by the allocation that they touch."""

from __future__ import annotations

from collections.abc import Iterator

from ....ir.core import Kernel, Op, Value
from ....ir.ops.effects import MemoryEffect
from ....ir.ops.kinds import memory_effects, operands_named
from ....ir.types import SharedType
from ...buffers import alloc_behind


def shared_effects(op: Op) -> Iterator[tuple[Op, MemoryEffect]]:
    """Each with the `alloc` that it touches."""
    for memory, effect in memory_effects(op):
        if isinstance(memory.type, SharedType):
            yield alloc_behind(memory), effect


def ring_allocations(kernel: Kernel) -> dict[Op, Value]:
    """The ring through which each of those that a producer fills changes hands."""
    return {
        allocation: operands_named(op, "ring")[0]
        for op in kernel.body.walk()
        for allocation, effect in shared_effects(op)
        if effect.until == "acquire"
    }
