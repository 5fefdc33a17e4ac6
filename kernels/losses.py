"""The cross-entropy of rows of logits. `targets`, the losses and their gradients are columns."""

import math

import tiledsl as tile

from ._rows import max_and_sum_exp


@tile.entry
def cross_entropy(
    loss: tile.Out,
    logits: tile.Tensor,
    targets: tile.Tensor,
    ignore_index: int,
    chunk: tile.Const[int],
) -> None:
    rows, i = loss.shape[0], tile.block_id(0)
    top, total = max_and_sum_exp(logits, (rows, chunk), i)
    target = targets.load_like(loss).astype(tile.i64)
    chosen = logits.gather((i * rows + tile.iota(rows)[:, None], target), pad=math.nan)
    loss.store(tile.where(target == ignore_index, 0, top - chosen + tile.log(total)))


@tile.entry
def cross_entropy_backward(
    dlogits: tile.Out,
    dy: tile.Tensor,
    logits: tile.Tensor,
    targets: tile.Tensor,
    ignore_index: int,
    chunk: tile.Const[int],
) -> None:
    """The pieces have shape (rows, None)."""
    rows, classes = dlogits.shape
    shape, block, own = (rows, chunk), (tile.block_id(0), 0), logits.view_like(dlogits)
    top, total = max_and_sum_exp(own, shape, 0)
    target = targets.partition((rows, 1)).load(block).astype(tile.i64)
    g = dy.partition((rows, 1)).load(block).astype(tile.f32)
    g, inverse = tile.where((target >= 0) & (target < classes), g, math.nan), 1 / total
    for j in range(tile.cdiv(classes, chunk)):
        p = tile.exp(own.partition(shape).load((0, j)) - top) * inverse
        error = tile.where(j * chunk + tile.iota(chunk) == target, p - 1, p)
        dlogits.partition(shape).store((0, j), tile.where(target == ignore_index, 0, g * error))
