"""Takes the recurrences out of a loop that is undone from its last trip.

One kernel fills the tape. Where a matrix is carried, a second puts its cotangent on a tape too. The
trips of the last then carry nothing and load ahead, and have all the registers for their own work.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ...ir.core import Kernel, Op, Value
from ...ir.dtypes import bf16
from ...ir.ops.arrays import parameters_reached
from ...ir.ops.control import Loop
from ...ir.ops.memory import READS
from ...ir.ops.sums import ADDS
from ...ir.rewrite import Rewriter, needed_by
from ..buffers import Buffer, Index, Purpose, grid_of
from ..flow import WRITES
from ..reverse.sweep import Task
from .hoisting import has_products


def split_recurrences(kernel: Kernel, task: Task) -> list[Kernel]:
    """Some of the kernels may be empty. An inner loop's tape is refilled in each trip, so stays."""
    tapes = {each.array for each in task.workspaces if each.purpose is Purpose.TAPE}
    loops = [op for op in kernel.body.ops if op.kind == "for"]
    undoing = [
        op for op in loops if tapes & parameters_reached(o for o in op.walk() if o.kind in READS)
    ]
    recorded = (each for op in loops if op not in undoing for each in op.regions[0].ops)
    stores = [op for op in recorded if op.kind == "store" and op.operands[0] in tapes]
    writes = set(kernel.find(*WRITES))
    kernels = [_Keeping(kernel, stores).named("_tape")]
    writes -= set(stores)
    for op in undoing:
        loop, own = Loop.of(op), writes.intersection(op.walk())
        needed = needed_by(kernel, list(own))
        carries = [each for each in loop.carries if each in needed]
        is_plain = all(each.kind in ADDS for each in writes) and task.host.knows(loop.stop)
        is_plain = is_plain and not any(each.kind == "for" for each in loop.body.walk())
        if (
            is_plain
            and len(undoing) == 1
            and has_products(op)
            and any(v.rank == 2 for v in carries)
        ):
            writer = _Keeping(kernel, writes - own, op, carries)
            kernels.append(writer.named("_recurrence"))
            task.workspaces += (buffer.workspace for buffer in writer.buffers.values())
            return [*kernels, _Keeping(kernel, own, op, carries, writer.buffers).named("")]
    return [*kernels, _Keeping(kernel, writes).named("")]


class _Keeping(Rewriter):
    """The kernel with only some of its writes. It stores some carries, or loads them if it can."""

    def __init__(
        self,
        kernel: Kernel,
        kept: Collection[Op],
        loop: Op | None = None,
        carries: Sequence[Value] = (),
        buffers: dict[Value, Buffer] | None = None,
    ) -> None:
        super().__init__(kernel)
        self.kept, self.loop, self.carries, self.buffers = kept, loop, carries, buffers or {}

    def named(self, suffix: str) -> Kernel:
        kernel = self.run()
        kernel.name += suffix
        return kernel

    def rewrite(self, op: Op) -> Sequence[Value]:
        if self.loop and op is self.loop.regions[0].ops[0]:
            self.exchange(Loop.of(self.loop))
        return [] if op.kind in WRITES and op not in self.kept else self.copy(op)

    def exchange(self, loop: Loop) -> None:
        indices = [*grid_of(self), Index(self[loop.counter], self[loop.stop])]
        numbers, users = [index.value for index in indices], self.kernel.users()
        for carry in self.carries:
            if carry in self.buffers:
                self.copies[carry] = self.buffers[carry].load(self.builder, numbers)
                continue
            # A cotangent enters everything linearly, and its products round it anyway.
            reach = [carry]
            for each in reach:
                reach += [
                    op.result for op in users[each] if op.kind in ("fill_edge", "select", "cast")
                ]
            dtype = bf16 if any(each.dtype is bf16 for each in reach) else None
            self.buffers[carry] = Buffer(self.builder, self[carry], indices, Purpose.TAPE, dtype)
            self.buffers[carry].store(self.builder, numbers, self[carry])
