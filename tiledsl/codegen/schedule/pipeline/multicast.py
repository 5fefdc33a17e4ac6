"""Finds the loads that two neighbouring blocks of a persistent kernel can share.

The two form a cluster. Each loads half of a shared tile, and TMA multicasts it to both. That pays
where rows straddle cache lines, since requests to the L2 cache then bound the kernel. Elsewhere it
gains nothing, and a cluster is slower to start.
"""

from __future__ import annotations

from ....ir.core import Kernel
from ....ir.rewrite import needed_by
from ..context import PassContext
from ..dealing import find_slope, has_unknown_work

PAIR = 2


def paired_axis(rank: int) -> int:
    """The axis of the grid along which a grouped walk takes its steps."""
    return max(rank - 2, 0)


def multicast_loads(kernel: Kernel, context: PassContext) -> Kernel:
    """Marks, in place, the fetches that are the same, trip for trip, in two blocks."""
    (blocks,) = kernel.find("blocks")
    if not (context.target.has_multicast and blocks.results and "split_lines" in kernel.attributes):
        return kernel
    if has_unknown_work(kernel) or find_slope(kernel):  # Neighbours would not run side by side.
        return kernel
    differs = blocks.results[paired_axis(len(blocks.results))]
    for fetch in kernel.find("fetch"):
        is_box = fetch["tma"] and fetch.attributes.keys().isdisjoint(["rows", "box", "part"])
        can_halve = is_box and fetch.result.shape[0] % (8 * PAIR) == 0
        if can_halve and fetch not in kernel.body.ops and differs not in needed_by(kernel, [fetch]):
            fetch.attributes["multicast"] = True
            kernel.attributes["cluster"] = PAIR
    return kernel
