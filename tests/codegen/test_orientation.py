"""Factors that pass through registers: on which side they end up, and that their sums are right."""

import numpy as np
import pytest
from support import assert_equal, poison, whole, wide

import tiledsl as tile

HOPPER = pytest.mark.devices("sim-sm_90a", "cuda")
TRIPS = {
    "plain": lambda acc, a, b, scales: acc + a @ b,
    "subtracted": lambda acc, a, b, scales: acc - a @ b,
    "scaled": lambda acc, a, b, scales: acc + (a @ b) * scales,
    "turned": lambda acc, a, b, scales: acc + (b.T @ a.T).T,
    "sliced": lambda acc, a, b, scales: acc + a[:, :32] @ b[:32] + a[:, 32:] @ b[32:],
}


@tile.entry
def gemm(z: tile.Out, x: tile.Tensor, y: tile.Tensor, s: tile.Tensor, how: tile.Const[tuple]):
    """The first `apart` trips and as many at the end are written outside the loop."""
    (dtype, trip, apart), (i, j), (M, N) = how, z.origin, z.shape

    def step(acc, k):
        a, b = x[i : i + M, k : k + 64].load(pad=0), y[k : k + 64, j : j + N].load(pad=0)
        return TRIPS[trip](acc, a.astype(dtype), b.astype(dtype), s[j : j + N].load(pad=0))

    acc, last = tile.zeros(z.shape, s.dtype), (tile.cdiv(x.shape[1], 64) - apart) * 64
    acc = step(acc, 0) if apart else acc
    for k in range(64 * apart, last, 64):
        acc = step(acc, k)
    z.store(step(acc, last) if apart else acc)


def arrays(shape, dtypes, orders, how):
    (m, n, k), sums = shape, tile.i32 if how[0] is tile.i8 else tile.f32
    sides = zip(((m, k), (k, n)), dtypes, orders, range(2))
    x, y = (np.asarray(whole(s, dtype, seed, 2), order=order) for s, dtype, order, seed in sides)
    return x, y, whole(n, sums, 2, 2)


def check(device, dtypes, orders, how, piece=(64, 64), **options):
    """On a GPU, with more blocks than the card holds, and several times."""
    shape = (2032, 4080, 496) if device == "cuda" else (2 * piece[0] - 16, piece[1] - 16, 208)
    x, y, s = arrays(shape, dtypes, orders, how)
    product = x.astype(np.float32) @ y.astype(np.float32)
    expected = {"subtracted": -product, "scaled": product * wide(s)}.get(how[1], product)
    for _ in range(5 if device == "cuda" else 1):
        z = tile.partition(np.full(shape[:2], 77, s.dtype), piece)
        assert_equal(gemm.options(**options)(z, x, y, s, how), expected)


def scheduled(dtypes, orders, how, piece=(128, 128)):
    x, y, s = arrays((256, 256, 256), dtypes, orders, how)
    z = tile.spec((256, 256), s.dtype).partition(piece)
    return tile.ir.parse(gemm.compile(z, x, y, s, how, target="sm_90a").scheduled_ir)


CONVERTED = {
    "tf32": ((tile.f32, tile.f32), tile.tf32),
    "i8": ((tile.i8, tile.i8), tile.i8),
    "fp8": ((tile.f8e4m3, tile.f8e4m3), tile.f8e4m3),
    "widened": ((tile.bf16, tile.i8), tile.bf16),
}


@HOPPER
@pytest.mark.parametrize("orders", ["CC", "FC", "FF"])
@pytest.mark.parametrize("name", CONVERTED)
def test_factors_of_any_order(device, name, orders):
    dtypes, dtype = CONVERTED[name]
    check(device, dtypes, orders, (dtype, "plain", 0))
    if orders != "FC":
        assert not scheduled(dtypes, orders, (dtype, "plain", 0)).find("shared_store")


@HOPPER
@pytest.mark.parametrize("trip", ["subtracted", "scaled"])
@pytest.mark.parametrize("piece", [(16, 64), (128, 256)], ids=str)
def test_sums_follow_a_transposed_product(device, trip, piece):
    dtypes, how = (tile.f16, tile.i8), (tile.f16, trip, 0)
    check(device, dtypes, "CF", how, piece)
    kernel = scheduled(dtypes, "CF", how, piece)
    assert {op.result.shape[0] for op in kernel.find("mma")} == {piece[1]}


def test_a_transposing_store_has_whole_vectors():
    (store,) = scheduled((tile.f32, tile.f32), "FC", (tile.tf32, "plain", 0)).find("shared_store")
    assert any(size >= 4 and place == [1, 1] for size, *place in store.operands[1].layout.registers)


@HOPPER
@pytest.mark.parametrize("trip", ["turned", "sliced"])
def test_another_spelling_needs_no_registers(device, trip):
    dtypes, how = (tile.f16, tile.f16), (tile.f16, trip, 0)
    check(device, dtypes, "CF", how)
    kernel = scheduled(dtypes, "CF", how)
    assert not kernel.find("load", "shared_store", "relayout")
    assert not [op for op in kernel.find("add") if op.result.is_tile]


@HOPPER
@pytest.mark.parametrize("stages", [None, 1, 2])
def test_trips_that_are_written_apart_use_the_loops_ring(device, stages):
    dtypes, how = (tile.f16, tile.f16), (tile.f16, "plain", 1)
    check(device, dtypes, "CF", how, stages=stages)
    assert [
        op.result.type.slots for op in scheduled(dtypes, "CF", how, (128, 256)).find("ring")
    ] == [4]


@tile.entry
def corrected(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
    acc = tile.zeros((64, 64))
    for k in range(0, x.shape[1], 64):
        acc += x[:64, k : k + 64] @ y[k : k + 64, :64]
    z.store(acc - x[64:128, :64] @ y[:64, :64])


@HOPPER
@pytest.mark.parametrize("stages", [None, 1])
def test_a_product_after_a_long_loop_gets_its_own_factors(device, stages):
    """An epilogue's loads may go during the loop, but not through the loop's ring."""
    x, y = whole((128, 1024), tile.f16), whole((1024, 64), tile.f16, 1)
    z = corrected.options(stages=stages)(tile.partition(poison((64, 64)), (64, 64)), x, y)
    assert_equal(z, wide(x[:64]) @ wide(y) - wide(x[64:, :64]) @ wide(y[:64]))
