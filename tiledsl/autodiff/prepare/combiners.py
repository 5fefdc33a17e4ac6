"""Writes out the reductions and scans that have no rule, as trees of their combining function."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.core import Kernel, Op, Value
from ...ir.ops.tiles import combiner_kind
from ...ir.rewrite import Rewriter
from ..flow import Flow
from ..terms import Term, surrogate


def expand_combiners(kernel: Kernel, flow: Flow) -> Kernel:
    return _Expander(kernel, flow).run()


class _Expander(Rewriter):
    def __init__(self, kernel: Kernel, flow: Flow) -> None:
        super().__init__(kernel)
        self.flow = flow

    def rewrite(self, op: Op) -> Sequence[Value]:
        results = self.copy(op)
        if op.kind not in ("reduce", "scan") or self.flow.flowing.isdisjoint(op.results):
            return results
        if combiner_kind(op) in (
            ("add", "maximum", "minimum") if op.kind == "reduce" else ("add",)
        ):
            return results
        tiles = self.operands(op)[: len(results)]
        twins = self.reduced(op, tiles) if op.kind == "reduce" else self.scanned(op, tiles)
        for place, (result, twin) in enumerate(zip(results, twins)):
            if result.dtype.is_float:
                (results := list(results))[place] = surrogate(self.builder, [result], [twin])[0]
        return results

    def combined(self, op: Op, earlier: list[Value], later: list[Value]) -> list[Value]:
        """The function of scalars, at each position."""
        build, (region,) = self.builder, op.regions
        if (kind := combiner_kind(op)) in (
            "maximum",
            "minimum",
        ):  # The last of a tie wins.
            a, b = (Term(build, each) for each in (*earlier, *later))
            return [a.where(b < a if kind == "maximum" else a < b, b).value]
        values = dict(zip(region.arguments, earlier + later))
        for inner in region.ops[:-1]:
            build.location = inner.location
            operands = [values.get(each) or self[each] for each in inner.operands]
            values[inner.result] = build.elementwise(
                inner.kind, *operands, dtype=inner.result.dtype
            )
        build.location = op.location
        return [build.broadcast(values.get(v) or self[v], earlier[0].shape) for v in region.yielded]

    def parts(self, op: Op, tiles: list[Value], places: range) -> list[Value]:
        return [self.builder.slice(tile, op["axis"], places) for tile in tiles]

    def joined(self, op: Op, first: list[Value], second: list[Value]) -> list[Value]:
        return [self.builder.cat(pair, op["axis"]) for pair in zip(first, second)]

    def reduced(self, op: Op, tiles: list[Value]) -> list[Value]:
        while (size := tiles[0].shape[op["axis"]]) > 1:
            half = size // 2
            sides = (self.parts(op, tiles, range(n, n + half)) for n in (0, half))
            pairs = self.combined(op, *sides)
            odd = size % 2 and self.parts(op, tiles, range(size - 1, size))
            tiles = self.joined(op, pairs, odd) if odd else pairs
        return tiles

    def scanned(self, op: Op, tiles: list[Value]) -> list[Value]:
        size, reach = tiles[0].shape[op["axis"]], 1
        while reach < size:
            low, high = (self.parts(op, tiles, range(n, n + size - reach)) for n in (0, reach))
            if op["reverse"]:
                done = self.parts(op, tiles, range(size - reach, size))
                tiles = self.joined(op, self.combined(op, high, low), done)
            else:
                done = self.parts(op, tiles, range(reach))
                tiles = self.joined(op, done, self.combined(op, low, high))
            reach *= 2
        return tiles
