"""Lets one kernel text serve rows of any length. The arrays are matrices of rows.

If `chunk` is None, a piece of `out` holds whole rows, which `held` keeps in registers.
Otherwise it has None for its last size, and each step loops over the rows, `chunk` at a time.
"""

import math
from collections.abc import Callable

import tiledsl as tile

from .loads import as_f32

Rows = tile.Tensor | tile.Tile | None
Formula = Callable[..., tile.Tile]
"""Takes a tile in f32 for each operand, and None for one that is None."""

LEAST_F32 = -3.4028234663852886e38


def _width(out: tile.Out, chunk: int | None) -> int:
    if chunk is None:
        assert out.array_shape[-1] <= out.shape[-1], "a piece must hold whole rows"
        return out.shape[-1]
    return chunk


def held(x: tile.Tensor | None, out: tile.Out, chunk: int | None) -> Rows:
    """`x` for use in several steps: loaded now if its rows fit, and otherwise still a view."""
    return as_f32(x, out) if x is not None and chunk is None else x


def _load(x: Rows, out: tile.Out, size: int, j: int) -> tile.Tile | None:
    return _load_chunk(x, out, size, j) if isinstance(x, tile.Tensor) else x


def _load_chunk(x: tile.Tensor, out: tile.Out, size: int, j: int) -> tile.Tile:
    chunks = x.view_like(out).partition((out.shape[0], size)[-x.ndim :])
    return chunks.load((0, j)[-x.ndim :]).astype(tile.f32)


def _apply(
    formula: Formula, operands: tuple[Rows, ...], out: tile.Out, size: int, j: int
) -> tile.Tile:
    return formula(*[_load(x, out, size, j) for x in operands])


def row_sum(out: tile.Out, chunk: int | None, formula: Formula, *operands: Rows) -> tile.Tile:
    """The sum of `formula` along each row, as a column."""
    size = _width(out, chunk)
    if chunk is None:
        return tile.sum(_apply(formula, operands, out, size, 0), axis=1, keepdims=True)
    total = tile.zeros((out.shape[0], size))
    for j in range(tile.cdiv(out.shape[1], size)):
        total += _apply(formula, operands, out, size, j).fill(0)
    return tile.sum(total, axis=1, keepdims=True)


def row_mean(out: tile.Out, chunk: int | None, formula: Formula, *operands: Rows) -> tile.Tile:
    return row_sum(out, chunk, formula, *operands) / out.array_shape[1]


def _nearer_zero(a: tile.Tile, b: tile.Tile) -> tile.Tile:
    return tile.where(abs(a) < abs(b), a, b)


def row_pivot(x: Rows, out: tile.Out) -> tile.Tile:
    """A column to subtract before a mean is taken, so that a row's offset costs no digits.

    An outlier must not become the pivot. So it is a held row's value that is nearest to 0, or
    else, to save a pass, the median of 0 and the row's two ends.
    """
    if not isinstance(x, tile.Tensor):
        assert x is not None
        pivot: tile.Tile = tile.reduce(x, 1, math.inf, _nearer_zero, keepdims=True)
        return pivot
    first, last = [_load_chunk(x, out, 1, j) for j in (0, max(out.array_shape[1] - 1, 0))]
    return tile.clip(0, tile.minimum(first, last), tile.maximum(first, last))


def store_rows(out: tile.Out, chunk: int | None, formula: Formula, *operands: Rows) -> None:
    size = _width(out, chunk)
    chunks = out.partition((out.shape[0], size))
    if chunk is None:
        out.store(_apply(formula, operands, out, size, 0))
    else:
        for j in range(chunks.count[1]):
            chunks.store((0, j), _apply(formula, operands, out, size, j))


def max_and_sum_exp(
    rows: tile.Tensor, shape: tuple[int, int], i: int, formula: Formula = lambda x: x
) -> tuple[tile.Tile, tile.Tile]:
    """The greatest value `top` of each row and its sum of `exp(x - top)`, in one pass.

    The rows are those of the `i`th row of tiles of `shape`, after `formula`.
    """
    chunks = rows.partition(shape)
    # A finite start keeps a chunk that is all -inf from giving inf - inf.
    top, total = tile.full((shape[0], 1), LEAST_F32, tile.f32), tile.zeros((shape[0], 1))
    for j in range(chunks.count[1]):
        t = formula(chunks.load((i, j)).astype(tile.f32))
        higher = tile.maximum(top, tile.max(t, axis=1, keepdims=True))
        added = tile.sum(tile.exp(t - higher), axis=1, keepdims=True)
        top, total = higher, total * tile.exp(top - higher) + added
    return top, total
