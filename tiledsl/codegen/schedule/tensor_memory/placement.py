"""Moves the sums of the consumers' own products, and left factors and scales, to tensor memory.

A chain's sums are stored before its first product, unless they are zero, and loaded after its
last wait. The block meets before a product, since one thread issues it for all.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ....ir.core import Kernel, Op, Region, Value
from ....ir.folding import is_zero
from ....ir.ops.tiles import is_asynchronous
from ....ir.rewrite import Rewriter
from ....ir.types import RingType, Type
from ... import tensors
from ..context import PassContext
from .allocation import allocate_columns
from .chains import ACCUMULATOR, find_chains, is_candidate

_UNSETTLING = "tensor_store", "tensor_load", "wait_tensors", "for", "if"


def use_tensor_memory(kernel: Kernel, context: PassContext) -> Kernel:
    """Keeps sums in tensor memory from product to product, and gives each tensor its columns."""
    if any(map(is_candidate, kernel.body.walk())):
        kernel = _Placer(kernel).run()
    if not kernel.find("tensor_alloc"):
        return kernel
    for region in kernel.regions():
        _meet_before_products(region)
    location, rings = kernel.find("mma")[0].location, []
    if slots := _most_in_flight(kernel):
        rings.append(Op("ring", [], [RingType(slots)], location=location))
    operands, details = [ring.result for ring in rings], {"columns": allocate_columns(kernel)}
    opening = Op("open_tensor_memory", operands, attributes=details, location=location)
    kernel.body.ops[:0] = [*rings, opening]
    last = next((op.regions[1] for op in kernel.find("warp_specialise")), kernel.body)
    last.ops.append(Op("close_tensor_memory", operands, location=location))
    return kernel


def _meet_before_products(region: Region) -> None:
    """Every thread must be done with the tensors, and with the waits, that came before."""
    ops, has_met = [], False
    for op in region.ops:
        if is_asynchronous(op) and not has_met:
            ops.append(Op("barrier", location=op.location))
        if op.kind in ("barrier", *_UNSETTLING) or is_asynchronous(op):
            has_met = op.kind not in _UNSETTLING
        ops.append(op)
    region.ops = ops


def _most_in_flight(kernel: Kernel) -> int:
    """At most: what some wait leaves, and the longest run of products with no wait."""
    ops = [op for op in kernel.body.walk() if is_asynchronous(op) or op.kind == "wait_tensors"]
    runs = (len(list(run)) for is_run, run in itertools.groupby(ops, is_asynchronous) if is_run)
    left = max((op["pending"] for op in kernel.find("wait_tensors")), default=0)
    return int(left + max(runs, default=0))


class _Placer(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.chains = find_chains(kernel)
        self.chain_of = {value: chain for chain in self.chains for value in chain.values}

    def type_of(self, value: Value) -> Type:
        return tensors.type_for(value) if value in self.chain_of else value.type

    def rewrite(self, op: Op) -> Sequence[Value]:
        build, operands = self.builder, self.operands(op)
        chains = [self.chain_of.get(result) for result in op.results]
        for chain in chains:
            if chain and chain.first is op:
                operands[chain.position] = self.tensor(chain.start, is_zero(chain.start))
        if is_candidate(op):
            if not self.chain_of[op.result].is_of_one_kind:
                build.op("wait_tensors", pending=0)
            for place, operand in enumerate(op.operands):
                if operand.is_tile and place != ACCUMULATOR:
                    operands[place] = self.tensor(operand, False)
        if op.kind == "wait_mma":
            types = [operand.type for operand in operands]
            results = list(build.op("wait_tensors", operands, types, **op.attributes).results)
        else:
            results = list(self.copy(op, operands))
        for place, (chain, result) in enumerate(zip(chains, op.results)):
            if chain and result is chain.end:
                assert op.kind != "mma", "nothing waits for this product"
                results[place] = build.value("tensor_load", [results[place]], result.type)
        return results

    def tensor(self, tile: Value, stays_unwritten: bool) -> Value:
        build, type = self.builder, tensors.type_for(tile)
        fresh = build.value("tensor_alloc", [], type, slots=1)
        return fresh if stays_unwritten else build.value("tensor_store", [fresh, self[tile]], type)
