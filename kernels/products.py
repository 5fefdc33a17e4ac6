"""Kernels built on matrix products."""

import math

import tiledsl as tile

from ._activations import Activation
from ._loads import as_f32


@tile.entry
def gemm(z: tile.Out, x: tile.Tensor, y: tile.Tensor, BK: tile.Const[int] = 64) -> None:
    assert x.shape[1] == y.shape[0]
    BM, BN = z.shape
    i, j = tile.block_id(0), tile.block_id(1)
    xs, ys = x.partition((BM, BK)), y.partition((BK, BN))
    acc = tile.zeros((BM, BN), tile.f32)
    for k in range(xs.count[1]):
        acc = tile.mma(xs.load((i, k)), ys.load((k, j)), acc)
    z.store(acc)


@tile.entry
def flash_attention(
    out: tile.Out,
    q: tile.Tensor,
    k: tile.Tensor,
    v: tile.Tensor,
    scale: float,
    BN: tile.Const[int] = 128,
) -> None:
    b, h = tile.block_id(0), tile.block_id(1)
    _, _, BM, D = out.shape
    tq = q.load_like(out).reshape((BM, D))
    ks, vs = k[b, h].partition((BN, D)), v[b, h].partition((BN, D))
    m, l = tile.full((BM, 1), -math.inf, tile.f32), tile.zeros((BM, 1), tile.f32)
    acc = tile.zeros((BM, D), tile.f32)
    for j in range(ks.count[0]):
        s = (tq @ ks.load((j, 0)).T) * scale
        top = tile.maximum(m, tile.max(s, axis=1, keepdims=True))
        p, alpha = tile.exp(s - top), tile.exp(m - top)
        l, m = l * alpha + tile.sum(p, axis=1, keepdims=True), top
        acc = tile.mma(p.astype(v.dtype), vs.load((j, 0)), acc * alpha)
    out.store(acc / l)


def _matrix_of_block(batch: tile.Tensor) -> tile.Tensor:
    """The matrix at this block's place along the leading axes, of which those of 1 broadcast."""
    for axis in tile.static_range(batch.ndim - 2):
        batch = batch[min(tile.block_id(axis), batch.shape[0] - 1)]
    return batch


def _factor(x: tile.Tile, tf32: bool) -> tile.Tile:
    return x.astype(tile.tf32) if tf32 else x


@tile.entry
def fused_gemm(
    z: tile.Out,
    x: tile.Tensor,
    y: tile.Tensor,
    scale: tile.Tensor | None = None,
    bias: tile.Tensor | None = None,
    activation: tile.Const[Activation | None] = None,
    tf32: tile.Const[bool] = False,
    BK: tile.Const[int] = 64,
) -> None:
    """`activation(x @ y * scale + bias)`, for batches of one rank. A piece lies in one matrix."""
    assert x.ndim == y.ndim == z.ndim and math.prod(z.shape[:-2]) == 1
    assert x.shape[-1] == y.shape[-2]
    BM, BN = z.shape[-2:]
    i, j = tile.block_id(z.ndim - 2), tile.block_id(z.ndim - 1)
    xs, ys = _matrix_of_block(x).partition((BM, BK)), _matrix_of_block(y).partition((BK, BN))
    acc = tile.zeros((BM, BN), tile.f32 if x.dtype.is_float else tile.i32)
    for k in range(xs.count[1]):
        acc = tile.mma(_factor(xs.load((i, k)), tf32), _factor(ys.load((k, j)), tf32), acc)
    if scale is not None:
        acc *= as_f32(scale, z)
    if bias is not None:
        acc += as_f32(bias, z)
    z.store(acc if activation is None else activation(acc.astype(tile.f32)))
