"""Moves the zeros that are put in a gathered tile into the gather's mask.

A gather gives zero where its mask is false, so `pad=0` and a product's edges then cost nothing,
and the tile can go straight to shared memory.
"""

from __future__ import annotations

from collections.abc import Sequence

from .analysis.offsets import run_of
from .core import Kernel, Op, Value
from .dtypes import i32
from .folding import is_zero
from .ops.effects import Effect
from .ops.kinds import KINDS
from .rewrite import Rewriter
from .types import TileType, resized, unit_reshape_axes


def mask_gathers(kernel: Kernel) -> Kernel:
    return _Masker(kernel).run() if kernel.find("gather") else kernel


def _zeroed(op: Op) -> Value | None:
    """The tile in some of whose positions `op` puts zeros."""
    if op.kind not in ("select", "fill_edge") or not is_zero(op.operands[2]):
        return None
    tile = op.operands[op.kind == "select"]
    return tile if tile.is_tile else None


def _way_back(tile: Value) -> list[Op]:
    """The casts and shape ops behind a tile, and then the gather that they start from, if any."""
    way = []
    while op := tile.made_by("permute", "reshape", "cast"):
        way.append(op)
        (tile,) = op.operands
    return [*way, gather] if (gather := tile.made_by("gather")) else []


def _conjuncts(mask: Value) -> set[tuple[Value, tuple[int, ...]]]:
    """The tests that a mask joins, each with the mask's axis that each of its long axes lies on."""
    found, pending = set(), [(mask, tuple(range(mask.rank)))]
    for value, axes in pending:
        op, source = value.op, value.op.operands[0] if value.op and value.op.operands else value
        if op and op.kind in ("and", "broadcast"):
            pending += [(operand, axes[: operand.rank]) for operand in op.operands]
        elif op and op.kind == "permute":
            pending.append((source, tuple(axes[op["axes"].index(a)] for a in range(source.rank))))
        elif op and op.kind == "reshape" and (to := unit_reshape_axes(source.shape, value.shape)):
            pending.append((source, tuple(axes[to.get(a, 0)] for a in range(source.rank))))
        else:
            found.add((value, tuple(a for a, size in zip(axes, value.shape) if size > 1)))
    return found


def _is_bound(test: Value) -> bool:
    """Whether it is a scalar, or tells the positions on one side of an edge."""
    if (op := test.made_by("lt", "le")) is None:
        return test.is_scalar
    low, high = op.operands
    if op.kind == "le":
        return test.is_scalar or bool(is_zero(low) and run_of(high))
    return test.is_scalar or bool(run_of(low) and high.made_by("overlap", "dim"))


def _private_tiles(kernel: Kernel) -> set[Value]:
    """Those that are all that is made of a gather, with nothing written since it ran."""
    users, found = kernel.users(), set[Value]()
    for region in kernel.regions():
        fresh: set[Value] = set()
        for op in region.ops:
            source = op.operands[0] if op.kind in ("permute", "reshape", "cast") else _zeroed(op)
            if op.kind == "gather" or (source and source in fresh and len(users[source]) == 1):
                fresh.add(op.result)
                found.add(op.result)
            elif any(KINDS[each.kind].effect is Effect.WRITES for each in op.walk()):
                fresh.clear()
    return found


class _Masker(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.private = _private_tiles(kernel)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if (zeroed := _zeroed(op)) is None or not (way := _way_back(tile := self[zeroed])):
            return self.copy(op)
        build = self.builder
        *steps, gather = way
        kept = self.kept(op)
        for step in steps:
            if step.kind == "permute" and kept.shape:
                kept = build.permute(kept, tuple(map(step["axes"].index, range(kept.rank))))
            elif step.kind == "reshape" and kept.shape:
                kept = build.reshape(kept, step.operands[0].shape)
        array, mask, *indices = gather.operands
        if not (new := _conjuncts(kept) - _conjuncts(mask)):
            return [tile]
        # A mask that is worked out from data might cut the gather's vectors up.
        if op.result not in self.private or not all(_is_bound(test) for test, _ in new):
            return self.copy(op)
        build.location = gather.location
        operands = [array, build.elementwise("and", mask, kept), *indices]
        tile = build.value("gather", operands, gather.result.type)
        for step in reversed(steps):
            build.location = step.location
            tile = build.value(step.kind, [tile], step.result.type, **step.attributes)
        return [tile]

    def kept(self, op: Op) -> Value:
        if op.kind == "select":
            return self[op.operands[0]]
        build, shape, axis = self.builder, op.result.shape, op["axis"]
        positions = build.value("iota", [], TileType(i32, (shape[axis],)))
        is_kept = build.elementwise("lt", positions, self[op.operands[1]])
        return build.broadcast(
            build.reshape(is_kept, resized((1,) * len(shape), axis, shape[axis])), shape
        )
