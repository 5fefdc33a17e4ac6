"""Further kernels of its neighbours' kinds, written from the manual after the passes were.

They show whether what made those fast is general. Their peers are PyTorch's alone.
"""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from harness import Case, cdiv, compiled

import tiledsl as tile
from tiledsl import Const, Mut, Out, Tensor

P, L = tile.partition, functools.partial
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def randn(device, *shape, dtype=torch.float32):
    return torch.randn(shape, device=device, dtype=dtype)


def against(f, *args, tolerance=2e-2, ours, **peers):
    """`f` is the reference, in f32 or wider, and also the eager and the compiled peer."""

    def want():
        return f(*(a.float() if a.is_floating_point() and a.itemsize < 4 else a for a in args))

    return Case(
        ours, want, {"eager": L(f, *args), "compile": compiled(f, *args)} | peers, tolerance
    )


def into_zeros(out, kernel, *args, **constants):
    def run():
        kernel(out.zero_(), *args, **constants)
        return out

    return run


# Experts


@tile.entry
def moe_decode(y: Out, x: Tensor, w: Tensor, experts: Tensor, gates: Tensor, BK: Const[int] = 512):
    (t, j), BN = y.origin, y.shape[1]  # w: (experts, N, K)
    acc = tile.zeros((BN,))
    for slot in range(experts.shape[1]):
        e, part = experts[t, slot], tile.zeros((BN, BK))
        for k in range(0, x.shape[1], BK):
            rows = w[e, j : j + BN, k : k + BK].load(pad=0).astype(tile.f32)
            part += rows * x[t, k : k + BK].load(pad=0)
        acc += gates[t, slot] * part.sum(axis=1)
    y.store(acc[None])


def case_moe_decode_gemv(small, device):
    T, E, N, K = (2, 3, 20, 600) if small else (4, 32, 4096, 4096)
    x, w = randn(device, T, K, dtype=BF16), randn(device, E, N, K, dtype=BF16)
    experts = torch.randperm(E * T, device=device)[: 2 * T].view(T, 2) % E
    gates, y = torch.rand(T, 2, device=device), x.new_empty(T, N)

    def f(x, w, experts, gates):
        return ((w[experts] * x[:, None, None]).sum(-1) * gates[..., None]).sum(1)

    ours = [L(moe_decode, P(y, (1, n)), x, w, experts, gates) for n in (4, 8, 16)]
    return against(f, x, w, experts, gates, ours=ours)


@tile.entry
def moe_weight_gradient(dw: Out, x: Tensor, dy: Tensor, tokens: Tensor, offsets: Tensor):
    (e, i, j), (_, BM, BN) = dw.origin, dw.shape  # dy is sorted by expert, and x is not
    own, grads = tokens[offsets[e] : offsets[e + 1]], dy[offsets[e] : offsets[e + 1]]
    acc = tile.zeros((BM, BN))
    for t in range(0, own.shape[0], 64):
        rows = x[own[t : t + 64].load(), i : i + BM].load(pad=0)
        acc += rows.T @ grads[t : t + 64, j : j + BN].load(pad=0)
    dw.store(acc[None])


