"""Overlaps the vector work between a loop's two asynchronous products with the second.

When the last product of a trip only adds to its own carry, nothing waits for it. It is issued one
trip late, right behind the next trip's first, and runs while the warps work on that one's
result. The first trip has no late product, and the last one's is issued after the loop.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ....ir.core import Kernel, Op, Value
from ....ir.ops.control import Loop
from ....ir.ops.effects import Effect
from ....ir.ops.kinds import KINDS
from ....ir.ops.tiles import Product, is_asynchronous
from ....ir.types import RingType
from ..context import PassContext
from .expansion import Expander, Schedule, Step, can_expand


def rotate_products(kernel: Kernel, context: PassContext) -> Kernel:
    """Issues a loop's last asynchronous product one trip late, under the vector work."""
    if not kernel.find("warp_specialise"):
        return kernel
    users, schedules = kernel.users(), {}
    for loop in kernel.find("for"):
        if schedule := _schedule(loop, users):
            schedules[loop] = schedule
    return _Rotator(kernel, schedules).run()


def _schedule(loop: Op, users: dict[Value, list[Op]]) -> Schedule | None:
    (body,) = loop.regions
    products = [op for op in body.ops if is_asynchronous(op)]
    if len(products) < 2 or not can_expand(loop):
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
        if any(users[slot.result] != [last] for slot in users[acquire.result]):
            return None
        issue |= {buffer.op, acquire}
        releases += [op for op in body.ops if op.kind == "release" and op.operands == [ring]]

    # What makes the last product's register operands must wait until the one before is done.
    finishing, source, user = set(), Product.of(last).left, last
    while (
        (op := source.made_by("cast", "fill_edge")) and op in body.ops and users[source] == [user]
    ):
        finishing.add(op)
        source, user = op.operands[0], op
    feeding, tainted = [], {Loop.of(loop).carries[carry]}
    for op in body.ops:
        if op is not last and (op.reads(tainted) or op in finishing):
            if KINDS[op.kind].effect is not Effect.PURE or op.kind == "mma" or op.regions:
                return None
            feeding.append(op)
            tainted.update(op.results)
    moved = {*feeding, *issue, *releases, last_wait, body.ops[-1]}
    staying = [op for op in body.ops if op not in moved]
    cut = staying.index(first_wait)
    late = [*(op for op in body.ops if op in issue), last_wait, *releases]
    order = [*staying[:cut], *late[: len(issue)], *staying[cut:], *late[len(issue) :], *feeding]
    return {op: -(op in late) for op in order}


class _Rotator(Expander):
    def __init__(self, kernel: Kernel, schedules: Mapping[Op, Schedule]) -> None:
        super().__init__(kernel, schedules)
        self.first_waits = {
            next(op for op in schedule if op.kind == "wait_mma") for schedule in schedules.values()
        }

    def run_op(self, op: Op, step: Step) -> Sequence[Value]:
        if op in self.first_waits and step.has_late_ops:
            return self.copy(op, pending=1)
        return self.rewrite(op)
