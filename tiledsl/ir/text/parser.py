"""Reads IR text back into a verified kernel."""

from __future__ import annotations

import functools
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from lark import Lark, Token, Tree, UnexpectedInput

from ...errors import CompileError, Location
from ..core import Constant, Kernel, Op, Region, Value
from ..dtypes import DTYPES, DType
from ..types import ArrayType, Digit, Layout, RingType, SharedType, TensorType, TileType, Type
from ..verifier import verify
from .legacy import modern_names
from .printer import FORMAT_VERSION

MAX_DEPTH = 100
WORDS = {"true": True, "false": False, "none": None}
MAX_MESSAGE = 200
_BRACKETS = re.compile(r'[(){}]|#.*|"(?:\\.|[^"\\\n])*"?')
"""Comments and strings match whole, so that the brackets in them do not count."""


@functools.cache
def _grammar() -> Lark:
    text = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
    return Lark(text, parser="lalr", maybe_placeholders=True)


def _refuse_deep_nesting(text: str, file: str) -> None:
    """Before parsing, so that nothing that follows can run out of stack."""
    depth = 0
    for match in _BRACKETS.finditer(text):
        depth += (match[0] in ("(", "{")) - (match[0] in (")", "}"))
        if depth > MAX_DEPTH:
            lines = text[: match.start()].split("\n")
            location = Location(file, len(lines), len(lines[-1]))
            raise CompileError(f"brackets nest more than {MAX_DEPTH} deep", location)


def _shortened(message: str) -> str:
    """A damaged token can be of any length."""
    half = MAX_MESSAGE // 2
    return message if len(message) <= MAX_MESSAGE else f"{message[:half]}...{message[-half:]}"


def parse_kernel(text: str, file: str) -> Kernel:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    _refuse_deep_nesting(text, file)
    try:
        tree = _grammar().parse(text)
    except UnexpectedInput as fault:
        token = getattr(fault, "token", None)
        found = getattr(fault, "char", None) or str(token or "")
        location = Location(file, max(fault.line, 1), max(fault.column - 1, 0))
        message = f"unexpected {found!r}" if found else "the text ends too early"
        raise CompileError(_shortened(message), location) from None
    reader = _Reader(file)
    try:
        kernel = reader.kernel(tree)
        with modern_names(kernel):
            verify(kernel)
    except CompileError as fault:
        raise CompileError(_shortened(fault.message), fault.location or reader.header) from None
    return kernel


