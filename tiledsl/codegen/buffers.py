"""Where a matrix's elements lie in shared memory."""

from __future__ import annotations

import math
from typing import Any

from ..ir.core import Op, Value
from ..ir.dtypes import DType
from ..ir.types import Digit, Layout, SharedType
from . import layouts
from .layouts import COLUMN, round_up

ALIGNMENT = 1024
"""The widest swizzle repeats after this many bytes."""
SWIZZLES = (128, 64, 32)
UNSWIZZLED = 16
"""Slabs of one piece leave nothing to permute."""


def buffer_type(dtype: DType, rows: int, columns: int, grain: int = 0) -> SharedType:
    """Room for a matrix. A slab ends at each multiple of `grain` columns."""
    width = round_up(columns * dtype.itemsize, SWIZZLES[-1])
    swizzle = math.gcd(width, grain * dtype.itemsize, SWIZZLES[0])
    return SharedType(dtype, (round_up(rows, 8), width // dtype.itemsize), swizzle)


def row_type(dtype: DType, length: int) -> SharedType:
    """Room for a vector, whose elements lie in order."""
    return SharedType(dtype, (1, length), UNSWIZZLED)


def is_row(buffer: SharedType) -> bool:
    return buffer.swizzle == UNSWIZZLED


def alignment(buffer: SharedType) -> int:
    """TMA writes to multiples of 128 bytes."""
    return SWIZZLES[0] if is_row(buffer) else ALIGNMENT


def type_of(buffer: Value) -> SharedType:
    assert isinstance(buffer.type, SharedType)
    return buffer.type


def slot_bytes(buffer: SharedType) -> int:
    return round_up(buffer.nbytes, alignment(buffer))


def slab_bytes(buffer: SharedType) -> int:
    return buffer.shape[0] * buffer.swizzle


def plain_offset(buffer: SharedType, row: Any, column: Any) -> Any:
    """An element's offset in bytes before swizzling, as descriptors and TMA want it."""
    byte = column * buffer.dtype.itemsize
    return (
        byte // buffer.swizzle * slab_bytes(buffer) + row * buffer.swizzle + byte % buffer.swizzle
    )


def offset(buffer: SharedType, row: Any, column: Any) -> Any:
    plain = plain_offset(buffer, row, column)
    return plain ^ (plain // 8 & buffer.swizzle - 16)


def warp_columns(accumulator: Layout) -> int:
    """The columns of a tensor-core accumulator that one warp holds."""
    return 4 * math.prod(d.size for d in accumulator.registers if d.axis == COLUMN)


def warp_digits(layout: Layout) -> list[Digit]:
    return [digit for place, digit in layouts.lanes_and_warps(layout.threads) if place >= 32]


def alloc_behind(buffer: Value) -> Op:
    """The `alloc` that a buffer is, or is a slot of."""
    assert buffer.op is not None
    return alloc_behind(buffer.op.operands[0]) if buffer.op.kind == "slot" else buffer.op
