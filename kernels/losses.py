"""The cross-entropy of rows of logits. `targets`, the losses and their gradients are columns."""

import math

import tiledsl as tile

from ._device.loads import as_f32
from ._device.rows import max_and_sum_exp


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
    chunk: tile.Const[int | None] = None,
) -> None:
    """A piece holds whole rows; or, given a `chunk`, it has shape (rows, None)."""
    rows, classes, block = dlogits.shape[0], logits.shape[1], (tile.block_id(0), 0)
    target = targets.partition((rows, 1)).load(block).astype(tile.i64)
    g = dy.partition((rows, 1)).load(block).astype(tile.f32)
    g = tile.where((target >= 0) & (target < classes), g, math.nan)

    def gradient(p: tile.Tile, first: int) -> tile.Tile:
        place = (target - first).astype(tile.i32)
        error = tile.where(tile.iota(p.shape[1], tile.i32) == place, p - 1, p)
        return tile.where(target == ignore_index, 0, g * error)

    if chunk is None:
        assert classes <= dlogits.shape[1], "a piece must hold whole rows"
        t = as_f32(logits, dlogits)
        e = tile.exp(t - tile.max(t, axis=1, keepdims=True))
        dlogits.store(gradient(e * (1 / tile.sum(e, axis=1, keepdims=True)), 0))
    else:
        shape, own = (rows, chunk), logits.view_like(dlogits)
        top, total = max_and_sum_exp(own, shape, 0)
        for j in range(tile.cdiv(classes, chunk)):
            p = tile.exp(own.partition(shape).load((0, j)) - top) * (1 / total)
            dlogits.partition(shape).store((0, j), gradient(p, j * chunk))
