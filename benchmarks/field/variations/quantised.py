"""Packing and unpacking narrow numbers."""

import torch

import tiledsl as tile
from tiledsl import Const, Out, Tensor

from . import BF16, FP8, L, P, against, randn


@tile.entry
def quantise(q: Out, scales: Out, x: Tensor):
    t = x.load_like(q).astype(tile.f32).reshape(q.shape[0], -1, 128)
    scale = tile.maximum(abs(t).max(2, keepdims=True), 1e-6) / 448
    q.store((t / scale).reshape(q.shape))
    scales.store(scale[:, :, 0])


def case_fp8_group_quantise(small, device):
    x = randn(device, *((5, 1024) if small else (8192, 7168)), dtype=BF16)
    q, scales = (
        torch.empty_like(x, dtype=FP8),
        torch.empty(len(x), x.shape[1] // 128, device=device),
    )

    def f(x):
        t = x.float().unflatten(1, (-1, 128))
        scale = t.abs().amax(2, keepdim=True).clamp(1e-6) / 448
        return (t / scale).flatten(1).to(FP8), scale[:, :, 0]

    ours = [
        L(quantise, P(q, (m, n)), P(scales, (m, n // 128)), x) for m, n in ((16, 128), (4, 1024))
    ]
    return against(f, x, ours=ours)


@tile.entry
def dequantise(out: Out, packed: Tensor, scales: Tensor, codes: Tensor):
    (i,), (B,) = out.origin, out.shape
    bytes_ = packed[i // 2 : i // 2 + B // 2].load()
    values = codes.gather((tile.stack([bytes_ >> 4, bytes_ & 15], 1),)).reshape(-1, 64)
    out.store((values * scales[i // 64 : i // 64 + B // 64][:, None]).reshape(B))


def case_nf4_dequantise(small, device):
    n = 4096 if small else 14336 * 4096
    packed = torch.randint(256, (n // 2,), device=device, dtype=torch.uint8)
    scales, codes, out = (
        randn(device, n // 64),
        randn(device, 16),
        torch.empty(n, device=device, dtype=BF16),
    )

    def f(packed, scales, codes):
        at = torch.stack([packed >> 4, packed & 15], 1).int()
        return (codes[at].view(-1, 64) * scales[:, None]).flatten().to(BF16)

    ours = [L(dequantise, P(out, (b,)), packed, scales, codes) for b in (1024, 4096)]
    return against(f, packed, scales, codes, ours=ours)


@tile.entry
def packed_columns(z: Out, x: Tensor, packed: Tensor, scales: Tensor, BK: Const[int]):
    (i, j), (BM, BN), acc = z.origin, z.shape, tile.zeros(z.shape)
    for k in range(0, x.shape[1], BK):
        words = packed[k : k + BK, j // 8 : j // 8 + BN // 8].load()
        nibbles = (words[:, :, None] >> 4 * tile.iota(8, tile.i32) & 15).reshape(BK, BN)
        acc += x[i : i + BM, k : k + BK] @ (
            (nibbles - 8).astype(x.dtype) * scales[k // 128, j : j + BN]
        )
    z.store(acc)


def case_w4a16_packed_columns(small, device):
    m, k, n = (5, 256, 128) if small else (16, 4096, 14336)
    x, scales = (
        randn(device, m, k, dtype=torch.float16),
        randn(device, k // 128, n, dtype=torch.float16) / 64,
    )
    packed = torch.randint(-(2**31), 2**31, (k, n // 8), device=device, dtype=torch.int32)
    nibbles = (packed[:, :, None] >> torch.arange(0, 32, 4, device=device) & 15).flatten(1)
    w, z = (nibbles - 8) * scales.repeat_interleave(128, 0), x.new_empty(m, n)
    ours = [L(packed_columns, P(z, (16, bn)), x, packed, scales, 128) for bn in (32, 64)]
    return against(torch.mm, x, w, ours=ours)
