"""The targets sm_100a and sm_120a, in the simulator or on a card that can run their instructions.

TILEDSL_BLACKWELL=all runs the wider set.
"""

import dataclasses
import functools
import itertools
import re

import numpy as np
import pytest
from support import assert_equal, catalogue, library_calls, normal, poison, whole, wide
from support.blackwell import cases

import tiledsl as tile
from tiledsl import kernels as K
from tiledsl.codegen.targets import UNTRIED_TARGETS
from tiledsl.runtime import driver

FP8 = [tile.f8e4m3, tile.f8e5m2]


@pytest.fixture
def use(monkeypatch):
    """Hopper has every instruction that sm_120a uses, and so runs that code under its own name."""

    def choose(target):
        on_gpu = not driver.why_no_gpu()
        capability = "{}{}".format(*driver.context(0).capability) if on_gpu else ""
        if (target, capability) == ("sm_120a", "90"):
            hopper = dataclasses.replace(UNTRIED_TARGETS[target], name="sm_90a", scaled_engines=())
            monkeypatch.setitem(UNTRIED_TARGETS, target := "sm_120a_on_hopper", hopper)
        runs = target.startswith(f"sm_{capability}a") or target.endswith("hopper")
        monkeypatch.setenv("TILEDSL_DEVICE", "cuda" if runs else "sim")
        monkeypatch.setenv("TILEDSL_TARGET", target)
        return 60 if runs else 1  # A card needs more pieces before a block takes a second.

    return choose


def factor(shape, dtype, order="C", seed=0):
    stored = tile.f32 if dtype is tile.tf32 else dtype
    return np.asarray(whole(shape, stored, seed, limit=2), order=order)


@tile.entry
def gemm(
    z: tile.Out,
    x: tile.Tensor,
    y: tile.Tensor,
    trips: int,
    BK: tile.Const[int],
    dtype: tile.Const[tile.DType],
    first: tile.Const[int] = 0,
):
    xs, ys = x.partition((z.shape[0], BK)), y.partition((BK, z.shape[1]))
    acc = tile.full(z.shape, first, tile.f32 if dtype.is_float else tile.i32)
    for k in range(trips):
        left, right = xs.load((tile.block_id(0), k)), ys.load((k, tile.block_id(1)))
        acc = tile.mma(left.astype(dtype), right.astype(dtype), acc)
    z.store(acc)


def multiplied(kernel, dtype, piece, orders, trips, first=0, pieces=5):
    """Checks the result, and gives the code."""
    step = 128 // dtype.itemsize
    x = factor((pieces * piece[0] - 16, 4 * step), dtype, orders[0])
    y = factor((4 * step, piece[1]), dtype, orders[1], 1)
    z = poison((len(x), piece[1]), tile.f32 if dtype.is_float else tile.i32)
    arguments = tile.partition(z, piece), x, y, trips, step, dtype, first
    kernel(*arguments)
    assert_equal(z, wide(x)[:, : trips * step] @ wide(y)[: trips * step] + first)
    return kernel.compile(*arguments)


DTYPES = [tile.f16, tile.bf16, tile.tf32, *FP8, tile.i8, tile.u8]
ORDERS = ["CC", "CF", "FC", "FF"]


@cases(
    "dtype, piece, orders",
    [(tile.bf16, (128, 64), "FC"), (tile.f8e4m3, (64, 32), "CC")],
    list(itertools.product(DTYPES, [(128, 128), (64, 48)], ORDERS)),
)
def test_tcgen05_takes_each_dtype_either_way_round(use, dtype, piece, orders):
    compiled = multiplied(gemm, dtype, piece, orders, 4, pieces=5 * use("sm_100a"))
    assert "tcgen05.mma" in compiled.ptx and "mma.sync" not in compiled.ptx


@cases(
    "piece, warps",
    [((192, 40), None)],
    list(
        itertools.product(
            [(40, 16), (64, 256), (128, 16), (128, 272), (256, 64), (320, 32), (384, 48)],
            [None, 4, 8, 12, 16],
        )
    ),
)
def test_tcgen05_takes_any_shape_and_warps(use, piece, warps):
    use("sm_100a")
    compiled = multiplied(gemm.options(num_warps=warps), tile.f16, piece, "CC", 3, pieces=3)
    assert "tcgen05.mma" in compiled.ptx


@pytest.mark.parametrize(("first", "is_delegated"), [(0, True), (3, False)])
def test_a_loop_of_no_trips_leaves_its_sums_as_they_were(use, first, is_delegated):
    use("sm_100a")
    for trips in (2, 0):
        compiled = multiplied(gemm, tile.f16, (64, 32), "CC", trips, first)
        assert ("issuer()" in compiled.scheduled_ir) == is_delegated


