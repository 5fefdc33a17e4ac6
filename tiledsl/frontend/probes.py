"""Places where the `cpu` device shows a kernel's values to Python.

They are kept beside the IR, not in it, so they change nothing that is compiled. The `cpu` device
runs a copy of the kernel with their ops put in.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.core import Kernel, Op, Region
from ..ir.ops.effects import Effect
from ..ir.ops.kinds import KINDS


class NeedsSteps(Exception):
    """The kernel has a `breakpoint()`, so it has to be traced again with a probe at each line."""


def _stays(op: Op) -> bool:
    """The builder may move the others to another region."""
    return bool(op.regions) or KINDS[op.kind].effect is not Effect.PURE


class Probes:
    def __init__(self, has_steps: bool) -> None:
        self.has_steps = has_steps
        self._ops: dict[Region, dict[Op | None, list[Op]]] = {}
        """By region, and by the last op that stays before them."""

    def __bool__(self) -> bool:
        return bool(self._ops)

    def add(self, region: Region, ops: Sequence[Op], *, before: Op | None = None) -> None:
        """Run `ops` at what is now the end of `region`, or just `before` its last op."""
        earlier = (op for op in reversed(region.ops) if _stays(op) and op is not before)
        self._ops.setdefault(region, {}).setdefault(next(earlier, None), []).extend(ops)

    def move(self, empty: Region, destination: Region) -> None:
        """Keep the probes of a region with no ops, which is being dropped."""
        if empty in self._ops:
            self.add(destination, self._ops.pop(empty)[None])

    def put_into(self, kernel: Kernel) -> Kernel:
        """This changes `kernel`, which is as it was traced."""
        for region in kernel.regions():
            probes, ops, last = self._ops.pop(region, {}), list[Op](), None
            for op in region.ops:
                if _stays(op):
                    ops += probes.get(last, ())
                    last = op
                ops.append(op)
            region.ops = [*ops, *probes.get(last, ())]
        return kernel
