"""Finds the atomic updates that a block can tally in shared memory, and the bins that they need."""

from __future__ import annotations

import math

from ..ir.analysis.ranges import IntegerRanges
from ..ir.analysis.symbols import maximum, minimum
from ..ir.core import Kernel, Op, Value, slice_of
from ..ir.ops.indexed import Indexing
from ..ir.ops.memory import READS
from .access_facts import Geometry

LEAST_TALLIED = 256
_BINS = 256, 512, 1024, 2048, 4096


def has_shared_atomic(update: Op) -> bool:
    dtype, operation = update.result.dtype, update["operation"]
    commutes = operation not in ("exchange", "cas")
    return commutes and dtype.bits == 32 and (dtype.is_integer or operation == "add")


def tally_candidates(kernel: Kernel) -> set[Op]:
    """Updates that data scatters, and whose old values go unused. Products need the memory."""
    updates = [op for op in kernel.find("atomic") if has_shared_atomic(op)]
    if not updates or kernel.find("mma"):
        return set()
    users = kernel.users()
    return {
        op
        for op in updates
        if op.result not in users and is_worth_tallying(op.result, LEAST_TALLIED)
        if any(v.is_tile and v.made_by(*READS) for v in slice_of(Indexing.of(op).indices))
    }


def bins_needed(update: Op, arrays: dict[Value, Geometry], ranges: IntegerRanges) -> int:
    """For all the elements that its tiles of indices can reach, or 0 if those are too many."""
    array, _, indices, _ = Indexing.of(update)
    axes = (axis for axis, index in enumerate(indices) if index.is_tile)
    # An extent that is not known would overflow a plan's integers.
    count = math.prod(minimum(_longest(array, a, arrays, ranges), _BINS[-1] + 1) for a in axes)
    worthwhile = (bins for bins in _BINS if is_worth_tallying(update.result, bins))
    return next((bins for bins in worthwhile if count <= bins), 0)


def is_worth_tallying(values: Value, bins: int) -> bool:
    size = math.prod(values.shape)
    return size >= LEAST_TALLIED and 0 < bins < 2 * size


def _longest(array: Value, axis: int, arrays: dict[Value, Geometry], ranges: IntegerRanges) -> int:
    op = array.op
    if op is None:
        return arrays[array].shape[axis]
    if op.kind == "item":
        items = arrays[op.operands[0]].items
        assert items is not None
        return items.extents[axis].high
    if op.kind in ("view", "restride"):
        return maximum(ranges[op.operands[2 + axis]].high, 0)
    if op.kind == "choose":
        return maximum(*(_longest(each, axis, arrays, ranges) for each in op.operands[:2]))
    if axis == op["axis"]:  # Of a window.
        return maximum(ranges[op.operands[2]].high, 0)
    return _longest(op.operands[0], axis, arrays, ranges)
