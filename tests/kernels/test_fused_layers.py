"""The gated layer, residuals, and the rotary embedding of queries and keys, against f64."""

import re

import numpy as np
import pytest
from support import assert_close, assert_equal, normal, poison, whole, wide
from support.library import autograd, scattered

import tiledsl as tile
from tiledsl import kernels as K

torch = pytest.importorskip("torch")
F = torch.nn.functional

ACTIVATIONS = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_erf": F.gelu,
}


def check_gated(shape, width, dtype, activation, has_down, arrange=np.asarray):
    x, depth = arrange(normal(shape, dtype)), shape[-1]
    gate, up, down = [
        (normal(sides, seed=seed) / np.sqrt(sides[1])).astype(dtype.numpy)
        for seed, sides in enumerate([(width, depth), (width, depth), (depth + 8, width)], 1)
    ]

    def theirs(x, gate, up, down=None):
        y = ACTIVATIONS[activation](x @ gate.T) * (x @ up.T)
        return y if down is None else y @ down.T

    y, g, u = K.gated_linear(x, gate, up, activation, return_products=True)
    assert_close(y, theirs(*(torch.tensor(wide(each)) for each in (x, gate, up))).numpy())
    assert_close(u, wide(x) @ wide(up).T)
    dy = arrange(normal((*shape[:-1], depth + 8 if has_down else width), dtype, seed=4))
    found = K.gated_linear_backward(
        dy, x, gate, up, g, u, activation, down=down if has_down else None
    )
    expected = autograd(theirs, dy, x, gate, up, *[down] * has_down)
    for ours, exact in zip(found, expected, strict=True):  # `g`, `dg` and `z` are rounded.
        assert_close(ours, exact, {tile.f32: 1e-5, tile.f16: 1e-3, tile.bf16: 8e-3}[dtype])


