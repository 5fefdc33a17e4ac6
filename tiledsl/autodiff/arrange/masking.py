"""Moves a factor's edge mask to the sum of its products, so that trips need not apply it.

That is for rows of the left factor, which are the sum's rows, and are the same in every trip.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.core import Constant, Kernel, Op, Value
from ...ir.folding import is_zero
from ...ir.ops.memory import Access
from ...ir.rewrite import Rewriter
from .hoisting import has_products, linear_tail, source_of


def sink_masks(kernel: Kernel) -> Kernel:
    users, chains = kernel.users(), dict[Op, list[Op]]()
    masks = set[Op]()
    for loop in filter(has_products, kernel.find("for")):
        (body,) = loop.regions
        inside = set(body.arguments)
        for op in body.ops:
            inside.update(op.results if op.reads(inside) else ())
        for add in body.ops:
            if add.kind != "accumulate" or not inside.isdisjoint(Access.of(add).place):
                continue
            tail = linear_tail(add.operands[-1], inside)
            product = (source_of(tail[-1]) if tail else add.operands[-1]).made_by("mma")
            if product and is_zero(product.operands[2]) and len(users[product.result]) == 1:
                chains[product] = [
                    op
                    for op in _keeping_zeros(product.operands[0], users)
                    if op.kind == "fill_edge" and op["axis"] == 0 and op.operands[1] not in inside
                ]
                masks.update(chains[product])
    return _Sinker(kernel, chains, masks).run() if masks else kernel


def _keeping_zeros(tile: Value, users: dict[Value, list[Op]]) -> list[Op]:
    """The last ops behind a tile that only it needs, and that leave a zero as it is."""
    chain = []
    while (op := tile.made_by("cast", "fill_edge", "select")) and len(users[tile]) == 1:
        if op.kind != "cast" and not is_zero(op.operands[2]):
            break
        chain.append(op)
        tile = source_of(op)
    return chain


class _Sinker(Rewriter):
    def __init__(self, kernel: Kernel, products: dict[Op, list[Op]], masks: set[Op]) -> None:
        super().__init__(kernel)
        self.products, self.masks = products, masks

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.masks:
            return self.operands(op)[:1]
        results = self.copy(op)
        for count in dict.fromkeys(self[mask.operands[1]] for mask in self.products.get(op, ())):
            operands = [*results, count, Constant(0, op.result.dtype)]
            results = [self.builder.value("fill_edge", operands, op.result.type, axis=0)]
        return results
