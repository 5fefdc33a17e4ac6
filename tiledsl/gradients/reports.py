"""`tile.CompiledGradient`: the kernels of a gradient, and how they came about."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ..autodiff.buffers import Purpose
from ..codegen.targets import find_target
from ..errors import Location
from ..ir.preamble import on_host
from ..runtime import settings
from ..runtime.arrays import Spec
from ..runtime.compile.compiled import Compiled
from .derivatives import Derivative
from .launchers import Launcher


class CompiledGradient:
    """Iterating gives every kernel, in the order of their launches."""

    def __init__(self, kernels: Sequence[Compiled], summary: str) -> None:
        self.forward = kernels[0]
        """The forward kernel, with a store of each value that it saves."""
        self.backward = tuple(kernels[1:])
        """The pullback's kernels."""
        self._summary = summary

    def __iter__(self) -> Iterator[Compiled]:
        return iter((self.forward, *self.backward))

    def __repr__(self) -> str:
        return f"<tile.CompiledGradient {', '.join(each.name for each in self)}>"

    def explain(self) -> str:
        """The rule that each loop got, what is saved and recomputed, and each kernel's report."""
        return "\n\n".join([self._summary, *(each.explain() for each in self)])


def compile_gradient(
    derivative: Derivative, operands: Sequence[Any], target: str | None
) -> CompiledGradient:
    kernels, sizes = list[Compiled](), derivative.geometries(operands)

    def compile_step(step: Launcher, arguments: list[Any]) -> None:
        call = step.kernel._prepare(step.kernel._definition.parameters, arguments, ())
        kernels.append(call.compiled(call.grid(), find_target(target or settings.default_target())))

    outputs = [derivative.values[place] for place in derivative.returned]
    cotangents = [Spec(sizes[v].shape, v.dtype) if v.dtype.is_float else None for v in outputs]
    saved = derivative.run_forward(operands, run=compile_step)
    derivative.run_backward(operands, saved, cotangents, compile_step)
    backward, _ = derivative.derive(sizes, cotangents)

    names = [derivative.values[place].name for place in derivative.wrt]
    lines = [f"The gradient of {kernels[0].name} by {', '.join(names)}"]
    lines += _section("Loops", [f"{_line(where)}{note}" for where, note in backward.notes.items()])
    kept = []
    for each in (*derivative.program.saved, *backward.workspaces):
        nbytes = math.prod(on_host(each.extents, sizes)) * each.array.dtype.itemsize
        kept.append(f"{_line(each.location)}{each.what}, is {each.purpose.value}: {nbytes:,} bytes")
    read = [f"`{v.name}`" for v in derivative.values if v in derivative.program.read]
    sources = [
        *read,
        *["what is saved"] * any(w.purpose is Purpose.SAVED for w in derivative.program.saved),
    ]
    rest = "All else that it needs" if kept else "Nothing is saved. What it needs"
    lines += _section(
        "Memory", [*kept, f"{rest} is recomputed from {', '.join(sources) or 'sizes alone'}"]
    )
    purposes = zip(kernels[1:], backward.kernels)
    written = {*backward.gradients.values(), *(each.array for each in backward.workspaces)}
    steps = []
    for compiled, kernel in purposes:
        stores = (op.operands[0] for op in kernel.find("store", "begin_sum", "atomic"))
        targets = dict.fromkeys(each.name for each in stores if each in written)
        steps.append(f"{compiled.name} writes {', '.join(targets)}")
    return CompiledGradient(kernels, "\n".join(lines + _section("Backward kernels", steps)))


def _line(location: Location | None) -> str:
    return f"{location.file.rpartition('/')[2]}:{location.line}  " if location else ""


def _section(title: str, lines: Sequence[str]) -> list[str]:
    return ["", title, *(f"  {line}" for line in lines)] if lines else []
