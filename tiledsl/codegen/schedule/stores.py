"""Sends tensor-core accumulators out by TMA, so that the warps need not wait for memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from ...ir.core import Kernel, Op, Value
from ...ir.memory_ops import ACCESSES, READS, Access, parameter_behind
from ...ir.rewrite import Rewriter
from ...ir.types import TileType, without_units
from .. import buffers, layouts
from ..targets import WARP


def store_by_tma(kernel: Kernel) -> Kernel:
    return _Storer(kernel).run() if kernel.find("mma") else kernel


class _Storer(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.warps = kernel.attributes["warps"]
        self.fragments = [op.result for op in kernel.find("mma") if op["engine"] == "wgmma"]
        accesses = kernel.find(*ACCESSES)
        self.access_counts = Counter(parameter_behind(op.operands[0]) for op in accesses)
        # A load that is not read-only may be of the same memory under another name.
        self.may_alias = any(not op["read_only"] for op in kernel.find(*READS))
        self.repeated = {op for loop in kernel.find("for") for op in loop.walk()}
        self.rooms: list[Value] = []

    def run(self) -> Kernel:
        self.visit(self.kernel.body.ops)
        for room in self.rooms:
            self.builder.op("drain_stores", [room])
        return self.finish()

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind != "store" or not self.suits_tma(op):
            return self.copy(op)
        access = Access.of(op)
        tile = access.rest[0]
        tile = relayout.operands[0] if (relayout := tile.made_by("relayout")) else tile
        shape = without_units(tile.shape)
        layout = layouts.reshaped(tile.layout, tile.shape, shape)
        if not any((f.shape, f.layout) == (shape, layout) for f in self.fragments):
            return self.copy(op)
        assert layout is not None
        axes = tuple(axis for axis, size in zip(access.axes, tile.shape) if size > 1)
        is_exact = layout.register_count * self.warps * WARP == math.prod(shape)
        if (
            not is_exact
            or layouts.is_replicated(layout)
            or access.axes[op["contiguous"]] != axes[1]
        ):
            return self.copy(op)

        # Each warp has two buffers of 16 rows, and fills one while the other is on its way.
        columns = math.gcd(buffers.warp_columns(layout), 64)
        type = buffers.buffer_type(tile.dtype, 2 * 16 * self.warps, columns)
        self.rooms.append(self.builder.op("alloc", [], [type], depth=0, slots=1).result)
        matrix = self.builder.value("reshape", [self[tile]], TileType(tile.dtype, shape, layout))
        place = [self[value] for value in access.place]
        self.builder.op("tma_store", [*place, matrix, self.rooms[-1]], axes=axes)
        return []

    def suits_tma(self, op: Op) -> bool:
        access = Access.of(op)
        # TMA writes whole 16-byte pieces, and keeps no order with other accesses or trips.
        return (
            op["boxed"]
            and op["whole_vectors"]
            and access.array.dtype.itemsize == 2
            and len(access.rest) == 1
            and self.access_counts[access.array] == 1
            and not self.may_alias
            and op not in self.repeated
        )
