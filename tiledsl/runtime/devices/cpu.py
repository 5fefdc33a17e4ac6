"""The `cpu` device: the tile IR, run by the NumPy interpreter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...codegen.targets import DEFAULT_TARGET, Target
from ...ir.core import Op
from ...ir.interpreter import interpret
from ..launch.arguments import ArrayArgument
from ..launch.calls import Call
from . import named
from .inline_ptx import run_inline_ptx


class Interpreter:
    def __init__(self, target: Target) -> None:
        self.target = target

    def plan(self, call: Call) -> None:
        call.grid()

    def launch(self, call: Call) -> None:
        arguments = [a.on_host if isinstance(a, ArrayArgument) else a for a in call.arguments]
        interpret(call.variants.traced.kernel, arguments, call.grid(), _run_ptx)


def _run_ptx(op: Op, operands: Sequence[Any]) -> Any:
    return run_inline_ptx(op, operands, named("sim", DEFAULT_TARGET, 0))
