"""The cross-entropy of rows of logits. `targets`, the losses and their gradients are columns.

From `linear_logits` on, the kernels serve a linear layer's logits, a tile at a time.
"""

import math
from typing import NamedTuple

import tiledsl as tile

from ._device.loads import as_f32
from ._device.mainloop import product
from ._device.objective import (
    PLAIN,
    Options,
    Row,
    at_target,
    capped,
    logit_gradient,
    row_gradient,
    row_loss,
    target_weight,
    weighted,
)
from ._device.rows import LEAST_F32, max_and_sum_exp

_REACH = 44
"""Exponentials of up to this size leave room in bf16 for sums, and for their small factors."""


def _column(values: tile.Tensor, rows: int, dtype: tile.DType = tile.f32) -> tile.Tile:
    """This block's part. An array with no axes has one value for all rows."""
    if not values.ndim:
        return tile.full((rows, 1), values[()].astype(dtype))
    return values.partition((rows, 1)).load((tile.block_id(0), 0)).astype(dtype)


@tile.entry
def cross_entropy(
    loss: tile.Out,
    logits: tile.Tensor,
    targets: tile.Tensor,
    ignore_index: int,
    chunk: tile.Const[int],
    options: Options = PLAIN,
) -> None:
    rows, i, classes = loss.shape[0], tile.block_id(0), logits.shape[1]
    top, total = max_and_sum_exp(logits, (rows, chunk), i, lambda z: capped(z, options))
    target = targets.load_like(loss).astype(tile.i64)
    chosen = logits.gather((i * rows + tile.iota(rows)[:, None], target), pad=math.nan)
    chosen, spread = capped(chosen.astype(tile.f32), options), None
    if options.smoothing is not None:
        chunks, terms = logits.partition((rows, chunk)), tile.zeros((rows, chunk))
        for j in range(chunks.count[1]):
            z = capped(chunks.load((i, j)).astype(tile.f32), options)
            terms += weighted(top - z, j * chunk, options).fill(0)
        spread = terms.sum(axis=1, keepdims=True)
    loss.store(row_loss(Row(target, top, total), chosen, spread, classes, ignore_index, options))


@tile.entry
def cross_entropy_backward(
    dlogits: tile.Out,
    dy: tile.Tensor,
    logits: tile.Tensor,
    targets: tile.Tensor,
    ignore_index: int,
    chunk: tile.Const[int | None] = None,
    options: Options = PLAIN,
) -> None:
    """A piece holds whole rows; or, given a `chunk`, it has shape (rows, None)."""
    rows, classes = dlogits.shape[0], logits.shape[1]
    target, g = _column(targets, rows, tile.i64), _column(dy, rows)
    if chunk is None:
        assert classes <= dlogits.shape[1], "a piece must hold whole rows"
        z = capped(as_f32(logits, dlogits), options)
        top = tile.max(z, axis=1, keepdims=True)
        row = Row(target, top, tile.sum(tile.exp(z - top), axis=1, keepdims=True))
        dlogits.store(logit_gradient(g, row, z, 0, classes, ignore_index, options))
    else:
        shape, own = (rows, chunk), logits.view_like(dlogits)
        row = Row(target, *max_and_sum_exp(own, shape, 0, lambda z: capped(z, options)))
        for j in range(tile.cdiv(classes, chunk)):
            z = capped(own.partition(shape).load((0, j)).astype(tile.f32), options)
            dz = logit_gradient(g, row, z, j * chunk, classes, ignore_index, options)
            dlogits.partition(shape).store((0, j), dz)


@tile.entry
def counted_weight(
    total: tile.Sum,
    targets: tile.Tensor,
    ignore_index: int,
    rows: tile.Const[int],
    options: Options,
) -> None:
    """The weight of the targets that are not ignored, by which a mean divides."""
    target = _column(targets, rows, tile.i64)
    total.add(
        tile.where(
            target == ignore_index, 0, target_weight(tile.ones((rows, 1)), target, options)
        ).sum()
    )


class Partials(NamedTuple):
    """Each has a column for each tile of logits."""

    top: tile.Out
    total: tile.Out
    chosen: tile.Out
    """The target's logit, or 0 if another tile has it."""
    weighted: tile.Out | None = None
    """`sum(w * z)`, for smoothing."""


def _level(top: tile.Tile) -> tile.Tile:
    return tile.clip(top, -_REACH, _REACH)


@tile.entry
def linear_logits(
    partials: Partials,
    lowered: tile.Out | None,
    x: tile.Tensor,
    weight: tile.Tensor,
    bias: tile.Tensor | None,
    targets: tile.Tensor,
    options: Options,
    sizes: tile.Const[tuple[int, ...]],
    exponentiates: tile.Const[bool] = False,
) -> None:
    """Sums up a tile of `x @ weight.T + bias` while it is in registers.

    `lowered` gets the logits less the tile's `top`, so rounding spares the likely classes. If
    it `exponentiates`, it gets `exp(z)` instead, scaled only where `top` is out of reach.
    """
    assert x.shape[1] == weight.shape[1]
    (rows, width, _), j = sizes, tile.block_id(1)
    z = product(x, weight.T, tile.block_id(0), j, sizes)
    if bias is not None:
        z += bias.partition((width,)).load((j,)).astype(tile.f32)
    z = capped(z, options)
    if partials.weighted is not None:
        partials.weighted.store(weighted(z, j * width, options).sum(axis=1, keepdims=True))
    z = z.fill(-math.inf)  # Once, since a copy for each reduction would not fit the registers.
    is_target = at_target(width, j * width, _column(targets, rows, tile.i64))
    partials.chosen.store(tile.where(is_target, z, 0).sum(axis=1, keepdims=True))
    top = tile.maximum(z.max(axis=1, keepdims=True), LEAST_F32)  # All may be -inf.
    e = tile.exp(z - top)
    if lowered is not None:
        lowered.store(e * tile.exp(_level(top)) if exponentiates else z - top)
    partials.top.store(top)
    partials.total.store(e.sum(axis=1, keepdims=True))


