"""The registers of a tile in the tensor cores' layout, as their instructions list them."""

from __future__ import annotations

from ...ir.core import Constant, Value
from ...ir.dtypes import f8e4m3
from ...ir.types import Layout, Shape
from .. import layouts
from ..layouts import COLUMN
from . import shapes
from .state import Emitter, Registers, constant
from .transfers import to_words
from .writer import Register, Writer

STEP = 16
"""The rows of one warp's part of a tensor-core instruction, and its depth in 16-bit elements."""


def row_steps(accumulator: Layout) -> list[int]:
    """The offsets of a warp's 16-row strips."""
    return sorted({row for row, _ in layouts.register_places(accumulator, 2) if row % STEP == 0})


def strip(layout: Layout, row: int, columns: range) -> list[int]:
    """The registers of 16 rows of a fragment, in the order that the instructions list them."""
    places = layouts.register_places(layout, 2)
    return [places[row + r, column + c] for column in columns[::8] for r in (0, 8) for c in (0, 1)]


def left_fragments(emitter: Emitter, tile: Value, k: int) -> dict[Shape, Registers]:
    """The four words of each piece, 16 rows by 32 bytes, of a left operand that is in registers."""
    zero = constant(Constant(0, tile.dtype))
    limits = shapes.limited(tile.layout, 2, COLUMN, k)
    registers = shapes.filled(emitter, emitter[tile], tile.layout, limits, zero)
    places, run = layouts.register_places(tile.layout, 2), 4 // tile.dtype.itemsize

    def word(row: int, column: int) -> Register:
        return to_words(emitter.writer, [registers[places[row, column + n]] for n in range(run)])[0]

    return {
        (row, start): [word(row + r, start + c) for c in (0, 4 * run) for r in (0, 8)]
        for row in row_steps(tile.layout)
        for start in range(0, k, 8 * run)
    }


def scale_words(emitter: Emitter, scales: Value) -> dict[Shape, Register]:
    """The word of each four neighbouring scales, by the offset of the first."""
    places, registers = layouts.register_places(scales.layout, 2), emitter[scales]

    def word(row: int, group: int) -> Register:
        (bits,) = to_words(emitter.writer, [registers[places[row, group + n]] for n in range(4)])
        return _unsigned(emitter.writer, bits) if scales.dtype is f8e4m3 else bits

    return {(row, group): word(row, group) for row, group in places if group % 4 == 0}


def _unsigned(writer: Writer, scales: Register) -> Register:
    """The tensor cores' e4m3 scales have no sign. One that has it becomes NaN, not its size."""
    (signs,) = writer.asm("prmt.b32 $0, #0, 0, 0xBA98;", scales, outputs=["i32"], is_pure=True)
    return writer.binary("and", writer.binary("or", scales, signs), 0x7F7F_7F7F)
