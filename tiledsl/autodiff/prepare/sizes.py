"""Writes into the kernel what the host can tell of its grid, and of which arrays broadcast."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from ...ir.core import Constant, Kernel, Op, Value, number_of
from ...ir.dtypes import i32, i64
from ...ir.ops.arrays import parameters_behind
from ...ir.ops.indexed import Indexing
from ...ir.ops.memory import READS, Access
from ...ir.rewrite import Rewriter
from ...ir.types import TileType, resized
from ..assumptions import Assumptions
from ..reverse.cotangents import zeroed
from ..reverse.layouts import Orders, is_restrided, with_dense_strides
from ..reverse.memory import masks_at
from ..terms import Term, extent_of


def assume_sizes(
    kernel: Kernel, inputs: Collection[Value], orders: Orders, host: Assumptions
) -> Kernel:
    """Afterwards no read of `inputs` repeats an axis, so each adds to one place of a gradient."""
    return _Sizer(kernel, inputs, orders, host).run()


class _Sizer(Rewriter):
    def __init__(
        self, kernel: Kernel, inputs: Collection[Value], orders: Orders, host: Assumptions
    ) -> None:
        super().__init__(kernel)
        self.inputs, self.orders, self.host = set(inputs), orders, host
        self.extents: dict[Value, Value] = {}
        self.limits: dict[object, list[Value]] = {}
        self.must_match: dict[Value, list[Value]] = {}
        """For each extent that may be 1 and repeat, the tests that it need not."""

    def rewrite(self, op: Op) -> Sequence[Value]:
        build, operands = self.builder, self.operands(op)
        if op.kind == "blocks":
            return self.grid(op)
        if op.kind in ("require", "assert"):
            self.note_broadcast(operands[0])
        elif (
            op.kind == "overlap"
            and op["size"] == 1
            and self.extents.get(operands[0]) is operands[1]
        ):
            return [Constant(1, i32)]
        elif op.kind == "overlap":
            return self.copy(op, [operands[0], self.first_equal(op, *operands)])
        elif op.kind == "select" and op.result.type == TileType(i32):  # A gap that may be there.
            if self.host.grants(Term(build, operands[0])):
                return operands[1:2]
        elif op.kind == "minimum" and operands[0] in self.extents:
            bound = Term(build, operands[1])
            if self.host.grants(bound + 1 >= self.extents[operands[0]]):
                return operands[:1]
            if self.host.grants(bound.equals(0)):
                return [Constant(0, i64)]
        elif op.kind in READS and self.inputs.intersection(parameters_behind(operands[0])):
            return [self.read(op, operands, range(operands[0].rank), op.result.shape)]
        return self.copy(op)

    def grid(self, op: Op) -> list[Value]:
        """Rows are often one piece long. Each other axis keeps its blocks, however few."""
        extents, last = self.operands(op), len(op.operands) - 1
        if last > 0 and self.host.grants(Term(self.builder, extents[last]).equals(1)):
            extents[last] = Constant(1, i64)
        ids = self.builder.op("blocks", extents, [each.type for each in op.results]).results
        self.extents = dict(zip(ids, extents))
        return [Constant(0, i64) if number_of(n) == 1 else id for id, n in zip(ids, extents)]

    def first_equal(self, op: Op, origin: Value, limit: Value) -> Value:
        """Arrays of one size then have one edge, which masks a cotangent only once."""
        limits = self.limits.setdefault((origin, *op.attributes.items()), [])
        same = (each for each in limits if self.host.grants(self.host.term(each).equals(limit)))
        if limit.dtype is not i64 or not self.host.knows(limit) or limit in limits:
            return limit
        if (found := next(same, None)) is None:
            limits.append(limit)
        return found or limit

    def note_broadcast(self, condition: Value) -> None:
        """A view's size is checked to be another's, or 1."""
        either = condition.made_by("or")
        tests = [each.made_by("eq") for each in either.operands] if either else []
        if tests and tests[0] and tests[1] and number_of(tests[1].operands[1]) == 1:
            self.must_match.setdefault(tests[1].operands[0], []).append(tests[0].result)

    def read(self, op: Op, operands: list[Value], axes: range, shape: tuple[int, ...]) -> Value:
        build = self.builder
        if not axes:
            return build.value(op.kind, operands, TileType(op.result.dtype, shape), **op.attributes)
        extent = Term(build, extent_of(build, operands[0], axes[0]))

        def plain() -> Value:
            return self.read(op, operands, axes[1:], shape)

        def repeated() -> Value:
            return self.repeated(op, operands, axes, shape)

        matches = [Term(build, each) for each in self.must_match.get(extent.value, ())]
        if number_of(extent.value) == 1:
            return repeated()
        repeats = extent.equals(1)
        if is_restrided(operands[0]):  # A view of a broadcast one repeats by a stride of 0.
            matches = [Term(build, each) for own in self.must_match.values() for each in own]
            stride = build.value("stride", operands[:1], TileType(i64), axis=axes[0])
            is_still = Term(build, with_dense_strides(build, stride, self.orders)).equals(0)
            repeats |= is_still & (extent > 0)
        if all(map(self.host.grants, matches)):
            return plain()
        if self.host.knows(repeats.value):
            return repeated() if self.host.grants(repeats) else plain()
        return self.either(repeats.value, repeated, plain)

    def either(self, condition: Value, *arms: Callable[[], Value]) -> Value:
        regions = []
        for arm in arms:
            with self.builder.region() as region:
                self.builder.finish([value := arm()])
            regions.append(region)
        return self.builder.op("if", [condition], [value.type], regions).result

    def repeated(self, op: Op, operands: list[Value], axes: range, shape: tuple[int, ...]) -> Value:
        build, axis, made = self.builder, axes[0], Op(op.kind, operands, attributes=op.attributes)
        if op.kind == "gather":
            array, mask, indices, _ = Indexing.of(made)
            indices[axis] = Constant(0, i64)
            return self.read(op, [array, mask, *indices], axes[1:], shape)
        old = Access.of(made)
        new = Access.of(made)._replace(skips={a: v for a, v in old.skips.items() if a != axis})
        new.origins[axis], new.counts[axis] = Constant(0, i64), Constant(1, i32)
        narrow = resized(shape, old.axes.index(axis), 1) if axis in old.axes else shape
        thin = Op("load", types=[op.result.type], attributes=new.attributes)
        tile = build.broadcast(self.read(thin, new.place, axes[1:], narrow), shape)
        others = masks_at(build, new, narrow)
        return zeroed(build, tile, [m for m in masks_at(build, old, shape) if m not in others])
