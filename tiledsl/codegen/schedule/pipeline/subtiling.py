"""Works out an epilogue in subtiles of some columns, and stores each before it starts the next.

A prefetched tile then never has to be in registers all at once, beside the whole accumulator.
Nor does the first half of a product that `subtile_products` has cut, beside the second.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.core import Kernel, Op, Value, slice_of
from ....ir.ops.elementwise import ELEMENTWISE
from ....ir.ops.memory import Access
from ....ir.rewrite import Rewriter
from ....ir.types import TileType
from ... import layouts
from ..context import PassContext


def subtile_epilogue(kernel: Kernel, context: PassContext) -> Kernel:
    """Works out and stores an epilogue with a prefetched tile a few columns at a time."""
    kernel = _EarlyStorer(kernel).run() if kernel.find("cat") else kernel
    return _Subtiler(kernel).run() if kernel.find("shared_load") else kernel


def _halves_to_store_early(kernel: Kernel, store: Op) -> list[Value]:
    """The two parts of its tile, if a product comes between them."""
    ops, access = kernel.body.ops, Access.of(store)
    (tile, buffer), half = access.rest, access.rest[0].shape[1] // 2
    parts = cat.operands if (cat := tile.made_by("cat")) else []
    places = [
        ops.index(part.op)
        for part in parts
        if part.op in ops and part.type == _subtile_type(tile, half)
    ]
    if not len(places) == len(parts) == 2 or half % (2 * buffer.shape[1]):
        return []
    first, second = places
    is_placed = not any(value.op in ops[first:] for value in access.place)
    return parts if is_placed and any(op.kind == "mma" for op in ops[first:second]) else []


class _EarlyStorer(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        stores = (op for op in kernel.body.ops if op.kind == "tma_store")
        self.halves = {store: _halves_to_store_early(kernel, store) for store in stores}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind == "alloc" and op.result in self.copies:
            return [self[op.result]]
        if self.halves.get(op):
            return []
        results = self.copy(op)
        for store, halves in self.halves.items():
            for half, tile in zip(op.results, results):
                if half in halves:
                    if (allocation := store.operands[-1].op) is not None:
                        self.keep(allocation, self.rewrite(allocation))
                    _store_from(self, store, halves.index(half) * half.shape[1], tile)
        return results


def _store_from(copies: Rewriter, store: Op, start: int, tile: Value) -> None:
    """A copy of the store, for the columns from `start`."""
    operands, column = copies.operands(store), 1 + store["axes"][-1]
    operands[-2], copies.builder.location = tile, store.location
    operands[column] = copies.builder.elementwise("add", operands[column], start)
    copies.copy(store, operands)


def _subtile_type(tile: Value, width: int) -> TileType | None:
    layout = layouts.unstacked(tile.layout, tile.rank - 1, width)
    return TileType(tile.dtype, (*tile.shape[:-1], width), layout) if layout else None


def _works_by_subtiles(op: Op, width: int) -> bool:
    if op.kind == "reshape":
        (source,) = op.operands
        return source.shape[-1:] == op.result.shape[-1:] and bool(_subtile_type(source, width))
    return op.kind in ELEMENTWISE or (
        op.kind == "shared_load" and op["axes"][-1] == op.result.rank - 1
    )


class _Subtiler(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind != "tma_store":
            return self.copy(op)
        tile, allocation = Access.of(op).rest
        width = 2 * allocation.shape[1]  # A subtile fills both of a warp's buffers.
        is_prefetched = any(value.made_by("shared_load") for value in slice_of([tile]))
        # Each store works its subtiles out anew, which gains nothing if there is only one.
        has_several = tile.shape[1] > width and tile.shape[1] % width == 0
        if not is_prefetched or not has_several or not _subtile_type(tile, width):
            return self.copy(op)
        for start in range(0, tile.shape[1], width):
            _store_from(self, op, start, self.subtile(tile, start, width))
        return []

    def subtile(self, tile: Value, start: int, width: int) -> Value:
        build, ops, wanted = self.builder, list(self.kernel.body.walk()), {tile}
        for op in reversed(ops):
            if not wanted.isdisjoint(op.results) and _works_by_subtiles(op, width):
                wanted.update(operand for operand in op.operands if operand.is_tile)
        subtiles: dict[Value, Value] = {}
        made = [(op, value) for op in ops for value in op.results if value in wanted]
        for op, value in made:
            build.location, type = op.location, _subtile_type(value, width)
            assert type is not None
            if _works_by_subtiles(op, width):
                operands = [subtiles.get(operand) or self[operand] for operand in op.operands]
                details = op.attributes | ({"start": start} if op.kind == "shared_load" else {})
                subtiles[value] = build.value(op.kind, operands, type, **details)
            else:
                place = {"axis": value.rank - 1, "start": start, "step": 1}
                subtiles[value] = build.value("slice", [self[value]], type, **place)
        return subtiles[tile]
