"""Inserts a proxy fence wherever a buffer passes from plain accesses to the async proxy.

No barrier orders the two. The way back needs no fence, since completion is one.
"""

from __future__ import annotations

from ....ir.core import Kernel, Op
from ....ir.ops.effects import Proxy
from ...buffers import alloc_behind
from .effects import ring_allocations, shared_effects


def insert_fences(kernel: Kernel) -> None:
    effects = [each for op in kernel.body.walk() for each in shared_effects(op)]
    crossing = {allocation for allocation, effect in effects if effect.proxy is Proxy.ASYNC}
    rings = ring_allocations(kernel)
    plain = (each for each, e in effects if e.proxy is Proxy.GENERIC and not e.writes)
    read_plainly = set(map(rings.get, plain))

    def around(op: Op) -> tuple[list[str], list[str]]:
        if op.kind == "release" and op.operands[0] in read_plainly:
            # One lane arrives for its warp, and an arrival can overtake a load.
            return ["proxy_fence", "warp_barrier"], []
        return [], ["proxy_fence"] * (not crossing.isdisjoint(_written_by(op)))

    for region in kernel.regions() if crossing else ():
        ops = []
        for op in region.ops:
            before, after = (
                [Op(kind, location=op.location) for kind in side] for side in around(op)
            )
            ops += [*before, op, *after]
        region.ops = ops


def _written_by(op: Op) -> list[Op]:
    """The allocations that plain writes have reached once `op` is done, and it has not fenced."""
    if op.kind == "wait_copies":
        return list(map(alloc_behind, op.operands))
    return [
        allocation
        for allocation, effect in shared_effects(op)
        if effect.writes and not (effect.until or effect.per_warp)
    ]
