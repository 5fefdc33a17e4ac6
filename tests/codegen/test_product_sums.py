"""Sums of products, thin products, and what else a kernel does with its factors and its sums."""

import re

import numpy as np
import pytest
from support import assert_equal, poison, whole, wide

import tiledsl as tile

HOPPER = pytest.mark.devices("sim-sm_90a", "cuda")
SQUARE = tile.spec((4096, 4096), tile.bf16)


@tile.entry
def summing(z: tile.Out, x: tile.Tensor, y: tile.Tensor, steps: tile.Const[tuple]):
    """`trip` adds a pair of factors to a state, and `last` makes the result of that."""
    (trip, last, BK), (i, j), (M, N) = steps, z.origin, z.shape
    acc = tile.zeros((M, N), tile.result_type(z.dtype, tile.f32 if x.dtype.is_float else tile.i32))
    state = acc, tile.zeros((M, 1), acc.dtype), tile.zeros((1, N), acc.dtype)
    for k in range(0, x.shape[1], BK):
        a, b = x[i : i + M, k : k + BK].load(pad=0), y[k : k + BK, j : j + N].load(pad=0)
        state = trip(*state, a, b)
    z.store(last(*state, x[i : i + M, :16], y[:16, j : j + N]))


def only_sums(acc, *_):
    return acc


def adding(term):
    return lambda acc, rows, columns, a, b: (term(acc, a, b), rows, columns)


PLAIN = adding(lambda acc, a, b: acc + a @ b)


def check(steps, piece, dtype=tile.f16, out=tile.f32, k=72):
    """Against the same steps in NumPy, with an edge on every axis."""
    m, n = 2 * piece[0] - 8, piece[1] - 8
    x, y = whole((m, k), dtype, 0, 1), whole((k, n), dtype, 1, 1)
    a, b = wide(x), wide(y)
    expected = steps[1](*steps[0](0, 0, 0, a, b), a[:, :16], b[:16])
    assert_equal(summing(tile.partition(poison((m, n), out), piece), x, y, steps), expected)


def large(steps, piece=(128, 256)):
    return summing.compile(SQUARE.partition(piece), SQUARE, SQUARE, steps, target="sm_90a")


def tile_sums(compiled):
    kernel = tile.ir.parse(compiled.scheduled_ir)
    return [op for op in kernel.find("add", "sub") if op.result.rank == 2]


SIGNS = {
    "less": (lambda acc, a, b: acc - a @ b),
    "negative": (lambda acc, a, b: -(a @ b) + acc),
    "difference": (lambda acc, a, b: acc + (a @ b - abs(a) @ b)),
    "less a difference": (lambda acc, a, b: acc - (abs(a) @ b - a @ b)),
}


@pytest.mark.parametrize("name", SIGNS)
def test_products_of_either_sign_go_straight_into_their_sum(device, name):
    steps = adding(SIGNS[name]), only_sums, 32
    check(steps, (64, 32))
    assert not tile_sums(large(steps))


@HOPPER
def test_a_padded_left_factor_in_registers_is_subtracted(device):
    """ptxas negated its words as integers, which only a GPU shows."""
    steps = adding(lambda acc, a, b: acc - (a * 2) @ b), only_sums, 40
    check(steps, (64, 64), k=120)
    assert set(re.findall(r"wgmma\.mma_async.*, (-?1, -?1), \d;", large(steps, (64, 64)).ptx)) == {
        "1, -1"
    }


def test_a_product_that_is_one_number_is_added_everywhere(device):
    steps = PLAIN, lambda acc, _, __, a, b: acc + a[0] @ b[:, 0], 32
    x, y = whole((8, 32), tile.f32), whole((32, 8), tile.f32, 1)
    z = summing(tile.partition(poison((8, 8)), (8, 8)), x, y, steps)
    assert_equal(z, x @ y + x[0, :16] @ y[:16, 0])


@pytest.mark.parametrize("dtype", [tile.f32, tile.f64, tile.i8], ids=str)
def test_every_engine_subtracts(device, dtype):
    out = tile.i32 if dtype is tile.i8 else dtype
    check((adding(SIGNS["less"]), only_sums, 32), (32, 32), dtype, out)


def test_tensor_memory_subtracts(monkeypatch):
    monkeypatch.setenv("TILEDSL_DEVICE", "sim")
    monkeypatch.setenv("TILEDSL_TARGET", "sm_100a")
    check((adding(SIGNS["less"]), only_sums, 32), (64, 32))


LARGE = {
    "a product after the loop": (PLAIN, lambda acc, _, __, a, b: acc + a @ b, 64),
    "a scaled one after it": (PLAIN, lambda acc, _, __, a, b: acc + 3 * (a @ b), 64),
    "a scaled one in it": (adding(lambda acc, a, b: acc - 2 * (a @ b)), only_sums, 64),
}


@HOPPER
@pytest.mark.parametrize("name", LARGE)
def test_a_second_large_product_does_not_spill(device, name):
    check(LARGE[name], (128, 256), out=tile.f16)
    report = large(LARGE[name]).explain()
    assert "Spills         none" in report and "overlapping wgmmas" not in report


