"""Tells `explain()` which fast paths a kernel's matrix products miss, and what would allow them.

This reads what the passes decided. A pass whose reasons leave no trace reports them itself.
"""

from __future__ import annotations

from ...ir.core import Kernel, Op
from ...ir.memory_ops import parameter_behind
from ..journal import remark
from ..targets import Options, Target
from .memory.allocation import describe_usage

_ALIGN = "pad rows to a multiple of 16 bytes, and start views on such a boundary"


def report_engines(kernel: Kernel, target: Target, options: Options) -> None:
    for op in kernel.find("mma"):
        (rows, k), columns = op.operands[0].shape, op.result.shape[1]
        dtype = op.operands[0].dtype
        if op["engine"] == "fma" and dtype.name == "f32":
            remedy = (
                f"cast the factors to {'tile.tf32, tile.bf16 or ' * target.has_wide_mma}tile.f16"
            )
            remark(op.location, "tensor cores", "f32 factors are multiplied as true f32", remedy)
        elif dtype.name in ("bf16", "tf32") and not target.has_wide_mma:
            reason = f"those of {target.name} do not take {dtype}"
            remark(op.location, "tensor cores", reason, "use f16 factors")
        elif op["engine"] == "fma":
            reason = f"they take no {rows}x{columns}x{k} product of {dtype} in {op.result.dtype}"
            remedy = "use tiles of 16x16x8 or more, of 8 or 16 bits, and sum in f32 or i32"
            remark(op.location, "tensor cores", reason, remedy)
        elif op["engine"] == "mma_sync" and target.is_hopper and rows <= 32:
            reason = f"the product has {rows} rows, and wgmma works on 64"
            remark(op.location, "wgmma", reason, "use taller tiles, or transpose the product")
        elif op["engine"] == "mma_sync" and target.is_hopper:
            reason = f"num_warps is {options.num_warps}"
            remark(op.location, "wgmma", reason, "leave it unset, or give 4, 8, 12 or 16")


def report_slow_factor(product: Op, load: Op | None, side: int) -> None:
    """A factor goes through registers into shared memory. `load` is where it comes from, as is."""
    missed = "copying straight to shared memory"
    if load is None:
        reason = f"the {('left', 'right')[side]} factor is computed, or gathered"
        remedy = "tensor cores take a 16-bit left factor from registers; load any other as it is"
        remark(product.location, missed, reason, remedy)
        return
    array = parameter_behind(load.operands[0]).name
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
    array = parameter_behind(load.operands[0]).name
    if k != padded_k:
        reason = f"the summed axis of {k} is padded to {padded_k}"
        remedy = f"use tiles of {array} that are {padded_k} deep"
    elif load["vector"] * load.result.dtype.itemsize < 16:
        reason, remedy = f"the rows of {array}'s tile are not aligned to 16 bytes", _ALIGN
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
    inner = [op for op in kernel.find("fetch") if op not in kernel.body.ops]
    if inner and not target.has_async_copies:
        if (options.stages or 1) > 1:
            reason = f"{target.name} has no asynchronous copies"
            remark(inner[0].location, "more stages", reason, "leave stages unset")
    elif inner and stages < (options.stages or 2):
        reason = f"only {stages} of them fit in {target.shared_bytes} bytes of shared memory"
        remark(inner[0].location, "more stages", reason, "use smaller tiles")
