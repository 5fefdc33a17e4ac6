"""Powers and divisions that become products keep their bounds and their special values."""

import numpy as np
import pytest
from support import apply, assert_equal, poison, whole, wide
from support.math_bounds import ROWS

import tiledsl as tile

EXPONENTS = -16, -7, -3, -2, -1.5, -1, -0.5, 0.5, 1, 1.5, 2.5, 3, 4, 5, 6, 13, 16


def powers(t):
    return tile.stack([t**exponent for exponent in EXPONENTS])


def exact_powers(x):
    with np.errstate(all="ignore"):
        return np.power(wide(x), np.array(EXPONENTS)[:, None].repeat(len(x), 1))


def test_a_literal_power_keeps_the_bound(device):
    x = np.exp2(np.random.default_rng(0).uniform(-7, 7, 512)).astype(np.float32)
    found, expected = apply(powers, x, shape=(len(EXPONENTS), len(x))), exact_powers(x)
    errors = abs(found - expected) / np.spacing(expected.astype(np.float32))
    assert errors.max() <= ROWS["pow"].bound


@pytest.mark.parametrize("dtype", [tile.f16, tile.f32, tile.f64], ids=str)
def test_powers_of_special_values(device, dtype):
    limits = np.finfo(dtype.numpy)
    numbers = np.array([0, 1, 0.75, 3, np.inf, np.nan, limits.max, limits.tiny], dtype.numpy)
    x = np.concatenate((numbers, -numbers))
    found = apply(powers, x, shape=(len(EXPONENTS), len(x)))
    with np.errstate(all="ignore"):
        expected = exact_powers(x).astype(dtype.numpy)
    np.testing.assert_allclose(found, expected, 5 * limits.eps, 2 * limits.smallest_subnormal)
    assert_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))


@tile.entry
def cubes(z: tile.Out, x: tile.Tensor):
    z.store(x.load_like(z) ** 3 / 4)


def test_only_a_precise_kernel_calls_pow():
    x = tile.spec(4096, tile.f32)
    fast, precise = (
        cubes.options(precise=flag).compile(x.partition((1024,)), x).scheduled_ir
        for flag in (False, True)
    )
    assert "pow(" in precise and "pow(" not in fast
    divisions = (op for text in (fast, precise) for op in tile.ir.parse(text).find("div"))
    assert not any(op.result.is_tile for op in divisions)


@tile.entry
def divided(z: tile.Out, x: tile.Tensor, y: tile.Tensor, d: tile.Tensor, by: tile.Const[str]):
    most, rows = tile.full(z.shape, -np.inf, tile.f32), d[:64].load(pad=1)[:, None]
    for j in range(0, y.shape[0], 32):
        scores = x[:64, :32].load(pad=0) @ y[j : j + 32, :32].load(pad=0).T
        most = tile.maximum(most, scores / {"literal": 11.3, "scalar": d[0], "rows": rows}[by])
    z.store(most)


@pytest.mark.parametrize("by", ["literal", "scalar", "rows"])
def test_a_loop_multiplies_its_products_by_a_reciprocal(device, by):
    x, y = whole((64, 32), tile.f16) / 16, whole((96, 32), tile.f16, 1) / 16
    d = np.resize(np.array([3, -7, 1e-39, 3e38, 1e25, 1e-25, np.inf], np.float32), 64)
    arguments = tile.partition(poison((64, 32)), (64, 32)), x, y, d, by
    divisor = {"literal": np.float32(11.3), "scalar": d[0], "rows": d[:, None]}[by]
    with np.errstate(over="ignore"):
        expected = ((wide(x) @ wide(y).T).astype(np.float32) / divisor).reshape(64, 3, 32).max(1)
    np.testing.assert_allclose(divided(*arguments), expected, 2 * 2.0**-23, 2.0**-147)
    assert_equal(divided.options(precise=True)(*arguments), expected)
    divisions = tile.ir.parse(divided.compile(*arguments).scheduled_ir).find("div")
    assert (64, 32) not in [op.result.shape for op in divisions]


@tile.entry
def chosen(z: tile.Out, x: tile.Tensor, d: tile.Tensor):
    total = tile.zeros(z.shape)
    for j in range(0, x.shape[0], 32):
        t = x[j : j + 32, :32].load(pad=0)
        total += tile.floor(tile.where(t @ t > 0, d[0], 0.0) / d[1])
    z.store(total)


def test_what_a_product_only_chooses_is_divided_exactly(device):
    x, d = np.ones((64, 32), np.float16), np.full(2, 41, np.float32)
    assert_equal(chosen(tile.partition(poison((32, 32)), (32, 32)), x, d), np.full((32, 32), 2))
