"""What an op does besides giving its results.

The type of an operand gives its memory space: an array is global memory, and a buffer is shared.
"""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

from ..core import Op


class Effect(enum.Enum):
    """What a pass may do with an op."""

    PURE = "can be merged, moved and dropped"
    READS = "stays in order, and can be dropped"
    WRITES = "stays"


class Proxy(enum.Enum):
    """A way into memory. Barriers order the accesses of one; only a fence orders the two."""

    GENERIC = "generic"
    ASYNC = "async"


class MemoryEffect(NamedTuple):
    operand: str
    writes: bool
    proxy: Proxy = Proxy.GENERIC
    until: str | None = None
    """For an asynchronous access: the kind of the op that waits for it."""
    per_warp: bool = False
    """Each warp keeps to a part of its own, and the op itself orders the lanes' accesses."""
    when: tuple[str, bool] | None = None
    """It happens only if this attribute has this value."""

    def applies_to(self, op: Op) -> bool:
        return self.when is None or op.attributes.get(self.when[0], False) == self.when[1]


def reads(operand: str, **details: Any) -> MemoryEffect:
    return MemoryEffect(operand, False, **details)


def writes(operand: str, **details: Any) -> MemoryEffect:
    return MemoryEffect(operand, True, **details)
