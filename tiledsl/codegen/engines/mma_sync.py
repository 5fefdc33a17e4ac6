"""The tensor cores of every GPU: a warp loads fragments by `ldmatrix`, and multiplies them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ...ir.core import Op
from ...ir.dtypes import DType
from ...ir.ops.tiles import Product
from ...ir.types import Digit, Shape
from .. import buffers
from ..emit.fragments import STEP, left_fragments, row_steps, strip
from ..emit.shared_memory import addresses
from ..emit.state import Emitter, Registers
from ..emit.transfers import listed
from ..layouts import COLUMN, ROW, ceil_div, power_of_two
from ..targets import Options, Target
from .tensor_cores import TensorCores, k_step, least_warps, ptx_types


class MmaSync(TensorCores):
    name = "mma_sync"

    def takes_fp8(self, target: Target, options: Options) -> bool:
        return target.has_fp8_mma and not options.precise

    def warps_for(self, products: list[Op], area: int, is_chained: bool) -> int:
        return max(least_warps(area), power_of_two(ceil_div(area, STEP * STEP), 4))

    def lower(self, emitter: Emitter, product: Op, sums: Registers) -> Registers:
        return _mma_sync(emitter, product, sums)


class _MatrixLoader:
    """Loads pieces of an operand, 16 across and one step deep, as the words of mma.sync."""

    def __init__(self, emitter: Emitter, op: Op, side: int) -> None:
        self.writer, is_transposed = emitter.writer, op["transposed"][side]
        buffer_rows, k_axis = int(is_transposed), 1 - side
        # Eight lanes point at the rows of each of four 8 by 8 matrices, which go down, then across.
        half = k_step(op.operands[side].dtype) // 2
        halves = (Digit(2, axis, half if axis == k_axis else 8) for axis in (ROW, COLUMN))
        lanes = Digit(8, buffer_rows, 1), *halves
        warps = (
            d if d.axis == side else Digit(d.size, None, 0)
            for d in buffers.warp_digits(op.result.layout)
        )
        self.addresses = addresses(emitter, op.operands[side], (*lanes, *warps), is_transposed)
        self.suffix = ".trans" if buffer_rows == k_axis else ""

    def __getitem__(self, offsets: Shape) -> Registers:
        address = self.addresses[offsets]
        instruction = f"ldmatrix.sync.aligned.m8n8.x4{self.suffix}.shared.b16"
        text = f"{instruction} {listed('$', range(4))}, {address.operand(0)};"
        return self.writer.asm(text, address.base.register, outputs=["i32"] * 4)


def _mma_sync(emitter: Emitter, op: Op, sums: Registers) -> Registers:
    a, layout = Product.of(op).left, op.result.layout
    left = left_fragments(emitter, a, op["k"]) if a.is_tile else _MatrixLoader(emitter, op, 0)
    right = _MatrixLoader(emitter, op, 1)
    step, (total, factor) = k_step(a.dtype), ptx_types(op)
    shape, parts = _mma_sync_parts(emitter, a.dtype)
    outputs, lefts, rights = map(len, parts[0])
    text = (
        f"mma.sync.aligned.{shape}.row.col.{total}.{factor}.{factor}.{total}"
        f" {listed('$', range(outputs))}, {listed('#', range(lefts))},"
        f" {listed('#', range(lefts, lefts + rights))}, {listed('$', range(outputs))};"
    )
    for k in range(0, op["k"], step):
        strips = {row: left[row, k] for row in row_steps(layout)}
        for column in range(0, buffers.warp_columns(layout), STEP):
            words = right[k, column]
            for part, (row, fragment) in itertools.product(parts, strips.items()):
                for start, pair in (column, words[:2]), (column + 8, words[2:]):
                    piece = strip(layout, row, range(start, start + 8))
                    places = [piece[n] for n in part.sums]
                    factors = [fragment[n] for n in part.left] + [pair[n] for n in part.right]
                    updated = emitter.writer.asm(text, *factors, outputs=[sums[p] for p in places])
                    for place, register in zip(places, updated):
                        sums[place] = register
    return sums


class _Part(NamedTuple):
    """The registers that one instruction takes, of a product 16 by 8 and one step deep."""

    sums: Sequence[int]
    left: Sequence[int]
    right: Sequence[int]


def _mma_sync_parts(emitter: Emitter, dtype: DType) -> tuple[str, list[_Part]]:
    """The instruction's shape. Turing's take half a step, and of integers only 8 rows."""
    step = k_step(dtype)
    if emitter.target.has_wide_mma:
        return f"m16n8k{step}", [_Part(range(4), range(4), range(2))]
    if dtype.is_float:
        return f"m16n8k{step // 2}", [_Part(range(4), (2 * k, 2 * k + 1), (k,)) for k in (0, 1)]
    parts = [_Part((2 * m, 2 * m + 1), (2 * k + m,), (k,)) for k in (0, 1) for m in (0, 1)]
    return f"m8n8k{step // 2}", parts
