"""Runs a loop's loads some trips ahead: copies into a ring of buffers, and others into registers.

A copy leads by as many trips as its ring allows. A load into registers leads what needs it by one,
so a chain of loads, such as a page's number and then the page, has every link in flight.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.core import Kernel, Op, Value
from ....ir.ops.elementwise import ELEMENTWISE
from ....ir.ops.indexed import Indexing
from ....ir.ops.memory import READS, Access
from ....ir.ops.tiles import is_asynchronous
from ...realignment import warp_buffer_bytes
from ...scratch import bytes_needed
from ...targets import WARP
from .. import pressure
from ..context import PassContext, Strategy
from .copies import Copier
from .dependences import Dependences, is_speculable
from .expansion import Expander, Schedule, Step, can_expand, carried

MOST_REGISTERS_AHEAD = 48
MOST_BESIDE_PRODUCTS = 8
"""A larger load is better issued under its own trip's asynchronous product."""
LEAST_WORK = 96
"""In simple instructions for each trip. ptxas unrolls a lighter loop, which loads further ahead."""
_SIMPLE = {"add", "sub", "mul", "fma", "neg", "abs", "minimum", "maximum", "select", "cast"}


def pipeline_loads(kernel: Kernel, context: PassContext) -> Kernel:
    """Runs the loads of loops ahead, by `cp.async` or into registers. A producer's are left."""
    if not kernel.find("for", "mma"):
        return kernel
    copier = Copier(kernel, context.stages.in_loops)
    kernel, schedules = copier.run(), {}
    is_fast = context.strategy is Strategy.FAST and context.options.stages != 1
    for loop in filter(can_expand, kernel.find("for")):
        dependences = Dependences(loop)
        eager = _loads_that_can_lead(kernel, dependences) if is_fast else []
        is_overlapped = any(map(is_asynchronous, dependences.ops))
        most = MOST_BESIDE_PRODUCTS if is_overlapped else MOST_REGISTERS_AHEAD
        spare = min(pressure.spare_registers(kernel, loop), most) if eager else 0
        while True:
            schedule = _schedule(dependences, copier.leads, eager)
            if not eager or _registers_ahead(dependences, schedule) <= spare:
                break
            eager.remove(max(eager, key=lambda load: pressure.registers(load.result)))
        if any(schedule.values()):
            schedules[loop] = schedule
    return _Loader(kernel, schedules).run() if schedules else kernel


def _loads_that_can_lead(kernel: Kernel, dependences: Dependences) -> list[Op]:
    """Only an innermost loop's. An assert may be what keeps the next trip's inside its array."""
    if any(op.kind in ("for", "assert") for op in dependences.loop.body.walk()):
        return []
    if is_light(dependences):
        return []
    threads = WARP * kernel.attributes["warps"]
    fetches = (op for op in dependences.ops if op.attributes.get("tma"))
    producers = {op for fetch in fetches for op in dependences.feeders(fetch) or ()}
    return [
        op
        for op in dependences.ops
        if is_speculable(op) and op not in producers
        if not (op.result.is_tile and warp_buffer_bytes(op))
        if (feeders := dependences.feeders(op)) is not None
        if not any(bytes_needed(feeder, threads) for feeder in feeders)
    ]


def is_light(dependences: Dependences) -> bool:
    return sum(map(_work, dependences.ops)) < LEAST_WORK


def _work(op: Op) -> int:
    """Roughly, what a trip does with what it has loaded."""
    if op.kind in ("mma", "reduce", "scan"):
        return LEAST_WORK
    if op.kind not in ELEMENTWISE or not op.result.is_tile or not op.result.dtype.is_float:
        return 0
    return op.result.layout.register_count * (1 if op.kind in _SIMPLE else 8)


def _schedule(dependences: Dependences, copies: dict[Op, int], eager: list[Op]) -> Schedule:
    leads: dict[Op, int] = {}
    needed: dict[Value, int] = {}
    for op in reversed(dependences.ops):
        lead = max((needed.get(result, 0) for result in op.results), default=copies.get(op, 0))
        lead += op in eager
        needed |= {value: max(lead, needed.get(value, 0)) for value in dependences.inputs(op)}
        leads[op] = lead if op in copies or op.kind in READS else 0

    ops = dependences.ops
    loads = [op for op in ops if leads[op] and op not in copies]
    order = [op for op in ops if not leads[op]]
    # Copies start once the barrier has freed a slot, and after the products that they overlap.
    marks = (n for n, op in enumerate(order) if op.kind == "barrier" or "overlaps" in op.attributes)
    place = 1 + max(marks, default=0)
    order[place:place] = [op for op in ops if op in copies]
    return {op: leads[op] for op in loads + order}


def _registers_ahead(dependences: Dependences, schedule: Schedule) -> int:
    ahead = (value for value, _ in carried(dependences, schedule) if value in dependences.makers)
    return sum(map(pressure.registers, ahead))


class _Loader(Expander):
    """Keeps the ops that run ahead from touching memory for a trip that the loop does not have."""

    def run_op(self, op: Op, step: Step) -> Sequence[Value]:
        build, operands = self.builder, self.operands(op)
        if step.is_trip is None or not operands:
            return self.rewrite(op)
        if op.kind == "gather":
            operands[1] = build.elementwise("and", step.is_trip, self[Indexing.of(op).mask])
        elif op.kind == "if":  # It holds the copies.
            operands = [step.is_trip]
        else:
            rank = Access.of(op).array.rank
            operands[1 + rank] = build.elementwise("select", step.is_trip, operands[1 + rank], 0)
        return self.copy(op, operands)
