"""Indices that are themselves loaded."""

import functools

import torch

import tiledsl as tile
from tiledsl import Const, Out, Tensor

from . import BF16, L, P, against, randn


@tile.entry
def ell_spmv(out: Out, columns: Tensor, values: Tensor, x: Tensor, W: Const[int]):
    (i,), (B,) = out.origin, out.shape
    out.store((values[i : i + B, :W] * x.gather((columns[i : i + B, :W].load(),))).sum(1))


def case_ell_spmv(small, device):
    n, width = (50, 8) if small else (1 << 20, 16)
    near = torch.arange(n, device=device)[:, None] + torch.randint(
        -500, 500, (n, width), device=device
    )
    columns, values, x = (near % n).int(), randn(device, n, width), randn(device, n)
    ours = [L(ell_spmv, P(torch.empty_like(x), (b,)), columns, values, x, width) for b in (32, 128)]
    return against(lambda c, v, x: (v * x[c]).sum(1), columns, values, x, ours=ours, tolerance=1e-5)


@tile.entry
def spmm(out: Out, starts: Tensor, columns: Tensor, values: Tensor, x: Tensor, B: Const[int]):
    (i, j), N = out.origin, out.shape[1]
    row, acc = slice(starts[i], starts[i + 1]), tile.zeros((B, N))
    at, weights = columns[row].partition((B,)), values[row].partition((B,))
    for k in range(at.count[0]):
        acc += weights.load((k,), pad=0)[:, None] * x[at.load((k,)), j : j + N].load(pad=0)
    out.store(acc.sum(0))


def case_csr_spmm(small, device):
    n, width = (20, 40) if small else (1 << 16, 128)
    lengths = torch.randint(8, 56, (n,), device=device)
    starts, rows = (
        torch.cat([lengths[:1] * 0, lengths.cumsum(0)]).int(),
        torch.repeat_interleave(lengths),
    )
    columns, values = torch.randint(n, rows.shape, device=device).int(), randn(device, len(rows))
    x, out = randn(device, n, width), torch.empty(n, width, device=device)
    matrix = functools.cache(lambda: torch.sparse_csr_tensor(starts, columns, values, (n, n)))

    def f(rows, columns, values, x):
        return torch.zeros_like(x).index_add_(0, rows, values[:, None] * x[columns])

    ours = [L(spmm, P(out, (1, 128)), starts, columns, values, x, b) for b in (8, 16)]
    peer = lambda: matrix() @ x
    return against(f, rows, columns, values, x, ours=ours, cusparse=peer, tolerance=1e-5)


@tile.entry
def edge_scores(out: Out, sources: Tensor, targets: Tensor, x: Tensor, D: Const[int]):
    a, b = (x[ends.load_like(out), :D].load().astype(tile.f32) for ends in (sources, targets))
    out.store((a * b).sum(1))


def case_edge_scores(small, device):
    n, edges, depth = (20, 70, 32) if small else (1 << 16, 1 << 21, 128)
    ends, x = torch.randint(n, (2, edges), device=device), randn(device, n, depth, dtype=BF16)
    ours = [
        L(edge_scores, P(torch.empty(edges, device=device), (b,)), *ends, x, depth)
        for b in (16, 64)
    ]
    return against(lambda a, b, x: (x[a].float() * x[b]).sum(1), *ends, x, ours=ours)


@tile.entry
def resample(out: Out, image: Tensor, ys: Tensor, xs: Tensor):
    y, x = ys.load_like(out), xs.load_like(out)
    i, j = tile.floor(y).astype(tile.i32), tile.floor(x).astype(tile.i32)
    top, bottom = (
        image.gather((row, j), pad=0) * (j + 1 - x) + image.gather((row, j + 1), pad=0) * (x - j)
        for row in (i, i + 1)
    )
    out.store(top * (i + 1 - y) + bottom * (y - i))


def case_bilinear_warp(small, device):
    n = 40 if small else 4096
    image, at = randn(device, n, n), torch.arange(n, device=device) * 0.8
    ys, xs = at[:, None] + at * 0.1 + 0.3, at + at[:, None] * 0.1 + 0.6

    def f(image, y, x):
        i, j = y.long(), x.long()
        top, bottom = (image[r, j] * (j + 1 - x) + image[r, j + 1] * (x - j) for r in (i, i + 1))
        return top * (i + 1 - y) + bottom * (y - i)

    ours = [L(resample, P(torch.empty_like(image), t), image, ys, xs) for t in ((8, 64), (16, 128))]
    return against(f, image, ys, xs, ours=ours, tolerance=1e-5)
