"""Reorders a loop of asynchronous products, so that each runs under the work for the next.

Warpgroups that never meet drift apart, and one's products fill the other's waits. Where they meet
at barriers they all wait at once, and only work of their own can fill that time.
"""

from __future__ import annotations

from ....ir.core import Kernel, Op, Value
from ....ir.ops.effects import Effect
from ....ir.ops.kinds import KINDS
from ....ir.ops.memory import ACCESSES, READS
from ....ir.ops.tiles import is_asynchronous
from ...engines import engine_of
from ...scratch import bytes_needed
from ...targets import WARP
from .. import pressure
from ..context import PassContext
from ..memory.effects import ring_allocations, shared_effects
from .prefetch import LEAST_STAGES
from .sinking import count_pending, follows_product

_KNOWN = {*ACCESSES, "alloc", "slot", "shared_load", "shared_store", "acquire", "release"}
_KNOWN |= {"mma", "wait_mma"}
Needs = dict[Op, set[Op]]
"""For each op of a trip, those that have to come before it."""


def interleave_products(kernel: Kernel, context: PassContext) -> Kernel:
    """Issues, in place, each product of a loop as soon as it can be, if there is room for that."""
    in_registers = not any(engine_of(op).uses_tensor_memory for op in kernel.find("mma"))
    if not (kernel.find("warp_specialise") and in_registers):
        return kernel
    threads = WARP * kernel.attributes["warps"]
    for loop in kernel.find("for"):
        (body,) = loop.regions
        if not _is_chain(body.ops) or not any(bytes_needed(op, threads) for op in body.ops):
            continue
        # Buffers that took turns may now be alive together, which is worth the deepest stages.
        unshared = sum(bytes_needed(op, threads) for op in kernel.body.walk())
        if unshared > context.target.shared_bytes and context.stages.in_loops <= LEAST_STAGES:
            continue
        written = body.ops
        body.ops = [*_order(_needs(written[:-1], ring_allocations(kernel))), written[-1]]
        if pressure.would_spill(kernel, loop):
            body.ops = written
            continue
        for place, op in enumerate(body.ops):
            if op.kind == "wait_mma":
                count_pending(op, body.ops[:place])
        # None is running yet. Unless it is told so, ptxas waits again where carried sums are read.
        carried = {value for value in body.arguments if value.rank > 1}
        if any(op.reads(carried) for op in body.ops if op.kind != "mma"):
            body.ops.insert(0, Op("wait_mma", attributes={"pending": 0}, location=loop.location))
    return kernel


def _is_chain(ops: list[Op]) -> bool:
    """Whether a trip waits for each of several products, and has nothing that cannot be moved."""
    waits = [op for op in ops if op.kind == "wait_mma"]
    is_known = all(op.kind in _KNOWN or KINDS[op.kind].effect is Effect.PURE for op in ops[:-1])
    return len(waits) > 1 and is_known and all(follows_product(wait, ops) for wait in waits)


def _needs(ops: list[Op], rings: dict[Op, Value]) -> Needs:
    def touches(op: Op) -> list[tuple[object, bool]]:
        """What it takes turns at, and whether it excludes all others from that."""
        source = op.operands[0].op if op.kind == "wait_mma" else op
        assert source is not None
        found: list[tuple[object, bool]] = [
            (rings.get(each, each), effect.writes) for each, effect in shared_effects(source)
        ]
        if op.kind in ("acquire", "release"):  # The producer fills its rings in one order.
            found += [(op.operands[0], True), ("producer", op.kind == "acquire")]
        elif op.kind in ("mma", "wait_mma"):
            found.append((op.kind, True))
        elif op.kind in ACCESSES and not op.attributes.get("read_only"):
            found.append(("global", True))
        return found

    needs: Needs = {}
    earlier: dict[object, list[tuple[Op, bool]]] = {}
    for op in ops:
        makers = (value.op for inner in op.walk() for value in inner.operands)
        own = {maker for maker in makers if maker in needs}
        for place, excludes in touches(op):
            own |= {other for other, is_alone in earlier.get(place, ()) if excludes or is_alone}
            earlier.setdefault(place, []).append((op, excludes))
        needs[op] = own - {op}
    return needs


def _order(needs: Needs) -> list[Op]:
    """By the first product that needs an op, and then by the last wait that the op needs."""
    ops, waited = list(needs), dict[Op, int]()
    for place, op in enumerate(ops):
        inherited = max(map(waited.__getitem__, needs[op]), default=-1)
        waited[op] = place if op.kind == "wait_mma" else inherited
    due = dict.fromkeys(ops, len(ops))
    for place, op in reversed(list(enumerate(ops))):
        if is_asynchronous(op):
            due[op] = place
        elif op.kind in READS and waited[op] < 0:
            due[op] = -1
        for each in needs[op]:
            due[each] = min(due[each], due[op])
    order = sorted(ops, key=lambda op: (due[op], is_asynchronous(op), waited[op]))
    for release in (op for op in ops if op.kind == "release"):
        order.remove(release)
        order.insert(max(map(order.index, needs[release]), default=-1) + 1, release)
    return order
