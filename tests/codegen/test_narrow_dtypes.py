"""tf32, fp8 and 8-bit integers: casts and products. Batched products, and inline PTX."""

import operator

import ml_dtypes
import numpy as np
import pytest
from support import apply, assert_equal, poison, whole, wide
from tiledsl.kernels.products import gemm

import tiledsl as tile
from tiledsl.codegen.targets import TARGETS

FP8 = [tile.f8e4m3, tile.f8e5m2]


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_every_fp8_widens_exactly(device, dtype):
    x = np.arange(256, dtype=np.uint8).view(dtype.numpy)
    assert_equal(apply(lambda t: t, x, dtype=tile.f32), x)


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_casts_to_fp8_round_to_even_and_saturate(device, dtype):
    steps = np.unique(wide(np.arange(128, dtype=np.uint8).view(dtype.numpy)))
    steps = steps[np.isfinite(steps)]
    ties, largest = (steps[1:] + steps[:-1]) / 2, float(ml_dtypes.finfo(dtype.numpy).max)
    even = np.where(np.arange(len(ties)) % 2, steps[1:], steps[:-1])
    for source, nudge in (np.float32, 2**-20), (np.float64, 2**-40):
        x = np.r_[ties, ties * (1 + nudge), -ties * (1 - nudge), 1e9, -np.inf, np.nan].astype(
            source
        )
        expected = np.r_[even, steps[1:], -steps[:-1], largest, -largest, np.nan]
        assert_equal(apply(lambda t: t, x, dtype=dtype), expected)


def test_casts_to_tf32_round_to_even(device):
    x = np.array([1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-11 + 2**-20, -np.inf, np.nan], np.float32)
    assert_equal(
        apply(lambda t: t.astype(tile.tf32) * 1, x), [1, 1 + 2**-9, 1 + 2**-10, -np.inf, np.nan]
    )


@tile.entry
def gemm_as(
    z: tile.Out, x: tile.Tensor, y: tile.Tensor, dtype: tile.Const[object], BK: tile.Const[int]
):
    xs, ys = x.partition((z.shape[0], BK)), y.partition((BK, z.shape[1]))
    acc = tile.zeros(z.shape, z.dtype)
    for k in range(xs.count[1]):
        a, b = xs.load((tile.block_id(0), k)), ys.load((k, tile.block_id(1)))
        acc = tile.mma(a.astype(dtype), b.astype(dtype), acc)
    z.store(acc)


@pytest.mark.parametrize("dtype", [*FP8, tile.tf32, tile.i8, tile.u8, tile.f64], ids=str)
@pytest.mark.parametrize(
    ("orders", "tiles"), [("CF", (128, 64, 128)), ("FC", (64, 32, 32)), ("CF", (24, 40, 48))]
)
def test_products(device, dtype, orders, tiles):
    size = 48 if dtype is tile.f64 else 144
    x, y = (np.asarray(whole((size, size), dtype, n), order=o) for n, o in enumerate(orders))
    total = tile.f64 if dtype is tile.f64 else tile.f32 if dtype.is_float else tile.i32
    tiles = (32, 32, 16) if dtype is tile.f64 else tiles
    out = gemm_as(tile.partition(poison((size, size), total), tiles[:2]), x, y, dtype, tiles[2])
    assert_equal(out, wide(x) @ wide(y))


@pytest.mark.parametrize("order", "CF")
def test_factors_are_rounded_to_tf32_however_they_travel(device, order):
    x, expected = np.zeros((2, 64, 32), np.float32)
    x[:6, 0] = 1 + 2**-11, 1 + 3 * 2**-11, -1 - 2**-11 - 2**-20, 2 - 2**-12, 3.4028e38, np.nan
    expected[:7, 0] = 1, 1 + 2**-9, -1 - 2**-10, 2, np.inf, np.nan, np.nan
    x.view(np.uint32)[6, 0] = 0x7F800001  # Cutting this NaN short would give an infinity.
    ones, out = np.ones((32, 64), np.float32, order="F"), poison((64, 64))
    gemm_as(tile.partition(out, (64, 64)), np.asarray(x, order=order), ones, tile.tf32, 32)
    assert_equal(out[:, 0], expected[:, 0])


