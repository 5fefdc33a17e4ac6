"""Scheduling: decides who holds each element, where operands wait, and who loads them."""

from __future__ import annotations

from dataclasses import replace

from ...errors import CompileError
from ...ir.core import Kernel
from ...ir.ops.tiles import scales_of
from ...ir.verifier import verify
from .. import program, tensors
from ..engines import ENGINES
from ..facts import FactAnalysis, Facts
from ..journal import after
from ..targets import Options, Target
from . import remarks
from .context import PassContext, Strategy
from .memory.allocation import describe_usage
from .memory.synchronisation import synchronise
from .passes import PASSES, Pass
from .pipeline.loads import pipeline_loads
from .pipeline.stages import stage_counts
from .splitting import split_products
from .warps import oversized_tile


def schedule(analysis: FactAnalysis, facts: Facts, target: Target, options: Options) -> Kernel:
    """The last strategy fits whatever the facts are, so they never decide what compiles."""
    context = PassContext(target, options, (analysis, facts))
    kernel = _run(analysis.kernel, context, stop=split_products)
    for strategy in [Strategy.PIECEWISE] if oversized_tile(kernel) else Strategy:
        if strategy is Strategy.PIECEWISE and any(map(scales_of, kernel.find("mma"))):
            return schedule(analysis, facts, replace(target, scaled_engines=()), options)
        attempt = _deepest_pipeline(kernel, replace(context, strategy=strategy))
        if any(op["columns"] > tensors.COLUMNS for op in attempt.find("open_tensor_memory")):
            remarks.report_crowded_tensor_memory(attempt)
            slower = tuple(name for name in target.engines if not ENGINES[name].uses_tensor_memory)
            return schedule(analysis, facts, replace(target, engines=slower), options)
        if _fits(attempt, target):
            verify(scheduled := _run(attempt, context, start=synchronise))
            return scheduled
        if strategy is Strategy.FAST:
            remarks.report_crowded_rings(attempt)
        else:
            remarks.report_overflow(attempt, target)
    raise CompileError(*describe_usage(attempt, target))


def _run(
    kernel: Kernel, context: PassContext, start: Pass = PASSES[0], stop: Pass | None = None
) -> Kernel:
    for each in PASSES[PASSES.index(start) : PASSES.index(stop) if stop else None]:
        kernel = after(each.__name__, each(kernel, context))
    return kernel


def _deepest_pipeline(kernel: Kernel, context: PassContext) -> Kernel:
    """Of those that fit shared memory, or else the shallowest."""
    kernel = _run(kernel, context, split_products, pipeline_loads)
    for stages in stage_counts(kernel, context):
        pipelined = _run(kernel, replace(context, stages=stages), pipeline_loads, synchronise)
        if pipelined.attributes["shared_bytes"] <= context.target.shared_bytes:
            break
    return pipelined


def _fits(kernel: Kernel, target: Target) -> bool:
    has_too_many_maps = (
        program.tensor_maps(kernel)
        and program.parameter_bytes(kernel) > program.MAX_PARAMETER_BYTES
    )
    return not has_too_many_maps and kernel.attributes["shared_bytes"] <= target.shared_bytes
