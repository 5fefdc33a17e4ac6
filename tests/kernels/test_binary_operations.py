"""Binary operations and their gradients, against float64 and against PyTorch's autograd."""

import itertools

import numpy as np
import pytest
from support import FLOATS, assert_close, assert_equal, normal, poison, whole, wide
from support.library import autograd, with_dtypes

import tiledsl as tile
from tiledsl import kernels as K

LENGTH = 1024 + 77
ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "fmod": np.fmod,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "sum2": np.add,
    "mean2": lambda a, b: (a + b) / 2,
}
COMPARISONS = ["equal", "greater", "greater_equal", "less", "less_equal"]
DERIVATIVES = {
    "sub": lambda a, b: (1, -1),
    "sum2": lambda a, b: (1, 1),
    "mean2": lambda a, b: (0.5, 0.5),
    "mul": lambda a, b: (b, a),
    "div": lambda a, b: (1 / b, -a / b**2),
    "pow": lambda a, b: (b * a ** (b - 1), a**b * np.log(a)),
    "minimum": lambda a, b: ((a < b) + (a == b) / 2, (b < a) + (a == b) / 2),
    "maximum": lambda a, b: ((a > b) + (a == b) / 2, (b > a) + (a == b) / 2),
}
EDGES = np.array([0, 1, -1, 2, -2, 0.5, np.inf, np.nan], np.float32)


def operands(name, dtype):
    """They tie in places, and keep powers and quotients within the range of f16."""
    a, b = (normal(LENGTH, seed=seed) for seed in (1, 2))
    a, b = np.abs(a) + 0.5 if name == "pow" else a, b + np.sign(b) / 4
    a[::7] = b[::7] = 1.5
    return a.astype(dtype.numpy), b.astype(dtype.numpy)


def backward(name, dy, a, b):
    needs_operands = name not in ("sub", "sum2", "mean2")
    return getattr(K, f"{name}_backward")(dy, *((a, b) if needs_operands else ()))


def assert_each_close(actual, expected):
    """Every element to its own size, above the subnormals of f16."""
    assert_close(actual, expected)
    np.testing.assert_allclose(wide(actual), expected, 2**-8 if actual.itemsize < 4 else 1e-5, 1e-7)


@pytest.mark.parametrize(("name", "dtype"), with_dtypes(ARITHMETIC), ids=str)
def test_arithmetic(device, name, dtype):
    a, b = operands(name, dtype)
    out = getattr(K, name)(a, b)
    assert out.dtype == dtype.numpy
    assert_each_close(out, ARITHMETIC[name](wide(a), wide(b)))


@pytest.mark.parametrize(("name", "dtype"), with_dtypes(COMPARISONS), ids=str)
def test_comparison(device, name, dtype):
    a, b = operands(name, dtype)
    a[3] = b[4] = np.nan
    out = getattr(K, name)(a, b, out=None if dtype is tile.f32 else poison(LENGTH, dtype))
    assert out.dtype == (bool if dtype is tile.f32 else dtype.numpy)
    assert_equal(out, getattr(np, name)(wide(a), wide(b)))


def test_the_mean_of_large_values_is_finite(cpu):
    large = np.full(3, 3e38, np.float32)
    assert_equal(K.mean2(large, large), large)


@pytest.mark.parametrize(("kind", "dtype"), [(tile.bool, tile.f32), (tile.f32, tile.bf16)], ids=str)
def test_where(device, kind, dtype):
    condition = whole((5, 1), limit=1, seed=2).astype(kind.numpy)
    a, b = normal((5, 300), dtype), normal(300, dtype, 1)
    assert_equal(K.where(condition, a, b), np.where(condition != 0, a, b))
    da, db = K.where_backward(a, condition)
    assert_equal(da, wide(a) * (condition != 0))
    assert_equal(db, wide(a) * (condition == 0))


@pytest.mark.parametrize("dtype", [tile.f32, tile.f16], ids=str)
def test_clip(device, dtype):
    x, dy = normal(LENGTH, dtype), normal(LENGTH, dtype, 1)
    x[:3] = -0.5, 1, np.nan
    for low, high in [(-0.5, 1), (None, 1), (1, -0.5)]:
        assert_equal(K.clip(x, low, high), np.clip(x, low, high))
        inside = (x >= (low or -np.inf)) & (x <= high)
        assert_equal(K.clip_backward(dy, x, low, high), np.where(inside, dy, 0))


@pytest.mark.parametrize(("name", "dtype"), with_dtypes(DERIVATIVES), ids=str)
def test_gradient(device, name, dtype):
    (a, b), dy = operands(name, dtype), normal(LENGTH, dtype)
    for gradient, slope in zip(backward(name, dy, a, b), DERIVATIVES[name](wide(a), wide(b))):
        assert gradient.dtype == dtype.numpy
        assert_each_close(gradient, wide(dy) * slope)


def test_the_gradient_of_a_power_of_zero(device):
    a, b = np.zeros(LENGTH, np.float32), np.resize(np.float32([0, 1, 2]), LENGTH)
    da, db = K.pow_backward(np.ones(LENGTH, np.float32), a, b)
    assert_equal(da, b == 1)
    assert_equal(db, a)


def test_the_gradient_of_a_broadcast_operand_is_summed(device):
    a, b, dy = normal((3, 1, 70), tile.bf16), normal((5, 1), seed=1), normal((3, 5, 70), seed=2)
    da, db = K.mul_backward(dy, a, b)
    assert (da.dtype, db.dtype) == (a.dtype, b.dtype)
    assert_close(da, (wide(dy) * b).sum(axis=1, keepdims=True))
    assert_close(db, (wide(dy) * wide(a)).sum(axis=(0, 2))[:, None])


def in_torch(name):
    torch = pytest.importorskip("torch")
    return {"sum2": torch.add, "mean2": lambda a, b: (a + b) / 2}.get(name) or getattr(torch, name)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", DERIVATIVES)
@pytest.mark.devices("cpu", "cuda")
def test_gradient_against_autograd(device, name, dtype):
    (a, b), dy = operands(name, dtype), normal(LENGTH, dtype)
    for ours, theirs in zip(backward(name, dy, a, b), autograd(in_torch(name), dy, a, b)):
        assert_each_close(ours, theirs)


@pytest.mark.parametrize("name", DERIVATIVES)
@pytest.mark.devices("cpu", "cuda")
def test_edges_against_autograd(device, name):
    a, b = np.array(list(itertools.product(EDGES, EDGES))).T
    dy = normal(len(a))
    for ours, theirs in zip(backward(name, dy, a, b), autograd(in_torch(name), dy, a, b)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


@pytest.mark.devices("cpu", "cuda")
def test_where_and_clip_against_autograd(device):
    dy, condition = normal(len(EDGES)), EDGES > 0
    expected = autograd(lambda a, b: a.where(a.new_tensor(EDGES) > 0, b), dy, dy, dy)
    assert_equal(np.array(K.where_backward(dy, condition)), expected)
    (expected,) = autograd(lambda x: x.clamp(-1, 1), dy, EDGES)
    assert_equal(K.clip_backward(dy, EDGES, -1, 1), expected)
