"""Finding positions and taking them. Each compares every query with every place."""

from __future__ import annotations

from typing import Any

from ..errors import CompileError
from ..frontend import promotion as rules
from ..frontend import reductions, shapes
from ..frontend.context import kernel_only
from ..frontend.functions import isnan, where
from ..frontend.tiles import Operand, Tile
from ..ir.dtypes import f64, i64
from .creation import asarray
from .manipulation import ravel
from .statistics import count_nonzero


@kernel_only
def take(t: Tile, indices: Any, axis: int | None = None) -> Tile:
    """`t[indices]` along an axis, or in the flattened tile."""
    t = ravel(t) if axis is None else rules.as_tile(t)
    return t[(*[slice(None)] * rules.as_axis(axis or 0, t.ndim), indices)]


def _queries(values: Any) -> Any:
    """With a last axis to meet the places. A Python number stays one, and so keeps its digits."""
    is_number = not isinstance(values, tuple) and rules.is_number(values)
    return values if is_number else asarray(values)[..., None]


def _comparable(a: Any, b: Any) -> tuple[Any, Any]:
    """Python floats meet integers in f64, and still do once a list of them is a tile."""
    for floats, other in (a, b), (b, a):
        if (
            isinstance(floats, Tile)
            and floats._twin is not None
            and rules.dtype_of(other).is_integer
        ):
            return asarray(a, f64), asarray(b, f64)
    return a, b


@kernel_only
def searchsorted(ordered: Tile, values: Operand, side: str = "left", sorter: Any = None) -> Tile:
    """How many of a sorted row are less than each value, or with "right", are not greater."""
    ordered, values = _comparable(asarray(ordered), _queries(values))
    ordered = ordered if sorter is None else ordered[sorter]
    if ordered.ndim != 1 or side not in ("left", "right"):
        raise CompileError('searchsorted takes one row, and a side of "left" or "right"')
    if side == "left":  # NaN sorts last.
        return count_nonzero((ordered < values) | (isnan(values) & ~isnan(ordered)), -1)
    return count_nonzero((ordered <= values) | isnan(values), -1)


@kernel_only
def isin(t: Operand, among: Any, *, invert: bool = False) -> Tile:
    """Whether each value is among the values present in `among`."""
    queries, places = _comparable(_queries(t), ravel(asarray(among)))
    found = reductions.any(queries == places, -1)
    return ~found if invert else found


@kernel_only
def bincount(t: Tile, weights: Tile | None = None, minlength: int = 0) -> Tile:
    """How often each of 0 to `minlength - 1` occurs, or the sum of its `weights`.

    Other values are not counted, since the result cannot grow.
    """
    t, (length,) = rules.as_tile(t), rules.constant_ints((minlength,), "the length of bincount")
    if not length:
        raise CompileError(
            "a tile's length must be constant, so give the number of bins, as in"
            " `tile.bincount(t, minlength=n)`"
        )
    if t.dtype.is_float:
        raise CompileError(f"bincount counts integers, not {t}; use .astype(int)")
    hits = t.astype(i64)[..., None] == shapes.iota(length)
    if weights is None:
        return count_nonzero(hits, range(t.ndim))
    if (weights := asarray(weights)).shape != t.shape:
        raise CompileError(f"the weights must have the shape {t.shape}, not {weights.shape}")
    return reductions.sum(where(hits, weights[..., None], False), range(t.ndim))
