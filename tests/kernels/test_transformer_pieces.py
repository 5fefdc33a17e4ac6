"""Activations, rotary embedding and transposition, and the instructions that they compile to."""

import math

import numpy as np
import pytest
from support import FLOATS, assert_close, assert_equal, normal, poison, wide
from support.library import with_dtypes
from support.library_catalogue import compiled

import tiledsl as tile
from tiledsl import kernels as K

INSTRUCTIONS = {
    "residual_add": "add.f32 ld.global st.global",
    "batched_residual_add": "add.f32 ld.global st.global %ctaid.y",
    "silu": "ex2 rcp",  # The reciprocal is one instruction, and a rounded division about ten.
    "gelu": "mul.f32 ex2",
    "elementwise_mul": "mul.f32",
    "scale": "mul.f32",
    "batched_scale": "mul.f32 %ctaid.y",
    "fused_residual_rmsnorm": "rsqrt shfl",
    "fused_swiglu": "ex2 mul.f32",
    "batched_swiglu": "ex2 mul.f32 %ctaid.y",
    "rope": "ex2",
    "transpose": "ld.global st.global",
    "batched_transpose": "ld.global st.global",
}


def silu(x):
    return x / (1 + np.exp(-x))


ACTIVATIONS = {
    "silu": (K.silu, silu),
    "scale": (lambda x: K.scale(x, 0.3), lambda x: x * 0.3),
    "gelu": (
        K.gelu,
        lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    ),
    "gelu_erf": (
        lambda x: K.gelu(x, erf=True),
        lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    ),
}


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_entry_name_and_instructions(name):
    assert compiled(name).name == name and f".entry {name}(" in compiled(name).ptx
    assert [word for word in INSTRUCTIONS[name].split() if word not in compiled(name).ptx] == []


@pytest.mark.parametrize(("name", "dtype"), with_dtypes(ACTIVATIONS), ids=str)
def test_activation(device, name, dtype):
    function, reference = ACTIVATIONS[name]
    for length in (256, 4096, 2049) if dtype is tile.f32 else (2049,):
        x = normal(length, dtype) * dtype.numpy.type(3)
        assert_close(function(x), reference(wide(x)), slack=1e-6)


def test_activations_of_large_values(device):
    x = np.resize(np.float32([-1e30, -200, 200, 1e30]), 2049)
    for function in (K.silu, K.gelu):
        assert_equal(function(x), np.maximum(x, 0))


@pytest.mark.parametrize("dtype", [tile.f32, tile.bf16], ids=str)
def test_swiglu_of_the_halves_of_a_projection(device, dtype):
    gate, up = np.split(normal((5, 1400), dtype), 2, axis=1)
    assert_close(K.swiglu(gate, up), silu(wide(gate)) * wide(up))


@pytest.mark.parametrize(
    ("name", "shape", "reference"),
    [
        ("residual_add", (1024,), np.add),
        ("elementwise_mul", (1024,), np.multiply),
        ("batched_residual_add", (8, 768), np.add),
        ("batched_scale", (8, 1024), np.multiply),
        ("batched_swiglu", (8, 2048), lambda gate, up: silu(gate) * up),
    ],
)
def test_kernels_launched_directly(device, name, shape, reference):
    for length in (shape[-1], 777):
        x = normal((*shape[:-1], length))
        other = 0.25 if name == "batched_scale" else normal(x.shape, seed=1)
        out = tile.partition(poison(x.shape), (1, 1024)[-x.ndim :])
        assert_close(getattr(K.transformer, name)(out, x, other), reference(wide(x), wide(other)))


@pytest.mark.parametrize(
    ("depth", "interleaved", "dtype"),
    [(32, False, tile.f32), (64, True, tile.f32), (128, False, tile.bf16), (22, True, tile.f16)],
    ids=str,
)
def test_rope(device, depth, interleaved, dtype):
    x = normal((8, 3, depth), dtype)
    angle = (5 + np.arange(3))[:, None] * 10000.0 ** (-np.arange(0, depth, 2) / depth)
    a, b = (
        (np.s_[..., 0::2], np.s_[..., 1::2])
        if interleaved
        else (np.s_[..., : depth // 2], np.s_[..., depth // 2 :])
    )
    turned, expected = (wide(x[a]) + 1j * wide(x[b])) * np.exp(1j * angle), np.empty(x.shape)
    expected[a], expected[b] = turned.real, turned.imag
    assert_close(K.rope(x, start=5, interleaved=interleaved), expected)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_backward_is_its_transpose(device, interleaved):
    basis, dy = np.eye(8, dtype=np.float32)[:, None].repeat(3, axis=1), normal((3, 8))
    jacobian = wide(K.rope(basis, 5, interleaved=interleaved))
    assert_close(K.rope_backward(dy, 5, interleaved=interleaved), (jacobian * dy).sum(axis=2).T)


def test_rope_counts_positions_across_pieces(cpu):
    x = normal((2, 50, 64))
    assert_close(K.rope(x, theta=500.0)[:, 37:], wide(K.rope(x[:, 37:], start=37, theta=500.0)))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((64, 64), tile.f32),
        ((8, 64, 64), tile.f32),
        *zip([(77, 131), (3, 70, 9), (2, 3, 5, 33)], FLOATS),
    ],
    ids=str,
)
def test_transpose(device, shape, dtype):
    x = normal(shape, dtype)
    assert_equal(K.transpose(x), x.swapaxes(-1, -2))
