"""Gives equal spellings one form, once a launch's facts have removed the edges that they can."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...ir.analysis.ranges import IntegerRanges, tracked_ops
from ...ir.core import Constant, Kernel, Op, Value, number_of
from ...ir.dtypes import f32, float_format, i32, u16, u32, u64
from ...ir.folding import is_true, is_zero, repeated_scalar
from ...ir.ops.control import Loop
from ...ir.ops.memory import Access
from ...ir.ops.tiles import Product
from ...ir.rewrite import Rewriter
from ...ir.types import TileType, without_units
from .context import PassContext

_EXACT_IN_F32 = 1 << 24


def simplify(kernel: Kernel, context: PassContext) -> Kernel:
    """Makes `acc + a @ b` one mma, gives its loop a step of 1, and cheapens masks and casts."""
    return _Simplifier(kernel, context.options.precise).run()


class _Simplifier(Rewriter):
    def __init__(self, kernel: Kernel, precise: bool) -> None:
        super().__init__(kernel)
        self.precise, self.users = precise, kernel.users()
        self.ranges: IntegerRanges | None = None
        self.parents = kernel.parents()

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind == "for" and _is_stepped_product(op):
            return self.counted(op)
        simpler = None
        if op.kind == "add":
            simpler = self.accumulated(op, *op.operands) or self.accumulated(op, *op.operands[::-1])
        elif op.kind == "cast" and op.result.is_tile:
            simpler = self.small_integers(op)
        elif op.kind == "cat":
            first, *others = {repeated_scalar(part) for part in self.operands(op)}
            simpler = (
                self.builder.broadcast(first, op.result.shape) if first and not others else None
            )
        elif op.kind == "store" and (masks := Access.of(op).rest[1:]):
            keeps_all = is_true(self[masks[0]])
            return self.copy(op, self.operands(op)[: -1 if keeps_all else None])
        return [simpler] if simpler else self.copy(op)

    def counted(self, op: Op) -> Sequence[Value]:
        """The same loop over the numbers of its trips, which is the form that later passes know."""
        build, calculate, loop = self.builder, self.builder.elementwise, Loop.of(op)
        start, stop, step, *initial = self.operands(op)
        distance = build.cast(calculate("sub", stop, start), u32 if start.dtype is i32 else u64)
        later = calculate("floordiv", calculate("sub", distance, 1), number_of(step))
        trips = calculate("add", build.cast(later, start.dtype), 1)
        trips = calculate("select", calculate("lt", start, stop), trips, 0)
        trip = Value(start.type, name="trip")
        with build.region(trip, *map(self.argument, loop.carries)) as body:
            self.copies[loop.counter] = calculate("add", start, calculate("mul", trip, step))
            self.visit(loop.body.ops)
        build.location = op.location
        bounds = Constant(0, start.dtype), trips, Constant(1, start.dtype)
        types = [result.type for result in op.results]
        return build.op("for", [*bounds, *initial], types, [body], **op.attributes).results

    def accumulated(self, op: Op, total: Value, term: Value) -> Value | None:
        """Like a fused multiply-add, it may round differently. fp8's sums would lose bits."""
        matrix = reshape.operands[0] if (reshape := term.made_by("reshape")) else term
        product = matrix.made_by("mma")
        if not product or without_units(matrix.shape) != without_units(total.shape):
            return None
        is_private = len(self.users[term]) == len(self.users[matrix]) == 1
        if not is_private or self.parents[product] is not self.parents[op]:
            return None
        left, right, start = Product.of(product)
        keeps_rounding = left.dtype.is_fp8 or (self.precise and left.dtype.is_float)
        if keeps_rounding or not is_zero(start) or not _is_running_sum(total):
            return None
        self.builder.location = product.location
        start = self.builder.reshape(self[total], matrix.shape)
        (summed,) = self.copy(product, [self[left], self[right], start])
        return self.builder.reshape(summed, total.shape)

    def small_integers(self, op: Op) -> Value | None:
        """A few integers become 16-bit floats by being set in the mantissa of a larger one."""
        (source,), dtype, build = op.operands, op.result.dtype, self.builder
        if not (source.dtype.is_integer and dtype.is_float and dtype.bits == 16):
            return None
        self.ranges = self.ranges or IntegerRanges(tracked_ops(self.kernel), {}, {})
        low, high, _ = self.ranges[source]
        base = 1 << int(float_format(dtype).nmant)  # From here, floats are 1 apart.
        if high - low < base and abs(base - low) <= 2 * base:
            bits = int(np.array(base, dtype.numpy).view(np.uint16))
            if not (placed := self.bit_field(source, low, bits)):
                placed = build.elementwise("add", build.cast(self[source], i32), bits - low)
            larger = build.elementwise("bitcast", build.cast(placed, u16), dtype=dtype)
            return build.elementwise("sub", larger, base - low)
        is_exact = source.dtype.bits >= 32 and max(-low, high) <= _EXACT_IN_F32
        return build.cast(build.cast(self[source], f32), dtype) if is_exact else None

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
        assert self.ranges is not None
        if low or not 0 <= number <= self.ranges[tile].high:
            return None
        field = build.elementwise("and", build.cast(self[first], u16), number)
        return build.elementwise("or", field, bits)


def _is_stepped_product(op: Op) -> bool:
    loop = Loop.of(op)
    return (number_of(loop.step) or 0) > 1 and any(each.kind == "mma" for each in loop.body.ops)


def _is_running_sum(tile: Value) -> bool:
    """A carry or a product, perhaps rescaled. A product should not wait for anything else."""
    if scaling := tile.made_by("mul"):
        return any(each.op is None and each.is_tile for each in scaling.operands)
    return tile.is_tile and (tile.op is None or tile.op.kind in ("mma", "add"))
