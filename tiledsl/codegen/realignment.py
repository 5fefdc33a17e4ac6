"""Keeps 16-byte accesses for rows that do not start on 16-byte boundaries.

Each warp holds one unbroken stretch of such a row. It moves the aligned vectors inside its stretch
between global memory and a buffer of its own in shared memory, and only the few elements at the two
ends one by one. So nothing outside the access is touched, and no warp waits for another.
Loads need `cp.async` for this.
"""

from __future__ import annotations

import math

from ..ir.core import Op
from ..ir.ops.memory import Access, accessed_tile
from ..ir.types import Layout
from . import layouts
from .access_facts import VECTOR_BYTES
from .targets import WARP

WIDEST_REALIGNED = 4
"""Accesses of more bytes than this go directly."""
SHORTEST_STRETCH = 256
GRAIN = 32
"""A buffer mirrors global memory from a multiple of this many bytes, so that no vector instruction
shares a sector with the next."""


def _is_narrow(op: Op, run: int) -> bool:
    if op.kind not in ("load", "store") or op["contiguous"] is None or "shift" in op.attributes:
        return False
    access = Access.of(op)
    is_masked = len(access.rest) > 1 or access.axes[op["contiguous"]] in access.skips
    return not is_masked and run * accessed_tile(op).dtype.itemsize <= WIDEST_REALIGNED


def layout_to_realign(op: Op, threads: int) -> Layout | None:
    """The layout in which an access is realigned, if it should be."""
    if not _is_narrow(op, op["vector"]):
        return None
    shape, axis = accessed_tile(op).shape, op["contiguous"]
    layout = layouts.stretched(shape, threads, axis, op["vector"], 4 * SHORTEST_STRETCH)
    return layout if layouts.stretch(layout, axis) >= SHORTEST_STRETCH else None


def row_buffer_bytes(op: Op) -> int:
    tile = accessed_tile(op)
    stretch = layouts.stretch(tile.layout, op["contiguous"])
    return layouts.round_up(stretch * tile.dtype.itemsize + GRAIN, VECTOR_BYTES)


def warp_buffer_bytes(op: Op) -> int:
    """What each warp needs to realign an access, or 0 if its layout does not suit."""
    layout, axis = accessed_tile(op).layout, op["contiguous"]
    if not _is_narrow(op, math.gcd(layouts.run_length(layout, axis), op["vector"])):
        return 0
    if (stretch := layouts.stretch(layout, axis)) < SHORTEST_STRETCH:
        return 0
    return layout.register_count * WARP // stretch * row_buffer_bytes(op)
