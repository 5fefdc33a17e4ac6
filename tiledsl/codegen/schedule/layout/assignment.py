"""Gives every tile a layout, in one pass.

Values tied by elementwise ops, carries and branches form a class with one layout. Classes are
seeded by mma, then by their heaviest global access, and seeds spread through shape ops. Tiles made
only of iotas and scalars belong to no class: each user recomputes them in its own layout.
A use that wants another layout than its operand has gets a `relayout`.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ....ir.core import Kernel, Op, Region, Value
from ....ir.ops.control import Loop
from ....ir.ops.elementwise import ELEMENTWISE
from ....ir.ops.indexed import INDEXED
from ....ir.ops.memory import ACCESSES, READS, accessed_tile
from ....ir.ops.tiles import Product
from ....ir.rewrite import Rewriter
from ....ir.types import Digit, Layout, Shape, TileType, Type, unit_reshape_axes
from ... import exchange, layouts, partials
from ...access_facts import VECTOR_BYTES
from ...engines import engine_of
from ...layouts import ceil_div
from ...realignment import layout_to_realign
from ...targets import WARP
from ..context import PassContext, Strategy

SECTOR_BYTES = 32
MAX_STACKED = 16
POSITIONWISE = ELEMENTWISE | {"fill_edge", "scan", *INDEXED}
"""Ops whose operands and results all share one layout."""
Step = Callable[[Layout], Layout | None]


def assign_layouts(kernel: Kernel, context: PassContext) -> Kernel:
    """Gives each class of tiles a layout. Each conflict that is left becomes a `relayout`."""
    return kernel if "cluster" in kernel.attributes else with_layouts(kernel, context.strategy)


def with_layouts(kernel: Kernel, strategy: Strategy) -> Kernel:
    return _Placer(kernel, _Solver(kernel, strategy)).run()


def _tiles(values: Sequence[Value]) -> list[Value]:
    return [value for value in values if value.is_tile]


def _backward(op: Op) -> Step | None:
    """For a shape op: from its result's layout to the one in which its operand is ready."""
    if op.kind == "broadcast":
        return lambda layout: layouts.projected(layout, op.operands[0].shape)
    if op.kind == "permute":
        return lambda layout: layouts.renamed(layout, dict(enumerate(op["axes"])))
    if op.kind == "reshape":
        return lambda layout: layouts.reshaped(layout, op.result.shape, op.operands[0].shape)
    return _stacking(op, joins=op.kind == "slice")


def _forward(op: Op) -> Step | None:
    if op.kind == "reduce":
        return lambda layout: layouts.reduced(layout, op["axis"])
    if op.kind == "permute":
        return lambda layout: layouts.renamed(layout, {a: i for i, a in enumerate(op["axes"])})
    if op.kind == "reshape":
        return lambda layout: layouts.reshaped(layout, op.operands[0].shape, op.result.shape)
    return _stacking(op, joins=op.kind == "cat")


def _stacking(op: Op, joins: bool) -> Step | None:
    """A cat of a few equal parts, or a slice that is one of them, can stay in registers."""
    if op.kind not in ("cat", "slice") or op.attributes.get("step", 1) != 1:
        return None
    axis = op["axis"]
    *parts, whole = sorted(value.shape[axis] for value in op.operands + op.results)
    size, count = parts[0], whole // parts[0]
    if (
        whole % size
        or op.attributes.get("start", 0) % size
        or size != parts[-1]
        or count > MAX_STACKED
    ):
        return None
    if joins:
        return lambda layout: layouts.stacked(layout, axis, size, count)
    return lambda layout: layouts.unstacked(layout, axis, size)


def _ties(op: Op) -> Iterator[Sequence[Value]]:
    if op.kind in POSITIONWISE:
        yield op.operands + op.results
    elif op.kind == "reduce":
        yield from (op.operands, op.results)
    elif op.kind == "mma":
        yield Product.of(op).accumulator, op.result
    elif op.kind == "for":
        loop = Loop.of(op)
        yield from zip(loop.initial, loop.carries, loop.body.yielded, op.results)
    elif op.kind == "if":
        yield from zip(op.results, *(branch.yielded for branch in op.regions))