def with_norms(acc, rows, columns, a, b):
    squares = (a.astype(np.float32) ** 2).sum(axis=1, keepdims=True)
    return acc + a @ b, rows + squares, columns + b.astype(np.float32).sum(axis=0, keepdims=True)


def test_a_factor_is_read_from_its_buffer(device):
    steps = with_norms, lambda acc, rows, columns, *_: acc + rows - columns, 32
    check(steps, (64, 32))
    assert "ld.global" not in large(steps).ptx


@tile.entry
def finishing(z: tile.Out, x: tile.Tensor, y: tile.Tensor, last: tile.Const[object]):
    z.store(last(x[:64, :32] @ y[:32, :128]))


def turned(t):
    heads = t.reshape(64, 2, 64)
    return np.concatenate((-heads[..., 32:], heads[..., :32]), axis=2).reshape(64, 128)


EPILOGUES = {
    "interleaved": (lambda t: t[:, ::2] - t[:, 1::2], "f32"),
    "halves": (lambda t: t[:, :64] - t[:, 64:], ""),
    "turned": (turned, ""),
}
"""Each with the start of the types that must stay in their threads."""


@HOPPER
@pytest.mark.parametrize("name", EPILOGUES)
def test_parts_of_the_sums_stay_in_their_threads(device, name):
    x, y, (last, kept) = whole((64, 32), tile.f16), whole((32, 128), tile.f16, 1), EPILOGUES[name]
    expected = last(wide(x) @ wide(y))
    arguments = tile.partition(poison(expected.shape, tile.f16), expected.shape), x, y, last
    assert_equal(finishing(*arguments), expected)
    assert f"relayout {kept}" not in finishing.compile(*arguments, target="sm_90a").explain()


@tile.entry
def thin(z: tile.Out, x: tile.Tensor, y: tile.Tensor, BK: tile.Const[int]):
    (i, j), (M, N), acc = z.origin, z.shape, tile.zeros(z.shape, z.dtype)
    for k in range(0, x.shape[1], BK):
        acc += x[i : i + M, k : k + BK] @ y[k : k + BK, j : j + N]
    z.store(acc)


@pytest.mark.parametrize(
    ("piece", "BK", "dtype", "out"),
    [
        ((16, 1), 128, tile.bf16, tile.f32),
        ((32, 1), 64, tile.i8, tile.i32),
        ((1, 64), 32, tile.f32, tile.f32),
        ((256, 3), 3, tile.f64, tile.f64),
    ],
    ids=str,
)
def test_a_thin_product_needs_no_buffers(device, piece, BK, dtype, out):
    m, n, k = piece[0] + 1, piece[1], 2 * BK + 1
    x, y = whole((m, k), dtype), whole((k, n), dtype, 1)
    arguments = tile.partition(poison((m, n), out), piece), x, y, BK
    assert_equal(thin(*arguments), wide(x) @ wide(y))
    assert "mma(" not in thin.compile(*arguments).scheduled_ir


@tile.entry
def joins_products(u: tile.Out, v: tile.Out, x: tile.Tensor, y: tile.Tensor, trips: int):
    """Both outputs end with the same half, and one starts with a loop's second result."""
    a, ys = x[:128, :32].load(), y.partition((32, 128))
    total = last = tile.zeros((128, 128), tile.f16)
    for k in range(trips):
        total, last = total + last, (a @ ys.load((0, k), pad=0)).astype(tile.f16)
    own = (a @ ys.load((0, 0))).astype(tile.f16) + total
    common = (a @ ys.load((0, 1))).astype(tile.f16)
    u.store(np.concatenate((last, common), axis=1))
    v.store(np.concatenate((own, common), axis=1))


@HOPPER
def test_each_half_reaches_every_store_that_has_it(device):
    x, y = whole((128, 32), tile.f16, 0, 1), whole((32, 384), tile.f16, 1, 1)
    u, v = poison((128, 256), tile.f16), poison((128, 256), tile.f16)
    arguments = tile.partition(u, u.shape), tile.partition(v, v.shape), x, y, 3
    joins_products(*arguments)
    p, q, r = np.split(wide(x) @ wide(y), 3, axis=1)
    assert_equal(u, np.hstack((r, q)))
    assert_equal(v, np.hstack((2 * p + q, q)))
    assert joins_products.compile(*arguments, target="sm_90a").scheduled_ir.count("tma_store") == 4


@tile.entry
def cancels(z: tile.Out, x: tile.Tensor):
    a = x[:32, :32].load()
    z.store(a @ a - a @ a.T)


@pytest.mark.parametrize("dtype", [tile.f16, tile.f32], ids=str)
def test_a_difference_that_cancels_is_a_positive_zero(device, dtype):
    z = cancels(tile.partition(poison((32, 32)), (32, 32)), np.ones((32, 32), dtype.numpy))
    assert_equal(z.view(np.int32), np.zeros((32, 32), np.int32))
