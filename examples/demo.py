"""Compiles a few kernels, runs them, checks them against NumPy, and shows their IR and PTX."""

import sys

import numpy as np
from tiledsl.kernels.elementwise import add
from tiledsl.kernels.normalization import softmax
from tiledsl.kernels.products import gemm

import tiledsl as tile


def check(name, result, expected, tolerance):
    error = np.abs(result.astype(np.float64) - expected).max() / np.abs(expected).max()
    print(f"  {name:<32} error {error:.1e}  {'ok' if error <= tolerance else 'WRONG'}")
    return error <= tolerance


def show(title, lines):
    print(f"\n--- {title} ---")
    print("\n".join(line if len(line) <= 110 else line[:107] + "..." for line in lines))


def main():
    print(f"Running on the `{tile.device.name()}` device")
    random = np.random.default_rng(0)
    x, y = random.standard_normal((2, 100_003), dtype=np.float32)
    rows = random.standard_normal((50, 700), dtype=np.float32)
    a, b = (random.standard_normal(s).astype(np.float16) for s in ((300, 200), (200, 520)))

    total = add(tile.partition(np.empty_like(x), (1024,)), x, y)
    weights = softmax(tile.partition(np.empty_like(rows), (1, 768)), rows)
    product = gemm(tile.partition(np.empty((300, 520), np.float16), (128, 256)), a, b)
    e = np.exp(rows.astype(np.float64))
    results = [
        check("add, 100003 values", total, x + y, 0),
        check("softmax, 50 rows of 700", weights, e / e.sum(axis=1, keepdims=True), 1e-5),
        check("gemm, 300x520x200 in f16", product, a.astype(np.float64) @ b, 1e-3),
    ]

    vector, matrix = tile.spec(1 << 20, tile.f32), tile.spec((4096, 4096), tile.bf16)
    small = add.compile(tile.partition(vector, (512,)), vector, vector, target="sm_90a")
    show("add: source", small.source.splitlines())
    show("add: tile IR", small.ir.splitlines())
    show("add: PTX for an H100", small.ptx.expandtabs(2).splitlines())
    large = gemm.compile(tile.partition(matrix, (128, 256)), matrix, matrix, target="sm_90a")
    show("gemm: source", large.source.splitlines())
    firsts = {}
    for line in large.ptx.splitlines():
        if any(word in line for word in ("wgmma", "cp.async.bulk", "mbarrier.arrive", "stmatrix")):
            firsts.setdefault(next(w for w in line.split() if "." in w), line.strip())
    show("gemm: the TMA and tensor-core instructions derived from it", firsts.values())
    print(f"\n{sum(results)} of {len(results)} kernels agree with NumPy")
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
