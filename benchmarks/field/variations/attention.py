"""Attention, over pages and as a textbook spells it."""

import math

import numpy as np
import torch
import torch.nn.functional as F

import tiledsl as tile
from tiledsl import Const, Out, Tensor

from . import BF16, FP8, L, P, against, randn


def attend(q, k, v, state, scale):
    top, total, acc = state
    s = q @ k.T * scale
    new = tile.maximum(top, s.max(axis=1, keepdims=True))
    p, shrink = tile.exp(s - new), tile.exp(top - new)
    return new, total * shrink + p.sum(axis=1, keepdims=True), acc * shrink + p.astype(v.dtype) @ v


def nothing_seen(rows, depth):
    return tile.full((rows, 1), -tile.inf), tile.zeros((rows, 1)), tile.zeros((rows, depth))


@tile.entry
def paged_prefill(o: Out, q: Tensor, k: Tensor, v: Tensor, table: Tensor):
    (b, h, _, _), (_, _, BM, D) = o.origin, o.shape  # k, v: (pages, page size, heads, depth)
    PAGE = tile.static(k.shape[1])
    queries, state = q.load_like(o).reshape(BM, D), nothing_seen(BM, D)
    for n in range(table.shape[1]):
        page = table[b, n]
        keys, values = k[page, :PAGE, h, :D].load(), v[page, :PAGE, h, :D].load()
        state = attend(queries, keys, values, state, D**-0.5)
    o.store((state[2] / state[1]).reshape(o.shape))


@tile.entry
def small_pages(o: Out, q: Tensor, k: Tensor, v: Tensor, table: Tensor, BN: Const[int] = 64):
    (b, h, _, _), (_, _, BM, D) = o.origin, o.shape
    PAGE, depth = tile.static(k.shape[1]), np.arange(D)
    queries, state = q.load_like(o).reshape(BM, D), nothing_seen(BM, D)
    for start in range(0, table.shape[1] * PAGE, BN):
        at = (start + np.arange(BN))[:, None]
        where = table.gather((b, at // PAGE), pad=0), at % PAGE, h, depth
        state = attend(queries, k.gather(where, pad=0), v.gather(where, pad=0), state, D**-0.5)
    o.store((state[2] / state[1]).reshape(o.shape))


@tile.entry
def paged_fp8(o: Out, q: Tensor, k: Tensor, v: Tensor, table: Tensor, scale: float):
    (b, h, _, _), (_, _, G, D) = o.origin, o.shape
    PAGE = tile.static(k.shape[1])
    queries, state = q.load_like(o).reshape(G, D), nothing_seen(G, D)
    for n in range(table.shape[1]):
        page = table[b, n]
        keys = k[page, :PAGE, h, :D].load().astype(q.dtype)
        values = v[page, :PAGE, h, :D].load().astype(q.dtype)
        state = attend(queries, keys, values, state, scale * D**-0.5)
    o.store((state[2] / state[1] * scale).reshape(o.shape))


def _paged(device, B, H, queries, keys, page, D, dtype, stored):
    pages = B * keys // page
    k, v = (randn(device, pages, page, H, D, dtype=dtype).to(stored) for _ in range(2))
    table = torch.randperm(pages, device=device, dtype=torch.int32).view(B, -1)
    q = randn(device, B, H, queries, D, dtype=dtype)

    def f(q, k, v, table):
        k, v = (each.to(q.dtype)[table].flatten(1, 2).transpose(1, 2) for each in (k, v))
        return F.scaled_dot_product_attention(q, k, v)

    return f, (q, k, v, table), torch.empty_like(q)


def case_paged_prefill(small, device):
    sizes = (1, 2, 70, 192, 64, 64) if small else (8, 16, 1024, 4096, 128, 128)
    f, args, o = _paged(device, *sizes, BF16, BF16)
    ours = [L(paged_prefill, P(o, (1, 1, m, o.shape[3])), *args) for m in (128, 64)]
    return against(f, *args, ours=ours)


def case_paged_prefill_small_pages(small, device):
    sizes = (1, 2, 70, 256, 16, 64) if small else (8, 16, 1024, 4096, 16, 128)
    f, args, o = _paged(device, *sizes, BF16, BF16)
    ours = [L(small_pages, P(o, (1, 1, 128, o.shape[3])), *args, BN=n) for n in (64, 128)]
    return against(f, *args, ours=ours)


def case_paged_fp8_decode(small, device):
    sizes = (1, 2, 8, 192, 64, 64) if small else (64, 8, 8, 4096, 64, 128)
    f, args, o = _paged(device, *sizes, torch.float16, FP8)
    ours = [L(paged_fp8, P(o, (1, 1, m, o.shape[3])), *args, 1.0) for m in (16, 8)]
    return against(f, *args, ours=ours)


@tile.entry
def textbook_attention(out: Out, q: Tensor, k: Tensor, v: Tensor):  # (heads, tokens, depth)
    (h, i, _), (_, M, D) = out.origin, out.shape
    tq, acc = q[h, i : i + M, :D].load(pad=0), tile.zeros((M, D))
    top, total = tile.full((M, 1), -np.inf, tile.f32), tile.zeros((M, 1))
    for j in range(0, k.shape[1], 128):
        scores = tq @ k[h, j : j + 128, :D].load().T / math.sqrt(D)
        new_top = tile.maximum(top, scores.max(axis=1, keepdims=True))
        p, fading = tile.exp(scores - new_top), tile.exp(top - new_top)
        top, total = new_top, total * fading + p.sum(axis=1, keepdims=True)
        acc = acc * fading + p.astype(v.dtype) @ v[h, j : j + 128, :D].load(pad=0)
    out.store((acc / total)[None])


def case_divided_attention(small, device):
    q, k, v = randn(device, 3, *((2, 130, 128) if small else (32, 4096, 128)), dtype=BF16)
    ours = L(textbook_attention, P(torch.empty_like(q), (1, 128, 128)), q, k, v)
    f = lambda *inputs: F.scaled_dot_product_attention(*(each[None] for each in inputs))
    return against(f, q, k, v, ours=ours)
