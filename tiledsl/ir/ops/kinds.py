"""The registry of op declarations.

One declaration holds a kind's operands and attributes, its type rule, its effects and its meaning.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ..core import Op, Region, Value
from ..types import TileType
from .effects import Effect, MemoryEffect
from .signatures import Attribute, Signature, expect


class Machine(Protocol):
    """What a meaning may ask of the interpreter."""

    block: tuple[int, ...]

    def run(self, region: Region, arguments: Sequence[Any]) -> list[Any]: ...

    def run_ptx(self, op: Op, operands: Sequence[Any], /) -> Any: ...

    def memory_from(self, address: int, /) -> Any:
        """The bytes from `address` to the end of their allocation, or None."""


Rule = Callable[[Op], None]
Meaning = Callable[..., Any]
M = TypeVar("M", bound=Meaning)


@dataclass(frozen=True)
class OpKind:
    """`meaning(machine, op, *operands)` gives the result in NumPy, or a list of several.

    Ops that exist only in scheduled IR have no meaning. The effects of an op with regions
    do not count those of the ops inside them.
    """

    summary: str
    signature: Signature
    rule: Rule
    effect: Effect
    memory: Sequence[MemoryEffect]
    regions: int
    meaning: Meaning | None


KINDS: dict[str, OpKind] = {}


def declare(
    name: str,
    operands: str,
    rule: Rule,
    effect: Effect = Effect.PURE,
    *memory: MemoryEffect,
    regions: int = 0,
    **attributes: type | Attribute,
) -> Callable[[M], M]:
    """Declare a kind. The decorated function is its meaning, and gives it a summary."""

    def register(meaning: M) -> M:
        summary, signature = inspect.getdoc(meaning) or "", Signature(operands, attributes)
        KINDS[name] = OpKind(summary, signature, rule, effect, memory, regions, meaning)
        return meaning

    return register


def operands_named(op: Op, name: str) -> list[Value]:
    return KINDS[op.kind].signature.bind(op)[name]


def memory_effects(op: Op) -> list[tuple[Value, MemoryEffect]]:
    """Each array or buffer that `op` touches, and how."""
    return [
        (operand, effect)
        for effect in KINDS[op.kind].memory
        if effect.applies_to(op)
        for operand in operands_named(op, effect.operand)
        if not isinstance(operand.type, TileType)
    ]


def expect_tiles(values: Sequence[Value]) -> None:
    expect(all(isinstance(value.type, TileType) for value in values), "gives tiles")


def expect_types(actual: Sequence[Value], wanted: Sequence[Value], what: str) -> None:
    expect([v.type for v in actual] == [v.type for v in wanted], f"has mismatched {what}")
