"""Splits each mma into pieces whose operands are sure to fit shared memory.

This is the last resort. A piece's operands are made just before it, so only one piece's buffers
are alive at a time. A factor that comes position by position from read-only memory is made again, a
piece at a time, and any other waits in registers.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...errors import CompileError
from ...ir.core import Kernel, Op, Value
from ...ir.ops.tiles import Product
from ...ir.slicing import Box, whole_box
from ...ir.types import TileType
from .. import buffers, exchange
from ..engines import engine_of
from ..engines.tensor_cores import k_step
from ..layouts import COLUMN, ROW, ceil_div, round_up
from ..targets import KIB, WARP, Target
from .context import PassContext, Strategy
from .parts import Parts, shape_of
from .warps import oversized_tile

_SPARE_BYTES = exchange.ROUND_BYTES + 8 * KIB
"""For a relayout that happens while a buffer is alive, and for small scratch areas."""
_BYTES_PER_THREAD = 256
"""A piece that cannot be copied passes through registers."""
_SIDE_GRAIN = 64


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


def _halves(positions: range, grain: int) -> tuple[range, range]:
    cut = round_up(ceil_div(len(positions), 2), grain)
    return positions[:cut], positions[cut:]


class _Splitter(Parts):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel)
        self.warps = kernel.attributes["warps"]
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
        shape, attributes = shape_of(box), dict(op.attributes)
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
