"""Plain multiply-adds, for what tensor cores do not take. Each thread has an outer product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...ir.core import Op
from ...ir.types import Digit, Layout, Shape
from .. import buffers, layouts
from ..access_facts import VECTOR_BYTES
from ..emit import arithmetic, casts, transfers
from ..emit.state import Emitter, Registers
from ..emit.writer import Index, Register, literal
from ..layouts import COLUMN, ROW, ceil_div, power_of_two
from ..targets import WARP, Target
from .engine import Engine

UNROLLED_MULTIPLY_ADDS = 2048
CHUNK = 4
"""The steps along k whose factors a thread loads together."""


class MultiplyAdds(Engine):
    name = "fma"

    def warps_for(self, products: list[Op], area: int, is_chained: bool, target: Target) -> int:
        return power_of_two(ceil_div(area, WARP * 16), 8)

    def attributes(self, shape: Shape, warps: int, is_chained: bool) -> dict[str, Any]:
        return {"detached": True}

    def accumulator_layout(self, product: Op, threads: int) -> Layout:
        # Lanes that read rows of a transposed buffer miss each other's banks only if adjacent.
        is_transposed = product.attributes.get("transposed", (False, False))[1]
        return layouts.outer_product(product.result.shape, threads, 1 if is_transposed else 4)

    def lower(self, emitter: Emitter, product: Op, sums: Registers) -> Registers:
        return _multiply_add(emitter, product, sums)


def _multiply_add(emitter: Emitter, op: Op, sums: Registers) -> Registers:
    writer, layout, k_size, dtype = emitter.writer, op.result.layout, op["k"], op.result.dtype
    places = layouts.register_places(layout, 2)
    chunk = math.gcd(k_size, CHUNK)
    # To and fro along the rows, so that each shares a factor with the one before.
    rows, columns = (sorted({place[axis] for place in places}) for axis in (ROW, COLUMN))
    order = [(r, c) for n, r in enumerate(rows) for c in columns[:: -1 if n % 2 else 1]]

    def add_chunk(sums: Sequence[Register], k: Index | int) -> Registers:
        left, right = (_operand_chunk(emitter, op, side, k, chunk) for side in (0, 1))
        sums = list(sums)
        for step in range(chunk):
            for row, column in order:
                place, factors = places[row, column], (left[row, step], right[step, column])
                if dtype.is_float:
                    sums[place] = arithmetic.floating(writer, "fma", True, *factors, sums[place])
                else:
                    sums[place] = writer.binary("add", writer.binary("mul", *factors), sums[place])
        return sums

    if k_size * len(places) <= UNROLLED_MULTIPLY_ADDS:
        for k in range(0, k_size, chunk):
            sums = add_chunk(sums, k)
        return sums
    return writer.loop(
        [literal(0), *sums],
        lambda state: writer.binary("icmp ult", state[0], k_size),
        lambda state: [
            writer.binary("add", state[0], chunk),
            *add_chunk(state[1:], emitter.index(state[0])),
        ],
    )[1:]


def _operand_chunk(
    emitter: Emitter, op: Op, side: int, k: Index | int, chunk: int
) -> dict[Shape, Register]:
    """What a thread needs of one operand for `chunk` steps from `k`, in the accumulator's dtype."""
    buffer, is_transposed, k_axis = op.operands[side], op["transposed"][side], 1 - side
    kept = layouts.reduced(op.result.layout, k_axis)
    layout = layouts.layout(kept.threads, (Digit(chunk, k_axis, 1), *kept.registers))
    axis = ROW if is_transposed else COLUMN
    length = transfers.run_length(layout, axis, VECTOR_BYTES // buffer.dtype.itemsize)
    position, offsets_of = (
        emitter.position(layout.threads, 2),
        list(layouts.register_places(layout, 2)),
    )
    position[k_axis] = emitter.index(k)
    elements: dict[Shape, Register] = {}
    for offsets, run in transfers.runs(layout, 2, axis, length):
        place = [start + offset for start, offset in zip(position, offsets)]
        offset = buffers.offset(buffers.type_of(buffer), *place[:: -1 if is_transposed else 1])
        address = transfers.Address(emitter[buffer] + offset)
        loaded = transfers.load(emitter.writer, "shared", address, buffer.dtype, length)
        wide = casts.cast(emitter, loaded, buffer.dtype, op.result.dtype)
        elements.update(zip((offsets_of[register] for register in run), wide))
    return elements
