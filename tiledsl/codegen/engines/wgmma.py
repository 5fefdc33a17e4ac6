"""Hopper's tensor cores: a warpgroup multiplies from shared memory, asynchronously."""

from __future__ import annotations

import math

from ...ir.core import Op
from ...ir.dtypes import DType
from ...ir.folding import is_zero
from ...ir.types import Layout, Shape
from .. import buffers, layouts
from ..emit.fragments import left_fragments, row_steps, strip
from ..emit.state import Emitter, Registers, lowers
from ..emit.transfers import listed
from ..layouts import COLUMN, ROW
from ..targets import registers_at_launch
from .tensor_cores import k_step, ptx_types
from .warpgroups import Descriptors, Warpgroups

_REGISTERS_BESIDE_ONE = 32
_UNCROWDED_PRODUCTS = 2
"""The uniform registers have room for the descriptors of so many in one loop."""


class Wgmma(Warpgroups):
    name = "wgmma"
    negates = converts_left_cheaply = True

    def takes_left_in_registers(self, dtype: DType, is_invariant: bool) -> bool:
        """ptxas 12.9 and 13.0 can give an invariant factor's registers to another wgmma."""
        return not is_invariant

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
    right = Descriptors(emitter, b, corner[COLUMN], is_k_major=b_is_transposed)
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
        left = Descriptors(emitter, a, corner[ROW], is_k_major=not a_is_transposed)
        if is_crowded:
            left.pin()

    starts_from_zero = is_zero(first)
    if starts_from_zero:
        writer.asm("wgmma.fence.sync.aligned;")
    else:
        sums = writer.asm("wgmma.fence.sync.aligned;", outputs=sums)
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k{step}.{total}.{factor}.{factor}"
    # Floats take a sign for each operand, and 16-bit ones in shared memory may be transposed.
    # The right one carries it, since ptxas may negate a left one's registers as integers.
    flags = [1, -1 if "negated" in op.attributes else 1] * a.dtype.is_float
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


@lowers("wait_mma")
def _wait_mma(emitter: Emitter, op: Op) -> tuple[Registers, ...]:
    # Tying the accumulators to the wait keeps LLVM from reading them before it.
    held = [register for operand in op.operands for register in emitter[operand]]
    # As inputs, the left operand's registers cannot be given to another value before it.
    read = [word for operand in op.operands for word in emitter.words_in_flight.pop(operand, [])]
    text = f"wgmma.wait_group.sync.aligned {op['pending']};"
    ready = iter(emitter.writer.asm(text, *read, outputs=held))
    return tuple([next(ready) for _ in emitter[operand]] for operand in op.operands)
