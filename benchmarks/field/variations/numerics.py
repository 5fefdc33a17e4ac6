"""Arithmetic that no tensor core does."""

import torch

import tiledsl as tile
from tiledsl import Const, Out, Tensor

from . import BF16, L, P, against, randn


@tile.entry
def manhattan(out: Out, x: Tensor, y: Tensor, BK: Const[int]):
    (i, j), (BM, BN), acc = out.origin, out.shape, tile.zeros(out.shape)
    for k in range(0, x.shape[1], BK):
        acc += abs(x[i : i + BM, k : k + BK][:, None] - y[j : j + BN, k : k + BK].load()).sum(2)
    out.store(acc)


def case_manhattan_distances(small, device):
    x, y = randn(device, 2, *((40, 24) if small else (2048, 128)))
    out = torch.empty(len(x), len(y), device=device)
    ours = [L(manhattan, P(out, t), x, y, k) for t, k in (((32, 32), 8), ((64, 64), 4))]
    return against(lambda x, y: (x[:, None] - y).abs().sum(2), x, y, ours=ours, tolerance=1e-5)


@tile.entry
def gemv(out: Out, w: Tensor, x: Tensor, BK: Const[int]):
    (i,), (B,), acc = out.origin, out.shape, tile.zeros(out.shape)
    for k in range(0, x.shape[0], BK):
        acc += (w[i : i + B, k : k + BK].astype(tile.f32) * x[k : k + BK]).sum(1)
    out.store(acc)


def case_gemv(small, device):
    w = randn(device, *((20, 700) if small else (14336, 4096)), dtype=BF16)
    x, out = w[0].clone(), w.new_empty(len(w))
    ours = [L(gemv, P(out, (b,)), w, x, k) for b, k in ((8, 512), (32, 128))]
    return against(torch.mv, w, x, ours=ours)


@tile.entry
def group_norm(out: Out, x: Tensor, B: Const[int]):  # A piece is one group of one image.
    pixels, results = (
        x.view_like(out).partition((1, B, out.shape[2])),
        out.partition((1, B, out.shape[2])),
    )
    total, squares = 0.0, 0.0
    for n in range(pixels.count[1]):
        t = pixels.load((0, n, 0)).astype(tile.f32)
        total, squares = total + t.sum(), squares + (t * t).sum()
    mean = total / (x.shape[1] * out.shape[2])
    scale = tile.rsqrt(squares / (x.shape[1] * out.shape[2]) - mean * mean + 1e-5)
    for n in range(pixels.count[1]):
        results.store((0, n, 0), (pixels.load((0, n, 0)) - mean) * scale)


def case_group_norm_channels_last(small, device):
    x = randn(device, *((2, 70, 32) if small else (32, 4096, 512)), dtype=BF16)

    def f(x):
        t = x.float().unflatten(2, (-1, 16))
        variance, mean = torch.var_mean(t, (1, 3), correction=0, keepdim=True)
        return ((t - mean) * (variance + 1e-5).rsqrt()).flatten(2).to(x.dtype)

    ours = [L(group_norm, P(torch.empty_like(x), (1, None, 16)), x, b) for b in (128, 512)]
    return against(f, x, ours=ours)


@tile.entry
def decayed_sums(out: Out, a: Tensor, b: Tensor):  # h = a * h + b, along each row
    def compose(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    out.store(tile.scan((a.load_like(out), b.load_like(out)), 1, (1.0, 0.0), compose)[1])


def case_selective_scan(small, device):
    b = randn(device, *((3, 64) if small else (16384, 2048)))
    a = torch.rand_like(b)

    def f(a, b):
        for step in (1 << n for n in range((b.shape[1] - 1).bit_length())):
            b = torch.cat([b[:, :step], b[:, step:] + a[:, step:] * b[:, :-step]], 1)
            a = torch.cat([a[:, :step], a[:, step:] * a[:, :-step]], 1)
        return b

    ours = [L(decayed_sums, P(torch.empty_like(b), (n, b.shape[1])), a, b) for n in (1, 2)]
    return against(f, a, b, ours=ours, tolerance=1e-5)


def geglu_gradients(dy, gate, up, tanh):
    t = tanh(0.79788456 * (gate + 0.044715 * gate**3))
    slope = 0.5 * (1 + t) + 0.5 * gate * (1 - t**2) * 0.79788456 * (1 + 0.134145 * gate**2)
    return dy * up * slope, dy * 0.5 * gate * (1 + t)


@tile.entry
def geglu_backward(dgate: Out, dup: Out, dy: Tensor, gate: Tensor, up: Tensor):
    tiles = [each.load_like(dup).astype(tile.f32) for each in (dy, gate, up)]
    of_gate, of_up = geglu_gradients(*tiles, tile.tanh)
    dgate.store(of_gate)
    dup.store(of_up)


def case_geglu_backward(small, device):
    inputs = [randn(device, 5000 if small else 1 << 26, dtype=BF16) for _ in range(3)]
    outputs = [P(torch.empty_like(inputs[0]), (4096,)) for _ in range(2)]
    f = lambda *inputs: geglu_gradients(*inputs, torch.tanh)
    return against(f, *inputs, ours=L(geglu_backward, *outputs, *inputs))
