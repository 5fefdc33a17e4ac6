"""The kernel that adds up the copies of a sum, and rounds the total. Given none, it clears."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...errors import Location
from ...ir.builder import Builder
from ...ir.core import Constant, Kernel, Region, Value
from ...ir.dtypes import DType, i32, i64
from ...ir.ops.sums import wide_dtype
from ...ir.types import ArrayType, Shape, TileType

TILE_ELEMENTS = 8192
NARROWEST, WIDEST = 8, 1024
"""Of the part of the sum that a block makes."""
ENOUGH_BLOCKS = 256
_INDEX = TileType(i64)


def _power_of_four(at_least: int) -> int:
    return 1 << (max(at_least - 1, 0).bit_length() + 1) // 2 * 2


def merging_tile(copies: int, shape: Shape) -> Shape:
    """A small sum takes many copies at a time. Powers of 4 let few variants serve all sizes."""
    width = min(max(_power_of_four(math.prod(shape) // ENOUGH_BLOCKS), NARROWEST), WIDEST)
    piece: Shape = ()
    for extent in reversed(shape):
        piece = min(_power_of_four(extent), width // math.prod(piece)), *piece
    return min(_power_of_four(copies), TILE_ELEMENTS // math.prod(piece)), *piece


def merging_kernel(name: str, dtype: DType, tile: Shape, location: Location | None) -> Kernel:
    """It takes the sum and then its copies, which lie along a first axis of their own."""
    (depth, *piece), zero = tile, Constant(0, wide_dtype(dtype))
    total = Value(ArrayType(dtype, len(piece)), name="total")
    copies = Value(ArrayType(zero.dtype, len(tile)), name="copies")
    build = Builder(body := Region([total, copies]))
    build.location, calculate = location, build.elementwise

    def extent(array: Value, axis: int) -> Value:
        return build.value("dim", [array], _INDEX, axis=axis)

    def counts(
        origins: Sequence[Value], limits: Sequence[Value], sizes: Sequence[int]
    ) -> list[Value]:
        return [
            build.value("overlap", [origin, limit], TileType(i32), size=size)
            for origin, limit, size in zip(origins, limits, sizes)
        ]

    extents = [extent(total, axis) for axis in range(len(piece))]
    grid = [calculate("floordiv", calculate("add", n, s - 1), s) for n, s in zip(extents, piece)]
    block = build.op("blocks", grid, [_INDEX] * len(grid)).results
    origins = [calculate("mul", index, size) for index, size in zip(block, piece)]
    zeros = build.broadcast(zero, tile)
    with build.region(Value(_INDEX, name="copy"), Value(zeros.type, name="sums")) as trip:
        first, sums = trip.arguments
        place = [copies, first, *origins]
        place += counts([first, *origins], [extent(copies, 0), *extents], tile)
        loaded = build.value("load", place, zeros.type, axes=tuple(range(len(tile))))
        build.finish([calculate("add", sums, loaded)])
    bounds = [Constant(0, i64), extent(copies, 0), Constant(depth, i64)]
    sums = build.op("for", [*bounds, zeros], [zeros.type], [trip]).result
    merged = build.sum(sums, 0)
    rounded = build.cast(build.reshape(merged, tuple(piece)), dtype)
    place = [total, *origins, *counts(origins, extents, piece)]
    build.op("store", [*place, rounded], axes=tuple(range(len(piece))))
    return Kernel(name, body)
