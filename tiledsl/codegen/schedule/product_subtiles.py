"""Works out `total + f(a @ b)` half the columns at a time, where both would not fit registers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir.core import Kernel, Op, Value
from ...ir.folding import is_zero
from ...ir.ops.elementwise import ELEMENTWISE
from ...ir.ops.tiles import Product
from ...ir.slicing import Box
from ...ir.types import TileType
from ..engines.tensor_cores import ACCUMULATORS_PER_THREAD
from ..targets import WARP
from .context import PassContext
from .parts import Parts, shape_of
from .products import is_running_sum

_WARPS = 8
"""The most that products get by default."""


def subtile_products(kernel: Kernel, context: PassContext) -> Kernel:
    """Cuts up a product that is scaled, and added to a sum that fills half of the registers."""
    if context.options.num_warps not in (None, _WARPS):
        return kernel
    is_large = any(_is_large(op) for op in kernel.find("mma"))
    return _Subtiler(kernel).run() if is_large else kernel


def _is_large(product: Op) -> bool:
    (left, _, start), shape = Product.of(product), product.result.shape
    fills = math.prod(shape) == _WARPS * WARP * ACCUMULATORS_PER_THREAD
    is_even = shape[0] % (16 * _WARPS) == 0 and shape[1] % 128 == 0
    return fills and is_even and is_zero(start) and left.dtype.bits <= 16


class _Subtiler(Parts):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        users, parents = kernel.users(), kernel.parents()
        self.terms: set[Value] = set()
        """Large products, and what is made of them position by position, for one use each."""
        self.sums: set[Op] = set()
        """The ops that have added such a term to a total, or that follow from those."""
        for op in kernel.body.walk():
            if op.kind == "mma":
                is_term = _is_large(op) and Product.of(op).right in self.repeatable
            else:
                is_term = op.kind in ELEMENTWISE and not self.terms.isdisjoint(op.operands)
            if not is_term:
                continue
            others = [each for each in op.operands if each not in self.terms]
            is_sum = op.kind in ("add", "sub") and any(map(is_running_sum, others))
            if is_sum or any(each.op in self.sums for each in op.operands if each in self.terms):
                self.sums.add(op)
            takers = users.get(op.result, ())
            if [(u.kind in ELEMENTWISE, parents[u]) for u in takers] == [(True, parents[op])]:
                self.terms.add(op.result)

    def rewrite(self, op: Op) -> Sequence[Value]:
        """The halves go as far as they can, so that the first may be stored before the second."""
        if op not in self.sums or op.result in self.terms:
            return self.copy(op)
        rows, columns = map(range, op.result.shape)
        halves = columns[: len(columns) // 2], columns[len(columns) // 2 :]
        return [self.builder.cat([self.subtile(op, (rows, half)) for half in halves], 1)]

    def subtile(self, op: Op, box: Box) -> Value:
        def operand(value: Value) -> Value:
            if value in self.terms and value.op:
                return self.subtile(value.op, box)
            return self.part(value, box) if value.is_tile else self[value]

        if op.kind == "mma":
            left, right, start = Product.of(op)
            columns = self.part(right, (range(right.shape[0]), box[1]))
            operands = [self[left], columns, self.part(start, box)]
        else:
            operands = list(map(operand, op.operands))
        self.builder.location, type = op.location, TileType(op.result.dtype, shape_of(box))
        return self.builder.value(op.kind, operands, type, **op.attributes)
