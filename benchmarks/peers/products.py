"""Triton versions of the kernels of products. Each function gives a launch for each tuning."""

import functools
import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def _gemm(
    out, x, y, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, FLIP: tl.constexpr
):
    down, across = tl.cdiv(m, BM), tl.cdiv(n, BN)
    for block in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        i, j = tl.swizzle2d(block // across, block % across, down, across, 8)
        acc = tl.zeros((BM, BN), tl.float32)
        for step in range(tl.cdiv(k, BK)):
            right = y.load([j * BN, step * BK]).T if FLIP else y.load([step * BK, j * BN])
            acc = tl.dot(x.load([i * BM, step * BK]), right, acc)
        out.store([i * BM, j * BN], acc.to(out.dtype))


def gemm(out, x, y):
    """Persistent, with TMA loads and stores."""
    processors = torch.cuda.get_device_properties(0).multi_processor_count
    flip, depth = y.stride(0) == 1, 128 // x.element_size()

    def launch(bm, bn, bk, warps, stages):
        blocks = triton.cdiv(out.shape[0], bm) * triton.cdiv(out.shape[1], bn)
        boxes = (out, [bm, bn]), (x, [bm, bk]), (y.T, [bn, bk]) if flip else (y, [bk, bn])
        arguments = *(TensorDescriptor.from_tensor(*box) for box in boxes), *out.shape, x.shape[1]
        kernel, options = _gemm[(min(blocks, processors),)], {"num_warps": warps}
        return functools.partial(kernel, *arguments, bm, bn, bk, flip, **options, num_stages=stages)

    if out.shape[0] < 64:
        return [launch(16, 128, 128, 4, 4), launch(64, 128, 128, 4, 4)]
    tunings = (128, 256, 8, 3), (256, 128, 8, 3), (128, 128, 4, 4)
    return [launch(bm, bn, depth, warps, stages) for bm, bn, warps, stages in tunings]


@triton.jit
def _attend(m, l, acc, tq, k, v, base, start, stop, c, rows, BN: tl.constexpr, MASK: tl.constexpr):
    for first in range(start, stop, BN):
        s = tl.dot(tq, k.load([base + first, 0]).T)
        if MASK:
            s = tl.where(first + tl.arange(0, BN)[None, :] <= rows[:, None], s, -float("inf"))
        top = tl.maximum(m, tl.max(s, 1) * c)
        p, alpha = tl.exp2(s * c - top[:, None]), tl.exp2(m - top)
        l, m = l * alpha + tl.sum(p, 1), top
        acc = tl.dot(p.to(tq.dtype), v.load([base + first, 0]), acc * alpha[:, None])
    return m, l, acc


@triton.jit
def _attention(
    out, q, k, v, n, c, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr, CAUSAL: tl.constexpr
):
    base, first = tl.program_id(1) * n, (tl.num_programs(0) - 1 - tl.program_id(0)) * BM
    tq, rows = q.load([base + first, 0]), first + tl.arange(0, BM)
    m, l = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    acc, stop = tl.zeros((BM, D), tl.float32), first if CAUSAL else n
    m, l, acc = _attend(m, l, acc, tq, k, v, base, 0, stop, c, rows, BN, False)
    if CAUSAL:
        m, l, acc = _attend(m, l, acc, tq, k, v, base, first, first + BM, c, rows, BN, True)
    out.store([base + first, 0], (acc / l[:, None]).to(tq.dtype))


def attention(out, q, k, v, causal):
    """With TMA, for lengths that the tiles divide."""
    batch, heads, length, depth = q.shape

    def launch(bm, bn, warps, stages):
        arrays = [
            TensorDescriptor.from_tensor(x.view(-1, depth), [rows, depth])
            for x, rows in ((out, bm), (q, bm), (k, bn), (v, bn))
        ]
        arguments = *arrays, length, depth**-0.5 * math.log2(math.e), bm, bn, depth, causal
        kernel = _attention[length // bm, batch * heads]
        return functools.partial(kernel, *arguments, num_warps=warps, num_stages=stages)

    tunings = (128, 128, 8, 3), (128, 64, 8, 3), (128, 64, 4, 3), (64, 64, 4, 3), (128, 128, 8, 2)
    return [launch(*tuning) for tuning in tunings]
