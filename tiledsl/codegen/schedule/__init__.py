"""Scheduling: decides who holds each element, where operands wait, and who loads them."""

from __future__ import annotations

from ...errors import CompileError
from ...ir.core import Kernel
from ...ir.facts import Facts, Survey
from ...ir.verifier import verify
from .. import program
from ..journal import after
from ..targets import Options, Target
from .arena import allocate, describe_usage
from .barriers import insert_barriers
from .clusters import open_mailbox, spread_over_cluster
from .copies import pipeline_copies
from .depth import choices_of_depth
from .grid import flatten_grid
from .layout_assignment import assign_layouts
from .missed_products import report_crowded_rings, report_depth, report_engines
from .operands import share_operands
from .pairs import pair_blocks
from .peeling import peel_edges
from .prefetch import prefetch_loads
from .realignment import realign
from .roles import split_roles
from .rotation import rotate_products
from .specialise import specialise
from .stagger import stagger_late_loads
from .stores import store_by_tma
from .strips import store_in_strips
from .warps import choose_warps


def schedule(survey: Survey, facts: Facts, target: Target, options: Options) -> Kernel:
    kernel = after("specialise", specialise(survey, facts))
    kernel = after("choose_warps", choose_warps(kernel, target, options))
    report_engines(kernel, target, options)
    pipelined = _pipeline(kernel, facts, target, options, is_frugal=False)
    if not _fits(pipelined, target):
        report_crowded_rings(pipelined)
        pipelined = _pipeline(kernel, facts, target, options, is_frugal=True)
    if pipelined.attributes["shared_bytes"] > target.shared_bytes:
        raise CompileError(*describe_usage(pipelined, target))
    kernel = after("realign", realign(after("pipeline", pipelined), target))
    kernel = open_mailbox(insert_barriers(kernel, facts.aliases))
    kernel.attributes["target"] = target.name
    verify(kernel)
    return after("insert_barriers", kernel)


def _fits(kernel: Kernel, target: Target) -> bool:
    has_room = kernel.attributes["shared_bytes"] <= target.shared_bytes
    return bool(has_room and program.parameter_bytes(kernel) <= program.MAX_PARAMETER_BYTES)


def _pipeline(
    kernel: Kernel, facts: Facts, target: Target, options: Options, is_frugal: bool
) -> Kernel:
    """The deepest pipeline that fits shared memory, or else the shallowest.

    A frugal one has no producer, whose rings last for the whole kernel. Nor does it give each warp
    a stretch of a row, which sends whole tiles through shared memory to reduce their columns.
    """
    kernel = after("share_operands", share_operands(kernel, has_producer=not is_frugal))
    spread = spread_over_cluster(kernel, target, options)
    kernel = after("assign_layouts", spread or assign_layouts(kernel, may_stretch=not is_frugal))
    if target.is_hopper:
        kernel = after("store_by_tma", store_by_tma(kernel))
    kernel = after("prefetch_loads", prefetch_loads(kernel, target, has_producer=not is_frugal))
    kernel = after("store_in_strips", store_in_strips(kernel))
    kernel = after("pair_blocks", pair_blocks(kernel, facts))
    uses_tma = any(op["tma"] for op in kernel.find("fetch"))
    if not uses_tma and not facts.small_grid:
        kernel = after("flatten_grid", flatten_grid(kernel))

    for stages, block_stages in choices_of_depth(kernel, target, options):
        pipelined = split_roles(pipeline_copies(kernel, stages), stages, block_stages)
        pipelined = peel_edges(rotate_products(stagger_late_loads(pipelined, stages)))
        if allocate(pipelined) <= target.shared_bytes:
            report_depth(kernel, stages, target, options)
            break
    return pipelined
