"""Totals that atomics gather."""

import torch
from harness import cdiv

import tiledsl as tile
from tiledsl import Const, Mut, Tensor

from . import against, into_zeros, randn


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


@tile.entry
def segment_peaks(peaks: Mut, ids: Tensor, x: Tensor):
    i = 32 * tile.block_id(0)
    peaks[ids[i : i + 32], :64].atomic_max(x[i : i + 32, :64].load())


def case_segment_peaks(small, device):
    V, T = (30, 100) if small else (65536, 1 << 20)
    ids, x = torch.randint(V, (T,), device=device), randn(device, T, 64)
    ours = into_zeros(x.new_empty(V, 64), segment_peaks[cdiv(T, 32)], ids, x)
    f = lambda ids, x: x.new_zeros(V, 64).scatter_reduce_(0, ids[:, None].expand(T, 64), x, "amax")
    return against(f, ids, x, ours=ours, tolerance=1e-6)
