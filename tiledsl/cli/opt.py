"""`tiledsl opt`."""

from __future__ import annotations

import argparse
from dataclasses import replace

from ..codegen.schedule.context import PassContext, Strategy
from ..codegen.schedule.passes import PASSES
from ..codegen.schedule.pipeline.stages import stage_counts
from ..codegen.targets import Options, find_target
from ..errors import CompileError
from ..ir import Kernel, parse
from ..ir.ops.scheduled import FETCHES
from ..ir.text.legacy import modernise
from ..ir.verifier import verify
from ..runtime import settings
from .ir_files import read_text
from .terminal import UsageError, print_code, print_table
from .values import read_options

_PASSES = {each.__name__: each for each in PASSES}


def opt_command(request: argparse.Namespace) -> None:
    if request.list:
        return print_table({name: each.__doc__ for name, each in _PASSES.items()})
    if not request.file:
        raise UsageError("give a file of IR, or --list")
    if unknown := [name for name in request.passes if name not in _PASSES]:
        raise UsageError(f"there is no pass `{unknown[0]}`; choose from {', '.join(_PASSES)}")
    kernel = parse(read_text(request.file), request.file)
    modernise(kernel)
    target = request.target or kernel.attributes.get("target") or settings.default_target()
    options = Options(**read_options(request.option))
    context = PassContext(find_target(target), options, strategy=Strategy(request.strategy))
    if "target" in kernel.attributes:
        kernel.attributes["target"] = target
    for name in request.passes:
        kernel = _run(name, kernel, context)
    print_code(str(kernel), "ir")


def _run(name: str, kernel: Kernel, context: PassContext) -> Kernel:
    try:
        stages = stage_counts(kernel, context)[0]
        if context.options.stages and not kernel.find(*FETCHES):  # The pipeline is built already.
            stages = stages._replace(in_loops=context.options.stages)
        kernel = _PASSES[name](kernel, replace(context, stages=stages))
    except (LookupError, AssertionError, ValueError, TypeError) as error:
        raise CompileError(
            f"`{name}` failed with {error!r}. It takes IR as the passes before it leave it;"
            " `tiledsl opt --list` gives their order"
        ) from None
    verify(kernel)
    return kernel
