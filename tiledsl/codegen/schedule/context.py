"""What a pass is given besides the kernel."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

from ...ir.core import Kernel
from ..facts import FactAnalysis, Facts
from ..targets import WARP, WARPGROUP, Options, Target

MOST_CONSUMERS = 4 * WARPGROUP
LONE_AREA = 128 * 128
"""Such sums, with their factors, take over half of a multiprocessor's registers."""


class Strategy(enum.Enum):
    """Ways to schedule a kernel, from the fastest to the smallest."""

    FAST = "fast"
    FRUGAL = "frugal"
    """No producer, whose rings last for the whole kernel. Nor does each warp get a stretch of a
    row, which sends whole tiles through shared memory to reduce their columns."""
    PIECEWISE = "piecewise"
    """Only one op has shared memory at a time, and a bounded amount, however large its tiles."""


class Stages(NamedTuple):
    """How many slots a fetch gets."""

    in_loops: int
    outside: int


@dataclass(frozen=True)
class PassContext:
    target: Target
    options: Options
    launch: tuple[FactAnalysis, Facts] | None = None
    """Only `specialise` reads this. Without it, nothing is assumed."""
    strategy: Strategy = Strategy.FAST
    stages: Stages = Stages(1, 1)  # noqa: RUF009

    def tma_engines(self, kernel: Kernel) -> tuple[str, ...]:
        """Those that a producer may load for. Its warpgroup comes after whole ones."""
        threads = WARP * kernel.attributes["warps"]
        has_producer = threads % WARPGROUP == 0 and threads <= MOST_CONSUMERS
        if not has_producer or self.strategy is not Strategy.FAST:
            return ()
        repeated, others = kernel.repeated(), self.target.tma_when_alone
        is_alone = all(
            op["engine"] in others and op in repeated and math.prod(op.result.shape) >= LONE_AREA
            for op in kernel.find("mma")
        )
        return self.target.tma_engines + others * is_alone
