"""Kernels that are not in the library, written as a user would: with no thought for scheduling."""

import math

import tiledsl as tile


@tile.entry
def blur(out: tile.Out, x: tile.Tensor):
    (i, j), (H, W) = out.origin, out.shape
    h = x[i - 1 : i + H + 1, j - 1 : j + W + 1].load(pad=0)
    out.store(h[:-2, 1:-1] + h[2:, 1:-1] + h[1:-1, :-2] + h[1:-1, 2:])


@tile.entry
def gemm_bias_gelu_residual(
    z: tile.Out, x: tile.Tensor, y: tile.Tensor, bias: tile.Tensor, residual: tile.Tensor
):
    BM, BN = z.shape
    i, j = tile.block_id(0), tile.block_id(1)
    xs, ys = x.partition((BM, 64)), y.partition((64, BN))
    acc = tile.zeros((BM, BN), tile.f32)
    for k in range(xs.count[1]):
        acc = tile.mma(xs.load((i, k)), ys.load((k, j)), acc)
    h = acc + bias.load_like(z)
    # GELU's tanh form, since (1 + tanh(u)) / 2 is sigmoid(2 * u).
    gelu = h * tile.sigmoid(h * (1.5957691 + 0.0713548 * h * h))
    z.store(gelu + residual.load_like(z))


@tile.entry
def gated_gemm(z: tile.Out, x: tile.Tensor, gate: tile.Tensor, up: tile.Tensor):
    BM, BN = z.shape
    i, j = tile.block_id(0), tile.block_id(1)
    xs, gates, ups = x.partition((BM, 64)), gate.partition((64, BN)), up.partition((64, BN))
    g = u = tile.zeros((BM, BN), tile.f32)
    for k in range(xs.count[1]):
        rows = xs.load((i, k))
        g = tile.mma(rows, gates.load((k, j)), g)
        u = tile.mma(rows, ups.load((k, j)), u)
    z.store(g * tile.sigmoid(g) * u)


def _attend(out, q, k, v, scale, adjust, behind=None, BN=128):
    """Attention whose scores go through `adjust(scores, key - query)`.

    With `behind`, only keys from that far before a query up to the query are visited.
    """
    b, h, first = tile.block_id(0), tile.block_id(1), out.origin[2]
    _, _, BM, D = out.shape
    tq = q.load_like(out).reshape((BM, D))
    ks, vs = k[b, h].partition((BN, D)), v[b, h].partition((BN, D))
    start, stop = 0, ks.count[0]
    if behind is not None:
        start, stop = max(first - behind, 0) // BN, min(tile.cdiv(first + BM, BN), stop)
    m, l = tile.full((BM, 1), -1e30, tile.f32), tile.zeros((BM, 1), tile.f32)
    acc = tile.zeros((BM, D), tile.f32)
    queries = first + tile.iota(BM, tile.i32)[:, None]
    for j in range(start, stop):
        keys = j * BN + tile.iota(BN, tile.i32)
        s = adjust((tq @ ks.load((j, 0)).T) * scale, keys - queries)
        top = tile.maximum(m, tile.max(s, axis=1, keepdims=True))
        p, alpha = tile.exp(s - top), tile.exp(m - top)
        l, m = l * alpha + tile.sum(p, axis=1, keepdims=True), top
        acc = tile.mma(p.astype(v.dtype), vs.load((j, 0)), acc * alpha)
    out.store(acc / l)


@tile.entry
def window_attention(
    out: tile.Out, q: tile.Tensor, k: tile.Tensor, v: tile.Tensor, scale: float, window: int
):
    def masked(s, ahead):
        return tile.where((ahead <= 0) & (ahead >= -window), s, -math.inf)

    _attend(out, q, k, v, scale, masked, behind=window)


@tile.entry
def alibi_attention(
    out: tile.Out, q: tile.Tensor, k: tile.Tensor, v: tile.Tensor, scale: float, slopes: tile.Tensor
):
    slope = slopes[tile.block_id(1)].fill(0)

    def biased(s, ahead):
        return tile.where(ahead <= 0, s + slope * ahead, -math.inf)

    _attend(out, q, k, v, scale, biased, behind=k.shape[2])


@tile.entry
def capped_attention(
    out: tile.Out, q: tile.Tensor, k: tile.Tensor, v: tile.Tensor, scale: float, cap: float
):
    _attend(out, q, k, v, scale / cap, lambda s, _: cap * tile.tanh(s))
