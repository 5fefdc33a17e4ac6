"""Finds the tiles that each thread can make for itself, in whatever layout needs them.

Those are the indices and masks made of iotas, scalars and short loads.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ...ir.core import Kernel, Op, Value
from ...ir.ops.elementwise import ELEMENTWISE
from ...ir.ops.memory import READS
from ...ir.types import unit_reshape_axes, without_units

SHORT = 16
"""A row is short if the kernel has a tile this many times its size."""


class Repeatable(NamedTuple):
    tiles: set[Value]
    from_iotas: set[Value]
    """Those of them that are made only of iotas and scalars."""


def _keeps_positions(op: Op) -> bool:
    """Whether its result can be had in any layout, from operands in one that follows."""
    if op.kind == "reshape":
        return unit_reshape_axes(op.operands[0].shape, op.result.shape) is not None
    return op.kind in ELEMENTWISE or op.kind in ("iota", "fill_edge", "broadcast", "permute")


def find_repeatable(kernel: Kernel) -> Repeatable:
    found, ops = Repeatable(set(), set()), list(kernel.body.walk())
    largest = max((math.prod(v.shape) for op in ops for v in op.results if v.is_tile), default=1)
    for op in (op for op in ops if len(op.results) == 1 and op.result.is_tile):
        tile, operands = op.result, [value for value in op.operands if value.is_tile]
        if _keeps_positions(op) and found.from_iotas.issuperset(operands):
            found.from_iotas.add(tile)
        if op.kind in READS:
            is_short = len(without_units(tile.shape)) < 2 and max(tile.shape) * SHORT <= largest
            is_cheap = op["read_only"] and is_short
        else:
            is_sum = op.kind in ELEMENTWISE - {"cast", "select"} and tile.dtype.is_float
            is_cheap = _keeps_positions(op) and not is_sum
        # Moving a broadcast's operand costs less than moving its result.
        has_sources = op.kind == "broadcast" or found.tiles.issuperset(operands)
        if tile in found.from_iotas or (is_cheap and has_sources):
            found.tiles.add(tile)
    return found
