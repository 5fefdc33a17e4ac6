"""Finds the syntax tree of a Python function: that of the code which was imported.

A file may have been edited since. So a text counts only if it compiles to the function's bytecode.
"""

from __future__ import annotations
import __future__

import ast
import dis
import functools
import importlib.machinery
import inspect
import itertools
import linecache
import os
import re
import sys
import textwrap
import threading
import time
import types
import unicodedata
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import CompileError, Location

Definition = ast.FunctionDef | ast.Lambda
Lines = tuple[str, ...]

_IMPORTED_AT = time.time()
_VERSIONS: dict[str, dict[Lines, None]] = {}
"""Every text that each file has been seen to have, oldest first."""
_MUTING = threading.Lock()
"""Threads that left `catch_warnings` out of order would leave all warnings off."""
_POSTPONED = __future__.annotations.compiler_flag
_OPTIMISATION_LEVELS = dict.fromkeys((sys.flags.optimize, 0, 1, 2))
"""Bytecode may have been compiled with another -O than this process has."""


@dataclass(frozen=True)
class Source:
    file: str
    lines: Lines
    definition: Definition
    outer_names: frozenset[str]
    """The variables of the functions around the definition."""

    @property
    def name(self) -> str:
        return getattr(self.definition, "name", "<lambda>")

    @property
    def text(self) -> str:
        lines = self.lines[_first_line(self.definition) - 1 : self.definition.end_lineno]
        return textwrap.dedent("".join(lines)).rstrip() + "\n"

    def locate(self, node: ast.stmt | ast.expr | ast.arg, caller: Location | None) -> Location:
        end = node.end_col_offset
        if node.end_lineno != node.lineno:
            end = len(self.lines[node.lineno - 1].rstrip().encode())
        return Location(self.file, node.lineno, node.col_offset, end or 0, self.name, caller)


class _Candidate(NamedTuple):
    code: types.CodeType
    definition: Definition
    outer_names: frozenset[str]


def read_lines(function: types.FunctionType) -> Lines:
    """The text of the function's file as it is now. It is kept, in case the file is edited."""
    file = function.__code__.co_filename
    linecache.checkcache(file)
    lines = linecache.getlines(file, function.__globals__)
    # Python 3.13 keeps what was typed at the prompt, or after -c, under the code object.
    if not lines and hasattr(linecache, "_getlines_from_code"):
        lines = linecache._getlines_from_code(function.__code__)
    text = tuple(lines)
    _VERSIONS.setdefault(file, {})[text] = None
    return text


def find_source(function: types.FunctionType, lines: Lines | None = None) -> Source:
    """`lines` is the text to try first, if not today's."""
    code, file = function.__code__, function.__code__.co_filename
    first = read_lines(function) if lines is None else lines
    texts = first, *reversed(list(_VERSIONS.get(file, ())))
    for level, text in itertools.product(_OPTIMISATION_LEVELS, texts):
        for found in _candidates(text, code, level):
            if found.code == code or _instructions(found.code) == _instructions(code):
                return Source(file, text, found.definition, found.outer_names)
    candidates = _candidates(first, code, sys.flags.optimize)
    in_place = [c for c in candidates if c.code.co_firstlineno == code.co_firstlineno]
    if in_place and _was_rewritten(function, in_place[0].code):
        return Source(file, first, in_place[0].definition, in_place[0].outer_names)
    if first and _is_on_disk(file):
        raise CompileError(
            f"{file} does not have the `{code.co_name}` that was imported. If the file has been"
            " edited, reload its module or restart Python"
        )
    raise CompileError(
        f"cannot find the source of `{code.co_name}` in {file}. Define it with"
        " `def` in a file or a notebook cell, and restart Python if that file has changed"
    )


def _candidates(lines: Lines, code: types.CodeType, level: int) -> list[_Candidate]:
    """The functions with the name of `code`, starting with those at its place."""
    named = _functions(lines, code.co_flags & _POSTPONED, level, code.co_name)
    on_line = [each for each in named if each.code.co_firstlineno == code.co_firstlineno]
    if len(on_line) > 1:
        on_line.sort(key=lambda each: not _made(each.definition, code))
    return on_line + [each for each in named if each.code.co_firstlineno != code.co_firstlineno]


def _first_line(node: ast.stmt | ast.Lambda) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