class _Reader:
    def __init__(self, file: str) -> None:
        self.file = file
        self.header = Location(file, 1)
        self.values: dict[str, Value] = {}
        self.layouts: dict[str, Layout] = {}

    def at(self, token: Token) -> Location:
        column = (token.column or 1) - 1
        return Location(self.file, token.line or 1, column, column + len(token))

    def fail(self, token: Token, message: str) -> CompileError:
        return CompileError(message, self.at(token))

    def kernel(self, tree: Any) -> Kernel:
        version, *items = tree.children
        if (number := version.children[0]) != str(FORMAT_VERSION):
            raise self.fail(number, f"this tiledsl reads IR version {FORMAT_VERSION}, not {number}")
        kernel = Kernel("", Region())
        for item in items:
            if isinstance(item, Token):
                self.header, kernel.name = self.at(item), self.datum(item)
            elif item.data == "layout":
                self.layout(*item.children)
            elif item.data == "argument":
                kernel.body.arguments.append(self.argument(item))
            elif item.data == "attribute":
                kernel.attributes.update(self.attribute(item))
            else:
                kernel.body.ops.append(self.op(item))
        return kernel

    def layout(self, name: Token, *parts: Any) -> None:
        digits = []
        for part in parts:
            listed = self.datum(part)
            for digit in listed:
                match digit:
                    case (int(size), int() | None, int(stride)) if size > 0 and stride >= 0:
                        continue
                raise self.fail(name, "a layout's digits are (size, axis, stride)")
            digits.append(tuple(Digit(*digit) for digit in listed))
        self.layouts[name] = Layout(*digits)

    def op(self, tree: Any) -> Op:
        names, kind, inputs, types, *regions = tree.children
        names, types = (part.children if part else [] for part in (names, types))
        if len(names) != len(types):
            raise self.fail(kind, f"{len(names)} results have {len(types)} types")
        op = Op(str(kind), types=[self.type(type) for type in types], location=self.at(kind))
        for item in inputs.children:
            if isinstance(item, Tree) and item.data == "attribute":
                op.attributes.update(self.attribute(item))
            else:
                op.operands.append(self.operand(item))
        for name, result in zip(names, op.results):
            self.define(name, result)
        for region in regions:
            arguments, *ops = region.children
            values = [self.argument(item) for item in arguments.children] if arguments else []
            op.regions.append(Region(values, [self.op(inner) for inner in ops]))
        return op

    def define(self, name: Token, value: Value) -> Value:
        if name in self.values:
            raise self.fail(name, f"{name} is defined twice")
        value.name = "" if name[1:].isdigit() else name[1:]
        self.values[name] = value
        return value

    def argument(self, tree: Any) -> Value:
        name, type = tree.children
        return self.define(name, Value(self.type(type)))

    def operand(self, item: Any) -> Value:
        if isinstance(item, Token):
            if item not in self.values:
                raise self.fail(item, f"{item} is not defined")
            return self.values[item]
        dtype, text = self.dtype(item.children[0]), item.children[1]
        try:
            if text.startswith("0x"):
                bits = int(text, 16).to_bytes(dtype.itemsize, "little")
                return Constant(np.frombuffer(bits, dtype.numpy)[0], dtype)
            if dtype.is_float:
                return Constant(float(text), dtype)
            number = {"true": 1, "false": 0}[text] if dtype.kind == "bool" else int(text)
            if dtype.limits[0] <= number <= dtype.limits[1]:
                return Constant(number, dtype)
        except (ValueError, KeyError, OverflowError):
            pass
        raise self.fail(text, f"{text} is not a value of {dtype}")

    def attribute(self, tree: Any) -> dict[str, Any]:
        name, datum = tree.children
        return {str(name): self.datum(datum)}

    def datum(self, item: Any) -> Any:
        if isinstance(item, Tree):
            return tuple(self.datum(child) for child in item.children)
        try:
            return WORDS[item] if item.type == "NAME" else json.loads(item)
        except (ValueError, KeyError):
            raise self.fail(item, f"{item} is not an attribute value") from None

    def size(self, token: Token, least: int) -> int:
        if not token.isdecimal() or len(token) > 10 or int(token) < least:
            raise self.fail(token, f"expected a whole number, {least} or more")
        return int(token)

    def dtype(self, token: Token) -> DType:
        if token not in DTYPES:
            raise self.fail(token, f"{token} is not a dtype")
        return DTYPES[token]

    def type(self, tree: Any) -> Type:
        match tree.data, *tree.children:
            case "array", dtype, rank:
                return ArrayType(self.dtype(dtype), self.size(rank, 0))
            case "ring", slots:
                return RingType(self.size(slots, 1))
            case "shared", tile, swizzle:
                matrix = self.tile(*tile.children)
                return SharedType(matrix.dtype, matrix.shape, self.size(swizzle, 16))
            case "tensor", tile:
                matrix = self.tile(*tile.children)
                if matrix.layout is None:
                    raise self.fail(tile.children[0], "a tensor needs a layout")
                return TensorType(matrix.dtype, matrix.shape, matrix.layout)
        return self.tile(*tree.children)

    def tile(self, dtype: Token, shape: Any, layout: Token | None) -> TileType:
        sizes = tuple(self.size(size, 1) for size in shape.children) if shape else ()
        if layout is not None and (layout not in self.layouts or not sizes):
            raise self.fail(layout, f"{layout} is not a layout of this tile")
        return TileType(self.dtype(dtype), sizes, self.layouts[layout] if layout else None)
