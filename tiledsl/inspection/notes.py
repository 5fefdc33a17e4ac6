"""Says in a line how an op of the scheduled IR is carried out, going by its own instructions."""

from __future__ import annotations

import collections

from ..codegen.dense import dense_run
from ..codegen.exchange import EXCHANGES
from ..ir.core import Op
from ..ir.ops.arrays import array_name
from ..ir.ops.memory import ACCESSES, READS, accessed_tile
from ..ir.types import ArrayType
from .code import COPIES, Code, moved_tile, shape_moved, typed
from .listings import short
from .resources import counted

_VERBS = {
    **dict.fromkeys(["tma_load", "copy_async", "produce_copy"], "load"),
    **dict.fromkeys(["copy_gathered", "produce_gathered"], "gather"),
    "tma_store": "store",
}


def notes(code: Code) -> dict[Op, str]:
    """For the ops that decide a kernel's speed, in program order."""
    found = {op: text for op in code.around if (text := _note(op, code))}
    # The steps that fill a pipeline are part of it.
    leads = {
        (op.location, found[op]): lead
        for op in found
        if op.kind in READS and (lead := code.lead(op))
    }
    for op, text in found.items():
        if lead := leads.get((op.location, text), 0):
            found[op] += f"; {counted(lead, 'trip')} ahead, in registers"
    for op in (op for loop in code.loops for op in code.late_loads(loop) if op in found):
        found[op] += "; each trip waits for it"
    return found


def _note(op: Op, code: Code) -> str | None:
    uses_shared = bool(code.count(op, ".shared"))
    if op.kind == "item":
        name = op.operands[0].name
        return f"choose an array of {name}: reads its address, shape and strides from a table"
    if op.kind == "mma":
        return _product(op, code.instructions[op])
    if op.kind == "tally":
        bins = op.result.shape[0]
        return f"tally {typed(op.operands[2])}: atomics on {bins:,} bins in shared memory first"
    if op.operands and isinstance(op.operands[0].type, ArrayType):
        return _access(op, code)
    in_warps = code.trades(op)
    if op.kind in ("reduce", "scan"):
        partners = "a cluster's blocks" if op.attributes.get("across_cluster") else "warps"
        across = [f"across {partners} in shared memory"] * uses_shared
        steps = ["within threads", *in_warps, *across]
        return f"{op.kind} {typed(op.operands[0])}: {', then '.join(steps)}"
    each_trip = ", in every trip of the loop" * bool(code.loop_of(op))
    if op.kind == "shared_store":
        moved = typed(op.operands[1])
        return f"operand {moved}: copied from registers to shared memory{each_trip}"
    if op.kind == "relayout" or (op.kind in EXCHANGES and (uses_shared or in_warps)):
        # A relayout stands where its tile is made, which may be far from what needs it.
        cause = code.users.get(op.result, [op])[0] if op.kind == "relayout" else op
        where = f" at {short(cause.location)}" if cause.location else ""
        how = "through shared memory" if uses_shared else "".join(in_warps)
        how = how + each_trip if how else "in registers"
        return f"relayout {typed(op.result)} for the {cause.kind}{where}: {how}"
    return None


def _product(op: Op, instructions: list[str]) -> str:
    (rows, columns), k = op.result.shape[-2:], op["k"]
    kinds = collections.Counter(
        name.replace("async.sync", "async").replace(".aligned", "")
        for name in instructions
        if name.startswith(("wgmma.mma_async", "tcgen05.mma", "mma."))
    )
    how = ", ".join(f"{count} x {name}" for name, count in kinds.items())
    how += ", by a warp that runs ahead" * ("delegated" in op.attributes)
    return f"mma {rows}x{columns}x{k}: {how or 'plain multiply-adds, not tensor cores'}"


def _access(op: Op, code: Code) -> str | None:
    if not code.count(op, ".global"):
        return None
    is_copy = op.kind in (*COPIES, "tma_load")
    shape, array = shape_moved(op), op.operands[0]
    what = f"{moved_tile(op).dtype}{list(shape)} of " if shape else "an element of "
    if code.count(op, ".bulk"):
        how = "TMA" + ", multicast to the cluster" * bool(code.count(op, "multicast"))
    elif "warp_buffers" in op.attributes:
        how = "16 bytes at a time, realigned through shared memory"
    elif code.count(op, "cp.async"):
        how = f"cp.async, {op['vector'] * array.dtype.itemsize} bytes at a time"
        how += ", by the producer" * (op in code.producer)
    else:
        how = _vectors(op, code)
    if op.kind == "atomic":
        if op["operation"] != "cas" and code.count(op, ".cas"):
            how += ", each by a loop of compare-and-swap"
        elif code.count(op, "red."):
            how += ", not waited for"
    if is_copy:
        stages, loop = code.slots(op), code.loop_of(op)
        is_each_trip = loop is not None and op in code.copies(loop)
        how += f", {stages} stages" if stages > 1 else ", 1 stage" * is_each_trip
    verb = "atomic" if "adds" in op.attributes else _VERBS.get(op.kind, op.kind)
    return f"{verb} {what}{array_name(array)}: {how}"


def _vectors(op: Op, code: Code) -> str:
    widths = sorted(set(code.widths(op)))
    count = widths[-1] // op.operands[0].dtype.itemsize
    how = f"vectors of {count}" if count > 1 else "single elements"
    how += f", {counted(widths[-1], 'byte')} at a time"
    if "shift" in op.attributes and count > op["vector"]:
        return f"{how}, shifted by {counted(op['shift'], 'element')}"
    if op.kind in ACCESSES and "dense" in op.attributes and dense_run(op, accessed_tile(op).layout):
        how += ", across its short rows"
    return how + "; narrower where an edge cuts one" * (len(widths) > 1)
