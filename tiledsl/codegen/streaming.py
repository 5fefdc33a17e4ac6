"""Finds the factors that stream through a kernel, as the weights of a product with few rows do.

Each element is read once, and used too little for the tensor cores to be the limit. The L2 cache is
asked to drop those lines first, so that they push out nothing that it would have to write back.
"""

from __future__ import annotations

from ..ir.analysis import places
from ..ir.core import Kernel, Op, slice_of
from ..ir.ops.memory import READS

MOST_USES = 64


def stream_candidates(kernel: Kernel) -> dict[Op, tuple[int, ...]]:
    """Loads in loops, each with the axes along which the grid must have only one block."""
    repeated, loads = kernel.repeated(), set[Op]()
    for product in repeated.intersection(kernel.find("mma")):
        for factor, uses in zip(product.operands, product.result.shape[::-1]):
            behind = slice_of([factor], until=("mma", *READS)) if uses <= MOST_USES else ()
            loads.update(op for v in behind if (op := v.made_by("load")) and v.rank > 1)
    loads &= repeated
    nesting = places.Nesting(kernel) if loads else None
    return {
        load: places.shared_axes(kernel, [load])
        for load in loads
        if nesting and places.adds_once(nesting, [load])
    }
