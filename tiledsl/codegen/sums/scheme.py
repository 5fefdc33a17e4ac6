"""How a launch makes its sums, as plain data that exported files can hold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...ir.analysis.places import Cover
from ...ir.types import Shape
from ..launch_info import frozen

METHODS = ("store", "update", "atomic")


class SumScheme(NamedTuple):
    """Exported files hold these fields, so each keeps its meaning, and a new one has a default."""

    parameter: int
    shared: tuple[int, ...]
    """Blocks that differ along these axes of the grid have different copies. With `atomic` there
    are none, and any number of copies will do."""
    method: str
    """`store`: no element of a copy is added to twice. `update`: only by one block, which loads,
    adds and stores. `atomic`: by any."""
    cover: Cover | None = None
    in_place: bool = False
    """There is one copy, which is the array itself."""
    merged_by: Shape = ()
    """The tile in which copies are merged. Its first axis runs across them."""

    def is_covered(self, grid: Sequence[int], shape: Shape) -> bool:
        """Whether every element of each copy is stored, so that none need start as zero."""
        return self.cover is not None and all(
            extent <= size * (1 if axis is None else grid[axis])
            for (axis, size), extent in zip(self.cover, shape)
        )

    def copies(self, workers: Sequence[int]) -> int:
        return math.prod(workers[axis] for axis in self.shared)


class Scheme(NamedTuple):
    """It decides the IR of every kernel of the launch."""

    looped: tuple[int, ...]
    """The grid's axes along which a block does the work of several, from the outermost loop."""
    sums: tuple[SumScheme, ...]

    def to_json(self) -> dict[str, Any]:
        return {"looped": self.looped, "sums": [each._asdict() for each in self.sums]}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> Scheme:
        sums = tuple(SumScheme(**frozen(each)) for each in fields["sums"])
        if any(each.method not in METHODS for each in sums):
            raise ValueError("it has an unknown way to make a sum")
        return Scheme(tuple(fields["looped"]), sums)
