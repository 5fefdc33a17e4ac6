"""`softmax(scores * scale) @ values`, a tile of keys at a time. `scale` must be positive.

Weights are powers of two, so that each costs one multiply-add and one `exp2`.
"""

import math

import tiledsl as tile

from .rows import LEAST_F32

LOG2_E = math.log2(math.e)
_GREATEST_EXPONENT = 2.0**27
"""A multiply-add subtracts the rounded `top` from exact products, so every weight is off by one
factor. Up to here that is at most 16, and cancels. Further on, weights overflow or vanish."""

State = tuple[tile.Tile, tile.Tile, tile.Tile]
"""For each row: the greatest exponent so far, the sum of weights, and the weighted values."""


def begin(rows: int, depth: int) -> State:
    # A finite start keeps a row that is all -inf from giving inf - inf.
    top = tile.full((rows, 1), LEAST_F32, tile.f32)
    return top, tile.zeros((rows, 1)), tile.zeros((rows, depth))


def add_sink(state: State, score: tile.Tile) -> State:
    """A key that has no value."""
    m, l, acc = state
    top = tile.maximum(m, score * LOG2_E)
    alpha = tile.exp2(m - top)
    return top, l * alpha + tile.exp2(score * LOG2_E - top), acc * alpha


def add(
    state: State, scores: tile.Tile, scale: float, values: tile.Tile, kept: tile.Tile | None = None
) -> State:
    """`kept` multiplies the weights after they are summed."""
    (m, l, acc), c = state, scale * LOG2_E
    top = tile.maximum(m, tile.max(scores, axis=1, keepdims=True) * c)
    p, alpha = tile.exp2(scores * c - top), tile.exp2(m - top)
    l = l * alpha + tile.sum(p, axis=1, keepdims=True)
    p = p if kept is None else p * kept
    return top, l, tile.mma(p.astype(values.dtype), values, acc * alpha)


def finish(state: State) -> tuple[tile.Tile, tile.Tile]:
    """The weighted mean of the values, or 0 if none had weight, and the log of the weights' sum."""
    m, l, acc = state
    l = tile.where((abs(m) < _GREATEST_EXPONENT) | (m == LEAST_F32), l, math.nan)
    return acc * tile.where(l == 0, 0, 1 / l), ((m + tile.log2(l)) * math.log(2))[:, 0]
