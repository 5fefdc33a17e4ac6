"""Products that share their kernel with other products, or with sums of their factors."""

import torch
import torch.nn.functional as F

import tiledsl as tile
from tiledsl import Out, Tensor

from . import BF16, L, P, against, randn

PIECES = (128, 256), (128, 128)


def squares(small, device, count):
    return randn(device, count, *[136 if small else 4096] * 2, dtype=BF16)


@tile.entry
def adapted(z: Out, x: Tensor, w: Tensor, down: Tensor, up: Tensor, alpha: float):
    (i, j), (M, N) = z.origin, z.shape
    acc, low = tile.zeros(z.shape), tile.zeros((M, 16))
    for k in range(0, x.shape[1], 64):
        rows = x[i : i + M, k : k + 64].load()
        acc += rows @ w[j : j + N, k : k + 64].load().T
        low += rows @ down[:16, k : k + 64].load().T
    z.store(acc + alpha * (low.astype(x.dtype) @ up[j : j + N, :16].load().T))


def case_lora_gemm(small, device):
    x, w = squares(small, device, 2)
    down, up = randn(device, 16, len(x), dtype=BF16), randn(device, len(x), 16, dtype=BF16)
    ours = [L(adapted, P(torch.empty_like(x), t), x, w, down, up, 0.3) for t in PIECES]
    return against(lambda x, w, a, b: x @ w.T + 0.3 * (x @ a.T @ b.T), x, w, down, up, ours=ours)


@tile.entry
def complex_gemm(real: Out, imaginary: Out, x: Tensor, y: Tensor):  # The parts come first.
    (i, j), (M, N) = real.origin, real.shape
    re = im = tile.zeros(real.shape)
    for k in range(0, x.shape[2], 32):
        a, b = (x[part, i : i + M, k : k + 32].load() for part in (0, 1))
        c, d = (y[part, k : k + 32, j : j + N].load() for part in (0, 1))
        re += a @ c - b @ d
        im += a @ d + b @ c
    real.store(re)
    imaginary.store(im)


def case_complex_gemm(small, device):
    x, y, z = (squares(small, device, 2) for _ in range(3))

    def f(x, y):
        return [(x[0] @ y[n]).addmm_(x[1], y[1 - n], alpha=2 * n - 1) for n in (0, 1)]

    return against(f, x, y, ours=L(complex_gemm, *(P(each, (128, 128)) for each in z), x, y))


@tile.entry
def linear_gradients(dw: Out, db: tile.Mut, dy: Tensor, x: Tensor):
    (i, j), (M, N) = dw.origin, dw.shape
    acc, total = tile.zeros(dw.shape), tile.zeros(M)
    for k in range(0, x.shape[0], 64):
        g = dy[k : k + 64, i : i + M].load()
        acc += g.T @ x[k : k + 64, j : j + N].load()
        total += g.astype(tile.f32).sum(axis=0)
    dw.store(acc)
    if j == 0:
        db[i : i + M] = total


def case_linear_gradients(small, device):
    dy, x, dw = squares(small, device, 3)
    db = x.new_empty(len(x))

    def launch(piece):
        return linear_gradients(P(dw, piece), db, dy, x), db

    return against(lambda dy, x: (dy.T @ x, dy.sum(0)), dy, x, ours=[L(launch, t) for t in PIECES])


@tile.entry
def interleaved_gate(z: Out, x: Tensor, w: Tensor):
    (i, j), (M, N) = z.origin, z.shape
    acc = tile.zeros((M, 2 * N))
    for k in range(0, x.shape[1], 64):
        acc += x[i : i + M, k : k + 64] @ w[2 * j : 2 * j + 2 * N, k : k + 64].load().T
    z.store(tile.silu(acc[:, ::2]) * acc[:, 1::2])


def case_interleaved_gate(small, device):
    x, w = squares(small, device, 2)

    def f(x, w):
        both = x @ w.T
        return F.silu(both[:, ::2]) * both[:, 1::2]

    return against(
        f, x, w, ours=L(interleaved_gate, P(x.new_empty(len(x), len(w) // 2), (128, 128)), x, w)
    )


@tile.entry
def gaussian_kernel(z: Out, x: Tensor, y: Tensor):
    (i, j), (M, N) = z.origin, z.shape
    a, b = x[i : i + M, :64].load(), y[j : j + N, :64].load()
    of_a, of_b = ((each.astype(tile.f32) ** 2).sum(axis=1) for each in (a, b))
    z.store(tile.exp(-0.01 * (of_a[:, None] + of_b - 2 * (a @ b.T))))


def case_gaussian_kernel(small, device):
    x, y = randn(device, 2, 136 if small else 8192, 64, dtype=BF16)
    z = torch.empty(len(x), len(y), device=device)

    def f(x, y):
        of_x, of_y = (each.float().square().sum(1) for each in (x, y))
        return torch.exp(-0.01 * (of_x[:, None] + of_y - 2 * (x @ y.T)))

    return against(f, x, y, ours=[L(gaussian_kernel, P(z, (n, 128)), x, y) for n in (64, 128)])


@tile.entry
def window_attention(out: Out, q: Tensor, k: Tensor, v: Tensor, bias: Tensor):  # 7x7 tokens
    b, h = tile.block_id(0), tile.block_id(1)
    tq, tk, tv = (each[b, h, :49, :32].load() for each in (q, k, v))
    weights = tile.softmax(tq @ tk.T * 32**-0.5 + bias[h, :49, :49], axis=1)
    out.store((weights.astype(v.dtype) @ tv)[None, None])


def case_attention_in_windows(small, device):
    q, k, v, out = randn(device, 4, 2 if small else 4096, 6, 49, 32, dtype=BF16)
    bias = randn(device, 6, 49, 49, dtype=BF16)
    ours = L(window_attention, P(out, (1, 1, 49, 32)), q, k, v, bias)
    return against(F.scaled_dot_product_attention, q, k, v, bias, ours=ours)
