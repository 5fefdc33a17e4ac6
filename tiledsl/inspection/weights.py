"""Ranks ops and instructions, so that a line of source can lead to what it chiefly became."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable

from ..errors import Location
from ..ir.core import Op
from ..ir.ops.arrays import array_name
from ..ir.types import ArrayType
from .listings import frames
from .ptx import opcodes


class Weight(enum.IntEnum):
    BOOKKEEPING = 0
    ARITHMETIC = 1
    CONTROL = 2
    ACCESS = 3
    REDUCTION = 4
    PRODUCT = 5


_OPCODES = {
    Weight.PRODUCT: r"wgmma\.mma_async|tcgen05\.mma|mma\.",
    Weight.REDUCTION: r"shfl|redux",
    Weight.ACCESS: r".*\.global",
    Weight.CONTROL: r"bra",
    Weight.ARITHMETIC: r"(?!mov|ld|st).*\.b?f\d",
}


def op_weight(op: Op) -> Weight:
    if op.kind == "mma":
        return Weight.PRODUCT
    if op.kind in ("reduce", "scan"):
        return Weight.REDUCTION
    # An array's size takes only the array, and a view of it is an array again.
    takes_place = len(op.operands) > 1 and isinstance(op.operands[0].type, ArrayType)
    if takes_place and not any(isinstance(value.type, ArrayType) for value in op.results):
        return Weight.ACCESS
    if op.regions:
        return Weight.CONTROL
    return Weight.ARITHMETIC if any(value.is_tile for value in op.results) else Weight.BOOKKEEPING


def instruction_weight(line: str, op: Op) -> Weight:
    """The op's own, if the line does the op's work. A shuffle does in a sum, but not in a store."""
    for weight in (op_weight(op), Weight.ARITHMETIC):
        if weight and any(re.match(_OPCODES[weight], name) for name in opcodes(line)):
            return weight
    return Weight.BOOKKEEPING


def precedence(op: Op) -> tuple[Weight, tuple[int, ...]]:
    """Of two ops that weigh the same, the one for the outer expression comes first."""
    return op_weight(op), tuple(frame.end_column - frame.column for frame in frames(op.location))


def arrays_at(location: Location, ops: Iterable[Op]) -> list[str]:
    """The names of the arrays that an expression loads from or stores to."""
    accesses = (op for op in ops if op.location == location and op_weight(op) is Weight.ACCESS)
    return list(dict.fromkeys(array_name(op.operands[0]) for op in accesses))