@tile.entry
def mixes_kinds(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
    acc, xs, ys = tile.zeros(z.shape), x.partition((64, 64)), y.partition((64, 64))
    for k in range(xs.count[1]):
        acc = tile.mma(xs.load((0, k)), xs.load((0, k)).T, acc)
        acc = tile.mma(ys.load((0, k)), ys.load((0, k)).T, acc)
    z.store(acc)


def test_products_of_two_kinds_wait_for_each_other(use):
    use("sm_100a")
    x, y = factor((64, 192), tile.f16), factor((64, 192), tile.f8e4m3, seed=1)
    z = mixes_kinds(tile.partition(poison((64, 64)), (64, 64)), x, y)
    assert_equal(z, wide(x) @ wide(x).T + wide(y) @ wide(y).T)


@tile.entry
def three_sums(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
    a, b, c = tile.zeros(z.shape), tile.zeros(z.shape), tile.zeros(z.shape)
    for k in range(x.shape[1] // 16):
        right = y.partition((16, 192)).load((k, 0))
        a = tile.mma(x.partition((64, 16)).load((0, k)), right, a)
        b = tile.mma(x.partition((64, 16)).load((1, k)), right, b)
        c = tile.mma(x.partition((64, 16)).load((2, k)), right, c)
    z.store(a + 2 * b + 4 * c)


def test_sums_that_overflow_tensor_memory_stay_in_registers(use):
    use("sm_100a")
    x, y = factor((192, 32), tile.f16), factor((32, 192), tile.f16, seed=1)
    arguments = tile.partition(poison((64, 192)), (64, 192)), x, y
    expected = np.tensordot([1, 2, 4], (wide(x) @ wide(y)).reshape(3, 64, -1), 1)
    assert_equal(three_sums(*arguments), expected)
    compiled = three_sums.compile(*arguments)
    assert "tcgen05" not in compiled.ptx and "512 columns" in str(compiled.explain())


@cases(
    "dtype, piece, orders",
    [(tile.f8e4m3, (64, 64), "CF")],
    list(itertools.product(DTYPES, [(128, 128), (64, 64), (128, 256)], ORDERS)),
)
def test_tma_feeds_mma_sync(use, dtype, piece, orders):
    compiled = multiplied(gemm, dtype, piece, orders, 4, pieces=5 * use("sm_120a"))
    assert "mma.sync" in compiled.ptx and "wgmma" not in compiled.ptx
    assert "cp.async.bulk.tensor" in compiled.ptx or (dtype.bits != 16 and orders == "FC")
    assert (f".{dtype.name[2:]}.{dtype.name[2:]}" in compiled.ptx) == (dtype in FP8)


@pytest.mark.parametrize("target", UNTRIED_TARGETS)
def test_precise_fp8_is_multiplied_as_f16(target):
    x = tile.spec((256, 256), tile.f8e4m3)
    z = tile.spec((256, 256), tile.f32).partition((64, 32))
    compiled = gemm.options(precise=True).compile(z, x, x, 4, 64, x.dtype, target=target)
    assert "shared<f16" in compiled.scheduled_ir


@cases(
    "target, length, depth, causal",
    [] if driver.why_no_gpu() else [("sm_120a", 200, 64, True)],
    list(itertools.product(UNTRIED_TARGETS, [200, 384], [64, 128], [False, True])),
)
def test_attention_and_its_gradient(use, target, length, depth, causal):
    shape = 1, 1 + use(target), length, depth
    q, k, v, dy = (normal(shape, tile.f16, seed) for seed in range(4))
    y, lse = K.attention(q, k, v, causal, return_lse=True)
    found = y, *K.attention_backward(dy, q, k, v, y, lse, causal)

    q, k, v, dy = map(wide, (q, k, v, dy))
    p = np.exp(q @ k.mT / depth**0.5) * (np.tri(length) if causal else 1)
    p /= p.sum(-1, keepdims=True)
    ds = p * (dy @ v.mT - (dy * (p @ v)).sum(-1, keepdims=True)) / depth**0.5
    for actual, expected in zip(found, (p @ v, ds @ k, ds.mT @ q, p.mT @ dy)):
        np.testing.assert_allclose(wide(actual), expected, atol=4e-3, rtol=2e-3)


@cases("name", ["gemm"], sorted(set(catalogue.CASES) - {"gemm"}))
@pytest.mark.parametrize("target", UNTRIED_TARGETS)
def test_the_catalogue_assembles_without_spills(name, target):
    compiled = catalogue.compiled(name, target)
    assembly = compiled._compilation.assembly
    assert assembly.registers > 0 and assembly.spilled_bytes == 0, assembly.report
    assert str(tile.ir.parse(compiled.scheduled_ir)) == compiled.scheduled_ir


def test_a_gemm_works_on_its_next_piece_during_an_epilogue():
    compiled = catalogue.compiled("gemm", "sm_100a")
    assert "tensor_alloc(slots=2" in compiled.scheduled_ir
    assert "by a warp that runs ahead" in str(compiled.explain())


def product_calls():
    rows, ends = tile.spec((4096, 4096), tile.bf16), tile.spec(9, tile.i32)
    bytes_, pairs = tile.spec((4096, 4096), tile.f8e4m3), tile.spec((4096, 2048), tile.f4e2m1)
    powers, scales = tile.spec((4096, 128), tile.f8e8m0), tile.spec((4096, 256), tile.f8e4m3)
    return {
        "few rows": (K.matmul, tile.spec((16, 4096), tile.bf16), rows),
        "fp8": (K.matmul, bytes_, bytes_),
        "epilogue": (lambda x: K.matmul(x, x, activation="gelu", residual=x), rows),
        "grouped": (K.grouped_matmul, rows, tile.spec((8, 4096, 4096), tile.bf16), ends),
        "gated backward": (K.gated_linear_backward, *[rows] * 6),
        "mxfp8": (K.scaled_matmul, *(bytes_, powers) * 2),
        "mxfp4": (K.scaled_matmul, *(pairs, powers) * 2),
        "nvfp4": (K.scaled_matmul, *(pairs, scales) * 2),
    }


def attention_calls(depth):
    q, tokens = tile.spec((4, 8, 2048, depth), tile.bf16), tile.spec((8192, 8, depth), tile.bf16)
    lse, sums = tile.spec((4, 8, 2048), tile.f32), tile.spec((8192, 8), tile.f32)
    ends, options = tile.spec(9, tile.i32), {"window": 256, "softcap": 30.0}
    calls = {
        "attention": (K.attention, q, q, q),
        "causal": (K.attention, q, q, q, True),
        "options": (functools.partial(K.attention, **options), q, q, q, True),
        "varlen": (K.varlen_attention, *[tokens] * 3, ends, True),
        "backward": (K.attention_backward, *[q] * 5, lse),
        "causal backward": (K.attention_backward, *[q] * 5, lse, True),
        "options backward": (
            functools.partial(K.attention_backward, **options),
            *[q] * 5,
            lse,
            True,
        ),
        "varlen backward": (K.varlen_attention_backward, *[tokens] * 5, sums, ends, True),
    }
    if depth > 128:
        del calls["options backward"]  # docs/blackwell.md gives its spills.
    return {f"{name} {depth}": call for name, call in calls.items()}


LIBRARY = {
    **{name: make() for name, make in library_calls.calls(4096, tile.spec).items()},
    **product_calls(),
    **{name: call for depth in (64, 128, 256) for name, call in attention_calls(depth).items()},
}


_UNIFORM = "sm_100a", "causal backward 64"  # It runs out of uniform registers.


@cases(
    "target, name",
    [_UNIFORM],
    [each for each in itertools.product(UNTRIED_TARGETS, LIBRARY) if each != _UNIFORM],
)
def test_the_library_assembles_without_spills(target, name):
    function, *arguments = LIBRARY[name]
    variants = tile.precompile(function, [tuple(arguments)], target=target)
    assert [each._compilation.assembly.spilled_bytes for each in variants] == [0] * len(variants)
    assert variants and not any(each._launch_info.is_piecewise for each in variants)


@cases(
    "target, warps",
    [("sm_100a", 12)],
    [("sm_100a", 8), ("sm_100a", 16), ("sm_120a", 8), ("sm_120a", 12), ("sm_120a", 16)],
)
def test_consumers_ask_only_for_registers_that_the_block_has(target, warps):
    """Otherwise `setmaxnreg` would wait for ever, which the simulator cannot see."""
    x, z = tile.spec((768, 768), tile.f16), tile.spec((768, 768), tile.f32).partition((192, 64))
    compiled = gemm.options(num_warps=warps).compile(z, x, x, 4, 64, x.dtype, target=target)
    asked = dict(re.findall(r"setmaxnreg.(\w+)\S* (\d+);", compiled.ptx))
    kept, first, share = (
        int(asked["dec"]),
        compiled._compilation.assembly.registers,
        int(asked["inc"]),
    )
    assert kept <= first <= share and 4 * kept + warps * share <= (4 + warps) * first


@tile.entry
def computes_both_factors(z: tile.Out, x: tile.Tensor):
    acc, tiles = tile.zeros(z.shape), x.partition(z.shape)
    for k in range(tiles.count[1]):
        acc += abs(tiles.load((0, k))) @ abs(tiles.load((k, 0)))
    z.store(acc)


def test_explain_knows_a_left_factor_in_tensor_memory():
    x = tile.spec((512, 512), tile.f16)
    report = computes_both_factors.compile(x.partition((64, 64)), x, target="sm_100a").explain()
    assert "the right factor is computed" in report
