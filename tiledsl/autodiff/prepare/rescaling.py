"""Turns sums that are rescaled by a running maximum, as an online softmax's are, into plain sums.

If `c = c * exp(m - top) + g(exp(s - top))` with `g` linear, then the last `c` is the same for any
maxima on the way. So a twin of the loop uses the last one throughout, and gets the gradient.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...errors import Location
from ...ir.core import Kernel, Op, Value
from ...ir.folding import is_zero
from ...ir.ops.control import Loop, ends_early
from ...ir.ops.gradients import GradientRule
from ...ir.rewrite import Rewriter
from ..flow import WRITES, Flow
from ..terms import Term, has_trips, surrogate
from .invariance import STEADY, Changes, Kind, defined_in, guarded_by, shift_of, unspread


class _Rescaling(NamedTuple):
    place: int
    """Of the maximum, among the carried values."""
    top: Value
    products: dict[int, Op]
    """For each sum, the op that rescales it."""


def freeze_maxima(kernel: Kernel, flow: Flow, notes: dict[Location | None, str]) -> Kernel:
    return _Freezer(kernel, flow, notes).run()


def _is_ratio(factor: Value, old: Value, new: Value) -> bool:
    """Whether it is the exponential of what vanishes if the maximum stays as it was."""

    def unguarded(value: Value) -> Value:
        """Without what stands in for it where the maximum is infinite."""
        op = (value := unspread(value)).made_by("select")
        guard = op and guarded_by(op)
        return unguarded(guard[1]) if guard and guard[0] in (old, new) else value

    def are_same(a: Value, b: Value) -> bool:
        a, b = unguarded(a), unguarded(b)
        first, second = a.made_by("mul", "div"), b.made_by("mul", "div")
        if first and second and first.kind == second.kind:
            return all(map(are_same, first.operands, second.operands))
        return a == b or {a, b} == {old, new}

    def vanishes(value: Value) -> bool:
        if op := unguarded(value).made_by("mul", "div", "neg"):
            return any(map(vanishes, op.operands[: 1 if op.kind == "div" else None]))
        difference = unguarded(value).made_by("sub")
        return difference is not None and are_same(*difference.operands)

    power = unguarded(factor).made_by("exp", "exp2")
    return power is not None and vanishes(power.operands[0])


def _rescaling(op: Op, place: int, users: dict[Value, list[Op]]) -> _Rescaling | None:
    loop = Loop.of(op)
    old, new = loop.carries[place], loop.body.yielded[place]
    maximum = new
    if (stop := new.made_by("with_gradient")) and not GradientRule.of(stop).inputs:
        maximum = stop.operands[0] if len(users[stop.operands[0]]) == 1 else new
    # Any maxima would do in exact numbers, but only the greatest keeps the weights finite.
    if not (made := maximum.made_by("maximum")) or old not in made.operands:
        return None
    moved = Changes({old: STEADY, new: shift_of(new)}, is_exact=True)
    changes = dict(enumerate(moved.follow(loop.body)))
    sums = {n: change for n, change in changes.items() if n != place and not change.is_steady}
    products = {}
    for n, change in sums.items():
        (use, *others), carry = users.get(loop.carries[n], [op]), loop.carries[n]
        if change.kind is not Kind.SCALED or change.rests_on(defined_in(op)):
            return None
        if others or use.kind != "mul" or use not in loop.body.ops:
            return None
        if not _is_ratio(use.operands[use.operands[0] is carry], old, new):
            return None
        products[n] = use
    before = {loop.carries[n]: change for n, change in sums.items()}
    earlier = Changes({old: shift_of(old), new: STEADY, **before}, is_exact=True)
    is_forgotten = all(change.is_steady for change in earlier.follow(loop.body))
    return _Rescaling(place, new, products) if products and is_forgotten else None


class _Freezer(Rewriter):
    def __init__(self, kernel: Kernel, flow: Flow, notes: dict[Location | None, str]) -> None:
        super().__init__(kernel)
        self.flow, self.notes, self.users = flow, notes, kernel.users()
        self.frozen: dict[Op | None, Value] = {}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.frozen:
            return [self[self.frozen[op]]]
        results = self.copy(op)
        if op.kind != "for" or ends_early(op) or any(each.kind in WRITES for each in op.walk()):
            return results
        found = (_rescaling(op, place, self.users) for place in range(len(results)))
        rescaling = next(filter(None, found), None)
        if not rescaling or not any(op.results[n] in self.flow for n in rescaling.products):
            return results
        self.keep(op, results)
        loop, twins = Loop.of(op), self.twin(op, rescaling, results[rescaling.place])
        names = " and ".join(f"`{loop.carries[n].name}`" for n in rescaling.products)
        self.notes[op.location] = (
            f"{names} {'are sums' if len(rescaling.products) > 1 else 'is a sum'} rescaled by"
            f" `{loop.carries[rescaling.place].name}`. With that frozen at its last value, the"
            " trips are undone in any order"
        )
        return [
            surrogate(self.builder, [result], [twin])[0] if n in rescaling.products else result
            for n, (result, twin) in enumerate(zip(results, twins))
        ]

    def twin(self, op: Op, rescaling: _Rescaling, last: Value) -> list[Value]:
        loop, (place, top, products) = Loop.of(op), rescaling
        operands, outer, inside = self.operands(op), self.frozen, set(loop.body.ops)
        # The first trip would have rescaled what the sums start from. With none, that is by 1.
        is_infinite = Term(self.builder, last).apply("abs").equals(math.inf)
        is_idle, starts = is_infinite & ~has_trips(self.builder, operands[:3]), operands[3:]
        starts[place] = Term(self.builder, starts[place]).where(~is_idle, 0).value
        self.frozen = outer | {top.op: Term(self.builder, last).where(~is_infinite, 0).value}
        for n, product in products.items():
            if not is_zero(starts[n]):
                self.copies.update(zip(loop.carries, starts))
                self.visit_behind(product.result, top, inside)
                operands[3 + n] = self[product.result]
        self.frozen = outer | {top.op: last}
        self.frozen |= {product: loop.carries[n] for n, product in products.items()}
        twins = self.copy(op, operands)
        self.frozen = outer
        return twins

    def visit_behind(self, value: Value, top: Value, inside: set[Op]) -> None:
        """Copies the ops of a loop's body that make it of the carried values and of `top`."""
        if value.op in inside and value.op is not None:
            for operand in () if value is top else value.op.operands:
                self.visit_behind(operand, top, inside)
            self.visit([value.op])
