"""The text form of the IR. Every op has the same syntax; `parser` reads it back."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from ..core import Constant, Kernel, Op, Region, Value
from ..types import ArrayType, Layout, RingType, SharedType, TensorType, Type

FORMAT_VERSION = 1


def print_kernel(kernel: Kernel) -> str:
    return _Printer().kernel(kernel)


def _attribute(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_attribute, value))})"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _attributes(attributes: dict[str, Any]) -> list[str]:
    return [f"{name}={_attribute(value)}" for name, value in attributes.items()]


def _literal(constant: Constant) -> str:
    number = constant.number
    if not constant.dtype.is_float:
        return json.dumps(number)
    if number != number:
        return f"0x{int.from_bytes(constant.data.tobytes(), 'little'):x}"
    return repr(number)


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.taken: set[str] = set()
        self.suffixes: dict[str, int] = {}
        self.layouts: dict[Layout, int] = {}
        self.lines: list[str] = []

    def kernel(self, kernel: Kernel) -> str:
        parameters = [self.argument(value) for value in kernel.body.arguments]
        header = ", ".join(parameters + _attributes(kernel.attributes))
        self.lines.append(f"kernel {_attribute(kernel.name)}({header}) {{")
        self.ops(kernel.body, "  ")
        layouts = [
            f"layout @{number} = threads {_attribute(layout.threads)}"
            f" registers {_attribute(layout.registers)}"
            for layout, number in self.layouts.items()
        ]
        return "\n".join([f"tile_ir {FORMAT_VERSION}", *layouts, *self.lines, "}", ""])

    def define(self, value: Value) -> str:
        name = value.name
        while not name or name in self.taken:
            number = self.suffixes[value.name] = self.suffixes.get(value.name, 0) + 1
            name = f"{value.name}.{number}" if value.name else str(number)
        self.taken.add(name)
        self.names[value] = f"%{name}"
        return self.names[value]

    def argument(self, value: Value) -> str:
        return f"{self.define(value)}: {self.type(value.type)}"

    def operand(self, value: Value) -> str:
        if isinstance(value, Constant):
            return f"{value.dtype} {_literal(value)}"
        return self.names.get(value, "%undefined")

    def type(self, type: Type) -> str:
        if isinstance(type, ArrayType):
            return f"array<{type.dtype}, {type.rank}>"
        if isinstance(type, RingType):
            return f"ring<{type.slots}>"
        text = f"{type.dtype}{list(type.shape) if type.shape else ''}"
        if isinstance(type, SharedType):
            return f"shared<{text}, {type.swizzle}>"
        if type.layout is None:
            return text
        text += f"@{self.layouts.setdefault(type.layout, len(self.layouts))}"
        return f"tensor<{text}>" if isinstance(type, TensorType) else text

    def ops(self, region: Region, indent: str) -> None:
        for op in region.ops:
            self.lines.append(indent + self.head(op))
            self.regions(op.regions, indent)

    def head(self, op: Op) -> str:
        inputs = [*map(self.operand, op.operands), *_attributes(op.attributes)]
        text = f"{op.kind}({', '.join(inputs)})"
        if not op.results:
            return text
        names = ", ".join(map(self.define, op.results))
        return f"{names} = {text} : {', '.join(self.type(value.type) for value in op.results)}"

    def regions(self, regions: Sequence[Region], indent: str) -> None:
        for region in regions:
            arguments = ", ".join(map(self.argument, region.arguments))
            self.lines[-1] += f" |{arguments}| {{" if arguments else " {"
            self.ops(region, indent + "  ")
            self.lines.append(indent + "}")
