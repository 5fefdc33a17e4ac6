"""Forward kernels as a user would write them. Their gradients are derived."""

import tiledsl as tile
from tiledsl import Const, Out, Tensor, f32


@tile.entry
def rms_norm(out: Out, x: Tensor, w: Tensor):
    t = x.load_like(out).astype(f32)
    out.store(t * tile.rsqrt(tile.mean(t * t, -1, keepdims=True) + 1e-5) * w.load_like(out))


@tile.entry
def layer_norm(out: Out, x: Tensor, w: Tensor, b: Tensor):
    t = x.load_like(out).astype(f32)
    t -= tile.mean(t, -1, keepdims=True)
    unit = t * tile.rsqrt(tile.mean(t * t, -1, keepdims=True) + 1e-5)
    out.store(unit * w.load_like(out) + b.load_like(out))


@tile.entry
def rope(q_out: Out, k_out: Out, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor):
    _, tokens, _, depth = q_out.shape
    half = depth // 2
    c, s = (x.partition((tokens, half)).load((tile.block_id(1), 0))[:, None] for x in (cos, sin))
    for out, x in ((q_out, q), (k_out, k)):
        t = x.load_like(out).astype(f32)
        a, b = t[..., :half], t[..., half:]
        out.store(tile.cat((a * c - b * s, b * c + a * s), -1))


@tile.entry
def causal_attention(out: Out, q: Tensor, k: Tensor, v: Tensor, scale: float, BN: Const[int] = 128):
    b, h, first = tile.block_id(0), tile.block_id(1), out.origin[2]
    _, _, BM, D = out.shape
    tq, rows = q.load_like(out).reshape((BM, D)), first + tile.iota(BM)[:, None]
    ks, vs = k[b, h].partition((BN, D)), v[b, h].partition((BN, D))
    m, l, acc = tile.full((BM, 1), -1e30, f32), tile.zeros((BM, 1)), tile.zeros((BM, D))
    for j in range(min(tile.cdiv(first + BM, BN), ks.count[0])):
        s = (tq @ ks.load((j, 0)).T) * scale
        s = tile.where(j * BN + tile.iota(BN) <= rows, s, float("-inf"))
        top = tile.maximum(m, tile.max(s, axis=1, keepdims=True))
        p, alpha = tile.exp(s - top), tile.exp(m - top)
        l, m = l * alpha + tile.sum(p, axis=1, keepdims=True), top
        acc = tile.mma(p.astype(v.dtype), vs.load((j, 0)), acc * alpha)
    out.store(acc / l)
