"""Combines a block's atomic updates before they reach global memory, if no old value is used.

Updates that an axis sends to one element are reduced along it. Those that data scatters are
tallied in shared memory, if the array has few elements beside the tile.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from ...ir.core import Constant, Kernel, Op, Value
from ...ir.dtypes import DType, boolean, i32, i64
from ...ir.ops.indexed import Indexing, elementwise_kind
from ...ir.rewrite import Rewriter
from ...ir.types import TileType, resized
from ..tallies import is_worth_tallying
from .context import PassContext


def combine_atomics(kernel: Kernel, context: PassContext) -> Kernel:
    """Combines updates whose old values go unused, in the block, before they are sent."""
    return _Combiner(kernel).run() if kernel.find("atomic") else kernel


def _identity(operation: str, dtype: DType) -> Constant:
    if dtype.is_float:
        return Constant({"add": -0.0, "max": -math.inf, "min": math.inf}[operation], dtype)
    least, greatest = dtype.limits
    return Constant({"max": least, "min": greatest, "and": -1}.get(operation, 0), dtype)


class _Combiner(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.users = kernel.users()

    def rewrite(self, op: Op) -> Sequence[Value]:
        # Sixteen bits would round the block's own sums.
        commutes = op.kind == "atomic" and op["operation"] not in ("exchange", "cas")
        if not commutes or op.result in self.users or op.result.dtype.bits < 32:
            return self.copy(op)
        array, mask, *indices, values = self.operands(op)
        update = Indexing(array, mask, indices, [values])
        for axis, size in enumerate(values.shape):
            if size > 1 and all(_is_repeated(index, axis) for index in update.indices):
                update = self.reduced(update, op["operation"], axis)
        facts = op.attributes if update.values[0].shape == values.shape else self.plain(op, update)
        if is_worth_tallying(update.values[0], bins := op.attributes.get("bins", 0)):
            update = self.tallied(update, op["operation"], bins)
            facts = self.plain(op, update)
        array, mask, indices, (values,) = update
        self.builder.op("atomic", [array, mask, *indices, values], [values.type], (), None, **facts)
        return []

    def plain(self, op: Op, update: Indexing) -> dict[str, object]:
        long = [axis for axis, size in enumerate(update.values[0].shape) if size > 1]
        return {"operation": op["operation"], "contiguous": max(long, default=None), "vector": 1}

    def reduced(self, update: Indexing, operation: str, axis: int) -> Indexing:
        build, (array, mask, indices, (values,)) = self.builder, update
        identity, shape = _identity(operation, values.dtype), resized(values.shape, axis, 1)
        combine = functools.partial(build.elementwise, elementwise_kind(operation))
        total = build.reduce(
            build.elementwise("select", mask, values, identity), axis, identity, combine
        )
        if mask.is_tile:
            either = functools.partial(build.elementwise, "or")
            mask = build.reduce(mask, axis, Constant(False, boolean), either)
        indices = [
            build.broadcast(i.op.operands[0], shape) if i.op and i.is_tile else i for i in indices
        ]
        return Indexing(array, mask, indices, [total])

    def tallied(self, update: Indexing, operation: str, bins: int) -> Indexing:
        build, calculate = self.builder, self.builder.elementwise
        array, mask, indices, (values,) = update
        sizes = {
            axis: build.cast(build.value("dim", [array], TileType(i64), axis=axis), i32)
            for axis, index in enumerate(indices)
            if index.is_tile
        }
        flat: Value = Constant(0, i32)
        for axis, size in sizes.items():  # An axis of extent 1 repeats.
            index = calculate("select", calculate("eq", size, 1), 0, build.cast(indices[axis], i32))
            flat = calculate("add", calculate("mul", flat, size), index)
        identity, type = _identity(operation, values.dtype), TileType(values.dtype, (bins,))
        operands = [mask, build.broadcast(flat, values.shape), values, identity]
        totals = build.value("tally", operands, type, operation=operation)
        rest, indices = build.value("iota", [], TileType(i32, (bins,))), list(indices)
        for axis, size in reversed(sizes.items()):
            is_first = axis == min(sizes)
            indices[axis] = rest if is_first else calculate("mod", rest, size)
            rest = rest if is_first else calculate("floordiv", rest, size)
        bits = (calculate("bitcast", each, dtype=i32) for each in (totals, identity))
        return Indexing(array, calculate("ne", *bits), indices, [totals])


def _is_repeated(index: Value, axis: int) -> bool:
    source = spread.operands[0] if (spread := index.made_by("broadcast")) else index
    return source.is_scalar or source.shape[axis] == 1
