"""Remarks on tiles that are too large for where they are held."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...codegen import program
from ...codegen.advice import Miss, Remark, Remedy
from ...codegen.schedule import pressure
from ...codegen.schedule.layout.clusters import largest_for_one_block
from ...codegen.targets import REGISTER_FILE
from ...codegen.toolchain import Assembly
from ...ir.ops.tiles import is_asynchronous
from ..code import Code, typed
from ..estimates import ACCESS, WORTH_A_REMARK, Estimates, tensor_core_cycles
from .journalled import CLUSTER_SHARE

LARGE_SPILL = 128
"""Bytes that get a remark wherever they spill."""


def short_of_registers(code: Code, estimates: Estimates, assembly: Assembly) -> Iterator[Remark]:
    if spilled := assembly.spilled_bytes:
        # ptxas does not say where. Of the places that are about the fullest, blame the busiest.
        live = {op: n for op, n in pressure.live_registers(code.kernel).items() if op.location}
        least = 0.9 * max(live.values())
        full = (op for op in code.around if live.get(op, -1) >= least)
        op = max(full, key=lambda op: (estimates.runs[op], live[op]))
        reason = f"{spilled:,} bytes spill, and tiles take about {live[op]} registers here"
        # Past this many threads, more of them only share out the same registers.
        has_more = 2 * program.block_threads(code.kernel) * pressure.MOST_REGISTERS <= REGISTER_FILE
        remedies = Remedy.SMALLER_TILES, *[Remedy.MORE_WARPS] * has_more
        share = estimates.share(op, code.warps * 2 * ACCESS * spilled / 4)
        share = max(share, WORTH_A_REMARK * (spilled >= LARGE_SPILL))
        yield Remark(op.location, Miss.NO_SPILLS, reason, remedies, share)
    if assembly.serialises_wgmma:
        products = list(filter(is_asynchronous, code.around))
        reason = "ptxas waits after each one, since registers ran short or were touched in between"
        share = sum(estimates.share(op, tensor_core_cycles(op)) for op in products)
        location = max(products, key=lambda op: math.prod(op.result.shape)).location
        yield Remark(location, Miss.OVERLAPPING_WGMMAS, reason, (Remedy.SMALLER_TILES,), share)


def crowded_block(code: Code) -> Iterator[Remark]:
    """A tile that is no larger than a product's own is where it should be."""
    tiles = [value for op in code.around for value in op.results if value.is_tile]
    tile = max(tiles, key=lambda value: math.prod(value.shape), default=None)
    products = code.kernel.find("mma")
    sizes = [op["k"] * side for op in products for side in op.result.shape]
    sizes += [math.prod(op.result.shape) for op in products]
    if not tile or math.prod(tile.shape) <= max([largest_for_one_block(code.kernel), *sizes]):
        return
    remedies: tuple[Remedy, ...] = (Remedy.SMALLER_TILES,)
    if not code.target.has_clusters:
        reason = f"{code.target.name} has no clusters"
    elif products:
        reason, remedies = "a kernel with a product gets none", (Remedy.PRODUCT_APART, *remedies)
    elif code.options.num_warps:
        reason, remedies = "num_warps asks for just that", (Remedy.UNSET_WARPS,)
    else:
        return
    reason = f"one block holds {typed(tile)}, since {reason}"
    location = tile.op.location if tile.op else None
    yield Remark(location, Miss.CLUSTER, reason, remedies, CLUSTER_SHARE)
