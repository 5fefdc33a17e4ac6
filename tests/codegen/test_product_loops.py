"""Loops of products are peeled, rotated, balanced and multicast, and must still be exact."""

import math

import numpy as np
import pytest
from support import assert_close, assert_equal, attention, normal, poison, softmax, whole, wide

import tiledsl as tile
from benchmarks.cases import user_kernels
from tiledsl.kernels import products


def scheduled(kernel, *arguments, target="sm_90a"):
    return tile.ir.parse(kernel.compile(*arguments, target=target).scheduled_ir)


@tile.entry
def masked_relay(
    out: tile.Out, q: tile.Tensor, k: tile.Tensor, a: int, b: int, keeps: tile.Const[object]
):
    queries, ks, acc = q.load_like(out), k.partition((32, 64)), tile.ones((64, 64))
    rows = out.origin[0] + tile.iota(64, tile.i32)[:, None]
    for j in range(ks.count[0]):
        scores = queries @ ks.load((j, 0)).T
        scores = tile.where(keeps(rows, j * 32 + tile.iota(32, tile.i32), a, b), scores, 1.0)
        acc = tile.mma(scores.astype(q.dtype), ks.load((j, 0)), acc)
    out.store(acc)


EDGES = [(0, 0), (-1, 31), (1, 32), (33, 95), (64, -200), (400, 400), (-(2**31), 2**31 - 1)]
MASKS = {
    "causal": lambda row, key, a, b: key <= row + a,
    "window": lambda row, key, a, b: (key - row < a) & (row - key <= b),
    "negated": lambda row, key, a, b: ~((2 * key > row + b) | (-key >= a)),
    "wrapping": lambda row, key, a, b: key + b > row * 3,
}


@pytest.mark.parametrize("mask", MASKS)
def test_masks_hold_at_every_boundary(device, mask):
    q, k = whole((128, 64), tile.f16, limit=2), whole((200, 64), tile.f16, 1, limit=2)
    rows, keys = np.arange(128, dtype=np.int32)[:, None], np.arange(200, dtype=np.int32)
    for a, b in EDGES:
        scores = np.where(MASKS[mask](rows, keys, a, b), wide(q) @ wide(k).T, 1)
        out = masked_relay(tile.partition(poison((128, 64)), (64, 64)), q, k, a, b, MASKS[mask])
        assert_equal(out, 1 + scores @ wide(k))


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
@pytest.mark.parametrize(("mask", "masked"), [("causal", "-x"), ("window", "x-x")])
def test_most_trips_run_with_no_mask(mask, masked, target):
    x = tile.spec((4096, 64), tile.f16)
    arguments = x.partition((64, 64)), x, x, 1, 500, MASKS[mask]
    loops = scheduled(masked_relay, *arguments, target=target).find("for")[-len(masked) :]
    selects = [any(op.kind == "select" and op.result.is_tile for op in l.walk()) for l in loops]
    assert selects == [mark == "x" for mark in masked]


@pytest.mark.parametrize("scale", [0.2, -0.2, 0.0])
def test_attention_with_a_scale_of_any_sign(device, scale):
    q, k, v = (normal((1, 1, 200, 64), tile.f16, seed) for seed in range(3))
    out = tile.partition(poison(q.shape), (1, 1, 128, 64))
    assert_close(products.flash_attention(out, q, k, v, scale, 64), attention(q, k, v, scale), 1e-3)


@pytest.mark.parametrize("scale", [3.0, -3.0, 0.0, math.inf, math.nan])
def test_a_scaled_maximum_is_exact(device, scale):
    @tile.entry
    def greatest(out: tile.Out, q: tile.Tensor, k: tile.Tensor, scale: float):
        queries, ks = q.partition((64, 16)).load((0, 0)), k.partition((16, 16))
        top = tile.full((64,), -math.inf, tile.f32)
        for j in range(ks.count[0]):
            top = tile.maximum(top, tile.max((queries @ ks.load((j, 0)).T) * scale, axis=1))
        out.store(top)

    q, k = whole((64, 16), tile.f16), whole((48, 16), tile.f16, 1)
    with np.errstate(invalid="ignore"):
        expected = (wide(q) @ wide(k).T * scale).max(axis=1)
    assert_equal(greatest(tile.partition(poison(64), (64,)), q, k, scale), expected)


