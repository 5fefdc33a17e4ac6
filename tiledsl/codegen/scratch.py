"""How much shared memory each op takes."""

from __future__ import annotations

from ..ir.core import Op
from ..ir.types import RingType, SharedType
from . import buffers, exchange, partials


def bytes_needed(op: Op, threads: int) -> int:
    for result in op.results:
        if isinstance(result.type, RingType):
            return 16 * result.type.slots
        if isinstance(result.type, SharedType) and op.kind == "alloc":
            return int(op["slots"] * buffers.slot_bytes(result.type))
    if op.kind in exchange.EXCHANGES:
        plan = exchange.plan(op, threads)
        return plan.nbytes if isinstance(plan, exchange.ThroughShared) else 0
    if op.kind == "tally":
        return op.result.layout.extent(0) * op.result.dtype.itemsize
    if op.kind in ("reduce", "scan"):
        return sum(t.nbytes(r.dtype) for t in partials.trades(op) for r in op.results)
    # Where in the log the block's record goes, or where its tensor memory starts.
    return 8 if op.kind in ("print", "open_tensor_memory") else 0
