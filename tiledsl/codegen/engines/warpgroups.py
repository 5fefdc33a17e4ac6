"""What wgmma and tcgen05 share: asynchronous products of 64 rows or more, through descriptors."""

from __future__ import annotations

from typing import Any

from ...ir.core import Op, Value
from ...ir.types import Shape
from .. import buffers
from ..advice import Miss, Remedy
from ..emit.state import Emitter
from ..emit.writer import Index, Register, literal
from ..layouts import ceil_div
from ..targets import WARP, WARPGROUP, Options, Target
from .engine import Obstacle
from .tensor_cores import TensorCores, least_warps

ROWS = 64
MOST_ACCUMULATORS = 176

# A descriptor has a start address at bit 0 and two offsets, each in units of 16 bytes.
_UNIT, _FIELD_BITS = 16, 14
_ADDRESS_MASK = (_UNIT << _FIELD_BITS) - 1
_LEADING_OFFSET_BIT, _STRIDE_OFFSET_BIT, _VERSION_BIT, _SWIZZLE_BIT = 16, 32, 46, 62
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


class Warpgroups(TensorCores):
    warps_together = WARPGROUP // WARP

    def obstacle(self, product: Op, target: Target, options: Options) -> Obstacle | None:
        if obstacle := super().obstacle(product, target, options):
            return obstacle
        if (rows := product.result.shape[0]) <= ROWS // 2:
            reason = f"the product has {rows} rows, and {self.name} works on {ROWS}"
            return Obstacle(Miss(self.name), reason, Remedy.TALLER_TILES)
        if options.num_warps not in (None, 4, 8, 12, 16):  # A producer's warpgroup comes on top.
            reason = f"num_warps is {options.num_warps}, and {self.name} needs 4, 8, 12 or 16"
            return Obstacle(Miss(self.name), reason, Remedy.UNSET_WARPS)
        return None

    def takes_fp8(self, target: Target, options: Options) -> bool:
        return not options.precise  # wgmma's keep fewer bits, and PTX promises no more of tcgen05.

    def warps_for(self, products: list[Op], area: int, is_chained: bool, target: Target) -> int:
        groups = ceil_div(max(op.result.shape[0] for op in products), ROWS)
        # A second warpgroup could only split the columns, and chained products need whole rows.
        if groups == 1 and is_chained and area <= WARPGROUP * MOST_ACCUMULATORS:
            return self.warps_together
        return max(least_warps(area), self.warps_together * (groups if groups <= 3 else 2))

    def attributes(self, shape: Shape, warps: int, is_chained: bool) -> dict[str, Any]:
        return super().attributes(shape, warps, is_chained) | {"asynchronous": True}


class Descriptors:
    """The descriptions of the pieces of an operand, from its `first` row or column."""

    def __init__(
        self,
        emitter: Emitter,
        buffer: Value,
        first: Index | int,
        is_k_major: bool,
        version: int = 0,
    ) -> None:
        self.type, self.is_k_major = buffers.type_of(buffer), is_k_major
        start = (emitter[buffer] + self.offset(first, 0) & _ADDRESS_MASK) // _UNIT
        between_slabs = 1 if is_k_major else buffers.slab_bytes(self.type) // _UNIT
        between_eight_rows = 8 * self.type.swizzle // _UNIT
        # The high word is constant, so stepping through the operand takes 32-bit additions.
        self.low = start + (between_slabs % (1 << _FIELD_BITS) << _LEADING_OFFSET_BIT)
        mode = _SWIZZLE_MODES[self.type.swizzle] << _SWIZZLE_BIT | version << _VERSION_BIT
        self.high = literal((between_eight_rows << _STRIDE_OFFSET_BIT | mode) >> 32)
        self.writer = emitter.writer

    def pin(self) -> None:
        """Keeps LLVM from hoisting the descriptors, which would hold registers for a whole loop."""
        self.low = Index(self.writer, self.writer.asm("", outputs=[self.low.register])[0])

    def offset(self, across: Index | int, k: int) -> Index | int:
        row, column = (across, k) if self.is_k_major else (k, across)
        return buffers.plain_offset(self.type, row, column)  # type: ignore[no-any-return]

    def at(self, across: int, k: int) -> Register:
        low = self.low + self.offset(across, k) // _UNIT
        return self.writer.convert("bitcast", self.writer.vector([low.register, self.high]), "i64")
