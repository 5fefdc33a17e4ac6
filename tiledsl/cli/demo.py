"""`tiledsl demo`: runs a few kernels, checks them against NumPy, and shows what they become."""

import argparse
from typing import Any

import numpy as np

import tiledsl as tile

from ..inspection.ptx import without_line_info
from .terminal import print_code


@tile.entry
def add(z: tile.Out, x: tile.Tensor, y: tile.Tensor) -> None:
    z.store(x.load_like(z) + y.load_like(z))


@tile.entry
def softmax(out: tile.Out, x: tile.Tensor) -> None:
    row = x.load_like(out)
    e = tile.exp(row - tile.max(row, axis=1, keepdims=True))
    out.store(e / tile.sum(e, axis=1, keepdims=True))


@tile.entry
def gemm(z: tile.Out, x: tile.Tensor, y: tile.Tensor) -> None:
    BM, BN = z.shape
    xs, ys = x.partition((BM, 64)), y.partition((64, BN))
    acc = tile.zeros((BM, BN), tile.f32)
    for k in range(xs.count[1]):
        left = xs.load((tile.block_id(0), k))
        right = ys.load((k, tile.block_id(1)))
        acc = tile.mma(left, right, acc)
    z.store(acc)


def _agrees(name: str, result: Any, expected: Any, tolerance: float) -> bool:
    error = np.abs(result.astype(np.float64) - expected).max() / np.abs(expected).max()
    print(f"  {name:<28} error {error:.1e}  {'ok' if error <= tolerance else 'WRONG'}")
    return bool(error <= tolerance)


def _show(title: str, text: str, language: str) -> None:
    print(f"\n--- {title} ---")
    print_code(text.expandtabs(2), language)


def demo_command(_: argparse.Namespace) -> int:
    vector, matrix = tile.spec(1 << 20, tile.f32), tile.spec((4096, 4096), tile.bf16)
    small = add.compile(vector.partition((512,)), vector, vector, target="sm_90a")
    _show("add: source", small.source, "python")
    _show("add: tile IR", small.ir, "ir")
    _show("add: PTX for an H100", without_line_info(small.ptx), "ptx")
    large = gemm.compile(matrix.partition((128, 256)), matrix, matrix, target="sm_90a")
    _show("gemm: source", large.source, "python")
    _show("gemm: explain()", large.explain(), "report")

    print(f"\n--- running on the `{tile.device.name()}` device ---")
    random = np.random.default_rng(0)
    x, y = random.standard_normal((2, 100_003), dtype=np.float32)
    rows = random.standard_normal((50, 700), dtype=np.float32)
    a, b = (random.standard_normal(s).astype(np.float16) for s in ((300, 200), (200, 520)))
    total = add(tile.partition(np.empty_like(x), (1024,)), x, y)
    weights = softmax(tile.partition(np.empty_like(rows), (1, 768)), rows)
    product = gemm(tile.partition(np.empty((300, 520), np.float16), (128, 256)), a, b)
    e = np.exp(rows.astype(np.float64))
    results = [
        _agrees("add, 100003 values", total, x + y, 0),
        _agrees("softmax, 50 rows of 700", weights, e / e.sum(axis=1, keepdims=True), 1e-5),
        _agrees("gemm, 300x520x200 in f16", product, a.astype(np.float64) @ b, 1e-3),
    ]
    print(f"{sum(results)} of {len(results)} kernels agree with NumPy")
    return 0 if all(results) else 1
