"""The f64 tensor cores of the data-centre GPUs: a warp loads its fragments by plain loads."""

from __future__ import annotations

import itertools
from typing import Any

from ...ir.core import Op
from ...ir.dtypes import DType, f64
from ...ir.ops.tiles import Product
from ...ir.types import Digit, Shape
from .. import buffers
from ..advice import Miss, Remedy
from ..emit import transfers
from ..emit.fragments import STEP, row_steps, strip
from ..emit.state import Emitter, Registers
from ..emit.transfers import listed
from ..emit.writer import Register
from ..layouts import ceil_div, power_of_two, round_up
from ..targets import Options, Target
from .engine import Obstacle
from .tensor_cores import SMALLEST_PRODUCT, TensorCores, least_warps


class MmaF64(TensorCores):
    name = "mma_f64"

    def takes(self, dtype: DType) -> bool:
        return dtype is f64

    def obstacle(self, product: Op, target: Target, options: Options) -> Obstacle | None:
        left, _, total = Product.of(product)
        (rows, k), columns = left.shape, total.shape[1]
        if rows * columns * k >= SMALLEST_PRODUCT:
            return None
        reason = f"they take no {rows}x{columns}x{k} product"
        return Obstacle(Miss.TENSOR_CORES, reason, Remedy.LARGER_PRODUCT)

    def warps_for(self, products: list[Op], area: int, is_chained: bool, target: Target) -> int:
        return max(least_warps(2 * area), power_of_two(ceil_div(area, STEP * STEP), 4))

    def padded_k(self, dtype: DType, k: int) -> int:
        return round_up(k, 8)

    def transposes(self, dtype: DType) -> bool:
        return True

    def lower(self, emitter: Emitter, product: Op, sums: Registers) -> Registers:
        layout, depth = product.result.layout, self.padded_k(f64, product["k"])
        left, right = (_Loader(emitter, product, side, depth) for side in (0, 1))
        rows, columns = row_steps(layout), range(0, buffers.warp_columns(layout), 8)
        for k in left.starts:
            lefts = {row: [left[row, k], left[row + 8, k]] for row in rows}
            rights = {column: right[k, column] for column in columns}
            for row, column in itertools.product(rows, columns):
                places = strip(layout, row, range(column, column + 8))
                totals = _multiply(emitter, lefts[row], rights[column], [sums[p] for p in places])
                for place, register in zip(places, totals):
                    sums[place] = register
        return sums


def _multiply(emitter: Emitter, lefts: Registers, right: Register, sums: Registers) -> Registers:
    """16 rows by 8 columns, 4 deep. An A100 takes 8 rows at a time."""
    count, totals = 2 if emitter.target.has_wide_f64_mma else 1, []
    outputs = listed("$", range(2 * count))
    text = (
        f"mma.sync.aligned.m{8 * count}n8k4.row.col.f64.f64.f64.f64"
        f" {outputs}, {listed('#', range(count))}, {{#{count}}}, {outputs};"
    )
    for first in range(0, 2, count):
        own = sums[2 * first : 2 * (first + count)]
        totals += emitter.writer.asm(text, *lefts[first : first + count], right, outputs=own)
    return totals


class _Loader:
    """Gives each lane one step of k, for eight rows or columns of an operand.

    The sum is the same whichever steps a lane takes, so they are chosen to miss each other's banks,
    whichever way round the buffer is. A load of two steps would cost copies to part them.
    """

    def __init__(self, emitter: Emitter, op: Op, side: int, depth: int) -> None:
        buffer, is_transposed, k_axis = op.operands[side], op["transposed"][side], 1 - side
        run = 2 if depth % 16 else 4
        self.starts = [k + n for k in range(0, depth, 4 * run) for n in range(run)]
        self.writer = emitter.writer
        warps = (
            d if d.axis == side else Digit(d.size, None, 0)
            for d in buffers.warp_digits(op.result.layout)
        )

        def place(*at: Any) -> Any:
            spot, k = list(at), at[k_axis]
            spot[k_axis] = k ^ (k // 4 & run - 1)
            return buffers.offset(buffers.type_of(buffer), *spot[:: -1 if is_transposed else 1])

        digits = Digit(4, k_axis, run), Digit(8, side, 1), *warps
        self.addresses = transfers.SharedAddresses(emitter, emitter[buffer], digits, 2, place)

    def __getitem__(self, at: Shape) -> Register:
        return transfers.load(self.writer, "shared", self.addresses[at], f64, 1)[0]
