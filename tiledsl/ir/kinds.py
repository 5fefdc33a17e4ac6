"""The registry of op declarations. One declaration holds a kind's rule, effect and meaning."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from .core import Op, Value
from .types import TileType


class Effect(enum.Enum):
    PURE = "can be merged, moved and dropped"
    READS = "stays in order, and can be dropped"
    WRITES = "stays"


class InvalidOp(Exception):
    """An op breaks its kind's rule."""


Rule = Callable[[Op], None]
Meaning = Callable[..., Any]
M = TypeVar("M", bound=Meaning)


@dataclass(frozen=True)
class OpKind:
    """`meaning(machine, op, *operands)` gives the result in NumPy, or a list of several.

    Ops that exist only in scheduled IR have no meaning. The effect of an op with regions
    does not count the effects of the ops inside them.
    """

    rule: Rule
    effect: Effect
    attributes: dict[str, type]
    regions: int
    meaning: Meaning | None


KINDS: dict[str, OpKind] = {}


def declare(
    name: str, rule: Rule, effect: Effect = Effect.PURE, regions: int = 0, **attributes: type
) -> Callable[[M], M]:
    """Declare a kind, whose meaning is the decorated function."""

    def register(meaning: M) -> M:
        KINDS[name] = OpKind(rule, effect, attributes, regions, meaning)
        return meaning

    return register


def expect(condition: object, rule: str) -> None:
    if not condition:
        raise InvalidOp(rule)


def expect_tiles(values: Sequence[Value]) -> None:
    expect(all(isinstance(value.type, TileType) for value in values), "takes and gives tiles")


def expect_indices(values: Sequence[Value]) -> None:
    expect(
        all(value.is_scalar and value.dtype.name in ("i32", "i64") for value in values),
        "needs i32 or i64 scalars as indices",
    )


def expect_types(actual: Sequence[Value], wanted: Sequence[Value], what: str) -> None:
    expect([v.type for v in actual] == [v.type for v in wanted], f"has mismatched {what}")
