"""Gives the products that need nothing from the consumers to an issuer, which runs ahead of them.

Those are the chains that start from zero, and take both factors from rings. The consumers' code
is copied once more. The issuer's copy keeps those products and the turns of their rings, and
hands each chain's sums on through a ring in tensor memory. The consumers' copy keeps only whether
a chain had any product. So one piece's epilogue runs under the next one's products, and a
softmax under the next trip's scores.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.core import Constant, Kernel, Op, Value
from ....ir.dtypes import boolean, i32
from ....ir.folding import is_zero
from ....ir.ops.effects import Effect
from ....ir.ops.kinds import KINDS
from ....ir.ops.tiles import Product, scales_of
from ....ir.rewrite import Rewriter, needed_by
from ....ir.types import RingType, TileType, Type
from ... import tensors
from ..context import PassContext
from ..pipeline.dependences import is_timeless
from .chains import Chain, find_chains, is_candidate

_NO, _YES = Constant(False, boolean), Constant(True, boolean)


def delegate_products(kernel: Kernel, context: PassContext) -> Kernel:
    """Gives an issuer the products whose factors come straight from the producer."""
    # A producer that copies has no warp to spare.
    has_spare_warp = kernel.find("warp_specialise") and not kernel.find(
        "produce_copy", "produce_gathered"
    )
    if not has_spare_warp or not any(map(is_candidate, kernel.body.walk())):
        return kernel
    chains = find_chains(kernel)
    chosen = _with_own_rings(kernel, [chain for chain in chains if _can_run_alone(kernel, chain)])
    return _Delegator(kernel, _slots(chains, chosen)).run() if chosen else kernel


def _ring_behind(factor: Value) -> Value | None:
    slot = factor.made_by("slot")
    acquire = slot.operands[1].made_by("acquire") if slot else None
    return acquire.operands[0] if acquire else None


def _rings(chains: Sequence[Chain]) -> set[Value | None]:
    products = (op for chain in chains for op in chain.products)
    return {_ring_behind(factor) for op in products for factor in Product.of(op)[:2]}


def _can_run_alone(kernel: Kernel, chain: Chain) -> bool:
    if not (is_zero(chain.start) and chain.is_of_one_kind) or None in _rings([chain]):
        return False
    products = set(chain.products)
    if any(map(scales_of, products)):
        return False
    holders = [op for op in kernel.find("for", "if") if not products.isdisjoint(op.walk())]
    return all(
        not item.is_tile
        if isinstance(item, Value)
        else is_timeless(item) or item.kind in ("blocks", "warp_specialise")
        for item in needed_by(kernel, holders)
    )


def _with_own_rings(kernel: Kernel, chains: list[Chain]) -> list[Chain]:
    """Those whose rings the consumers can do without."""
    users = kernel.users()
    while True:
        products = {op for chain in chains for op in chain.products}
        kept = {
            _ring_behind(slot.result)
            for slot in kernel.find("slot")
            if not products.issuperset(users[slot.result])
        }
        free = [chain for chain in chains if kept.isdisjoint(_rings([chain]))]
        if free == chains:
            return chains
        chains = free


def _slots(chains: list[Chain], chosen: list[Chain]) -> dict[Chain, int]:
    """Two where there is room. Even one is free again as soon as its sums are in registers."""
    lefts = (Product.of(op).left for chain in chains for op in chain.products)
    tiles = [*(chain.end for chain in chains), *(left for left in lefts if left.is_tile)]
    free = tensors.COLUMNS - sum(tensors.columns(tensors.type_for(tile)) for tile in tiles)
    slots = {}
    for chain in chosen:
        size = tensors.columns(tensors.type_for(chain.end))
        slots[chain] = 2 if size <= free else 1
        free -= size * (slots[chain] - 1)
    return slots


class _Delegator(Rewriter):
    def __init__(self, kernel: Kernel, slots: dict[Chain, int]) -> None:
        super().__init__(kernel)
        self.slots, self.taken = slots, _rings(list(slots))
        self.chained = {value for chain in slots for value in chain.values}
        self.outlets: dict[Chain, tuple[Value, Value]] = {}
        """The allocation and the ring of each chain's sums."""
        self.reserved: dict[Chain, Value] = {}
        self.is_issuer = False

    def type_of(self, value: Value) -> Type:
        if value not in self.chained:
            return value.type
        return tensors.type_for(value) if self.is_issuer else _NO.type

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind == "warp_specialise":
            return self.specialise(op)
        if op.kind == "ring" and op.result in self.taken:
            return self.copy(op, issuer="reads")
        is_turn = op.kind in ("acquire", "release") and op.operands[0] in self.taken
        if self.is_issuer:
            is_dropped = KINDS[op.kind].effect is Effect.WRITES and not is_turn
        else:
            is_dropped = is_turn
        if is_dropped:
            return []
        starting = [chain for chain in self.slots if chain.first is op]
        operands = self.operands(op)
        for chain in starting:
            operands[chain.position] = self.reserve(chain) if self.is_issuer else _NO
        if op.kind == "mma" and op.result in self.chained:
            results = [self.multiply(op, operands) if self.is_issuer else _YES]
        else:
            results = list(self.copy(op, operands))
        for chain in (chain for chain in self.slots if chain.end in op.results):
            place = op.results.index(chain.end)
            results[place] = self.hand_over(chain, results[place])
        return results

    def specialise(self, op: Op) -> Sequence[Value]:
        build, (producer, consumer) = self.builder, op.regions
        for chain, slots in self.slots.items():
            build.location = chain.products[0].location
            self.outlets[chain] = (
                build.value("tensor_alloc", [], tensors.type_for(chain.end), slots=slots),
                build.value("ring", [], RingType(slots), issuer="writes"),
            )
        with build.region() as loading:
            self.visit(producer.ops)
            outside, self.copies, self.is_issuer = self.copies, dict(self.copies), True
            issuing = self.copy_region(consumer)
            self.copies, self.is_issuer, build.location = outside, False, op.location
            build.op("issuer", regions=[issuing])
        rest = self.copy_region(consumer)
        build.location = op.location
        return build.op(op.kind, regions=[loading, rest]).results

    def reserve(self, chain: Chain) -> Value:
        build, (allocation, ring) = self.builder, self.outlets[chain]
        slot = self.reserved[chain] = build.op("reserve", [ring], [TileType(i32)], bytes=0).result
        return build.value("tensor_slot", [allocation, slot, _NO], allocation.type)

    def multiply(self, op: Op, operands: list[Value]) -> Value:
        details = {name: value for name, value in op.attributes.items() if name != "overlaps"}
        return self.builder.value("mma", operands, operands[-1].type, **details, delegated=True)

    def hand_over(self, chain: Chain, last: Value) -> Value:
        """`last` is the sums in the issuer, and in the consumers whether they were written."""
        build, (allocation, ring) = self.builder, self.outlets[chain]
        build.location = chain.products[-1].location
        if self.is_issuer:
            build.op("publish", [last, ring, self.reserved[chain]])
            return chain.end  # Only ops that pruning drops use it.
        slot = build.op("acquire", [ring], [TileType(i32)]).result
        sums = build.value("tensor_slot", [allocation, slot, last], allocation.type)
        tile = build.value("tensor_load", [sums], chain.end.type)
        build.op("release", [ring])
        return tile
