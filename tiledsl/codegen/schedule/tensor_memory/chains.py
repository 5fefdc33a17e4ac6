"""Finds the sums that can stay in tensor memory from one product to the next."""

from __future__ import annotations

from dataclasses import dataclass

from ....ir.core import Kernel, Op, Value
from ....ir.ops.control import Loop
from ...engines import engine_of
from ...engines.tcgen05 import kind_of

ACCUMULATOR, _FIRST_CARRY = 2, 3


@dataclass(eq=False)
class Chain:
    """An accumulator's successive values, through products, waits and loops.

    Each but the last has one use, so all can have one place. It ends in the region where it starts.
    """

    first: Op
    position: int
    """Which operand of that op it starts from."""
    values: list[Value]

    @property
    def start(self) -> Value:
        return self.first.operands[self.position]

    @property
    def end(self) -> Value:
        return self.values[-1]

    @property
    def products(self) -> list[Op]:
        return [op for value in self.values if (op := value.made_by("mma"))]

    @property
    def is_of_one_kind(self) -> bool:
        return len(set(map(kind_of, self.products))) == 1


def is_candidate(op: Op) -> bool:
    """Whether it is a product that needs its sums in tensor memory, and lacks them there."""
    return op.kind == "mma" and engine_of(op).uses_tensor_memory and op.result.is_tile


def find_chains(kernel: Kernel) -> list[Chain]:
    """The longest ones. Every candidate is in one."""
    users, regions = kernel.users(), kernel.parents()

    def through(op: Op, position: int) -> list[Value]:
        if is_candidate(op) and position == ACCUMULATOR:
            return [op.result]
        if op.kind == "wait_mma":
            return [op.results[position]]
        if op.kind != "for" or position < _FIRST_CARRY:
            return []
        loop, index = Loop.of(op), position - _FIRST_CARRY
        inside = extended([loop.carries[index]], loop.body.ops)
        comes_round = inside[-1] is loop.body.yielded[index] and len(users[inside[-1]]) == 1
        has_product = any(value.made_by("mma") for value in inside)
        return [*inside, op.results[index]] if comes_round and has_product else []

    def extended(values: list[Value], ops: list[Op]) -> list[Value]:
        while len(uses := users.get(values[-1], [])) == 1 and uses[0] in ops:
            if not (more := through(uses[0], uses[0].operands.index(values[-1]))):
                break
            values += more
        return values

    chains, taken = [], set[Value]()
    for op in kernel.find("for", "mma"):
        for position in range(len(op.operands)):
            if (values := through(op, position)) and taken.isdisjoint(values):
                chains.append(Chain(op, position, extended(values, regions[op].ops)))
                taken.update(values)
    return chains
