"""Finds the syntax tree of a Python function."""

from __future__ import annotations

import ast
import functools
import linecache
import textwrap
import types
from dataclasses import dataclass

from ..errors import CompileError, Location

Definition = ast.FunctionDef | ast.Lambda


@dataclass(frozen=True)
class Source:
    file: str
    lines: tuple[str, ...]
    definition: Definition

    @property
    def name(self) -> str:
        return getattr(self.definition, "name", "<lambda>")

    @property
    def text(self) -> str:
        lines = self.lines[_first_line(self.definition) - 1 : self.definition.end_lineno]
        return textwrap.dedent("".join(lines)).rstrip() + "\n"

    def locate(self, node: ast.stmt | ast.expr | ast.arg, caller: Location | None) -> Location:
        whole_line = len(self.lines[node.lineno - 1].rstrip().encode())
        end = node.end_col_offset if node.end_lineno == node.lineno else whole_line
        return Location(self.file, node.lineno, node.col_offset, end or 0, self.name, caller)


def read_lines(function: types.FunctionType) -> tuple[str, ...]:
    """The text of the function's file as it is now, which an edit could make stale later."""
    file = function.__code__.co_filename
    linecache.checkcache(file)
    lines = linecache.getlines(file, function.__globals__)
    # Python 3.13 keeps what was typed at the prompt, or after -c, under the code object.
    if not lines and hasattr(linecache, "_getlines_from_code"):
        lines = linecache._getlines_from_code(function.__code__)
    return tuple(lines)


def find_source(function: types.FunctionType, lines: tuple[str, ...] | None = None) -> Source:
    code = function.__code__
    lines = read_lines(function) if lines is None else lines
    candidates = _definitions(lines).get((code.co_name, code.co_firstlineno), [])
    if len(candidates) > 1:
        candidates = [node for node in candidates if _made(node, code)][-1:]
    if not candidates:
        raise CompileError(
            f"cannot find the source of `{code.co_name}` in {code.co_filename}. Define it with"
            " `def` in a file or a notebook cell, and restart Python if that file has changed"
        )
    return Source(code.co_filename, lines, candidates[0])


def _first_line(node: Definition) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


@functools.lru_cache(maxsize=64)
def _definitions(lines: tuple[str, ...]) -> dict[tuple[str, int], list[Definition]]:
    """Functions by name and first line, outer ones first."""
    try:
        tree = ast.parse("".join(lines).removeprefix("\ufeff"))
    except (SyntaxError, ValueError):
        return {}
    found: dict[tuple[str, int], list[Definition]] = {}
    for node in ast.walk(tree):
        if isinstance(node, Definition):
            key = getattr(node, "name", "<lambda>"), _first_line(node)
            found.setdefault(key, []).append(node)
    return found


def _made(node: Definition, code: types.CodeType) -> bool:
    """Tell lambdas on one line apart, by where their instructions come from."""
    body = node.body
    assert isinstance(body, ast.expr)
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    spans = [
        ((line or 0, column or 0), (end_line or 0, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if end_column
    ]
    return bool(spans) and all(start <= first and last <= end for first, last in spans)
