"""Lowers scans: through registers, then lanes by shuffles, then shared memory."""

from __future__ import annotations

from ...ir.core import Op
from ...ir.types import Digit, Shape, resized
from ..targets import WARP
from .combining import Combiner, Item, Items
from .state import Emitter, Registers, lowers
from .writer import Index


class _Scanner(Combiner):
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
