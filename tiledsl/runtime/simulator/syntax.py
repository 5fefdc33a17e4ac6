"""Parses PTX text into functions, variables and statements."""

from __future__ import annotations

import codecs
import os
import re
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import resources
from typing import TYPE_CHECKING, Any

from .reports import Kind, SimulationError

if TYPE_CHECKING:
    from lark import Lark, Token

_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)

SourcePoint = tuple[int, ...]  # file number, line, column


@dataclass(frozen=True, slots=True)
class Variable:
    space: str
    name: str
    attributes: list[str]
    alignment: int | None
    is_family: bool  # `%r<8>` declares %r0 to %r7
    extents: list[int | None]
    initial: list[str]


@dataclass(slots=True)
class Statement:
    guard: str | None
    opcode: str
    operands: str
    line: int


@dataclass(slots=True)
class Label:
    name: str


@dataclass(slots=True)
class JumpTable:
    name: str
    labels: list[str]


@dataclass(slots=True)
class Position:
    point: SourcePoint
    inlined_at: SourcePoint | None


@dataclass(slots=True)
class Scope:
    items: list[Statement | Label | JumpTable | Position | Variable | Scope]


@dataclass(slots=True)
class Function:
    name: str
    is_entry: bool
    results: list[Variable]
    parameters: list[Variable]
    tunings: dict[str, list[int]]
    body: Scope | None


@dataclass(slots=True)
class Module:
    files: dict[int, str] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)
    functions: dict[str, Function] = field(default_factory=dict)


def _numbers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]


def _unquote(string: str) -> str:
    """Undoes the escapes of a string, in which LLVM writes non-ASCII bytes in octal."""
    raw = codecs.decode(string[1:-1].encode(), "unicode_escape").encode("latin-1")
    return raw.decode(errors="replace")


class _Builder:
    """Builds the node for each rule of the grammar as the parser reduces it."""

    def start(self, children: list[Any]) -> Module:
        module = Module()
        for child in children:
            if isinstance(child, Function):
                if child.body is not None:
                    module.functions[child.name] = child
            elif isinstance(child, dict):
                module.files.update(child)
            else:
                module.variables += child
        return module

    def file(self, children: list[Token]) -> dict[int, str]:
        parts = [_unquote(child) for child in children if child.type == "STRING"]
        return {int(children[0]): os.path.join(*parts)}

    def function(self, children: list[Any]) -> Function:
        keyword, results, name, parameters, tunings, *body = children
        return Function(
            name=str(name),
            is_entry=keyword == ".entry",
            results=results or [],
            parameters=parameters or [],
            tunings=tunings,
            body=body[0] if body else None,
        )

    def parameters(self, children: list[Variable]) -> list[Variable]:
        return children

    def tunings(self, children: list[Token]) -> dict[str, list[int]]:
        return {child.split()[0][1:]: _numbers(child) for child in children}

    def declaration(self, children: list[Any]) -> list[Variable]:
        first, *names = children
        return [first, *(replace(first, name=str(name), is_family=False) for name in names)]

    def variable(self, children: list[Any]) -> Variable:
        space, attributes, name, family, extents, initialiser = children
        alignments = [_numbers(word)[0] for word in attributes if word.startswith("align")]
        return Variable(
            space=space[1:],
            name=str(name),
            attributes=attributes,
            # The alignment of a `.ptr` parameter is that of what it points at.
            alignment=alignments[0] if alignments and "ptr" not in attributes else None,
            is_family=family is not None,
            extents=[int(n) if n else None for n in re.findall(r"\[(\d*)\]", extents or "")],
            initial=re.findall(r"[^={},\s]+", initialiser or ""),
        )

    def attributes(self, children: list[Token]) -> list[str]:
        return [child[1:] for child in children]

    def scope(self, children: list[Any]) -> Scope:
        scope = Scope([])
        for child in children:
            scope.items += child if isinstance(child, list) else [child]
        return scope

    def instruction(self, children: list[Any]) -> Statement:
        guard, opcode, operands = children
        return Statement(guard and guard[1:], str(opcode), str(operands or ""), opcode.line)

    def label(self, children: list[Token]) -> Label:
        return Label(children[0][:-1].rstrip())

    def jump_table(self, children: list[Token]) -> JumpTable:
        return JumpTable(self.label(children).name, [str(name) for name in children[1:]])

    def position(self, children: list[Token]) -> Position:
        own, _, caller = children[0].partition("inlined_at")
        return Position(tuple(_numbers(own)[:3]), tuple(_numbers(caller)) or None)


@cache
def _parser() -> Lark:
    from lark import Lark

    grammar = resources.files(__package__).joinpath("ptx.lark").read_text()
    return Lark(grammar, parser="lalr", transformer=_Builder(), maybe_placeholders=True)


def _without_comment(match: re.Match[str]) -> str:
    return match[1] or "\n" * match[0].count("\n")


def parse(ptx: str) -> Module:
    from lark import UnexpectedInput

    try:
        module: Any = _parser().parse(_STRING_OR_COMMENT.sub(_without_comment, ptx))
    except UnexpectedInput as error:
        text = ptx.split("\n")[max(error.line, 1) - 1].strip()
        raise SimulationError(Kind.INVALID, f"cannot parse PTX line {error.line}: {text}") from None
    assert isinstance(module, Module)
    return module
