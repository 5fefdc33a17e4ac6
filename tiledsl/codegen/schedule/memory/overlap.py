"""Dependent launch: a kernel starts while the one before it on its stream is still ending."""

from __future__ import annotations

from ....ir.core import Kernel, Op
from ....ir.ops.kinds import memory_effects
from ....ir.types import ArrayType
from ..context import PassContext

_OPAQUE = "item", "find_piece", "print"
"""They read tables, which no block writes, or write the log. So they declare no effect on it."""


def overlap_launches(kernel: Kernel, context: PassContext) -> Kernel:
    """Waits, in place, for earlier kernels just before the first access to global memory."""
    # Gathers are a few percent faster as non-coherent loads, which no wait can order.
    gathers = any(op["read_only"] for op in kernel.find("gather"))
    if gathers or not context.target.has_dependent_launch:
        return kernel
    ops = kernel.body.ops
    touching = (n for n, op in enumerate(ops) if any(map(_touches_global_memory, op.walk())))
    # Even a kernel that touches nothing waits: the next one waits only for this one to end.
    first = next(touching, 0)
    kinds = "wait_for_earlier", "start_later"
    ops[first:first] = [Op(kind, location=ops[first].location) for kind in kinds]
    return kernel


def _touches_global_memory(op: Op) -> bool:
    arrays = (memory for memory, _ in memory_effects(op) if isinstance(memory.type, ArrayType))
    return op.kind in _OPAQUE or any(arrays)
