"""Turns the fetches that TMA cannot take into `cp.async` copies, some trips ahead in loops.

A target without `cp.async` has one stage, and its copies are plain loads and stores.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.core import Constant, Kernel, Op, Region, Value, number_of, slice_of
from ....ir.dtypes import i32, i64, u64
from ....ir.ops.control import Loop, ends_early
from ....ir.ops.effects import Effect
from ....ir.ops.kinds import KINDS
from ....ir.rewrite import Rewriter
from ....ir.types import TileType
from ...journal import remark
from ..context import PassContext


def pipeline_copies(kernel: Kernel, context: PassContext) -> Kernel:
    """Turns the fetches that are not TMA's into copies, some trips ahead in loops."""
    return _Copier(kernel, context.stages.in_loops).run()


def _is_copy(op: Op) -> bool:
    return op.kind == "fetch" and not op["tma"]


def _address_ops(loop: Op, fetch: Op) -> list[Op] | None:
    """The ops of the loop's body that place `fetch`, if they can run for a later trip."""
    (body,) = loop.regions
    inputs = slice_of(fetch.operands)
    ops = [op for op in body.ops if not inputs.isdisjoint(op.results)]
    repeatable = all(
        (
            KINDS[op.kind].effect is Effect.PURE
            or op.kind == "view"
            or op.attributes.get("read_only")
        )
        and not op.regions
        and not op.result.is_tile
        for op in ops
    )
    return ops if repeatable and inputs.isdisjoint(Loop.of(loop).carries) else None


def _early_copies(loop: Op) -> dict[Op, list[Op]]:
    """The loop's copies that can start some trips ahead, each with the ops that place it."""
    early = {}
    for fetch in filter(_is_copy, loop.regions[0].ops):
        # A loop that breaks would leave copies in flight.
        if ends_early(loop) or not number_of(Loop.of(loop).step):
            reason = "the loop may break, or its step is not a constant"
            remark(fetch.location, "loading ahead", reason, "loop over a plain range")
        elif (ops := _address_ops(loop, fetch)) is None:
            reason = "the tile's place depends on a carried value, a branch or a tile"
            remark(fetch.location, "loading ahead", reason, "work it out from the loop's index")
        else:
            early[fetch] = ops
    return early


class _Copier(Rewriter):
    def __init__(self, kernel: Kernel, stages: int) -> None:
        super().__init__(kernel)
        self.stages = stages
        self.ahead: dict[Op, Value] = {}
        """For each fetch that a loop runs ahead: the slot that holds this trip's tile."""

    def rewrite(self, op: Op) -> Sequence[Value]:
        build = self.builder
        if op in self.ahead:
            return [self.ahead[op]]
        if _is_copy(op):
            allocation = build.value("alloc", [], op.result.type, slots=1)
            self.start(op, allocation)
            build.op("commit_copies")
            return [allocation]
        if op.kind == "for" and self.stages > 1 and (early := _early_copies(op)):
            return self.pipelined(op, early)
        return self.copy(op)

    def start(self, fetch: Op, buffer: Value) -> None:
        details = {name: value for name, value in fetch.attributes.items() if name != "tma"}
        self.builder.location = fetch.location
        self.builder.op("copy_async", [*self.operands(fetch), buffer], **details)

    def pipelined(self, loop: Op, fetches: dict[Op, list[Op]]) -> Sequence[Value]:
        build, (body,), stages = self.builder, loop.regions, self.stages
        calculate, (start, stop, step, *first) = build.elementwise, self.operands(loop)
        allocations = {}
        for fetch in fetches:
            build.location = fetch.location
            allocations[fetch] = build.value("alloc", [], fetch.result.type, slots=stages)

        def start_trip(index: Value, trips_ahead: int, slot: Value) -> None:
            later = calculate("add", build.cast(index, i64), trips_ahead * number_of(step))
            ends = later, build.cast(stop, i64)
            is_trip = calculate("lt", *(ends if number_of(step) > 0 else ends[::-1]))
            if index.dtype is i64:  # `later` may have wrapped, but the distance cannot.
                low, high = (index, stop) if number_of(step) > 0 else (stop, index)
                distance = build.cast(calculate("sub", high, low), u64)
                ahead = min(trips_ahead * abs(number_of(step)), u64.limits[1])
                is_trip = calculate(
                    "and", calculate("lt", low, high), calculate("lt", ahead, distance)
                )
            with build.region() as copies:
                self.copies[body.arguments[0]] = build.cast(later, index.dtype)
                for fetch, addresses in fetches.items():
                    self.visit(addresses)
                    allocation = allocations[fetch]
                    self.start(fetch, build.value("slot", [allocation, slot], allocation.type))
            build.op("if", [is_trip], regions=[copies, Region()])
            build.op("commit_copies")

        for trip in range(stages - 1):
            start_trip(start, trip, Constant(trip, i32))
        slot = Value(TileType(i32), name="slot")
        with build.region(*map(self.argument, body.arguments), slot) as region:
            # One barrier shows this trip's tile to all, and frees the last trip's slot.
            build.op("wait_copies", list(allocations.values()), pending=stages - 2)
            build.op("barrier")
            index, is_first = region.arguments[0], calculate("eq", slot, 0)
            start_trip(
                index,
                stages - 1,
                calculate("select", is_first, stages - 1, calculate("sub", slot, 1)),
            )
            self.copies[body.arguments[0]] = index
            for fetch, allocation in allocations.items():
                self.ahead[fetch] = build.value("slot", [allocation, slot], allocation.type)
            yielded, is_last = self.inline(body), calculate("eq", slot, stages - 1)
            build.finish([*yielded, calculate("select", is_last, 0, calculate("add", slot, 1))])
        build.location = loop.location
        operands = [start, stop, step, *first, Constant(0, i32)]
        return build.op("for", operands, [v.type for v in operands[3:]], [region]).results[:-1]
