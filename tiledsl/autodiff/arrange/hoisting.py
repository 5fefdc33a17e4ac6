"""Moves out of a loop of products what each trip would repeat, and the additions to one place."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.core import Constant, Kernel, Op, Value, number_of
from ...ir.dtypes import i64
from ...ir.folding import is_zero
from ...ir.ops.arrays import parameters_behind, parameters_reached
from ...ir.ops.control import Loop, ends_early
from ...ir.ops.effects import Effect
from ...ir.ops.kinds import KINDS
from ...ir.ops.memory import READS, WRITES, Access
from ...ir.rewrite import Rewriter
from ...ir.types import TileType
from ..terms import Term, has_trips, zeros


def has_products(op: Op) -> bool:
    return op.kind == "for" and any(each.kind == "mma" for each in op.walk())


def hoist_invariants(kernel: Kernel) -> Kernel:
    """Each run moves an op out of one loop."""
    depth = max((sum(map(has_products, op.walk())) for op in kernel.body.ops), default=0)
    for _ in range(depth):
        kernel = _Hoister(kernel).run()
    return kernel


class _Hoister(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.written = parameters_reached(kernel.find(*WRITES))
        self.users, self.starts = kernel.users(), dict[Value, Value]()

    def can_move(self, op: Op) -> bool:
        """A broadcast costs nothing where it is, and what is made of one would fill registers."""
        if op.kind in READS:
            return self.written.isdisjoint(parameters_behind(op.operands[0]))
        return KINDS[op.kind].effect is Effect.PURE and op.kind not in ("broadcast", "for", "if")

    def rewrite(self, op: Op) -> Sequence[Value]:
        if not has_products(op):
            return self.copy(op)
        build, loop = self.builder, Loop.of(op)
        inside, kept, sums = set(loop.body.arguments), list[Op](), dict[Op, list[Op]]()
        for each in loop.body.ops:
            if self.can_move(each) and not each.reads(inside):
                self.visit([each])
            elif each.kind == "accumulate" and inside.isdisjoint(Access.of(each).place):
                sums[each] = [] if ends_early(op) else linear_tail(each.operands[-1], inside)
            elif each.kind != "yield":
                kept.append(each)
                inside.update(each.results)
        terms = [source_of(tail[-1]) if tail else add.operands[-1] for add, tail in sums.items()]
        totals = [Value(term.type, name="total") for term in terms]
        start, stop, step, *initial = self.operands(op)
        initial = [self.starts.get(result, first) for result, first in zip(op.results, initial)]
        is_stepped = (number_of(step) or 0) > 1 and step.dtype is i64 and not ends_early(op)
        with build.region(*map(self.argument, loop.body.arguments), *totals) as body:
            if is_stepped:  # The other passes count trips.
                self.copies[loop.counter] = (Term(build, body.arguments[0]) * step + start).value
            inner = {
                term: total
                for term, total, tail in zip(terms, totals, sums.values())
                if term in inside and self.is_own_total(term, tail)
            }
            self.starts |= inner
            self.visit(kept)
            added = [
                self[term] if term in inner else self.added(total, self[term])
                for total, term in zip(totals, terms)
            ]
            build.finish([*(self[each] for each in loop.body.yielded), *added])
        if is_stepped:
            stop = (Term(build, stop) - start).maximum(0).cdiv(step).value
            start, step = Constant(0, i64), Constant(1, i64)
        build.location = op.location
        initial += [zeros(build, TileType(each.dtype, each.shape)) for each in totals]
        types = [each.type for each in initial]
        results = build.op(
            "for", [start, stop, step, *initial], types, [body], **op.attributes
        ).results
        for (add, tail), term, total in zip(sums.items(), terms, results[len(op.results) :]):
            own, self.copies[term] = self[term], total
            self.visit(tail[::-1])
            *place, tile = self.operands(add)
            if any(each.kind == "mul" for each in tail):  # With no trips, it may be by anything.
                tile = Term(build, tile).where(has_trips(build, (start, stop, step)), 0).value
            build.location = add.location
            self.copy(add, [*place, tile])
            self.copies[term] = own  # It may be from before the loop, and have other users.
        return results[: len(op.results)]

    def is_own_total(self, term: Value, tail: Sequence[Op]) -> bool:
        """Whether it is an inner loop's sum from zero, which can start from the outer total."""
        if not (op := term.made_by("for")) or not has_products(op):
            return False
        if any(len(self.users[each]) > 1 for each in (term, *(last.result for last in tail))):
            return False
        loop, place = Loop.of(op), op.results.index(term)
        value = loop.carries[place]
        while len(users := self.users.get(value, [])) == 1 and users[0].kind == "add":
            value = users[0].result
        return (
            len(users) == 1 and value is loop.body.yielded[place] and is_zero(loop.initial[place])
        )

    def added(self, total: Value, term: Value) -> Value:
        """One product after another, so that each can start from the total."""
        if (add := term.made_by("add")) and all(v.made_by("mma", "add") for v in add.operands):
            return self.added(self.added(total, add.operands[0]), add.operands[1])
        return self.builder.elementwise("add", total, term)


def source_of(op: Op) -> Value:
    return op.operands[op.kind == "select"]


def linear_tail(tile: Value, inside: set[Value]) -> list[Op]:
    """The last ops behind a tile, from the last, that can be done once to the sum of all trips."""
    tail = []
    while tile in inside and (
        op := tile.made_by("permute", "reshape", "fill_edge", "select", "mul")
    ):
        others = [each for each in op.operands if each is not source_of(op)]
        is_filled = op.kind in ("fill_edge", "select") and not is_zero(op.operands[2])
        if is_filled or not inside.isdisjoint(others) or len(others) != len(op.operands) - 1:
            break
        tail.append(op)
        tile = source_of(op)
    return tail
