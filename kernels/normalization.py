"""Kernels that scale each row, and their gradients.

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


def _minus(t: tile.Tile, parts: list[tile.Tile]) -> tile.Tile:
    return t - parts[0] - parts[1] if parts else t


def _times(x: tile.Tile, y: tile.Tile | None) -> tile.Tile:
    return x if y is None else x * y


@tile.entry
def rms_norm(
    out: tile.Out,
    x: tile.Tensor,
    residual: tile.Tensor | None,
    weight: tile.Tensor | None,
    eps: float = 1e-5,
    chunk: tile.Const[int | None] = None,
) -> None:
    both = held(x, out, chunk), held(residual, out, chunk)
    scale = tile.rsqrt(row_mean(out, chunk, lambda x, r: _plus(x, r) ** 2, *both) + eps)
    store_rows(out, chunk, lambda x, r, w: _times(_plus(x, r) * scale, w), *both, weight)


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
    pivot = row_pivot(xs, out)
    rest = row_mean(out, chunk, lambda x: x - pivot, xs)

    def centred(x: tile.Tile) -> tile.Tile:
        return x - pivot - rest

    scale = tile.rsqrt(row_mean(out, chunk, lambda x: centred(x) ** 2, xs) + eps)
    store_rows(
        out, chunk, lambda x, w, b: _plus(_times(centred(x) * scale, w), b), xs, weight, bias
    )


@tile.entry
def norm_backward(
    dx: tile.Out,
    sums: tuple[tile.Sum, ...],
    moments: tuple[tile.Out, ...],
    dy: tile.Tensor,
    x: tile.Tensor,
    weight: tile.Tensor | None,
    has_mean: tile.Const[bool],
    eps: float = 1e-5,
    chunk: tile.Const[int | None] = None,
) -> None:
    """For `layer_norm`, or with no mean for `rms_norm`. `sums` are `dweight` and any `dbias`.

    Long rows leave no registers for sums. They have `moments` for `norm_weight_backward` instead:
    columns of the scale, and of the mean in two parts, which one f32 would round.
    """
    dys, ws, xs = held(dy, dx, chunk), held(weight, dx, chunk), held(x, dx, chunk)
    shift, mean = tile.zeros(()), []
    if has_mean:
        pivot = row_pivot(xs, dx)
        mean = [pivot, row_mean(dx, chunk, lambda x: x - pivot, xs)]
        shift = row_mean(dx, chunk, _times, dys, ws)

    def centred(x: tile.Tile) -> tile.Tile:
        return _minus(x, mean)

    scale = tile.rsqrt(row_mean(dx, chunk, lambda x: centred(x) ** 2, xs) + eps)
    covariance = row_mean(dx, chunk, lambda dy, w, x: _times(dy, w) * centred(x), dys, ws, xs)

    def gradient(dy: tile.Tile, w: tile.Tile | None, x: tile.Tile) -> tile.Tile:
        return (_times(dy, w) - shift - centred(x) * (covariance * scale * scale)) * scale

    store_rows(dx, chunk, gradient, dys, ws, xs)
    for column, moment in zip(moments, [scale, *mean]):
        column.store(moment)
    if sums:
        assert isinstance(dys, tile.Tile) and isinstance(xs, tile.Tile)
        for total, terms in zip(sums, (dys * centred(xs) * scale, dys)):
            total.view_like(dx).add(terms.sum(axis=0))


@tile.entry
def norm_weight_backward(
    sums: tuple[tile.Sum, ...],
    moments: tuple[tile.Tensor, ...],
    dy: tile.Tensor,
    x: tile.Tensor,
    piece: tile.Const[tuple[int, ...]],
) -> None:
    """The grid has a block for each `piece` of `x`."""
    i, j = tile.block_id(0), tile.block_id(1)
    g, t = [each.partition(piece).load((i, j)).astype(tile.f32) for each in (dy, x)]
    scale, *mean = [column.partition((piece[0], 1)).load((i, 0)) for column in moments]
    for total, terms in zip(sums, (g * _minus(t, mean) * scale, g)):
        total.partition(piece[1:]).add((j,), terms.sum(axis=0))
