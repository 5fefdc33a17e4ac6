"""Products: of experts, in batches, and with quantised weights, which are stored as (N, K)."""

import torch

import tiledsl as tile
from tiledsl import Const, Out, Tensor

from . import BF16, L, P, against, randn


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


def case_w8a16_prefill(small, device):
    n = 136 if small else 4096
    x, scales = randn(device, n, n, dtype=BF16), torch.rand(n, device=device)
    w = torch.randint(-128, 128, (n, n), device=device, dtype=torch.int8)
    ours = L(w8a16, P(torch.empty_like(x), (128, 256)), x, w, scales, 64)
    return against(lambda x, w, s: (x @ w.to(x.dtype).T * s).to(x.dtype), x, w, scales, ours=ours)


@tile.entry
def gemm_tf32(z: Out, x: Tensor, y: Tensor):  # Neither is transposed.
    (i, j), (BM, BN), acc = z.origin, z.shape, tile.zeros(z.shape)
    for k in range(0, x.shape[1], 32):
        a, b = x[i : i + BM, k : k + 32].load(), y[k : k + 32, j : j + BN].load()
        acc += a.astype(tile.tf32) @ b.astype(tile.tf32)
    z.store(acc)


def case_gemm_tf32(small, device):
    x, y = randn(device, 2, *[136 if small else 4096] * 2)

    def cublas():
        torch.backends.cuda.matmul.allow_tf32 = True
        z = x @ y
        torch.backends.cuda.matmul.allow_tf32 = False
        return z

    ours = [L(gemm_tf32, P(torch.empty_like(x), t), x, y) for t in ((128, 128), (128, 256))]
    return against(torch.matmul, x, y, ours=ours, tolerance=1e-3, cublas=cublas)
