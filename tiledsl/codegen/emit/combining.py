"""What reductions and scans share: combining items, and passing them between lanes and warps."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

from ...ir.core import Op, Value
from ...ir.types import Shape
from .. import layouts, partials
from ..access_facts import VECTOR_BYTES
from ..partials import Placed, Trade
from ..targets import WARP
from . import shapes, transfers
from .state import Emitter, Registers
from .transfers import Address
from .writer import TRUE, Index, Register, literal

LEAST_UNDER_ONE_BRANCH = 8
"""Of the items that only some lanes write. ptxas may give each of them a branch of its own."""
Item = tuple[Register, ...]
"""One element of each of the tiles that are combined together."""
Items = dict[Shape, Item]
"""A thread's items, by their offsets from its first."""


class Combiner:
    def __init__(self, emitter: Emitter, op: Op) -> None:
        self.emitter, self.writer, self.op = emitter, emitter.writer, op
        self.tiles = tiles = op.operands[: len(op.results)]
        self.identity = tuple(emitter.scalar(value) for value in op.operands[len(tiles) :])
        self.layout, self.axis, self.rank = tiles[0].layout, op["axis"], tiles[0].rank
        self.size = tiles[0].shape[self.axis]
        self.placed = layouts.lanes_and_warps(self.layout.threads)
        self.trades = partials.trades(op)
        self.scratch = op.attributes.get("scratch", 0)

    def held(self, tiles: Sequence[Value], limit: Index | int) -> Items:
        """This thread's items, with the identity from `limit` on."""
        limits = shapes.limited(self.layout, self.rank, self.axis, limit)
        columns = [
            shapes.filled(self.emitter, self.emitter[tile], self.layout, limits, identity)
            for tile, identity in zip(tiles, self.identity)
        ]
        return dict(zip(layouts.register_places(self.layout, self.rank), zip(*columns)))

    def combine(self, earlier: Item | None, later: Item | None) -> Item:
        """None stands for the identity."""
        if earlier is None or later is None:
            return earlier or later or self.identity
        results = self.emitter.emit(self.op.regions[0], [[r] for r in earlier + later])
        self.writer.locate(self.op.location)
        return tuple(register for (register,) in results)

    def total(self, items: Sequence[Item]) -> Item:
        """Pairwise, for accuracy and for instructions that do not wait on each other."""
        if len(items) == 1:
            return items[0]
        half = len(items) // 2
        return self.combine(self.total(items[:half]), self.total(items[half:]))

    def select(self, condition: Register, a: Item, b: Item) -> Item:
        return tuple(self.writer.select(condition, *pair) for pair in zip(a, b))

    def words(self, item: Item) -> Registers:
        """An item in i32s."""
        parts = (word for register in item for word in transfers.to_words(self.writer, [register]))
        return [self.writer.convert("zext", word, "i32") for word in parts]

    def item(self, words: Iterator[Register]) -> Item:
        """The item that the next few of `words` hold."""
        elements: Registers = []
        for dtype in (result.dtype for result in self.op.results):
            type = "i32" if dtype.itemsize >= 4 else "i16"
            taken = itertools.islice(words, max(dtype.itemsize // 4, 1))
            parts = [self.writer.convert("trunc", word, type) for word in taken]
            elements += transfers.from_words(self.writer, parts, dtype, 1)
        return tuple(elements)

    def shuffle(self, item: Item, mode: str, lane: Index | int) -> Item:
        operands = self.emitter.index(lane).register, literal(0 if mode == "up" else WARP - 1)
        name = f"llvm.nvvm.shfl.sync.{mode}.i32"
        return self.item(
            self.writer.call("i32", name, literal(-1), word, *operands) for word in self.words(item)
        )

    def number(self, digits: Sequence[Placed]) -> Index:
        """The number that some of this thread's digits make."""
        value = self.emitter.index(0)
        for place, digit in reversed(digits):
            value = value * digit.size + self.emitter.digit(place, digit)
        return value

    def publish(self, trade: Trade, items: Items, first: Index, step: int) -> list[Index]:
        """Write items `step` apart from element `first` on, in an area for each tile."""
        emitter, areas = self.emitter, []
        speaks = emitter.is_first(p for p in self.placed if p not in trade.warps + trade.others)
        for result in self.op.results:
            areas.append(emitter.shared + self.scratch)
            self.scratch += trade.nbytes(result.dtype)
        is_branch = speaks != TRUE and len(items) >= LEAST_UNDER_ONE_BRANCH
        with self.writer.when(speaks) if is_branch else contextlib.nullcontext():
            for place, item in enumerate(items.values()):
                self.write(areas, first, place * step, item, TRUE if is_branch else speaks)
        emitter.barrier()
        return areas

    def addresses(self, areas: list[Index], first: Index, offset: int) -> list[Address]:
        sizes = (result.dtype.itemsize for result in self.op.results)
        return [Address(area + first * size, offset * size) for area, size in zip(areas, sizes)]

    def write(
        self, areas: list[Index], first: Index, offset: int, item: Item, when: Register = TRUE
    ) -> None:
        for address, register in zip(self.addresses(areas, first, offset), item):
            transfers.store(self.writer, "shared", address, [register], when)

    def read(self, areas: list[Index], first: Index, offset: int, count: int = 1) -> list[Item]:
        """`count` neighbouring items, from a multiple of `count`."""
        columns: list[Registers] = []
        for (base, start), result in zip(self.addresses(areas, first, offset), self.op.results):
            dtype = result.dtype
            length = math.gcd(count, VECTOR_BYTES // dtype.itemsize)
            places = (Address(base, start + n * dtype.itemsize) for n in range(0, count, length))
            runs = (transfers.load(self.writer, "shared", at, dtype, length) for at in places)
            columns.append([element for run in runs for element in run])
        return list(zip(*columns))

    def trade(self, trade: Trade, items: Items) -> dict[Shape, list[Item]]:
        """For each of this thread's items: that of every warp, in order."""
        count, rows = trade.warp_count, trade.warp_count * trade.other_count
        row = self.number(trade.others) * count
        areas = self.publish(trade, items, row + self.number(trade.warps), rows)
        return {key: self.read(areas, row, place * rows, count) for place, key in enumerate(items)}

    def results(self, items: Items) -> tuple[Registers, ...]:
        first = self.op.results[0]
        ordered = [items[offsets] for offsets in layouts.register_places(first.layout, first.rank)]
        return tuple(list(column) for column in zip(*ordered))
