"""Finds in a gradient or a cotangent the elements that a view picks from its parameter."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...ir.builder import Builder
from ...ir.core import Constant, Value
from ...ir.dtypes import boolean, i64
from ...ir.ops.indexed import Indexing
from ...ir.ops.memory import Access
from ...ir.types import ArrayType
from ..terms import Term
from .layouts import Orders, dense_stride, permuting, with_dense_strides


class Target(NamedTuple):
    """A view as a parameter, or as one `restride` of it, whose origin is moved by `shifts`."""

    parameter: Value
    is_chosen: Term
    shifts: Mapping[int, Term]
    restride: list[Value] | None = None
    """Its offset, extents and strides, as if the parameter were dense."""

    def view_of(self, array: Value, rank: int) -> Value:
        if self.restride is None:
            return array
        type = ArrayType(array.dtype, rank)
        return self.is_chosen.build.value("restride", [array, *self.restride], type)

    def _moved(self, indices: list[Value]) -> list[Value]:
        build = self.is_chosen.build
        return [
            (self.shifts[axis] + build.cast(index, i64)).value if axis in self.shifts else index
            for axis, index in enumerate(indices)
        ]

    def access(self, old: Access, array: Value) -> Access:
        """The same place in `array`. It is empty, if it can be, where another array is chosen."""
        counts = [Term(self.is_chosen.build, n).where(self.is_chosen, 0).value for n in old.counts]
        view = self.view_of(array, old.array.rank)
        return old._replace(array=view, origins=self._moved(old.origins), counts=counts, rest=[])

    def indexing(self, old: Indexing, array: Value) -> list[Value]:
        view, mask = self.view_of(array, old.array.rank), self.is_chosen & old.mask
        return [view, mask.value, *self._moved(old.indices)]


class Views:
    def __init__(self, build: Builder, orders: Orders) -> None:
        self.build, self.orders = build, orders

    def targets(self, array: Value) -> Iterator[Target]:
        build = self.build
        if (op := array.made_by("window", "choose", "restride")) is None:
            restride = permuting(build, array, self.orders.get(array))
            yield Target(array, Term(build, Constant(True, boolean)), {}, restride)
        elif op.kind == "choose":
            takes_first = Term(build, op.operands[2])
            for source, test in zip(op.operands, (takes_first, ~takes_first)):
                yield from (t._replace(is_chosen=t.is_chosen & test) for t in self.targets(source))
        elif op.kind == "window":
            start, axis = Term(build, op.operands[1]).astype(i64), op["axis"]
            for each in self.targets(op.operands[0]):
                shift = start + each.shifts.get(axis, 0)
                yield each._replace(shifts={**each.shifts, axis: shift})
        else:
            for each in self.targets(op.operands[0]):
                yield self._restrided(each, op.operands[0].rank, op.operands[1:])

    def _restrided(self, inner: Target, rank: int, numbers: list[Value]) -> Target:
        offset, *sizes = (with_dense_strides(self.build, each, self.orders) for each in numbers)
        total = Term(self.build, offset) + (inner.restride[0] if inner.restride else 0)
        for axis, shift in inner.shifts.items():
            stride = inner.restride[1 + rank + axis] if inner.restride else None
            total += shift * (stride or dense_stride(self.build, inner.parameter, axis))
        return inner._replace(shifts={}, restride=[total.value, *sizes])
