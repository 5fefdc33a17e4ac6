"""The greatest few of each row."""

import torch

import tiledsl as tile
from tiledsl import Const, Out, Tensor

from . import BF16, L, P, against, randn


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
