"""Says in a line how an op of the scheduled IR is carried out, going by its own instructions."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from ..codegen.buffers import alloc_behind
from ..codegen.exchange import EXCHANGES
from ..ir.core import Kernel, Op, Region, Value
from ..ir.ops.arrays import array_name
from ..ir.types import ArrayType, SharedType
from .listings import Listing, short
from .ptx import access_bytes, opcodes
from .resources import counted

_VERBS = {"tma_load": "load", "copy_async": "load", "copy_gathered": "gather", "tma_store": "store"}


def notes(kernel: Kernel, ptx: Listing) -> dict[Op, str]:
    """For the ops that decide a kernel's speed, in program order."""
    instructions: dict[Op | None, list[str]] = collections.defaultdict(list)
    for line, owner in ptx:
        instructions[owner] += opcodes(line)
    # The loop that makes a block persistent is none of the author's.
    outside = -1 if kernel.attributes.get("grid") == "persistent" else 0
    users = kernel.users()
    return {
        op: text
        for op, depth in _with_depths(kernel.body, outside)
        if (text := _note(op, instructions[op], depth > 0, users))
    }


def _with_depths(region: Region, depth: int) -> Iterator[tuple[Op, int]]:
    for op in region.ops:
        yield op, depth
        for inner in op.regions:
            yield from _with_depths(inner, depth + (op.kind == "for"))


def _typed(value: Value) -> str:
    return f"{value.dtype}{list(value.shape) or ''}"


def _note(
    op: Op, instructions: list[str], in_loop: bool, users: dict[Value, list[Op]]
) -> str | None:
    uses_shared = any(".shared" in name for name in instructions)
    if op.kind == "item":
        name = op.operands[0].name
        return f"choose an array of {name}: reads its address, shape and strides from a table"
    if op.kind == "mma":
        return _product(op, instructions)
    if op.operands and isinstance(op.operands[0].type, ArrayType):
        return _access(op, instructions, in_loop)
    if op.kind in ("reduce", "scan"):
        shuffles = sum(name.startswith(("shfl", "redux")) for name in instructions)
        steps = ["within threads", *[counted(shuffles, "shuffle")] * bool(shuffles)]
        partners = "a cluster's blocks" if op.attributes.get("across_cluster") else "warps"
        steps += [f"across {partners} in shared memory"] * uses_shared
        return f"{op.kind} {_typed(op.operands[0])}: {', then '.join(steps)}"
    each_trip = ", in every trip of the loop" * in_loop
    if op.kind == "shared_store":
        moved = _typed(op.operands[1])
        return f"operand {moved}: copied from registers to shared memory{each_trip}"
    if op.kind == "relayout" or (op.kind in EXCHANGES and uses_shared):
        # A relayout stands where its tile is made, which may be far from what needs it.
        cause = users.get(op.result, [op])[0] if op.kind == "relayout" else op
        where = f" at {short(cause.location)}" if cause.location else ""
        how = f"through shared memory{each_trip}" if uses_shared else "in registers"
        return f"relayout {_typed(op.result)} for the {cause.kind}{where}: {how}"
    return None


def _product(op: Op, instructions: list[str]) -> str:
    (rows, columns), k = op.result.shape[-2:], op["k"]
    kinds = collections.Counter(
        name.replace("async.sync", "async").replace(".aligned", "")
        for name in instructions
        if name.startswith(("wgmma.mma_async", "mma."))
    )
    how = ", ".join(f"{count} x {name}" for name, count in kinds.items())
    return f"mma {rows}x{columns}x{k}: {how or 'plain multiply-adds, not tensor cores'}"


def _access(op: Op, instructions: list[str], in_loop: bool) -> str | None:
    names = [name for name in instructions if ".global" in name]
    if not names:
        return None
    buffer = next((v for v in op.operands if isinstance(v.type, SharedType)), None)
    tiles = [value for value in (*op.results, *op.operands) if value.is_tile]
    moved = op.operands[-1] if op.kind == "scatter" else next(iter(tiles), buffer)
    moved = buffer if op.kind == "copy_gathered" else moved
    array = op.operands[0]
    what = f"{_typed(moved)} of " if moved is not None and moved.shape else "an element of "

    if any(".bulk" in name for name in names):
        how = "TMA" + ", multicast to the cluster" * any("multicast" in name for name in names)
    elif "warp_buffers" in op.attributes:
        how = "16 bytes at a time, realigned through shared memory"
    elif any(name.startswith("cp.async") for name in names):
        how = f"cp.async, {op['vector'] * array.dtype.itemsize} bytes at a time"
    else:
        widths = sorted({access_bytes(name) for name in names})
        count = widths[-1] // array.dtype.itemsize
        how = f"vectors of {count}" if count > 1 else "single elements"
        how += f", {counted(widths[-1], 'byte')} at a time"
        if "shift" in op.attributes and count > 1:
            how += f", shifted by {counted(op['shift'], 'element')}"
        elif len(widths) > 1:
            how += "; narrower where an edge cuts one"
    if buffer is not None and _VERBS.get(op.kind) != "store":
        stages = alloc_behind(buffer)["slots"]
        how += f", {stages} stages" if stages > 1 else ", 1 stage" * in_loop
    return f"{_VERBS.get(op.kind, op.kind)} {what}{array_name(array)}: {how}"
