"""Keeps a running total in registers for as long as the place that it goes to stays the same."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...ir.analysis.places import Nesting
from ...ir.core import Constant, Kernel, Op, Region, Value
from ...ir.folding import is_zero
from ...ir.ops.control import Loop
from ...ir.ops.memory import Access
from ...ir.ops.tiles import Product
from ...ir.padding import access_with, padded, whole_box
from ...ir.rewrite import Rewriter

ROOM, LARGEST_TOTAL = 16384, 65536
"""Elements of all the running totals. One may be larger, if it then gets more warps or blocks."""


def largest_tile(kernel: Kernel) -> int:
    tiles = (value for op in kernel.body.walk() for value in op.results if value.is_tile)
    return max((math.prod(tile.shape) for tile in tiles), default=1)


@dataclass(eq=False)
class _Total:
    """Additions to one place."""

    adds: list[Op]
    depth: int
    """Of the region in which that place is worked out."""
    is_folded: bool = False
    """Whether the products behind the one addition start from the total, and not from zero."""


class Promoter(Rewriter):
    """Makes each total a variable, and adds it once, after the last op that changes it."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.nesting, self.users = Nesting(kernel), kernel.users()
        self.values: dict[_Total, Value] = {}
        self.changed_by: dict[Op, dict[_Total, None]] = {}
        self.ended_by: dict[Op, list[_Total]] = {}
        self.starts: dict[Op, dict[int, _Total]] = {}
        """The operands, all zero, that a total takes the place of."""
        places: dict[object, _Total] = {}
        for add in kernel.find("accumulate"):
            array, origins, _, skips, (tile,), axes = Access.of(add)
            total = _Total([], self.nesting.depth(array, *origins))
            places.setdefault((array, *origins, *skips, axes, tile.shape), total).adds.append(add)
        room = ROOM if kernel.find("mma") else max(ROOM, min(largest_tile(kernel), LARGEST_TOTAL))
        for total in places.values():
            first, size = total.adds[0], math.prod(total.adds[0].operands[-1].shape)
            is_alone = len(total.adds) == 1
            if is_alone and len(self.nesting.around[first]) == total.depth:
                continue
            if is_alone and self.has_steady_edges(total) and (start := self.start_of(first)):
                total.is_folded = True
                self.starts.setdefault(start[0], {})[start[1]] = total
            elif size <= room:
                room -= size
            else:
                continue
            for add in total.adds:
                path = (*self.nesting.around[add], add)[total.depth :]
                for op in path:
                    self.changed_by.setdefault(op, {})[total] = None
            self.ended_by.setdefault(path[0], []).append(total)

    def has_steady_edges(self, total: _Total) -> bool:
        first, *others = (Access.of(add).place for add in total.adds)
        return self.nesting.depth(*first) <= total.depth and all(c == first for c in others)

    def start_of(self, add: Op) -> tuple[Op, int] | None:
        """The op and the operand at which the products that make a tile start from zero."""
        value, region = add.operands[-1], self.nesting.regions[add]
        while (place := self.grows_from(value, region)) is not None:
            value = place[0].operands[place[1]]
            if is_zero(value):
                return place
        return None

    def grows_from(self, value: Value, region: Region) -> tuple[Op, int] | None:
        """The op and the operand to which products were added, if `value` has no other use."""
        op = value.made_by("mma", "for")
        if op is None or self.nesting.regions[op] is not region or len(self.users[value]) > 1:
            return None
        if op.kind == "mma":  # Tensor cores may sum fp8 in fewer bits than f32 has.
            return None if Product.of(op).left.dtype.is_fp8 else (op, 2)
        loop, number = Loop.of(op), op.results.index(value)
        inner = loop.body.yielded[number]
        while (place := self.grows_from(inner, loop.body)) is not None:
            inner = place[0].operands[place[1]]
        is_private = inner is loop.carries[number] and len(self.users[inner]) == 1
        return (op, len(loop.bounds) + number) if is_private else None

    def value(self, total: _Total) -> Value:
        tile = total.adds[0].operands[-1]
        return self.values.get(total) or self.builder.broadcast(Constant(0, tile.dtype), tile.shape)

    def rewrite(self, op: Op) -> Sequence[Value]:
        operands, totals = self.operands(op), list(self.changed_by.get(op, ()))
        for place, total in self.starts.get(op, {}).items():
            operands[place] = self.value(total)
        if not totals:
            return self.copy(op, operands)
        if op.kind == "accumulate":
            self.add(access_with(operands, op), *totals)
            results = []
        else:
            results = self.carry(op, operands, totals)
        for total in self.ended_by.get(op, ()):
            self.end(total)
        return results

    def place(self, total: _Total, access: Access) -> Access:
        """Where the total goes, given that of one of its additions."""
        is_steady = self.has_steady_edges(total)
        return access if is_steady else whole_box(self.builder, access, access.rest[0].shape)

    def add(self, access: Access, total: _Total) -> None:
        tile = padded(self.builder, access, self.place(total, access))
        if total in self.values and not total.is_folded:
            tile = self.builder.elementwise("add", self.values[total], tile)
        self.values[total] = tile

    def carry(self, op: Op, operands: list[Value], totals: list[_Total]) -> list[Value]:
        """Copies a loop or a branch, with `totals` as its last results."""
        build, before, regions = self.builder, [self.value(total) for total in totals], []
        is_loop = op.kind == "for"
        for region in op.regions:
            inside = [Value(each.type, name="total") for each in before] if is_loop else before
            with build.region(*map(self.argument, region.arguments), *inside * is_loop) as copy:
                self.values.update(zip(totals, inside))
                yielded = self.inline(region)
                build.finish([*yielded, *map(self.value, totals)])
            regions.append(copy)
        build.location, types = op.location, [each.type for each in (*op.results, *before)]
        operands += before * is_loop
        results = build.op(op.kind, operands, types, regions, **op.attributes).results
        self.values.update(zip(totals, results[len(op.results) :]))
        return results

    def end(self, total: _Total) -> None:
        add = total.adds[0]
        self.builder.location = add.location
        access = self.place(total, access_with(self.operands(add), add))
        self.builder.op("accumulate", [*access.place, self.values.pop(total)], **access.attributes)
