"""Hopper's tensor cores: a warpgroup multiplies from shared memory, asynchronously."""

from __future__ import annotations

import math
from typing import Any

from ...ir.core import Op, Value
from ...ir.dtypes import DType
from ...ir.folding import is_zero
from ...ir.types import Layout, Shape
from .. import buffers, layouts
from ..advice import Miss, Remedy
from ..emit.fragments import left_fragments, row_steps, strip
from ..emit.state import Emitter, Registers, lowers
from ..emit.transfers import listed
from ..emit.writer import Index, Register, literal
from ..layouts import COLUMN, ROW, ceil_div
from ..targets import WARP, WARPGROUP, Options, Target, registers_at_launch
from .engine import Obstacle
from .tensor_cores import TensorCores, k_step, least_warps, ptx_types

ROWS = 64
MOST_ACCUMULATORS = 176
_REGISTERS_BESIDE_ONE = 32
_UNCROWDED_PRODUCTS = 2
"""The uniform registers have room for the descriptors of so many in one loop."""

# A descriptor has a start address at bit 0 and two offsets, each in units of 16 bytes.
_UNIT, _FIELD_BITS = 16, 14
_ADDRESS_MASK = (_UNIT << _FIELD_BITS) - 1
_LEADING_OFFSET_BIT, _STRIDE_OFFSET_BIT, _SWIZZLE_BIT = 16, 32, 62
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


class Wgmma(TensorCores):
    name = "wgmma"
    warps_together = WARPGROUP // WARP

    def obstacle(self, product: Op, target: Target, options: Options) -> Obstacle | None:
        if obstacle := super().obstacle(product, target, options):
            return obstacle
        if (rows := product.result.shape[0]) <= ROWS // 2:
            reason = f"the product has {rows} rows, and wgmma works on {ROWS}"
            return Obstacle(Miss.WGMMA, reason, Remedy.TALLER_TILES)
        if options.num_warps not in (None, 4, 8, 12, 16):  # A producer's warpgroup comes on top.
            reason = f"num_warps is {options.num_warps}, and wgmma needs 4, 8, 12 or 16"
            return Obstacle(Miss.WGMMA, reason, Remedy.UNSET_WARPS)
        return None

    def takes_fp8(self, options: Options) -> bool:
        return not options.precise  # Its fp8 sums keep fewer bits.

    def warps_for(self, products: list[Op], area: int, is_chained: bool) -> int:
        groups = ceil_div(max(op.result.shape[0] for op in products), ROWS)
        # A second warpgroup could only split the columns, and chained products need whole rows.
        if groups == 1 and is_chained and area <= WARPGROUP * MOST_ACCUMULATORS:
            return self.warps_together
        return max(least_warps(area), self.warps_together * (groups if groups <= 3 else 2))

    def attributes(self, shape: Shape, warps: int, is_chained: bool) -> dict[str, Any]:
        return super().attributes(shape, warps, is_chained) | {"asynchronous": True}

    def takes_left_in_registers(self, dtype: DType, is_invariant: bool) -> bool:
        """ptxas 12.9 and 13.0 can give an invariant factor's registers to another wgmma."""
        return super().takes_left_in_registers(dtype, is_invariant) and not is_invariant

    def column_grain(self, accumulator: Layout) -> int:
        return _instruction_columns(accumulator)

    def lower(self, emitter: Emitter, product: Op, sums: Registers) -> Registers:
        return _wgmma(emitter, product, sums)


