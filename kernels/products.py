"""Kernels built on matrix products."""

import math

import tiledsl as tile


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
