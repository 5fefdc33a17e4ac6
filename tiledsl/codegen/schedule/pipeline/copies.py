"""Turns the fetches that no producer makes into `cp.async` copies, and gives those their stage.

A target without `cp.async` has one stage, and its copies are plain loads and stores.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.core import Constant, Kernel, Op, Region, Value
from ....ir.dtypes import boolean, i32
from ....ir.ops.scheduled import COPY_FOR, has_own_buffer, is_produced
from ....ir.rewrite import Rewriter
from ....ir.types import TileType
from .dependences import Dependences, first_parts
from .expansion import can_expand


def _is_copy(op: Op) -> bool:
    return op.kind in COPY_FOR and not is_produced(op)


def _early_copies(loop: Op, dependences: Dependences) -> list[Op]:
    fetches = filter(_is_copy, dependences.ops) if can_expand(loop) else ()
    return [fetch for fetch in fetches if dependences.feeders(fetch) is not None]


class Copier(Rewriter):
    """Writes each trip as if it ran alone, with a ring of slots for the copies that can lead."""

    def __init__(self, kernel: Kernel, stages: int) -> None:
        super().__init__(kernel)
        self.stages, self.users = stages, kernel.users()
        self.firsts = first_parts(kernel)
        self.slots: dict[Op, Value] = {}
        self.overlapping: set[Op] = set()
        self.leads: dict[Op, int] = {}
        """Of each ring's commit, and of the branch that holds its copies."""

    def rewrite(self, op: Op) -> Sequence[Value]:
        build = self.builder
        if op in self.slots:
            return [self.slots[op]]
        if _is_copy(op):
            first = self.firsts[op]
            buffer = (
                build.value("alloc", [], op.result.type, slots=1)
                if first is op
                else self[first.result]
            )
            self.start(op, buffer)
            build.op("commit_copies")
            return [buffer]
        if op.kind == "stack" and op.operands[0].op and _is_copy(op.operands[0].op):
            return self.operands(op)[:1]
        if op in self.overlapping:
            return self.copy(op, overlaps=True)
        if op.kind != "for" or self.stages == 1:
            return self.copy(op)
        dependences = Dependences(op)
        early, products = _early_copies(op, dependences), dependences.accumulations(self.users)
        late = {
            self.firsts[each] for each in dependences.ops if _is_copy(each) and each not in early
        }
        early = [each for each in early if self.firsts[each] not in late]
        # A product that is still running when the next trip starts holds on to one more slot.
        has_room = not late and self.stages > 1 + bool(early)
        self.overlapping.update(products if has_room else ())
        lead = self.stages - 1 - bool(products and has_room)
        return self.with_ring(op, early, lead) if early else self.copy(op)

    def start(self, fetch: Op, buffer: Value) -> None:
        details = {name: value for name, value in fetch.attributes.items() if name != "tma"}
        self.builder.location = fetch.location
        self.builder.op(COPY_FOR[fetch.kind], [*self.operands(fetch), buffer], **details)

    def with_ring(self, loop: Op, fetches: list[Op], lead: int) -> Sequence[Value]:
        build, (body,) = self.builder, loop.regions
        allocations = {}
        for fetch in filter(has_own_buffer, fetches):
            build.location = fetch.location
            allocations[fetch] = build.value("alloc", [], fetch.result.type, slots=self.stages)
        # With a remainder of the index in its place, LLVM would give each address a counter.
        previous, last = Value(TileType(i32), name="previous"), Constant(self.stages - 1, i32)
        with build.region(*map(self.argument, body.arguments), previous) as region:
            following = build.elementwise("add", previous, 1)
            slot = build.elementwise(
                "select", build.elementwise("eq", previous, last), 0, following
            )
            # One barrier shows this trip's tiles to all, and frees the slot that is filled next.
            build.op("wait_copies", list(allocations.values()), pending=lead - 1)
            build.op("barrier")
            for fetch in fetches:
                allocation = allocations[self.firsts[fetch]]
                self.slots[fetch] = build.value("slot", [allocation, slot], allocation.type)
            yielded = self.inline(body)
            with build.region() as copies:
                for fetch in fetches:
                    self.start(fetch, self.slots[fetch])
            self.leads[build.op("if", [Constant(True, boolean)], regions=[copies, Region()])] = lead
            self.leads[build.op("commit_copies")] = lead
            build.finish([*yielded, slot])
        build.location, operands = loop.location, [*self.operands(loop), last]
        return build.op("for", operands, [v.type for v in operands[3:]], [region]).results[:-1]
