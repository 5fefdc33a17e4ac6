"""Keeps vector accesses for short rows that follow each other in memory, such as pixels.

A thread that holds a run of whole rows moves them as one stretch.
"""

from __future__ import annotations

import math

from ..ir.core import Op
from ..ir.ops.memory import Access, accessed_tile
from ..ir.types import Layout
from . import layouts


def row_axis(op: Op) -> int:
    return int(op["dense"][0])


def inner_axes(op: Op) -> tuple[int, ...]:
    """Those of a row, the slowest first."""
    return *op["dense"][2:], op["contiguous"]


def dense_run(op: Op, layout: Layout) -> int:
    """The elements in each vector of such a stretch, or 0 if it gains nothing in this layout."""
    if "dense" not in op.attributes or Access.of(op).rest[1:]:  # A mask may cut it up.
        return 0
    sizes = {axis: accessed_tile(op).shape[axis] for axis in inner_axes(op)}
    if not all(layout.extent(a) == layouts.run_length(layout, a) == n for a, n in sizes.items()):
        return 0
    stretch = math.prod(sizes.values()) * layouts.run_length(layout, row_axis(op))
    length = math.gcd(stretch, op["dense"][1])
    return length if length > op["vector"] else 0
