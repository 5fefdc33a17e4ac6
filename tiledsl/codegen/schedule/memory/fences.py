"""Inserts a proxy fence wherever a buffer passes from plain accesses to the async proxy.

No barrier orders the two. The way back needs no fence, since completion is one.
"""

from __future__ import annotations

from ....ir.core import Kernel, Op
from ....ir.ops.effects import Proxy
from ...buffers import alloc_behind
from .effects import ring_allocations, shared_effects

_BETWEEN_RELEASES = "release", "wait_mma"
"""One fence serves all the releases that only these separate."""


def insert_fences(kernel: Kernel) -> None:
    effects = [each for op in kernel.body.walk() for each in shared_effects(op)]
    crossing = {allocation for allocation, effect in effects if effect.proxy is Proxy.ASYNC}
    rings = ring_allocations(kernel)
    plain = (each for each, e in effects if e.proxy is Proxy.GENERIC and not e.writes)
    read_plainly = set(map(rings.get, plain))

    for region in kernel.regions() if crossing else ():
        ops: list[Op] = []
        for op in region.ops:
            if op.kind == "release" and op.operands[0] in read_plainly:
                # One lane arrives for its warp, and an arrival can overtake a load.
                place = len(ops)
                while place and ops[place - 1].kind == "wait_mma":  # The product hides these.
                    place -= 1
                others = (each.kind for each in ops[::-1] if each.kind not in _BETWEEN_RELEASES)
                if next(others, None) != "warp_barrier":
                    kinds = "proxy_fence", "warp_barrier"
                    ops[place:place] = [Op(kind, location=op.location) for kind in kinds]
            ops.append(op)
            if not crossing.isdisjoint(_written_by(op)):
                ops.append(Op("proxy_fence", location=op.location))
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
