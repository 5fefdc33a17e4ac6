"""Lets each thread keep its own part of a loop's `total += t.sum(axis)`, to be added up at the end.

That is done where trading the parts on every trip would stall a product, or move a whole row.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ...ir.core import Constant, Kernel, Op, Value, slice_of
from ...ir.folding import is_zero
from ...ir.ops.control import Loop
from ...ir.ops.tiles import combiner_kind
from ...ir.rewrite import Rewriter
from ...ir.types import Shape, TileType, resized
from .. import layouts
from ..targets import WARP
from .context import PassContext


class _Total(NamedTuple):
    terms: Value
    axis: int
    split: Shape
    """The axis as three: a thread's turns, the threads, and a thread's run."""

    @property
    def shape(self) -> Shape:
        """Of the parts."""
        return resized(self.terms.shape, self.axis, self.split[1])


def keep_partial_sums(kernel: Kernel, context: PassContext) -> Kernel:
    """Adds up a loop's sums of loaded tiles across threads once, after the loop."""
    if context.options.precise or not (kernel.find("reduce") and kernel.find("for")):
        return kernel
    return _Keeper(kernel).run()


class _Keeper(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.users = kernel.users()

    def total(self, loop: Loop, carry: Value, following: Value) -> _Total | None:
        add = following.made_by("add")
        if add is None or add not in loop.body.ops or self.users.get(carry) != [add]:
            return None
        chain = [following, add.operands[add.operands[0] is carry]]
        while reshape := chain[-1].made_by("reshape"):
            chain += reshape.operands
        op = chain[-1].made_by("reduce")
        if op is None or any(len(self.users[each]) > 1 for each in chain):
            return None
        terms, axis = op.operands[0], op["axis"]
        if (
            combiner_kind(op) != "add"
            or not is_zero(op.operands[1])
            or chain[1].shape != carry.shape
        ):
            return None
        if terms.dtype.bits < 32:  # Another order would show in so few bits.
            return None
        behind = {value.op for value in slice_of([terms])}
        sources = [each for each in loop.body.ops if each in behind]
        loads = [
            each for each in sources if each.kind == "load" and each.result.shape == terms.shape
        ]
        if not loads or any(each.kind == "mma" for each in sources):
            return None
        threads, fastest = WARP * self.kernel.attributes["warps"], loads[0]["contiguous"]
        if axis == fastest and not any(each.kind == "mma" for each in loop.body.ops):
            return None
        layout = layouts.blocked(terms.shape, threads, fastest, loads[0]["vector"])
        for count, _, run in (digit for digit in layout.threads if digit.axis == axis):
            turns, rest = divmod(terms.shape[axis], count * run)
            return None if rest else _Total(terms, axis, (turns, count, run))
        return None

    def own_part(self, total: _Total) -> Value:
        (terms, axis, split), build = total, self.builder
        apart = build.reshape(self[terms], (*terms.shape[:axis], *split, *terms.shape[axis + 1 :]))
        return build.reshape(build.sum(build.sum(apart, axis + 2), axis), total.shape)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind != "for":
            return self.copy(op)
        build, loop = self.builder, Loop.of(op)
        found = (self.total(loop, *pair) for pair in zip(loop.carries, loop.body.yielded))
        if not (totals := {n: total for n, total in enumerate(found) if total}):
            return self.copy(op)
        types = [TileType(total.terms.dtype, total.shape) for total in totals.values()]
        zeros = [build.broadcast(Constant(0, type.dtype), type.shape) for type in types]
        parts = [Value(type, name="parts") for type in types]
        with build.region(*map(self.argument, loop.body.arguments), *parts) as body:
            yielded, own = self.inline(loop.body), map(self.own_part, totals.values())
            build.finish([*yielded, *map(functools.partial(build.elementwise, "add"), parts, own)])
        operands, build.location = [*self.operands(op), *zeros], op.location
        kinds = [each.type for each in (*op.results, *zeros)]
        results = build.op("for", operands, kinds, [body], **op.attributes).results
        finished = results[: len(op.results)]
        for (n, total), kept in zip(totals.items(), results[len(op.results) :]):
            sums = build.reshape(build.sum(kept, total.axis), op.results[n].shape)
            finished[n] = build.elementwise("add", self[loop.initial[n]], sums)
        return finished
