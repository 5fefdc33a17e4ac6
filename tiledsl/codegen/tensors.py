"""Where a matrix's elements lie in tensor memory, which has 128 lanes of 32-bit columns.

A warp reaches only the quarter of the lanes that its number, modulo 4, names. It moves 16 rows at
a time, in the fragments that the other tensor cores keep in registers.
"""

from __future__ import annotations

from typing import Any

from ..ir.core import Value
from ..ir.types import Digit, Layout, Shape, TensorType
from . import buffers, layouts
from .layouts import COLUMN, ROW
from .targets import WARP

LANES, COLUMNS = 128, 512
LEAST_COLUMNS = 32
LANE = 1 << 16
"""What a lane adds to an address."""


def type_for(tile: Value) -> TensorType:
    return TensorType(tile.dtype, tile.shape, tile.layout)


def type_of(tensor: Value) -> TensorType:
    assert isinstance(tensor.type, TensorType)
    return tensor.type


def fragment(shape: Shape, threads: int, warps: Shape) -> Layout:
    """`layouts.fragment`, with its strips dealt to the warps that can reach them.

    A product of 128 rows has row `i` in lane `i`. One of 64 has 16 rows in each quarter.
    """
    plain = layouts.fragment(shape, threads, warps)
    rows, groups = plain.extent(ROW), warps[0] // 4
    if rows % LANES:
        return plain
    if groups == 1:
        in_threads, in_registers = [], [Digit(2, ROW, 16), Digit(rows // LANES, ROW, LANES)]
    else:
        in_threads = [Digit(2, ROW, 16), Digit(groups // 2, ROW, LANES)]
        in_registers = [Digit(rows // (64 * groups), ROW, 64 * groups)]
    lanes = Digit(4, COLUMN, 2), Digit(8, ROW, 1)
    across = (digit for digit in buffers.warp_digits(plain) if digit.axis != ROW)
    strip = (
        Digit(2, COLUMN, 1),
        Digit(2, ROW, 8),
        Digit(buffers.warp_columns(plain) // 8, COLUMN, 8),
    )
    return layouts.layout(
        [*lanes, Digit(4, ROW, 32), *in_threads, *across], [*strip, *in_registers]
    )


def scales(shape: Shape, rows: int, threads: int) -> Layout:
    """Every quarter has them all. A column holds four for each of 32 rows, out of `rows`."""
    words = Digit(layouts.round_up(rows, LANES) // WARP, ROW, WARP), Digit(shape[1] // 4, COLUMN, 4)
    owners = Digit(WARP, ROW, 1), Digit(threads // WARP, None, 0)
    return layouts.layout(owners, [Digit(4, COLUMN, 1), *words])


def holds_scales(tensor: TensorType) -> bool:
    return tensor.dtype.itemsize == 1


def scale_offset(tensor: TensorType, row: int, group: int) -> int:
    """Of the column that has that scale."""
    return (group // 4 * tensor.layout.extent(ROW) + row) // WARP


def instruction_rows(tensor: TensorType) -> int:
    return LANES // 2 if tensor.layout.extent(ROW) % LANES else LANES


def _words_of_a_row(tensor: TensorType) -> int:
    return tensor.layout.extent(COLUMN) * tensor.dtype.itemsize // 4


def columns(tensor: TensorType) -> int:
    """Each instruction's rows lie beside the last one's. A matrix takes whole units of 32."""
    if holds_scales(tensor):
        return layouts.round_up(tensor.layout.register_count // 4, LEAST_COLUMNS)
    used = tensor.layout.extent(ROW) // instruction_rows(tensor) * _words_of_a_row(tensor)
    return layouts.round_up(used, LEAST_COLUMNS)


def offset(tensor: TensorType, row: Any, column: Any) -> Any:
    """Of the address of a strip, which starts at a multiple of 16 rows."""
    rows = instruction_rows(tensor)
    lane = row % rows * (LANES // rows)
    word = row // rows * _words_of_a_row(tensor) + column * tensor.dtype.itemsize // 4
    return lane * LANE + word
