"""Moves a tile's multiplication by a scalar to where a multiply-add does it for nothing.

It rounds differently, by far less than products of 16-bit factors do, so it is only for those.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import permutations

import numpy as np

from ...ir.core import Constant, Kernel, Op, Value, number_of
from ...ir.dtypes import f32
from ...ir.folding import is_zero
from ...ir.rewrite import Rewriter
from ..terms import Term

_LOG2_E = Constant(math.log2(math.e), f32)


def absorb_scalars(kernel: Kernel) -> Kernel:
    is_rough = all(op.operands[0].dtype.bits <= 16 for op in kernel.find("mma"))
    return _Absorber(kernel).run() if is_rough and kernel.find("mma") else kernel


def _is_unmasked(tile: Value) -> bool:
    """Whether no mask of a large finite number can be in it."""
    if op := tile.made_by("select", "fill_edge"):
        kept = op.operands[op.kind == "select"]
        return number_of(op.operands[2]) == -math.inf and _is_unmasked(kept)
    if op := tile.made_by("mma"):
        return is_zero(op.operands[2])
    return bool(tile.made_by("tanh")) or _is_distance(tile)


def _is_distance(tile: Value) -> bool:
    """Whether it is made of positions alone, by sums."""
    if op := tile.made_by("cast", "add", "sub", "neg", "abs", "broadcast", "reshape"):
        return all(map(_is_distance, op.operands))
    return bool(tile.made_by("iota")) or (tile.is_scalar and tile.dtype.is_integer)


class _Absorber(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.users = kernel.users()

    def rewrite(self, op: Op) -> Sequence[Value]:
        is_wide = op.kind in ("exp", "mul") and op.result.is_tile and op.result.dtype is f32
        found = is_wide and (self.weights(*op.operands) if op.kind == "exp" else self.product(op))
        return [found] if found else self.copy(op)

    def maker(self, value: Value, *kinds: str) -> Op | None:
        return value.made_by(*kinds) if len(self.users[value]) == 1 else None

    def times(self, value: Value, factor: Value) -> Term:
        return Term(self.builder, self[value]) * factor

    def product(self, op: Op) -> Value | None:
        """`(a + row) * b * c` is `(a * c + row * c) * b`, with `row` broadcast."""
        tile, factor = sorted(op.operands, key=lambda each: each.is_scalar)
        inner = self.maker(tile, "mul") if factor.is_scalar else None
        for first, second in permutations(inner.operands) if inner else ():
            total = self.maker(first, "add")
            for term, spread in permutations(total.operands) if total else ():
                if row := spread.made_by("broadcast"):
                    scaled = self.times(row.operands[0], self[factor]).value
                    shifted = self.times(term, self[factor]) + self.builder.broadcast(
                        scaled, tile.shape
                    )
                    return (shifted * self[second]).value
        return None

    def weights(self, exponent: Value) -> Value | None:
        """`exp(scores - row)` as a power of two."""
        difference = self.maker(exponent, "sub")
        row = difference and difference.operands[1].made_by("broadcast")
        if not difference or not row or not (scores := self.in_base_two(difference.operands[0])):
            return None
        # A row of masked scores may have the least float as its maximum, which must stay finite.
        top = self.times(row.operands[0], _LOG2_E).maximum(float(np.finfo(np.float32).min))
        return (scores - self.builder.broadcast(top.value, exponent.shape)).apply("exp2").value

    def in_base_two(self, scores: Value) -> Term | None:
        """For scaled scores, and sums of those. A finite mask would round differently."""
        if (op := self.maker(scores, "mul", "add", "select", "fill_edge")) is None:
            return None
        if op.kind == "mul":
            tile, factor = sorted(op.operands, key=lambda each: each.is_scalar)
            if not factor.is_scalar or not _is_unmasked(tile):
                return None
            return self.times(tile, self.times(factor, _LOG2_E).value)
        if op.kind == "add":
            a, b = map(self.in_base_two, op.operands)
            return a and b and a + b
        operands, place = self.operands(op), int(op.kind == "select")
        if number_of(operands[2]) != -math.inf or not (
            kept := self.in_base_two(op.operands[place])
        ):
            return None
        operands[place] = kept.value
        return kept.like(self.builder.value(op.kind, operands, scores.type, **op.attributes))
