"""Products whose blocks have unequal work."""

import torch

import tiledsl as tile
from tiledsl import Out, Tensor

from . import BF16, L, P, against, randn


@tile.entry
def lower_triangular(z: Out, x: Tensor, y: Tensor):
    (i, j), (BM, BN), acc = z.origin, z.shape, tile.zeros(z.shape)
    for k in range(0, i + BM, 64):
        acc += x[i : i + BM, k : k + 64] @ y[k : k + 64, j : j + BN]
    z.store(acc)


def case_triangular_gemm(small, device):
    x, y = randn(device, 2, *[200 if small else 4096] * 2, dtype=BF16)
    x, z = x.tril(), torch.empty_like(y)
    ours = [L(lower_triangular, P(z, t), x, y) for t in ((128, 256), (128, 128))]
    return against(torch.mm, x, y, ours=ours)


@tile.entry
def block_rows(z: Out, starts: Tensor, columns: Tensor, blocks: Tensor, y: Tensor):
    (B, BN), (i, j), acc = z.shape, (tile.block_id(0), tile.block_id(1)), tile.zeros(z.shape)
    for n in range(starts[i], starts[i + 1]):
        acc += blocks[n, :B, :B] @ y.partition((B, BN)).load((columns[n], j), pad=0)
    z.store(acc)


def case_block_sparse_gemm(small, device):
    count, B = (3, 64) if small else (64, 128)
    y = randn(device, count * B, count * B, dtype=BF16)
    kept = torch.rand(count, count, device=device) < torch.rand(count, 1, device=device) * 0.5 + 0.1
    x = y.view(count, B, count, B).transpose(1, 2) * kept[..., None, None]
    starts = torch.cat([kept.new_zeros(1), kept.sum(1).cumsum(0)]).int()
    sparse, z = (starts, kept.nonzero()[:, 1].int(), x[kept]), torch.empty_like(y)
    ours = [L(block_rows, P(z, (B, n)), *sparse, y) for n in (128, 256)]
    return against(torch.mm, x.transpose(1, 2).reshape(y.shape), y, ours=ours)
