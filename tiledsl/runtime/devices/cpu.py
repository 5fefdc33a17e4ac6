"""The `cpu` device: the tile IR, run by the NumPy interpreter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...codegen.targets import DEFAULT_TARGET, Target
from ...ir.core import Op
from ...ir.interpreter import interpret
from ...ir.ops.lists import ArrayList
from ..arrays.memory import host_memory_from
from ..launch.arguments import ArrayArgument
from ..launch.array_lists import ListArgument
from ..launch.calls import Call
from . import named
from .inline_ptx import run_inline_ptx


class Interpreter:
    def __init__(self, target: Target) -> None:
        self.target = target

    def prepare(self, call: Call) -> None:
        call.grid()

    def launch(self, call: Call) -> None:
        call.check_offsets()
        arguments = list(map(_on_host, call.arguments))
        traced = call.variants.traced
        kernel = traced.probed() if traced.probed else traced.kernel
        interpret(kernel, arguments, call.grid(), _run_ptx, host_memory_from)


def _on_host(argument: Any) -> Any:
    if isinstance(argument, ListArgument):
        arrays = [np.atleast_1d(member.on_host) for member in argument.members]
        return ArrayList(argument.geometry.shape, arrays)
    return argument.on_host if isinstance(argument, ArrayArgument) else argument


def _run_ptx(op: Op, operands: Sequence[Any]) -> Any:
    return run_inline_ptx(op, operands, named("sim", DEFAULT_TARGET, 0))
