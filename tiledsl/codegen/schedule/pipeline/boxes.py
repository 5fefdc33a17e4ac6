"""Recognises indices that only count, and so pick a box of their array."""

from __future__ import annotations

from ....ir.analysis.offsets import Run, run_of
from ....ir.core import Constant, Op, Value
from ....ir.dtypes import i32
from ....ir.folding import is_true
from ....ir.ops.indexed import Indexing
from ....ir.ops.memory import Access, accessed_tile
from ....ir.rewrite import Rewriter


class Box:
    """The place of an indexed access that has no mask, and so lies inside its array."""

    def __init__(self, op: Op, runs: list[Run]) -> None:
        self.array, self.shape, self.runs = op.operands[0], accessed_tile(op).shape, runs
        along = [run.axis for run in runs]
        self.axes = tuple(along.index(axis) for axis, size in enumerate(self.shape) if size > 1)

    @staticmethod
    def of(op: Op) -> Box | None:
        _, mask, indices, _ = Indexing.of(op)
        runs = [run for index in indices if (run := run_of(index))]
        along = sorted(run.axis for run in runs if run.axis is not None)
        long = [axis for axis, size in enumerate(accessed_tile(op).shape) if size > 1]
        is_whole = is_true(mask)
        return Box(op, runs) if is_whole and len(runs) == len(indices) and along == long else None

    def access(self, copies: Rewriter) -> Access:
        """An extent that suits TMA fits 32 bits, so no other bits of a sum matter."""
        build, origins = copies.builder, list[Value]()
        for run in self.runs:
            origins.append(Constant(0, i32))
            for term in run.terms:
                narrow = build.cast(copies[term], i32)
                origins[-1] = build.elementwise("add", origins[-1], narrow)
        sizes = (1 if run.axis is None else self.shape[run.axis] for run in self.runs)
        counts: list[Value] = [Constant(size, i32) for size in sizes]
        return Access(copies[self.array], origins, counts, {}, [], self.axes)
