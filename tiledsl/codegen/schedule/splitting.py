"""Splits each mma into pieces whose operands are sure to fit shared memory.

This is the last resort. A piece's operands are made just before it, so only one piece's buffers
are alive at a time. A factor that comes position by position from read-only memory is made again, a
piece at a time, and any other waits in registers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...errors import CompileError
from ...ir.core import Constant, Kernel, Op, Value
from ...ir.dtypes import i32, i64
from ...ir.ops.elementwise import ELEMENTWISE
from ...ir.ops.memory import Access
from ...ir.ops.tiles import Product
from ...ir.rewrite import Rewriter
from ...ir.slicing import Box, box_behind, whole_box
from ...ir.types import Shape, TileType
from .. import buffers, exchange
from ..engines import engine_of
from ..engines.tensor_cores import k_step
from ..layouts import COLUMN, ROW, ceil_div, round_up
from ..targets import KIB, WARP, Target
from .context import PassContext, Strategy
from .warps import oversized_tile

_SPARE_BYTES = exchange.ROUND_BYTES + 8 * KIB
"""For a relayout that happens while a buffer is alive, and for small scratch areas."""
_BYTES_PER_THREAD = 256
"""A piece that cannot be copied passes through registers."""
_SIDE_GRAIN = 64
_LONGEST_CHAIN = 16
"""Of ops that are done again for each piece."""


def split_products(kernel: Kernel, context: PassContext) -> Kernel:
    """As the last resort, cuts each mma into pieces whose operands fit shared memory."""
    if context.strategy is not Strategy.PIECEWISE:
        return kernel
    split = _Splitter(kernel, context.target).run()
    if tile := oversized_tile(split):
        raise CompileError(
            f"a tile of shape {tile.shape} is too large for {kernel.attributes['warps']} warps;"
            " raise num_warps, or loop over smaller tiles",
            tile.op.location if tile.op else None,
        )
    split.attributes["piecewise"] = True
    return split


def _shape(box: Box) -> Shape:
    return tuple(map(len, box))


def _halves(positions: range, grain: int) -> tuple[range, range]:
    cut = round_up(ceil_div(len(positions), 2), grain)
    return positions[:cut], positions[cut:]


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


class _Splitter(Rewriter):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel)
        self.warps, self.repeatable = kernel.attributes["warps"], _repeatable_tiles(kernel)
        in_registers = max(self.warps, 2) * WARP * _BYTES_PER_THREAD
        self.most_bytes = min(target.shared_bytes - _SPARE_BYTES, in_registers)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind != "mma":
            return self.copy(op)
        return [self.multiply(op, whole_box(op.result))]

    def multiply(self, op: Op, box: Box) -> Value:
        """A box of the result. Splitting k is cheaper, as it leaves the sums in place."""
        build, (left, right, accumulator) = self.builder, Product.of(op)
        step = k_step(left.dtype)
        shape, attributes = _shape(box), dict(op.attributes)
        if shape != op.result.shape:
            attributes |= engine_of(op).attributes(shape, self.warps, is_chained=False)
        piece = Op("mma", op.operands, [TileType(op.result.dtype, shape)], attributes)
        if not self.fits(piece, step) and max(shape) > _SIDE_GRAIN:
            axis = ROW if shape[ROW] > shape[COLUMN] else COLUMN
            boxes = [
                (*box[:axis], half, *box[axis + 1 :]) for half in _halves(box[axis], _SIDE_GRAIN)
            ]
            return build.cat([self.multiply(op, each) for each in boxes], axis)
        size = round_up(op["k"], step)
        while size > step and not self.fits(piece, size):
            size = round_up(size // 2, step)
        total = self.part(accumulator, box)
        for start in range(0, op["k"], size):
            ks = range(op["k"])[start : start + size]
            factors = self.part(left, (box[ROW], ks)), self.part(right, (ks, box[COLUMN]))
            build.location, attributes["k"] = op.location, len(ks)
            total = build.value("mma", [*factors, total], total.type, **attributes)
        return total

    def fits(self, piece: Op, k: int) -> bool:
        """Whether both operands have room, whichever way round they are stored."""
        layout = engine_of(piece).accumulator_layout(piece, WARP * self.warps)
        step = k_step(dtype := Product.of(piece).left.dtype)
        sides = (round_up(layout.extent(axis), max(step, 8)) for axis in (ROW, COLUMN))
        types = (buffers.buffer_type(dtype, side, round_up(k, 8)) for side in sides)
        return sum(map(buffers.slot_bytes, types)) <= self.most_bytes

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
        self.builder.location, type = op.location, TileType(tile.dtype, _shape(box))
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
        details = op.attributes | {"boxed": False, "row_boxed": False}
        details.pop("shift", None)
        details.pop("dense", None)
        if (axis := op["contiguous"]) is not None:
            details["vector"] = math.gcd(op["vector"], box[axis].start, len(box[axis]))
            details["contiguous"] = axis if len(box[axis]) > 1 else None
        type = TileType(op.result.dtype, _shape(box))
        operands = [self[access.array], *origins, *counts, *skips.values()]
        return build.value("load", operands, type, **details)
