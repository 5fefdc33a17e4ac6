"""Tells `explain()` which fast paths a kernel misses, and what would allow them.

This reads what the passes decided. A pass whose reasons leave no trace reports them itself.
"""

from __future__ import annotations

import math

from ...ir.core import Kernel, Op
from ...ir.ops.arrays import array_name
from ...ir.ops.indexed import INDEXED
from ...ir.ops.memory import ACCESSES, accessed_tile
from ...ir.ops.scheduled import FETCHES
from ..access_facts import VECTOR_BYTES
from ..journal import remark
from ..targets import Options, Target
from .memory.allocation import describe_usage

_WORTH_A_REMARK = 512
"""Elements of a tile."""
_ALIGN = "pad rows to a multiple of 16 bytes, and start views on such a boundary"


def report_slow_factor(product: Op, load: Op | None, side: int) -> None:
    """A factor goes through registers into shared memory. `load` is where it comes from, as is."""
    missed = "copying straight to shared memory"
    if load is None:
        reason = f"the {('left', 'right')[side]} factor is computed, or gathered in scraps"
        remedy = "tensor cores take a 16-bit left factor from registers; load any other as it is"
        remark(product.location, missed, reason, remedy)
        return
    array = array_name(load.operands[0])
    if not load["read_only"]:
        reason, remedy = f"the kernel also writes {array}", "read the factor from another array"
    elif load["contiguous"] is None:
        reason = f"neither axis of the tile of {array} has a stride of 1"
        remedy = f"make {array} contiguous"
    elif load["vector"] * load.result.dtype.itemsize < 4:
        reason, remedy = f"the rows of {array} are not aligned to 4 bytes", _ALIGN
    elif load.result.dtype is not product.operands[side].dtype and not load["boxed"]:
        reason = f"only TMA can round to tf32 on the way, and it cannot take {array}'s tile whole"
        remedy = f"do not slice {array}, and {_ALIGN}"
    else:
        reason = "tensor cores transpose only 16-bit elements"
        remedy = f"store {array} with the summed axis contiguous"
    remark(load.location, missed, reason, remedy)


def report_no_tma(load: Op, k: int, padded_k: int) -> None:
    array = array_name(load.operands[0])
    if k != padded_k:
        reason = f"the summed axis of {k} is padded to {padded_k}"
        remedy = f"use tiles of {array} that are {padded_k} deep"
    elif load["vector"] * load.result.dtype.itemsize < 16:
        reason, remedy = f"the rows of {array}'s tile are not aligned to 16 bytes", _ALIGN
    elif load.operands[0].op is not None:
        reason = "TMA takes only a parameter's own strides, and this view has others, or is chosen"
        remedy = f"pass the view of {array} as an argument, and narrow it only by plain slices"
    else:
        reason = (
            "TMA needs an array of rank 5 or less with no zero stride, and slices that either run"
            " to its end or keep rows of 128 bytes whole"
        )
        remedy = (
            f"leave the contiguous axis of {array} unsliced, with tiles a multiple of 128 bytes"
            " wide"
        )
    remark(load.location, "TMA", reason, remedy)


def report_crowded_rings(kernel: Kernel) -> None:
    reason = "all the loads' buffers do not fit in shared memory at once, or there are too many"
    remedy = "use smaller tiles, or one loop in place of several"
    for load in kernel.find("tma_load")[:1]:
        remark(load.location, "TMA", reason, remedy)


def report_overflow(kernel: Kernel, target: Target) -> None:
    needed, location = kernel.attributes["shared_bytes"], describe_usage(kernel, target)[1]
    reason = f"that needs {needed} bytes, and {target.name} has {target.shared_bytes}"
    if needed <= target.shared_bytes:
        reason = "a launch has no room for the descriptions that TMA needs of so many arrays"
    remark(location, "passing whole tiles through shared memory", reason, "use smaller tiles")


def report_stages(kernel: Kernel, stages: int, target: Target, options: Options) -> None:
    inner = [op for op in kernel.find(*FETCHES) if op not in kernel.body.ops]
    if inner and not target.has_async_copies:
        if (options.stages or 1) > 1:
            reason = f"{target.name} has no asynchronous copies"
            remark(inner[0].location, "more stages", reason, "leave stages unset")
    elif inner and stages < (options.stages or 2):
        reason = f"only {stages} of them fit in {target.shared_bytes} bytes of shared memory"
        remark(inner[0].location, "more stages", reason, "use smaller tiles")


def report_narrow_accesses(kernel: Kernel) -> None:
    for op in kernel.find(*ACCESSES):
        if accessed_tile(op).is_tile and op.attributes.keys().isdisjoint(["warp_buffers", "shift"]):
            _remark_if_narrow(op)


def _remark_if_narrow(op: Op) -> None:
    tile, axis = accessed_tile(op), op["contiguous"]
    width = op["vector"] * tile.dtype.itemsize
    if op.kind == "atomic" or width == VECTOR_BYTES or math.prod(tile.shape) < _WORTH_A_REMARK:
        return
    if op.kind in INDEXED:
        reason = "its indices are not known to count up through aligned runs that are masked alike"
        remedy = "load or store whole tiles, or add `tile.iota` to a multiple of the run's length"
    elif axis is None:
        reason = "no axis of the tile has a stride of 1"
        remedy = "make the array contiguous along one of the tile's long axes"
    else:
        reason = (
            f"its runs along axis {axis} are only known to start on, and be masked in, multiples"
            f" of {width} bytes"
        )
        remedy = "make the address, strides, origin and tile's size multiples of 16 bytes"
    remark(op.location, f"a {op.kind} in 16-byte vectors", reason, remedy)
