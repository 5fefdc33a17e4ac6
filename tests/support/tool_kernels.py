"""Kernels for the tests of `explain()`, the explorer and the command. Tests find lines by text."""

from pathlib import Path

import tiledsl as tile


def line_of(text):
    lines = Path(__file__).read_text(encoding="utf-8").splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if text in line)
    return number


@tile.entry
def scale(out: tile.Out, x: tile.Tensor, factor: float = 2.0):
    loaded = x.load_like(out)  # </script><img src=x onerror="document.title='run'"> & é $data
    scaled = loaded * factor
    out.store(scaled)


@tile.entry
def gemm(z: tile.Out, x: tile.Tensor, y: tile.Tensor, BK: tile.Const[int] = 64):
    xs, ys = x.partition((z.shape[0], BK)), y.partition((BK, z.shape[1]))
    acc = tile.zeros(z.shape, tile.f32)
    for k in range(xs.count[1]):
        left = xs.load((tile.block_id(0), k))
        right = ys.load((k, tile.block_id(1)))
        acc = tile.mma(left, right, acc)
    z.store(acc)


def row_sums(rows):
    return tile.sum(rows, axis=1, keepdims=True)


@tile.entry
def symmetrise(out: tile.Out, x: tile.Tensor, trips: int):
    square = x.load_like(out)
    for _ in range(trips):
        square = square + square.T
    out.store(square / row_sums(square))


@tile.entry
def window(out: tile.Out, x: tile.Tensor, n: int, start: tile.Const[object]):
    j = start(n, tile.block_id(1))
    out.store(x[0 : out.shape[0], j : j + out.shape[1]].load())


@tile.entry
def running_totals(out: tile.Out, x: tile.Tensor):
    chunks, total = x.partition(out.shape), tile.zeros(out.shape)
    for k in range(chunks.count[1]):
        chunk = chunks.load((tile.block_id(0), k), pad=0)
        total = tile.cumsum(total + chunk, axis=1)
    out.store(total)


@tile.entry
def count(totals: tile.Mut, keys: tile.Tensor):
    totals.atomic_add((keys.partition((32,)).load((tile.block_id(0),)),), 1)


@tile.entry
def fill(pointer: tile.Pointer[tile.f32], n: int):
    tile.view(pointer, (n,)).partition((128,)).store((tile.block_id(0),), 1.0)


def compile_gemm(dtype=tile.bf16, target="sm_90a", **options):
    matrix = tile.spec((1024, 1024), dtype)
    return gemm.options(**options).compile(
        matrix.partition((128, 128)), matrix, matrix, target=target
    )
