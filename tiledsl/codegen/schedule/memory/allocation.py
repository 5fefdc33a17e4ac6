"""The one allocator of shared memory.

First comes an arena, in which buffers share bytes unless their lifetimes overlap. Then each warp's
buffer for realigned rows, and then the slots of a cluster's reductions.
"""

from __future__ import annotations

from dataclasses import dataclass

from ....errors import Location
from ....ir.core import Kernel, Op, Region
from ....ir.ops.memory import ACCESSES, accessed_tile
from ....ir.types import RingType, SharedType
from ... import buffers, partials, program
from ...buffers import alloc_behind
from ...layouts import is_renaming, round_up
from ...realignment import warp_buffer_bytes
from ...scratch import bytes_needed
from ...targets import KIB, WARP, Target
from ...warp_layouts import stays_in_warps
from ..context import PassContext

UNSHARED_SCRATCH_BYTES = 4 * KIB
"""Small scratch areas are not reused up to this total, since reuse costs a barrier."""


@dataclass(eq=False)
class _Lifetime:
    op: Op
    nbytes: int
    first: int
    last: int

    @property
    def alignment(self) -> int:
        if self.op.kind == "alloc":
            return buffers.alignment(buffers.type_of(self.op.result))
        return 16 if self.nbytes < 128 else 128


def _lifetimes(kernel: Kernel) -> list[_Lifetime]:
    threads, clock = WARP * kernel.attributes["warps"], 0
    lifetimes: dict[Op, _Lifetime] = {}

    def visit(region: Region) -> list[_Lifetime]:
        nonlocal clock
        touched = []
        for op in region.ops:
            start = clock = clock + 1
            if nbytes := bytes_needed(op, threads):
                lifetimes[op] = _Lifetime(op, nbytes, start, start)
            # A product reads its buffers until it is waited for.
            products = (each.made_by("mma") for each in op.operands if op.kind == "wait_mma")
            used = [
                lifetimes[alloc_behind(operand)]
                for user in (op, *filter(None, products))
                for operand in user.operands
                if isinstance(operand.type, SharedType | RingType)
            ]
            # What comes from outside a loop has to last through all its trips.
            used += [each for inner in op.regions for each in visit(inner) if each.first < start]
            for lifetime in used:
                lifetime.last = clock
            touched += used
        return touched

    visit(kernel.body)
    unshared = 0
    for lifetime in lifetimes.values():
        if lifetime.op.kind != "alloc" and unshared + lifetime.nbytes <= UNSHARED_SCRATCH_BYTES:
            unshared += lifetime.nbytes
            lifetime.first, lifetime.last = 0, clock
    return list(lifetimes.values())


def _contemporaries(lifetimes: list[_Lifetime]) -> dict[_Lifetime, list[_Lifetime]]:
    found: dict[_Lifetime, list[_Lifetime]] = {}
    live: list[_Lifetime] = []
    for new in sorted(lifetimes, key=lambda each: each.first):
        found[new] = [each for each in live if each.last >= new.first]
        for other in found[new]:
            found[other].append(new)
        live = [*found[new], new]
    return found


def allocate_shared_memory(kernel: Kernel, context: PassContext) -> Kernel:
    """Gives every op that needs shared memory its offset, in place."""
    _keep_in_warps(kernel)
    size = _place_warp_buffers(kernel, _place_in_arena(kernel), context.target)
    kernel.attributes["shared_bytes"] = _place_cluster_slots(kernel, size)
    return kernel


def _keep_in_warps(kernel: Kernel) -> None:
    """Marks the relayouts in which each warp needs only memory of its own."""
    for op in kernel.find("relayout"):
        (source,), result = op.operands, op.result
        moves = not is_renaming(source.layout, result.layout)
        if moves and stays_in_warps(source.layout, result.layout, result.rank):
            op.attributes["in_warps"] = True


def _place_in_arena(kernel: Kernel) -> int:
    lifetimes = _lifetimes(kernel)
    contemporaries, placed = _contemporaries(lifetimes), dict[_Lifetime, tuple[int, int]]()
    for new in sorted(lifetimes, key=lambda each: (-each.alignment, -each.nbytes)):
        offset = 0
        for start, stop in sorted(filter(None, map(placed.get, contemporaries[new]))):
            if start < offset + new.nbytes:
                offset = max(offset, round_up(stop, new.alignment))
        new.op.attributes["offset" if new.op.kind in ("alloc", "ring") else "scratch"] = offset
        placed[new] = offset, offset + new.nbytes
    return max((stop for _, stop in placed.values()), default=0)


def _place_warp_buffers(kernel: Kernel, used: int, target: Target) -> int:
    """An access that gets none is not realigned, and moves narrow vectors."""
    start, warps = round_up(used, 128), program.block_threads(kernel) // WARP
    # Products need all the shared memory. Else a quarter is left for the rest and for L1.
    limit = 0 if kernel.find("mma") else target.shared_bytes * 3 // 4
    needs = {
        op: need
        for op in kernel.find(*ACCESSES)
        if accessed_tile(op).is_tile and (op.kind != "load" or target.has_async_copies)
        if (need := warp_buffer_bytes(op)) and start + warps * need <= limit
    }
    pitch = max(needs.values(), default=0)
    for op in needs:
        op.attributes["warp_buffers"] = start, pitch
    return start + warps * pitch if needs else used


def _place_cluster_slots(kernel: Kernel, used: int) -> int:
    """Two slots, each with an mbarrier, which every block opens as soon as it starts."""
    reductions = [op for op in kernel.find("reduce") if "across_cluster" in op.attributes]
    if not reductions:
        return used
    start, slot_bytes = round_up(used, 16), max(map(partials.cluster_slot_bytes, reductions))
    attributes = {"start": start, "slot_bytes": slot_bytes}
    opening = Op("open_cluster_reduction", attributes=attributes, location=reductions[0].location)
    kernel.body.ops.insert(0, opening)
    return start + 2 * (8 + slot_bytes)


def describe_usage(kernel: Kernel, target: Target) -> tuple[str, Location | None]:
    largest = sorted(_lifetimes(kernel), key=lambda each: -each.nbytes)[:4]
    lines = "; ".join(f"{each.nbytes} for {each.op.location}" for each in largest)
    message = (
        f"this kernel needs {kernel.attributes['shared_bytes']} bytes of shared memory, and"
        f" {target.name} has {target.shared_bytes} ({lines}). Use smaller tiles"
    )
    return message, largest[0].op.location