def case_moe_weight_gradient(small, device):
    E, each, K, N = (2, 150, 72, 136) if small else (16, 2048, 2048, 1024)
    x, dy = randn(device, E * each // 2, K, dtype=BF16), randn(device, E * each, N, dtype=BF16)
    tokens = torch.randint(len(x), (E * each,), device=device, dtype=torch.int32)
    offsets, dw = torch.arange(E + 1, device=device, dtype=torch.int32) * each, x.new_empty(E, K, N)

    def f(x, dy, tokens):  # It has the advantage of knowing that the groups are equal.
        return x[tokens].view(E, each, K).mT @ dy.view(E, each, N)

    tiles = [(1, 128, 128), (1, 128, 256)]
    ours = [L(moe_weight_gradient, P(dw, t), x, dy, tokens, offsets) for t in tiles]
    return against(f, x, dy, tokens, ours=ours)


# Pages


def attend(q, k, v, state, scale):
    top, total, acc = state
    s = q @ k.T * scale
    new = tile.maximum(top, s.max(axis=1, keepdims=True))
    p, shrink = tile.exp(s - new), tile.exp(top - new)
    return new, total * shrink + p.sum(axis=1, keepdims=True), acc * shrink + p.astype(v.dtype) @ v


def nothing_seen(rows, depth):
    return tile.full((rows, 1), -tile.inf), tile.zeros((rows, 1)), tile.zeros((rows, depth))


@tile.entry
def paged_prefill(o: Out, q: Tensor, k: Tensor, v: Tensor, table: Tensor):
    (b, h, _, _), (_, _, BM, D) = o.origin, o.shape  # k, v: (pages, page size, heads, depth)
    PAGE = tile.static(k.shape[1])
    queries, state = q.load_like(o).reshape(BM, D), nothing_seen(BM, D)
    for n in range(table.shape[1]):
        page = table[b, n]
        keys, values = k[page, :PAGE, h, :D].load(), v[page, :PAGE, h, :D].load()
        state = attend(queries, keys, values, state, D**-0.5)
    o.store((state[2] / state[1]).reshape(o.shape))


@tile.entry
def small_pages(o: Out, q: Tensor, k: Tensor, v: Tensor, table: Tensor, BN: Const[int] = 64):
    (b, h, _, _), (_, _, BM, D) = o.origin, o.shape
    PAGE, depth = tile.static(k.shape[1]), np.arange(D)
    queries, state = q.load_like(o).reshape(BM, D), nothing_seen(BM, D)
    for start in range(0, table.shape[1] * PAGE, BN):
        at = (start + np.arange(BN))[:, None]
        where = table.gather((b, at // PAGE), pad=0), at % PAGE, h, depth
        state = attend(queries, k.gather(where, pad=0), v.gather(where, pad=0), state, D**-0.5)
    o.store((state[2] / state[1]).reshape(o.shape))


@tile.entry
def paged_fp8(o: Out, q: Tensor, k: Tensor, v: Tensor, table: Tensor, scale: float):
    (b, h, _, _), (_, _, G, D) = o.origin, o.shape
    PAGE = tile.static(k.shape[1])
    queries, state = q.load_like(o).reshape(G, D), nothing_seen(G, D)
    for n in range(table.shape[1]):
        page = table[b, n]
        keys = k[page, :PAGE, h, :D].load().astype(q.dtype)
        values = v[page, :PAGE, h, :D].load().astype(q.dtype)
        state = attend(queries, keys, values, state, scale * D**-0.5)
    o.store((state[2] / state[1] * scale).reshape(o.shape))


def _paged(device, B, H, queries, keys, page, D, dtype, stored):
    pages = B * keys // page
    k, v = (randn(device, pages, page, H, D, dtype=dtype).to(stored) for _ in range(2))
    table = torch.randperm(pages, device=device, dtype=torch.int32).view(B, -1)
    q = randn(device, B, H, queries, D, dtype=dtype)

    def f(q, k, v, table):
        k, v = (each.to(q.dtype)[table].flatten(1, 2).transpose(1, 2) for each in (k, v))
        return F.scaled_dot_product_attention(q, k, v)

    return f, (q, k, v, table), torch.empty_like(q)


def case_paged_prefill(small, device):
    sizes = (1, 2, 70, 192, 64, 64) if small else (8, 16, 1024, 4096, 128, 128)
    f, args, o = _paged(device, *sizes, BF16, BF16)
    ours = [L(paged_prefill, P(o, (1, 1, m, o.shape[3])), *args) for m in (128, 64)]
    return against(f, *args, ours=ours)


def case_paged_prefill_small_pages(small, device):
    sizes = (1, 2, 70, 256, 16, 64) if small else (8, 16, 1024, 4096, 16, 128)
    f, args, o = _paged(device, *sizes, BF16, BF16)
    ours = [L(small_pages, P(o, (1, 1, 128, o.shape[3])), *args, BN=n) for n in (64, 128)]
    return against(f, *args, ours=ours)


def case_paged_fp8_decode(small, device):
    sizes = (1, 2, 8, 192, 64, 64) if small else (64, 8, 8, 4096, 64, 128)
    f, args, o = _paged(device, *sizes, torch.float16, FP8)
    ours = [L(paged_fp8, P(o, (1, 1, m, o.shape[3])), *args, 1.0) for m in (16, 8)]
    return against(f, *args, ours=ours)


# Convolutions and pooling, with channels last


@tile.entry
def conv1d(out: Out, x: Tensor, w: Tensor):  # w: (taps, C, K)
    (n, i, j), (_, BM, BK) = out.origin, out.shape
    acc = tile.zeros((BM, BK))
    for tap in range(w.shape[0]):
        first = i + tap - w.shape[0] // 2
        for c in range(0, x.shape[2], 64):
            acc += x[n, first : first + BM, c : c + 64].load(pad=0) @ w[tap, c : c + 64, j : j + BK]
    out.store(acc[None])


@tile.entry
def conv_stride2(out: Out, x: Tensor, w: Tensor):  # w: (3, 3, C, K)
    (n, i, j, k), (_, BH, BW, BK) = out.origin, out.shape
    acc = tile.zeros((BH * BW, BK))
    for tap in range(9):
        top, left = 2 * i + tap // 3 - 1, 2 * j + tap % 3 - 1
        for c in range(0, x.shape[3], 64):
            patch = x[n, top : top + 2 * BH : 2, left : left + 2 * BW : 2, c : c + 64].load(pad=0)
            acc += patch.reshape(BH * BW, 64) @ w[tap // 3, tap % 3, c : c + 64, k : k + BK]
    out.store(acc.reshape(out.shape))


@tile.entry
def conv3d(out: Out, x: Tensor, w: Tensor):  # w: (3, 3, 3, C, K)
    (n, d, i, j, k), (_, _, BH, BW, BK) = out.origin, out.shape
    acc = tile.zeros((BH * BW, BK))
    for tap in range(27):
        a, b, e = tap // 9, tap // 3 % 3, tap % 3
        top, left = i + b - 1, j + e - 1
        for c in range(0, x.shape[4], 64):
            patch = x[n, d + a - 1, top : top + BH, left : left + BW, c : c + 64].load(pad=0)
            acc = tile.mma(patch.reshape(-1, 64), w[a, b, e, c : c + 64, k : k + BK].load(), acc)
    out.store(acc.reshape(out.shape))


def _conv(kernel, device, shape, taps, K, stride, tiles):
    rank, C = len(shape) - 2, shape[-1]
    x, w = randn(device, *shape, dtype=BF16), randn(device, *[taps] * rank, C, K, dtype=BF16)
    out = x.new_empty(shape[0], *(cdiv(n, stride) for n in shape[1:-1]), K)
    torch.backends.cudnn.benchmark = True

    def f(x, w):
        convolve = getattr(F, f"conv{rank}d")
        return convolve(x.movedim(-1, 1), w.movedim(-1, 1), None, stride, taps // 2).movedim(1, -1)

    ours = [L(kernel, P(out, t), x, w) for t in tiles]
    return against(f, x, w.movedim(-1, 0).contiguous(), ours=ours)


def case_conv1d_5(small, device):
    shape, K = ((2, 70, 72), 40) if small else ((16, 4096, 512), 512)
    return _conv(conv1d, device, shape, 5, K, 1, [(1, 128, 128), (1, 128, 256)])


def case_conv3x3_stride2(small, device):
    shape, K = ((1, 9, 12, 24), 40) if small else ((32, 128, 128, 128), 256)
    return _conv(conv_stride2, device, shape, 3, K, 2, [(1, 8, 16, 128), (1, 2, 64, 256)])


def case_conv3x3x3(small, device):
    shape, K = ((1, 2, 5, 7, 24), 40) if small else ((2, 32, 64, 64, 128), 128)
    return _conv(conv3d, device, shape, 3, K, 1, [(1, 1, 8, 16, 128), (1, 1, 4, 64, 128)])


@tile.entry
def max_pool(out: Out, x: Tensor):  # 3 by 3, with a stride of 2
    (n, i, j, c), (_, BH, BW, BC) = out.origin, out.shape
    best = tile.full((BH, BW, BC), -tile.inf, x.dtype)
    for dy in range(3):
        for dx in range(3):
            top, left = 2 * i + dy - 1, 2 * j + dx - 1
            patch = x[n, top : top + 2 * BH : 2, left : left + 2 * BW : 2, c : c + BC]
            best = tile.maximum(best, patch.load(pad=-tile.inf))
    out.store(best[None])


def case_max_pool3x3(small, device):
    N, H, C = (1, 10, 24) if small else (64, 112, 64)
    x = randn(device, N, H, H, C, dtype=torch.float16)
    out = x.new_empty(N, H // 2, H // 2, C)

    def f(x):
        return F.max_pool2d(x.movedim(-1, 1), 3, 2, 1).movedim(1, -1)

    return against(f, x, ours=[L(max_pool, P(out, t), x) for t in [(1, 4, 8, 64), (1, 8, 8, 64)]])


@tile.entry
def average_pool(out: Out, x: Tensor):  # 2 by 2, of planes
    (n, i, j), (_, BH, BW) = out.origin, out.shape
    patch = x[n, 2 * i : 2 * i + 2 * BH, 2 * j : 2 * j + 2 * BW].load(pad=0)
    out.store(patch.reshape(BH, 2, BW, 2).mean(axis=(1, 3))[None])


def case_average_pool2x2(small, device):
    N, H = (2, 20) if small else (1024, 256)
    x = randn(device, N, H, H)
    out = x.new_empty(N, H // 2, H // 2)
    ours = [L(average_pool, P(out, t), x) for t in [(1, 8, 128), (1, 16, 64)]]
    return against(lambda x: F.avg_pool2d(x, 2), x, ours=ours, tolerance=1e-5)


# Products


@tile.entry
def batched(z: Out, x: Tensor, y: Tensor, BK: Const[int] = 64):
    (b, i, j), (BB, BM, BN) = z.origin, z.shape
    acc = tile.zeros(z.shape)
    for k in range(0, x.shape[2], BK):
        acc += x[b : b + BB, i : i + BM, k : k + BK] @ y[b : b + BB, k : k + BK, j : j + BN]
    z.store(acc)


def _batched(device, B, M, dtype, tiles, BK, tolerance=2e-2):
    x, y = randn(device, B, M, M, dtype=dtype), randn(device, B, M, M, dtype=dtype)
    ours = [L(batched, P(torch.empty_like(x), t), x, y, BK=BK) for t in tiles]
    return against(torch.bmm, x, y, ours=ours, tolerance=tolerance)


def case_bmm_512(small, device):
    B, M = (2, 72) if small else (256, 512)
    return _batched(device, B, M, BF16, [(1, 128, 128), (1, 128, 256)], 64)


def case_bmm_32(small, device):
    return _batched(device, 5 if small else 32768, 32, BF16, [(4, 32, 32), (1, 32, 32)], 32)


@tile.entry
def gram_f64(z: Out, x: Tensor):  # x.T @ x
    (i, j), (BM, BN) = z.origin, z.shape
    acc = tile.zeros(z.shape, tile.f64)
    for k in range(0, x.shape[0], 16):
        acc += x[k : k + 16, i : i + BM].load().T @ x[k : k + 16, j : j + BN].load()
    z.store(acc)


def case_gram_f64(small, device):
    x = randn(device, *((50, 70) if small else (2048, 2048)), dtype=torch.float64)
    z = x.new_empty(x.shape[1], x.shape[1])
    ours = [L(gram_f64, P(z, t), x) for t in [(64, 64), (128, 64), (128, 128)]]
    return against(lambda x: x.T @ x, x, ours=ours, tolerance=1e-12)


@tile.entry
def small_products(z: Out, x: Tensor, y: Tensor):
    z.store(x.load_like(z) @ y.load_like(z))


def case_bmm_f64(small, device):
    x, y = (randn(device, 3 if small else 16384, 32, 32, dtype=torch.float64) for _ in range(2))
    ours = [L(small_products, P(torch.empty_like(x), (n, 32, 32)), x, y) for n in (1, 2)]
    return against(torch.bmm, x, y, ours=ours, tolerance=1e-12)


# Quantised weights, stored as (N, K)


@tile.entry
def w8a16(z: Out, x: Tensor, w: Tensor, scales: Tensor, BK: Const[int] = 128):
    (i, j), (BM, BN) = z.origin, z.shape
    acc = tile.zeros(z.shape)
    for k in range(0, x.shape[1], BK):
        acc += x[i : i + BM, k : k + BK] @ w[j : j + BN, k : k + BK].load().astype(x.dtype).T
    z.store(acc * scales[j : j + BN])


def case_w8a16_m16(small, device):
    M, N, K = (16, 72, 384) if small else (16, 14336, 4096)
    x, scales = randn(device, M, K, dtype=BF16), torch.rand(N, device=device)
    w, z = torch.randint(-128, 128, (N, K), device=device, dtype=torch.int8), x.new_empty(M, N)
    ours = [L(w8a16, P(z, (16, n)), x, w, scales) for n in (64, 32)]
    return against(lambda x, w, s: x @ w.to(x.dtype).T * s, x, w, scales, ours=ours)


@tile.entry
def w4a16(z: Out, x: Tensor, w: Tensor, scales: Tensor):  # Two to a byte, and 128 to a scale
    (i, j), (BM, BN) = z.origin, z.shape
    acc = tile.zeros(z.shape)
    for g in range(scales.shape[1]):
        packed = w[j : j + BN, 64 * g : 64 * g + 64].load()
        nibbles = tile.stack([packed & 15, packed >> 4], axis=-1).reshape(BN, 128)
        weights = (nibbles.astype(x.dtype) - 8) * scales[j : j + BN, g].load()[:, None]
        acc += x[i : i + BM, 128 * g : 128 * g + 128] @ weights.T
    z.store(acc)


def case_w4a16_bytes_m16(small, device):
    M, N, K = (16, 72, 384) if small else (16, 14336, 4096)
    x, scales = randn(device, M, K, dtype=BF16), randn(device, N, K // 128, dtype=BF16)
    w, z = torch.randint(256, (N, K // 2), device=device, dtype=torch.uint8), x.new_empty(M, N)

    def f(x, w, scales):
        nibbles = torch.stack([w & 15, w >> 4], -1).view(N, -1, 128).to(x.dtype)
        return x @ ((nibbles - 8) * scales[..., None]).view(N, K).T

    return against(f, x, w, scales, ours=[L(w4a16, P(z, (16, n)), x, w, scales) for n in (64, 32)])


@tile.entry
def int8_blocks(z: Out, x: Tensor, w: Tensor, x_scales: Tensor, w_scales: Tensor):
    (i, j), (BM, BN) = z.origin, z.shape  # A scale for each 128 of a row
    acc = tile.zeros(z.shape)
    for g in range(x_scales.shape[1]):
        k = slice(128 * g, 128 * g + 128)
        sums = x[i : i + BM, k].load() @ w[j : j + BN, k].load().T
        acc += sums * x_scales[i : i + BM, g].load()[:, None] * w_scales[j : j + BN, g].load()
    z.store(acc)


def case_int8_blockscaled(small, device):
    N, K = (72, 384) if small else (4096, 4096)
    x, w = (torch.randint(-128, 128, (N, K), device=device, dtype=torch.int8) for _ in range(2))
    scales = [torch.rand(N, K // 128, device=device, dtype=BF16).float() for _ in range(2)]
    z = torch.empty(N, N, device=device, dtype=BF16)

    def f(x, w, x_scales, w_scales):
        pairs = (x, x_scales), (w, w_scales)
        x, w = ((t.view(N, -1, 128) * s[..., None]).view(N, K).to(BF16) for t, s in pairs)
        return x @ w.T

    ours = [L(int8_blocks, P(z, t), x, w, *scales) for t in [(128, 128), (64, 128)]]
    return against(f, x, w, *scales, ours=ours)


# Short last axes


@tile.entry
def rope_strided(out: Out, x: Tensor, cos: Tensor, sin: Tensor):  # x: (tokens, heads, depth)
    t, (BT, _, D) = out.origin[0], out.shape
    pairs = x.load_like(out).astype(tile.f32)
    even, odd = pairs[..., 0::2], pairs[..., 1::2]
    c, s = cos[t : t + BT, : D // 2].load()[:, None], sin[t : t + BT, : D // 2].load()[:, None]
    out.store(tile.stack([even * c - odd * s, even * s + odd * c], axis=-1).reshape(out.shape))


@tile.entry
def rope_flipped(out: Out, x: Tensor, cos: Tensor, sin: Tensor):
    t, (BT, BH, D) = out.origin[0], out.shape
    pairs = x.load_like(out, pad=0).reshape(BT, BH, D // 2, 2)
    c, s = (table[t : t + BT, : D // 2].load(pad=0)[:, None, :, None] for table in (cos, sin))
    out.store((pairs * c + tile.flip(pairs, -1) * s * [-1, 1]).reshape(out.shape))


def _rope(kernel, small, device):
    T, H, D = (5, 6, 64) if small else (16384, 32, 128)
    x, angles = randn(device, T, H, D, dtype=BF16), randn(device, T, D // 2)

    def f(x, cos, sin):
        even, odd, c, s = x[..., 0::2], x[..., 1::2], cos[:, None], sin[:, None]
        return torch.stack([even * c - odd * s, even * s + odd * c], -1).flatten(2).to(x.dtype)

    args = x, angles.cos(), angles.sin()
    ours = [L(kernel, P(torch.empty_like(x), t), *args) for t in [(1, 32, D), (4, 8, D)]]
    return against(f, *args, ours=ours)


def case_rope_interleaved(small, device):
    return _rope(rope_strided, small, device)


def case_rope_flipped(small, device):
    return _rope(rope_flipped, small, device)


@tile.entry
def quaternion_product(out: Out, p: Tensor, q: Tensor):
    (a, b, c, d), (e, f, g, h) = (tile.unstack(each.load_like(out), axis=1) for each in (p, q))
    parts = [
        a * e - b * f - c * g - d * h,
        a * f + b * e + c * h - d * g,
        a * g - b * h + c * e + d * f,
        a * h + b * g - c * f + d * e,
    ]
    out.store(tile.stack(parts, axis=1))


def case_quaternion_product(small, device):
    p, q = (randn(device, 700 if small else 1 << 23, 4) for _ in range(2))

    def f(p, q):
        real = p[:, :1] * q[:, :1] - (p[:, 1:] * q[:, 1:]).sum(1, keepdim=True)
        cross = torch.linalg.cross(p[:, 1:], q[:, 1:])
        return torch.cat([real, p[:, :1] * q[:, 1:] + q[:, :1] * p[:, 1:] + cross], 1)

    ours = [L(quaternion_product, P(torch.empty_like(p), (n, 4)), p, q) for n in (256, 1024)]
    return against(f, p, q, ours=ours, tolerance=1e-5)


@tile.entry
def lorentz_push(out: Out, v: Tensor, field: Tensor):  # Each is (particles, 3)
    velocity = v.load_like(out)
    turned = velocity + 0.1 * np.cross(velocity, field.load_like(out))
    out.store(turned / np.linalg.norm(turned, axis=1, keepdims=True))


def case_lorentz_push(small, device):
    v, field = (randn(device, 701 if small else 1 << 23, 3) for _ in range(2))

    def f(v, field):
        return F.normalize(v + 0.1 * torch.linalg.cross(v, field))

    ours = [L(lorentz_push, P(torch.empty_like(v), (n, 3)), v, field) for n in (512, 1024)]
    return against(f, v, field, ours=ours, tolerance=1e-5)


@tile.entry
def nearest_site(out: Out, points: Tensor, sites: Tensor, BS: Const[int] = 32):  # In the plane
    (i,), (B,) = out.origin, out.shape
    own, least = points[i : i + B, :2].load(), tile.full((B,), tile.inf)
    for s in range(0, sites.shape[0], BS):
        apart = own[:, None] - sites[s : s + BS, :2].load()[None]
        least = tile.minimum(least, (apart * apart).sum(axis=2).min(axis=1))
    out.store(tile.sqrt(least))


def case_nearest_site(small, device):
    n, m = (200, 70) if small else (1 << 17, 2048)
    points, sites = randn(device, n, 2), randn(device, m, 2)

    def f(points, sites):
        return (points[:, None] - sites).square().sum(2).amin(1).sqrt()

    ours = [L(nearest_site, P(points.new_empty(n), (b,)), points, sites) for b in (128, 256)]
    return against(f, points, sites, ours=ours, tolerance=1e-5)


@tile.entry
def to_planes(out: Out, image: Tensor):  # (H, W, 3) bytes to (3, H, W)
    (_, i, j), (_, BH, BW) = out.origin, out.shape
    pixels = image[i : i + BH, j : j + BW, :3].load().astype(tile.f32)
    out.store(((pixels / 255 - [0.485, 0.456, 0.406]) * 4).transpose(2, 0, 1))


def case_rgb_to_planes(small, device):
    H, W = (5, 80) if small else (8192, 4096)
    image = torch.randint(256, (H, W, 3), device=device, dtype=torch.uint8)
    mean = torch.tensor([0.485, 0.456, 0.406], device=device)
    out = torch.empty(3, H, W, device=device, dtype=torch.float16)

    def f(image, mean):
        return ((image / 255 - mean) * 4).half().permute(2, 0, 1).contiguous()

    ours = [L(to_planes, P(out, t), image) for t in [(3, 4, 256), (3, 1, 2048)]]
    return against(f, image, mean, ours=ours)


@tile.entry
def to_pixels(out: Out, planes: Tensor):  # (3, H, W) to (H, W, 3) bytes
    (i, j, _), (BH, BW, _) = out.origin, out.shape
    colours = [planes[c, i : i + BH, j : j + BW].load() for c in (0, 1, 2)]
    out.store((tile.stack(colours, axis=-1).clip(0, 1) * 255).astype(tile.u8))


def case_planes_to_rgb(small, device):
    H, W = (5, 80) if small else (8192, 4096)
    planes, out = randn(device, 3, H, W), torch.empty(H, W, 3, device=device, dtype=torch.uint8)

    def f(planes):
        return (planes.clip(0, 1) * 255).byte().permute(1, 2, 0).contiguous()

    ours = [L(to_pixels, P(out, t), planes) for t in [(4, 256, 3), (1, 2048, 3)]]
    return against(f, planes, ours=ours)


# Atomics


@tile.entry
def weighted_histogram(totals: Mut, x: Tensor, weights: Tensor, B: Const[int]):
    s = slice(i := B * tile.block_id(0), i + B)
    bins = tile.floor((x[s] + 4) * (totals.shape[0] / 8)).astype(tile.i32)
    totals.atomic_add((bins,), weights[s].load())


def case_weighted_histogram(small, device):
    n, totals = 5000 if small else 1 << 24, torch.empty(256, device=device)
    x, weights = randn(device, n).clip(-3.9, 3.9), torch.rand(n, device=device)

    def f(x, weights):
        return x.new_zeros(256).index_add_(0, ((x + 4) * 32).int(), weights)

    ours = [
        into_zeros(totals, weighted_histogram[cdiv(n, b)], x, weights, B=b) for b in (4096, 8192)
    ]
    peer = lambda: torch.bincount(((x + 4) * 32).int(), weights, 256)
    return against(f, x, weights, ours=ours, bincount=peer, tolerance=1e-3)


@tile.entry
def histogram2d(counts: Mut, points: Tensor, B: Const[int]):
    i = B * tile.block_id(0)
    cells = (points[i : i + B, :2].load() * 64).astype(tile.i32)
    counts.atomic_add((cells[:, 0], cells[:, 1]), 1)


def case_histogram2d(small, device):
    n, counts = 5000 if small else 1 << 24, torch.empty(64, 64, device=device, dtype=torch.int32)
    points = torch.rand(n, 2, device=device) ** 2

    def f(points):
        cells = (points * 64).int()
        return torch.histc((cells[:, 0] * 64 + cells[:, 1]).float(), 4096, 0, 4096).view(64, 64)

    ours = [into_zeros(counts, histogram2d[cdiv(n, b)], points, B=b) for b in (2048, 8192)]
    return against(f, points, ours=ours, tolerance=1e-6)


@tile.entry
def embedding_gradient(table: Mut, ids: Tensor, dy: Tensor, BT: Const[int], BD: Const[int]):
    i, j = BT * tile.block_id(0), BD * tile.block_id(1)
    table[ids[i : i + BT], j : j + BD].atomic_add(dy[i : i + BT, j : j + BD].load())


def case_embedding_gradient(small, device):
    V, T, D = (30, 50, 136) if small else (8192, 32768, 1024)
    ids, dy = torch.randint(V, (T,), device=device), randn(device, T, D)
    table = dy.new_empty(V, D)
    ours = [
        into_zeros(table, embedding_gradient[cdiv(T, t), cdiv(D, d)], ids, dy, BT=t, BD=d)
        for t, d in [(16, 128), (4, 1024)]
    ]
    f = lambda ids, dy: dy.new_zeros(V, D).index_add_(0, ids, dy)
    return against(f, ids, dy, ours=ours, tolerance=1e-5)


# Selection


@tile.entry
def top_gates(gates: Out, logits: Tensor, E: Const[int]):
    i, (B, k) = gates.origin[0], gates.shape
    gates.store(tile.topk(tile.softmax(logits[i : i + B, :E].load().astype(tile.f32)), k)[0])


def _top_gates(device, T, E, k, rows):
    logits, gates = randn(device, T, E, dtype=BF16), torch.empty(T, k, device=device)
    ours = [L(top_gates, P(gates, (b, k)), logits, E=E) for b in rows]
    return against(lambda x: x.float().softmax(1).topk(k)[0], logits, ours=ours)


def case_top2_of_64(small, device):
    return _top_gates(device, 70 if small else 1 << 18, 64, 2, (32, 128))


def case_top6_of_160(small, device):
    return _top_gates(device, 20 if small else 1 << 16, 160, 6, (8, 32))


@tile.entry
def running_top(out: Out, x: Tensor, BN: Const[int] = 1024):
    i, (B, k) = out.origin[0], out.shape
    best = tile.full((B, k), -tile.inf)
    for j in range(0, x.shape[1], BN):
        fresh, _ = tile.topk(x[i : i + B, j : j + BN].load(pad=-tile.inf), k)
        best, _ = tile.topk(tile.cat([best, fresh], axis=1), k)
    out.store(best)


def case_top4_of_long_rows(small, device):
    x = randn(device, *((3, 2500) if small else (2048, 32000)))
    ours = [L(running_top, P(x.new_empty(len(x), 4), (b, 4)), x) for b in (1, 4)]
    return against(lambda x: x.topk(4)[0], x, ours=ours, tolerance=0)


# Streaming loops


@tile.entry
def divergence(out: Out, p: Tensor, q: Tensor, BN: Const[int]):  # Of rows of log-probabilities
    (i,), total = out.origin, 0.0
    for j in range(0, p.shape[1], BN):
        a, b = (each[i, j : j + BN].load().astype(tile.f32) for each in (p, q))
        total += (tile.exp(a) * (a - b)).sum()
    out.store(total)


def case_kl_divergence(small, device):
    p, q = (randn(device, *((3, 5000) if small else (1024, 50304)), dtype=BF16) for _ in range(2))
    out = torch.empty(len(p), device=device)
    ours = [L(divergence, P(out, (1,)), p, q, BN=n) for n in (2048, 4096)]
    return against(lambda p, q: (p.float().exp() * (p.float() - q)).sum(1), p, q, ours=ours)


@tile.entry
def last_state(out: Out, a: Tensor, b: Tensor):  # h = a * h + b, along axis 1
    (n, j), (_, B) = out.origin, out.shape
    h = tile.zeros((B,))
    for t in range(a.shape[1]):
        h = a[n, t, j : j + B] * h + b[n, t, j : j + B]
    out.store(h[None])


def case_linear_recurrence(small, device):
    shape = (2, 9, 300) if small else (32, 512, 2048)
    a, b = torch.rand(shape, device=device), randn(device, *shape)

    def f(a, b):
        return (a[:, 1:].flip(1).cumprod(1).flip(1) * b[:, :-1]).sum(1) + b[:, -1]

    ours = [L(last_state, P(a.new_empty(shape[::2]), (1, n)), a, b) for n in (128, 512)]
    return against(f, a, b, ours=ours, tolerance=1e-4)


@tile.entry
def embedding_bag(out: Out, table: Tensor, ids: Tensor):
    (i, j), (B, D) = out.origin, out.shape
    total = tile.zeros(out.shape)
    for n in range(ids.shape[1]):
        total += table[ids[i : i + B, n], j : j + D].load(pad=0)
    out.store(total)


def case_embedding_bag(small, device):
    V, B, n = (50, 9, 5) if small else (1 << 20, 16384, 32)
    table, ids = randn(device, V, 128), torch.randint(V, (B, n), device=device)
    ours = [L(embedding_bag, P(table.new_empty(B, 128), (b, 128)), table, ids) for b in (4, 16)]
    bag = lambda: F.embedding_bag(ids, table, mode="sum")
    return against(lambda table, ids: table[ids].sum(1), table, ids, ours=ours, bag=bag)
