"""Gives realigned accesses their buffers."""

from __future__ import annotations

import math

from ....ir.access_facts import VECTOR_BYTES
from ....ir.core import Kernel, Op
from ....ir.indexed_ops import INDEXED
from ....ir.memory_ops import ACCESSES, accessed_tile
from ... import layouts, program
from ...journal import remark
from ...realignment import warp_buffer_bytes
from ...targets import WARP, Target

_WORTH_A_REMARK = 512
"""Elements of a tile."""


def realign(kernel: Kernel, target: Target) -> Kernel:
    """Give each warp a buffer after the arena, and mark the accesses that use it, in place."""
    start = layouts.round_up(kernel.attributes["shared_bytes"], 128)
    warps, needs = program.block_threads(kernel) // WARP, {}
    # Products need all the shared memory. Else a quarter is left for the rest and for L1.
    limit = 0 if kernel.find("mma") else target.shared_bytes * 3 // 4
    for op in kernel.find(*ACCESSES):
        if accessed_tile(op).is_tile:
            can_copy = op.kind != "load" or target.has_async_copies
            if can_copy and (need := warp_buffer_bytes(op)) and start + warps * need <= limit:
                needs[op] = need
            else:
                _remark_if_narrow(op)
    if needs:
        pitch = max(needs.values())
        for op in needs:
            op.attributes["warp_buffers"] = start, pitch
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
