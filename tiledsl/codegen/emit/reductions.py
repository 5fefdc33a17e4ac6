"""Lowers reductions and scans: through registers, then lanes by shuffles, then shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ...ir.access_facts import VECTOR_BYTES
from ...ir.core import Op
from ...ir.types import Digit, Shape, resized
from .. import layouts, partials
from ..partials import Placed, Trade
from ..targets import WARP
from . import shapes, transfers
from .state import Emitter, Registers, lowers
from .writer import Index, Register, literal

Item = tuple[Register, ...]
"""One element of each of the tiles that are combined together."""
Items = dict[Shape, Item]
"""A thread's items, by their offsets from its first."""


class _Combiner:
    def __init__(self, emitter: Emitter, op: Op) -> None:
        self.emitter, self.writer, self.op = emitter, emitter.writer, op
        tiles = op.operands[: len(op.results)]
        self.identity = tuple(emitter.scalar(value) for value in op.operands[len(tiles) :])
        self.layout, self.axis, rank = tiles[0].layout, op["axis"], tiles[0].rank
        self.placed = layouts.lanes_and_warps(self.layout.threads)
        self.trades = partials.trades(op)
        self.scratch = op.attributes.get("offset", 0)
        limits = shapes.limited(self.layout, rank, self.axis, tiles[0].shape[self.axis])
        columns = [
            shapes.filled(emitter, emitter[tile], self.layout, limits, identity)
            for tile, identity in zip(tiles, self.identity)
        ]
        self.items: Items = dict(zip(layouts.register_places(self.layout, rank), zip(*columns)))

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

    def shuffle(self, item: Item, mode: str, lane: Index | int) -> Item:
        writer, shuffled = self.writer, []
        operands = self.emitter.index(lane).register, literal(0 if mode == "up" else WARP - 1)
        for register, result in zip(item, self.op.results):
            words = []
            for word in transfers.to_words(writer, [register]):
                wide = writer.convert("zext", word, "i32")
                moved = writer.call(
                    "i32", f"llvm.nvvm.shfl.sync.{mode}.i32", literal(-1), wide, *operands
                )
                words.append(writer.convert("trunc", moved, word.type))
            shuffled += transfers.from_words(writer, words, result.dtype, 1)
        return tuple(shuffled)

    def trade(self, trade: Trade, items: Items) -> dict[Shape, list[Item]]:
        """For each of this thread's items: that of every warp, in order."""
        emitter, count = self.emitter, trade.warp_count

        def number(digits: Sequence[Placed]) -> Index:
            value = emitter.index(0)
            for place, digit in reversed(digits):
                value = value * digit.size + emitter.digit(place, digit)
            return value

        row, warp = number(trade.others) * count, number(trade.warps)
        rows = count * math.prod(digit.size for _, digit in trade.others)
        speaks = emitter.is_first(p for p in self.placed if p not in trade.warps + trade.others)
        areas = []
        for column, result in enumerate(self.op.results):
            size = result.dtype.itemsize
            areas.append(emitter.shared + self.scratch + row * size)
            self.scratch += trade.nbytes(result.dtype)
            own = areas[-1] + warp * size
            for place, item in enumerate(items.values()):
                address = transfers.Address(own, place * rows * size)
                transfers.store(self.writer, "shared", address, [item[column]], speaks)
        emitter.barrier()

        def read(place: int, area: Index, column: int) -> Registers:
            dtype = self.op.results[column].dtype
            length, loaded = math.gcd(count, VECTOR_BYTES // dtype.itemsize), []
            for start in range(place * rows, place * rows + count, length):
                address = transfers.Address(area, start * dtype.itemsize)
                loaded += transfers.load(self.writer, "shared", address, dtype, length)
            return loaded

        return {
            key: list(zip(*(read(place, area, column) for column, area in enumerate(areas))))
            for place, key in enumerate(items)
        }

    def results(self, items: Items) -> tuple[Registers, ...]:
        first = self.op.results[0]
        ordered = [items[offsets] for offsets in layouts.register_places(first.layout, first.rank)]
        return tuple(list(column) for column in zip(*ordered))


@lowers("reduce")
def _reduce(emitter: Emitter, op: Op) -> tuple[Registers, ...]:
    combiner = _Combiner(emitter, op)
    groups: dict[Shape, list[Item]] = {}
    for offsets, item in combiner.items.items():
        groups.setdefault(resized(offsets, combiner.axis, 0), []).append(item)
    items = {key: combiner.total(group) for key, group in groups.items()}

    lanes = [(p, d) for p, d in combiner.placed if p < WARP and d.axis == combiner.axis]
    distances = [place << bit for place, d in lanes for bit in range(d.size.bit_length() - 1)]
    # A lane that fused its own product into the sum would round differently from its partner.
    options, is_symmetric = emitter.options, _is_symmetric(op)
    emitter.options = replace(options, precise=options.precise or is_symmetric)
    for distance in distances:
        items = {
            k: combiner.combine(v, combiner.shuffle(v, "bfly", distance)) for k, v in items.items()
        }
    emitter.options = options
    if distances and not is_symmetric:
        # Lanes met their partners in opposite orders, so their last bits could differ.
        leader = emitter.thread & WARP - 1 - sum(distances)
        items = {key: combiner.shuffle(item, "idx", leader) for key, item in items.items()}
    for trade in combiner.trades:
        items = {key: combiner.total(row) for key, row in combiner.trade(trade, items).items()}
    return combiner.results(items)


def _is_symmetric(op: Op) -> bool:
    kinds = [inner.kind for inner in op.regions[0].ops[:-1]]
    return len(kinds) == 1 and kinds[0] in ("add", "mul", "minimum", "maximum", "and", "or", "xor")


class _Scanner(_Combiner):
    """Scans along one digit, scans the totals along the digits above it, and joins the two."""

    def run(self) -> Items:
        digits: list[tuple[int | None, Digit]] = [(None, d) for d in self.layout.registers]
        digits = [pair for pair in (*digits, *self.placed) if pair[1].axis == self.axis]
        digits.sort(key=lambda pair: pair[1].stride)
        scanned = self.scan(self.items, digits, inclusive=True)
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
