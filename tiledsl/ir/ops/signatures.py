"""The names and types of an op's operands and attributes."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..core import Op, Value
from ..types import ArrayType, RingType, SharedType, TensorType, TileType


class InvalidOp(Exception):
    """An op breaks its kind's declaration."""


def expect(condition: object, rule: str) -> None:
    if not condition:
        raise InvalidOp(rule)


def _scalar(*dtypes: str) -> Callable[[Value], bool]:
    return lambda value: value.is_scalar and value.dtype.name in dtypes


OPERAND_TYPES: dict[str, tuple[str, Callable[[Value], bool]]] = {
    "array": ("an array", lambda value: isinstance(value.type, ArrayType)),
    "tile": ("a tile or a scalar", lambda value: isinstance(value.type, TileType)),
    "scalar": ("a scalar", lambda value: value.is_scalar),
    "bool": ("a bool scalar", _scalar("bool")),
    "i32": ("an i32 scalar", _scalar("i32")),
    "i64": ("an i64 scalar", _scalar("i64")),
    "index": ("an i32 or i64 scalar", _scalar("i32", "i64")),
    "buffer": ("a buffer", lambda value: isinstance(value.type, SharedType)),
    "tensor": ("a tensor", lambda value: isinstance(value.type, TensorType)),
    "held": (
        "a tile, a scalar or a tensor",
        lambda value: isinstance(value.type, TileType | TensorType),
    ),
    "factor": (
        "a tile, a buffer or a tensor",
        lambda value: isinstance(value.type, TileType | SharedType | TensorType),
    ),
    "any": ("a value", lambda value: True),
    "ring": ("a ring", lambda value: isinstance(value.type, RingType)),
}


class Operand(NamedTuple):
    name: str
    type: str
    repeats: str
    """Nothing for one; `?`; `*`; or one for each of the first operand's `[axes]`, of the
    `[results]`, or of the items of an attribute."""


class Attribute(NamedTuple):
    allowed: tuple[Any, ...]
    """Types, and single values."""
    is_required: bool

    def accepts(self, value: Any) -> bool:
        return type(value) in self.allowed or (not isinstance(value, int) and value in self.allowed)

    def __str__(self) -> str:
        names = [getattr(each, "__name__", str(each).lower()) for each in self.allowed]
        return f"one of {', '.join(names)}" if len(names) > 2 else " or ".join(names)


def one_of(*allowed: Any) -> Attribute:
    return Attribute(allowed, is_required=True)


def optional(*allowed: Any) -> Attribute:
    return Attribute(allowed, is_required=False)


class Signature:
    def __init__(self, operands: str, attributes: Mapping[str, type | Attribute]) -> None:
        """`operands` reads as `array: array, origins: index[axes], mask: tile?`."""
        self.text = operands
        self.operands = [Operand(*each) for each in re.findall(r"(\w+): (\w+)([^,]*)", operands)]
        self.attributes = {
            name: each if isinstance(each, Attribute) else one_of(each)
            for name, each in attributes.items()
        }

    def bind(self, op: Op) -> dict[str, list[Value]]:
        """The values of each declared operand. Only the last may repeat freely."""
        bound, rest = {}, op.operands
        for name, type, repeats in self.operands:
            if repeats in ("?", "*"):
                count = len(rest) if repeats == "*" else min(len(rest), 1)
            elif repeats in ("[axes]", "[results]"):
                count = op.operands[0].rank if repeats == "[axes]" else len(op.results)
            else:
                count = len(op.attributes.get(repeats[1:-1], ())) if repeats else 1
            bound[name], rest = rest[:count], rest[count:]
            words, accepts = OPERAND_TYPES[type]
            if len(bound[name]) < count or not all(map(accepts, bound[name])):
                raise InvalidOp(f"needs {words} {'for each of' if repeats else 'as'} `{name}`")
        expect(not rest, "has too many operands")
        return bound

    def check_attributes(self, given: Mapping[str, Any]) -> None:
        for name in given:
            if name not in self.attributes:
                known = ", ".join(self.attributes) or "none"
                raise InvalidOp(f"has no attribute `{name}`; it has {known}")
        for name, wanted in self.attributes.items():
            if not wanted.accepts(given[name]) if name in given else wanted.is_required:
                raise InvalidOp(f"needs `{name}` to be {wanted}")
