"""The tensor cores of every GPU: a warp loads fragments by `ldmatrix`, and multiplies them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ...ir.core import Op
from ...ir.dtypes import DType, f4e2m1, f8e8m0
from ...ir.ops.tiles import Product, scales_of
from ...ir.types import Digit, Layout, Shape
from .. import buffers, layouts
from ..emit.fragments import STEP, left_fragments, row_steps, scale_words, strip
from ..emit.shared_memory import addresses
from ..emit.state import Emitter, Registers
from ..emit.transfers import listed
from ..layouts import COLUMN, ROW, ceil_div, power_of_two
from ..targets import Options, Target
from .tensor_cores import TensorCores, k_step, least_warps, ptx_types, scaled_kind


class MmaSync(TensorCores):
    name = "mma_sync"

    def takes_fp8(self, target: Target, options: Options) -> bool:
        return target.has_fp8_mma and not options.precise

    def scale_layout(self, product: Op, side: int, threads: int) -> Layout:
        """In each quad, two lanes have a row each of a strip, and all have one column."""
        sums, groups = self.accumulator_layout(product, threads), scales_of(product)[side].shape[1]
        quad = [Digit(4, None, 0)] if side else [Digit(2, ROW, 8), Digit(2, None, 0)]
        warps = (
            d._replace(axis=ROW if d.axis == side else None) for d in buffers.warp_digits(sums)
        )
        step = 8 if side else STEP
        rows = (d._replace(axis=ROW) for d in sums.registers if d.axis == side and d.stride >= step)
        return layouts.layout([*quad, Digit(8, ROW, 1), *warps], [Digit(groups, COLUMN, 1), *rows])

    def warps_for(self, products: list[Op], area: int, is_chained: bool, target: Target) -> int:
        # Rings leave room for one block, whose own warps must then hide each other's waits.
        is_alone = self.name in target.tma_engines and not is_chained
        return max(least_warps(area * (1 + is_alone)), power_of_two(ceil_div(area, STEP * STEP), 4))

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
    form = f"{shape}.row.col.{total}.{factor}.{factor}.{total}"
    scales = [scale_words(emitter, each) for each in scales_of(op)]
    if scales:
        kind, count = scaled_kind(op)
        scale = "ue8m0" if scales_of(op)[0].dtype is f8e8m0 else "ue4m3"
        form = (
            f"m16n8k{step << (a.dtype is f4e2m1)}.row.col.{kind}.f32.{factor}.{factor}.f32.{scale}"
        )
    text = (
        f"mma.sync.aligned.{form} {listed('$', range(outputs))}, {listed('#', range(lefts))},"
        f" {listed('#', range(lefts, lefts + rights))}, {listed('$', range(outputs))}"
    )
    for k in range(0, op["k"], step):
        word, byte = divmod(k // step * count, 4) if scales else (0, 0)
        selectors = f", #6, {{{byte}, 0}}, #7, {{{byte}, 0}}" if scales else ""
        strips = {row: left[row, k] for row in row_steps(layout)}
        for column in range(0, buffers.warp_columns(layout), STEP):
            words = right[k, column]
            for part, (row, fragment) in itertools.product(parts, strips.items()):
                for start, pair in (column, words[:2]), (column + 8, words[2:]):
                    piece = strip(layout, row, range(start, start + 8))
                    places = [piece[n] for n in part.sums]
                    factors = [fragment[n] for n in part.left] + [pair[n] for n in part.right]
                    factors += [each[at, 4 * word] for each, at in zip(scales, (row, start))]
                    before = [sums[place] for place in places]
                    updated = emitter.writer.asm(f"{text}{selectors};", *factors, outputs=before)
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
