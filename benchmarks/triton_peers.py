"""Triton versions of the benchmarked kernels. Each function gives one launch for each tuning."""

import functools

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def _add(out, x, y, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < n
    tl.store(out + offsets, tl.load(x + offsets, inside) + tl.load(y + offsets, inside), inside)


def add(out, x, y):
    n = out.numel()
    return [
        functools.partial(_add[(triton.cdiv(n, size),)], out, x, y, n, size, num_warps=warps)
        for size, warps in ((1024, 4), (1024, 8), (4096, 8))
    ]


@triton.jit
def _transpose(out, x, rows, columns, BLOCK: tl.constexpr):
    r = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    c = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = (r[:, None] < rows) & (c[None, :] < columns)
    piece = tl.load(x + c[None, :] * rows + r[:, None], inside)
    tl.store(out + r[:, None] * columns + c[None, :], piece, inside)


def transpose(out, x):
    def launch(size, warps):
        grid = triton.cdiv(out.shape[1], size), triton.cdiv(out.shape[0], size)
        return functools.partial(_transpose[grid], out, x, *out.shape, size, num_warps=warps)

    return [launch(64, 4), launch(64, 8), launch(128, 8)]


@triton.jit
def _softmax(out, x, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * n + columns
    row = tl.load(x + offsets, columns < n, -float("inf")).to(tl.float32)
    e = tl.exp(row - tl.max(row))
    tl.store(out + offsets, e / tl.sum(e), columns < n)


@triton.jit
def _residual_rmsnorm(out, x, residual, weight, eps, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0) * n + columns, columns < n
    h = tl.load(x + offsets, inside, 0).to(tl.float32) + tl.load(residual + offsets, inside, 0)
    scale = tl.rsqrt(tl.sum(h * h) / n + eps)
    tl.store(out + offsets, h * scale * tl.load(weight + columns, inside), inside)


def _by_rows(kernel, out, *inputs):
    rows, n = out.shape
    size = triton.next_power_of_2(n)
    choices = {min(max(size // per_warp, 1), 32) for per_warp in (256, 512, 1024, 2048)}
    return [
        functools.partial(kernel[(rows,)], out, *inputs, n, size, num_warps=warps)
        for warps in sorted(choices)
    ]


softmax = functools.partial(_by_rows, _softmax)
residual_rmsnorm = functools.partial(_by_rows, _residual_rmsnorm)


@triton.jit
def _gemm(out, x, y, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    down, across = tl.cdiv(m, BM), tl.cdiv(n, BN)
    for block in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        i, j = tl.swizzle2d(block // across, block % across, down, across, 8)
        acc = tl.zeros((BM, BN), tl.float32)
        for step in range(tl.cdiv(k, BK)):
            acc = tl.dot(x.load([i * BM, step * BK]), y.load([step * BK, j * BN]), acc)
        out.store([i * BM, j * BN], acc.to(out.dtype))


def gemm(out, x, y):
    """Persistent, with TMA loads and stores."""
    processors = torch.cuda.get_device_properties(0).multi_processor_count

    def launch(bm, bn, bk, warps, stages):
        blocks = triton.cdiv(out.shape[0], bm) * triton.cdiv(out.shape[1], bn)
        boxes = (out, [bm, bn]), (x, [bm, bk]), (y, [bk, bn])
        arguments = *(TensorDescriptor.from_tensor(*box) for box in boxes), *out.shape, x.shape[1]
        kernel = _gemm[(min(blocks, processors),)]
        return functools.partial(kernel, *arguments, bm, bn, bk, num_warps=warps, num_stages=stages)

    if out.shape[0] < 64:
        return [launch(16, 128, 128, 4, 4), launch(64, 128, 128, 4, 4)]
    return [launch(128, 256, 64, 8, 3), launch(256, 128, 64, 8, 3), launch(128, 128, 64, 4, 4)]
