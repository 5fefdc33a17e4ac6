"""Elementwise functions, sums and movement take integers, bools, f64 and numbers as NumPy does."""

import itertools

import numpy as np
import pytest
from support import assert_equal

import tiledsl as tile
from tiledsl import kernels as K

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
PAIRS = [
    *(("?", "?"), ("?", "u1"), ("i1", "u1"), ("i4", "i4"), ("i8", "u8"), ("u8", "i1")),
    *(("u4", "i4"), ("i1", "f2"), ("f2", "i2"), ("i4", "f4"), ("f4", "f8"), ("i8", "i8")),
]
COMPARISONS = ["equal", "greater", "greater_equal", "less", "less_equal"]
BINARY = {
    **{name: getattr(np, name) for name in ["add", "pow", "fmod", "minimum", "maximum"]},
    **{name: getattr(np, name) for name in COMPARISONS},
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "sum2": np.add},
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def extremes(dtype):
    """Some are neighbours that f32 or f64 would confuse."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        return np.array([0, 1, -2.5, 0.1, 2049, 2.0**24, 2.0**63, np.inf, np.nan]).astype(dtype)
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = 0, 1, 3, -1, -7, 2049, 2**24 + 1, 2**63 - 1, 2**63, least, most - 1, most
    return np.array([each for each in values if least <= each <= most], dtype)


def assert_as_numpy(actual, expected, is_exact=True):
    assert actual.dtype == expected.dtype
    if is_exact or expected.dtype.kind != "f":
        assert_equal(actual, expected)
    else:
        np.testing.assert_allclose(actual, expected, 8 * np.finfo(expected.dtype).eps)


def check_binary(name, first, second):
    a, b = extremes(first)[:, None], extremes(second)
    if name == "pow":
        b = b[(b >= 0) & (b <= 3)]
    if name == "sub" and first == second == "?":
        with pytest.raises(tile.LaunchError, match="bools"):
            K.sub(a, b)
    else:
        assert_as_numpy(getattr(K, name)(a, b), BINARY[name](a, b), name != "pow")


@pytest.mark.parametrize("name", BINARY)
def test_pairs_of_dtypes(cpu, name):
    for pair in PAIRS:
        check_binary(name, *pair)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("name", BINARY)
def test_pairs_of_dtypes_on_a_gpu(device, name):
    for pair in PAIRS:
        check_binary(name, *pair)


def test_every_pair_is_promoted_as_in_numpy(cpu):
    for first, second in itertools.combinations_with_replacement(DTYPES, 2):
        check_binary("maximum", first, second)


def test_bf16_is_promoted_as_f16_is(cpu):
    x = np.ones(1, tile.bf16.numpy)
    found = [K.add(x, np.ones(1, each)).dtype.name for each in ("?", "u1", "i2", "i4", "f2")]
    assert found == ["bfloat16", "bfloat16", "float32", "float64", "float32"]


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "u8", "f2", "f4"])
def test_python_numbers(cpu, dtype):
    x = extremes(dtype)
    for name, number in itertools.product(["add", "mul", "div", "less"], [True, 3, 0.1]):
        assert_as_numpy(getattr(K, name)(x, number), BINARY[name](x, number))
        assert_as_numpy(getattr(K, name)(number, x), BINARY[name](number, x))


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "u8", "f4"])
def test_a_numpy_scalar_counts_as_its_python_number(cpu, dtype):
    x = extremes(dtype)
    for scalar in np.True_, np.int8(3), np.int64(3), np.uint64(3), np.float32(0.5):
        assert_as_numpy(K.add(x, scalar), x + scalar.item())
        assert_as_numpy(K.less(scalar, x), scalar.item() < x)
        assert_as_numpy(K.clip(x, scalar), np.maximum(x, scalar.item()))


def test_an_integer_that_does_not_fit_is_only_compared(cpu):
    x = extremes("u1")
    for number in -1, 256, 2**64 - 1, 2**64, -(2**70):
        assert_equal(K.less(x, number), x < number)
        with pytest.raises(tile.LaunchError, match=f"`b` is {number}, which u8 cannot hold"):
            K.add(x, number)
    assert_equal(K.add(extremes("u8"), 2**64 - 1), extremes("u8") + (2**64 - 1))


def test_where_and_clip(device):
    x, y = extremes("i8"), extremes("i8")[::-1]
    for arguments in (x, x, y), (x > 0, 1, 0), (x, 0.5, y):
        assert_as_numpy(K.where(*arguments), np.where(*arguments))
    for bounds in (-3, 2**62 + 1), (None, y), (0.5, None), (-(2**70), 5):
        assert_as_numpy(K.clip(x, *bounds), np.clip(x, *bounds))
    assert_as_numpy(K.clip(z := extremes("f8"), 0.1, 2**24 + 1), np.clip(z, 0.1, 2**24 + 1))


@pytest.mark.parametrize("dtype", ["i4", "f8"])
def test_functions_that_give_fractions(device, dtype):
    x = np.arange(-5, 6).astype(dtype)
    silu = x / (1 + np.exp(-x))
    assert_as_numpy(K.scale(x, 0.1), x * 0.1)
    assert_as_numpy(K.mean2(x, x[:1]), (x + x[:1]) / 2)
    assert_as_numpy(K.silu(x), silu, is_exact=False)
    assert_as_numpy(K.swiglu(x, x), silu * x, is_exact=False)


@pytest.mark.devices("cpu", "sim-sm_90a", "cuda")
@pytest.mark.parametrize("dtype", ["?", "i1", "u4", "f8"])
@pytest.mark.parametrize("name", ["sum", "cumsum"])
def test_sums_are_exact(device, name, dtype):
    """The terms overflow their own dtype, and f32 would round them."""
    x = (np.arange(300) * 100_000_007 % (1 << 33) >> (dtype == "?") * 32).astype(dtype)
    assert_as_numpy(getattr(K, name)(x), np.asarray(getattr(np, name)(x)))
    if device != "sim":
        x = x.reshape(100, 3)
        assert_as_numpy(getattr(K, name)(x, 0), getattr(np, name)(x, 0))


@pytest.mark.devices("cpu", "cuda")
def test_a_running_sum_of_many_pieces_is_exact(device):
    x = np.full(70_000, 2**40 + 1)
    assert_as_numpy(K.cumsum(x), np.cumsum(x))


@pytest.mark.parametrize("dtype", ["?", "i2", "u8", "f8"])
def test_movement(device, dtype):
    x = np.resize(extremes(dtype), (5, 7))
    assert_as_numpy(K.transpose(x), x.T)
    outside = np.full(7, np.nan if dtype == "f8" else 0, dtype)
    assert_as_numpy(K.embedding(x, np.array([4, 5, 0])), np.stack([x[4], outside, x[0]]))


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("length", [40, 5001])
@pytest.mark.parametrize("dtype", ["i1", "i8", "u8", "f8"])
def test_topk(device, dtype, length):
    least = extremes(dtype)[~np.isnan(extremes(dtype))].min()
    x = np.full((2, length), least)
    x[0, -3:] = extremes(dtype)[1:4]
    values, places = K.topk(x, 4)
    expected = [sorted(range(length), key=row.item, reverse=True)[:4] for row in x]
    assert places.tolist() == expected
    assert_as_numpy(values, np.take_along_axis(x, places, 1))
