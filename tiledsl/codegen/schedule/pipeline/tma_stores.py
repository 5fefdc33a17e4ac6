"""Sends tensor-core accumulators out by TMA, so that the warps need not wait for memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ....ir.core import Kernel, Op, Value
from ....ir.ops.arrays import parameters_behind
from ....ir.ops.memory import ACCESSES, READS, Access, accessed_tile
from ....ir.rewrite import Rewriter
from ....ir.types import TileType, without_units
from ... import buffers, layouts
from ...advice import Miss, Remedy
from ...journal import remark
from ...program import STORED_ROWS
from ...targets import WARP
from ..context import PassContext, Strategy


def store_by_tma(kernel: Kernel, context: PassContext) -> Kernel:
    """Sends accumulators out by `stmatrix` and TMA."""
    engines = context.target.tma_engines if context.strategy is not Strategy.PIECEWISE else ()
    return _Storer(kernel, engines).run() if engines and kernel.find("mma") else kernel


class _Storer(Rewriter):
    def __init__(self, kernel: Kernel, engines: tuple[str, ...]) -> None:
        super().__init__(kernel)
        self.warps = kernel.attributes["warps"]
        self.fragments = [op.result for op in kernel.find("mma") if op["engine"] in engines]
        accesses = kernel.find(*ACCESSES)
        self.access_counts = Counter(
            p for op in accesses for p in parameters_behind(op.operands[0])
        )
        # A load that is not read-only may be of the same memory under another name.
        self.may_alias = any(not op["read_only"] for op in kernel.find(*READS))
        self.repeated = kernel.repeated()

    def rewrite(self, op: Op) -> Sequence[Value]:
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
        layout = layouts.reshaped(tile.layout, tile.shape, shape)
        if not any((f.shape, f.layout) == (shape, layout) for f in self.fragments):
            return self.copy(op)
        if len(box) > 1 and (box[-1] % STORED_ROWS or not op["boxed"]):
            return self.copy(op)
        assert layout is not None
        is_exact = layout.register_count * self.warps * WARP == math.prod(shape)
        columns = math.gcd(buffers.warp_columns(layout), 64)
        fills_warps = is_exact and not layouts.is_replicated(layout)
        # A single row can be sent only from a multiple of 128 bytes.
        is_box = op["boxed"] or (op["row_boxed"] and columns == 64)
        if obstacle := self.obstacle(op, axes[-1], is_box, fills_warps):
            remark(op.location, Miss.TMA_STORE, *obstacle)
            return self.copy(op)

        # Each warp has two buffers of 16 rows, and fills one while the other is on its way.
        type = buffers.buffer_type(tile.dtype, 2 * 16 * self.warps, columns)
        allocation = self.builder.op("alloc", [], [type], depth=0, slots=1).result
        matrix = self.builder.value("reshape", [self[tile]], TileType(tile.dtype, shape, layout))
        place = [self[value] for value in access.place]
        cut: dict[str, Any] = {} if op["boxed"] else {"rows": shape[0]}
        cut |= {"box": tuple(box)} if len(box) > 1 else {}
        self.builder.op("tma_store", [*place, matrix, allocation], axes=axes, **cut)
        return []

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
