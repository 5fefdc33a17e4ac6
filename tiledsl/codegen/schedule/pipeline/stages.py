"""How far ahead loads may run, given the shared memory that their buffers take."""

from __future__ import annotations

from collections import Counter
from functools import reduce
from operator import or_

from ....ir.core import Kernel, Op, Value
from ....ir.ops.scheduled import FETCHES, has_own_buffer, is_produced
from ....ir.types import SharedType
from ... import buffers
from ..context import PassContext, Stages

DEFAULT_RING_STAGES = 6
DEFAULT_COPY_STAGES = 3


def passing_fetches(kernel: Kernel) -> set[Op]:
    """Those outside loops that are done with before the next loop starts, as a first trip's are
    when it is written apart. They can take a turn in a loop's ring."""
    passing, ahead, later = set[Op](), set[Value](), set[Value]()
    for op in reversed(kernel.body.ops):
        ahead.update(value for inner in op.walk() for value in inner.operands)
        later = set(ahead) if op.regions and op.kind != "reduce" else later
        if op.kind in FETCHES and op.result not in later and "part" not in op.attributes:
            passing.add(op)
    return passing


def stage_counts(kernel: Kernel, context: PassContext) -> list[Stages]:
    """Those to try, from the best to the smallest."""
    target, options = context.target, context.options
    has_producer = any(map(is_produced, kernel.find(*FETCHES)))
    fetches = [
        op for op in kernel.find(*FETCHES) if "late" not in op.attributes and has_own_buffer(op)
    ]
    most = options.stages or (DEFAULT_RING_STAGES if has_producer else DEFAULT_COPY_STAGES)
    outer = [op for op in fetches if op in kernel.body.ops]
    # Only a producer's buffers are sure to need all their slots at once.
    produced = set(filter(is_produced, fetches))
    once, *inner = (
        Counter(buffers.type_of(op.result) for op in region.ops if op in produced)
        for region in kernel.regions()
    )
    repeated = reduce(or_, inner, Counter[SharedType]())  # One loop may take over another's.
    if once and repeated:
        passing = (buffers.type_of(op.result) for op in passing_fetches(kernel))
        once -= Counter(each for each in passing if each in repeated)
    if not fetches or not target.has_async_copies:
        choices = [(1, 1)]
    elif len(outer) == len(fetches):
        choices = [(stages, stages) for stages in range(most, 0, -1)]
    elif produced.isdisjoint(outer):
        choices = [(stages, 1) for stages in range(most, 0, -1)]
    else:  # A second slot lets the next block's loads start while this one finishes.
        choices = [(stages, 2) for stages in range(most, 1, -1)] + [(min(most, 2), 1), (1, 1)]

    def least_bytes(choice: tuple[int, int]) -> int:
        return sum(
            slots * buffers.slot_bytes(each)
            for slots, types in zip(choice, (repeated, once))
            for each in types.elements()
        )

    fitting = [Stages(*each) for each in choices if least_bytes(each) <= target.shared_bytes]
    return fitting or [Stages(1, 1)]
