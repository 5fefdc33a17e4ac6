"""Lowers reductions: through registers, then lanes by shuffles, then warps or a cluster."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from ...ir.core import Kernel, Op, Value
from ...ir.dtypes import i32
from ...ir.ops.memory import Access
from ...ir.types import Shape, resized
from .. import layouts
from ..partials import Trade
from ..targets import WARP
from . import shapes, transfers
from .combining import Combiner, Item, Items
from .state import Emitter, Registers, lowers
from .transfers import Address
from .writer import Index

LEAST_RUN = 4
LEAST_FOR_A_BRANCH = 16
MOST_READ_BY_EACH = 32


class _Reducer(Combiner):
    def totals(self, items: Items, run: int = 0) -> Items:
        """Along the axis: of each `run` of neighbours, or else of all."""
        groups: dict[Shape, list[Item]] = {}
        for offsets, item in items.items():
            start = offsets[self.axis] // run * run if run else 0
            groups.setdefault(resized(offsets, self.axis, start), []).append(item)
        return {key: self.total(group) for key, group in groups.items()}

    def own_totals(self) -> Items:
        """The totals of this thread's registers, with as few masks as the edge allows."""
        emitter, axis, extent = self.emitter, self.axis, self.layout.extent(self.axis)
        count = _common_edge(self.op)
        if (count is None and self.size == extent) or emitter.has_products:
            return self.totals(self.held(self.tiles, self.size))
        tiles = [t.op.operands[0] if count and t.op else t for t in self.tiles]
        limit = emitter.index(count).at_most(self.size) if count else self.size

        multiple = _known_multiple(emitter.kernel, count) if count else 0
        if (run := transfers.run_length(self.layout, axis, self.size, multiple)) >= LEAST_RUN:
            limits = shapes.limited(self.layout, self.rank, axis, limit)
            is_inside = emitter.bounds(self.layout, limits)
            runs = self.totals(self.held(tiles, extent), run)
            return self.totals(
                {at: self.select(is_inside(at), item, self.identity) for at, item in runs.items()}
            )
        offsets = {at[axis] for at in layouts.register_places(self.layout, self.rank)}
        if len(offsets) < LEAST_FOR_A_BRANCH:
            return self.totals(self.held(tiles, limit))
        keys: list[Shape] = []

        def up_to(limit: Index | int) -> Registers:
            totals = self.totals(self.held(tiles, limit))
            keys[:] = totals
            return [register for item in totals.values() for register in item]

        last = emitter.position(self.layout.threads, self.rank)[axis] + max(offsets)
        arms = [lambda: up_to(limit), lambda: up_to(extent)]
        flat = iter(self.writer.branch(last.compare("sge", limit), arms))
        return {key: tuple(itertools.islice(flat, len(tiles))) for key in keys}

    def butterfly(self, items: Items, distances: Sequence[int]) -> Items:
        """Combine the items of the lanes at these distances, so that all get the same bits."""
        if len(distances) == WARP.bit_length() - 1 and (
            name := _warp_instruction(self.emitter, self.op)
        ):
            text = f"redux.sync.{name} $0, #0, -1;"
            return {k: tuple(self.writer.asm(text, *v, outputs=["i32"])) for k, v in items.items()}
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
        own = emitter.cluster_reduction.trade(sent) + emitter.thread % lanes * 4
        rows: dict[Shape, list[Item]] = {key: [] for key in items}
        for first in range(0, warps, lanes):
            places = (Address(own, 4 * (n * warps + first)) for n in range(len(sent)))
            words = (transfers.load(self.writer, "shared", place, i32, 1)[0] for place in places)
            for row in rows.values():
                row.append(self.item(words))
        totals = {key: self.total(row) for key, row in rows.items()}
        return self.butterfly(totals, [1 << bit for bit in range(lanes.bit_length() - 1)])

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


@lowers("reduce")
def _reduce(emitter: Emitter, op: Op) -> tuple[Registers, ...]:
    reducer = _Reducer(emitter, op)
    items = reducer.own_totals()
    lanes = [(p, d) for p, d in reducer.placed if p < WARP and d.axis == reducer.axis]
    distances = [place << bit for place, d in lanes for bit in range(d.size.bit_length() - 1)]
    items = reducer.butterfly(items, distances)
    if op.attributes.get("across_cluster"):
        items = reducer.across_cluster(items)
    for trade in reducer.trades:
        items = reducer.across_warps(trade, items)
    return reducer.results(items)


def _common_edge(op: Op) -> Value | None:
    """The count from which every operand was filled with its identity, along the reduced axis."""
    counts = set()
    for tile, identity in zip(op.operands, op.operands[len(op.results) :]):
        fill = tile.made_by("fill_edge")
        if fill is None or fill["axis"] != op["axis"] or fill.operands[2] != identity:
            return None
        counts.add(fill.operands[1])
    return counts.pop() if len(counts) == 1 else None


def _known_multiple(kernel: Kernel, count: Value) -> int:
    """A count is a multiple of the vectors of any access that it is known not to cut."""
    vectors = [
        op["vector"]
        for op in kernel.find("load", "store")
        if op["contiguous"] is not None
        and op["whole_vectors"]
        and Access.of(op).counts[op["axes"][op["contiguous"]]] is count
    ]
    return max(vectors, default=1)


def _is_symmetric(op: Op) -> bool:
    kinds = [inner.kind for inner in op.regions[0].ops[:-1]]
    return len(kinds) == 1 and kinds[0] in ("add", "mul", "minimum", "maximum", "and", "or", "xor")


def _warp_instruction(emitter: Emitter, op: Op) -> str | None:
    """What follows `redux.sync`, if that does this reduction."""
    dtype, (combiner,) = op.results[0].dtype, op.regions
    if not (emitter.target.has_warp_reductions and dtype.is_integer and dtype.bits == 32):
        return None
    first = combiner.ops[0]
    if (
        not _is_symmetric(op)
        or first.kind == "mul"
        or set(first.operands) != set(combiner.arguments)
    ):
        return None
    sign = "b" if first.kind in ("and", "or", "xor") else "s" if dtype.kind == "signed" else "u"
    return f"{first.kind[:3]}.{sign}32" if combiner.yielded == first.results else None
