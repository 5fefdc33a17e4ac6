"""Inverts a loop's bounds: which blocks along an axis make a given trip."""

from __future__ import annotations

from collections.abc import Callable

from ...ir.core import Op, Value, number_of, slice_of
from ...ir.dtypes import i64
from ..terms import Term

_FAR = 1 << 40
"""Past any array's extent, and far from wrapping. A window of `sys.maxsize` is cut to this."""


class Inverter:
    """For bounds that never fall as the block's id rises."""

    def __init__(self, id: Value, copy: Callable[[Value], Term]) -> None:
        self.id, self.copy = id, copy

    def moves(self, value: Value) -> bool:
        behind = slice_of([value])
        return self.id in behind or any(each.op and each.op.regions for each in behind)

    def fixed(self, value: Value) -> Term:
        return self.copy(value).maximum(-_FAR).minimum(_FAR)

    def least(self, bound: Value, wanted: Term) -> Term | None:
        """The least id at which `bound` is `wanted` or more."""
        if bound is self.id:
            return wanted
        if bound.dtype is not i64:
            return None
        if not self.moves(bound):
            return wanted.like(-_FAR).where(wanted <= self.copy(bound), _FAR)
        if (op := bound.op) is None:
            return None
        if op.kind in ("minimum", "maximum"):
            a, b = (self.least(each, wanted) for each in op.operands)
            return a and b and (a.maximum(b) if op.kind == "minimum" else a.minimum(b))
        if op.kind == "tile_start":
            return self.least(op.operands[0], wanted.cdiv(op["size"]))
        if division := _rounded_up(op):
            return self.least(division.operands[0], (wanted - 1) * division.operands[1] + 1)
        if op.kind not in ("add", "sub", "mul", "floordiv"):
            return None
        rising, other = op.operands
        if op.kind in ("add", "mul") and not self.moves(rising):
            rising, other = other, rising
        if op.kind in ("add", "sub") and not self.moves(other):
            shift = self.fixed(other)
            return self.least(rising, wanted - shift if op.kind == "add" else wanted + shift)
        if op.kind in ("mul", "floordiv") and _is_small(other):
            return self.least(rising, wanted.cdiv(other) if op.kind == "mul" else wanted * other)
        return None


def _is_small(factor: Value) -> bool:
    return 0 < (number_of(factor) or 0) < 1 << 16


def _rounded_up(op: Op) -> Op | None:
    """The division in `a // b + (a % b != 0)`."""
    if op.kind != "add":
        return None
    division, cast = op.operands[0].made_by("floordiv"), op.operands[1].made_by("cast")
    test = cast and cast.operands[0].made_by("ne")
    rest = test and number_of(test.operands[1]) == 0 and test.operands[0].made_by("mod")
    is_same = rest and division and rest.operands == division.operands
    return division if is_same and division and _is_small(division.operands[1]) else None
