"""Finding positions and taking them. Each compares every query with every place."""

from __future__ import annotations

from typing import Any

from ..errors import CompileError
from ..frontend import promotion as rules
from ..frontend import reductions
from ..frontend.context import kernel_only
from ..frontend.functions import isnan
from ..frontend.tiles import Operand, Tile
from .creation import asarray
from .manipulation import ravel
from .statistics import count_nonzero


@kernel_only
def take(t: Tile, indices: Any, axis: int | None = None) -> Tile:
    """`t[indices]` along an axis, or in the flattened tile."""
    t = ravel(t) if axis is None else rules.as_tile(t)
    return t[(*[slice(None)] * rules.as_axis(axis or 0, t.ndim), indices)]


@kernel_only
def searchsorted(ordered: Tile, values: Operand, side: str = "left") -> Tile:
    """How many of a sorted row are less than each value, or with "right", are not greater."""
    ordered, values = asarray(ordered), rules.as_tile(values)[..., None]
    if ordered.ndim != 1 or side not in ("left", "right"):
        raise CompileError('searchsorted takes one row, and a side of "left" or "right"')
    if side == "left":  # NaN sorts last.
        return count_nonzero((ordered < values) | (isnan(values) & ~isnan(ordered)), -1)
    return count_nonzero((ordered <= values) | isnan(values), -1)


@kernel_only
def isin(t: Operand, among: Any, *, invert: bool = False) -> Tile:
    """Whether each value is among the values present in `among`."""
    found = reductions.any(rules.as_tile(t)[..., None] == ravel(asarray(among)), -1)
    return ~found if invert else found
