"""Makes `(b.T @ a.T).T` of a loop's `a @ b`, if `b` has to pass through registers and `a` need not.

wgmma takes a left factor from registers. A right one would have to be stored again, with every
warp waiting for the others in each trip.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir.core import Kernel, Op, Region, Value, slice_of
from ...ir.ops.control import Loop
from ...ir.ops.elementwise import ELEMENTWISE
from ...ir.ops.memory import READS
from ...ir.ops.tiles import Product
from ...ir.rewrite import Rewriter
from ...ir.types import TileType
from .context import PassContext
from .pipeline.operands import can_copy, fetchable_load
from .warps import fastest_engine


def orient_products(kernel: Kernel, context: PassContext) -> Kernel:
    """Transposes a kernel's products, if that puts each one's converted factor on the left."""
    products = kernel.find("mma")
    if not (products and all(_gains(op, context) for op in products)):
        return kernel
    loops, parents = {Loop.of(op).body for op in kernel.find("for")}, kernel.parents()
    # A factor that is the same in every trip is stored only once.
    is_repeated = all(parents[op] in loops and _loads_right(parents[op], op) for op in products)
    return _Transposer(kernel).run() if is_repeated else kernel


def _gains(product: Op, context: PassContext) -> bool:
    left, right, total = Product.of(product)
    operands = [Value(_transposed(each)) for each in (right, left, total)]
    engine, _ = fastest_engine(Op("mma", operands, [_transposed(total)]), context)

    def is_fetched(factor: Value, side: int) -> bool:
        origin = fetchable_load(factor, may_round=True)
        return bool(origin and origin.suits(engine, factor.dtype, side))

    return engine.converts_left_cheaply and is_fetched(left, 0) and not is_fetched(right, 1)


def _loads_right(body: Region, product: Op) -> bool:
    """Whether each trip makes that factor of a load that can run ahead into shared memory."""
    behind = {value.op for value in slice_of([Product.of(product).right])}
    ops = [op for op in body.ops if op in behind]
    loads = [op for op in ops if op.kind in READS]
    if not loads or any(op.kind == "mma" for op in ops):
        return False
    largest = max(loads, key=lambda op: math.prod(op.result.shape))
    return largest.kind == "load" and can_copy(largest)


def _transposed(tile: Value) -> TileType:
    return TileType(tile.dtype, tile.shape[::-1])


class _Transposer(Rewriter):
    """A loop's sums are scaled, added and carried transposed too, as later passes expect them."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.sums: set[Value] = set()
        repeated = kernel.repeated()
        for op in (op for op in kernel.body.walk() if op in repeated):
            if op.kind == "mma" or (op.kind in ELEMENTWISE and any(map(self.is_sum, op.operands))):
                self.sums.add(op.result)

    def is_sum(self, tile: Value) -> bool:
        if loop := tile.made_by("for"):
            return self.is_sum(Loop.of(loop).body.yielded[loop.results.index(tile)])
        return tile in self.sums

    def flipped(self, tile: Value) -> Value:
        build, spread = self.builder, tile.made_by("broadcast")
        if spread:
            return build.broadcast(self.flipped(spread.operands[0]), tile.shape[::-1])
        return build.permute(tile, (1, 0)) if tile.is_tile else tile

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind == "for":
            return self.loop(op)
        if self.sums.isdisjoint(op.results):
            return self.copy(op)
        operands = list(map(self.flipped, self.operands(op)))
        if op.kind == "mma":
            operands[:2] = operands[1::-1]
        sums = self.builder.value(op.kind, operands, _transposed(op.result), **op.attributes)
        return [self.flipped(sums)]

    def loop(self, op: Op) -> Sequence[Value]:
        build, loop = self.builder, Loop.of(op)

        def turned(values: Sequence[Value]) -> list[Value]:
            return [self.flipped(v) if self.is_sum(r) else v for v, r in zip(values, op.results)]

        initial = turned([self[value] for value in loop.initial])
        carries = [Value(new.type, name=old.name) for new, old in zip(initial, loop.carries)]
        with build.region(self.argument(loop.counter), *carries) as body:
            self.copies.update(zip(loop.carries, turned(carries)))
            build.finish(turned(self.inline(loop.body)))
        operands, build.location = [*self.operands(op)[:3], *initial], op.location
        types = [carry.type for carry in carries]
        return turned(build.op("for", operands, types, [body], **op.attributes).results)
