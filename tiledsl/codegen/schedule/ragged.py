"""Two ways to find the piece of a ragged partition that a slot of the grid stands for.

A block that runs one piece bisects the offsets. For that, segment `g` has the slots from
`offsets[g] // size + g`, which may leave a spare one after it; the hardware fills such holes.
A persistent block is dealt its slots in advance, and holes would leave some with a fifth more work
than others. So there the pieces are numbered densely, and a block walks on from its last segment.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...ir.builder import Builder
from ...ir.core import Constant, Kernel, Op, Value
from ...ir.dtypes import boolean, i32, i64
from ...ir.rewrite import Rewriter
from ...ir.segments import Segments
from ...ir.types import TileType
from ..access_facts import AccessFacts
from .context import PassContext

_ZERO = Constant(0, i64)
_ENDLESS = [Constant(number, i32) for number in (0, i32.limits[1], 1)]


def find_pieces(kernel: Kernel, context: PassContext) -> Kernel:
    """Turns `find_piece` into a bisection, or in a persistent kernel into a walk."""
    return _Finder(kernel).run() if kernel.find("find_piece") else kernel


def _while(build: Builder, first: Sequence[Value], trip: Callable[..., list[Value]]) -> list[Value]:
    """The first carried value says whether to go on. Gives the others."""
    types = [value.type for value in first]
    with build.region(Value(TileType(i32)), *map(Value, types)) as body:
        build.finish(trip(*body.arguments[2:]))
    return build.op("for", [*_ENDLESS, *first], types, [body], breaks=True).results[1:]


class _Finder(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.cursor: list[Value] = []
        """In a persistent loop: a segment, and its first slot."""

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind == "for" and any(each.kind == "find_piece" for each in op.regions[0].ops):
            return self.with_cursor(op)
        if op.kind != "find_piece":
            return self.copy(op)
        offsets, rows, slot = self.operands(op)
        segments = Segments(
            self.builder, offsets, rows, **AccessFacts().attributes(), read_only=True
        )
        return (self.walk if self.cursor else self.bisect)(segments, op["size"], slot)

    def with_cursor(self, loop: Op) -> Sequence[Value]:
        build, (body,), types = self.builder, loop.regions, [TileType(i64)] * 2
        self.cursor = list(map(Value, types))
        with build.region(*map(self.argument, body.arguments), *self.cursor) as region:
            build.finish([*self.inline(body), *self.cursor])
        build.location, self.cursor = loop.location, []
        operands = [*self.operands(loop), _ZERO, _ZERO]
        carried = [value.type for value in loop.results]
        return build.op("for", operands, [*carried, *types], [region], **loop.attributes).results

    def bisect(self, segments: Segments, size: int, slot: Value) -> list[Value]:
        calculate = self.builder.elementwise

        def first_slot(segment: Value) -> Value:
            return calculate("add", calculate("floordiv", segments.start(segment), size), segment)

        def halve(low: Value, high: Value) -> list[Value]:
            middle = calculate("shr", calculate("add", low, high), 1)
            is_reached = calculate("le", first_slot(middle), slot)
            low = calculate("select", is_reached, middle, low)
            high = calculate("select", is_reached, high, middle)
            return [calculate("lt", calculate("add", low, 1), high), low, high]

        first = calculate("lt", 1, segments.count), _ZERO, segments.count
        segment, _ = _while(self.builder, first, halve)
        return [segment, calculate("sub", slot, first_slot(segment))]

    def walk(self, segments: Segments, size: int, slot: Value) -> list[Value]:
        build, calculate = self.builder, self.builder.elementwise

        def pieces(segment: Value) -> Value:
            start, stop = segments.bounds(segment)
            length = calculate("sub", stop, start)
            return calculate("floordiv", calculate("add", length, size - 1), size)

        def back(segment: Value, first: Value) -> list[Value]:
            segment = calculate("sub", segment, 1)
            first = calculate("sub", first, pieces(segment))
            return [calculate("lt", slot, first), segment, first]

        def forward(segment: Value, first: Value) -> list[Value]:
            later, end = calculate("add", segment, 1), calculate("add", first, pieces(segment))
            is_past = calculate("le", end, slot)
            moves = calculate("and", is_past, calculate("lt", later, segments.count))
            pairs = (later, segment), (end, first)
            return [moves, *(calculate("select", moves, *pair) for pair in pairs)]

        cursor = _while(build, [calculate("lt", slot, self.cursor[1]), *self.cursor], back)
        self.cursor = _while(build, [Constant(True, boolean), *cursor], forward)
        return [self.cursor[0], calculate("sub", slot, self.cursor[1])]
