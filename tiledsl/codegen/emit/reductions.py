"""Lowers reductions and scans: through registers, then lanes by shuffles, then shared memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...ir.access_facts import VECTOR_BYTES
from ...ir.core import Op, Value
from ...ir.dtypes import i32
from ...ir.types import Digit, Shape, resized
from .. import layouts, partials
from ..partials import Placed, Trade
from ..targets import WARP
from . import shapes, transfers
from .state import Emitter, Registers, lowers
from .transfers import Address
from .writer import TRUE, Index, Register, literal

LEAST_FOR_A_BRANCH = 16
MOST_READ_BY_EACH = 32
Item = tuple[Register, ...]
"""One element of each of the tiles that are combined together."""
Items = dict[Shape, Item]
"""A thread's items, by their offsets from its first."""


class _Combiner:
    def __init__(self, emitter: Emitter, op: Op) -> None:
        self.emitter, self.writer, self.op = emitter, emitter.writer, op
        self.tiles = tiles = op.operands[: len(op.results)]
        self.identity = tuple(emitter.scalar(value) for value in op.operands[len(tiles) :])
        self.layout, self.axis, self.rank = tiles[0].layout, op["axis"], tiles[0].rank
        self.size = tiles[0].shape[self.axis]
        self.placed = layouts.lanes_and_warps(self.layout.threads)
        self.trades = partials.trades(op)
        self.scratch = op.attributes.get("offset", 0)

    def held(self, tiles: Sequence[Value], limit: Index | int) -> Items:
        """This thread's items, with the identity from `limit` on."""
        limits = shapes.limited(self.layout, self.rank, self.axis, limit)
        columns = [
            shapes.filled(self.emitter, self.emitter[tile], self.layout, limits, identity)
            for tile, identity in zip(tiles, self.identity)
        ]
        return dict(zip(layouts.register_places(self.layout, self.rank), zip(*columns)))

    def totals(self, items: Items) -> Items:
        groups: dict[Shape, list[Item]] = {}
        for offsets, item in items.items():
            groups.setdefault(resized(offsets, self.axis, 0), []).append(item)
        return {key: self.total(group) for key, group in groups.items()}

    def own_totals(self) -> Items:
        """The totals of this thread's registers. Only a thread that meets the edge masks them."""
        emitter, axis, extent = self.emitter, self.axis, self.layout.extent(self.axis)
        offsets = {at[axis] for at in layouts.register_places(self.layout, self.rank)}
        count = _common_edge(self.op)
        is_whole = count is None and self.size == extent
        if is_whole or len(offsets) < LEAST_FOR_A_BRANCH or emitter.has_products:
            return self.totals(self.held(self.tiles, self.size))
        tiles = [t.op.operands[0] if count and t.op else t for t in self.tiles]
        limit = emitter.index(count).at_most(self.size) if count else self.size
        keys: list[Shape] = []

        def up_to(limit: Index | int) -> Registers:
            totals = self.totals(self.held(tiles, limit))
            keys[:] = totals
            return [register for item in totals.values() for register in item]

        last = emitter.position(self.layout.threads, self.rank)[axis] + max(offsets)
        arms = [lambda: up_to(limit), lambda: up_to(extent)]
        flat = iter(self.writer.branch(last.compare("sge", limit), arms))
        return {key: tuple(itertools.islice(flat, len(tiles))) for key in keys}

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

    def butterfly(self, items: Items, distances: Sequence[int]) -> Items:
        """Combine the items of the lanes at these distances, so that all get the same bits."""
        # A lane that fused its own product into the sum would round differently from its partner.
        emitter, options, is_symmetric = self.emitter, self.emitter.options, _is_symmetric(self.op)
        emitter.options = replace(options, precise=options.precise or is_symmetric)
        for distance in distances:
            items = {
                k: self.combine(v, self.shuffle(v, "bfly", distance)) for k, v in items.items()
            }
        emitter.options = options
        if distances and not is_symmetric:
            # Lanes met their partners in opposite orders, so their last bits could differ.
            leader = emitter.thread & WARP - 1 - sum(distances)
            items = {key: self.shuffle(item, "idx", leader) for key, item in items.items()}
        return items

    def across_cluster(self, items: Items) -> Items:
        """Every warp gets the partial results of all, a few to a lane, and combines them."""
        emitter, warps = self.emitter, self.emitter.threads // WARP
        sent = [word for item in items.values() for word in self.words(item)]
        lanes = min(warps, WARP)
        own = emitter.mailbox.trade(sent) + emitter.thread % lanes * 4
        rows: dict[Shape, list[Item]] = {key: [] for key in items}
        for first in range(0, warps, lanes):
            places = (Address(own, 4 * (n * warps + first)) for n in range(len(sent)))
            words = (transfers.load(self.writer, "shared", place, i32, 1)[0] for place in places)
            for row in rows.values():
                row.append(self.item(words))
        totals = {key: self.total(row) for key, row in rows.items()}
        return self.butterfly(totals, [1 << bit for bit in range(lanes.bit_length() - 1)])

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
        for place, item in enumerate(items.values()):
            self.write(areas, first, place * step, item, speaks)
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

    def across_warps(self, trade: Trade, items: Items) -> Items:
        """Few totals are worked out by each thread that needs them, and many by one for all."""
        if trade.registers * trade.warp_count <= MOST_READ_BY_EACH:
            return {key: self.total(row) for key, row in self.trade(trade, items).items()}
        emitter, other, step = self.emitter, self.number(trade.others), trade.other_count
        totals, thread = step * trade.registers, emitter.thread
        areas = self.publish(trade, items, self.number(trade.warps) * totals + other, step)
        for start in range(0, totals, emitter.threads):
            with self.writer.when(thread.compare("ult", totals - start)):
                offsets = range(start, totals * trade.warp_count, totals)
                row = [item for offset in offsets for item in self.read(areas, thread, offset)]
                self.write(areas, thread, start, self.total(row))
        emitter.barrier()
        return {key: self.read(areas, other, place * step)[0] for place, key in enumerate(items)}

    def results(self, items: Items) -> tuple[Registers, ...]:
        first = self.op.results[0]
        ordered = [items[offsets] for offsets in layouts.register_places(first.layout, first.rank)]
        return tuple(list(column) for column in zip(*ordered))


