"""What the tensor cores' engines share: their dtypes, and accumulators in fragments of 16 rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from ...ir.core import Op
from ...ir.dtypes import DType
from ...ir.ops.tiles import Product, scales_of
from ...ir.types import Layout, Shape
from .. import layouts
from ..advice import Miss, Remedy
from ..layouts import ceil_div, divisors, power_of_two, round_up
from ..targets import WARP, Options, Target
from .engine import Engine, Obstacle

SMALLEST_PRODUCT = 16 * 8 * 8
ACCUMULATORS_PER_THREAD = 128
_DTYPES = {
    *((name, "f32") for name in ("f16", "bf16", "tf32", "f8e4m3", "f8e5m2", "f4e2m1")),
    *((name, "i32") for name in ("i8", "u8")),
}
_SCALED_KINDS = {1: "mxf8f6f4", 2: "mxf4", 4: "mxf4nvf4"}
_PTX_TYPES = {"i8": "s8", "i32": "s32", "f8e4m3": "e4m3", "f8e5m2": "e5m2", "f4e2m1": "e2m1"}


def ptx_types(product: Op) -> tuple[str, str]:
    """PTX's names for the dtypes of the accumulator and of the factors."""
    left, _, accumulator = Product.of(product)
    total, factor = (_PTX_TYPES.get(v.dtype.name, v.dtype.name) for v in (accumulator, left))
    return total, factor


def k_step(dtype: DType) -> int:
    """An instruction takes 32 bytes of each row."""
    return 32 // dtype.itemsize


def scaled_kind(product: Op) -> tuple[str, int]:
    """PTX's words for a block-scaled product, and how many scales a row has in each step."""
    left, scales = Product.of(product).left, scales_of(product)[0]
    count = scales.shape[1] * k_step(left.dtype) // product["k"]
    return f"kind::{_SCALED_KINDS[count]}.block_scale.scale_vec::{count}X", count


def least_warps(area: int) -> int:
    return power_of_two(ceil_div(area, WARP * ACCUMULATORS_PER_THREAD), 8)


class TensorCores(Engine):
    uses_tensor_cores = True
    warps_together = 1
    """The warps that issue an instruction together, one above another."""

    def takes(self, dtype: DType) -> bool:
        return dtype.name != "f64"

    def obstacle(self, product: Op, target: Target, options: Options) -> Obstacle | None:
        left, _, total = Product.of(product)
        (rows, k), columns, dtype = left.shape, total.shape[1], left.dtype
        if dtype.name == "f32":
            reason = "f32 factors are multiplied as true f32"
            return Obstacle(Miss.TENSOR_CORES, reason, Remedy.NARROW_FACTORS)
        if dtype.name in ("bf16", "tf32") and not target.has_wide_mma:
            reason = f"those of {target.name} do not take {dtype}"
            return Obstacle(Miss.TENSOR_CORES, reason, Remedy.NARROW_FACTORS)
        if (dtype.name, total.dtype.name) not in _DTYPES:
            reason = f"they sum no products of {dtype} in {total.dtype}"
            return Obstacle(Miss.TENSOR_CORES, reason, Remedy.SUM_IN_32_BITS)
        if rows * columns * k < SMALLEST_PRODUCT:
            reason = f"they take no {rows}x{columns}x{k} product"
            return Obstacle(Miss.TENSOR_CORES, reason, Remedy.LARGER_PRODUCT)
        return None

    def attributes(self, shape: Shape, warps: int, is_chained: bool) -> dict[str, Any]:
        """`warps` is the grid of warps that pads least, and then loads least."""

        def cost(grid: tuple[int, int]) -> tuple[int, ...]:
            rows, columns = (round_up(ceil_div(size, n), 16) for size, n in zip(shape, grid))
            loads = grid[1] if is_chained or self.warps_together > 1 else rows + columns
            return rows * columns, loads, math.prod(grid)

        return {"warps": min(self.grids(shape, warps), key=cost)}

    def grids(self, shape: Shape, warps: int) -> Iterator[tuple[int, int]]:
        """The warps that can go down and across. Any others repeat their work."""
        downs = (down for down in divisors(warps) if down % self.warps_together == 0)
        return ((down, across) for down in downs for across in divisors(warps // down))

    def padded_k(self, dtype: DType, k: int) -> int:
        return round_up(k, k_step(dtype))

    def transposes(self, dtype: DType) -> bool:
        return dtype.bits == 16

    def takes_left_in_registers(self, dtype: DType, is_invariant: bool) -> bool:
        return dtype.bits == 16

    def accumulator_layout(self, product: Op, threads: int) -> Layout:
        return layouts.fragment(product.result.shape, threads, product["warps"])

    def left_layout(self, product: Op, threads: int) -> Layout:
        """Warps that share rows of the accumulator each hold all of those rows of the factor."""
        shape = product.result.shape[0], product["k"]
        run = 4 // Product.of(product).left.dtype.itemsize
        return layouts.fragment(shape, threads, (product["warps"][0], 1), run)
