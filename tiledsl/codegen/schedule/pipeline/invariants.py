"""Finds the left factors that are the same in every trip of a loop around their mma."""

from __future__ import annotations

from ....ir.core import Kernel, Op, Region, Value
from ....ir.ops.control import Loop
from ....ir.ops.effects import Effect
from ....ir.ops.kinds import KINDS
from ....ir.ops.tiles import Product


def invariant_products(kernel: Kernel) -> set[Op]:
    """The body counts as a loop, since a persistent block runs it again and again."""
    found: set[Op] = set()
    bodies = [(kernel.body, set[Value]())]
    for loop in map(Loop.of, kernel.find("for")):
        changing = (old for old, new in zip(loop.carries, loop.body.yielded) if old is not new)
        bodies.append((loop.body, {loop.counter, *changing}))
    for body, varying in bodies:
        _follow(body, varying)
        products = (op for op in body.walk() if op.kind == "mma")
        found.update(op for op in products if Product.of(op).left not in varying)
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