def _instruction_columns(accumulator: Layout) -> int:
    """The columns that one instruction covers. Every 16 take 8 registers."""
    threads = math.prod(digit.size for digit in accumulator.threads)
    most = min((registers_at_launch(threads) - _REGISTERS_BESIDE_ONE) // 8, 16)
    return 16 * max(
        n for n in layouts.divisors(buffers.warp_columns(accumulator) // 16) if n <= most
    )


def _wgmma(emitter: Emitter, op: Op, sums: Registers) -> Registers:
    writer, (a, b, first), layout = emitter.writer, op.operands, op.result.layout
    a_is_transposed, b_is_transposed = op["transposed"]
    columns, step = _instruction_columns(layout), k_step(a.dtype)
    total, factor = ptx_types(op)
    corner = layouts.coordinates(layout.threads, emitter.group_start, 2)
    right = _Descriptors(emitter, b, corner[COLUMN], is_k_major=b_is_transposed)
    is_crowded = sum(each.kind == "mma" for each in emitter.regions[op].ops) > _UNCROWDED_PRODUCTS
    if is_crowded:
        right.pin()
    fragments: dict[Shape, Registers] = {}
    if a.is_tile:
        # Tied to an empty statement, the words are all made before the fence.
        fragments = {
            at: writer.asm("", outputs=words)
            for at, words in left_fragments(emitter, a, op["k"]).items()
        }
        emitter.words_in_flight[op.result] = [
            word for words in fragments.values() for word in words
        ]
    else:
        left = _Descriptors(emitter, a, corner[ROW], is_k_major=not a_is_transposed)
        if is_crowded:
            left.pin()

    starts_from_zero = is_zero(first)
    if starts_from_zero:
        writer.asm("wgmma.fence.sync.aligned;")
    else:
        sums = writer.asm("wgmma.fence.sync.aligned;", outputs=sums)
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k{step}.{total}.{factor}.{factor}"
    # Floats take a sign for each operand, and 16-bit ones in shared memory may be transposed.
    flags = [1, 1] * a.dtype.is_float
    if a.dtype.bits == 16:
        flags += [a_is_transposed] * (not a.is_tile) + [not b_is_transposed]
    for k in range(0, op["k"], step):
        overwrites = starts_from_zero and k == 0
        for row in row_steps(layout):
            for column in range(0, buffers.warp_columns(layout), columns):
                places = strip(layout, row, range(column, column + columns))
                operands = fragments[row, k] if a.is_tile else [left.at(row, k)]
                inputs = listed("#", range(4)) if a.is_tile else "#0"
                text = (
                    f"{instruction} {listed('$', range(len(places)))}, {inputs}, #{len(operands)},"
                    f" {', '.join(str(int(flag)) for flag in (not overwrites, *flags))};"
                )
                outputs = [sums[place].type if overwrites else sums[place] for place in places]
                updated = writer.asm(text, *operands, right.at(column, k), outputs=outputs)
                for place, register in zip(places, updated):
                    sums[place] = register
    writer.asm("wgmma.commit_group.sync.aligned;")
    return sums


class _Descriptors:
    """wgmma's descriptions of the pieces of an operand, from a warpgroup's first row or column."""

    def __init__(
        self, emitter: Emitter, buffer: Value, first: Index | int, is_k_major: bool
    ) -> None:
        self.type, self.is_k_major = buffers.type_of(buffer), is_k_major
        start = (emitter[buffer] + self.offset(first, 0) & _ADDRESS_MASK) // _UNIT
        between_slabs = 1 if is_k_major else buffers.slab_bytes(self.type) // _UNIT
        between_eight_rows = 8 * self.type.swizzle // _UNIT
        # The high word is constant, so stepping through the operand takes 32-bit additions.
        self.low = start + (between_slabs % (1 << _FIELD_BITS) << _LEADING_OFFSET_BIT)
        mode = _SWIZZLE_MODES[self.type.swizzle] << _SWIZZLE_BIT
        self.high = literal((between_eight_rows << _STRIDE_OFFSET_BIT | mode) >> 32)
        self.writer = emitter.writer

    def pin(self) -> None:
        """Keeps LLVM from hoisting the descriptors, which would hold registers for a whole loop."""
        self.low = Index(self.writer, self.writer.asm("", outputs=[self.low.register])[0])

    def offset(self, across: Index | int, k: int) -> Index | int:
        row, column = (across, k) if self.is_k_major else (k, across)
        return buffers.plain_offset(self.type, row, column)  # type: ignore[no-any-return]

    def at(self, across: int, k: int) -> Register:
        low = self.low + self.offset(across, k) // _UNIT
        return self.writer.convert("bitcast", self.writer.vector([low.register, self.high]), "i64")


@lowers("wait_mma")
def _wait_mma(emitter: Emitter, op: Op) -> tuple[Registers, ...]:
    # Tying the accumulators to the wait keeps LLVM from reading them before it.
    held = [register for operand in op.operands for register in emitter[operand]]
    # As inputs, the left operand's registers cannot be given to another value before it.
    read = [word for operand in op.operands for word in emitter.words_in_flight.pop(operand, [])]
    text = f"wgmma.wait_group.sync.aligned {op['pending']};"
    ready = iter(emitter.writer.asm(text, *read, outputs=held))
    return tuple([next(ready) for _ in emitter[operand]] for operand in op.operands)
