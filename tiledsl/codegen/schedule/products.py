"""Gives products one form, however their sums are spelled. `simplify` applies these rules."""

from __future__ import annotations

from typing import NamedTuple

from ...ir.core import Op, Value
from ...ir.folding import is_zero
from ...ir.ops.memory import READS
from ...ir.ops.tiles import Product
from ...ir.rewrite import Rewriter
from ...ir.types import without_units

MOST_TERMS, TINY_SIDE = 16384, 4


class Term(NamedTuple):
    product: Op
    is_negated: bool
    is_transposed: bool = False


class Products:
    def __init__(self, copies: Rewriter, precise: bool) -> None:
        self.copies, self.builder, self.precise = copies, copies.builder, precise
        self.users, self.parents = copies.kernel.users(), copies.kernel.parents()
        self.are_thin = all(map(_is_thin, copies.kernel.find("mma")))

    def accumulated(self, op: Op) -> Value | None:
        """For a sum or a difference. Like a fused multiply-add, it may round differently."""
        build = self.builder
        for total, term in (op.operands, op.operands[::-1])[: 1 + (op.kind == "add")]:
            if is_running_sum(total) and (terms := self.terms(op, term, op.kind == "sub")):
                sums = self.copies[total]
                for product, is_negated, is_transposed in terms:
                    left, right, _ = self.copies.operands(product)
                    build.location, sign = product.location, {"negated": True} if is_negated else {}
                    if is_transposed:
                        left, right = (build.permute(each, (1, 0)) for each in (right, left))
                    start = build.reshape(sums, (left.shape[0], right.shape[1]))
                    sums = build.value("mma", [left, right, start], start.type, **sign)
                return build.reshape(sums, total.shape)
        return None

    def terms(self, taker: Op, value: Value, is_negated: bool) -> list[Term] | None:
        """The products that add up to `value`, if nothing else needs them."""
        op = value.made_by("mma", "add", "sub", "neg", "reshape", "permute")
        if not op or len(self.users[value]) > 1 or self.parents[op] is not self.parents[taker]:
            return None
        if value.is_scalar and taker.result.is_tile:  # Every position gets it.
            return None
        if op.kind == "permute":
            inner = self.terms(taker, op.operands[0], is_negated) if value.rank == 2 else None
            if not inner or any(t.product.result.shape[::-1] != value.shape for t in inner):
                return None
            is_plain = not any(t.product.operands[0].made_by("dequantise") for t in inner)
            return (
                [t._replace(is_transposed=not t.is_transposed) for t in inner] if is_plain else None
            )
        if op.kind in ("reshape", "neg"):
            is_same = without_units(op.operands[0].shape) == without_units(value.shape)
            sign = is_negated != (op.kind == "neg")
            return self.terms(taker, op.operands[0], sign) if is_same else None
        if op.kind != "mma":
            first = self.terms(taker, op.operands[0], is_negated)
            second = self.terms(taker, op.operands[1], is_negated != (op.kind == "sub"))
            return first + second if first and second else None
        left, _, start = Product.of(op)
        # fp8's sums would lose bits. Engines take no sign for integers or scaled numbers.
        keeps_rounding = left.dtype.is_fp8 or (self.precise and left.dtype.is_float)
        has_sign = left.dtype.is_float and not left.made_by("dequantise")
        if keeps_rounding or (is_negated and not has_sign) or self.are_thin:
            return None
        earlier = [] if is_zero(start) else self.terms(taker, start, is_negated)
        return None if earlier is None else [*earlier, Term(op, is_negated)]

    def without_engine(self, op: Op) -> Value | None:
        """Memory bounds thin products, so their terms are made where plain loads leave them."""
        if not self.are_thin:
            return None
        build, (left, right, start) = self.builder, self.copies.operands(op)
        shape = *left.shape, right.shape[1]
        factors = build.reshape(left, (*left.shape, 1)), build.reshape(right, (1, *right.shape))
        spread = (build.broadcast(build.cast(each, start.dtype), shape) for each in factors)
        sums = build.sum(build.elementwise("mul", *spread), 1)
        return build.elementwise("add", start, build.reshape(sums, start.shape))


def _is_thin(product: Op) -> bool:
    """Whether it takes a loaded matrix times a column, or if that is of wide numbers, times a row
    or a tiny matrix. Tensor cores take a row well enough."""
    left, right, _ = Product.of(product)
    (rows, k), columns, is_wide = left.shape, right.shape[1], left.dtype.bits >= 32
    if rows * k * columns > MOST_TERMS:
        return False
    is_narrow = columns == 1 or (is_wide and max(k, columns) <= TINY_SIDE)
    return (is_narrow and _is_loaded(left)) or (is_wide and rows == 1 and _is_loaded(right))


def _is_loaded(tile: Value) -> bool:
    while op := tile.made_by("permute", "reshape"):
        (tile,) = op.operands
    return bool(tile.made_by(*READS))


def is_running_sum(tile: Value) -> bool:
    """A carry or a product, perhaps rescaled. A product should not wait for anything else."""
    if scaling := tile.made_by("mul"):
        return any(
            each.is_tile and (not each.op or each.made_by("for")) for each in scaling.operands
        )
    return tile.is_tile and (tile.op is None or tile.op.kind in ("mma", "add", "sub", "for"))
