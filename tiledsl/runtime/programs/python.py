"""Writes a program out as a Python function. It can have no calls of C."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

from ...ir.analysis.guards import WORD, Node
from .nodes import DECLINED, Branch, Program

_FORMS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "floordiv": "{} // {}",
    "mod": "{} % {}",
    "shl": "{} << {}",
    "maximum": "{0} if {0} > {1} else {1}",
    "gcd": "gcd({}, {})",
    "eq": "{} == {}",
    "bit_length": "{}.bit_length()",
    "item": "{}[{}]",
    "length": "len({})",
    "type": "type({})",
    "is": "{} is {}",
    "has_entry": "{}.get({}) is {}",
    "box": "{}",
    "f32_bits": "int.from_bytes(c_float({}), 'little')",
    "f64_bits": "int.from_bytes(c_double({}), 'little', signed=True)",
}
_NAMES = {"gcd": math.gcd, "c_float": ctypes.c_float, "c_double": ctypes.c_double}


class _Writer:
    def __init__(self, inputs: Sequence[Node]) -> None:
        self.variables = {node: f"v{node.number}" for node in inputs}
        self.names: dict[str, Any] = _NAMES | {"DECLINED": DECLINED}
        self.lines = [f"def run({', '.join(self.variables.values())}):"]

    def text(self, node: Node | int) -> str:
        if isinstance(node, int):
            return f"({node})"
        if node not in self.variables:
            self.variables[node] = self.define(node, f"v{node.number}")
        return self.variables[node]

    def define(self, node: Node, name: str) -> str:
        if node.op == "object":
            self.names[name] = node.operands[0]
            return name
        first, *others = map(self.text, node.operands)
        if node.op == "call":
            self.lines.append(f" {name} = {first}({', '.join(others)})")
        elif node.op == "tuple":
            self.lines.append(f" {name} = ({first}, {', '.join(others)})")
        elif node.op == "integer":
            self.lines.append(f" if not {WORD[0]} <= {first} <= {WORD[1]}: return DECLINED")
            return first
        elif _FORMS[node.op] == "{}":
            return first
        else:
            self.lines.append(f" {name} = {_FORMS[node.op].format(first, *others)}")
        return name


def function_of(program: Program) -> Callable[..., Any]:
    writer = _Writer(program.inputs)
    for node, low, high in program.guards:
        value = writer.text(node)
        test = f"{value} != {low}" if low == high else f"not {low} <= {value} <= {high}"
        writer.lines.append(f" if {test}: return DECLINED")
    for step in program.steps:
        assert not isinstance(step, Branch)
        result = writer.text(step)
    source = "\n".join([*writer.lines, f" return {result}"])
    exec(compile(source, "<tiledsl plan>", "exec"), writer.names)
    return writer.names.pop("run")  # type: ignore[no-any-return]
