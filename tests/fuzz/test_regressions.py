"""Small kernels that once went wrong."""

import ml_dtypes
import numpy as np
import pytest
from support import assert_equal, poison

import tiledsl as tile


def test_a_reshape_whose_rows_straddle_warps_reduces_rightly(device):
    @tile.entry(num_warps=6)
    def kernel(z: tile.Out, x: tile.Tensor):
        z.store(tile.sum(x.partition((768,)).load((0,)).reshape((8, 96)), axis=1))

    x, z = np.arange(768, dtype=np.int32), np.zeros(8, np.int32)
    kernel(tile.partition(z, (8,)), x)
    np.testing.assert_array_equal(z, x.reshape(8, 96).sum(axis=1))


def test_a_tma_store_waits_for_other_warps_to_finish_with_its_buffer(device):
    @tile.entry
    def kernel(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
        z.store(
            (x.partition((192, 16)).load((0, 0)) + 1) @ (y.partition((16, 32)).load((0, 0)) + 1)
        )

    x, y = (np.arange(n * m).reshape(n, m).astype(np.float16) % 5 for n, m in ((192, 16), (16, 32)))
    z = np.zeros((192, 32), np.float16)
    kernel(tile.partition(z, z.shape), x, y)
    np.testing.assert_array_equal(z, (x + 1) @ (y + 1))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_fma_rounds_once(device, dtype):
    @tile.entry
    def kernel(z: tile.Out, a: tile.Tensor, b: tile.Tensor, c: tile.Tensor):
        z.store(tile.fma(a.load_like(z), b.load_like(z), c.load_like(z)))

    # The product lies halfway between two values, and only the tiny addend breaks the tie.
    info = ml_dtypes.finfo(dtype)
    eps, tiny = float(info.eps), float(info.tiny)
    a, b, c, z = (np.array([value], dtype) for value in (1536, 1 + eps, -tiny / 64, 0))
    kernel(tile.partition(z, (1,)), a, b, c)
    assert float(z[0]) == 1536 + 1024 * eps


def test_every_lane_gets_the_same_sum_of_products(device):
    @tile.entry(num_warps=1)
    def kernel(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
        z.store(tile.sum(x.load_like(z) * y.load_like(z)))

    for seed in range(8):
        x, y = np.random.default_rng(seed).standard_normal((2, 64), np.float32)[:, ::2]
        z = np.zeros(32, np.float32)
        kernel(tile.partition(z, (32,)), x, y)
        assert len(set(z)) == 1
        assert z[0] == pytest.approx(x @ y, abs=1e-5)


def test_floored_division_promotes_an_integer_tile_to_the_narrow_float(device):
    @tile.entry
    def kernel(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
        z.store(x.load_like(z) % y.load_like(z))

    x, y, z = np.array([2049], np.int32), np.array([3], np.float16), np.zeros(1, np.float16)
    kernel(tile.partition(z, (1,)), x, y)
    assert z[0] == 2048 % 3


def test_the_last_trip_wins_when_a_loop_stores_a_product_again(device):
    @tile.entry
    def kernel(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
        for k in range(3):
            z.store(x.partition((64, 16)).load((0, k)) @ y.partition((16, 64)).load((k, 0)))

    x, y = (np.arange(n * m).reshape(n, m).astype(np.float16) % 5 for n, m in ((64, 48), (48, 64)))
    z = np.zeros((64, 64), np.float16)
    kernel(tile.partition(z, z.shape), x, y)
    np.testing.assert_array_equal(z, x[:, 32:] @ y[32:])


def test_a_while_loop_may_index_before_a_view_in_its_first_trip(device):
    @tile.entry
    def kernel(z: tile.Out, x: tile.Tensor):
        i, total = 0, 0
        while i < 3:
            total += x[i - 1]
            i += 1
        z.store(total)

    z = np.zeros(1, np.int64)
    kernel(tile.partition(z, (1,)), np.array([1, 2, 4]))
    assert z[0] == 3


@pytest.mark.parametrize(("stop", "expected"), [(0, [7, 9, 11, -1]), (1, [0, 0, 0, 0])])
def test_steady_gaps_are_carried_past_several_breaks(device, stop, expected):
    @tile.entry
    def kernel(z: tile.Out, x: tile.Tensor, stop: int):
        total = tile.zeros((4,), tile.i64)
        for i in range(x.shape[0]):
            if stop:
                break
            row = x[i].partition((4,)).load((0,))
            if tile.max(total.fill(0)) > 10:
                break
            total += row
        z.store(total)

    z = np.full(4, -1)
    kernel(tile.partition(z, (4,)), np.arange(2, 14).reshape(4, 3), stop)
    assert z.tolist() == expected


def test_the_top_one_has_the_gaps_of_a_slice(device):
    @tile.entry
    def kernel(y: tile.Out, z: tile.Out, x: tile.Tensor):
        outside = x.partition((4,)).load((1,))
        y.store(tile.sum(tile.topk(outside, 1)[0]))
        z.store(tile.sum(tile.sort(outside, descending=True)[:1]))

    y, z = np.full(1, -1), np.full(1, -1)
    kernel(tile.partition(y, (1,)), tile.partition(z, (1,)), np.arange(4))
    assert y[0] == z[0]


@pytest.mark.parametrize(("first", "expected"), [(0, [3, 5, 7, -1]), (9, [0, 0, 0, 0])])
def test_gaps_follow_the_breaks_of_an_unrolled_loop(device, first, expected):
    @tile.entry
    def kernel(z: tile.Out, x: tile.Tensor, stops: tile.Tensor):
        total = tile.zeros((4,), tile.i64)
        for i in tile.static_range(3):
            if stops[i] > 1:
                break
            total += x[i].partition((4,)).load((0,))
        z.store(total)

    z = np.full(4, -1)
    kernel(tile.partition(z, (4,)), np.arange(9).reshape(3, 3), np.array([first, 0, 9]))
    assert z.tolist() == expected


def test_a_late_wgmma_keeps_its_left_operand_until_it_is_done(device):
    @tile.entry(num_warps=16)
    def kernel(z: tile.Out, q: tile.Tensor, k: tile.Tensor, v: tile.Tensor):
        query = q.partition((64, 192)).load((0, 0)).T
        keys, values = k.partition((64, 16)), v.partition((64, 16))
        total = tile.zeros((192, 64), tile.f32)
        for j in range(keys.count[1]):
            scores = query @ keys.load((0, j))
            weights = tile.clip(scores - tile.max(scores, 1, keepdims=True), -9, -1)
            total = tile.mma(weights.astype(tile.f16), values.load((0, j)).T, total)
        z.store(total)

    random = np.random.default_rng(0)
    q, k, v = (random.integers(-2, 3, (64, n)).astype(np.float16) for n in (192, 48, 48))
    z = np.zeros((192, 64), np.float32)
    kernel(tile.partition(z, z.shape), q, k, v)
    scores = (q.T @ k).reshape(192, 3, 16)
    weights = np.clip(scores - scores.max(2, keepdims=True), -9, -1).reshape(192, 48)
    np.testing.assert_array_equal(z, weights @ v.T)


@pytest.mark.parametrize("dtype", [tile.f32, tile.f16], ids=str)
@pytest.mark.parametrize("special", [1, np.inf, np.nan])
def test_a_hole_in_one_factor_skips_an_infinity_in_the_other(device, dtype, special):
    @tile.entry
    def triangular(out: tile.Out, a: tile.Tensor, b: tile.Tensor):
        row, column = tile.iota(64)[:, None], tile.iota(64)
        lower, full = (
            a.gather((row, column), mask=column <= row),
            b.partition((64, 16)).load((0, 0)),
        )
        out.store(tile.stack((lower @ full, (full.T @ lower.T).T)))

    a, b = np.ones((64, 64), dtype.numpy), np.ones((64, 16), dtype.numpy)
    b[40, 3] = special
    out = triangular(tile.partition(poison((2, 64, 16)), (2, 64, 16)), a, b)
    assert_equal(out, [b.cumsum(axis=0)] * 2)


def test_padding_keeps_the_digits_of_python_floats(device):
    @tile.entry
    def kernel(z: tile.Out):
        z.store(tile.pad(tile.iota(3) * 0.1, 1, constant_values=0.3))

    assert_equal(kernel(tile.partition(poison(5, tile.f64), (5,))), [0.3, 0, 0.1, 0.2, 0.3])


def test_a_while_that_starts_constant_may_lie_between_two_loops(device):
    @tile.entry
    def kernel(z: tile.Out, n: int):
        total = 0
        while total < n:
            step = 1
            while step < 6:
                for i in range(step, n):
                    total += i
                step += 2
        z.store(total)

    assert_equal(kernel(tile.partition(poison(1, tile.i64), (1,)), 5), [10 + 7])


@pytest.mark.devices("sim-sm_80", "cuda")
def test_short_rows_are_no_longer_dense_once_a_product_is_split(device):
    @tile.entry(num_warps=4)
    def kernel(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
        z.store(x[:2048, :9].load() @ y[:9, :8].load())

    x, y = np.arange(2048 * 9.0).reshape(2048, 9), np.arange(72.0).reshape(9, 8)
    assert_equal(kernel(tile.partition(np.zeros((2048, 8)), (2048, 8)), x, y), x @ y)
