"""Gives every tile a layout.

Classes are seeded by mma, then by their heaviest global access, and seeds spread through shape ops.
Where a seed's usual layout would move many elements between threads, others are tried, and the
cheapest is kept. A use that wants another layout than its operand has gets a `relayout`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ....ir.core import Kernel, Op, Region, Value
from ....ir.ops.memory import ACCESSES, accessed_tile
from ....ir.ops.tiles import Product, scales_of
from ....ir.rewrite import Rewriter
from ....ir.types import Layout, TileType, Type
from ... import layouts
from ...access_facts import widest_run
from ...engines import engine_of
from ...layouts import COLUMN, ROW
from ..context import PassContext, Strategy
from .costs import Costs
from .needs import Needs

WORTH_A_CHANGE = 0.85
"""The costs are rough, so the usual layout stays unless another costs less than this part of it."""
SEARCH_BUDGET = 4000
"""Of ops, over all the layouts that are tried."""


class Seed(NamedTuple):
    tile: Value
    layout: Layout
    fastest: int | None


def assign_layouts(kernel: Kernel, context: PassContext) -> Kernel:
    """Gives each class of tiles a layout. Each conflict that is left becomes a `relayout`."""
    return kernel if "cluster" in kernel.attributes else with_layouts(kernel, context.strategy)


def with_layouts(kernel: Kernel, strategy: Strategy) -> Kernel:
    needs = Needs(kernel, strategy)
    _seed_by_products(needs)
    by_products, seeds = dict(needs.chosen), _seeds(needs)
    if strategy is Strategy.FAST and "cluster" not in kernel.attributes:
        _improve(Costs(kernel, needs), by_products, seeds)
    _settle(needs, by_products, seeds)
    if strewn := _transposing_stores(needs):
        needs.classes.spread(by_products, strewn)
        _settle(needs, by_products, seeds)
    return _Placer(kernel, needs).run()


def _seed_by_products(needs: Needs) -> None:
    classes, threads = needs.classes, needs.threads
    products = [op for op in classes.ops if op.kind == "mma"]
    sums = [(op.result, engine_of(op).accumulator_layout(op, threads)) for op in products]
    classes.spread(needs.chosen, sums)
    # A left factor that is computed, as when it is dequantised, is made where it is needed.
    factors = [
        (factor, engine_of(op).left_layout(op, threads))
        for op in products
        for factor in classes.members([Product.of(op).left])
    ]
    factors += [
        (scales, engine_of(op).scale_layout(op, side, threads))
        for op in products
        for side, each in enumerate(scales_of(op))
        for scales in classes.members([each])
    ]
    classes.spread(needs.chosen, factors)


def _transposing_stores(needs: Needs) -> list[tuple[Value, Layout | None]]:
    """Vectors down a buffer's columns would be stored an element at a time, into the same banks.
    So such tiles get a word down each column, and runs along the rows."""
    stores = (op for op in needs.classes.ops if op.kind == "shared_store")
    seeds: list[tuple[Value, Layout | None]] = []
    for tile in needs.classes.members([op.operands[1] for op in stores]):
        if layouts.run_length(own := needs.own(tile), COLUMN) == 1 < layouts.run_length(own, ROW):
            run = math.gcd(tile.shape[ROW], max(4 // tile.dtype.itemsize, 1))
            down = layouts.blocked(tile.shape, needs.threads, ROW, run)
            seeds.append((tile, layouts.in_one_run(down, COLUMN)))
    return seeds


def _seeds(needs: Needs) -> list[Seed]:
    """For each class that products leave open, the usual layout of its heaviest tile."""
    classes, ranked = needs.classes, list[tuple[int, Value, Op | None]]()
    for op in classes.ops:
        if op.kind in ACCESSES:
            for tile in classes.members([accessed_tile(op)]):
                # A stencil's loads merge in any layout, but its narrow stores would be strewn.
                is_narrow = op.kind == "store" and op["vector"] == 1 and tile.dtype.bits >= 32
                leads = needs.to_realign(op) or (is_narrow and needs.sliding)
                rank = 2 if leads else widest_run(op) > 1
                ranked.append((tile.dtype.itemsize + 16 * rank, tile, op))
        ranked += [(0, tile, None) for tile in classes.members(op.results)]
    seeds: dict[Value, Seed] = {}
    # Larger tiles go first, since the smaller ones around them follow from their layouts.
    for _, tile, access in sorted(ranked, key=lambda s: (-math.prod(s[1].shape), -s[0])):
        if (root := classes.root(tile)) not in seeds and root not in needs.chosen:
            usual = needs.best_for(access) if access else needs.default(tile)
            seeds[root] = Seed(tile, usual, access["contiguous"] if access else None)
    return list(seeds.values())


def _settle(needs: Needs, fixed: dict[Value, Layout], seeds: Sequence[Seed]) -> list[int]:
    """Gives every class its layout. Returns the places of the seeds that had a say."""
    needs.chosen, used = dict(fixed), []
    for place, seed in enumerate(seeds):
        if needs.classes.root(seed.tile) not in needs.chosen:
            needs.classes.spread(needs.chosen, [seed[:2]])
            used.append(place)
    return used


def _improve(costs: Costs, fixed: dict[Value, Layout], seeds: list[Seed]) -> None:
    """Tries other layouts for one seed at a time, and changes the list to the cheapest."""
    needs, tries = costs.needs, SEARCH_BUDGET // len(costs.ops)
    places = _settle(needs, fixed, seeds)
    if not places or tries < 2:
        return
    least, floor = costs.total(), costs.floor()
    while places and floor < (goal := WORTH_A_CHANGE * least):
        best = seeds[place := places[0]]
        others = _candidates(needs, best)[:tries]
        for layout in others:
            seeds[place] = best._replace(layout=layout)
            _settle(needs, fixed, seeds)
            if (cost := costs.total(goal)) < goal:
                best, least, goal = seeds[place], cost, cost
        seeds[place], tries = best, tries - len(others)
        places = [later for later in _settle(needs, fixed, seeds) if later > place]


def _candidates(needs: Needs, seed: Seed) -> list[Layout]:
    """First those in which a broadcast into its class moves nothing."""
    classes, root = needs.classes, needs.classes.root(seed.tile)
    inherited = [
        layouts.expanded(needs.own(source), source.shape, op.result.shape)
        for op in classes.ops
        if op.kind == "broadcast" and classes.root(op.result) is root
        for source in classes.members(op.operands)
        if needs.own(source) == layouts.projected(needs.own(source), source.shape)
    ]
    others = layouts.alternatives(seed.tile.shape, seed.layout, seed.fastest)
    # A thread's neighbours along a scan pass on one total, where strewn positions pass on one each.
    scans = (op for op in classes.ops if op.kind == "scan" and classes.root(op.results[0]) is root)
    for axis in {op["axis"] for op in scans} - {seed.fastest}:
        others += [layouts.in_one_run(each, axis) for each in (seed.layout, *others)]
    return [each for each in dict.fromkeys(inherited + others) if each != seed.layout]


class _Placer(Rewriter):
    """Copies the kernel with layouts. Each value is converted where it is made, not where used."""

    def __init__(self, kernel: Kernel, needs: Needs) -> None:
        super().__init__(kernel)
        self.needs = needs
        self.demands: dict[Value, dict[Layout, None]] = {}
        self.plans: dict[Op, list[tuple[list[Layout | None], list[Layout | None]]]] = {}
        self.versions: dict[tuple[Value, Layout], Value] = {}
        self.layouts: dict[Value, Layout | None] = {}
        self.survey(kernel.body, [])

    def survey(self, region: Region, yields: list[Layout | None]) -> None:
        for op in reversed(region.ops):
            if op.results and op.results[0] in self.needs.classes.repeatable:
                variants: list[list[Layout | None]] = [[d] for d in self.demands.get(op.result, ())]
            else:
                variants = [yields if op.kind == "yield" else self.needs.made_in(op)]
            self.plans[op] = [(made, self.needs.wanted_by(op, made)) for made in variants]
            for made, wanted in self.plans[op]:
                for operand, layout in zip(op.operands, wanted):
                    if layout is not None:
                        self.demands.setdefault(operand, {})[layout] = None
                for inner in op.regions:
                    self.survey(inner, made if op.kind in ("for", "if") else [None] * len(made))

    def type_of(self, value: Value) -> Type:
        if not isinstance(value.type, TileType) or not value.shape:
            return value.type
        return replace(value.type, layout=self.layouts.get(value) or self.needs.own(value))

    def rewrite(self, op: Op) -> Sequence[Value]:
        results: Sequence[Value] = ()
        for made, wanted in self.plans[op]:
            self.layouts.update(zip(op.results, made))
            operands = [
                self[value] if layout is None else self.versions[value, layout]
                for value, layout in zip(op.operands, wanted)
            ]
            results = self.copy(op, operands)
            for old, new in zip(op.results, results):
                self.provide(old, new)
        return results

    def copy_region(self, region: Region) -> Region:
        with self.builder.region(*map(self.argument, region.arguments)) as copy:
            for argument in region.arguments:
                self.provide(argument, self[argument])
            self.visit(region.ops)
        return copy

    def provide(self, old: Value, new: Value) -> None:
        if not old.is_tile:
            return
        assert isinstance(new.type, TileType)
        self.versions[old, new.layout] = new
        if old not in self.needs.classes.repeatable:
            for layout in self.demands.get(old, ()):
                if layout != new.layout:
                    type = replace(new.type, layout=layout)
                    self.versions[old, layout] = self.builder.value("relayout", [new], type)
