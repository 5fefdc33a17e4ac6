"""Sends tensor-core accumulators out by TMA, so that the warps need not wait for memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ....ir.core import Kernel, Op, Value
from ....ir.dtypes import f32
from ....ir.ops.arrays import parameters_behind
from ....ir.ops.memory import ACCESSES, READS, Access, accessed_tile
from ....ir.ops.tiles import is_asynchronous
from ....ir.rewrite import Rewriter
from ....ir.types import Layout, Shape, SharedType, TileType, without_units
from ... import buffers, layouts
from ...advice import Miss, Remedy
from ...engines import engine_of
from ...journal import remark
from ...program import STORED_ROWS
from ...targets import WARP
from ..context import PassContext, Strategy
from .boxes import Box
from .updates import updated_loads


def store_by_tma(kernel: Kernel, context: PassContext) -> Kernel:
    """Sends accumulators out by TMA, to be stored or atomically added."""
    engines, products = context.target.tma_engines, kernel.find("mma")
    # Where TMA feeds `mma.sync`, shared memory is so small that the buffers may take most of it.
    is_spared = context.strategy is Strategy.FRUGAL and any(map(is_asynchronous, products))
    has_room = context.strategy is Strategy.FAST or is_spared
    return _Storer(kernel, engines).run() if engines and products and has_room else kernel


def _columns(tile: Value, layout: Layout) -> int:
    """Of each box."""
    return math.gcd(buffers.warp_columns(layout), buffers.SWIZZLES[0] // tile.dtype.itemsize)


class _Storer(Rewriter):
    def __init__(self, kernel: Kernel, engines: tuple[str, ...]) -> None:
        super().__init__(kernel)
        self.warps = kernel.attributes["warps"]
        self.products = [op for op in kernel.find("mma") if op["engine"] in engines]
        updated = updated_loads(kernel)
        accesses = [op for op in kernel.find(*ACCESSES) if op not in updated]
        self.access_counts = Counter(
            p for op in accesses for p in parameters_behind(op.operands[0])
        )
        # A load that is not read-only may be of the same memory under another name.
        self.may_alias = any(op.kind in READS and not op["read_only"] for op in accesses)
        self.repeated, self.users = kernel.repeated(), kernel.users()
        self.allocations: dict[SharedType, Value] = {}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind == "atomic" and self.add(op):
            return []
        if op.kind != "store" or not accessed_tile(op).is_tile:
            return self.copy(op)
        access = Access.of(op)
        if access.array.dtype.itemsize != 2:  # stmatrix takes no others.
            return self.copy(op)
        tile = access.rest[0]
        tile = relayout.operands[0] if (relayout := tile.made_by("relayout")) else tile
        axes = tuple(axis for axis, size in zip(access.axes, tile.shape) if size > 1)
        *box, width = without_units(tile.shape) or [1]
        shape = math.prod(box), width
        if not (layout := self.as_accumulator(tile, shape)):
            return self.copy(op)
        if len(box) > 1 and (box[-1] % STORED_ROWS or not op["boxed"]):
            return self.copy(op)
        columns, fills_warps = _columns(tile, layout), self.fills_warps(layout, shape)
        # A single row can be sent only from a multiple of 128 bytes.
        is_box = op["boxed"] or (op["row_boxed"] and columns == 64)
        if obstacle := self.obstacle(op, axes[-1], is_box, fills_warps):
            remark(op.location, Miss.TMA_STORE, *obstacle)
            return self.copy(op)

        place = [self[value] for value in access.place]
        cut: dict[str, Any] = {} if op["boxed"] else {"rows": shape[0]}
        cut |= {"box": tuple(box)} if len(box) > 1 else {}
        self.send(place, tile, TileType(tile.dtype, shape, layout), axes=axes, **cut)
        return []

    def add(self, op: Op) -> bool:
        """Atomic sums need no order among themselves, so they may be in a loop."""
        tile, array = op.operands[-1], op.operands[0]
        is_plain_sum = op["operation"] == "add" and op.result not in self.users
        is_boxed = op.attributes.get("boxed")  # One that the block has combined has no facts.
        if not (is_plain_sum and tile.dtype is f32 and is_boxed and tile.rank == 2):
            return False
        layout, box = self.as_accumulator(tile, tile.shape), Box.of(op)
        is_private = self.access_counts[array] == 1 and not self.may_alias
        if not (layout and box and is_private and self.fills_warps(layout, tile.shape)):
            return False
        if op["contiguous"] != 1:
            return False
        place = box.access(self).place
        self.send(place, tile, TileType(f32, tile.shape, layout), axes=box.axes, adds=True)
        return True

    def as_accumulator(self, tile: Value, shape: Shape) -> Layout | None:
        """The layout that some product's sums would have in that shape, if the tile is in it."""
        layout = layouts.reshaped(tile.layout, tile.shape, shape)
        for op in self.products if layout else ():
            alike = Op("mma", op.operands, [TileType(f32, shape)], op.attributes)
            fragment = engine_of(op).accumulator_layout(alike, self.warps * WARP)
            if layouts.is_renaming(layout, fragment):
                return fragment
        return None

    def fills_warps(self, layout: Layout, shape: Shape) -> bool:
        is_exact = layout.register_count * self.warps * WARP == math.prod(shape)
        return is_exact and not layouts.is_replicated(layout)

    def send(self, place: list[Value], tile: Value, matrix: TileType, **details: Any) -> None:
        """Each warp has two buffers of 16 rows, and fills one while the other is on its way."""
        assert matrix.layout is not None
        build, columns = self.builder, _columns(tile, matrix.layout)
        type = buffers.buffer_type(tile.dtype, 2 * STORED_ROWS * self.warps, columns)
        # Stores that each end with the second buffer can take turns at the same two.
        is_even = math.prod(matrix.shape) % math.prod(type.shape) == 0
        shared = self.allocations if is_even else {}
        if type not in shared:
            shared[type] = build.op("alloc", [], [type], depth=0, slots=1).result
        operands = [*place, build.value("reshape", [self[tile]], matrix), shared[type]]
        build.op("tma_store", operands, **details)

    def obstacle(
        self, op: Op, columns: int, is_box: bool, fills_warps: bool
    ) -> tuple[str, Remedy] | None:
        """TMA writes whole 16-byte pieces, and keeps no order with other accesses or trips."""
        access = Access.of(op)
        if len(access.rest) > 1 or access.skips:
            return "some positions inside the tile may be missing", Remedy.FILL_FIRST
        if not (is_box and op["whole_vectors"]) or access.axes[op["contiguous"]] != columns:
            reason = "the rows are not whole, aligned 16-byte pieces that end with the array"
            return reason, Remedy.STORE_WHOLE_ROWS
        if self.access_counts[access.array] > 1 or self.may_alias or op in self.repeated:
            reason = "it is in a loop, or the kernel may also reach this memory in another way"
            return reason, Remedy.STORE_ONCE
        if not fills_warps:
            return "the tile does not fill its warps", Remedy.FILL_WARPS
        return None
