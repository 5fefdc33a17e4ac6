"""A row's cross-entropy with its options, and the gradient of its logits. Rows' values are columns.

With `p = softmax(z)`, class weights `w`, smoothing `e` and the target `t`, the loss is

    -(1 - e) * w[t] * log(p[t]) - e * mean(w * log(p)) + z_loss * w[t] * logsumexp(z) ** 2
"""

import math
from typing import NamedTuple

import tiledsl as tile


class Smoothing(NamedTuple):
    share: float
    total_weight: float
    """Of all classes."""


class Options(NamedTuple):
    softcap: tile.Const[float | None] = None
    weights: tile.Tensor | None = None
    smoothing: Smoothing | None = None
    z_loss: float = 0.0
    divisor: float = 1.0
    """Of a mean, which its gradient needs."""


PLAIN = Options()


class Row(NamedTuple):
    target: tile.Tile
    top: tile.Tile
    """The greatest logit."""
    total: tile.Tile
    """The sum of `exp(z - top)`."""


def capped(z: tile.Tile, options: Options) -> tile.Tile:
    cap = options.softcap
    return z if cap is None else cap * tile.tanh(z * (1 / cap))


def weighted(t: tile.Tile, first: int, options: Options) -> tile.Tile:
    """`t`, whose columns are the classes from `first`, times their weights."""
    if options.weights is None:
        return t
    weights: tile.Tile = options.weights[first : first + t.shape[1]].load(pad=0)
    return t * weights.astype(tile.f32)


def at_target(width: int, first: int, target: tile.Tile) -> tile.Tile:
    return tile.iota(width, tile.i32) == (target - first).astype(tile.i32)


def target_weight(t: tile.Tile, target: tile.Tile, options: Options) -> tile.Tile:
    """`t` times the weight of each row's target."""
    if options.weights is None:
        return t
    return t * options.weights.gather((target,), pad=math.nan).astype(tile.f32)


def _each(smoothing: Smoothing, classes: int) -> tile.Tile:
    """A class's share. As Python numbers, these would be divided in f64."""
    return tile.full((), smoothing.share, tile.f32) / tile.full((), classes, tile.f32)


def row_loss(
    row: Row,
    chosen: tile.Tile,
    spread: tile.Tile | None,
    classes: int,
    ignore_index: int,
    options: Options,
) -> tile.Tile:
    """`chosen` is the target's logit, or NaN. Smoothing needs `spread`, `sum(w * (top - z))`."""
    log_total = tile.log(row.total)
    loss = row.top - chosen + log_total
    if (smoothing := options.smoothing) is not None:
        loss *= 1 - smoothing.share
    lse = row.top + log_total
    loss = target_weight(loss + options.z_loss * lse * lse, row.target, options)
    if smoothing is not None:
        assert spread is not None
        loss += (spread + smoothing.total_weight * log_total) * _each(smoothing, classes)
    return tile.where(row.target == ignore_index, 0, loss)


def row_gradient(g: tile.Tile, target: tile.Tile, classes: int, options: Options) -> tile.Tile:
    """That of each row's loss, where `g` is that of their mean or sum."""
    return tile.where((target >= 0) & (target < classes), g / options.divisor, math.nan)


def logit_gradient(
    g: tile.Tile,
    row: Row,
    z: tile.Tile,
    first: int,
    classes: int,
    ignore_index: int,
    options: Options,
) -> tile.Tile:
    """`g` is the gradient of each loss. `z` has the capped logits of classes from `first`."""
    g = row_gradient(g, row.target, classes, options)
    # The gradient is `push * p`, less `pull` at the target and `even * w` everywhere.
    push = pull = own = target_weight(g, row.target, options)
    if (smoothing := options.smoothing) is not None:
        pull, even = own * (1 - smoothing.share), g * _each(smoothing, classes)
        push = pull + even * smoothing.total_weight
    if options.z_loss != 0:
        push += own * (2 * options.z_loss) * (row.top + tile.log(row.total))
    dz = tile.exp(z - row.top) * (push / row.total)
    dz = tile.where(at_target(z.shape[1], first, row.target), dz - pull, dz)
    if options.smoothing is not None:
        dz -= even * weighted(tile.ones((1, z.shape[1])), first, options)
    if options.softcap is not None:
        dz *= 1 - (z * (1 / options.softcap)) ** 2
    return tile.where(row.target == ignore_index, 0, dz)