@pytest.mark.parametrize("rows", [64, 128, 190, 640])
@pytest.mark.parametrize("order", "CF")
def test_blocks_that_share_loads_in_pairs(device, rows, order):
    x, y = whole((rows, 168), tile.f16), np.asarray(whole((168, 200), tile.f16, 1), order=order)
    out = products.gemm.options(stages=2)(tile.partition(poison((rows, 200)), (64, 128)), x, y)
    assert_equal(out, wide(x) @ wide(y))


@pytest.mark.parametrize(("depth", "multicasts"), [(3000, True), (3072, False)])
def test_only_rows_that_straddle_lines_are_multicast(depth, multicasts):
    z, x, y = (tile.spec(s, tile.bf16) for s in ((4000, 5120), (4000, depth), (depth, 5120)))
    assert ("multicast" in products.gemm.compile(z.partition((128, 256)), x, y).ptx) == multicasts


@tile.entry
def converted_plus_residual(z: tile.Out, x: tile.Tensor, y: tile.Tensor, residual: tile.Tensor):
    BM, BN = z.shape
    xs, ys, acc = x.partition((BM, 48)), y.partition((48, BN)), tile.zeros((BM, BN))
    for k in range(xs.count[1]):
        left = xs.load((tile.block_id(0), k)).astype(y.dtype)
        acc = tile.mma(left, ys.load((k, tile.block_id(1))), acc)
    z.store(acc + residual.load_like(z))


@pytest.mark.parametrize(
    ("dtype", "piece", "order"),
    [(tile.i8, (128, 256), "C"), (tile.f32, (72, 40), "F"), (tile.bf16, (16, 64), "C")],
    ids=str,
)
def test_loads_that_are_prefetched(device, dtype, piece, order):
    x, y = np.asarray(whole((304, 208), dtype), order=order), whole((208, 136), tile.f16, 1)
    residual = np.asarray(whole((304, 136), tile.f16, 2), order=order)
    out = tile.partition(poison((304, 136), tile.f16), piece)
    assert_equal(converted_plus_residual(out, x, y, residual), wide(x) @ wide(y) + residual)


@pytest.mark.parametrize(("target", "count"), [("sm_90a", 2), ("sm_80", 1)])
def test_converted_factors_and_residuals_come_through_shared_memory(target, count):
    x, y = tile.spec((4096, 4096), tile.i8), tile.spec((4096, 4096), tile.f16)
    kernel = scheduled(converted_plus_residual, y.partition((128, 128)), x, y, y, target=target)
    assert (len(kernel.find("shared_load")), len(kernel.find("load"))) == (count, 2 - count)


def test_a_slot_that_threads_read_is_released_while_the_product_runs():
    x, y = tile.spec((4096, 4800), tile.i8), tile.spec((4800, 4096), tile.f16)
    z = tile.spec((4096, 4096), tile.f16)
    kernel = scheduled(converted_plus_residual, z.partition((128, 128)), x, y, z)
    kinds = [op.kind for op in kernel.find("shared_load", "mma", "release", "wait_mma")]
    assert kinds[:5] == ["shared_load", "mma", "release", "wait_mma", "release"]


@tile.entry
def relay_of_converted_tiles(z: tile.Out, q: tile.Tensor, k: tile.Tensor, v: tile.Tensor):
    queries = q.partition((64, 32)).load((tile.block_id(0), 0)).astype(tile.f16)
    ks, vs, acc = k.partition((64, 32)), v.partition((64, 64)), tile.zeros((64, 64))
    for j in range(ks.count[0]):
        scores = queries @ ks.load((j, 0)).T
        acc = tile.mma(scores.astype(tile.f16), vs.load((j, 0)).astype(tile.f16), acc)
    z.store(acc)


def test_wgmma_keeps_no_factor_in_registers_from_trip_to_trip(device):
    """ptxas 12.9 and 13.0 gave the registers of `queries` to the second product."""
    q, k, v = whole((128, 32), tile.bf16), whole((192, 32), tile.f16, 1), whole((192, 64), seed=2)
    arguments = tile.partition(poison((128, 64)), (64, 64)), q, k, v
    assert_equal(relay_of_converted_tiles(*arguments), wide(q) @ wide(k).T @ wide(v))
    products = scheduled(relay_of_converted_tiles, *arguments).find("mma")
    assert [op.operands[0].is_tile for op in products] == [False, True]


def test_a_residual_is_loaded_after_a_loop_of_no_trips(device):
    x, residual = whole((448, 48), tile.f16)[:, :0], whole((448, 64), tile.f16)
    out = tile.partition(poison((448, 64), tile.f16), (64, 64))
    assert_equal(converted_plus_residual(out, x, residual[:0], residual), residual)