@functools.lru_cache(maxsize=64)
def _statements(lines: Lines) -> list[tuple[ast.stmt, str]]:
    """Those at the top level, each with its text in the form that Python gives to names."""
    tree = ast.parse("".join(lines).removeprefix("\ufeff"))
    texts = ("".join(lines[_first_line(each) - 1 : each.end_lineno]) for each in tree.body)
    return [(each, unicodedata.normalize("NFKC", text)) for each, text in zip(tree.body, texts)]


@functools.lru_cache(maxsize=1024)
def _functions(lines: Lines, flags: int, level: int, name: str) -> list[_Candidate]:
    """Those of one name, inner ones first. Only they and global imports are compiled."""
    start = "lambda" if name == "<lambda>" else rf"def[\s\\]+{re.escape(name)}"
    holds = re.compile(start).search
    try:
        with _MUTING, warnings.catch_warnings(action="ignore"):  # The import has given them.
            body = [
                each
                for each, text in _statements(lines)
                if holds(text) or ("import" in text and not isinstance(each, ast.FunctionDef))
            ]
            tree, flags = ast.Module(body, []), flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            module = compile(tree, "", "exec", flags, dont_inherit=True, optimize=level)
    except (SyntaxError, ValueError):
        return []
    nodes: dict[int, list[Definition]] = {}
    for node in ast.walk(tree):
        if isinstance(node, Definition) and getattr(node, "name", "<lambda>") == name:
            nodes.setdefault(_first_line(node), []).append(node)
    found = []
    for code, outer_names in _nested(module):
        there = nodes.get(code.co_firstlineno, []) if code.co_name == name else []
        if len(there) > 1:
            there = [node for node in there if _made(node, code)]
        if there:
            found.append(_Candidate(code, there[-1], outer_names))
    return found


def _nested(
    code: types.CodeType, outer_names: frozenset[str] = frozenset()
) -> Iterator[tuple[types.CodeType, frozenset[str]]]:
    """The code inside `code` and then itself, each with the variables of the functions around."""
    is_function = code.co_flags & inspect.CO_OPTIMIZED
    names = outer_names.union(code.co_varnames, code.co_cellvars) if is_function else outer_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant, names)
    yield code, outer_names


def _made(node: Definition, code: types.CodeType) -> bool:
    """Tell lambdas on one line apart, by where their instructions come from."""
    assert isinstance(node, ast.Lambda)
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    spans = [
        ((line or 0, column or 0), (end_line or 0, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if end_column
    ]
    if spans:
        return all(start <= first and last <= end for first, last in spans)
    # Python 3.12 gives no place to a lambda that only returns a constant.
    alone, _ = list(_nested(compile(ast.Expression(node), "", "eval")))[-2]
    one, other = ((c.co_code, c.co_varnames, repr(c.co_consts)) for c in (alone, code))
    return one == other


@functools.lru_cache(maxsize=1024)
def _instructions(code: types.CodeType) -> list[Any]:
    """What `code` does, wherever it lies. `a.b()` compiles differently beside an `import a`."""
    kept, places = list[dis.Instruction](), dict[int, int]()
    for each in dis.get_instructions(code):
        places[each.offset] = len(kept)
        if each.opname not in ("NOP", "EXTENDED_ARG", "PUSH_NULL"):
            kept.append(each)

    def operand(each: dis.Instruction) -> Any:
        if each.opcode not in dis.hasconst:
            return places[each.argval] if each.opcode in dis.hasjrel else each.argval
        constant = code.co_consts[each.arg or 0]
        if isinstance(constant, types.CodeType):
            return _instructions(constant)
        return constant if isinstance(constant, frozenset) else repr(constant)

    parameters = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_varnames
    steps = [(each.opname.replace("LOAD_METHOD", "LOAD_ATTR"), operand(each)) for each in kept]
    return [parameters, code.co_flags & ~_POSTPONED, *steps]


def _is_on_disk(file: str) -> bool:
    """A notebook's cells are in `linecache` with no time of modification."""
    entry = linecache.cache.get(file, ())
    return len(entry) > 1 and entry[1] is not None


def _was_rewritten(function: types.FunctionType, plain: types.CodeType) -> bool:
    """Whether the code differs from its text because a tool has added to it, as pytest does."""
    code = function.__code__
    if not _is_on_disk(code.co_filename):
        return True
    own, written = ({n for c, _ in _nested(each) for n in c.co_names} for each in (code, plain))
    loader = function.__globals__.get("__loader__")
    has_hook = loader is not None and type(loader) is not importlib.machinery.SourceFileLoader
    return own > written and (has_hook or os.path.getctime(code.co_filename) < _IMPORTED_AT)
