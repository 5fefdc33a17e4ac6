"""The op that gives values a gradient of their own. Only a trace for differentiation has it."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..core import Op, Region, Value
from ..types import TileType
from .kinds import Machine, declare, expect_types
from .signatures import expect, optional
from .sums import wide_dtype


def cotangent_type(value: Value) -> TileType:
    return TileType(wide_dtype(value.dtype), value.shape)


class GradientRule(NamedTuple):
    """The parts of a `with_gradient`."""

    values: list[Value]
    inputs: list[Value]
    pullback: Region

    @staticmethod
    def of(op: Op) -> GradientRule:
        count = len(op.results)
        return GradientRule(op.operands[:count], op.operands[count:], op.regions[0])

    @property
    def is_identity(self) -> bool:
        return self.pullback.yielded == self.pullback.arguments


def _with_gradient_rule(op: Op) -> None:
    values, inputs, pullback = GradientRule.of(op)
    expect_types(op.results, values, "results")
    for cotangents, primals in (pullback.arguments, values), (pullback.yielded, inputs):
        types = [each.type for each in cotangents]
        expect(types == list(map(cotangent_type, primals)), "has mismatched cotangents")


@declare(
    "with_gradient",
    "values: tile[results], inputs: tile*",
    _with_gradient_rule,
    regions=1,
    custom=optional(bool),
    twins=optional(bool),
)
def _with_gradient(_: Machine, op: Op, *operands: Any) -> Any:
    """Gives the values as they are. The region takes their cotangents, and yields those of the
    inputs. It is `custom` if a user wrote it, and with `twins` each input equals its value.
    Only a trace for differentiation has one."""
    return list(operands[: len(op.results)])
