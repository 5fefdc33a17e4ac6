"""Gives each block the work of several, so that fewer blocks need copies of a sum."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.core import Kernel, Op, Value
from ...ir.dtypes import i64
from ...ir.rewrite import Rewriter
from ...ir.types import TileType

_INDEX = TileType(i64)


class Looper(Rewriter):
    """Along each of `axes`, from the outermost loop, a new parameter gives the number of blocks.

    With `n` of them, block `b` does the work of blocks `b`, `b + n` and so on, in that order.
    """

    def __init__(self, kernel: Kernel, axes: Sequence[int]) -> None:
        super().__init__(kernel)
        self.axes = axes
        (self.blocks,) = kernel.find("blocks")

    def run(self) -> Kernel:
        build, ops = self.builder, self.kernel.body.ops
        start = ops.index(self.blocks)
        self.visit(ops[:start])
        workers = {axis: Value(_INDEX, name=f"workers.{axis}") for axis in self.axes}
        build.scopes[0].region.arguments += workers.values()
        extents = [workers.get(*pair) for pair in enumerate(self.operands(self.blocks))]
        self.visit_blocks(extents)
        self.nest(list(workers.items()), ops[start + 1 :])
        return self.finish()

    def visit_blocks(self, extents: Sequence[Value]) -> None:
        self.builder.location = self.blocks.location
        self.copies.update(zip(self.blocks.results, self.copy(self.blocks, extents)))

    def nest(self, loops: Sequence[tuple[int, Value]], ops: Sequence[Op]) -> None:
        if not loops:
            return self.visit(ops)
        (axis, workers), *inner = loops
        index = self.blocks.results[axis]
        bounds = [self[index], self[self.blocks.operands[axis]], workers]
        with self.builder.region(self.argument(index)) as body:
            self.nest(inner, ops)
        self.builder.location = self.blocks.location
        self.builder.op("for", bounds, regions=[body])

    def rewrite(self, op: Op) -> Sequence[Value]:
        # These belong at the top level, and the launch has read them in the kernel as it was.
        return [] if op.kind in ("require", "begin_sum") else self.copy(op)
