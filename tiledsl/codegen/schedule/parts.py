"""Makes a box of a tile by itself: from memory again where that is possible, or else by slices."""

from __future__ import annotations

import math

from ...ir.core import Constant, Kernel, Op, Value
from ...ir.dtypes import i32, i64
from ...ir.ops.elementwise import ELEMENTWISE
from ...ir.ops.memory import Access
from ...ir.rewrite import Rewriter
from ...ir.slicing import Box, box_behind, whole_box
from ...ir.types import Shape, TileType
from ..access_facts import VECTOR_BYTES

_LONGEST_CHAIN = 16
"""Of ops that are done again for each box."""


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def _source_box(op: Op, box: Box) -> Box | None:
    """Where a box of the result lies in the operands, if it is a box there too."""
    return box if op.kind in ELEMENTWISE or op.kind == "fill_edge" else box_behind(op, box)


def _repeatable_tiles(kernel: Kernel) -> dict[Value, int]:
    """Those of which any box can be made again, each with the length of its chain of ops."""
    chains: dict[Value, int] = {}
    for op in kernel.body.walk():
        if len(op.results) != 1 or not op.result.is_tile or not op.operands:
            continue
        if op.kind == "load" and op["read_only"]:
            chains[op.result] = 0
        elif op.kind != "inline_ptx" and _source_box(op, whole_box(op.result)) is not None:
            longest = max(
                (chains.get(v, _LONGEST_CHAIN) for v in op.operands if v.is_tile), default=0
            )
            if longest < _LONGEST_CHAIN:
                chains[op.result] = longest + 1
    return chains


class Parts(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.repeatable = _repeatable_tiles(kernel)

    def part(self, tile: Value, box: Box) -> Value:
        if tile in self.repeatable:
            return self.repeated(tile, box, {})
        part = self[tile]
        for axis, positions in enumerate(box):
            part = self.builder.slice(part, axis, positions)
        return part

    def repeated(self, tile: Value, box: Box, made: dict[tuple[Value, Box], Value]) -> Value:
        if (op := tile.op) is None or not tile.is_tile:
            return self[tile]
        if (tile, box) in made:
            return made[tile, box]
        if (inner := _source_box(op, box)) is None:
            return made.setdefault((tile, box), self.load(op, box))
        operands = [self.repeated(operand, inner, made) for operand in op.operands]
        self.builder.location, type = op.location, TileType(tile.dtype, shape_of(box))
        if op.kind == "fill_edge":
            operands[1] = self.count(operands[1], box[op["axis"]])
        made[tile, box] = self.builder.value(op.kind, operands, type, **op.attributes)
        return made[tile, box]

    def count(self, whole: Value, positions: range) -> Value:
        """How many of `positions` lie below the count of the whole tile."""
        operands = [Constant(positions.start, i32), whole]
        return self.builder.value("overlap", operands, TileType(i32), size=len(positions))

    def load(self, op: Op, box: Box) -> Value:
        build, access = self.builder, Access.of(op)
        build.location = op.location
        origins, counts = ([self[v] for v in each] for each in (access.origins, access.counts))
        skips = {axis: self[skip] for axis, skip in access.skips.items()}
        for axis, size, positions in zip(access.axes, op.result.shape, box):
            if len(positions) < size:
                origin = build.cast(origins[axis], i64)
                origins[axis] = build.elementwise("add", origin, positions.start)
                counts[axis] = self.count(counts[axis], positions)
                if axis in skips:
                    skips[axis] = self.count(skips[axis], positions)
        details = dict(op.attributes)
        details.pop("shift", None)
        details.pop("dense", None)
        if (axis := op["contiguous"]) is not None:
            details["vector"] = math.gcd(op["vector"], box[axis].start, len(box[axis]))
            details["contiguous"] = axis if len(box[axis]) > 1 else None
        if details["vector"] * op.result.dtype.itemsize < VECTOR_BYTES:
            details |= {"boxed": False, "row_boxed": False}
        type = TileType(op.result.dtype, shape_of(box))
        operands = [self[access.array], *origins, *counts, *skips.values()]
        return build.value("load", operands, type, **details)