def test_tma_rounds_factors_to_tf32():
    x = tile.spec((1024, 1024), tile.f32)

    @tile.entry
    def product(z: tile.Out, x: tile.Tensor):
        xs, acc = x.partition((128, 32)), tile.zeros((128, 128))
        for k in range(xs.count[1]):
            a, b = [xs.load((tile.block_id(n), k)).astype(tile.tf32) for n in (0, 1)]
            acc = tile.mma(a, b.T, acc)
        z.store(acc)

    kernel = scheduled(product, x.partition((128, 128)), x)
    assert len(kernel.find("tma_load")) == 2 and not kernel.find(
        "shared_store", "shared_load", "load"
    )


def test_a_heavy_epilogue_neither_spills_nor_reads_its_residual_in_scraps():
    x, bias = tile.spec((4096, 4096), tile.bf16), tile.spec(4096, tile.bf16)
    compiled = user_kernels.gemm_bias_gelu_residual.compile(x.partition((128, 256)), x, x, bias, x)
    assert not compiled._compilation.assembly.spilled_bytes and "div.rn" not in compiled.ptx
    assert [op.result.shape for op in tile.ir.parse(compiled.scheduled_ir).find("load")] == [(256,)]


@pytest.mark.parametrize(
    ("kernel", "argument"),
    [
        (user_kernels.window_attention, 1024),
        (user_kernels.alibi_attention, tile.spec(32, tile.f32)),
        (user_kernels.capped_attention, 30.0),
    ],
    ids=["window", "alibi", "capped"],
)
def test_variants_of_attention_keep_its_schedule(kernel, argument):
    x = tile.spec((4, 32, 4096, 128), tile.bf16)
    compiled = kernel.compile(x.partition((1, 1, 128, 128)), x, x, x, 0.1, argument)
    assert (
        not compiled._compilation.assembly.spilled_bytes
        and not compiled._compilation.assembly.serialises_wgmma
    )
    assert "relayout" not in compiled.scheduled_ir and "pending=1" in compiled.scheduled_ir


def test_a_window_of_attention(device):
    q, k, v = (normal((1, 1, 450, 32), tile.f16, seed) for seed in range(3))
    ahead = np.arange(450) - np.arange(450)[:, None]
    scores = np.where((ahead <= 0) & (ahead >= -300), wide(q) @ wide(k).mT * 0.2, -np.inf)
    out = tile.partition(poison(q.shape), (1, 1, 64, 32))
    user_kernels.window_attention(out, q, k, v, 0.2, 300)
    assert_close(out.array, softmax(scores) @ wide(v), 1e-3)


@tile.entry
def gram_of_slice(z: tile.Out, x: tile.Tensor, places: tile.Tensor):
    which, start, stop = [places[tile.block_id(0), n].fill(0) for n in range(3)]
    xs, acc = x[which, start:stop].partition((32, 64)), tile.zeros((64, 64))
    for k in range(xs.count[0]):
        rows = xs.load((k, 0), pad=0)
        acc = tile.mma(rows.T, rows, acc)
    z.store(acc)


def test_a_slice_hides_the_rows_beyond_it_from_tma(device):
    x = whole((2, 100, 64), tile.f16)
    x[:, [2, 77]] = np.nan
    places = np.array([(1, 3, stop) for stop in (3, 4, 11, 35, 36, 43, 77)] + [(0, 78, 500)])
    expected = [wide(x[n, start:stop]).T @ wide(x[n, start:stop]) for n, start, stop in places]
    places = np.vstack([places, [(2, 3, 70), (-1, 3, 70), (1 << 32, 3, 70)]])
    z = tile.partition(poison((64 * len(places), 64)), (64, 64))
    assert_equal(gram_of_slice(z, x, places), np.vstack([*expected, np.zeros((3 * 64, 64))]))
    assert scheduled(gram_of_slice, z, x, places).find("tma_load")


