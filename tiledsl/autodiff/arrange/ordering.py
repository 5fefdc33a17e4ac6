"""Orders a trip's ops so that few tiles are alive at once.

As it is derived, a trip repeats all of the forward trip and only then starts back, so it would
hold every value of that at one time.
"""

from __future__ import annotations

import math
from collections import Counter

from ...ir.core import Kernel, Op, Region, Value
from ...ir.ops.arrays import parameters_behind, parameters_reached
from ...ir.ops.memory import READS
from ..flow import WRITES

_VIEWS = "broadcast", "reshape", "permute", "fill_edge"
"""They take no registers of their own."""


def order_trips(kernel: Kernel) -> Kernel:
    """In place, for each loop that multiplies and writes, and reads nothing that is written."""
    written = parameters_reached(kernel.find("store", "scatter", "atomic"))
    for loop in kernel.find("for"):
        (body,) = loop.regions
        kinds = {op.kind for op in body.ops}
        reads = (op for op in body.walk() if op.kind in READS)
        is_free = all(written.isdisjoint(parameters_behind(op.operands[0])) for op in reads)
        if (
            is_free
            and "mma" in kinds
            and not kinds.isdisjoint(WRITES)
            and kinds.isdisjoint(("for", "if"))
        ):
            _Orderer(body).run()
    return kernel


def _held(value: Value) -> Value:
    while op := value.made_by(*_VIEWS):
        value = op.operands[0]
    return value


def _size(value: Value) -> int:
    return math.prod(value.shape) * value.dtype.itemsize if value.is_tile else 0


class _Orderer:
    """An op runs as soon as it frees as much as it makes, and otherwise when it is needed."""

    def __init__(self, body: Region) -> None:
        self.body, self.waiting, self.placed = body, dict.fromkeys(body.ops), list[Op]()
        self.inputs = {
            op: list(dict.fromkeys(v for each in op.walk() for v in each.operands))
            for op in body.ops
        }
        self.writes = Counter(op.operands[0] for op in body.ops if op.kind in WRITES)
        self.own = {*body.arguments, *(v for op in body.ops for v in op.results)}
        self.readers = Counter(value for op in body.ops for value in self.holds(op))

    def holds(self, op: Op) -> set[Value]:
        return set() if op.kind in _VIEWS else self.own.intersection(map(_held, self.inputs[op]))

    def run(self) -> None:
        roots = [op for op in self.body.ops if op.kind in WRITES]
        for op in (*roots, *self.body.ops[-1:]):
            self.demand(op)
        self.body.ops = self.placed

    def demand(self, op: Op) -> None:
        if op in self.waiting:
            for value in self.inputs[op]:
                if value.op in self.waiting and value.op is not None:
                    self.demand(value.op)
            self.place(op)
            while ready := next(filter(self.is_due, self.waiting), None):
                self.place(ready)

    def place(self, op: Op) -> None:
        if op in self.waiting:
            del self.waiting[op]
            self.placed.append(op)
            self.readers.subtract(self.holds(op))

    def is_due(self, op: Op) -> bool:
        if op.kind == "yield" or any(value.op in self.waiting for value in self.inputs[op]):
            return False
        if op.kind in WRITES:
            return self.writes[op.operands[0]] == 1
        freed = sum(_size(value) for value in self.holds(op) if self.readers[value] == 1)
        return op.kind in _VIEWS or sum(map(_size, op.results)) <= freed
