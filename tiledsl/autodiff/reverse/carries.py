"""Tells how a loop's carried value depends on what it was a trip before."""

from __future__ import annotations

from ...ir.core import Kernel, Op, Value
from ...ir.dtypes import bf16
from ...ir.ops.control import Loop
from ...ir.ops.tiles import combiner_kind
from ..flow import Flow, reachable

_LINEAR = "add", "sub", "neg", "cast", "select", "fill_edge"
_MOVES = "broadcast", "reshape", "permute", "slice", "cat"


class Carry:
    def __init__(self, flow: Flow, op: Op, place: int) -> None:
        loop = Loop.of(op)
        self.value, self.next = loop.carries[place], loop.body.yielded[place]
        ends = {*loop.carries, *op.results}
        self.reach = reachable(flow.edges, [self.value], lambda v: v in flow and v not in ends)
        """What depends on it within a trip."""
        self._others = [each for n, each in enumerate(loop.body.yielded) if n != place]
        self._chain: set[Value] = set()
        inner = (Loop.of(each) for each in loop.body.walk() if each.kind == "for")
        self._sources = {
            carry: sources
            for each in inner
            for carry, *sources in zip(each.carries, each.initial, each.body.yielded)
        }

    @property
    def is_sum(self) -> bool:
        """A trip only adds to it, so every trip's cotangent is that of the result."""
        is_private = self.reach.isdisjoint(self._others)
        return is_private and self._passes(self.next) and self.reach <= self._chain

    def _passes(self, value: Value) -> bool:
        """Whether its derivative by the carried value is 1."""
        if value not in self.reach or value in self._chain:
            return value in self._chain
        self._chain.add(value)
        if (op := value.op) is None:
            return value is self.value or all(map(self._passes, self._sources[value]))
        if op.kind in ("for", "if"):
            place = op.results.index(value)
            sources = [region.yielded[place] for region in op.regions]
            sources += op.operands[3 + place : 4 + place]
            return all(map(self._passes, sources))
        if op.kind == "select":
            return all(map(self._passes, op.operands[1:]))
        (place, *others) = [n for n, each in enumerate(op.operands) if each in self.reach]
        addends = {
            "add": (0, 1),
            "sub": (0,),
            "mma": (2,),
            "fma": (2,),
            "cast": (0,),
            "reshape": (0,),
        }
        return not others and place in addends.get(op.kind, ()) and self._passes(op.operands[place])

    @property
    def is_affine(self) -> bool:
        pending, seen = [self.next], set[Value]()
        for value in pending:
            if value in seen or value not in self.reach or (op := value.op) is None:
                continue
            seen.add(value)
            factors = [each in self.reach for each in op.operands[:2]]
            is_linear = op.kind in (*_LINEAR, *_MOVES, "if") or (
                combiner_kind(op) == "add"
                if op.kind in ("reduce", "scan")
                else (op.kind in ("mul", "mma", "fma", "div") and not factors[1])
                or (op.kind in ("mul", "mma", "fma") and not factors[0])
            )
            if not is_linear:
                return False
            pending += [*op.operands, *(each for region in op.regions for each in region.yielded)]
        return True

    def is_read_as_bf16(self, users: dict[Value, list[Op]]) -> bool:
        """Whether all but its own rescaling takes it rounded, as the factor of a product."""
        uses, update = users.get(self.value, []), self.next.made_by("mma")
        others = [op for op in uses if not (op.kind == "cast" and op.result.dtype is bf16)]
        scaling = update and update.operands[2].made_by("mul")
        is_private = scaling and others == [scaling] and users[scaling.result] == [update]
        return (
            len(others) < len(uses)
            and bool(is_private or others == [update])
            and len(users[self.next]) == 1
        )


def only_sums(kernel: Kernel, op: Op) -> bool:
    """Whether the loop only adds to what it carries, and nothing else in it looks at that."""
    ops, values = list(op.regions[0].walk()), Loop.of(op).carries
    flow = Flow(kernel, values, [each for inner in ops for each in inner.results])
    carries = [Carry(flow, op, place) for place in range(len(values))]
    sums = {each for carry in carries for each in carry.reach}
    readers = (inner for inner in ops if inner.kind not in ("yield", "for", "if"))
    return all(carry.is_sum for carry in carries) and all(
        sums.intersection(inner.results) for inner in readers if inner.reads(sums)
    )
