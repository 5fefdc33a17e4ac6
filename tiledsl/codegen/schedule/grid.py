"""Runs a grid of any rank and size on one axis of the hardware's."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.builder import Builder
from ...ir.core import Constant, Kernel, Op, Value
from ...ir.dtypes import i32, u32
from ...ir.ops.scheduled import is_produced
from ...ir.rewrite import Rewriter
from ...ir.types import TileType
from .context import PassContext

ROWS_PER_GROUP = 16


def block_count(build: Builder, extents: Sequence[Value]) -> Value:
    count: Value = Constant(1, i32)
    for extent in extents:
        count = build.elementwise("mul", count, extent)
    return count


def block_ids(
    build: Builder, number: Value, extents: Sequence[Value], grouped: bool
) -> list[Value]:
    """The place of block `number`, with the last axis fastest.

    With `grouped`, the last two axes are walked a few rows at a time, column by column, so that
    the blocks running together share their operands in the L2 cache.
    """
    calculate = build.elementwise
    rest, sizes = build.cast(number, u32), [build.cast(extent, u32) for extent in extents]
    ids: list[Value] = []
    if grouped and len(sizes) >= 2:
        *sizes, rows, columns = sizes
        plane, span = calculate("mul", rows, columns), calculate("mul", columns, ROWS_PER_GROUP)
        within = calculate("mod", rest, plane) if sizes else rest
        rest = calculate("floordiv", rest, plane)
        first = calculate("mul", calculate("floordiv", within, span), ROWS_PER_GROUP)
        height = calculate("minimum", calculate("sub", rows, first), ROWS_PER_GROUP)
        within = calculate("mod", within, span)
        row = calculate("add", first, calculate("mod", within, height))
        ids = [row, calculate("floordiv", within, height)]
    for axis in reversed(range(len(sizes))):
        ids.insert(0, calculate("mod", rest, sizes[axis]) if axis else rest)
        rest = calculate("floordiv", rest, sizes[axis])
    return [build.cast(each, i32) for each in ids]


def flatten_grid(kernel: Kernel, context: PassContext) -> Kernel:
    """Puts a grid that the hardware's three axes cannot hold on one. A persistent one is flat."""
    if "large_grid" not in kernel.attributes or any(map(is_produced, kernel.body.walk())):
        return kernel
    flat = _Flattener(kernel).run()
    flat.attributes["grid"] = "flat"
    return flat


class _Flattener(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind != "blocks":
            return self.copy(op)
        extents = self.operands(op)
        number = self.builder.op("blocks", [block_count(self.builder, extents)], [TileType(i32)])
        return block_ids(self.builder, number.result, extents, grouped=False)
