"""How the warps of a reduction or a scan trade partial results through shared memory."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..ir.core import Op
from ..ir.dtypes import DType
from ..ir.types import Digit
from . import layouts
from .access_facts import VECTOR_BYTES
from .targets import WARP

Placed = tuple[int, Digit]
"""A digit of the thread number, after its place value."""


class Trade(NamedTuple):
    """Each of `warps` publishes its partial results, and reads those of the others."""

    warps: list[Placed]
    others: list[Placed]
    """The thread digits that tell one partial result from another."""
    registers: int

    @property
    def warp_count(self) -> int:
        return math.prod(digit.size for _, digit in self.warps)

    @property
    def other_count(self) -> int:
        return math.prod(digit.size for _, digit in self.others)

    def nbytes(self, dtype: DType) -> int:
        partials = self.other_count * self.registers
        return layouts.round_up(partials * self.warp_count * dtype.itemsize, VECTOR_BYTES)


def cluster_slot_bytes(reduce: Op) -> int:
    """What all the warps of a cluster send to each block, in whole words."""
    layout = reduce.results[0].layout
    warps = math.prod(digit.size for digit in layout.threads) // WARP
    return warps * layout.register_count * sum(max(r.dtype.itemsize, 4) for r in reduce.results)


def trades(op: Op) -> list[Trade]:
    if op.attributes.get("across_cluster"):
        return []
    layout, axis = op.operands[0].layout, op["axis"]
    placed = layouts.lanes_and_warps(layout.threads)
    warps = [(place, digit) for place, digit in placed if place >= WARP and digit.axis == axis]

    def trade(group: list[Placed], combined_up_to: float) -> Trade:
        def is_apart(digit: Digit) -> bool:
            return digit.axis is not None and (digit.axis != axis or digit.stride > combined_up_to)

        registers = math.prod(digit.size for digit in layout.registers if is_apart(digit))
        return Trade(group, [pair for pair in placed if is_apart(pair[1])], registers)

    if op.kind == "reduce":
        return [trade(warps, math.inf)] if warps else []
    # A scan takes the digits in order, so those above a warp digit are still apart.
    return [trade([pair], pair[1].stride) for pair in sorted(warps, key=lambda p: p[1].stride)]
