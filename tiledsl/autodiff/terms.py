"""IR values with Python's operators, so that rules read as formulas."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..ir.builder import Builder
from ..ir.core import Constant, Value
from ..ir.dtypes import DType, i64
from ..ir.ops.gradients import cotangent_type
from ..ir.types import TileType


def _operator(
    kind: str, *, reflected: bool = False
) -> Callable[[Term, Term | Value | float], Term]:
    def apply(self: Term, other: Term | Value | float) -> Term:
        return self.like(other).apply(kind, self) if reflected else self.apply(kind, other)

    return apply


class Term:
    def __init__(self, build: Builder, value: Value | int) -> None:
        self.build, self.value = build, Constant(value, i64) if isinstance(value, int) else value

    def like(self, other: Term | Value | float) -> Term:
        """A Python number gets this term's dtype."""
        if isinstance(other, Term):
            return other
        value = other if isinstance(other, Value) else Constant(other, self.value.dtype)
        return Term(self.build, value)

    def apply(self, kind: str, *others: Term | Value | float) -> Term:
        operands = [self.like(each).value for each in others]
        return Term(self.build, self.build.elementwise(kind, self.value, *operands))

    def astype(self, dtype: DType) -> Term:
        return Term(self.build, self.build.cast(self.value, dtype))

    def where(self, condition: Term, otherwise: Term | Value | float) -> Term:
        return condition.apply("select", self, self.like(otherwise))

    def cdiv(self, other: Term | Value | int) -> Term:
        return (self + (self.like(other) - 1)) // other

    def __neg__(self) -> Term:
        return self.apply("neg")

    def __invert__(self) -> Term:
        return self.apply("not")

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __truediv__, __floordiv__ = _operator("div"), _operator("floordiv")
    __and__, __or__ = _operator("and"), _operator("or")
    __lt__, __le__, equals = _operator("lt"), _operator("le"), _operator("eq")
    __gt__, __ge__ = _operator("lt", reflected=True), _operator("le", reflected=True)
    __rsub__, __rtruediv__ = _operator("sub", reflected=True), _operator("div", reflected=True)
    minimum, maximum = _operator("minimum"), _operator("maximum")


def product(build: Builder, factors: Iterable[Value]) -> Term:
    return functools.reduce(Term.__mul__, factors, Term(build, 1))


def has_trips(build: Builder, bounds: Sequence[Value]) -> Term:
    start, stop, step = (Term(build, each) for each in bounds)
    return ((step > 0) & (start < stop)) | ((step < 0) & (stop < start))


def zeros(build: Builder, type: TileType) -> Value:
    return build.broadcast(Constant(0, type.dtype), type.shape)


def extent_of(build: Builder, array: Value, axis: int) -> Value:
    return build.value("dim", [array], TileType(i64), axis=axis)


def surrogate(build: Builder, values: Sequence[Value], twins: Sequence[Value]) -> list[Value]:
    """`values`, whose cotangents go to their `twins`. With none, the gradient stops."""
    with build.region(*(Value(cotangent_type(value)) for value in values)) as region:
        build.finish(region.arguments if twins else [])
    details: dict[str, Any] = {"twins": True} if twins else {}
    return build.op(
        "with_gradient", [*values, *twins], [v.type for v in values], [region], **details
    ).results
