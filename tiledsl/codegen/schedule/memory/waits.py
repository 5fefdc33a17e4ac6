"""Gives each asynchronous op the wait that its effects name.

A loop of copies already has its own, since how many stay pending is what makes it a pipeline.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.core import Constant, Kernel, Op, Region, Value
from ....ir.dtypes import boolean
from ....ir.ops.tiles import is_asynchronous
from ....ir.rewrite import Rewriter
from ....ir.types import TileType
from ...buffers import alloc_behind
from ..context import PassContext
from .effects import ring_allocations, shared_effects


def place_waits(kernel: Kernel, context: PassContext) -> Kernel:
    """Waits for a copy at its first reader, for a product at once, and for a store at the end."""
    return _Waiter(kernel).run() if kernel.find("mma") else kernel


def _pending(ops: Sequence[Op], wait: str) -> list[Op]:
    """The allocations that `ops` leave in use until an op of the kind `wait`."""
    found = (each for op in ops for each, effect in shared_effects(op) if effect.until == wait)
    return list(dict.fromkeys(found))


def _overlapping(body: Region) -> list[Op]:
    return [op for op in body.ops if "overlaps" in op.attributes]


class _Waiter(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.rings = ring_allocations(kernel)
        self.awaited = {alloc_behind(v) for op in kernel.find("wait_copies") for v in op.operands}
        self.copies_before: dict[Op, list[Value]] = {}
        self.product_after: dict[Op, Op] = {}
        for region in kernel.regions():
            self.plan_copies(region)
            if not _overlapping(region):
                self.plan_products(region)

    def plan_copies(self, region: Region) -> None:
        flying: list[Op] = []
        for op in region.ops:
            if flying:
                touched = {each for inner in op.walk() for each, _ in shared_effects(inner)}
                if op in self.awaited:  # Later, the wait would drain this pipeline too.
                    touched.update(flying)
                if due := [each.result for each in flying if each in touched]:
                    self.copies_before[op] = due
                    flying = [each for each in flying if each not in touched]
            flying += [each for each in _pending([op], "wait_copies") if each not in self.awaited]

    def plan_products(self, region: Region) -> None:
        """Only the release of a slot that a product does not read goes before its wait."""
        for place, product in enumerate(region.ops):
            if is_asynchronous(product):
                own = {self.rings.get(each) for each in _pending([product], "wait_mma")}
                last = product
                for op in region.ops[place + 1 :]:
                    if op.kind != "release" or op.operands[0] in own:
                        break
                    last = op
                self.product_after[last] = product

    def run(self) -> Kernel:
        self.visit(self.kernel.body.ops)
        if not self.kernel.find("warp_specialise"):
            self.drain(self.kernel.body)
        return self.finish()

    def rewrite(self, op: Op) -> Sequence[Value]:
        build = self.builder
        if buffers := self.copies_before.get(op):
            build.op("wait_copies", [self[each] for each in buffers], pending=0)
        if op.kind == "warp_specialise":
            producer = self.copy_region(op.regions[0])
            with build.region() as consumer:
                self.visit(op.regions[1].ops)
                self.drain(op.regions[1])
            build.location = op.location
            return build.op(op.kind, regions=[producer, consumer]).results
        if op.kind == "for" and _overlapping(op.regions[0]):
            return self.overlap(op)
        results = self.copy(op)
        if product := self.product_after.get(op):
            (sums,) = results if op is product else [self[product.result]]
            ready = build.value("wait_mma", [sums], sums.type, pending=0)
            ready.name, self.copies[product.result] = product.result.name, ready
            return [ready] if op is product else results
        return results

    def wait(self, accumulators: Sequence[Value], pending: int) -> list[Value]:
        types = [accumulator.type for accumulator in accumulators]
        return self.builder.op("wait_mma", accumulators, types, pending=pending).results

    def overlap(self, loop: Op) -> list[Value]:
        """Keeps one trip's products running while the next trip's are issued."""
        build, (body,) = self.builder, loop.regions
        products = [op.result for op in _overlapping(body)]
        carries = [body.yielded.index(each) for each in products if each in body.yielded]
        releases = [op for op in body.ops if op.kind == "release"]

        def release_if(holds_slots: Value) -> None:
            with build.region() as releasing:
                for op in releases:
                    self.copy(op)
            build.op("if", [holds_slots], regions=[releasing, Region()])

        holds_slots = Value(TileType(boolean), name="holds_slots")
        with build.region(*map(self.argument, body.arguments), holds_slots) as region:
            self.visit([op for op in body.ops[:-1] if op not in releases])
            self.wait([], pending=len(products))
            release_if(holds_slots)
            build.finish([*self.operands(body.ops[-1]), Constant(True, boolean)])
        build.location = loop.location
        operands = [*self.operands(loop), Constant(False, boolean)]
        *results, holds_slots = build.op(
            "for", operands, [v.type for v in operands[3:]], [region], **loop.attributes
        ).results
        for carry, finished in zip(carries, self.wait([results[c] for c in carries], pending=0)):
            results[carry] = finished
        release_if(holds_slots)
        return results

    def drain(self, region: Region) -> None:
        for allocation in _pending(list(region.walk()), "drain_stores"):
            self.builder.op("drain_stores", [self[allocation.result]])
