"""explain() names each fast path that a product misses, with its line."""

import pytest
from support.catalogue import bf16, compiled, f32

import tiledsl as tile
from tiledsl.inspection.resources import remarks
from tiledsl.kernels import products

SQUARE = bf16(512, 512)


def gemm(x=SQUARE, y=SQUARE, z=SQUARE, piece=(128, 128), depth=64, **options):
    return products.gemm.options(**options).compile(z.partition(piece), x, y, depth)


@tile.entry
def awkward(z: tile.Out, x: tile.Tensor, chain: tile.Tensor):
    xs, acc, k = x.partition((64, 64)), tile.zeros((64, 64)), 0
    for _ in range(8):
        kept = tile.iota(64) % 3 < k
        left = tile.where(kept, xs.load((0, k), pad=0), 0)
        acc = tile.mma(left, xs.load((k, 0), pad=0), acc)
        k = chain[k].fill(0)
    z.store(acc)


@tile.entry
def doubled(z: tile.Out, x: tile.Tensor):
    xs, acc = x.partition((64, 64)), tile.zeros((64, 64))
    for k in range(xs.count[1]):
        acc = tile.mma(2 * xs.load((0, k), pad=0), xs.load((k, 0), pad=0), acc)
    z.store(acc)


def awkward_on(target):
    chain = tile.spec(8, tile.i64)
    return awkward.compile(SQUARE.partition((64, 64)), SQUARE, chain, target=target)


FP8 = tile.spec((512, 512), tile.f8e4m3)
MISSES = {
    "true f32": lambda: gemm(f32(512, 512), f32(512, 512), piece=(32, 32), depth=8),
    "no 4x4x4 product": lambda: gemm(piece=(4, 4), depth=4),
    "has 16 rows": lambda: gemm(piece=(16, 64)),
    "num_warps is 2": lambda: gemm(piece=(64, 64), num_warps=2),
    "not aligned to 4 bytes": lambda: gemm(bf16(512, 64), bf16(64, 511), bf16(512, 511)),
    "not aligned to 16 bytes": lambda: gemm(bf16(512, 510), bf16(510, 512)),
    "padded to 32": lambda: gemm(depth=24),
    "transpose only 16-bit": lambda: gemm(FP8, FP8),
    "only 16-bit elements": lambda: gemm(z=f32(512, 512)),
    "only 1 of them fit": lambda: gemm(depth=256),
    "depends on a carried value": lambda: awkward_on("sm_80"),
    "not a comparison of sums": lambda: awkward_on("sm_80"),
    "no other product": lambda: doubled.compile(SQUARE.partition((64, 64)), SQUARE),
}


@pytest.mark.parametrize("reason", MISSES)
def test_a_missed_path_is_explained_at_its_line(reason):
    found = [remark for remark in remarks(MISSES[reason]()._compilation) if reason in remark.reason]
    assert found and all(remark.location.line and remark.remedy for remark in found)


@pytest.mark.parametrize("name", ["gemm", "gemm_ragged", "attention"])
def test_the_benchmarked_products_miss_nothing(name):
    assert not remarks(compiled(name)._compilation)
