"""Moves the producer's loads for an epilogue into the loop before it.

Blocks finish their loops together, so those loads would come in one burst, and just too late.
Each block sends its own during a different trip instead.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ....ir.core import Kernel, Op, Region, Value, number_of
from ....ir.ops.control import Loop, ends_early
from ....ir.ops.effects import Effect
from ....ir.ops.kinds import KINDS
from ....ir.rewrite import Rewriter
from ..context import PassContext

TRIPS = 32
"""How many trips the blocks' loads are spread over."""


def stagger_late_loads(kernel: Kernel, context: PassContext) -> Kernel:
    """Sends each block's loads for its epilogue during a different trip of the loop before."""
    stages = context.stages.in_loops
    reserves = Counter(op.operands[0] for op in kernel.find("reserve"))
    for specialised in kernel.find("warp_specialise"):
        (blocks,) = (op.regions[0] for op in specialised.regions[0].ops if op.kind == "for")
        loop = next((op for op in reversed(blocks.ops) if op.kind == "for"), None)
        if loop and not (loop.results or ends_early(loop)) and number_of(Loop.of(loop).step) == 1:
            late = blocks.ops[blocks.ops.index(loop) + 1 :]
            if late and all(_can_move(op, reserves) for op in late):
                return _Stagger(kernel, loop, late, blocks.arguments[0], stages).run()
    return kernel


def _can_move(op: Op, reserves: Counter[Value]) -> bool:
    if op.kind == "reserve":  # A shared ring must be filled in the order in which it is read.
        return reserves[op.operands[0]] == 1
    is_pure = KINDS[op.kind].effect is Effect.PURE and not op.regions
    return is_pure or op.kind == "tma_load"


class _Stagger(Rewriter):
    def __init__(self, kernel: Kernel, loop: Op, late: list[Op], block: Value, stages: int) -> None:
        super().__init__(kernel)
        self.loop, self.late, self.block, self.stages = loop, late, block, stages

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op is not self.loop:
            return [] if op in self.late else self.copy(op)
        build, (body,), (start, stop, _) = self.builder, op.regions, self.operands(op)
        calculate = build.elementwise
        # Once the ring has gone round, the last block's epilogue is over and its buffers are free.
        delay = calculate("add", calculate("mod", self[self.block], TRIPS), self.stages)
        last, delay = calculate("sub", stop, 1), build.cast(delay, start.dtype)
        # The turn must lie in the loop, even if the sum wraps.
        early = calculate("maximum", calculate("add", start, delay), start)
        turn = calculate("minimum", early, last)
        with build.region(self.argument(body.arguments[0])) as trip:
            self.visit(body.ops)
            self.load_if(calculate("eq", trip.arguments[0], turn))
        build.location = op.location
        build.op("for", self.operands(op), regions=[trip])
        self.load_if(calculate("le", stop, start))
        return []

    def load_if(self, condition: Value) -> None:
        with self.builder.region() as loads:
            for op in self.late:
                self.builder.location = op.location
                self.copies.update(zip(op.results, self.copy(op)))
        self.builder.op("if", [condition], regions=[loads, Region()])
