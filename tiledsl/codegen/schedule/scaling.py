"""Gives a block-scaled product to an engine that takes scales, or else converts its factors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...ir.core import Constant, Kernel, Op, Value
from ...ir.dtypes import bf16, f4e2m1, u8, u16, u32
from ...ir.ops.tiles import Product
from ...ir.rewrite import Rewriter
from ...ir.types import TileType

SCALES_IN_A_WORD = 4
_FP4_SHORTFALL = 2.0**126
"""An e2m1's bits, set where a bf16 has its least exponents, are too small by this factor."""


def settle_scales(kernel: Kernel, takes_scales: Callable[[Op], bool]) -> Kernel:
    """No `dequantise` is left. `takes_scales` says whether a product's engine would."""
    return _Scaler(kernel, takes_scales).run() if kernel.find("dequantise") else kernel


class _Scaler(Rewriter):
    def __init__(self, kernel: Kernel, takes_scales: Callable[[Op], bool]) -> None:
        super().__init__(kernel)
        self.takes_scales = takes_scales

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind == "dequantise":
            return [self.converted(*self.operands(op))]
        if op.kind != "mma" or not (pair := _scaled_factors(op)) or not self.takes_scales(op):
            return self.copy(op)
        (left, of_rows), (right, of_columns) = map(self.operands, pair)
        right, sums = self.builder.permute(right, (1, 0)), self[Product.of(op).accumulator]
        return self.copy(op, [left, right, sums, of_rows, of_columns])

    def converted(self, values: Value, scales: Value) -> Value:
        """Both become bf16 exactly, so their product rounds once, and only at the range's ends."""
        build, (rows, groups) = self.builder, scales.shape
        numbers = self.unpacked(values) if values.dtype is f4e2m1 else build.cast(values, bf16)
        numbers = build.reshape(numbers, (rows, groups, numbers.shape[1] // groups))
        factors = build.reshape(build.cast(scales, bf16), (rows, groups, 1))
        product = build.elementwise("mul", numbers, build.broadcast(factors, numbers.shape))
        return build.reshape(product, (rows, groups * numbers.shape[2]))

    def unpacked(self, pairs: Value) -> Value:
        """One product spreads a byte's nibbles over a word, and another moves their fields."""
        build, calculate, (rows, width) = self.builder, self.builder.elementwise, pairs.shape
        word = build.cast(calculate("bitcast", pairs, dtype=u8), u32)
        nibbles = calculate("and", calculate("mul", word, 1 | 1 << 12), 0x000F_000F)
        both = calculate("and", calculate("mul", nibbles, 1 << 6 | 1 << 12), 0x81C0_81C0)
        shifts = calculate("mul", build.value("iota", [], TileType(u32, (2,))), 16)
        spread = (build.reshape(both, (rows, width, 1)), shifts)
        halves = calculate("shr", *(build.broadcast(each, (rows, width, 2)) for each in spread))
        small = calculate("bitcast", build.cast(halves, u16), dtype=bf16)
        numbers = calculate("mul", small, Constant(_FP4_SHORTFALL, bf16))
        return build.reshape(numbers, (rows, 2 * width))


def _scaled_factors(product: Op) -> tuple[Op, Op] | None:
    """The `dequantise` of each, if they are of one format and their scales fill words."""
    left, right, _ = Product.of(product)
    permute = right.made_by("permute")
    first, second = (
        left.made_by("dequantise"),
        permute and permute.operands[0].made_by("dequantise"),
    )
    if not (first and second) or first.operands[1].shape[1] % SCALES_IN_A_WORD:
        return None
    are_alike = all(a.dtype is b.dtype for a, b in zip(first.operands, second.operands))
    return (first, second) if are_alike else None
