"""Splits a loop of matrix products where its tiles reach the edge.

Even a branch that is never taken stops ptxas from overlapping the work on its two sides. So the
trips whose tiles are whole get a loop with no edge handling, and a second loop does the rest.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.control_ops import ends_early
from ...ir.core import Constant, Kernel, Op, Value, number_of
from ...ir.dtypes import i32, i64
from ...ir.rewrite import Rewriter


def peel_edges(kernel: Kernel) -> Kernel:
    return _Peeler(kernel).run() if kernel.find("mma") else kernel


def _edges(loop: Op) -> list[Op]:
    """The counts that the body fills up to, of tiles that the loop's index walks along."""
    (body,), (start, _, step) = loop.regions, map(number_of, loop.operands[:3])
    if ends_early(loop) or step != 1 or start is None or start < 0:
        return []
    # A wait with no operands leaves accumulators in flight from trip to trip.
    waits = [op for op in body.ops if op.kind == "wait_mma"]
    if not any(op.kind == "mma" for op in body.ops) or not all(op.operands for op in waits):
        return []
    edges = []
    for op in body.ops:
        if op.kind == "fill_edge" and (overlap := op.operands[1].made_by("overlap")):
            origin, limit = overlap.operands[0].made_by("mul"), overlap.operands[1]
            index = body.arguments[0]
            walks = origin and origin.operands == [index, Constant(overlap["size"], index.dtype)]
            if walks and limit.op not in body.ops and limit not in body.arguments:
                edges.append(overlap)
    return list(dict.fromkeys(edges))


class _Peeler(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.whole: set[Op] = set()

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.whole:
            return [Constant(op["size"], i32)]
        if op.kind != "for" or not (edges := _edges(op)):
            return self.copy(op)
        build, (start, stop, step, *first) = self.builder, self.operands(op)
        middle = build.cast(stop, i64)
        for edge in edges:
            whole = build.elementwise(
                "floordiv", build.cast(self[edge.operands[1]], i64), edge["size"]
            )
            middle = build.elementwise("minimum", middle, whole)
        middle = build.cast(build.elementwise("maximum", middle, number_of(start)), start.dtype)
        self.whole.update(edges)
        carried = self.copy(op, [start, middle, step, *first])
        self.whole.difference_update(edges)
        return self.copy(op, [middle, stop, step, *carried], edge=True)
