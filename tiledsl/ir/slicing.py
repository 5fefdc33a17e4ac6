"""Makes a slice of a loaded tile a load of its own.

Slicing moves elements between threads, through shared memory and two barriers. Loading them again
costs less, since the cache has them, and the new load is whole and aligned more often than a halo.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from .analysis.offsets import split_constant
from .core import Constant, Kernel, Op, Region, Value
from .dtypes import i32
from .ops.arrays import parameters_behind, parameters_reached
from .ops.effects import Effect
from .ops.kinds import KINDS
from .ops.memory import WRITES, Access
from .rewrite import Rewriter
from .types import TileType, unit_reshape_axes

Box = tuple[range, ...]
"""Some positions along each axis of a tile."""
_LOGIC = "eq", "ne", "lt", "le", "and", "or", "not", "select", "fill_edge"
_CHEAP = "cast", "bitcast", "add", "sub", "mul", "neg", *_LOGIC
"""The ops between a load and a slice that are worth doing again for each slice."""
_LONGEST_CHAIN = 16


def slice_loads(kernel: Kernel, unshared: Collection[str]) -> Kernel:
    """`unshared` names the parameters that no other parameter can write."""
    return _Slicer(kernel, unshared).run() if kernel.find("slice") else kernel


def whole_box(tile: Value) -> Box:
    return tuple(map(range, tile.shape))


def box_behind(op: Op, box: Box) -> Box | None:
    """Where a box of a shape op's result lies in its operand, if it is a box there too."""
    if op.kind not in ("broadcast", "permute", "reshape"):
        return None
    (source,) = op.operands
    if op.kind == "broadcast":
        return tuple(range(1) if size == 1 else each for size, each in zip(source.shape, box))
    if op.kind == "permute":
        return tuple(box[op["axes"].index(axis)] for axis in range(source.rank))
    if axes := unit_reshape_axes(source.shape, op.result.shape):
        return tuple(box[axes[axis]] if axis in axes else range(1) for axis in range(source.rank))
    return None


def _source_box(op: Op, box: Box) -> Box | None:
    if op.kind == "slice" and op["step"] == 1:
        start, axis = op["start"], op["axis"]
        return *box[:axis], range(start + box[axis].start, start + box[axis].stop), *box[axis + 1 :]
    return box if op.kind in _CHEAP else box_behind(op, box)


def _moves_elements(tile: Value) -> bool:
    """One of some equal parts of a tile can stay in the registers that it has."""
    while op := tile.made_by("slice"):
        size, whole = (each.shape[op["axis"]] for each in (tile, *op.operands))
        if whole % size or op["start"] % size:
            return True
        (tile,) = op.operands
    return False


def _slice_behind(factor: Value) -> Value | None:
    while op := factor.made_by("permute", "reshape", "fill_edge", "select"):
        factor = op.operands[op.kind == "select"]
    return factor if factor.made_by("slice") else None


class _Slicer(Rewriter):
    def __init__(self, kernel: Kernel, unshared: Collection[str]) -> None:
        super().__init__(kernel)
        written = parameters_reached(kernel.find(*WRITES))
        self.constant = {p for p in kernel.body.arguments if p.name in unshared} - written
        self.lasting: dict[Value, int] = {}
        """The tiles that can be made again anywhere, each with the length of its chain of ops."""
        self.fresh: dict[Value, int] = {}
        """Those that can until memory is next written."""
        self.parts: dict[tuple[Value, Box], Value] = {}
        self.factors = {_slice_behind(v) for op in kernel.find("mma") for v in op.operands[:2]}
        """A load of its own need not pass through registers at all."""

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.regions or KINDS[op.kind].effect is Effect.WRITES:
            results = self.copy(op)
            self.fresh, self.parts = {}, {}
            return results
        if self.learn(op) and (_moves_elements(op.result) or op.result in self.factors):
            return [self.part(op.result, whole_box(op.result))]
        return self.copy(op)

    def copy_region(self, region: Region) -> Region:
        self.fresh, self.parts = {}, {}
        return super().copy_region(region)

    def learn(self, op: Op) -> bool:
        """Whether any box of the op's result can be made again here."""
        if len(op.results) != 1 or not (tile := op.result).is_tile:
            return False
        if op.kind == "load" or (op.kind == "iota" and tile.dtype.is_integer):
            read = parameters_behind(op.operands[0]) if op.operands else []
            (self.lasting if self.constant.issuperset(read) else self.fresh)[tile] = 0
            return True
        if _source_box(op, whole_box(tile)) is None:
            return False
        sources = [operand for operand in op.operands if operand.is_tile]
        chains = (self.lasting.get(v, self.fresh.get(v, _LONGEST_CHAIN)) for v in sources)
        if (longest := max(chains, default=0)) >= _LONGEST_CHAIN:
            return False
        (self.lasting if all(v in self.lasting for v in sources) else self.fresh)[tile] = (
            longest + 1
        )
        return True

    def part(self, tile: Value, box: Box) -> Value:
        if not tile.is_tile or (box == whole_box(tile) and tile in self.copies):
            return self[tile]
        if (tile, box) not in self.parts:
            assert tile.op is not None
            self.parts[tile, box] = self.make_part(tile.op, box)
        return self.parts[tile, box]

    def make_part(self, op: Op, box: Box) -> Value:
        build, type = self.builder, TileType(op.result.dtype, tuple(map(len, box)))
        build.location = op.location
        if op.kind == "iota":
            return build.elementwise("add", build.value("iota", [], type), box[0].start)
        if op.kind == "load":
            return self.load(op, box, type)
        inner = _source_box(op, box)
        assert inner is not None
        operands = [self.part(operand, inner) for operand in op.operands]
        if op.kind == "slice":
            return operands[0]
        build.location = op.location
        if op.kind == "fill_edge":
            operands[1] = self.below(operands[1], box[op["axis"]])
        return build.value(op.kind, operands, type, **op.attributes)

    def load(self, op: Op, box: Box, type: TileType) -> Value:
        old = Access.of(op)
        origins, counts = ([self[value] for value in each] for each in (old.origins, old.counts))
        skips = {axis: self[skip] for axis, skip in old.skips.items()}
        for axis, size, positions in zip(old.axes, op.result.shape, box):
            if len(positions) < size:
                origins[axis] = self.shifted(origins[axis], positions.start)
                counts[axis] = self.edge(counts[axis], positions)
                if axis in skips:
                    skips[axis] = self.edge(skips[axis], positions)
        operands = [self[old.array], *origins, *counts, *skips.values()]
        return self.builder.value("load", operands, type, **op.attributes)

    def shifted(self, index: Value, distance: int) -> Value:
        """`i - 1 + 1` has to become `i`, or what divides it is lost."""
        terms, constant = split_constant(index)
        add = functools.partial(self.builder.elementwise, "add")
        return functools.reduce(add, [*terms, Constant(constant + distance, index.dtype)])

    def edge(self, whole: Value, positions: range) -> Value:
        """A count or a skip, made as a load of only `positions` would have, for facts to find."""
        if op := whole.made_by("minimum"):
            return self.builder.elementwise(
                op.kind, *(self.edge(v, positions) for v in op.operands)
            )
        if op := whole.made_by("overlap", "overhang"):
            operands = [self.shifted(op.operands[0], positions.start), *op.operands[1:]]
            details = op.attributes | {"size": len(positions)}
            return self.builder.value(op.kind, operands, whole.type, **details)
        return self.below(whole, positions)

    def below(self, count: Value, positions: range) -> Value:
        operands = [Constant(positions.start, i32), count]
        return self.builder.value("overlap", operands, count.type, size=len(positions))
