"""`matmul` and `attention` against float64, and their default pieces on every target."""

import numpy as np
import pytest
from support import FLOATS, assert_close, assert_equal, normal, poison, softmax, whole, wide

import tiledsl as tile
from tiledsl import kernels as K


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ((70, 136), (136, 72), tile.bf16),
        ((37, 50), (50, 21), tile.f32),
        ((2, 1, 40, 72), (3, 72, 24), tile.f16),
        ((2, 5, 67), (67,), tile.bf16),
    ],
    ids=str,
)
def test_matmul(device, left, right, dtype):
    a, b = normal(left, dtype), normal(right, dtype, 1)
    out = K.matmul(a, b)
    assert out.dtype == dtype.numpy
    assert_close(out, wide(a) @ wide(b))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((4, 5), (2, 5, 3)),
        ((2, 4, 5), (5, 3)),
        ((4, 0), (0, 3)),
        ((0, 4, 5), (5, 3)),
    ],
    ids=str,
)
def test_shapes_are_as_in_numpy(cpu, left, right):
    a, b = whole(left, tile.f16), whole(right, tile.f16, 1)
    expected = wide(a) @ wide(b)
    assert_equal(K.matmul(a, b), expected)
    assert_equal(K.matmul(a.T.copy().T, b, out=poison(expected.shape[::-1]).T), expected)


def check_attention(queries, keys, depth, dtype, causal, scale=None):
    q = normal((1, queries, 2, depth), dtype).swapaxes(1, 2)
    k, v = normal((2, 1, 2, keys, depth), dtype, 1)
    scores = wide(q) @ wide(k).swapaxes(2, 3) * (scale or depth**-0.5)
    expected = softmax(np.where(np.tri(queries, keys) + (not causal), scores, -np.inf)) @ wide(v)
    # The kernels round their weights to the dtype of `v`.
    slack = {tile.f32: 1e-5, tile.f16: 2**-11, tile.bf16: 2**-8}[dtype]
    assert_close(K.attention(q, k, v, causal, scale), expected, slack)


@pytest.mark.parametrize(
    ("queries", "keys", "depth", "dtype", "causal"),
    [(150, 150, 64, tile.bf16, True), (5, 140, 40, tile.f16, False), (40, 35, 8, tile.f32, True)],
    ids=str,
)
def test_attention(device, queries, keys, depth, dtype, causal):
    check_attention(queries, keys, depth, dtype, causal)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (33, 100), (100, 33), (64, 64)])
def test_attention_with_unequal_lengths_and_a_scale(cpu, queries, keys, causal):
    check_attention(queries, keys, 16, tile.f32, causal, scale=-0.4)


@pytest.mark.parametrize("target", ["sm_90a", "sm_89"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("depth", [64, 80, 96, 128, 256])
def test_attention_at_common_depths(gpu, monkeypatch, target, depth, dtype):
    """sm_89 has the least shared memory."""
    monkeypatch.setenv("TILEDSL_TARGET", "" if target == "sm_90a" else target)
    for causal in (False, True):
        check_attention(515, 515, depth, dtype, causal)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
@pytest.mark.parametrize("sizes", [(2100, 2056, 200), (1500, 1401, 99), (3, 9000, 264)], ids=str)
def test_matmul_in_large_pieces(gpu, sizes, batch, dtype):
    m, n, k = sizes
    a, b = normal((*batch, m, k), dtype), normal((*batch, n, k), dtype, 1).swapaxes(-1, -2)
    assert_close(K.matmul(a, b), wide(a) @ wide(b))
