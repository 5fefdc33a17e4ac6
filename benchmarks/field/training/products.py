"""Products: fused with a loss, scaled by blocks, and small."""

import functools
import math

import torch
import torch.nn.functional as F
from harness import Case, compiled

import tiledsl as tile
from tiledsl import Const, Out, Tensor, block_id, f32
from tiledsl import partition as part

from . import BF, FP8, configs, empty, randn


@tile.entry
def linear_lse(
    lse: Out, picked: Out, x: Tensor, w: Tensor, target: Tensor, BV: Const[int], BK: Const[int]
):
    BM = lse.shape[0]
    i, split = block_id(0), block_id(1)
    xs, ws = x.partition((BM, BK)), w.partition((BV, BK))
    labels = target.partition((BM,)).load((i,))[:, None]
    per = tile.cdiv(ws.count[0], tile.num_blocks(1))
    top, total, hit = tile.full((BM, 1), -math.inf, f32), tile.zeros((BM, 1)), tile.zeros((BM, 1))
    for j in range(split * per, min((split + 1) * per, ws.count[0])):
        z = tile.zeros((BM, BV))
        for k in range(xs.count[1]):
            z = tile.mma(xs.load((i, k)), ws.load((j, k)).T, z)
        new = tile.maximum(top, tile.max(z, 1, keepdims=True))
        total = total * tile.exp(top - new) + tile.sum(tile.exp(z - new), 1, keepdims=True)
        hit += tile.sum(tile.where(j * BV + tile.iota(BV) == labels, z, 0), 1, keepdims=True)
        top = new
    lse.store(top + tile.log(total))
    picked.store(hit)


@tile.entry
def merge_lse(loss: Out, lse: Tensor, picked: Tensor, S: Const[int]):
    shape = (loss.shape[0], S)
    parts = lse.partition(shape).load((block_id(0), 0))
    top = tile.max(parts, 1)
    total = tile.sum(tile.exp(parts - top[:, None]), 1)
    loss.store(top + tile.log(total) - tile.sum(picked.partition(shape).load((block_id(0), 0)), 1))


def case_linear_cross_entropy(small, device):
    N, H, V, S = (70, 72, 600, 2) if small else (4096, 2048, 32000, 4)
    x, w = randn(device, N, H), randn(device, V, H, scale=2 * H**-0.5)
    t = torch.randint(V, (N,), device=device)
    lse, picked, loss = (empty(device, *s, dtype=torch.float32) for s in ((N, S), (N, S), (N,)))

    def ours(BM, BV, BK):
        linear_lse(part(lse, (BM, 1)), part(picked, (BM, 1)), x, w, t, BV, BK)
        return merge_lse(part(loss, (128,)), lse, picked, S)

    def plain(x, w, t):
        return F.cross_entropy((x @ w.T).float(), t, reduction="none")

    def liger():
        from liger_kernel.ops.fused_linear_cross_entropy import (
            fused_linear_cross_entropy_forward as f,
        )

        return f(x, w, t, reduction="none")[0]

    def cce():
        from cut_cross_entropy import linear_cross_entropy

        return linear_cross_entropy(x, w, t, reduction="none")

    peers = {
        "eager": lambda: F.cross_entropy(x @ w.T, t, reduction="none"),
        "compile": compiled(plain, x, w, t),
    }
    return Case(
        configs(ours, (128, 256, 64), (128, 128, 64)),
        lambda: plain(x, w, t),
        {**peers, "liger": liger, "cce": cce},
        5e-3,
    )


@tile.entry
def blockscaled_gemm(z: Out, a: Tensor, sa: Tensor, b: Tensor, sb: Tensor):
    BM, BN = z.shape
    i, j = block_id(0), block_id(1)
    xs, ws, scales = a.partition((BM, 128)), b.partition((BN, 128)), sa.partition((BM, 1))
    acc = tile.zeros((BM, BN))
    for k in range(xs.count[1]):
        acc += (xs.load((i, k)) @ ws.load((j, k)).T) * (scales.load((i, k)) * sb[j * BN // 128, k])
    z.store(acc)


def case_fp8_blockscaled_gemm(small, device):
    M, N, K = (70, 256, 256) if small else (4096, 4096, 7168)
    a, b, z = randn(device, M, K, dtype=FP8), randn(device, N, K, dtype=FP8), empty(device, M, N)
    sa = (torch.rand(K // 128, M, device=device) + 0.5).T  # M-major, as cuBLAS and DeepGEMM want
    sb = torch.rand(N // 128, K // 128, device=device) + 0.5

    def want():
        return (a.float() * sa.repeat_interleave(128, 1)) @ (
            b.float() * sb.repeat_interleave(128, 0).repeat_interleave(128, 1)
        ).T

    @functools.cache
    def triton_kernel():
        import triton
        import triton.language as tl

        globals()["tl"] = tl

        @triton.jit
        def kernel(
            Z, A, SA, B, SB, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr
        ):
            rows, columns = (
                tl.program_id(0) * BM + tl.arange(0, BM),
                tl.program_id(1) * 128 + tl.arange(0, 128),
            )
            depth, acc = tl.arange(0, 128), tl.zeros((BM, 128), tl.float32)
            for k in range(K // 128):
                x = tl.load(A + rows[:, None] * K + k * 128 + depth[None, :])
                w = tl.load(B + columns[None, :] * K + k * 128 + depth[:, None])
                s = tl.load(SA + k * M + rows) * tl.load(SB + tl.program_id(1) * (K // 128) + k)
                acc += tl.dot(x, w) * s[:, None]
            tl.store(Z + rows[:, None] * N + columns[None, :], acc.to(tl.bfloat16))

        return kernel

    def in_triton(BM, warps, stages, z=torch.empty_like(z)):
        triton_kernel()[M // BM, N // 128](
            z, a, sa, b, sb, M, N, K, BM, num_warps=warps, num_stages=stages
        )
        return z

    ours = configs(
        lambda *s: blockscaled_gemm(part(z, s), a, sa, b, sb), (128, 128), (64, 128), (256, 128)
    )
    peers = {
        "cublas": lambda: torch._scaled_mm(a, b.T, sa, sb.T, out_dtype=BF),
        "triton": configs(in_triton, (64, 4, 4), (128, 8, 3), (128, 8, 4)),
    }
    return Case(ours, want, peers)


@tile.entry
def small_bmm(z: Out, a: Tensor, b: Tensor, K: Const[int]):
    G, M, N = z.shape
    z.store(
        a.partition((G, M, K)).load((block_id(0), 0, 0))
        @ b.partition((G, K, N)).load((block_id(0), 0, 0))
    )


def case_small_bmm(small, device):
    G, M, K, N = (5, 24, 40, 16) if small else (16384, 64, 64, 64)
    a, b, z = randn(device, G, M, K), randn(device, G, K, N), empty(device, G, M, N)
    ours = configs(lambda g: small_bmm(part(z, (g, M, N)), a, b, K), (1,), (2,), (4,))
    return Case(ours, lambda: torch.bmm(a, b), {"eager": lambda: torch.bmm(a, b)})