def test_a_gated_mlp(device):
    check_gated((70, 40), 72, tile.bf16, "silu", True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(cpu, activation):
    check_gated((2, 5, 19), 35, tile.f32, activation, False, scattered)


@pytest.mark.parametrize(("shape", "width"), [((0, 8), 8), ((8,), 1), ((3, 8), 0)], ids=str)
def test_small_gated_layers(cpu, shape, width):
    check_gated(shape, width, tile.f16, "gelu", True)


@pytest.mark.parametrize("dtype", [tile.bf16, tile.f16, tile.f32], ids=str)
@pytest.mark.parametrize(
    ("rows", "depth", "width"), [(4096, 1024, 2048), (1001, 300, 777), (2, 512, 4096)]
)
def test_large_gated_layers(gpu, dtype, rows, depth, width):
    check_gated((rows, depth), width, dtype, "silu", True)


def test_only_the_named_gradients_are_made(cpu):
    x, gate, up = normal((3, 8, 8))
    y, *kept = K.gated_linear(x, gate, up, return_products=True)
    assert_equal(K.gated_linear(x, gate, up, out=scattered(poison((8, 8)))), y)
    dx, _, dup, _ = K.gated_linear_backward(y, x, gate, up, *kept, down=up)
    assert_equal(
        K.gated_linear_backward(y, x, gate, up, *kept, down=up, wrt=("up", "x")), [dup, dx]
    )


@pytest.mark.parametrize("depth", [40, 9000], ids=["whole", "split"])
def test_a_residual_follows_the_activation(cpu, depth):
    a, b, residual = whole((2, 3, depth)), whole((depth, 5), seed=1), whole((2, 3, 5), seed=2)
    expected = np.maximum(a @ b + b[0], 0) + residual
    y = K.matmul(a, b, bias=b[0], activation="relu", residual=residual, out=residual)
    assert_equal(y, expected)


def check_added_norm(shape, dtype):
    (x, residual, dy, skip), weight = normal((4, *shape), dtype), normal(shape[-1], dtype, 1)

    def theirs(total, weight):
        return F.rms_norm(total, weight.shape, 1 + weight, 0.01)

    y, total = K.add_rms_norm(x, residual, weight, 0.01, offset=1)
    assert_equal(total, x + residual)
    assert_close(y, theirs(torch.tensor(wide(total)), torch.tensor(wide(weight))).numpy())
    dx, dweight = K.rms_norm_backward(dy, total, weight, 0.01, offset=1, skip=skip)
    expected = autograd(theirs, dy, total, weight)
    assert_close(dx, expected[0] + wide(skip))
    assert_close(dweight, expected[1])


def test_a_norm_with_its_sum_and_an_offset(device):
    check_added_norm((2, 3, 4, 40), tile.bf16)


def test_the_same_on_rows_that_take_a_loop(cpu, monkeypatch):
    monkeypatch.setenv("TILEDSL_TARGET", "sm_80")
    check_added_norm((2, 33000), tile.f32)


def check_rope(q, k, table, interleaved):
    angle, pairs = normal(table, seed=2), table[-1]
    halves = np.s_[..., :pairs], np.s_[..., pairs : 2 * pairs]
    a, b = (np.s_[..., 0 : 2 * pairs : 2], np.s_[..., 1 : 2 * pairs : 2]) if interleaved else halves
    cos, sin = (np.concatenate([f(angle)] * 2, -1)[..., :pairs] for f in (np.cos, np.sin))
    for x, y in zip((q, k), K.rope_qk(q, k, cos, sin, interleaved), strict=True):
        turned = (wide(x[a]) + 1j * wide(x[b])) * np.exp(1j * wide(angle))[..., None, :]
        expected = wide(x)
        expected[a], expected[b] = turned.real, turned.imag
        assert_close(y, expected)


@pytest.mark.parametrize(("table", "interleaved"), [((2, 7, 16), False), ((7, 6), True)], ids=str)
def test_rope_on_the_parts_of_one_projection(device, table, interleaved):
    q, k, _ = np.split(normal((2, 7, 8, 32), tile.bf16), [6, 7], axis=2)
    check_rope(q, k, table, interleaved)


@pytest.mark.parametrize("shape", [(2, 70, 3, 21), (2, 0, 3, 20)], ids=str)
def test_rope_at_other_sizes(cpu, shape):
    check_rope(normal(shape), normal((*shape[:2], 1, shape[3]), tile.f16), (1, shape[1], 10), False)


def test_rope_is_undone_in_place(cpu):
    (q, k), angle = normal((2, 2, 5, 3, 8)), normal((5, 4))
    both = K.rope_qk(q, k, np.cos(angle), np.sin(angle))
    K.rope_qk(*both, np.cos(angle), np.sin(angle), inverse=True, out=both)
    assert_close(np.array(both), wide([q, k]))


X, HEADS = normal((3, 4)), normal((2, 3, 2, 8))
MISTAKES = {
    "`gate` has shape (4, 3), not (outputs, 4)": lambda: K.gated_linear(X, X.T, X.T),
    "`up` has shape (2, 4), not (3, 4)": lambda: K.gated_linear(X, X, X[:2]),
    "`activation` is 'elu', not one of": lambda: K.gated_linear(X, X, X, "elu"),
    "`g` has shape (3, 4), not (3, 3)": lambda: K.gated_linear_backward(*[X] * 6),
    "`down` has shape (3, 4)": lambda: K.gated_linear_backward(*[X] * 4, *[X[:, :3]] * 2, down=X),
    "`residual` has shape (3, 4), which does not": lambda: K.matmul(X, X.T, residual=X),
    "`residual` has shape (4,)": lambda: K.add_rms_norm(X, X[0]),
    "`out[1]` shares memory with `x`": lambda: K.add_rms_norm(X, X + 1, out=(X + 2, X)),
    "`skip` has shape (4,)": lambda: K.rms_norm_backward(X, X, skip=X[0]),
    "`offset` must be a number": lambda: K.rms_norm(X, offset=None),
    "`q` has shape (3, 4), not (batch,": lambda: K.rope_qk(X, HEADS, X, X),
    "`k` has shape (2, 2, 3, 8)": lambda: K.rope_qk(HEADS, HEADS.swapaxes(1, 2), X, X),
    "`cos` has shape (4, 3), not (3, pairs)": lambda: K.rope_qk(HEADS, HEADS, X.T, X.T),
    "`k` has no heads": lambda: K.rope_qk(HEADS, HEADS[:, :, :0], X, X),
    "`cos` has 8 pairs": lambda: K.rope_qk(HEADS, HEADS, *[HEADS[:, :, 0]] * 2),
    "`sin` has shape (3, 2)": lambda: K.rope_qk(HEADS, HEADS, X, X[:, :2]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_an_error_names_the_argument(cpu, message):
    with pytest.raises(tile.LaunchError, match=re.escape(f"argument {message}")):
        MISTAKES[message]()
