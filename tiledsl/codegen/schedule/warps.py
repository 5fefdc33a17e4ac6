"""Chooses the number of warps, and for each mma its instruction and its grid of warps."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir.core import Kernel, Op, Value
from ...ir.dtypes import f16
from ...ir.rewrite import Rewriter
from ...ir.types import Shape
from ..layouts import ceil_div, divisors, round_up
from ..targets import WARP, WARPGROUP, Options, Target
from .pipeline.operands import fetchable_load

ELEMENTS_PER_THREAD = 32
ACCUMULATORS_PER_THREAD = 128
MOST_ACCUMULATORS = 176
MAX_ELEMENTS_PER_THREAD = 2048
SMALLEST_TENSOR_CORE_PRODUCT = 16 * 16 * 8
TENSOR_CORE_DTYPES = {
    *((name, "f32") for name in ("f16", "bf16", "tf32", "f8e4m3", "f8e5m2")),
    *((name, "i32") for name in ("i8", "u8")),
}
WIDE_MMA_DTYPES = "bf16", "tf32"


def choose_warps(kernel: Kernel, target: Target, options: Options) -> Kernel:
    kernel = _Widener(kernel, target, options).run()
    products = kernel.find("mma")
    for op in products:
        op.attributes.update(engine=_engine(op, target, options), k=op.operands[0].shape[1])
    largest = largest_tile(kernel)
    size = math.prod(largest.shape) if largest else 1
    suited = _for_products(products, size) if products else _for_tiles(kernel, size)
    warps = options.num_warps or suited
    chained = _is_chained(products)
    for op in products:
        if op["engine"] != "fma":
            op.attributes["warps"] = warp_grid(op.result.shape, warps, op["engine"], chained)
    kernel.attributes["warps"] = warps
    return kernel


def _is_chained(products: list[Op]) -> bool:
    """If one product feeds another, each warp should hold whole rows."""
    lefts = [op.operands[0] for op in products]
    return any(left.dtype.bits == 16 and fetchable_load(left) is None for left in lefts)


class _Widener(Rewriter):
    """Multiplies fp8 as f16, which is exact, except by wgmma, whose fp8 sums keep fewer bits."""

    def __init__(self, kernel: Kernel, target: Target, options: Options) -> None:
        super().__init__(kernel)
        self.target, self.options = target, options

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind != "mma" or not op.operands[0].dtype.is_fp8:
            return self.copy(op)
        if _engine(op, self.target, self.options) == "wgmma" and not self.options.precise:
            return self.copy(op)
        *factors, total = self.operands(op)
        return self.copy(op, [*(self.builder.cast(factor, f16) for factor in factors), total])


def _engine(op: Op, target: Target, options: Options) -> str:
    (rows, depth), columns = op.operands[0].shape, op.result.shape[1]
    dtype = op.operands[0].dtype
    if (dtype.name, op.result.dtype.name) not in TENSOR_CORE_DTYPES:
        return "fma"
    if dtype.name in WIDE_MMA_DTYPES and not target.has_wide_mma:
        return "fma"
    if rows * columns * depth < SMALLEST_TENSOR_CORE_PRODUCT:
        return "fma"
    # wgmma wants whole warpgroups, and room for the producer's.
    warps_suit = options.num_warps in (None, 4, 8, 12, 16)
    return "wgmma" if target.is_hopper and rows > 32 and warps_suit else "mma_sync"


def largest_tile(kernel: Kernel) -> Value | None:
    """Of the tiles that registers will hold: all but those that go straight to an mma."""
    tiles = [
        value
        for op in kernel.body.walk()
        if op.kind not in ("permute", "reshape")
        for value in (*op.operands, *(op.results if op.kind != "load" else ()))
        if value.is_tile and not (op.kind == "mma" and fetchable_load(value))
    ]
    return max(tiles, key=lambda tile: math.prod(tile.shape), default=None)


def oversized_tile(kernel: Kernel) -> Value | None:
    """A tile that the kernel's warps cannot hold."""
    tile, most = largest_tile(kernel), kernel.attributes["warps"] * WARP * MAX_ELEMENTS_PER_THREAD
    return tile if tile and math.prod(tile.shape) > most else None


def power_of_two(at_least: int, most: int) -> int:
    return min(1 << (at_least - 1).bit_length(), most)


def _for_tiles(kernel: Kernel, size: int) -> int:
    # More warps on a small tile hide more latency, unless they have to trade partial results.
    few = power_of_two(ceil_div(size, WARP * (8 if kernel.find("reduce", "scan") else 4)), 4)
    # Sixteen warps would pad a tile that is only a little too large for eight.
    most = 16 if size > 12 * WARP * ELEMENTS_PER_THREAD else 8
    many = power_of_two(ceil_div(size, WARP * ELEMENTS_PER_THREAD), most)
    # Thirty-two warps leave a thread only 64 registers, so they come last.
    return 32 if size > 16 * WARP * 2 * ELEMENTS_PER_THREAD else max(few, many)


def _for_products(products: list[Op], largest_size: int) -> int:
    area = max(sum(math.prod(op.result.shape) for op in products), largest_size)
    needed = power_of_two(ceil_div(area, WARP * ACCUMULATORS_PER_THREAD), 8)
    heights = [op.result.shape[0] for op in products if op["engine"] == "wgmma"]
    if heights:
        groups = ceil_div(max(heights), 64)
        # A second warpgroup could only split the columns, and chained products need whole rows.
        if groups == 1 and _is_chained(products) and area <= WARPGROUP * MOST_ACCUMULATORS:
            return 4
        return max(needed, 4 * (groups if groups <= 3 else 2))
    if all(op["engine"] == "fma" for op in products):
        return power_of_two(ceil_div(area, WARP * 16), 8)
    return max(needed, power_of_two(ceil_div(area, 16 * 16), 4))


def warp_grid(shape: Shape, warps: int, engine: str, chained: bool) -> tuple[int, int]:
    def cost(grid: tuple[int, int]) -> tuple[int, ...]:
        rows, columns = (round_up(ceil_div(size, n), 16) for size, n in zip(shape, grid))
        loads = grid[1] if chained or engine == "wgmma" else rows + columns
        return rows * columns, loads, math.prod(grid)

    grids = [
        (down, across)
        for down in divisors(warps)
        for across in divisors(warps // down)
        if engine != "wgmma" or down % 4 == 0
    ]
    return min(grids, key=cost)
