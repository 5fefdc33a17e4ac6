"""The kernels that tests/deployment/samples/ was made from. None of them calls libdevice."""

import numpy as np

import tiledsl as tile


@tile.entry
def axpy(z: tile.Out, x: tile.Tensor, y: tile.Tensor | None = None, *, a: tile.f32 = 2.0):
    assert x.shape[0] == z.array_shape[0], f"x has {x.shape[0]} elements"
    t = a * x.load_like(z)
    z.store(t if y is None else t + y.load_like(z))


@tile.entry
def gemm(z: tile.Out, x: tile.Tensor, y: tile.Tensor, BK: tile.Const[int] = 64):
    BM, BN = z.shape
    xs, ys = x.partition((BM, BK)), y.partition((BK, BN))
    acc = tile.zeros((BM, BN), tile.f32)
    for k in range(xs.count[1]):
        acc = tile.mma(xs.load((tile.block_id(0), k)), ys.load((k, tile.block_id(1))), acc)
    z.store(acc)


@tile.entry
def window(z: tile.Out, x: tile.Tensor, y: tile.Tensor, start: int):
    left, right = (each[start : start + 20].partition((32,)).load((0,)) for each in (x, y))
    z.store((left + right).fill(-1))


@tile.entry
def tally(total: tile.Pointer[tile.i32], step: int, label: tile.Const[str]):
    tile.view(total, (1,)).atomic_add((0,), step)
    if tile.block_id(0) + tile.block_id(1) == 0:
        print(f"{label} {step:03d} {tile.iota(3)}")


@tile.entry
def gram(z: tile.Out, x: tile.Tensor, stop: int):
    xs, acc = x[:stop].partition((32, 64)), tile.zeros((64, 64))
    for k in range(xs.count[0]):
        rows = xs.load((k, 0), pad=0)
        acc = tile.mma(rows.T, rows, acc)
    z.store(acc)


@tile.entry
def rounded_product(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
    xs, ys, acc = x.partition((64, 32)), y.partition((64, 32)), tile.zeros((64, 64))
    for k in range(xs.count[1]):
        acc = tile.mma(xs.load((0, k)).astype(tile.tf32), ys.load((0, k)).astype(tile.tf32).T, acc)
    z.store(acc)


@tile.entry
def below_peak(z: tile.Out, x: tile.Tensor):
    row = x.load_like(z)
    z.store(row - tile.max(row, axis=1, keepdims=True))


def variants():
    """What export_v1.tiledsl holds."""
    even, odd, short = (tile.spec(size, tile.f32) for size in (1024, 41, 32))
    strided, square = np.zeros(2002, np.float32)[::2], tile.spec((128, 128), tile.f16)
    calls = [
        (axpy, "sm_80", even.partition((512,)), even),
        (axpy, "sm_80", tile.partition(strided.copy(), (512,)), strided, strided),
        (gemm, "sm_90a", square.partition((64, 64)), square, square),
        (gemm, "sm_80", square.partition((64, 64)), square, square),
        (window, "sm_80", short.partition((32,)), odd, odd, 21),
        (tally[2, 3], "sm_80", tile.spec(1, tile.i32), 1, "step"),
    ]
    return [
        kernel.options(line_info=False).compile(*arguments, target=target)
        for kernel, target, *arguments in calls
    ]


def hopper_variants():
    """What export_v1_hopper.tiledsl holds: TMA that multicasts, cuts and rounds, and a cluster."""
    x, y, z = (tile.spec(shape, tile.f16) for shape in ((190, 168), (168, 200), (190, 200)))
    square, rows = tile.spec((64, 64), tile.f32), tile.spec((2, 16401), tile.f32)
    calls = [
        (gemm, z.partition((64, 128)), x, y),
        (gram, square.partition((64, 64)), tile.spec((100, 64), tile.f16), 77),
        (rounded_product, square.partition((64, 64)), square, square),
        (below_peak, rows.partition((1, 16401)), rows),
    ]
    return [
        kernel.options(line_info=False).compile(*arguments, target="sm_90a")
        for kernel, *arguments in calls
    ]


CANDIDATES = {"z": [(16, 16), (64, 128)], "BK": [16, 64], "stages": [None, 2]}


@tile.entry(line_info=False, stages=2)
def relu_gemm(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
    xs, ys = x.partition((z.shape[0], 32)), y.partition((32, z.shape[1]))
    acc = tile.zeros(z.shape)
    for k in range(xs.count[1]):
        left = tile.maximum(xs.load((tile.block_id(0), k)), 0)
        acc = tile.mma(left, ys.load((k, tile.block_id(1))), acc)
    z.store(acc)


@tile.entry(line_info=False)
def peaks(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
    product = x.partition((64, 64)).load((tile.block_id(0), 0)) @ y.partition((64, 64)).load((0, 0))
    z.store(product - tile.max(product))


@tile.entry(line_info=False)
def relay(z: tile.Out, q: tile.Tensor, k: tile.Tensor, v: tile.Tensor):
    queries = q.partition((64, 32)).load((tile.block_id(0), 0)).astype(tile.f16)
    ks, vs, acc = k.partition((64, 32)), v.partition((64, 64)), tile.zeros((64, 64))
    for j in range(ks.count[0]):
        scores = queries @ ks.load((j, 0)).T
        acc = tile.mma(scores.astype(tile.f16), vs.load((j, 0)), acc)
    z.store(acc)


@tile.entry
def column_sums(total: tile.Sum, x: tile.Tensor):
    total[:128].add(x.partition((8, 128)).load((tile.block_id(0), 0)).sum(axis=0))
