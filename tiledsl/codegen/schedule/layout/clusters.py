"""Spreads a tile that would crowd one multiprocessor over a cluster of small blocks.

The blocks then act as one: a layout's thread number runs through all of them, so each element
still has one owner, and a barrier is the cluster's. Several small blocks share a multiprocessor,
so the loads of one overlap the arithmetic of another.
"""

from __future__ import annotations

import math

from ....ir.core import Kernel, Op
from ... import partials
from ...advice import Miss, Remedy
from ...journal import remark
from ...layouts import ceil_div, power_of_two
from ...scratch import bytes_needed
from ...targets import KIB, WARP, Options, Target
from ..context import PassContext, Strategy
from ..pressure import peak_words
from ..warps import CROWDED_THREAD, largest_tile
from .assignment import with_layouts

ELEMENTS_PER_BLOCK = 6144
MOST_BLOCKS = 8
"""Every GPU that has clusters can run this many."""
ELEMENTS_PER_THREAD = 64
CROWDED_BLOCK = 16384
"""With more f32 elements than this, three blocks do not fit a multiprocessor's registers."""
MOST_SLOT_BYTES = 8 * KIB


def cluster_shape(elements: int) -> tuple[int, int]:
    """The number of blocks, and of warps in each."""
    blocks = power_of_two(ceil_div(elements, ELEMENTS_PER_BLOCK), MOST_BLOCKS)
    return blocks, max(power_of_two(ceil_div(elements, blocks * WARP * ELEMENTS_PER_THREAD), 16), 4)


def largest_for_one_block(kernel: Kernel) -> int:
    """A reduction stalls a block, so others must fit beside it. Else it need only fit itself."""
    return CROWDED_BLOCK * (1 if kernel.find("reduce") else 2)


def spread_over_cluster(kernel: Kernel, context: PassContext) -> Kernel:
    """Gives a kernel whose tiles would crowd one block layouts that span a cluster."""
    return _spread(kernel, context.target, context.options) or kernel


def _spread(kernel: Kernel, target: Target, options: Options) -> Kernel | None:
    tile = largest_tile(kernel)
    if tile is None or math.prod(tile.shape) <= largest_for_one_block(kernel) or kernel.find("mma"):
        return None
    if not target.has_clusters or options.num_warps:
        return None
    blocks, warps = cluster_shape(math.prod(tile.shape))
    crowded = ceil_div(peak_words(kernel), blocks * WARP * CROWDED_THREAD)
    warps = max(warps, power_of_two(crowded, 16))
    attributes = kernel.attributes | {"warps": blocks * warps, "cluster": blocks}
    spread = with_layouts(Kernel(kernel.name, kernel.body, attributes), Strategy.FAST)
    for op in spread.body.walk():
        if op.kind == "reduce" and _spans_all_threads(op):
            op.attributes["across_cluster"] = True
        elif bytes_needed(op, WARP * blocks * warps):
            reason = f"this {op.kind} goes through the shared memory of one block"
            remark(op.location, Miss.CLUSTER, reason, Remedy.SMALLER_TILES)
            return None
    if math.prod(tile.shape) > blocks * CROWDED_BLOCK and spread.find("reduce"):
        reason = f"even over {blocks} blocks, this tile leaves room for few on a multiprocessor"
        location = tile.op.location if tile.op else None
        remark(location, Miss.SMALL_BLOCKS, reason, Remedy.SMALLER_TILES)
    return spread


def _spans_all_threads(reduce: Op) -> bool:
    digits = reduce.operands[0].layout.threads
    is_along = all(digit.axis == reduce["axis"] for digit in digits)
    return is_along and partials.cluster_slot_bytes(reduce) <= MOST_SLOT_BYTES