def _trade_bytes(op: Op, layout: Layout) -> int:
    """What a reduction or a scan passes between warps, if its operands are in `layout`."""
    tile = Value(TileType(op.operands[0].dtype, op.operands[0].shape, layout))
    trades = partials.trades(Op(op.kind, [tile], attributes=op.attributes))
    return sum(trade.nbytes(result.dtype) for trade in trades for result in op.results)


def _across(shape: Shape, threads: int, axis: int) -> Layout:
    """Threads go along `axis` only once the others are used up, so each trades one item at most."""
    counts, digits = [1] * len(shape), []
    while (spare := threads // math.prod(counts)) > 1:
        left = [ceil_div(*pair) * (a != axis) for a, pair in enumerate(zip(shape, counts))]
        along, size = left.index(max(left)) if max(left) > 1 else axis, layouts.divisors(spare)[1]
        digits.append(Digit(size, along, counts[along]))
        counts[along] *= size
    runs = [ceil_div(*pair) for pair in zip(shape, counts)]
    return layouts.layout(
        [digit._replace(stride=digit.stride * runs[digit.axis or 0]) for digit in digits],
        [Digit(run, along, 1) for along, run in enumerate(runs)],
    )


class _Solver:
    def __init__(self, kernel: Kernel, strategy: Strategy) -> None:
        self.threads = WARP * kernel.attributes["warps"]
        self.limits_trades = strategy is Strategy.PIECEWISE
        """Whether a reduction or a scan may need no more shared memory than a relayout does."""
        self.may_stretch = strategy is Strategy.FAST and not kernel.find("mma")
        self.recomputed: set[Value] = set()
        self.parents: dict[Value, Value] = {}
        self.chosen: dict[Value, Layout] = {}
        self.steps: dict[Value, list[tuple[Value, Step]]] = {}
        ops = list(kernel.body.walk())
        for op in ops:
            if self.is_recomputable(op):
                self.recomputed.add(op.result)
        for op in ops:
            for tie in _ties(op):
                roots = [self.root(value) for value in self.members(tie)]
                self.parents.update({root: roots[0] for root in roots if root is not roots[0]})
        for op in ops:
            sources = self.members(op.operands if op.kind == "cat" else op.operands[:1])
            for source, result in itertools.product(sources, self.members(op.results[:1])):
                for start, end, step in (
                    (source, result, _forward(op)),
                    (result, source, _backward(op)),
                ):
                    if step is not None:
                        self.steps.setdefault(self.root(start), []).append((end, step))
        self.seed(ops)

    def is_recomputable(self, op: Op) -> bool:
        if op.kind == "reshape":
            simple = unit_reshape_axes(op.operands[0].shape, op.result.shape) is not None
        else:
            simple = op.kind in ELEMENTWISE or op.kind in (
                "iota",
                "fill_edge",
                "broadcast",
                "permute",
            )
        return simple and op.result.is_tile and self.recomputed.issuperset(_tiles(op.operands))

    def members(self, values: Sequence[Value]) -> list[Value]:
        return [value for value in _tiles(values) if value not in self.recomputed]

    def root(self, value: Value) -> Value:
        while (parent := self.parents.get(value)) is not None:
            self.parents[value] = self.parents.get(parent, parent)
            value = parent
        return value

    def seed(self, ops: list[Op]) -> None:
        self.spread(
            [
                (op.result, engine_of(op).accumulator_layout(op, self.threads))
                for op in ops
                if op.kind == "mma"
            ]
        )
        # A left factor that is computed, as when it is dequantised, is made where it is needed.
        self.spread(
            [
                (factor, engine_of(op).left_layout(op, self.threads))
                for op in ops
                if op.kind == "mma"
                for factor in self.members([Product.of(op).left])
            ]
        )
        seeds: list[tuple[int, Value, Op | None]] = []
        for op in ops:
            if op.kind in ACCESSES:
                for tile in self.members([accessed_tile(op)]):
                    rank = 2 if self.to_realign(op) else _run_length(op) > 1
                    seeds.append((tile.dtype.itemsize + 16 * rank, tile, op))
            seeds += [(0, tile, None) for tile in self.members(op.results)]
        # Larger tiles go first, since the smaller ones around them follow from their layouts.
        for _, tile, access in sorted(seeds, key=lambda s: (-math.prod(s[1].shape), -s[0])):
            if self.root(tile) not in self.chosen:
                self.spread([(tile, self.best_for(access) if access else self.default(tile))])

    def spread(self, seeds: Sequence[tuple[Value, Layout | None]]) -> None:
        pending = deque(seeds)
        while pending:
            value, layout = pending.popleft()
            if layout is not None and (root := self.root(value)) not in self.chosen:
                self.chosen[root] = layout
                pending += [(end, step(layout)) for end, step in self.steps.get(root, ())]

    def to_realign(self, access: Op) -> Layout | None:
        return layout_to_realign(access, self.threads) if self.may_stretch else None

    def best_for(self, access: Op, second: int | None = None) -> Layout:
        if second is None and (layout := self.to_realign(access)):
            return layout
        shape = accessed_tile(access).shape
        return layouts.blocked(
            shape, self.threads, access["contiguous"], _run_length(access), second
        )

    def default(self, tile: Value) -> Layout:
        per_thread = 1 << max(math.prod(tile.shape) // self.threads, 1).bit_length() - 1
        vector = math.gcd(tile.shape[-1], VECTOR_BYTES // tile.dtype.itemsize, per_thread)
        return layouts.blocked(tile.shape, self.threads, tile.rank - 1, vector)

    def own(self, tile: Value) -> Layout:
        return self.default(tile) if tile in self.recomputed else self.chosen[self.root(tile)]

    def for_access(self, op: Op) -> Layout:
        """The tile's own layout, unless a warp's accesses in it would waste memory sectors."""
        tile, axis = accessed_tile(op), op["contiguous"]
        if tile in self.recomputed:
            return self.best_for(op)
        layout, itemsize = self.own(tile), tile.dtype.itemsize
        if op.kind == "atomic":
            return layouts.unreplicated(layout)
        if axis is None or layouts.is_replicated(layout):
            return layout
        run = thread_run = layouts.run_length(layout, axis)
        lanes = [d for place, d in layouts.lanes_and_warps(layout.threads) if place < WARP]
        for digit in sorted(lanes, key=lambda digit: digit.stride):
            if digit.axis == axis and digit.stride == run:
                run *= digit.size
        # The cache serves the other half of a sector to a load that follows at once.
        enough = SECTOR_BYTES // 2 if op.kind in READS and thread_run > 1 else SECTOR_BYTES
        if run >= min(enough // itemsize, tile.shape[axis]):
            return layout
        # A warp that spans both axes can cross shared memory without bank conflicts.
        return self.best_for(op, second=lanes[0].axis if lanes[0].axis != axis else None)

    def made_in(self, op: Op) -> list[Layout | None]:
        """The layouts that `op` gives its results."""
        if not _tiles(op.results):
            return [None] * len(op.results)
        if op.kind in ACCESSES:
            return [self.for_access(op)]
        if op.kind == "mma":
            return [engine_of(op).accumulator_layout(op, self.threads)]
        if op.kind == "reduce":
            return [layouts.reduced(self.combined_in(op), op["axis"])] * len(op.results)
        if op.kind == "scan":
            return [self.combined_in(op)] * len(op.results)
        return [self.own(result) if result.is_tile else None for result in op.results]

    def combined_in(self, op: Op) -> Layout:
        """The layout of the operands of a reduction or a scan."""
        tile = op.results[0] if op.kind == "scan" else (self.members(op.operands) or op.operands)[0]
        layout = self.own(tile)
        if self.limits_trades and _trade_bytes(op, layout) > exchange.ROUND_BYTES:
            return _across(tile.shape, self.threads, op["axis"])
        return layout

    def wanted_by(self, op: Op, made: Sequence[Layout | None]) -> list[Layout | None]:
        """The layouts that `op` needs its operands in, to give results in the layouts `made`."""
        wanted: Sequence[Layout | None]
        if op.kind == "yield":
            wanted = made
        elif op.kind == "for":
            wanted = [None, None, None, *made]
        elif op.kind == "mma":
            left = (
                engine_of(op).left_layout(op, self.threads) if Product.of(op).left.is_tile else None
            )
            wanted = [left, None, made[0]]
        elif op.kind == "print":
            wanted = [
                self.own(v) if v.is_tile else None for v in op.operands[::2] for _ in range(2)
            ]
        elif op.kind in ACCESSES and accessed_tile(op).is_tile:
            wanted = [self.for_access(op)] * len(op.operands)
        elif op.kind == "reduce":
            wanted = [self.combined_in(op)] * len(op.operands)
        elif op.kind in POSITIONWISE and made:
            wanted = [made[0]] * len(op.operands)
        elif (
            (step := _backward(op)) and made[0] and _tiles(op.operands) and (ready := step(made[0]))
        ):
            # An exchange that has to move its elements does so itself.
            moves = op.kind in exchange.EXCHANGES
            wanted = [
                self.own(v) if moves and v not in self.recomputed else ready for v in op.operands
            ]
        else:
            wanted = [self.own(value) if value.is_tile else None for value in op.operands]
        return [layout if value.is_tile else None for value, layout in zip(op.operands, wanted)]


class _Placer(Rewriter):
    """Copies the kernel with layouts. Each value is converted where it is made, not where used."""

    def __init__(self, kernel: Kernel, solver: _Solver) -> None:
        super().__init__(kernel)
        self.solver = solver
        self.demands: dict[Value, dict[Layout, None]] = {}
        self.plans: dict[Op, list[tuple[list[Layout | None], list[Layout | None]]]] = {}
        self.versions: dict[tuple[Value, Layout], Value] = {}
        self.layouts: dict[Value, Layout | None] = {}
        self.survey(kernel.body, [])

    def survey(self, region: Region, yields: list[Layout | None]) -> None:
        for op in reversed(region.ops):
            if op.results and op.results[0] in self.solver.recomputed:
                variants: list[list[Layout | None]] = [[d] for d in self.demands.get(op.result, ())]
            else:
                variants = [yields if op.kind == "yield" else self.solver.made_in(op)]
            self.plans[op] = [(made, self.solver.wanted_by(op, made)) for made in variants]
            for made, wanted in self.plans[op]:
                for operand, layout in zip(op.operands, wanted):
                    if layout is not None:
                        self.demands.setdefault(operand, {})[layout] = None
                for inner in op.regions:
                    self.survey(inner, made if op.kind in ("for", "if") else [None] * len(made))

    def type_of(self, value: Value) -> Type:
        if not isinstance(value.type, TileType) or not value.shape:
            return value.type
        return replace(value.type, layout=self.layouts.get(value) or self.solver.own(value))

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
        if old not in self.solver.recomputed:
            for layout in self.demands.get(old, ()):
                if layout != new.layout:
                    type = replace(new.type, layout=layout)
                    self.versions[old, layout] = self.builder.value("relayout", [new], type)


def _run_length(access: Op) -> int:
    """A shifted load makes whole vectors out of aligned ones."""
    is_shifted = "shift" in access.attributes
    return VECTOR_BYTES // access.result.dtype.itemsize if is_shifted else int(access["vector"])
