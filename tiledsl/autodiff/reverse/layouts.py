"""Lays out the gradient or the cotangent of an array that is not dense, and has restrided views.

A view's strides are worked out again for dense memory. A reshape may need that memory's axes in
the order of the array's own strides, as that of a transposed array does.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from ...errors import LaunchError
from ...ir.builder import Builder
from ...ir.core import Constant, Kernel, Value, slice_of
from ...ir.dtypes import boolean, i64
from ...ir.types import Shape, TileType
from ..assumptions import Assumptions
from ..terms import Term, extent_of, product

Orders = Mapping[Value, Shape]
"""For each such array, its axes from the outermost."""


def is_restrided(array: Value) -> bool:
    return any(each.made_by("restride") for each in slice_of([array]))


def dense_stride(build: Builder, array: Value, axis: int, order: Shape | None = None) -> Term:
    """As any array's, it is 0 along an axis of one element, which may be broadcast."""
    order = order or tuple(range(array.rank))
    stride = product(build, (extent_of(build, array, n) for n in order[order.index(axis) + 1 :]))
    return stride.where(~Term(build, extent_of(build, array, axis)).equals(1), 0)


def _stride(build: Builder, array: Value, axis: int) -> Term:
    return Term(build, build.value("stride", [array], TileType(i64), axis=axis))


def is_dense(build: Builder, array: Value) -> Term:
    holds = Term(build, Constant(True, boolean))
    for axis in range(array.rank):
        is_thin = Term(build, extent_of(build, array, axis)) <= 1
        holds &= is_thin | dense_stride(build, array, axis).equals(_stride(build, array, axis))
    return holds


def permuting(build: Builder, array: Value, order: Shape | None) -> list[Value] | None:
    """The numbers of a `restride` that finds each element, if they are not in their usual order."""
    if order is None or list(order) == sorted(order):
        return None
    strides = (dense_stride(build, array, axis, order).value for axis in range(array.rank))
    return [Constant(0, i64), *(extent_of(build, array, n) for n in range(array.rank)), *strides]


def with_dense_strides(build: Builder, number: Value, orders: Orders) -> Value:
    @functools.cache
    def changed(value: Value) -> Value:
        op = value.op
        if op is None or op.regions or len(op.results) > 1 or not value.is_scalar:
            return value
        if op.kind == "stride" and (array := op.operands[0]) in orders:
            return dense_stride(build, array, op["axis"], orders[array]).value
        operands = list(map(changed, op.operands))
        is_same = operands == op.operands
        return value if is_same else build.value(op.kind, operands, value.type, **op.attributes)

    return changed(number)


def choose_orders(kernel: Kernel, arrays: Iterable[Value], host: Assumptions) -> Orders:
    """The first that allows every reshape which the host can check."""
    tests, build, orders = [op.operands[0] for op in kernel.find("require")], host.builder, {}
    for array in arrays:
        usual = tuple(range(array.rank))
        for order in usual, _by_strides(array, host):
            changed = (with_dense_strides(build, test, {array: order}) for test in tests)
            if all(new is old or host.grants(host.term(new)) for old, new in zip(tests, changed)):
                orders[array] = order
                if not kernel.find("assert"):  # Those are checked only as it runs.
                    break
        if array not in orders:
            raise LaunchError(
                f"the gradient cannot follow a reshape of `{array.name}`, since no dense array"
                " allows it; reshape the array before it is passed"
            )
    return orders


def _by_strides(array: Value, host: Assumptions) -> Shape:
    sizes = [_stride(host.builder, array, axis).apply("abs") for axis in range(array.rank)]
    larger = [sum(host.grants(own < other) for other in sizes) for own in sizes]
    return tuple(sorted(range(array.rank), key=larger.__getitem__))