@lowers("reduce")
def _reduce(emitter: Emitter, op: Op) -> tuple[Registers, ...]:
    combiner = _Combiner(emitter, op)
    items = combiner.own_totals()
    lanes = [(p, d) for p, d in combiner.placed if p < WARP and d.axis == combiner.axis]
    distances = [place << bit for place, d in lanes for bit in range(d.size.bit_length() - 1)]
    items = combiner.butterfly(items, distances)
    if op.attributes.get("by_mail"):
        items = combiner.across_cluster(items)
    for trade in combiner.trades:
        items = combiner.across_warps(trade, items)
    return combiner.results(items)


def _common_edge(op: Op) -> Value | None:
    """The count from which every operand was filled with its identity, along the reduced axis."""
    counts = set()
    for tile, identity in zip(op.operands, op.operands[len(op.results) :]):
        fill = tile.made_by("fill_edge")
        if fill is None or fill["axis"] != op["axis"] or fill.operands[2] != identity:
            return None
        counts.add(fill.operands[1])
    return counts.pop() if len(counts) == 1 else None


def _is_symmetric(op: Op) -> bool:
    kinds = [inner.kind for inner in op.regions[0].ops[:-1]]
    return len(kinds) == 1 and kinds[0] in ("add", "mul", "minimum", "maximum", "and", "or", "xor")


class _Scanner(_Combiner):
    """Scans along one digit, scans the totals along the digits above it, and joins the two."""

    def run(self) -> Items:
        digits: list[tuple[int | None, Digit]] = [(None, d) for d in self.layout.registers]
        digits = [pair for pair in (*digits, *self.placed) if pair[1].axis == self.axis]
        digits.sort(key=lambda pair: pair[1].stride)
        scanned = self.scan(self.held(self.tiles, self.size), digits, inclusive=True)
        return {key: self.combine(None, item) for key, item in scanned.items()}

    def scan(
        self, items: Items, digits: list[tuple[int | None, Digit]], inclusive: bool
    ) -> dict[Shape, Item | None]:
        if not digits:
            return {key: item if inclusive else None for key, item in items.items()}
        (place, digit), *above = digits
        within: dict[Shape, Item | None] = {}
        totals: Items = {}
        groups = {key: key for key in items}
        if place is None:
            for key in sorted(items, key=lambda key: key[self.axis], reverse=self.op["reverse"]):
                offset = key[self.axis]
                group = groups[key] = resized(
                    key, self.axis, offset - offset % (digit.size * digit.stride)
                )
                before = totals.get(group)
                totals[group] = self.combine(before, items[key])
                within[key] = totals[group] if inclusive else before
        elif place < WARP:
            for key, item in items.items():
                within[key], totals[key] = self.across_lanes(
                    item, place, digit, inclusive, bool(above)
                )
        else:
            rank = self.rank_in(place, digit)
            for key, row in self.trade(self.trades.pop(0), items).items():
                running, before = None, self.identity
                for turn, item in enumerate(row[:: -1 if self.op["reverse"] else 1]):
                    if running is not None:
                        before = self.select(rank.compare("sge", turn), running, before)
                    running = totals[key] = self.combine(running, item)
                within[key] = self.combine(before, items[key]) if inclusive else before
        outer = self.scan(totals, above, inclusive=False)
        return {
            key: item if outer[groups[key]] is None else self.combine(outer[groups[key]], item)
            for key, item in within.items()
        }

    def rank_in(self, place: int, digit: Digit) -> Index:
        """How many threads come before this one, in the scan's order, along a digit."""
        own = self.emitter.digit(place, digit)
        return self.emitter.index(digit.size - 1) - own if self.op["reverse"] else own

    def across_lanes(
        self, item: Item, place: int, digit: Digit, inclusive: bool, needs_total: bool
    ) -> tuple[Item, Item]:
        rank, reverse = self.rank_in(place, digit), self.op["reverse"]
        direction = "down" if reverse else "up"
        for bit in range(digit.size.bit_length() - 1):
            joined = self.combine(self.shuffle(item, direction, place << bit), item)
            item = self.select(rank.compare("sge", 1 << bit), joined, item)
        total, span = item, place * (digit.size - 1)
        if needs_total:
            first = self.emitter.thread & WARP - 1 - span
            total = self.shuffle(item, "idx", first if reverse else first + span)
        if not inclusive:
            item = self.select(
                rank.compare("sgt", 0), self.shuffle(item, direction, place), self.identity
            )
        return item, total


@lowers("scan")
def _scan(emitter: Emitter, op: Op) -> tuple[Registers, ...]:
    scanner = _Scanner(emitter, op)
    return scanner.results(scanner.run())
