"""What a pass is given besides the kernel."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

from ...ir.core import Kernel
from ..facts import FactAnalysis, Facts
from ..targets import WARP, WARPGROUP, Options, Target

MOST_CONSUMERS = 4 * WARPGROUP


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
        return self.target.tma_engines if has_producer and self.strategy is Strategy.FAST else ()
