"""Estimates how many registers a thread needs, from the tiles that are alive at once."""

from __future__ import annotations

import math
from collections.abc import Callable

from ...ir.core import Kernel, Op, Region, Value
from ...ir.ops.elementwise import ELEMENTWISE
from ...ir.ops.memory import READS
from ...ir.ops.scheduled import is_copied_by_producer, is_produced
from ...ir.types import TileType
from .. import program
from ..layouts import ceil_div
from ..targets import REGISTER_FILE, WARP, registers_per_consumer

MOST_REGISTERS = 255
BESIDE_TILES = 40
"""For addresses, counters and what is worked out on the way."""
LEAST_BESIDE_TILES = 20
"""With fewer, ptxas spills even though it works addresses out again."""
VIEWS = "iota", "broadcast", "reshape", "permute"
"""They take no registers of their own."""


def registers(value: Value) -> int:
    if not isinstance(value.type, TileType):
        return 0
    return ceil_div((value.layout.register_count if value.shape else 1) * value.dtype.itemsize, 4)


def spare_registers(kernel: Kernel, loop: Op) -> int:
    """How many more a thread could hold all through a loop, and not spill."""
    threads = WARP * kernel.attributes["warps"] // program.blocks_per_tile(kernel)
    fetches = list(filter(is_produced, kernel.body.walk()))
    limit = REGISTER_FILE // threads
    if fetches or kernel.find("warp_specialise"):
        copies = kernel.find("produce_copy", "produce_gathered")
        limit = registers_per_consumer(
            threads, any([*copies, *map(is_copied_by_producer, fetches)])
        )
    return min(limit, MOST_REGISTERS) - BESIDE_TILES - _Liveness(kernel, registers).peaks[loop]


def would_spill(kernel: Kernel, loop: Op) -> bool:
    return spare_registers(kernel, loop) + BESIDE_TILES < LEAST_BESIDE_TILES


def live_registers(kernel: Kernel) -> dict[Op, int]:
    """The registers that a thread's tiles take after each op."""
    return _Liveness(kernel, registers).after


def peak_words(kernel: Kernel) -> int:
    """For the whole block, before there are layouts. A loop's loads are also held a trip ahead."""

    def words(tile: Value) -> int:
        return ceil_div(math.prod(tile.shape) * tile.dtype.itemsize, 4)

    liveness = _Liveness(kernel, words)
    loads = {
        loop: [op for op in loop.regions[0].ops if op.kind in READS] for loop in kernel.find("for")
    }
    in_loops = (
        liveness.peaks[loop] + sum(words(op.result) for op in own) for loop, own in loads.items()
    )
    return max([liveness.most, *in_loops])


class _Liveness:
    def __init__(self, kernel: Kernel, size: Callable[[Value], int]) -> None:
        self.size = size
        self.sources: dict[Value, set[Value]] = {}
        """For a tile that takes no registers of its own: those that it is made from when used."""
        for op in kernel.body.walk():
            tiles = [value for value in op.operands if value.is_tile]
            is_index = op.kind in ELEMENTWISE and not op.result.dtype.is_float
            if op.kind in VIEWS or (is_index and all(tile in self.sources for tile in tiles)):
                self.sources[op.result] = self.held(tiles)
        self.peaks: dict[Op, int] = {}
        self.after: dict[Op, int] = {}
        self.most = self.peak(kernel.body, set())

    def held(self, values: list[Value]) -> set[Value]:
        return {each for v in values if v.is_tile for each in self.sources.get(v, (v,))}

    def peak(self, region: Region, live: set[Value]) -> int:
        """`live` is what the code after the region needs."""
        most = 0
        for op in reversed(region.ops):
            self.after[op] = sum(map(self.size, live))
            most = max(most, self.after[op])
            live = live - set(op.results)
            if op.kind in ("for", "if", "warp_specialise"):
                inside = [inner for each in op.regions for inner in each.walk()]
                made = {value for inner in inside for value in inner.results}
                made.update(
                    v for inner in (op, *inside) for r in inner.regions for v in r.arguments
                )
                live |= self.held([value for inner in inside for value in inner.operands]) - made
                self.peaks[op] = max(self.peak(each, live) for each in op.regions)
                most = max(most, self.peaks[op])
            live = live | self.held(op.operands)
        return most
