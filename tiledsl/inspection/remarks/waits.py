"""Remarks on what each trip of a loop waits for: loads that are not ahead, and products."""

from __future__ import annotations

from collections.abc import Iterator

from ...codegen.access_facts import VECTOR_BYTES
from ...codegen.advice import Cause, Miss, Remark, Remedy
from ...codegen.buffers import slot_bytes, type_of
from ...codegen.schedule import pressure
from ...codegen.schedule.pipeline.dependences import Dependences
from ...codegen.schedule.pipeline.expansion import can_expand
from ...codegen.schedule.pipeline.loads import MOST_BESIDE_PRODUCTS, MOST_REGISTERS_AHEAD
from ...ir.core import Op
from ...ir.ops.arrays import array_name
from ...ir.ops.control import Loop, ends_early
from ...ir.ops.memory import READS
from ...ir.ops.tiles import Product, is_asynchronous
from ...ir.types import SharedType
from ..code import Code, buffer_of
from ..estimates import Estimates, tensor_core_cycles


def loads_not_ahead(code: Code, estimates: Estimates) -> Iterator[Remark]:
    for loop in code.loops:
        for op in (late := code.late_loads(loop)):
            cause = _why_not_ahead(op, loop, code) or _no_registers(loop, code)
            reason = f"each trip waits for {array_name(op.operands[0])}"
            reason, remedies = (f"{reason}, since {cause[0]}", cause[1]) if cause else (reason, ())
            share = estimates.share(op, estimates.wait / len(late))  # They wait together.
            yield Remark(op.location, Miss.AHEAD, reason, remedies, share)


def _why_not_ahead(op: Op, loop: Op, code: Code) -> Cause | None:
    holder = (*code.around[op], op)[code.around[op].index(loop) + 1]
    if not op.attributes.get("read_only", True):
        return "the kernel may also write that memory", (Remedy.OTHER_ARRAY,)
    if not can_expand(loop):
        reason = "may end early" if ends_early(loop) else "has a step that is not a constant"
        return f"the loop {reason}", (Remedy.PLAIN_RANGE,)
    if holder is not op:
        return "the load is under an `if`", (Remedy.LOAD_BEFORE_BRANCH,)
    # A copy's buffer would be a slot of a ring, so only the rest has to be known early.
    place = [value for value in op.operands if not isinstance(value.type, SharedType)]
    if Dependences(loop).feeders(Op(op.kind, place)) is None:
        reason = "its place depends on what the loop carries, sums or writes"
        return reason, (Remedy.PLACE_FROM_INDEX,)
    if code.options.stages == 1:
        return "stages is 1", (Remedy.UNSET_STAGES,)
    if op.kind in READS and any(each.kind == "assert" for each in loop.walk()):
        return "an assert may be what keeps the next trip's inside", (Remedy.ASSERT_OUTSIDE,)
    if "warp_buffers" in op.attributes:
        is_aligned = op["vector"] * op.result.dtype.itemsize == VECTOR_BYTES
        return "its rows are realigned in shared memory", () if is_aligned else (Remedy.ALIGN_ROWS,)
    return None


def _no_registers(loop: Op, code: Code) -> Cause | None:
    needed = sum(pressure.registers(op.result) for op in loop.walk() if op.kind in READS)
    if needed > MOST_BESIDE_PRODUCTS and any(map(is_asynchronous, loop.walk())):
        return f"beside wgmma only {MOST_BESIDE_PRODUCTS} registers of loads run ahead", ()
    if needed <= min(pressure.spare_registers(code.kernel, loop), MOST_REGISTERS_AHEAD):
        return None
    reason = f"a thread cannot spare {needed} registers for the next trip's loads"
    return reason, (Remedy.SMALLER_TILES,)


def copies_not_ahead(code: Code, estimates: Estimates) -> Iterator[Remark]:
    target, asked = code.target, code.options.stages
    for loop in code.loops:
        late = [op for op in code.copies(loop) if code.slots(op) < max(asked or 0, 2)]
        one_more = sum(slot_bytes(type_of(buffer_of(op))) for op in late)
        is_full = code.kernel.attributes["shared_bytes"] + one_more > target.shared_bytes
        for op in late:
            slots, array = code.slots(op), array_name(op.operands[0])
            share = estimates.share(op, estimates.wait / len(late) / slots)
            if not target.has_async_copies:
                if (asked or 1) > 1:
                    reason = f"{target.name} has no asynchronous copies"
                    yield Remark(op.location, Miss.STAGES, reason, (Remedy.UNSET_STAGES,), share)
            elif slots == 1 and (cause := _why_one_slot(op, loop, code)):
                reason = f"each trip waits for {array}, since {cause[0]}"
                yield Remark(op.location, Miss.AHEAD, reason, cause[1], share)
            elif is_full and not code.kernel.attributes.get("piecewise"):
                reason = f"{target.shared_bytes:,} bytes of shared memory have room for {slots}"
                yield Remark(late[0].location, Miss.STAGES, reason, (Remedy.SMALLER_TILES,), share)


def _why_one_slot(op: Op, loop: Op, code: Code) -> Cause | None:
    """A producer runs ahead in any loop."""
    if op not in code.producer:
        return _why_not_ahead(op, loop, code)
    return ("stages is 1", (Remedy.UNSET_STAGES,)) if code.options.stages == 1 else None


def products_not_rotated(code: Code, estimates: Estimates) -> Iterator[Remark]:
    """A rotated product takes its left factor from the trip before."""
    for op in code.loops if code.producer else ():
        loop = Loop.of(op)
        products = list(filter(is_asynchronous, loop.body.ops))
        if len(products) < 2:
            continue
        left, _, _ = Product.of(last := products[-1])
        wait = code.users[last.result][0]
        is_carried = wait.kind == "wait_mma" and wait.results[0] in loop.body.yielded
        if not (is_carried and left.is_tile and left.op in loop.body.ops):
            continue
        if not can_expand(op):
            reason = "the loop may end early" if ends_early(op) else "the loop's step may vary"
            remedy = Remedy.PLAIN_RANGE
        elif len(code.users[wait.results[0]]) > 1:
            reason, remedy = "the same trip goes on to use its sum", Remedy.SUM_AFTER_LOOP
        else:
            continue
        share = estimates.share(last, tensor_core_cycles(last))
        yield Remark(last.location, Miss.ROTATION, reason, (remedy,), share)
