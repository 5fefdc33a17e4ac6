"""Bitcasts between widths, `nextafter`, stochastic rounding, and the questions about dtypes."""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from support import apply, assert_equal, poison, wide

import tiledsl as tile

BYTES = np.random.default_rng(0).integers(0, 64, (3, 24), np.uint8)
"""As floats of any width, none is a NaN."""
WIDTHS = [tile.u8, tile.bf16, tile.f64, tile.i32, tile.u8, tile.f64, tile.f8e4m3]


@pytest.mark.parametrize(("old", "new"), [*itertools.pairwise(WIDTHS)])
def test_another_width_scales_the_last_axis_and_its_edge(old, new, device):
    x, expected = BYTES.view(old.numpy), poison((4, 32 // new.itemsize), new)
    expected[:3, : 24 // new.itemsize] = BYTES.view(new.numpy)
    tiles = [(4, 32 // old.itemsize)]
    found = apply(lambda t: t.bitcast(new), x, shape=expected.shape, dtype=new, tiles=tiles)
    assert_equal(found, expected)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("size", [4, 8])
def test_a_wide_value_is_missing_if_any_of_its_parts_is(size, order, device):
    x = BYTES[0, : size - 1]
    expected = [*x[: size - 4].view(np.int32), -1][::order]

    def joined(t):
        return t.reshape(-1, 4)[::order].ravel().view(tile.i32).fill(-1)

    assert_equal(apply(joined, x, shape=(size // 4,), dtype=tile.i32, tiles=[(size,)]), expected)


def test_a_bool_is_a_byte(cpu):
    x = np.array([True, False, True, True])
    assert_equal(apply(lambda t: t.view(np.int16), x, shape=(2,), dtype=tile.i16), x.view(np.int16))


@pytest.mark.parametrize("dtype", [tile.f16, tile.bf16, tile.f32, tile.f64])
def test_nextafter_has_numpys_bits(dtype, device):
    info = ml_dtypes.finfo(dtype.numpy)
    sizes = [0, info.smallest_subnormal, info.tiny, 1, info.max, np.inf, np.nan]
    x = np.outer([1, -1], wide(sizes)).ravel().astype(dtype.numpy)
    with np.errstate(all="ignore"):
        expected = np.nextafter(x[:, None], x)
    found = apply(lambda t: tile.nextafter(t[:, None], t), x, shape=expected.shape)
    assert_equal(found, expected)
    differ = (wide(x)[:, None] != wide(x)) & ~np.isnan(wide(expected))
    assert_equal(np.signbit(wide(found))[differ], np.signbit(wide(expected))[differ])


def by_the_definition(x, random, dtype):
    if not math.isfinite(x):
        return x
    step = 1
    if dtype.is_float:
        info = tile.finfo(dtype)
        step = Fraction(2) ** (math.frexp(max(abs(x), info.tiny))[1] - 1) * Fraction(info.eps)
    return math.copysign(int(Fraction(abs(x)) / step + Fraction(random, 1 << 32)) * step, x)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((tile.f32, new) for new in (tile.bf16, tile.f16, tile.f8e4m3, tile.tf32, tile.i8)),
        *((tile.f64, new) for new in (tile.f32, tile.f16, tile.i64)),
        (tile.bf16, tile.f8e5m2),
        (tile.f16, tile.f32),
    ],
)
def test_stochastic_rounding_adds_a_fraction_of_a_step_and_truncates(old, new, device):
    rng = np.random.default_rng(0)
    edges = [tile.finfo(new).tiny, tile.finfo(new).max] if new.is_float else [1, 127]
    sizes = np.outer([*edges, 1], [1, 0.99999, 1.001, 0.3, 1e-3, 1e-9, *rng.random(10) * 2]).ravel()
    with np.errstate(all="ignore"):
        x = np.outer([1, -1], [*sizes, 0, np.inf, np.nan]).ravel().astype(old.numpy)
    random = rng.integers(0, 1 << 32, (4, len(x)), np.uint32)
    random[0], random[1] = 0, (1 << 32) - 1
    exact = np.vectorize(by_the_definition, otypes=[float], excluded=[2])(
        wide(x), random.astype(object), new
    )
    stored = tile.f32 if new is tile.tf32 else new
    found = apply(lambda t, r: t.astype(new, random=r), x, random, shape=exact.shape, dtype=stored)
    # What the dtype cannot hold overflows or saturates as in a plain cast.
    assert_equal(found, apply(lambda t: t.astype(new), exact, dtype=stored))


def test_stochastic_rounding_is_right_on_average_and_keeps_gaps(cpu):
    def rounded(t):
        return t.astype(tile.bf16, random=tile.randint(7, tile.arange(1 << 14))[:, None]).mean(0)

    x = np.array([1.001, -3.14159], np.float32)
    found = apply(rounded, x, shape=(3,), tiles=[(3,)])
    assert np.allclose(found[:2], x, rtol=0, atol=2e-4) and np.isnan(found[2])


def test_casts_are_safe_where_every_value_survives():
    names = "bool i8 i16 i32 i64 u8 u16 u32 u64 f16 f32 f64"
    for old, new in itertools.product([getattr(tile, n) for n in names.split()], repeat=2):
        assert tile.can_cast(old, new) == np.can_cast(old.numpy, new.numpy), (old, new)
    narrow = [tile.f8e4m3, tile.f8e5m2, tile.f16, tile.bf16, tile.i8, tile.u8]
    for old, new in itertools.product(narrow, narrow[:4]):
        values = wide(np.arange(1 << old.bits).astype(f"u{old.itemsize}").view(old.numpy))
        with np.errstate(all="ignore"):
            survives = np.array_equal(wide(values.astype(new.numpy)), values, equal_nan=True)
        assert tile.can_cast(old, new) == survives, (old, new)


def test_the_host_may_ask_about_dtypes():
    assert tile.finfo(tile.tf32).eps == tile.finfo(np.float16).eps == 2**-10
    assert tile.finfo(tile.f8e4m3).max == 448 and tile.iinfo(BYTES).max == 255
    assert tile.result_type(tile.f16, tile.bf16) is tile.result_type(tile.i8, 0.5) is tile.f32
    assert tile.isdtype(tile.bf16, ("bool", "real floating")) and not tile.isdtype(int, tile.i32)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda t: t.bitcast(tile.f64), "a multiple of 2"),
        (lambda t: t[0].bitcast(tile.u8), r"add one with t\[None\]"),
        (lambda t: t.bitcast(bool), "t != 0"),
        (lambda t: t.astype(tile.f16, random=t), "is a u32 tile"),
        (lambda t: t.astype(int).astype(tile.f16, random=t.astype(tile.u32)), "only floats"),
        (lambda t: np.finfo(t.astype(int).dtype), "tile.iinfo"),
        (lambda t: tile.iinfo(t), "tile.finfo"),
        (lambda t: tile.isdtype(t.dtype, "float"), "real floating"),
    ],
)
def test_a_mistake_with_bits_is_refused(function, message, cpu):
    with pytest.raises(tile.CompileError, match=message):
        apply(function, np.ones(3, np.float32))
