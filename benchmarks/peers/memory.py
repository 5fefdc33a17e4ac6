"""Triton versions of the memory-bound kernels. Each function gives one launch for each tuning."""

import functools

import torch
import triton
import triton.language as tl

LONGEST_HELD_ROW = 65536


@triton.jit
def _add(out, x, y, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < n
    tl.store(out + offsets, tl.load(x + offsets, inside) + tl.load(y + offsets, inside), inside)


@triton.jit
def _swiglu(out, gate, up, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < n
    g = tl.load(gate + offsets, inside).to(tl.float32)
    tl.store(out + offsets, g * tl.sigmoid(g) * tl.load(up + offsets, inside), inside)


def _by_positions(kernel, out, *inputs):
    n = out.numel()
    return [
        functools.partial(kernel[(triton.cdiv(n, size),)], out, *inputs, n, size, num_warps=warps)
        for size, warps in ((512, 4), (1024, 4), (1024, 8), (4096, 8))
    ]


add = functools.partial(_by_positions, _add)
swiglu = functools.partial(_by_positions, _swiglu)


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
def _partial_sums(out, x, n, TRIPS: tl.constexpr, BLOCK: tl.constexpr):
    sums = tl.zeros((BLOCK,), tl.float32)
    for trip in range(TRIPS):
        offsets = (tl.program_id(0) * TRIPS + trip) * BLOCK + tl.arange(0, BLOCK)
        sums += tl.load(x + offsets, offsets < n, 0)
    tl.store(out + tl.program_id(0), tl.sum(sums))


def total(out, x):
    def launch(partials, trips, size):
        _partial_sums[(len(partials),)](partials, x, len(x), trips, size, num_warps=8)
        _partial_sums[(1,)](out, partials, len(partials), 1, triton.next_power_of_2(len(partials)))

    def tuning(trips, size):
        partials = torch.empty(triton.cdiv(len(x), trips * size), device=x.device)
        return functools.partial(launch, partials, trips, size)

    return [tuning(8, 4096), tuning(32, 4096), tuning(16, 8192)]


@triton.jit
def _cumsum(out, x, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * n + columns
    tl.store(out + offsets, tl.cumsum(tl.load(x + offsets, columns < n, 0)), columns < n)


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


@triton.jit
def _online_softmax(out, x, n, BLOCK: tl.constexpr):
    """Reads a row twice, and hopes to find it in the L2 cache the second time."""
    start, top, total = tl.program_id(0) * n, -float("inf"), 0.0
    for first in range(0, n, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        chunk = tl.load(x + start + columns, columns < n, -float("inf")).to(tl.float32)
        higher = tl.maximum(top, tl.max(chunk))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(chunk - higher))
        top = higher
    for first in range(0, n, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        chunk = tl.load(x + start + columns, columns < n, eviction_policy="evict_first")
        tl.store(out + start + columns, tl.exp(chunk.to(tl.float32) - top) / total, columns < n)


def _by_rows(kernel, out, *inputs):
    rows, n = out.shape
    size = triton.next_power_of_2(n)
    choices = {min(max(size // per_warp, 1), 32) for per_warp in (256, 512, 1024, 2048)}
    return [
        functools.partial(kernel[(rows,)], out, *inputs, n, size, num_warps=warps)
        for warps in sorted(choices)
    ]


cumsum = functools.partial(_by_rows, _cumsum)
residual_rmsnorm = functools.partial(_by_rows, _residual_rmsnorm)


def softmax(out, x):
    rows, n = out.shape
    held = _by_rows(_softmax, out, x) if n <= LONGEST_HELD_ROW else []
    return held + [
        functools.partial(_online_softmax[(rows,)], out, x, n, size, num_warps=warps)
        for size, warps in ((4096, 16), (8192, 16), (8192, 32), (16384, 32), (32768, 32))
        if n >= 32768
    ]
