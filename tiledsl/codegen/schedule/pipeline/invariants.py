"""Finds the left factors that are the same in every trip of the loop around their mma.

wgmma must not take those from registers. ptxas 12.9 and 13.0 can give the registers to another
wgmma of the loop, and the later trips then multiply whatever that one left there.
"""

from __future__ import annotations

from ....ir.core import Kernel, Op, Region, Value
from ....ir.kinds import KINDS, Effect


def invariant_products(kernel: Kernel) -> set[Op]:
    """The body counts as a loop, since a persistent block runs it again and again."""
    found: set[Op] = set()
    bodies = [(kernel.body, set[Value]())]
    for loop in kernel.find("for"):
        (body,) = loop.regions
        index, *carried = body.arguments
        bodies.append((body, {index, *(a for a, b in zip(carried, body.yielded) if a is not b)}))
    for body, varying in bodies:
        _follow(body, varying)
        products = (op for op in body.walk() if op.kind == "mma")
        found.update(op for op in products if op.operands[0] not in varying)
    return found


def _follow(region: Region, varying: set[Value]) -> None:
    """Add the values that LLVM cannot hoist, whole or in part."""
    for op in region.ops:
        for inner in op.regions:
            varying.update(inner.arguments)
            _follow(inner, varying)
        sources = [*op.operands, *(value for inner in op.regions for value in inner.yielded)]
        depends = (all if op.kind == "cat" else any)(value in varying for value in sources)
        if depends or op.kind == "mma" or KINDS[op.kind].effect is not Effect.PURE:
            varying.update(op.results)
