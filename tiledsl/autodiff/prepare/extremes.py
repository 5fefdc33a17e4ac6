"""Stops the gradient at an extreme that cancels, as the maximum that a softmax subtracts does."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...ir.core import Kernel, Op, Value
from ...ir.ops.tiles import combiner_kind
from ...ir.rewrite import Rewriter
from ..flow import Flow
from ..terms import surrogate
from .invariance import STEADY, Changes, shift_of


def stop_idle_extremes(kernel: Kernel, flow: Flow) -> Kernel:
    idle: set[Value] = set()
    for value in filter(flow.__contains__, _extremes(kernel)):
        changes = Changes(dict.fromkeys(idle, STEADY) | {value: shift_of(value)})
        changes.follow(kernel.body)
        if changes.are_writes_steady:
            idle.add(value)
    return _Stopper(kernel, idle).run() if idle else kernel


def _extremes(kernel: Kernel) -> Iterable[Value]:
    """From the last, since stopping one leaves less to prove of those behind it."""
    for op in reversed(list(kernel.body.walk())):
        if op.kind == "for":
            pairs = zip(op.results, op.regions[0].yielded)
            yield from (result for result, last in pairs if last.made_by("maximum", "minimum"))
        elif (op.kind == "reduce" and combiner_kind(op) in ("maximum", "minimum")) or (
            op.kind in ("maximum", "minimum", "select")
            and any(v.made_by("reduce", "for") for v in op.operands)
        ):
            yield op.result


class _Stopper(Rewriter):
    def __init__(self, kernel: Kernel, idle: set[Value]) -> None:
        super().__init__(kernel)
        self.idle = idle

    def rewrite(self, op: Op) -> Sequence[Value]:
        self.keep(op, results := self.copy(op))
        return [
            surrogate(self.builder, [new], [])[0] if old in self.idle else new
            for old, new in zip(op.results, results)
        ]
