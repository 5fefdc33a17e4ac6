"""The rule for any loop: keep its carried values on a tape, and undo its trips from the last.

If the host cannot count the trips, or the tape would be too long, the tape keeps every so many
trips, and the others are run again from there. Nothing then waits for the device.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from ...ir.builder import Scope
from ...ir.core import Constant, Kernel, Op, Region, Value, number_of
from ...ir.dtypes import bf16, i64
from ...ir.ops.arrays import parameters_reached
from ...ir.ops.control import Loop, ends_early
from ...ir.ops.gradients import cotangent_type
from ...ir.rewrite import prune
from ...ir.types import TileType
from ..assumptions import Assumptions
from ..buffers import Buffer, Index, Purpose
from ..terms import Term, product, zeros
from .cotangents import Cotangent, Zeros
from .regions import Found, Given, Sweeper, close_loop

WHOLE_TAPE_BYTES, SPARSE_TAPE_BYTES = 1 << 31, 1 << 28
FEWEST_SLOTS, MOST_SLOTS = 4, 128
_INDEX = TileType(i64)


class Tape:
    def __init__(
        self,
        sweeper: Sweeper,
        op: Op,
        grid: Sequence[Index],
        host: Assumptions,
        rounded: Collection[Value],
    ) -> None:
        """The values that are `rounded` to bf16 wherever they count are kept so."""
        self.sweeper, self.op, self.loop, self.build = sweeper, op, Loop.of(op), sweeper.builder
        build, self.ids = self.build, [each.value for each in grid]
        self.initial = [sweeper[each] for each in self.loop.initial]
        self.trips = self._count()
        slot_bytes = sum(math.prod(v.shape) * v.dtype.itemsize for v in self.loop.carries)
        slot = product(build, (each.extent for each in grid)).maximum(1) * max(slot_bytes, 1)
        slots, self.stride = self.trips, Term(build, 1)
        self.is_whole = host.grants(self.trips <= Term(build, WHOLE_TAPE_BYTES) // slot)
        if not self.is_whole:
            slots = (
                (Term(build, SPARSE_TAPE_BYTES) // slot).maximum(FEWEST_SLOTS).minimum(MOST_SLOTS)
            )
            self.stride = self.trips.cdiv(slots).maximum(1)
        build.location, indices = op.location, [*grid, Index(self.loop.counter, slots.value)]
        self.buffers = [
            Buffer(
                build,
                each,
                indices,
                Purpose.TAPE,
                bf16 if self.is_whole and each in rounded else None,
            )
            for each in self.loop.carries
        ]

    def _count(self) -> Term:
        build, sweeper = self.build, self.sweeper
        start, stop, step = (Term(build, sweeper[each]).astype(i64) for each in self.loop.bounds)
        if (known := number_of(step.value)) and not ends_early(self.op):
            return (stop - start if known > 0 else start - stop).maximum(0).cdiv(abs(known))
        count = Value(_INDEX)
        with build.region(*map(sweeper.argument, self.loop.body.arguments), count) as body:
            build.finish([*sweeper.inline(self.loop.body), (Term(build, count) + 1).value])
        operands = [*(sweeper[each] for each in self.op.operands), Constant(0, i64)]
        types = [each.type for each in operands[3:]]
        return Term(
            build, build.op("for", operands, types, [body], **self.op.attributes).results[-1]
        )

    def _trip(self, number: Term, carried: Sequence[Value]) -> list[Value]:
        start, _, step = (self.sweeper[each] for each in self.loop.bounds)
        counter = number.astype(start.dtype) * step + start
        return self.sweeper.replay(self.loop.body, [counter.value, *carried])

    def _repeat(
        self,
        start: Term,
        stop: Term,
        carried: Sequence[Value],
        trip: Callable[[Term, Sequence[Value]], Sequence[Value]],
    ) -> list[Value]:
        build, types = self.build, [each.type for each in carried]
        arguments = [Value(each.type, name=each.name) for each in self.loop.carries]
        with build.region(number := Value(_INDEX, name="trip"), *arguments) as body:
            build.finish(trip(Term(build, number), arguments))
        build.location, bounds = self.op.location, [start.value, stop.value, Constant(1, i64)]
        return build.op("for", [*bounds, *carried], types, [body]).results

    def record(self) -> None:
        def fill(slot: Term, carried: Sequence[Value]) -> list[Value]:
            for buffer, value in zip(self.buffers, carried):
                buffer.store(self.build, [*self.ids, slot.value], value)
            if self.is_whole:
                return self._trip(slot, carried)
            first = slot * self.stride
            return self._repeat(
                first, (first + self.stride).minimum(self.trips), carried, self._trip
            )

        self._repeat(Term(self.build, 0), self.trips.cdiv(self.stride), self.initial, fill)

    def _restore(self, number: Term) -> None:
        """Runs that trip again, so that the sweeper has its values."""
        slot, self.build.location = number // self.stride, self.op.location
        carried = [buffer.load(self.build, [*self.ids, slot.value]) for buffer in self.buffers]
        if not self.is_whole:
            carried = self._repeat(slot * self.stride, number, carried, self._trip)
        self._trip(number, carried)

    def undo(self, given: Given) -> list[tuple[Value, Cotangent]]:
        """A trip is tried until it keeps the masks that its cotangents are taken to have."""
        build, loop, forms = self.build, self.loop, list(given)
        while True:
            tiles = {
                n: Value(g.tile.type, name=f"d{loop.carries[n].name}")
                for n, g in enumerate(forms)
                if g
            }
            scope = Scope(Region([back := Value(_INDEX, name="back"), *tiles.values()]))
            with build.inside(scope):
                self._restore(self.trips - 1 - back)
                seeds = [g and g.holding(tiles[n]) for n, g in enumerate(forms)]
                found: Found = self.sweeper.sweep(loop.body, seeds)
                earlier = [
                    g.outliving() if (g := found.pop(v, None)) else None for v in loop.carries
                ]
                merged = list(map(_merged, forms, earlier))
                if list(map(_outline, merged)) == list(map(_outline, forms)):
                    yielded = [self._fitted(earlier[n], forms[n], n) for n in tiles]
                    break
            forms = merged
        first = [self._fitted(given[n], forms[n], n) for n in tiles]
        bounds = [Constant(0, i64), self.trips.value, Constant(1, i64)]
        results, found = close_loop(build, scope, self.op, bounds + first, yielded, found)
        starts = [
            (loop.initial[n], g.holding(v)) for n, v in zip(tiles, results) if (g := forms[n])
        ]
        return [*found.items(), *starts]

    def _fitted(self, g: Cotangent | None, form: Cotangent | None, place: int) -> Value:
        if g is None or form is None:
            return zeros(self.build, cotangent_type(self.loop.carries[place]))
        return g.but_for(form.masks)


def _merged(a: Cotangent | None, b: Cotangent | None) -> Cotangent | None:
    """What holds of both. Its tile plays no part."""
    if a is None or b is None:
        return a or b
    shared = tuple(mask for mask in a.masks if mask in b.masks)
    is_lost = len(shared) < max(len(a.masks), len(b.masks))
    level = Zeros.MASKS if is_lost else max(a.zeros, b.zeros)
    return replace(a, masks=shared, zeros=level)


def _outline(g: Cotangent | None) -> object:
    return g and (g.masks, g.zeros)


def drop_unread(kernel: Kernel, tapes: set[Value]) -> Kernel:
    """Removes, in place, the stores to the tapes that nothing reads."""
    while True:
        unread = tapes - parameters_reached(prune(kernel).find("load"))
        stores = {op for op in kernel.find("store") if op.operands[0] in unread}
        if not stores:
            return kernel
        for region in kernel.regions():
            region.ops = [op for op in region.ops if op not in stores]
