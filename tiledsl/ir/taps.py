"""Unrolls the short loops that slide a window along an array, as a filter's taps do.

Such a window starts at another place in a vector on each trip. Unrolled, every load knows where,
and those that overlap can be merged.
"""

from __future__ import annotations

from collections.abc import Sequence

from .core import Constant, Kernel, Op, Value, number_of
from .ops.control import Loop, ends_early
from .ops.memory import Access
from .rewrite import Rewriter

MOST_TRIPS = 32
MOST_OPS = 1500
"""Over all the trips."""


def unroll_taps(kernel: Kernel) -> Kernel:
    """From the innermost loops outwards."""
    has_taps = any(map(_taps, kernel.find("for")))
    return unroll_taps(_Unroller(kernel).run()) if has_taps else kernel


def _taps(op: Op) -> range | None:
    """The values of the loop's counter, if it should be unrolled."""
    loop, ops = Loop.of(op), list(op.regions[0].walk())
    start, stop, step = map(number_of, loop.bounds)
    if start is None or stop is None or step not in (1, -1) or ends_early(op):
        return None
    trips = (stop - start) * step
    if not 0 < trips <= MOST_TRIPS or trips * len(ops) > MOST_OPS:
        return None
    moving = {loop.counter}
    for each in ops:
        if each.kind in ("mma", "for"):
            return None
        if each.kind in ("add", "sub", "cast") and not moving.isdisjoint(each.operands):
            moving.add(each.result)
    slides = any(
        Access.of(load).origins[axis] in moving and size > 1
        for load in ops
        if load.kind == "load"
        for axis, size in zip(load["axes"], load.result.shape)
    )
    return range(start, stop, step) if slides else None


class _Unroller(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind != "for" or not (taps := _taps(op)):
            return self.copy(op)
        loop, carried = Loop.of(op), self.operands(op)[3:]
        for tap in taps:
            self.copies[loop.counter] = Constant(tap, loop.counter.dtype)
            self.copies.update(zip(loop.carries, carried))
            carried = self.inline(loop.body)
        return carried
