"""Converts small integers, such as packed weights, to floats by their bits. GPUs cast slowly."""

from __future__ import annotations

import functools
import math

import numpy as np

from ...ir.analysis.ranges import IntegerRanges, tracked_ops
from ...ir.core import Op, Value, number_of
from ...ir.dtypes import f32, float_format, i32, u16, u32
from ...ir.rewrite import Rewriter
from ...ir.types import TileType, without_units

_EXACT_IN_F32 = 1 << 24
_BYTE = "prmt.b32 $0, $1, 0, $2;"
_AND_THREE_ZEROS = 0x4440
"""Added to a byte's number, it is the selector that gives that byte alone."""


class Unpacker:
    def __init__(self, copies: Rewriter) -> None:
        self.copies, self.builder = copies, copies.builder

    @functools.cached_property
    def ranges(self) -> IntegerRanges:
        return IntegerRanges(tracked_ops(self.copies.kernel), {}, {})

    def convert(self, op: Op) -> Value | None:
        """A few integers become 16-bit floats by being set in the mantissa of a larger one."""
        (source,), dtype, build = op.operands, op.result.dtype, self.builder
        if not (source.dtype.is_integer and dtype.is_float and dtype.bits == 16):
            return None
        low, high, _ = self.ranges[source]
        base = 1 << int(float_format(dtype).nmant)  # From here, floats are 1 apart.
        if high - low < base and abs(base - low) <= 2 * base:
            bits = int(np.array(base, dtype.numpy).view(np.uint16))
            if not (placed := self.bit_field(source, low, bits)):
                placed = build.elementwise("add", build.cast(self.copies[source], i32), bits - low)
            larger = build.elementwise("bitcast", build.cast(placed, u16), dtype=dtype)
            return build.elementwise("sub", larger, base - low)
        is_exact = source.dtype.bits >= 32 and max(-low, high) <= _EXACT_IN_F32
        return build.cast(build.cast(self.copies[source], f32), dtype) if is_exact else None

    def bit_field(self, tile: Value, low: int, bits: int) -> Value | None:
        """`tile - low | bits` as u16s, if a mask made it. Two are then masked at once."""
        build, op = self.builder, tile.made_by("and", "add", "sub", "reshape", "permute")
        if op is None:
            return None
        if op.kind in ("reshape", "permute"):
            field, type = self.bit_field(op.operands[0], low, bits), TileType(u16, tile.shape)
            return field and build.value(op.kind, [field], type, **op.attributes)
        first, number = op.operands[0], number_of(op.operands[1])
        if number is None:
            return None
        if op.kind != "and":
            return self.bit_field(first, low - number if op.kind == "add" else low + number, bits)
        if low or not 0 <= number <= self.ranges[tile].high:
            return None
        shifted = self.nibbles(first) if number < 16 else None
        field = build.elementwise("and", shifted or build.cast(self.copies[first], u16), number)
        return build.elementwise("or", field, bits)

    def nibbles(self, tile: Value) -> Value | None:
        """For words shifted by 0, 4 ... 28: u16s with the same low nibbles, made a byte at a time.

        A product puts a byte's two nibbles in the two halves of a word. That takes half the work
        off the unit that shifts and masks, which bounds such a loop.
        """
        shift, build = tile.made_by("shr"), self.builder
        spread = shift.operands[0].made_by("broadcast") if shift else None
        if not (shift and spread and tile.dtype.bits == 32 and _counts_nibbles(shift.operands[1])):
            return None
        (words,), rows = spread.operands, tile.shape[:-1]
        if words.shape != (*rows, 1):
            return None

        def along_last(*sizes: int, start: int = 0, step: int = 1) -> Value:
            places = build.value("iota", [], TileType(u32, sizes[-1:]))
            places = build.elementwise("add", build.elementwise("mul", places, step), start)
            return build.broadcast(places, (*rows, *sizes))

        operands = (
            build.broadcast(self.copies[words], (*rows, 4)),
            along_last(4, start=_AND_THREE_ZEROS),
        )
        byte = build.value("inline_ptx", operands, TileType(u32, (*rows, 4)), text=_BYTE)
        pairs = build.reshape(build.elementwise("mul", byte, 1 + (1 << 12)), (*rows, 4, 1))
        halves = build.elementwise(
            "shr", build.broadcast(pairs, (*rows, 4, 2)), along_last(4, 2, step=16)
        )
        return build.reshape(build.cast(halves, u16), tile.shape)


def _counts_nibbles(counts: Value) -> bool:
    """Whether it is 0, 4 ... 28 along its last axis."""
    step = 1
    while op := counts.made_by("broadcast", "reshape", "cast", "mul"):
        if counts.shape[-1:] != (8,) or not counts.dtype.is_integer:
            return False
        tiles = [operand for operand in op.operands if operand.is_tile]
        numbers = [number_of(operand) or 0 for operand in op.operands if operand.is_scalar]
        if len(tiles) != 1 or (op.kind == "reshape" and without_units(counts.shape) != (8,)):
            return False
        counts, step = tiles[0], step * math.prod(numbers)
    return bool(counts.made_by("iota")) and counts.shape == (8,) and step == 4
