"""Overlaps the vector work between a loop's two asynchronous products with the second.

When the last product of a trip only adds to its own carry, nothing waits for it. It is issued one
trip late, right behind the next trip's first, and runs while the warps work on that one's
result. The first trip has no late product, and the last one's is issued after the loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ....ir.core import Kernel, Op, Region, Value, number_of
from ....ir.ops.control import Loop, ends_early
from ....ir.ops.effects import Effect
from ....ir.ops.kinds import KINDS
from ....ir.ops.tiles import Product, is_asynchronous
from ....ir.rewrite import Rewriter
from ....ir.types import RingType
from ...journal import remark
from ..context import PassContext


def rotate_products(kernel: Kernel, context: PassContext) -> Kernel:
    """Issues a loop's last asynchronous product one trip late, under the vector work."""
    return _Rotator(kernel).run() if kernel.find("warp_specialise") else kernel


class _Trip(NamedTuple):
    """A loop's body, in the parts that move."""

    early: list[Op]
    """Up to the first product."""
    first_wait: Op
    middle: list[Op]
    feeding: list[Op]
    """What makes the last product's register operands, which must not change while it runs."""
    issue: list[Op]
    """The last product, after the wait for its buffers."""
    last_wait: Op
    releases: list[Op]
    carry: int


def _split(loop: Op, users: dict[Value, list[Op]]) -> _Trip | None:
    (body,) = loop.regions
    products = [op for op in body.ops if is_asynchronous(op)]
    if len(products) < 2 or ends_early(loop) or number_of(Loop.of(loop).step) != 1:
        return None
    first_wait, last_wait = (users[op.result][0] for op in (products[0], products[-1]))
    if last_wait.kind != "wait_mma" or users.get(last_wait.result) != body.ops[-1:]:
        return None
    last, carry = products[-1], body.yielded.index(last_wait.result)

    issue, releases = {last}, []
    for buffer in (operand for operand in last.operands if not operand.is_tile):
        if buffer.op not in body.ops:
            continue
        if buffer.op is None or buffer.op.kind != "slot" or users[buffer] != [last]:
            return None
        acquire = buffer.op.operands[1].made_by("acquire")
        if acquire is None or (ring := acquire.operands[0]).type == RingType(1):
            return None
        issue |= {buffer.op, acquire}
        releases += [op for op in body.ops if op.kind == "release" and op.operands == [ring]]

    finishing, source, user = set(), Product.of(last).left, last
    while (
        (op := source.made_by("cast", "fill_edge")) and op in body.ops and users[source] == [user]
    ):
        finishing.add(op)
        source, user = op.operands[0], op
    feeding, tainted = [], {Loop.of(loop).carries[carry]}
    for op in body.ops:
        reads_carry = any(not tainted.isdisjoint(inner.operands) for inner in op.walk())
        if op is not last and (reads_carry or op in finishing):
            if KINDS[op.kind].effect is not Effect.PURE or op.kind == "mma" or op.regions:
                return None
            feeding.append(op)
            tainted.update(op.results)
    moved = {*feeding, *issue, *releases, last_wait, body.ops[-1]}
    staying = [op for op in body.ops if op not in moved]
    cut = staying.index(first_wait)
    in_order = [op for op in body.ops if op in issue]
    releases = list(dict.fromkeys(releases))
    return _Trip(
        staying[:cut], first_wait, staying[cut + 1 :], feeding, in_order, last_wait, releases, carry
    )


def _report(op: Op) -> None:
    body = op.regions[0].ops if op.kind == "for" else []
    last = next((each for each in reversed(body) if each.kind == "mma"), None)
    if last and is_asynchronous(last) and Product.of(last).left.is_tile:
        reason = (
            "its sum or its factor has another use in the loop, or its buffer has one slot, or the"
            " loop breaks, has a step, or has no other product"
        )
        remedy = "end a plain loop with `acc = tile.mma(p, tile, acc * factor)`"
        remark(last.location, "running this product under the next trip's work", reason, remedy)


class _Rotator(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.users = kernel.users()

    def rewrite(self, op: Op) -> Sequence[Value]:
        trip = _split(op, self.users) if op.kind == "for" else None
        if trip is None:
            _report(op)
            return self.copy(op)
        build, (start, stop, step, *first) = self.builder, self.operands(op)
        with build.region() as some_trips:
            state = self.trip(op, trip, start, first, is_first=True)
            arguments = [Value(value.type, name=value.name) for value in (start, *state)]
            with build.region(*arguments) as body:
                build.finish(self.trip(op, trip, arguments[0], arguments[1:], is_first=False))
            build.location = op.location
            operands = [build.elementwise("add", start, step), stop, step, *state]
            results = build.op("for", operands, [value.type for value in state], [body]).results
            self.issue(trip, results)
            self.visit([trip.last_wait, *trip.releases])
            results = results[: len(first)]
            results[trip.carry] = self[trip.last_wait.result]
            build.finish(results)
        with build.region() as no_trips:
            build.finish(first)
        build.location = op.location
        has_trips, types = build.elementwise("lt", start, stop), [value.type for value in first]
        return build.op("if", [has_trips], types, [some_trips, no_trips]).results

    def issue(self, trip: _Trip, state: Sequence[Value]) -> None:
        """The state holds the accumulator in its carry's place, and any left operand at its end."""
        left, _, accumulator = trip.issue[-1].operands
        outside = {value: self[value] for value in (left, accumulator)}
        self.copies[accumulator] = state[trip.carry]
        if left.is_tile:
            self.copies[left] = state[-1]
        self.visit(trip.issue)
        self.copies.update(outside)

    def trip(
        self, loop: Op, trip: _Trip, index: Value, state: Sequence[Value], is_first: bool
    ) -> list[Value]:
        body: Region = loop.regions[0]
        self.copies.update(zip(body.arguments, [index, *state]))
        self.visit(trip.early)
        if not is_first:
            self.issue(trip, state)
        (finished,) = self.copy(trip.first_wait, pending=int(not is_first))
        self.copies[trip.first_wait.result] = finished
        self.visit(trip.middle)
        if not is_first:
            self.visit([trip.last_wait, *trip.releases])
            self.copies[Loop.of(loop).carries[trip.carry]] = self[trip.last_wait.result]
        self.visit(trip.feeding)
        left, _, accumulator = trip.issue[-1].operands
        state = [self[value] for value in body.yielded]
        state[trip.carry] = self[accumulator]
        return [*state, self[left]] if left.is_tile else state
