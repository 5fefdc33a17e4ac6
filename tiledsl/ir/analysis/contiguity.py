"""Finds the runs along a tile's axis over which an index counts up, or a mask stays the same.

A run's length is a power of two, and it starts at a multiple of that length.
"""

from __future__ import annotations

from ..core import Op, Value, number_of
from ..dtypes import boolean
from ..ops.elementwise import ELEMENTWISE
from ..ops.tiles import is_any_or_all
from ..types import unit_reshape_axes
from .ranges import IntegerRanges
from .symbols import gcd

LONGEST = 16
_MAX_DEPTH = 60
_KEEPING_TRUTH = "and", "or", "broadcast", "reshape", "permute", "slice", "cat"


class Contiguity:
    def __init__(self, ranges: IntegerRanges, trusts_bounds: bool = True) -> None:
        self._ranges, self._trusts_bounds = ranges, trusts_bounds
        self._known: dict[tuple[Value, int], tuple[int, int]] = {}
        self._true: dict[Value, bool] = {}

    def constant(self, value: Value, axis: int) -> int:
        return self._find(value, axis, 0)[0]

    def counting(self, value: Value, axis: int) -> int:
        """Over such a run the value goes up by one, from a multiple of the run's length."""
        return self._find(value, axis, 0)[1]

    def _find(self, value: Value, axis: int, depth: int) -> tuple[int, int]:
        if not value.shape or value.shape[axis] == 1:
            return LONGEST, 1
        if (value, axis) not in self._known:
            found = self._derive(value, axis, depth + 1) if depth < _MAX_DEPTH else (1, 1)
            self._known[value, axis] = (LONGEST, 1) if self._is_true(value, depth) else found
        return self._known[value, axis]

    def _is_true(self, mask: Value, depth: int) -> bool:
        """Whether the launch's sizes leave nothing out of a mask."""
        op = mask.op
        if op is None or mask.dtype is not boolean or depth >= _MAX_DEPTH:
            return number_of(mask) is True
        if mask not in self._true:
            if op.kind in ("lt", "le"):
                is_bound = self._trusts_bounds and op.operands[0].dtype.is_integer
                self._true[mask] = is_bound and self._ranges.holds(op)
            else:
                parts = op.operands[:1] if is_any_or_all(op) else op.operands
                keeps = op.kind in _KEEPING_TRUTH or is_any_or_all(op)
                self._true[mask] = keeps and all(self._is_true(part, depth + 1) for part in parts)
        return self._true[mask]

    def _derive(self, value: Value, axis: int, depth: int) -> tuple[int, int]:
        op = value.op
        if op is None:
            return 1, 1
        if op.kind == "iota":
            return 1, LONGEST
        if op.kind in ("broadcast", "permute"):
            return self._find(op.operands[0], op["axes"][axis] if op.attributes else axis, depth)
        if op.kind == "reshape" and (back := unit_reshape_axes(value.shape, op.operands[0].shape)):
            return self._find(op.operands[0], back[axis], depth)
        if op.kind == "reshape" and op.operands[0].shape and axis == value.rank - 1:
            (source,) = op.operands
            behind = self._find(source, source.rank - 1, depth)
            constant, counting = (gcd(run, source.shape[-1], value.shape[-1]) for run in behind)
            return constant, counting
        if is_any_or_all(op):
            return self._find(op.operands[0], axis, depth)
        if op.kind in ("cat", "slice"):
            return self._through_pieces(op, axis, depth)
        if op.kind == "gather":
            return min(self._find(operand, axis, depth)[0] for operand in op.operands[1:]), 1
        if op.kind not in ELEMENTWISE or op.kind == "inline_ptx":
            return 1, 1
        runs = [self._find(operand, axis, depth) for operand in op.operands]
        constant = min(run[0] for run in runs)
        if not all(operand.dtype.is_integer for operand in op.operands):
            return constant, 1

        def aligned(counts: int, stays: int) -> int:
            """The runs over which one operand counts, and the other is a steady multiple."""
            return gcd(runs[counts][1], runs[stays][0], self._ranges[op.operands[stays]].multiple)

        if op.kind == "cast" and value.dtype.is_integer:
            return runs[0]
        if op.kind in ("add", "sub"):
            return constant, max(aligned(0, 1), aligned(1, 0) if op.kind == "add" else 1)
        if op.kind in ("floordiv", "mod") and self._ranges[op.operands[1]].low > 0:
            within = aligned(0, 1)  # No such run crosses a multiple of the divisor.
            return (max(constant, within), 1) if op.kind == "floordiv" else (constant, within)
        if op.kind in ("lt", "le"):
            return max(constant, aligned(0, 1) if op.kind == "lt" else aligned(1, 0)), 1
        return constant, 1

    def _through_pieces(self, op: Op, axis: int, depth: int) -> tuple[int, int]:
        """A cat's or a slice's runs are its operands', unless a cut falls inside them."""
        cuts = [part.shape[axis] for part in op.operands] if op.kind == "cat" else [op["start"]]
        if op["axis"] == axis and op.attributes.get("step", 1) != 1:
            return 1, 1
        runs = zip(*(self._find(operand, axis, depth) for operand in op.operands))
        constant, counting = (gcd(*each, *cuts * (op["axis"] == axis)) for each in runs)
        return constant, counting
