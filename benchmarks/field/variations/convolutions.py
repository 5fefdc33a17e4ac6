"""Convolutions and pooling, with channels last."""

import torch
import torch.nn.functional as F
from harness import cdiv

import tiledsl as tile
from tiledsl import Out, Tensor

from . import BF16, L, P, against, randn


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
