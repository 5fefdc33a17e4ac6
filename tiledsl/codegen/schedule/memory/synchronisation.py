"""Orders a kernel's accesses to memory, going by the effects that its ops declare."""

from __future__ import annotations

from ....ir.core import Kernel, Op
from ..context import PassContext
from .barriers import insert_barriers
from .fences import insert_fences


def synchronise(kernel: Kernel, context: PassContext) -> Kernel:
    """Inserts, in place, the proxy fences and barriers that the ops' effects call for."""
    insert_fences(kernel)
    insert_barriers(kernel)
    if kernel.find("open_cluster_reduction"):
        _await_cluster(kernel.body.ops)
    return kernel


def _await_cluster(ops: list[Op]) -> None:
    """As late as it can be, under the block's loads."""
    first = next(
        number
        for number, outer in enumerate(ops)
        if any(op.kind == "barrier" or "across_cluster" in op.attributes for op in outer.walk())
    )
    ops.insert(first, Op("await_cluster", location=ops[first].location))