@tile.entry
def merge_logits(
    loss: tile.Out,
    top: tile.Out,
    total: tile.Out,
    partials: tuple[tile.Tensor, ...],
    targets: tile.Tensor,
    classes: int,
    ignore_index: int,
    options: Options,
    chunk: tile.Const[int],
) -> None:
    """The loss of each row, from its `Partials`; and its `top` and `total`, for the gradient."""
    rows, i = loss.shape[0], tile.block_id(0)
    tops, totals, *terms = [each.partition((rows, chunk)) for each in partials]
    # Each column of these keeps its own running maximum, so the loop has no reduction.
    highest, summed = tile.full((rows, chunk), LEAST_F32, tile.f32), tile.zeros((rows, chunk))
    sums = [tile.zeros((rows, chunk)) for _ in terms]
    for j in range(tops.count[1]):
        own = tops.load((i, j), pad=LEAST_F32)
        higher = tile.maximum(highest, own)
        added = totals.load((i, j), pad=0) * tile.exp(own - higher)
        highest, summed = higher, summed * tile.exp(highest - higher) + added
        sums = [each + term.load((i, j), pad=0) for each, term in zip(sums, terms)]
    best, target = highest.max(axis=1, keepdims=True), _column(targets, rows, tile.i64)
    row = Row(target, best, (summed * tile.exp(highest - best)).sum(axis=1, keepdims=True))
    chosen, *others = [each.sum(axis=1, keepdims=True) for each in sums]
    chosen = tile.where((target >= 0) & (target < classes), chosen, math.nan)
    smoothing = options.smoothing
    spread = None if smoothing is None else smoothing.total_weight * best - others[0]
    loss.store(row_loss(row, chosen, spread, classes, ignore_index, options))
    top.store(row.top)
    total.store(row.total)


@tile.entry
def lowered_backward(
    dlogits: tile.Out,
    dy: tile.Tensor | None,
    tops: tile.Tensor,
    top: tile.Tensor,
    total: tile.Tensor,
    targets: tile.Tensor,
    ignore_index: int,
    options: Options,
) -> None:
    """Replaces what `linear_logits` lowered by its gradient. A piece is as wide as its tiles."""
    (rows, _), classes = dlogits.shape, dlogits.array_shape[1]
    own = tops.partition((rows, 1)).load((tile.block_id(0), tile.block_id(1)))
    row = Row(_column(targets, rows, tile.i64), _column(top, rows), _column(total, rows))
    g = tile.ones((rows, 1)) if dy is None else _column(dy, rows)
    z = dlogits.load().astype(tile.f32) + own
    dlogits.store(logit_gradient(g, row, z, dlogits.origin[1], classes, ignore_index, options))


@tile.entry
def exponentials_backward(
    exps: tile.Mut,
    scales: tile.Mut,
    partials: tuple[tile.Tensor, ...],
    top: tile.Tensor,
    total: tile.Tensor,
    targets: tile.Tensor,
    ignore_index: int,
    options: Options,
    sizes: tile.Const[tuple[int, ...]],
) -> None:
    """Makes `exps * scales` the gradient of the logits, where `scales` is a column.

    That takes one change in each row, at its target, unless some of its logits are out of reach.
    A block takes `rows` rows of `count` tiles, each `width` wide.
    """
    (rows, count, width), i, j = sizes, tile.block_id(0), tile.block_id(1)
    row = Row(_column(targets, rows, tile.i64), _column(top, rows), _column(total, rows))
    tops, _, chosen = partials

    def excess(top: tile.Tile) -> tile.Tile:
        return top - _level(top)

    if (excess(tops.partition((rows, count)).load((i, j))) != excess(row.top)).fill(False).any():
        tiles = exps.partition((rows, width))
        for k in range(j * count, min((j + 1) * count, tiles.count[1])):
            factor = tile.exp(excess(tops.partition((rows, 1)).load((i, k))) - excess(row.top))
            tiles.store((i, k), tiles.load((i, k)) * factor)

    unit = tile.exp(_level(row.top))
    logit = chosen.partition((rows, count)).load((i, j)).sum(axis=1, keepdims=True)
    places = i * rows + tile.iota(rows)[:, None], row.target
    is_own = (row.target >= j * count * width) & (row.target < (j + 1) * count * width)
    exps.scatter(places, (tile.exp(logit - row.top) - row.total) * unit, is_own)
    if j == 0:
        g = row_gradient(tile.ones((rows, 1)), row.target, exps.shape[1], options)
        g = target_weight(g, row.target, options)
        scale = tile.where(row.target == ignore_index, 0, g / (row.total * unit))
        scales.partition((rows, 1)).store((i, 0), scale)
