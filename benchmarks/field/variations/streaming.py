"""Loops that stream through their input."""

import torch
import torch.nn.functional as F

import tiledsl as tile
from tiledsl import Const, Out, Tensor

from . import BF16, L, P, against, randn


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
