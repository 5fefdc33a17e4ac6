"""Makes the bounds checks of indexed accesses cheap. They often outnumber the work itself.

`0 <= i` and `i < n` become one unsigned comparison. If `n` fits 32 bits, so does every `i` that
passes, and its other comparisons and the sums that make it are done in 32 bits too.

A thread has only seven predicates. Where it needs more, ptxas waits for some loads before it starts
the others. So an index that is gathered is -1 where it is missing, and stands for its own mask.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...ir.analysis.ranges import IntegerRanges, Range, Sizes, tracked_ops
from ...ir.builder import Scope
from ...ir.core import Constant, Kernel, Op, Value, number_of
from ...ir.dtypes import DType, boolean, i32, i64, u32, u64
from ...ir.folding import unwidened
from ...ir.ops.arrays import parameters_reached
from ...ir.ops.indexed import INDEXED, Indexing
from ...ir.rewrite import Rewriter
from ...ir.types import ArrayType, TileType
from .context import PassContext

_INDEXING = *INDEXED, "copy_gathered", "produce_gathered"
_WRAPPING = "add", "sub", "mul", "neg", "iota", "broadcast", "reshape", "permute"
"""The low bits of their results depend only on those of their operands."""


def cheapen_bounds(kernel: Kernel, context: PassContext) -> Kernel:
    """Checks both ends of an index by one comparison, in 32 bits where that is the same."""
    return _Cheapener(kernel).run() if kernel.find(*_INDEXING) else kernel


class _Test(NamedTuple):
    """A term of a conjunction. It may be made in a smaller shape, and then broadcast."""

    whole: Value
    op: Op | None
    """The comparison of signed indices behind it, if it is one."""

    @staticmethod
    def of(mask: Value) -> _Test:
        source = spread.operands[0] if (spread := mask.made_by("broadcast")) else mask
        op = source.made_by("lt", "le")
        return _Test(mask, op if op and op.operands[0].dtype in (i32, i64) else None)

    @property
    def sides(self) -> list[Value]:
        return list(map(unwidened, self.op.operands)) if self.op else []

    @property
    def is_lower_bound(self) -> bool:
        return self.op is not None and self.op.kind == "le" and number_of(self.sides[0]) == 0


def _terms(mask: Value) -> list[Value]:
    pending, found = [mask], dict[Value, None]()
    while pending:
        term = pending.pop()
        if (both := term.made_by("and")) and term not in found:
            pending += both.operands[::-1]
        found[term] = None
    return [term for term in found if not term.made_by("and")]


def _ranges(kernel: Kernel) -> IntegerRanges:
    is_small = "small_arrays" in kernel.attributes
    small = parameters_reached(kernel.find(*_INDEXING)) if is_small else set()
    sizes = {}
    for array in kernel.body.arguments:
        if isinstance(array.type, ArrayType):
            extent = Range(0, (i32 if array in small else i64).limits[1], 1)
            sizes[array] = Sizes([extent] * array.rank, [Range(*i64.limits, 1)] * array.rank)
    return IntegerRanges(tracked_ops(kernel), {}, sizes)


class _Cheapener(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.ranges, self.users = _ranges(kernel), kernel.users()
        self.made: dict[Scope, dict[frozenset[Value], Value]] = defaultdict(dict)
        """The masks of the accesses so far, by their terms."""
        indices = (index for op in kernel.find(*_INDEXING) for index in Indexing.of(op).indices)
        self.indices = {unwidened(index) for index in indices if index.is_tile}
        self.flagged: dict[Value, Value] = {}
        """For a gathered index: the same, but -1 where its mask is false."""

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind in _INDEXING:
            return self.access(op)
        if op.kind == "select" and op.operands[1].is_tile and op.operands[2].is_scalar:
            return [self.select(op)]
        return self.copy(op)

    def access(self, op: Op) -> Sequence[Value]:
        (_, mask, indices, _), operands = Indexing.of(op), self.operands(op)
        terms = frozenset(_terms(mask))
        operands[1] = self.made[self.builder.scopes[-1]][terms] = self.conjunction([mask])
        for place, index in enumerate(indices, 2):
            if unwidened(index) in self.flagged_in(terms):
                operands[place] = self.flagged[unwidened(index)]
            if "small_arrays" in self.kernel.attributes:
                operands[place] = self.low_bits(operands[place])
        if op.kind != "gather" or op.result not in self.indices or len(terms) < 2:
            return self.copy(op, operands)
        (self.flagged[op.result],) = self.copy(op, operands, fill=-1)
        return [self.builder.elementwise("select", operands[1], self.flagged[op.result], 0)]

    def flagged_in(self, terms: Collection[Value]) -> dict[Value, set[Value]]:
        """The gathered indices whose own terms these have, and which must not be negative."""
        lowers = {test.sides[1] for test in map(_Test.of, terms) if test.is_lower_bound}
        own = {i: set(_terms(Indexing.of(i.op).mask)) for i in self.flagged if i.op and i in lowers}
        return {index: each for index, each in own.items() if each.issubset(terms)}

    def select(self, op: Op) -> Value:
        """Gaps are filled one condition at a time, and the last select can do for all."""
        mask, tile, value = op.operands
        masks = [mask]
        while (inner := tile.made_by("select")) and inner.operands[2] == value:
            if len(self.users[tile]) > 1 or not inner.operands[1].is_tile:
                break
            masks, tile = [inner.operands[0], *masks], inner.operands[1]
        return self.copy(op, [self.conjunction(masks), self[tile], self[value]])[0]

    def conjunction(self, masks: list[Value]) -> Value:
        """Masks that accesses have needed stand for their terms, so that few stay alive."""
        terms = dict.fromkeys(term for mask in masks for term in _terms(mask))
        made = self.made[self.builder.scopes[-1]]
        parts, covered, flagged = [], set[Value](), self.flagged_in(terms)
        for own in sorted(made, key=len, reverse=True):
            is_needed = not any(own <= each for each in (covered, *flagged.values()))
            if len(own) > 1 and own <= terms.keys() and is_needed:
                parts.append(made[own])
                covered |= own
        tests = [_Test.of(term) for term in terms if term not in covered]
        # Where a flagged index is not negative, its own terms hold.
        kept = {}
        for index in reversed(flagged):
            if any(test.is_lower_bound and test.sides[1] is index for test in tests):
                tests = [test for test in tests if test.whole not in flagged[index]]
                kept[index] = self.flagged[index]
        parts += self.cheapened(tests, kept)
        return functools.reduce(functools.partial(self.builder.elementwise, "and"), parts)

    def cheapened(self, tests: list[_Test], flagged: dict[Value, Value]) -> list[Value]:
        results = {test: self[test.whole] for test in tests}
        for lower in (test for test in tests if test.is_lower_bound):
            index = lower.sides[1]
            copy = flagged.get(index, self[index])
            others = [t for t in tests if not t.is_lower_bound and index in t.sides]
            uppers = [t for t in others if t.op and t.op.kind == "lt" and t.sides[1].is_scalar]
            if not uppers or index.is_scalar:
                results[lower] = self.compared(lower, Constant(0, copy.dtype), copy)
                continue
            del results[lower]
            low, high, _ = self.ranges[index]
            # An index in this range is below an i32 just if its low bits are, read as unsigned.
            wraps_safely = low >= i32.limits[0] and high <= u32.limits[1]
            narrow = [t for t in uppers if wraps_safely and self.fits_i32(t.sides[1])]
            for test in others:
                if test in narrow:
                    results[test] = self.below(test, self.low_bits(copy), u32)
                elif test in uppers:
                    results[test] = self.below(test, copy, u64)
                elif narrow and all(v is index or self.fits_i32(v) for v in test.sides):
                    sides = [self.low_bits(self[side]) for side in test.sides]
                    results[test] = self.compared(test, *sides)
        return list(results.values())

    def fits_i32(self, value: Value) -> bool:
        """Unlike `Range.fits_i32`, it takes the least i32, since nothing here is negated."""
        low, high, _ = self.ranges[value]
        return low >= i32.limits[0] and high <= i32.limits[1]

    def below(self, test: _Test, index: Value, dtype: DType) -> Value:
        build, limit = self.builder, self[test.sides[1]]
        if self.ranges[test.sides[1]].low < 0:
            limit = build.elementwise("maximum", limit, 0)
        return self.compared(test, build.cast(index, dtype), build.cast(limit, dtype))

    def compared(self, test: _Test, left: Value, right: Value) -> Value:
        assert test.op is not None
        result = self.builder.elementwise(test.op.kind, left, right, dtype=boolean)
        return self.builder.value("broadcast", [result], test.whole.type)

    def low_bits(self, index: Value, depth: int = 8) -> Value:
        index = unwidened(index)
        if index.dtype is i32 or not (
            depth and index.is_tile and (op := index.made_by(*_WRAPPING))
        ):
            return self.builder.cast(index, i32)
        assert isinstance(index.type, TileType)
        operands = [self.low_bits(operand, depth - 1) for operand in op.operands]
        return self.builder.value(
            op.kind, operands, replace(index.type, dtype=i32), **op.attributes
        )
