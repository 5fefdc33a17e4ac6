"""Estimates what a choice of layouts costs a thread, in the time of a simple instruction."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator

from ....ir.core import Kernel, Op, Region, Value
from ....ir.ops.elementwise import ELEMENTWISE
from ....ir.ops.indexed import INDEXED
from ....ir.ops.memory import ACCESSES, accessed_tile
from ....ir.types import Digit, Layout, Shape
from ... import exchange, layouts
from ...access_facts import LINE_BYTES, VECTOR_BYTES, widest_run
from ...dense import dense_run, inner_axes, row_axis
from ...layouts import ceil_div
from ...targets import WARP
from .classes import backward, tiles_of
from .needs import SECTOR_BYTES, Needs

TRIPS = 8
"""What a loop is taken to run for."""
MEMORY_INSTRUCTION = 4
"""A load, a store or a shuffle: four schedulers share the unit that runs those."""
BARRIER = 40
BYTE = 2
"""What no layout saves of a byte's way to or from global memory."""
_FAR = 1 << 32
"""A pitch that is not known."""


def _weighed(region: Region, weight: int) -> Iterator[tuple[Op, int]]:
    for op in region.ops:
        if tiles_of(op.operands + op.results):
            yield op, weight
        for inner in op.regions:
            yield from _weighed(inner, weight * (TRIPS if op.kind == "for" else 1))


def _move(source: Layout, result: Layout) -> float:
    """Through shared memory, some of the way in vectors."""
    return 2 * BARRIER + (source.register_count + result.register_count) * MEMORY_INSTRUCTION / 2


def _access(op: Op, layout: Layout) -> float:
    tile, axis = accessed_tile(op), op["contiguous"]
    run = dense_run(op, layout) or math.gcd(layouts.run_length(layout, axis), widest_run(op))
    pitches, pitch = [_FAR << 16 * each for each in range(tile.rank)], tile.dtype.itemsize
    for each in (*inner_axes(op)[::-1], row_axis(op)) if "dense" in op.attributes else (axis,):
        if each is not None:
            pitches[each], pitch = pitch, pitch * tile.shape[each]
    lines, sectors = _touched(layout.threads, tuple(pitches))
    # Indices that are not neighbours, as the pitches assume, often repeat.
    turns = lines if op.kind in INDEXED else 2 * lines
    return layout.register_count / run * (2 * MEMORY_INSTRUCTION + turns + sectors / 4)


@functools.lru_cache(maxsize=4096)
def _touched(threads: tuple[Digit, ...], pitches: Shape) -> tuple[int, int]:
    """The lines and the sectors that one instruction of a warp reaches."""
    places = layouts.table(threads, len(pitches))[:WARP].tolist()
    starts = [sum(map(operator.mul, place, pitches)) for place in places]
    return len({at // LINE_BYTES for at in starts}), len({at // SECTOR_BYTES for at in starts})


def _combining(op: Op, layout: Layout) -> float:
    """A reduction or a scan."""
    placed = [
        pair for pair in layouts.lanes_and_warps(layout.threads) if pair[1].axis == op["axis"]
    ]
    lanes = math.prod(digit.size for place, digit in placed if place < WARP)
    warps = math.prod(digit.size for place, digit in placed if place >= WARP)
    step = len(op.regions[0].ops) - 1
    words: int = sum(ceil_div(r.dtype.itemsize, 4) for r in op.results)
    own: int = layout.register_count
    totals = layouts.reduced(layout, op["axis"]).register_count
    if op.kind == "scan":
        own, totals = 2 * own, own // layouts.run_length(layout, op["axis"])
    rounds: float = math.log2(lanes) + (warps > 1) * (1 + warps / 2)
    trading = totals * rounds * (step + words * MEMORY_INSTRUCTION) + BARRIER * (warps > 1)
    return float(own * step + trading)


class Costs:
    def __init__(self, kernel: Kernel, needs: Needs) -> None:
        self.needs, classless = needs, needs.classes.classless
        self.weights = dict(_weighed(kernel.body, 1))
        self.ops = [op for op in self.weights if classless.isdisjoint(op.results)] or [Op("yield")]

    def share(self, tile: Value) -> float:
        return max(math.prod(tile.shape) / self.needs.threads, 1)

    def traffic(self, op: Op) -> float:
        tile = accessed_tile(op)
        return float(BYTE * tile.dtype.itemsize * math.prod(tile.shape) / self.needs.threads)

    def floor(self) -> float:
        """No choice costs less."""
        least = 0.0
        for op in self.ops:
            if op.kind in ELEMENTWISE or op.kind in ("reduce", "scan"):
                least += self.weights[op] * self.share(tiles_of(op.operands + op.results)[0])
            elif op.kind in ACCESSES and (tile := accessed_tile(op)).is_tile:
                vectors = self.share(tile) * tile.dtype.itemsize / VECTOR_BYTES
                least += self.weights[op] * (self.traffic(op) + vectors * 4 * MEMORY_INSTRUCTION)
        return least

    def total(self, limit: float = math.inf) -> float:
        """With the layouts that the classes have now. It stops adding once it reaches `limit`."""
        needs, total = self.needs, 0.0
        held: dict[Value, Layout | None] = {}
        moves: dict[tuple[Value, Layout], float] = {}
        for op in self.ops:
            if total + sum(moves.values()) >= limit:
                break
            if op.kind in ("yield", "for", "if"):
                continue
            made = needs.made_in(op)
            wanted = needs.wanted_by(op, made)
            held.update(zip(op.results, made))
            for value, layout in zip(op.operands, wanted):
                if layout and value not in needs.classes.repeatable:
                    source, weight = held.get(value) or needs.own(value), self.weights[op]
                    if not layouts.is_renaming(source, layout):
                        weight = self.weights[value.op] if value.op else weight
                        moves[value, layout] = weight * _move(source, layout)
            taken = next(filter(None, wanted), None)
            total += self.weights[op] * self.of(op, taken, made[0] if made else None)
        return total + sum(moves.values())

    def of(self, op: Op, taken: Layout | None, made: Layout | None) -> float:
        if op.kind in ACCESSES and (layout := made or taken):
            return self.traffic(op) + _access(op, layout)
        if op.kind in ("reduce", "scan") and taken:
            return _combining(op, taken)
        if op.kind in exchange.EXCHANGES and taken and made:
            ready = step(made) if (step := backward(op, op.operands[0])) else None
            stays = ready is not None and layouts.is_renaming(taken, ready)
            return 0 if stays else _move(taken, made)
        return made.register_count if made and op.kind in ELEMENTWISE else 0