def test_a_broadcast_factor_is_not_taken_for_a_slice(device):
    @tile.entry
    def product(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
        z.store(x.load_like(z) @ y.partition((64, 64)).load((0, 0)))

    x, y = whole((1, 64), tile.f16), whole((64, 64), tile.f16, 1)
    out = product(tile.partition(poison((128, 64)), (64, 64)), x, y)
    assert_equal(out, np.tile(wide(x) @ wide(y), (128, 1)))


@tile.entry
def loops_over_slices(z: tile.Out, x: tile.Tensor, stop: int, N: tile.Const[int]):
    acc = tile.zeros((64, 64))
    for n in tile.static_range(N):
        xs = x[n:stop].partition((288 - 16 * n, 64))  # Equal tiles would share one ring.
        for k in range(xs.count[0]):
            acc = tile.mma(xs.load((k, 0), pad=0).T, xs.load((k, 1), pad=0), acc)
    z.store(acc)


def test_loops_whose_rings_do_not_fit_take_turns_with_their_buffers(device):
    x = whole((300, 128), tile.f16)
    arguments = tile.partition(poison((64, 64)), (64, 64)), x, 270, 4
    kernel = loops_over_slices.options(num_warps=4)
    assert_equal(kernel(*arguments), sum(wide(x[n:270, :64]).T @ x[n:270, 64:] for n in range(4)))
    remarks = kernel.compile(*arguments, target="sm_90a")._compilation.remarks
    assert any("do not fit" in remark.reason for remark in remarks)


def test_more_sliced_arrays_than_a_launch_has_room_to_describe():
    def product(z, arrays, stop):
        acc = tile.zeros((64, 64))
        for x in arrays:
            rows = x[:stop].partition((16, 64)).load((0, 0), pad=0)
            acc = tile.mma(rows.T, rows, acc)
        z.store(acc)

    T = tile.Tensor

    @tile.entry(num_warps=4)
    def many(z: tile.Out, a: T, b: T, c: T, d: T, e: T, f: T, g: T, h: T, i: T, j: T, k: T, n: int):
        product(z, (a, b, c, d, e, f, g, h, i, j, k), n)

    x = tile.spec((64, 64), tile.f16)
    assert many.compile(x.partition(x.shape), *[x] * 11, 5, target="sm_90a").cubin


@pytest.mark.devices("sim-sm_90a", "cuda")
@pytest.mark.parametrize(("piece", "warps"), [((192, 256), None), ((256, 160), 16)])
def test_a_wide_product_is_cut_to_the_registers_of_many_warps(device, piece, warps):
    x, y = whole((200, 64), tile.f16), whole((64, 256), tile.f16, 1)
    arguments = tile.partition(poison((200, 256)), piece), x, y
    kernel = products.gemm.options(num_warps=warps)
    assert kernel.compile(*arguments, target="sm_90a").cubin
    assert_equal(kernel(*arguments), wide(x) @ wide(y))


@tile.entry
def panels(z: tile.Out, x: tile.Tensor, y: tile.Tensor, BK: tile.Const[int]):
    (i, j), (M, N), acc = (
        z.origin,
        z.shape,
        tile.zeros(z.shape, tile.result_type(z.dtype, tile.f32)),
    )
    for k in range(0, x.shape[1], BK):
        acc += x[i : i + M, k : k + BK] @ y[k : k + BK, j : j + N]
    z.store(acc)


@pytest.mark.devices("sim-sm_90a", "cuda")
@pytest.mark.parametrize(("rows", "streams"), [(16, 1), (80, 0)])
def test_only_a_factor_that_is_read_once_is_evicted_first(device, rows, streams):
    x, y = whole((rows, 136), tile.f16), whole((136, 128), tile.f16, 1)
    arguments = tile.partition(poison((rows, 128)), (64, 64)), x, y, 64
    assert_equal(panels(*arguments), wide(x) @ wide(y))
    compiled = panels.compile(*arguments, target="sm_90a")
    assert compiled.scheduled_ir.count("streamed") == streams == ("evict_first" in compiled.ptx)


@pytest.mark.devices("sim-sm_90a", "cuda")
@pytest.mark.parametrize("dtype", [tile.f32, tile.f64], ids=str)
def test_a_block_that_is_alone_gets_a_producer(device, dtype):
    """On a GPU, each block takes several pieces in turn."""
    m, n, k = (4000, 2040, 260) if device == "cuda" else (136, 120, 20)
    x, y = whole((m, k), dtype), whole((k, n), dtype, 1)
    for _ in range(5 if device == "cuda" else 1):
        assert_equal(panels(tile.partition(poison((m, n), dtype), (128, 128)), x, y, 8), x @ y)
    large, small = (
        panels.compile(tile.spec((m, n), dtype).partition(piece), x, y, 8, target="sm_90a")
        for piece in ((128, 128), (64, 64))
    )
    assert "tma_load" in large.scheduled_ir and "tma_load" not in small.scheduled_ir
