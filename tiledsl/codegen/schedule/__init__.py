"""Scheduling: decides who holds each element, where operands wait, and who loads them."""

from __future__ import annotations

from enum import Enum, auto

from ...errors import CompileError
from ...ir.core import Kernel
from ...ir.facts import Facts, Survey
from ...ir.verifier import verify
from .. import program
from ..journal import after
from ..targets import Options, Target
from .grid import flatten_grid
from .layout.assignment import assign_layouts
from .layout.clusters import open_cluster_reduction, spread_over_cluster
from .memory.allocation import allocate, describe_usage
from .memory.synchronisation import insert_barriers
from .memory.warp_buffers import realign
from .pipeline.copies import pipeline_copies
from .pipeline.multicast import multicast_loads
from .pipeline.operands import share_operands
from .pipeline.peeling import peel_edges
from .pipeline.prefetch import prefetch_loads
from .pipeline.rotation import rotate_products
from .pipeline.stages import stage_counts
from .pipeline.stagger import stagger_late_loads
from .pipeline.subtiling import subtile_epilogue
from .pipeline.tma_stores import store_by_tma
from .pipeline.warp_specialisation import specialise_warps
from .remarks import report_crowded_rings, report_engines, report_overflow, report_stages
from .specialise import specialise
from .splitting import split_products
from .warps import choose_warps, oversized_tile


class _Plan(Enum):
    """Ways to schedule a kernel, from the fastest to the smallest."""

    FAST = auto()
    FRUGAL = auto()
    """No producer, whose rings last for the whole kernel. Nor does each warp get a stretch of a
    row, which sends whole tiles through shared memory to reduce their columns."""
    PIECEWISE = auto()
    """Only one op has shared memory at a time, and a bounded amount, however large its tiles."""


def schedule(survey: Survey, facts: Facts, target: Target, options: Options) -> Kernel:
    kernel = after("specialise", specialise(survey, facts))
    kernel = after("choose_warps", choose_warps(kernel, target, options))
    report_engines(kernel, target, options)
    pipelined = _fastest_that_fits(kernel, facts, target, options)
    kernel = after("realign", realign(after("pipeline", pipelined), target))
    kernel = open_cluster_reduction(insert_barriers(kernel, facts.aliases))
    kernel.attributes["target"] = target.name
    verify(kernel)
    return after("insert_barriers", kernel)


def _fastest_that_fits(kernel: Kernel, facts: Facts, target: Target, options: Options) -> Kernel:
    """The last plan fits whatever the facts are, so they never decide whether a kernel compiles."""
    for plan in () if oversized_tile(kernel) else (_Plan.FAST, _Plan.FRUGAL):
        pipelined = _pipeline(kernel, facts, target, options, plan)
        if _fits(pipelined, target):
            return pipelined
        if plan is _Plan.FAST:
            report_crowded_rings(pipelined)
        else:
            report_overflow(pipelined, target)
    split = after("split_products", split_products(kernel, target))
    if tile := oversized_tile(split):
        raise CompileError(
            f"a tile of shape {tile.shape} is too large for {kernel.attributes['warps']} warps;"
            " raise num_warps, or loop over smaller tiles",
            tile.op.location if tile.op else None,
        )
    pipelined = _pipeline(split, facts, target, options, _Plan.PIECEWISE)
    if pipelined.attributes["shared_bytes"] > target.shared_bytes:
        raise CompileError(*describe_usage(pipelined, target))
    pipelined.attributes["piecewise"] = True
    return pipelined


def _fits(kernel: Kernel, target: Target) -> bool:
    if (
        program.tensor_maps(kernel)
        and program.parameter_bytes(kernel) > program.MAX_PARAMETER_BYTES
    ):
        return False
    return bool(kernel.attributes["shared_bytes"] <= target.shared_bytes)


def _pipeline(
    kernel: Kernel, facts: Facts, target: Target, options: Options, plan: _Plan
) -> Kernel:
    """The deepest pipeline that fits shared memory, or else the shallowest."""
    is_fast, is_piecewise = plan is _Plan.FAST, plan is _Plan.PIECEWISE
    kernel = share_operands(kernel, has_producer=is_fast, stores_early=not is_piecewise)
    spread = spread_over_cluster(after("share_operands", kernel), target, options)
    kernel = spread or assign_layouts(kernel, may_stretch=is_fast, limits_trades=is_piecewise)
    kernel = after("assign_layouts", kernel)
    if target.is_hopper and not is_piecewise:
        kernel = after("store_by_tma", store_by_tma(kernel))
    if not is_piecewise:
        kernel = after("prefetch_loads", prefetch_loads(kernel, target, has_producer=is_fast))
    kernel = after("subtile_epilogue", subtile_epilogue(kernel))
    kernel = after("multicast_loads", multicast_loads(kernel, facts))
    uses_tma = any(op["tma"] for op in kernel.find("fetch"))
    if not uses_tma and not facts.small_grid:
        kernel = after("flatten_grid", flatten_grid(kernel))

    for stages, block_stages in stage_counts(kernel, target, options):
        pipelined = specialise_warps(pipeline_copies(kernel, stages), stages, block_stages)
        pipelined = peel_edges(rotate_products(stagger_late_loads(pipelined, stages)))
        if allocate(pipelined) <= target.shared_bytes:
            report_stages(kernel, stages, target, options)
            break
    return pipelined
