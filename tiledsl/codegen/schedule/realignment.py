"""Keeps 16-byte accesses for rows that do not start on 16-byte boundaries.

Each warp holds one unbroken stretch of such a row. It moves the aligned vectors inside its stretch
between global memory and a room of its own in shared memory, and only the few elements at the two
ends one by one. So nothing outside the access is touched, and no warp waits for another.
Loads need `cp.async` for this.
"""

from __future__ import annotations

import math

from ...ir.access_facts import VECTOR_BYTES
from ...ir.core import Kernel, Op
from ...ir.indexed_ops import INDEXED
from ...ir.memory_ops import ACCESSES, Access, accessed_tile
from ...ir.types import Layout
from .. import layouts, program
from ..journal import remark
from ..targets import WARP, Target

WIDEST_REALIGNED = 4
"""Accesses of more bytes than this go directly."""
SHORTEST_STRETCH = 256
GRAIN = 32
"""A room mirrors global memory from a multiple of this many bytes, so that no vector instruction
shares a sector with the next."""
_WORTH_A_REMARK = 512
"""Elements of a tile."""


def _is_narrow(op: Op, run: int) -> bool:
    if op.kind not in ("load", "store") or op["contiguous"] is None:
        return False
    is_masked = len(Access.of(op).rest) > 1
    return not is_masked and run * accessed_tile(op).dtype.itemsize <= WIDEST_REALIGNED


def layout_to_realign(op: Op, threads: int) -> Layout | None:
    """The layout in which an access is realigned, if it should be."""
    if not _is_narrow(op, op["vector"]):
        return None
    shape, axis = accessed_tile(op).shape, op["contiguous"]
    layout = layouts.stretched(shape, threads, axis, op["vector"], 4 * SHORTEST_STRETCH)
    return layout if layouts.stretch(layout, axis) >= SHORTEST_STRETCH else None


def row_room_bytes(op: Op) -> int:
    tile = accessed_tile(op)
    stretch = layouts.stretch(tile.layout, op["contiguous"])
    return layouts.round_up(stretch * tile.dtype.itemsize + GRAIN, VECTOR_BYTES)


def _room_bytes(op: Op) -> int:
    """What each warp needs to realign an access, or 0 if its layout does not suit."""
    layout, axis = accessed_tile(op).layout, op["contiguous"]
    if not _is_narrow(op, math.gcd(layouts.run_length(layout, axis), op["vector"])):
        return 0
    if (stretch := layouts.stretch(layout, axis)) < SHORTEST_STRETCH:
        return 0
    return layout.register_count * WARP // stretch * row_room_bytes(op)


def realign(kernel: Kernel, target: Target) -> Kernel:
    """Give each warp a room after the arena, and mark the accesses that use it, in place."""
    start = layouts.round_up(kernel.attributes["shared_bytes"], 128)
    warps, needs = program.block_threads(kernel) // WARP, {}
    # Products need all the shared memory. Else a quarter is left for a mailbox and the L1 cache.
    limit = 0 if kernel.find("mma") else target.shared_bytes * 3 // 4
    for op in kernel.find(*ACCESSES):
        if accessed_tile(op).is_tile:
            can_copy = op.kind != "load" or target.has_async_copies
            if can_copy and (need := _room_bytes(op)) and start + warps * need <= limit:
                needs[op] = need
            else:
                _remark_if_narrow(op)
    if needs:
        pitch = max(needs.values())
        for op in needs:
            op.attributes["rooms"] = start, pitch
        kernel.attributes["shared_bytes"] = start + warps * pitch
    return kernel


def _remark_if_narrow(op: Op) -> None:
    tile, axis = accessed_tile(op), op["contiguous"]
    width = op["vector"] * tile.dtype.itemsize
    if op.kind == "atomic" or width == VECTOR_BYTES or math.prod(tile.shape) < _WORTH_A_REMARK:
        return
    if op.kind in INDEXED:
        reason = "its indices are not known to count up through aligned runs that are masked alike"
        remedy = "load or store whole tiles, or add `tile.iota` to a multiple of the run's length"
    elif axis is None:
        reason = "no axis of the tile has a stride of 1"
        remedy = "make the array contiguous along one of the tile's long axes"
    else:
        reason = (
            f"its runs along axis {axis} are only known to start on, and be masked in, multiples"
            f" of {width} bytes"
        )
        remedy = "make the address, strides, origin and tile's size multiples of 16 bytes"
    remark(op.location, f"a {op.kind} in 16-byte vectors", reason, remedy)