def test_precise_fp8_products_keep_f32_sums(device):
    x, y = np.ones((2, 64, 64), tile.f8e4m3.numpy)
    x[:, 0] = y[:, 0] = 256
    out = gemm.options(precise=True)(tile.partition(poison((64, 64)), (64, 64)), x, y.T)
    assert_equal(out, np.full((64, 64), 65536 + 63))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("dtype", "name"), [(tile.tf32, "tf32"), (tile.i8, "s8"), (tile.f8e4m3, "e4m3")], ids=str
)
def test_narrow_products_use_the_tensor_cores(dtype, name, target):
    x = tile.spec((1024, 1024), tile.f32 if dtype is tile.tf32 else dtype)
    z = tile.spec((1024, 1024), tile.f32 if dtype.is_float else tile.i32).partition((128, 128))
    compiled = gemm_as.compile(z, x, x, dtype, 32, target=target)
    name = "f16" if name == "e4m3" and target != "sm_90a" else name
    is_used = any("mma" in line and f".{name}.{name}" in line for line in compiled.ptx.splitlines())
    assert is_used == (name != "tf32" or TARGETS[target].has_wide_mma)
    assert (
        not compiled._compilation.assembly.spilled_bytes
        and not compiled._compilation.assembly.serialises_wgmma
    )


@pytest.mark.parametrize("dtype", [tile.f16, tile.f32], ids=str)
@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 64, 32), (3, 32, 16)),
        ((2, 1, 20, 24), (2, 24, 40)),
        ((100, 3, 4), (100, 4, 2)),
        ((2, 40, 64), (64,)),
    ],
    ids=str,
)
def test_batched_products(device, shapes, dtype):
    a, b = whole(shapes[0], dtype), whole(shapes[1], dtype, 1)
    expected = wide(a) @ wide(b)
    assert_equal(apply(operator.matmul, a, b, shape=expected.shape, dtype=tile.f32), expected)


def test_inline_ptx(device):
    def count_and_clamp(t):
        ones = tile.inline_ptx('popc.b32 $0, $1; // 100% "of" #1 $', t, dtype=tile.i32)
        text = "{ .reg .f32 t;\n cvt.rn.f32.s32 t, $1;\n min.f32 $0, t, $2; }"
        return tile.inline_ptx(text, ones, 3.0, dtype=tile.f32)

    x = np.arange(40, dtype=np.int32)
    assert_equal(apply(count_and_clamp, x, dtype=tile.f32), np.minimum(np.bitwise_count(x), 3))


def test_bad_inline_ptx_points_at_its_line():
    @tile.entry
    def kernel(out: tile.Out):
        out.store(tile.inline_ptx("nonsense.f32 $0, $1;", out.load(), dtype=tile.f32))

    with pytest.raises(tile.CompileError, match=r"(?s)test_narrow_dtypes\.py:\d+: ptxas.*nonsense"):
        assert kernel.compile(tile.spec(4, tile.f32).partition((4,))).cubin


@pytest.mark.parametrize("dtype", [tile.f16, tile.bf16], ids=str)
def test_extremes_of_pairs_keep_nans_and_subnormals(device, dtype):
    @tile.entry
    def extremes(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
        a, b = x[:1024].load(), y[:1024].load()
        z.store(tile.stack([tile.minimum(a, b), tile.maximum(a, b)]))

    values = np.array([np.nan, -np.inf, -2, -0.0, 0.0, 2**-24, 3, np.inf]).astype(dtype.numpy)
    x, y = np.tile(values, 128), values.repeat(128)
    found = wide(extremes(tile.partition(poison((2, 1024), dtype), (2, 1024)), x, y))
    assert_equal(found, np.stack([np.minimum(wide(x), wide(y)), np.maximum(wide(x), wide(y))]))
