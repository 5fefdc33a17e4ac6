"""The choice of when asynchronous work completes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Schedule:
    """Completes asynchronous work as `late` or `early` as allowed, or in a `seeded` order."""

    order: Literal["late", "early", "seeded"] = "late"
    seed: int = 0

    def __post_init__(self) -> None:
        if self.order not in ("late", "early", "seeded"):
            raise ValueError(f"a schedule is 'late', 'early' or 'seeded', not {self.order!r}")
