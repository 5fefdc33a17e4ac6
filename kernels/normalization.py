"""Kernels that scale each row.

A piece of the output must hold whole rows. A kernel that is given a `chunk` instead takes pieces
of shape (rows, None), and loops over rows of any length, `chunk` elements at a time.
"""

import tiledsl as tile

from ._device.rows import held, max_and_sum_exp, row_mean, row_pivot, row_sum, store_rows


@tile.entry
def softmax(out: tile.Out, x: tile.Tensor) -> None:
    assert out.array_shape[-1] <= out.shape[-1], "a piece must hold whole rows"
    row = x.load_like(out).astype(tile.f32)
    e = tile.exp(row - tile.max(row, axis=-1, keepdims=True))
    out.store(e / tile.sum(e, axis=-1, keepdims=True))


@tile.entry
def fused_residual_rmsnorm(
    out: tile.Out, x: tile.Tensor, residual: tile.Tensor, weight: tile.Tensor, eps: float = 1e-5
) -> None:
    assert out.array_shape[-1] <= out.shape[-1], "a piece must hold whole rows"
    h = x.load_like(out).astype(tile.f32) + residual.load_like(out)
    scale = tile.rsqrt(tile.mean(h * h, axis=-1, keepdims=True) + eps)
    out.store(h * scale * weight.load_like(out))


@tile.entry
def online_softmax(out: tile.Out, x: tile.Tensor, chunk: tile.Const[int]) -> None:
    top, total = max_and_sum_exp(x.view_like(out), (out.shape[0], chunk), 0)
    inverse = 1 / total
    store_rows(out, chunk, lambda x: tile.exp(x - top) * inverse, x)


@tile.entry
def softmax_backward(
    dx: tile.Out, dy: tile.Tensor, y: tile.Tensor, chunk: tile.Const[int | None] = None
) -> None:
    both = held(dy, dx, chunk), held(y, dx, chunk)
    dot = row_sum(dx, chunk, lambda dy, y: dy * y, *both)
    store_rows(dx, chunk, lambda dy, y: y * (dy - dot), *both)


def _plus(x: tile.Tile, y: tile.Tile | None) -> tile.Tile:
    return x if y is None else x + y


def _times(x: tile.Tile, y: tile.Tile | None) -> tile.Tile:
    return x if y is None else x * y


def _weighted(x: tile.Tile, weight: tile.Tile | None, offset: float) -> tile.Tile:
    return x if weight is None else x * (weight + offset)


@tile.entry
def rms_norm(
    out: tile.Out,
    x: tile.Tensor,
    residual: tile.Tensor | None,
    weight: tile.Tensor | None,
    eps: float = 1e-5,
    chunk: tile.Const[int | None] = None,
    offset: float = 0.0,
    total: tile.Out | None = None,
) -> None:
    """`total` receives `x + residual`, which is then normalised as it was rounded."""
    both = held(x, out, chunk), held(residual, out, chunk)

    def summed(x: tile.Tile, r: tile.Tile | None) -> tile.Tile:
        return _plus(x, r) if total is None else _plus(x, r).astype(total.dtype).astype(tile.f32)

    scale = tile.rsqrt(row_mean(out, chunk, lambda x, r: summed(x, r) ** 2, *both) + eps)
    if total is not None:
        store_rows(total, chunk, summed, *both)
    store_rows(
        out, chunk, lambda x, r, w: _weighted(summed(x, r) * scale, w, offset), *both, weight
    )


@tile.entry
def layer_norm(
    out: tile.Out,
    x: tile.Tensor,
    weight: tile.Tensor | None,
    bias: tile.Tensor | None,
    eps: float = 1e-5,
    chunk: tile.Const[int | None] = None,
) -> None:
    xs = held(x, out, chunk)
    pivot = tile.stop_gradient(row_pivot(xs, out))  # It cancels.
    rest = row_mean(out, chunk, lambda x: x - pivot, xs)

    def centred(x: tile.Tile) -> tile.Tile:
        return x - pivot - rest

    scale = tile.rsqrt(row_mean(out, chunk, lambda x: centred(x) ** 2, xs) + eps)
    store_rows(
        out, chunk, lambda x, w, b: _plus(_times(centred(x) * scale, w), b), xs, weight, bias
    )


@tile.entry
def long_layer_norm_backward(
    dx: tile.Out,
    moments: tuple[tile.Out, ...],
    dy: tile.Tensor,
    x: tile.Tensor,
    weight: tile.Tensor,
    eps: float = 1e-5,
    chunk: tile.Const[int | None] = None,
) -> None:
    """For rows that leave no registers for the running totals of the derived gradient.

    `moments` are columns of the scale, and of the mean in two parts, which one f32 would round.
    """
    dys, ws, xs = held(dy, dx, chunk), held(weight, dx, chunk), held(x, dx, chunk)
    pivot = row_pivot(xs, dx)
    rest, shift = row_mean(dx, chunk, lambda x: x - pivot, xs), row_mean(dx, chunk, _times, dys, ws)

    def centred(x: tile.Tile) -> tile.Tile:
        return x - pivot - rest

    scale = tile.rsqrt(row_mean(dx, chunk, lambda x: centred(x) ** 2, xs) + eps)
    slope = row_mean(dx, chunk, lambda dy, w, x: dy * w * centred(x), dys, ws, xs) * scale * scale
    store_rows(
        dx, chunk, lambda dy, w, x: (dy * w - shift - centred(x) * slope) * scale, dys, ws, xs
    )
    for column, moment in zip(moments, (scale, pivot, rest)):
        column.store(moment)


@tile.entry
def long_layer_norm_sums(
    dweight: tile.Sum,
    dbias: tile.Sum,
    moments: tuple[tile.Tensor, ...],
    dy: tile.Tensor,
    x: tile.Tensor,
    piece: tile.Const[tuple[int, ...]],
) -> None:
    """The grid has a block for each `piece` of `x`."""
    i, j = tile.block_id(0), tile.block_id(1)
    g, t = [each.partition(piece).load((i, j)).astype(tile.f32) for each in (dy, x)]
    scale, pivot, rest = [column.partition((piece[0], 1)).load((i, 0)) for column in moments]
    dweight.partition(piece[1:]).add((j,), (g * (t - pivot - rest) * scale).sum(axis=0))
    dbias.partition(piece[1:]).add((j,), g.sum(axis=0))
