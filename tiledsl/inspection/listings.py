"""Ties the lines of each stage's text to the ops, and to the Python, that they came from."""

from __future__ import annotations

import ast
import dataclasses
import linecache
import textwrap
from collections.abc import Iterable
from pathlib import PurePath
from typing import NamedTuple

from ..codegen.driver import Compilation
from ..codegen.emit import emit_llvm
from ..codegen.toolchain import to_ptx
from ..errors import Location
from ..ir import parse
from ..ir.core import Kernel, Op
from .ptx import located_lines

Listing = list[tuple[str, Op | None]]


def _ops_by_line(kernel: Kernel, parsed: Kernel) -> dict[int, Op]:
    pairs = zip(kernel.body.walk(), parsed.body.walk(), strict=True)
    return {twin.location.line: op for op, twin in pairs if twin.location}


def ir_listing(kernel: Kernel) -> Listing:
    text = str(kernel)
    ops = _ops_by_line(kernel, parse(text))
    return [(line, ops.get(n)) for n, line in enumerate(text.split("\n")[:-1], 1)]


def ptx_listing(compiled: Compilation) -> Listing:
    """Ops read back from text are located in that text, so their `.loc`s name scheduled ops."""
    parsed = parse(compiled.scheduled_ir)
    options = dataclasses.replace(compiled.options, line_info=True)
    ptx = to_ptx(emit_llvm(parsed, compiled.target, options), compiled.target)
    ops = _ops_by_line(compiled.scheduled, parsed)
    return [(line, ops.get(origin)) for line, origin in located_lines(ptx)]


def short(location: Location) -> str:
    return f"{PurePath(location.file).name}:{location.line}"


def frames(location: Location | None) -> list[Location]:
    """The chain of inlined calls, from the kernel inwards."""
    return [*frames(location.caller), location] if location else []


class Excerpt(NamedTuple):
    """The text of one function, without its indentation."""

    file: str
    first: int
    text: str

    @property
    def lines(self) -> list[str]:
        return self.text.removesuffix("\n").split("\n")

    def holds(self, location: Location) -> bool:
        return location.file == self.file and 0 <= location.line - self.first < len(self.lines)


def excerpts(compiled: Compilation, locations: Iterable[Location | None]) -> list[Excerpt]:
    """The kernel, and then each inlined function that one of `locations` passes through."""
    found = _own_text(compiled)
    for frame in dict.fromkeys(frame for location in locations for frame in frames(location)):
        if not any(excerpt.holds(frame) for excerpt in found):
            found.append(_function_at(frame))
    return found


def _own_text(compiled: Compilation) -> list[Excerpt]:
    """As it was compiled, whatever has become of its file since."""
    if (definition := compiled.kernel.find("blocks")[0].location) is None:
        return []
    if not definition.function:  # The kernel was read from a file of IR.
        return [Excerpt(definition.file, 1, compiled.source)]
    starts = (line.lstrip().startswith("def ") for line in compiled.source.split("\n"))
    return [Excerpt(definition.file, definition.line - list(starts).index(True), compiled.source)]


def _function_at(frame: Location) -> Excerpt:
    lines = linecache.getlines(frame.file)
    try:
        nodes = list(ast.walk(ast.parse("".join(lines))))
    except (SyntaxError, ValueError):
        nodes = []
    spans = [
        (node.lineno, node.end_lineno or node.lineno)
        for node in nodes
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == frame.function
    ]
    around = (span for span in spans if span[0] <= frame.line <= span[1])
    first, last = max(around, default=(frame.line, frame.line))
    return Excerpt(frame.file, first, textwrap.dedent("".join(lines[first - 1 : last])))
