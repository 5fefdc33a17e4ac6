"""Remarks on atomics that reach global memory one by one, or in every trip."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...codegen.advice import Cause, Miss, Remark, Remedy
from ...codegen.tallies import LEAST_TALLIED, has_shared_atomic
from ...ir.core import Op, Value, slice_of
from ...ir.ops.arrays import array_name
from ...ir.ops.indexed import Indexing
from ...ir.ops.memory import READS
from ..code import Code
from ..estimates import Estimates


def atomics(code: Code, estimates: Estimates) -> Iterator[Remark]:
    tallied = {op.location for op in code.kernel.find("tally")}
    for op in code.kernel.find("atomic"):
        share, operation = estimates.share(op, estimates.issue(op)), op["operation"]
        if operation in ("exchange", "cas") or op.location in tallied:
            continue
        if code.count(op, ".cas"):
            reason = (
                f"{code.target.name} has no atomic {operation} of {op.result.dtype}, so each is a"
                " loop of compare-and-swap"
            )
            yield Remark(op.location, Miss.NATIVE_ATOMICS, reason, (Remedy.NATIVE_DTYPE,), share)
        elif cause := _why_many(op, code):
            reason = f"updates of {array_name(op.operands[0])} go to global memory {cause[0]}"
            yield Remark(op.location, Miss.FEWER_ATOMICS, reason, cause[1], share)


def _why_many(op: Op, code: Code) -> Cause | None:
    array, _, indices, _ = Indexing.of(op)
    loop, sources = code.loop_of(op), slice_of([index for index in indices if index.is_tile])
    # A tile that a loop carries is a load that runs ahead.
    is_scattered = any(v.is_tile and (v.made_by(*READS) or not v.op) for v in sources)
    is_large = math.prod(op.result.shape) >= LEAST_TALLIED
    if op.result in code.users:
        reason = "one by one, and are waited for, since their old values are used"
        return (reason, (Remedy.DROP_OLD_VALUES,)) if is_large and is_scattered else None
    if loop and _is_invariant([array, *indices], loop):
        return "in every trip, to the same places", (Remedy.UPDATE_AFTER_LOOP,)
    if not (is_scattered and is_large):
        return ("in every trip", () if is_scattered else (Remedy.OWN_OUTPUT,)) if loop else None
    if code.kernel.find("mma"):
        reason = "one by one, since a kernel with a product tallies nothing in shared memory"
        return reason, (Remedy.PRODUCT_APART,)
    if has_shared_atomic(op):  # The array is too large to tally.
        return None
    reason = f"one by one, since a block cannot tally this {op['operation']} of {array.dtype}"
    return reason, (Remedy.NATIVE_DTYPE,)


def _is_invariant(values: list[Value], loop: Op) -> bool:
    """Indices are made where they are used, so being made in the loop does not tell."""
    holders = (op for op in loop.walk() if op.regions)
    own = {v for op in holders for region in op.regions for v in (*region.arguments, *op.results)}
    return own.isdisjoint(slice_of(values))
