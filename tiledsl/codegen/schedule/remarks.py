"""The longer reasons that scheduling gives `explain()`, for what leaves no trace in the code."""

from __future__ import annotations

import functools

from ...ir.core import Kernel, Op
from ...ir.ops.arrays import array_name
from ...ir.types import without_units
from .. import tensors
from ..access_facts import MAX_BOX_RANK, VECTOR_BYTES
from ..advice import Miss, Remedy
from ..journal import remark
from ..program import MAX_BOX_SIDE
from ..targets import Target
from .memory.allocation import describe_usage


def report_no_tma(load: Op, k: int, padded_k: int) -> None:
    array, name = load.operands[0], array_name(load.operands[0])
    report = functools.partial(remark, load.location, Miss.TMA)
    if k != padded_k:
        report(f"the summed axis of {k} is padded to {padded_k}", Remedy.WHOLE_DEPTH)
    elif load["vector"] * load.result.dtype.itemsize < VECTOR_BYTES:
        return  # The copy's own width shows that.
    elif array.op is not None:
        reason = f"it takes only an argument's own strides, and this view of {name} has others"
        report(reason, Remedy.PASS_VIEW)
    elif array.rank > MAX_BOX_RANK:
        report(f"{name} has more than {MAX_BOX_RANK} axes")
    elif load["boxed"]:
        report(f"a side of the tile is longer than {MAX_BOX_SIDE}")
    else:
        reason = f"a slice may end inside {name}, an index may be negative, or a stride is 0"
        # Only a matrix can be sent row by row.
        report(reason, *[Remedy.WHOLE_ROWS] * (len(without_units(load.result.shape)) == 2))


def report_crowded_rings(kernel: Kernel) -> None:
    reason = "all the loads' buffers do not fit in shared memory at once, or there are too many"
    for load in kernel.find("tma_load")[:1]:
        remark(load.location, Miss.PRODUCER, reason, Remedy.SMALLER_TILES)


def report_crowded_tensor_memory(kernel: Kernel) -> None:
    reason = f"the kernel's products need more than the {tensors.COLUMNS} columns of tensor memory"
    for location in dict.fromkeys(op.location for op in kernel.find("mma")):
        remark(location, Miss.TCGEN05, reason, Remedy.SMALLER_TILES)


def report_overflow(kernel: Kernel, target: Target) -> None:
    needed, location = kernel.attributes["shared_bytes"], describe_usage(kernel, target)[1]
    reason = f"that needs {needed} bytes, and {target.name} has {target.shared_bytes}"
    if needed <= target.shared_bytes:
        reason = "a launch has no room for the descriptions that TMA needs of so many arrays"
    remark(location, Miss.WHOLE_TILES, reason, Remedy.SMALLER_TILES)
