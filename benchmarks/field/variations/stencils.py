"""Neighbours along one axis or several."""

import torch
import torch.nn.functional as F

import tiledsl as tile
from tiledsl import Out, Tensor

from . import BF16, L, P, against, randn


@tile.entry
def heat(out: Out, u: Tensor):
    (i, j, k), (A, B, C) = out.origin, out.shape
    h = u[i - 1 : i + A + 1, j - 1 : j + B + 1, k - 1 : k + C + 1].load(pad=0)
    out.store(diffused(h))


def diffused(h):
    sides = h[2:, 1:-1, 1:-1] + h[:-2, 1:-1, 1:-1] + h[1:-1, 2:, 1:-1] + h[1:-1, :-2, 1:-1]
    return 0.4 * h[1:-1, 1:-1, 1:-1] + 0.1 * (sides + h[1:-1, 1:-1, 2:] + h[1:-1, 1:-1, :-2])


def case_stencil3d(small, device):
    u = randn(device, *[20 if small else 384] * 3)
    ours = [L(heat, P(torch.empty_like(u), t), u) for t in ((2, 4, 128), (4, 8, 64))]
    return against(lambda u: diffused(F.pad(u, [1] * 6)), u, ours=ours, tolerance=1e-5)


@tile.entry
def causal_conv(out: Out, x: Tensor, w: Tensor):  # x: (batch, channels, time); w: (channels, 4)
    (b, c, t), (_, C, T), acc = out.origin, out.shape, 0.0
    for n in range(4):
        shifted = x[b, c : c + C, t + n - 3 : t + n - 3 + T].load(pad=0)
        acc += shifted * w[c : c + C, n][:, None]
    out.store(tile.silu(acc))


def case_causal_conv1d(small, device):
    x = randn(device, *((2, 5, 70) if small else (8, 4096, 2048)), dtype=BF16)
    w, length = randn(device, x.shape[1], 4), x.shape[2]

    def f(x, w):
        taps = (F.pad(x, (3, 0))[..., n : n + length] * w[:, n, None] for n in range(4))
        return F.silu(sum(taps)).to(x.dtype)

    ours = [L(causal_conv, P(torch.empty_like(x), t), x, w) for t in ((1, 4, 512), (1, 1, 2048))]
    return against(f, x, w, ours=ours)


@tile.entry
def median_filter(out: Out, x: Tensor):
    (i, j), (H, W) = out.origin, out.shape
    h = x[i - 1 : i + H + 1, j - 1 : j + W + 1].load(pad=0)
    taps = [h[a : a + H, b : b + W] for a in range(3) for b in range(3)]
    out.store(tile.sort(tile.stack(taps), axis=0)[4])


def case_median3x3(small, device):
    x = randn(device, *[n := 9 if small else 4096] * 2)

    def f(x):
        h = F.pad(x, (1, 1, 1, 1))
        taps = [h[a : a + n, b : b + n] for a in range(3) for b in range(3)]
        return torch.stack(taps, -1).sort().values[..., 4]

    return against(f, x, ours=L(median_filter, P(torch.empty_like(x), (4, 128)), x))


@tile.entry
def edges(out: Out, x: Tensor):
    (i, j), (H, W) = out.origin, out.shape
    out.store(sobel(lambda a, b: x[i + a : i + a + H, j + b : j + b + W].load(pad=0), tile.sqrt))


def sobel(at, sqrt):
    across = at(-1, 1) + 2 * at(0, 1) + at(1, 1) - at(-1, -1) - 2 * at(0, -1) - at(1, -1)
    down = at(1, -1) + 2 * at(1, 0) + at(1, 1) - at(-1, -1) - 2 * at(-1, 0) - at(-1, 1)
    return sqrt(across**2 + down**2)


def case_sobel(small, device):
    x = randn(device, *[n := 40 if small else 8192] * 2)

    def f(x):
        h = F.pad(x, (1, 1, 1, 1))
        return sobel(lambda a, b: h[1 + a : 1 + a + n, 1 + b : 1 + b + n], torch.sqrt)

    return against(f, x, ours=L(edges, P(torch.empty_like(x), (32, 128)), x), tolerance=1e-5)


def separable(h, w, H, W):
    rows = sum(w[n] * h[:, n : n + W] for n in range(7))
    return sum(w[n] * rows[n : n + H] for n in range(7))


@tile.entry
def blur(out: Out, x: Tensor, w: Tensor):
    (i, j), (H, W) = out.origin, out.shape
    out.store(separable(x[i - 3 : i + H + 3, j - 3 : j + W + 3].load(pad=0), w, H, W))


def case_blur7x7(small, device):
    x, w = randn(device, *[n := 40 if small else 8192] * 2), randn(device, 7)
    ours = L(blur, P(torch.empty_like(x), (32, 128)), x, w)
    f = lambda x, w: separable(F.pad(x, (3, 3, 3, 3)), w, n, n)
    return against(f, x, w, ours=ours, tolerance=1e-5)
