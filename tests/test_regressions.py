"""Small kernels that once went wrong."""

import ml_dtypes
import numpy as np
import pytest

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
