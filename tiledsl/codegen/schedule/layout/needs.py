"""The layouts in which each op takes and gives its tiles, once their classes have theirs."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....ir.core import Kernel, Op, Value
from ....ir.ops.memory import ACCESSES, READS, accessed_tile
from ....ir.ops.scheduled import is_produced
from ....ir.ops.tiles import Product, scales_of
from ....ir.types import Digit, Layout, Shape, TileType, unit_reshape_axes
from ... import exchange, layouts, partials, warp_layouts
from ...access_facts import VECTOR_BYTES, widest_run
from ...dense import dense_run
from ...engines import engine_of
from ...layouts import ceil_div
from ...realignment import layout_to_realign
from ...targets import WARP, WARPGROUP
from ..context import Strategy
from ..windows import mergeable_windows
from .classes import POSITIONWISE, Classes, backward, tiles_of

SECTOR_BYTES = 32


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


class Needs:
    def __init__(self, kernel: Kernel, strategy: Strategy) -> None:
        self.threads = WARP * kernel.attributes["warps"]
        self.limits_trades = strategy is Strategy.PIECEWISE
        """Whether a reduction or a scan may need no more shared memory than a relayout does."""
        self.may_stretch = strategy is Strategy.FAST and not kernel.find("mma")
        self.classes = Classes(kernel)
        self.chosen: dict[Value, Layout] = {}
        """For the root of each class."""
        self.sliding = {
            (next(iter(windows)).result.shape, axis)
            for windows in mergeable_windows(kernel)
            for axis, offsets in enumerate(zip(*windows.values()))
            if len(set(offsets)) > 1
        }
        """The shapes of overlapping loads, with each axis along which they differ."""

    def to_realign(self, access: Op) -> Layout | None:
        return layout_to_realign(access, self.threads) if self.may_stretch else None

    def best_for(self, access: Op, second: int | None = None) -> Layout:
        if second is None and (layout := self.to_realign(access)):
            return layout
        shape, fastest = accessed_tile(access).shape, access["contiguous"]
        layout = layouts.blocked(shape, self.threads, fastest, widest_run(access), second)
        # A thread's loads overlap only if its rows are neighbours.
        for window, axis in self.sliding:
            if (own := (unit_reshape_axes(window, shape) or {}).get(axis, fastest)) != fastest:
                layout = layouts.in_one_run(layout, own)
        return layout

    def default(self, tile: Value) -> Layout:
        per_thread = 1 << max(math.prod(tile.shape) // self.threads, 1).bit_length() - 1
        vector = math.gcd(tile.shape[-1], VECTOR_BYTES // tile.dtype.itemsize, per_thread)
        return layouts.blocked(tile.shape, self.threads, tile.rank - 1, vector)

    def own(self, tile: Value) -> Layout:
        return (
            self.default(tile)
            if tile in self.classes.classless
            else self.chosen[self.classes.root(tile)]
        )

    def for_access(self, op: Op) -> Layout:
        """The tile's own layout, unless a warp's accesses in it would waste memory sectors."""
        tile, axis = accessed_tile(op), op["contiguous"]
        if tile in self.classes.classless:
            return self.best_for(op)
        layout, itemsize = self.own(tile), tile.dtype.itemsize
        if op.kind == "atomic":
            return layouts.unreplicated(layout)
        if axis is None or layouts.is_replicated(layout):
            return layout
        run = thread_run = layouts.run_length(layout, axis)
        lanes = warp_layouts.lanes_of(layout)
        for digit in sorted(lanes, key=lambda digit: digit.stride):
            if digit.axis == axis and digit.stride == run:
                run *= digit.size
        # The cache serves the other half of a sector to a load that follows at once.
        enough = SECTOR_BYTES // 2 if op.kind in READS and thread_run > 1 else SECTOR_BYTES
        # Short rows fill sectors together only if neighbouring lanes, or vectors, hold them.
        is_short = tile.shape[axis] * itemsize < enough
        is_strewn = is_short and lanes[0].axis != axis and lanes[0].stride > 1
        if op.kind == "store" and is_strewn and not dense_run(op, layout):
            return self.best_for(op)
        if run >= min(enough // itemsize, tile.shape[axis]):
            return layout
        # If each warp keeps its part, none has to wait for another.
        is_wide = op.kind not in READS and widest_run(op) * itemsize == VECTOR_BYTES
        if is_wide and (rows := warp_layouts.in_lines(layout, axis, widest_run(op))):
            return rows
        # A warp that spans both axes can cross shared memory without bank conflicts.
        return self.best_for(op, second=lanes[0].axis if lanes[0].axis != axis else None)

    def made_in(self, op: Op) -> list[Layout | None]:
        """The layouts that `op` gives its results."""
        if not tiles_of(op.results):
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
        tile = (
            op.results[0]
            if op.kind == "scan"
            else (self.classes.members(op.operands) or op.operands)[0]
        )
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
            sides = range(len(scales_of(op)))
            scales = (engine_of(op).scale_layout(op, side, self.threads) for side in sides)
            wanted = [left, None, made[0], *scales]
        elif op.kind == "fetch_gathered":
            shape = tiles_of(op.operands)[0].shape
            threads = WARPGROUP if is_produced(op) else self.threads
            copying = layouts.blocked(shape, threads, op["axes"][-1], op["vector"])
            others = Digit(self.threads // threads, None, 0)
            copying = layouts.layout([*copying.threads, others], copying.registers)
            wanted = [copying] * len(op.operands)
        elif op.kind == "tally":
            tiles = self.classes.members(op.operands) or tiles_of(op.operands)
            wanted = [self.own(tiles[0])] * len(op.operands)
        elif op.kind == "print":
            wanted = [
                self.own(v) if v.is_tile else None for v in op.operands[::2] for _ in range(2)
            ]
        elif op.kind in ACCESSES and accessed_tile(op).is_tile:
            wanted = [made[0] if made else self.for_access(op)] * len(op.operands)
        elif op.kind == "reduce":
            wanted = [self.combined_in(op)] * len(op.operands)
        elif op.kind in POSITIONWISE and made:
            wanted = [made[0]] * len(op.operands)
        else:
            result = made[0] if made else None
            wanted = [self.source_of(op, v, result) if v.is_tile else None for v in op.operands]
        return [layout if value.is_tile else None for value, layout in zip(op.operands, wanted)]

    def source_of(self, op: Op, operand: Value, result: Layout | None) -> Layout:
        """An exchange that has to move its elements does so itself."""
        moves = op.kind in exchange.EXCHANGES and operand not in self.classes.repeatable
        step = backward(op, operand) if result and not moves else None
        return (step(result) if step and result else None) or self.own(operand)
