"""What the ops of a loop need, and so which of them can run for a later trip."""

from __future__ import annotations

from collections.abc import Iterable

from ....ir.core import Kernel, Op, Value
from ....ir.ops.control import Loop
from ....ir.ops.effects import Effect
from ....ir.ops.kinds import KINDS
from ....ir.ops.memory import READS
from ....ir.ops.scheduled import FETCHES
from ....ir.ops.tiles import Product, is_asynchronous, scales_of
from ....ir.rewrite import needed_by


def is_timeless(op: Op) -> bool:
    """Whether it gives the same results whenever it runs, and changes nothing."""
    is_pure = KINDS[op.kind].effect is Effect.PURE
    return is_pure or op.kind in ("view", "yield", *FETCHES) or bool(op.attributes.get("read_only"))


def is_arithmetic(op: Op) -> bool:
    """Whether it is worth doing again for each trip that needs it, rather than carrying."""
    if op.kind in ("mma", "for", "reduce", "scan", "load", "gather", *FETCHES):
        return False
    return is_timeless(op) and all(is_arithmetic(each) for r in op.regions for each in r.ops)


def is_speculable(op: Op) -> bool:
    """Whether it is a read that can run early, with a count or a mask that can switch it off."""
    return op.kind in READS and op["read_only"] and (op.kind == "gather" or op.operands[0].rank > 0)


def first_parts(kernel: Kernel) -> dict[Op, Op]:
    """For each fetch: the one whose buffer it fills, which is itself unless it is in a stack."""
    firsts = {fetch: fetch for fetch in kernel.find(*FETCHES)}
    for stack in kernel.find("stack"):
        parts = [part.op for part in stack.operands if part.op]
        firsts |= dict.fromkeys(parts, parts[0])
    return firsts


def one_thread_can_run(kernel: Kernel, fetches: list[Op]) -> bool:
    """Whether a producer, which holds no tiles and runs ahead, can work out their addresses."""
    return all(
        not item.is_tile if isinstance(item, Value) else is_timeless(item) or item.kind == "blocks"
        for item in needed_by(kernel, fetches).difference(fetches)
    )


def warpgroup_can_run(kernel: Kernel, fetch: Op, repeatable: set[Value]) -> bool:
    """Whether each thread of a producer can work out its addresses alone."""
    for item in needed_by(kernel, [fetch]) - {fetch}:
        if isinstance(item, Value):
            if item.is_tile and item not in repeatable:
                return False
        elif item.kind not in ("blocks", "for", "if"):
            gives_scalar = any(v.is_tile for v in item.operands) and not item.results[0].is_tile
            if gives_scalar or not is_timeless(item):
                return False
    return True


class Dependences:
    """The ops of a loop's body, each with all that its regions hold, and the values they pass."""

    def __init__(self, op: Op) -> None:
        self.loop = loop = Loop.of(op)
        self.ops = [each for each in loop.body.ops if each.kind != "yield"]
        self.makers = {result: each for each in self.ops for result in each.results}
        self.successors = dict(zip(loop.carries, loop.body.yielded))
        """What each carry is in the next trip."""
        self._own = {*self.makers, *loop.body.arguments}

    def varies(self, value: Value) -> bool:
        return value in self._own

    def inputs(self, op: Op) -> list[Value]:
        read = (value for inner in op.walk() for value in inner.operands)
        return list(dict.fromkeys(filter(self.varies, read)))

    def _behind(self, values: Iterable[Value], through_carries: bool) -> set[Value]:
        seen, pending = set(), list(filter(self.varies, values))
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                if value in self.makers:
                    pending += self.inputs(self.makers[value])
                elif through_carries and self.varies(
                    following := self.successors.get(value, value)
                ):
                    pending.append(following)
        return seen

    def feeders(self, op: Op) -> list[Op] | None:
        """The ops that `op` needs, or None if they cannot all run some trips ahead.

        A carry can, if it only counts: `offset += step` is known for any trip.
        """
        needed = self._behind(self.inputs(op), through_carries=False)
        counting = self._behind(needed & self.successors.keys(), through_carries=True)
        found = [each for each in self.ops if not needed.isdisjoint(each.results)]
        can_lead = all(is_arithmetic(each) or is_speculable(each) for each in found)
        only_counts = all(is_arithmetic(self.makers[v]) for v in counting if v in self.makers)
        return found if can_lead and only_counts else None

    def accumulations(self, users: dict[Value, list[Op]]) -> list[Op]:
        """The asynchronous products, if they only add fetched factors to carries, in turn.

        Nothing in the loop has to wait for those.
        """
        products = [op for op in self.loop.body.walk() if is_asynchronous(op)]
        sums = {carry: carry for carry in self.successors}
        for op in products:
            *factors, accumulator = Product.of(op)
            if op not in self.ops or accumulator not in sums or scales_of(op):
                return []
            is_private = len(users[accumulator]) == len(users[op.result]) == 1
            if not is_private or not all(factor.made_by("stack", *FETCHES) for factor in factors):
                return []
            sums[op.result] = sums.pop(accumulator)
        are_carried = (
            last is carry or self.successors[carry] is last for last, carry in sums.items()
        )
        return products if all(are_carried) else []
