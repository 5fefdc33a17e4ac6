"""Finds the tiles that an epilogue updates in place, as in `z = x @ y + z`."""

from __future__ import annotations

from ....ir.core import Kernel, Op, Value
from ....ir.ops.elementwise import ELEMENTWISE
from ....ir.ops.memory import ACCESSES, Access
from ... import layouts
from ..specialise import memories


def updated_loads(kernel: Kernel) -> set[Op]:
    """Loads of memory that one store writes, with each element made from its own old value.

    No element can be written before it has been read, so both accesses may be asynchronous.
    """
    same, top = memories(kernel, kernel.attributes.get("aliases", ())), set(kernel.body.ops)
    accesses: dict[Value, list[Op]] = {}
    for op in kernel.find(*ACCESSES, "tma_store"):
        accesses.setdefault(same[op.operands[0]], []).append(op)
    pairs = [ops for ops in accesses.values() if len(ops) == 2 and top.issuperset(ops)]
    return {load for load, store in pairs if _is_update(load, store)}


def _is_update(load: Op, store: Op) -> bool:
    if load.kind != "load" or store.kind not in ("store", "tma_store") or not load.result.is_tile:
        return False
    read, written = Access.of(load), Access.of(store)
    if read.array.op or written.array.op or layouts.is_replicated(load.result.layout):
        return False
    # Only a last relayout is allowed, since TMA replaces it. So a warp writes what it has read.
    relayout = written.rest[0].made_by("relayout")
    sources = list(relayout.operands) if relayout else written.rest[:1]
    for tile in sources:
        # `select` may leave an operand unused, and so not wait for it.
        if (op := tile.made_by(*ELEMENTWISE)) and op.kind != "select":
            sources += [each for each in op.operands if each not in sources]
    return (read.origins, read.axes) == (written.origins, written.axes) and load.result in sources
