"""Turns divisions into multiplications. A correctly rounded one takes several instructions and a
branch, at which a loop has to wait for its products."""

from __future__ import annotations

import math

from ...ir.core import Constant, Op, Value
from ...ir.dtypes import f32
from ...ir.folding import repeated_scalar
from ...ir.ops.elementwise import ELEMENTWISE
from ...ir.ops.tiles import Product
from ...ir.rewrite import Rewriter

_FAR = 2.0**64
_KEEPING = {*ELEMENTWISE, "fill_edge", "reshape", "permute"}


class Quotients:
    def __init__(self, copies: Rewriter, precise: bool) -> None:
        self.copies, self.builder = copies, copies.builder
        self.inexact: set[Value] = set()
        """What a loop makes of the tensor cores' sums, which are rounded in no stated way."""
        repeated = set() if precise else copies.kernel.repeated()
        for op in (op for op in copies.kernel.body.walk() if op in repeated):
            is_source = op.kind == "mma" and _is_inexact(op)
            if is_source or (op.kind in _KEEPING and not self.inexact.isdisjoint(op.operands)):
                # What a comparison merely chooses is as exact as it was.
                self.inexact.update(each for each in op.results if each.dtype.is_float)

    def multiplied(self, op: Op) -> Value | None:
        calculate, (dividend, divisor) = self.builder.elementwise, self.copies.operands(op)
        divisor = repeated_scalar(divisor) or divisor
        may_round = op.operands[0] in self.inexact and op.result.dtype is f32
        if isinstance(divisor, Constant) and 1 / _FAR < abs(divisor.number) < _FAR:
            inverse = Constant(1 / divisor.number, divisor.dtype)
            is_exact = (
                abs(math.frexp(divisor.number)[0]) == 0.5 and inverse.number * divisor.number == 1
            )
            return calculate("mul", dividend, inverse) if is_exact or may_round else None
        spread = divisor.made_by("broadcast")
        if not (may_round and (spread or divisor.is_scalar)):
            return None
        for factor in self.inverse(spread.operands[0] if spread else divisor):
            dividend = calculate("mul", dividend, self.builder.broadcast(factor, dividend.shape))
        return dividend

    def inverse(self, divisor: Value) -> tuple[Value, Value]:
        """In two factors, since that of a very small or large number is no normal float."""
        calculate, size = self.builder.elementwise, self.builder.elementwise("abs", divisor)
        small, large = Constant(1 / _FAR, f32), Constant(_FAR, f32)
        scale = calculate("select", calculate("lt", large, size), small, 1)
        scale = calculate("select", calculate("lt", size, small), large, scale)
        return scale, calculate("div", 1, calculate("mul", divisor, scale))


def _is_inexact(product: Op) -> bool:
    dtype = Product.of(product).left.dtype
    return dtype.is_float and (dtype.bits < 32 or dtype.is_storage)
