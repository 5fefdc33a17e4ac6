"""Choosing experts and tokens from logits."""

import torch
import triton
import triton.language as tl
from harness import Case, cdiv, compiled

import tiledsl as tile

from . import F32, I32, rnd


@tile.entry
def router(weights: tile.Out, ids: tile.Out, logits: tile.Tensor, E: tile.Const[int]):
    BM, TOPK = weights.shape
    top, where = tile.topk(logits.partition((BM, E)).load((tile.block_id(0), 0)), TOPK)
    e = tile.exp(top - top[:, :1])
    weights.store(e / tile.sum(e, 1, keepdims=True))
    ids.store(where)


@triton.jit
def t_router(weights, ids, logits, T, E: tl.constexpr, TOPK: tl.constexpr, BM: tl.constexpr):
    r, e, j = (
        (tl.program_id(0) * BM + tl.arange(0, BM))[:, None],
        tl.arange(0, E)[None, :],
        tl.arange(0, TOPK)[None, :],
    )
    x = tl.load(logits + r * E + e, mask=r < T, other=0.0)
    top, where = tl.zeros((BM, TOPK), tl.float32), tl.zeros((BM, TOPK), tl.int32)
    for i in tl.static_range(TOPK):
        best = tl.max(x, 1)[:, None]
        at = tl.min(tl.where(x == best, e, E), 1)[:, None]
        top, where, x = (
            tl.where(j == i, best, top),
            tl.where(j == i, at, where),
            tl.where(e == at, -float("inf"), x),
        )
    p = tl.exp(top - tl.max(top, 1)[:, None])
    tl.store(weights + r * TOPK + j, p / tl.sum(p, 1)[:, None], mask=r < T)
    tl.store(ids + r * TOPK + j, where, mask=r < T)


def case_router_top8(small, device):
    T, E = (7, 32) if small else (16384, 256)
    logits = rnd((T, E), F32, device)

    def plain(logits):
        top, where = logits.topk(8)
        return top.softmax(-1), where.int()

    def ours(BM):
        w, i = logits.new_zeros(T, 8), logits.new_zeros((T, 8), dtype=I32)
        return lambda: router(tile.partition(w, (BM, 8)), tile.partition(i, (BM, 8)), logits, E)

    def peer(BM, warps):
        w, i = logits.new_zeros(T, 8), logits.new_zeros((T, 8), dtype=I32)
        return lambda: (
            t_router[(cdiv(T, BM),)](w, i, logits, T, E, 8, BM, num_warps=warps),
            (w, i),
        )[1]

    return Case(
        [ours(4), ours(16), ours(1)],
        lambda: plain(logits),
        {"compile": compiled(plain, logits), "triton": [peer(4, 4), peer(16, 4), peer(1, 1)]},
    )


@tile.entry
def gumbel(
    token: tile.Out,
    logits: tile.Tensor,
    uniform: tile.Tensor,
    temperature: tile.Tensor,
    BV: tile.Const[int],
):
    b = tile.block_id(0)
    xs, us = logits[b].partition((BV,)), uniform[b].partition((BV,))
    best, where = tile.full(BV, -float("inf")), tile.zeros(BV, tile.i32)
    for j in range(xs.count[0]):
        s = (xs.load((j,)) / temperature[b] - tile.log(-tile.log(us.load((j,))))).fill(
            -float("inf")
        )
        where, best = tile.where(s > best, j, where), tile.maximum(best, s)
    lane = tile.argmax(best)
    token.store(where[lane] * BV + lane)


@triton.jit
def t_gumbel(token, logits, uniform, temperature, V, BV: tl.constexpr):
    b, i = tl.program_id(0), tl.arange(0, BV)
    t, best, where = (
        tl.load(temperature + b),
        tl.full((BV,), -float("inf"), tl.float32),
        tl.zeros((BV,), tl.int32),
    )
    for j in range(0, V, BV):
        x = tl.load(logits + b * V + j + i, mask=j + i < V, other=-float("inf"))
        s = x / t - tl.log(-tl.log(tl.load(uniform + b * V + j + i, mask=j + i < V, other=0.5)))
        where, best = tl.where(s > best, j + i, where), tl.maximum(best, s)
    tl.store(token + b, tl.min(tl.where(best == tl.max(best, 0), where, V), 0))


def case_gumbel_sample(small, device):
    B, V = (3, 5000) if small else (256, 128256)
    args = (
        rnd((B, V), F32, device, 3),
        torch.rand(B, V, device=device).clamp_min_(1e-10),
        torch.rand(B, device=device) + 0.5,
    )

    def plain(logits, uniform, temperature):
        return (logits / temperature[:, None] - (-uniform.log()).log()).argmax(-1)

    def ours(BV):
        o = torch.zeros(B, dtype=torch.int64, device=device)
        return lambda: gumbel(tile.partition(o, (1,)), *args, BV)

    def peer(BV, warps):
        o = torch.zeros(B, dtype=torch.int64, device=device)
        return lambda: (t_gumbel[(B,)](o, *args, V, BV, num_warps=warps), o)[1]

    return Case(
        [ours(4096), ours(8192), ours(2048)],
        lambda: plain(*args),
        {
            "compile": compiled(plain, *args),
            "triton": [peer(4096, 16), peer(8192, 16), peer(4096, 8)],
        },
    )
