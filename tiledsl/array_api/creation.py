"""New tiles. They are whole, except where they take values from a tile with gaps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..errors import CompileError
from ..frontend import arithmetic, limits, shapes, weak
from ..frontend import promotion as rules
from ..frontend.axis_ranges import constant_distance
from ..frontend.context import kernel_only
from ..frontend.functions import where
from ..frontend.reductions import as_floats, converted
from ..frontend.tiles import Operand, Tile, not_constant
from ..ir.dtypes import DType, f32
from .manipulation import broadcast_arrays, pad, ravel


@kernel_only
def asarray(values: Any, dtype: DType | None = None) -> Tile:
    """A tile of a number, of a tile, or of nested tuples or lists of them."""
    if not isinstance(values, tuple | range):
        return rules.as_tile(values) if dtype is None else arithmetic.astype(values, dtype)
    limits.spend(len(values))
    return shapes.stack([asarray(each, dtype) for each in values])


@kernel_only
def astype(t: Operand, dtype: DType, *, random: Tile | None = None) -> Tile:
    """`t.astype(dtype)`."""
    if random is None:
        return arithmetic.astype(t, dtype)
    return arithmetic.astype(t, rules.dtype_of(t)).astype(dtype, random=random)


@kernel_only
def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: DType | None = None
) -> Tile:
    """From `start` by `step` up to `stop`, or with one argument from 0. Its length is constant."""
    start, stop = (0, start) if stop is None else (start, stop)
    if any(isinstance(bound, Tile) for bound in (start, stop, step)):
        if isinstance(step, Tile) or (distance := constant_distance(start, stop)) is None:
            fault = "the length of arange must be a constant, as in tile.arange(start, start + 8)"
            raise not_constant(fault, start, stop, step)
        return converted(arange(0, distance, step) + start, dtype)
    if (count := math.ceil((stop - start) / step)) <= 0:
        raise CompileError(f"this range from {start} to {stop} is empty, and a tile cannot be")
    first = float(start) if isinstance(stop, float) else start
    return converted(shapes.iota(count) * step + first, dtype)


@kernel_only
def linspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: DType | None = None,
) -> Tile:
    """`num` evenly spaced floats. `start` and `stop` may be run-time scalars."""
    ends = (rules.as_scalar(end, "an end of linspace") for end in (start, stop))
    # Their difference may not fit their own dtype.
    first, last = (end * 1.0 if rules.is_number(end) else as_floats(end) for end in ends)
    places = shapes.iota(num)
    values = places * ((last - first) / max(num - endpoint, 1)) + first
    if endpoint and num > 1:
        values = where(places == num - 1, last, values)
    if dtype is not None and rules.as_dtype(dtype).is_integer:
        raise CompileError("linspace gives floats; round them, and convert with .astype")
    return converted(values, dtype)


@kernel_only
def full_like(t: Operand, value: Operand, dtype: DType | None = None) -> Tile:
    """A whole tile of `value`, with the shape and dtype of `t`."""
    t = rules.as_tile(t)
    if dtype is not None:
        return shapes.full(t.shape, value, dtype)
    return weak.with_twin(shapes.full(t.shape, value, t.dtype), [t, value], full_like)


@kernel_only
def zeros_like(t: Operand, dtype: DType | None = None) -> Tile:
    """A whole tile of zeros, with the shape and dtype of `t`."""
    return full_like(t, 0, dtype)


@kernel_only
def ones_like(t: Operand, dtype: DType | None = None) -> Tile:
    """A whole tile of ones, with the shape and dtype of `t`."""
    return full_like(t, 1, dtype)


@kernel_only
def empty(shape: int | Sequence[int], dtype: DType = f32) -> Tile:
    """A tile of zeros, which cost no more than unset values would."""
    return shapes.zeros(shape, dtype)


@kernel_only
def empty_like(t: Operand, dtype: DType | None = None) -> Tile:
    """`zeros_like`."""
    return zeros_like(t, dtype)


def _diagonals(rows: int, columns: int) -> Tile:
    """The diagonal that each position is on: 0 for the main one, and more above it."""
    return shapes.iota(columns) - shapes.iota(rows)[:, None]


def _matrices(t: Tile) -> Tile:
    if (t := rules.as_tile(t)).ndim < 2:
        raise CompileError(f"expected a matrix or a batch of them, not {t}")
    return t


@kernel_only
def eye(rows: int, columns: int | None = None, k: int = 0, dtype: DType = f32) -> Tile:
    """Ones on the diagonal `k`, and zeros elsewhere."""
    return (_diagonals(rows, rows if columns is None else columns) == k).astype(dtype)


@kernel_only
def tril(t: Tile, k: int = 0) -> Tile:
    """Zeros above the diagonal `k` of the last two axes. Gaps stay."""
    return where(_diagonals(*_matrices(t).shape[-2:]) <= k, t, False)


@kernel_only
def triu(t: Tile, k: int = 0) -> Tile:
    """Zeros below the diagonal `k` of the last two axes. Gaps stay."""
    return where(_diagonals(*_matrices(t).shape[-2:]) >= k, t, False)


@kernel_only
def meshgrid(*rows: Tile, indexing: str = "xy") -> tuple[Tile, ...]:
    """Each row spread along an axis of its own. With "xy", the first two swap axes."""
    if indexing not in ("xy", "ij"):
        raise CompileError(f'indexing is "xy" or "ij", not {indexing!r}')
    axes = list(range(len(rows)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    return broadcast_arrays(
        *(
            ravel(row)[tuple(slice(None) if each == axis else None for each in range(len(rows)))]
            for row, axis in zip(rows, axes)
        )
    )


@kernel_only
def diag(t: Tile, k: int = 0) -> Tile:
    """The diagonal `k` of a matrix; or the matrix that has a row as that diagonal.

    A gap in the row takes its whole column with it.
    """
    t, (k,) = rules.as_tile(t), rules.constant_ints((k,), "a diagonal")
    if t.ndim == 1:
        side = len(t) + abs(k)
        return where(_diagonals(side, side) == k, pad(t, (max(k, 0), max(-k, 0))), False)
    if t.ndim != 2:
        raise CompileError(f"expected a row or a matrix, not {t}")
    return diagonals(t, k)


def diagonals(t: Tile, k: int) -> Tile:
    """The diagonal `k` of the last two axes."""
    (k,) = rules.constant_ints((k,), "a diagonal")
    corner = t[..., max(-k, 0) :, max(k, 0) :]
    side = min(corner.shape[-2:])
    return corner[..., :side, :side].reshape(*t.shape[:-2], -1)[..., :: side + 1]
