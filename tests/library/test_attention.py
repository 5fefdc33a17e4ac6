"""Attention in all its forms against float64, and its gradients against PyTorch's autograd."""

import numpy as np
import pytest
from library_support import autograd
from support import FLOATS, assert_close, normal, softmax, wide

import tiledsl as tile
from tiledsl import kernels as K

# The kernels round their weights to the dtype of `v`.
SLACK = {tile.f32: 1e-5, tile.f16: 2**-11, tile.bf16: 2**-8}


def heads(queries, keys, depth, dtype, groups=1):
    """Two heads of queries, laid out as a model has them, and `groups` of keys and values."""
    q = normal((1, queries, 2, depth), dtype).swapaxes(1, 2)
    return q, *normal((2, 1, groups, keys, depth), dtype, 1)


def hidden(q, k, causal=False, start=0):
    seen = np.tri(q.shape[-2], k.shape[-2], start) + (not causal)
    return np.where(seen, 0, -np.inf)


def reference(q, k, v, causal=False, scale=None, start=0):
    """The result and the log of the sum of exponentials. Heads come before the sequence."""
    k, v = (wide(x).repeat(q.shape[-3] // k.shape[-3], axis=-3) for x in (k, v))
    scores = wide(q) @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores += hidden(q, k, causal, start)
    return softmax(scores) @ v, np.logaddexp.reduce(scores, axis=-1)


def check_attention(queries, keys, depth, dtype, groups=1, **options):
    arrays = heads(queries, keys, depth, dtype, groups)
    y, lse = K.attention(*arrays, **options, return_lse=True)
    expected = reference(*arrays, **options)
    assert_close(y, expected[0], SLACK[dtype])
    assert_close(lse, expected[1])
    return *arrays, y, lse


def check_gradients(queries, keys, depth, dtype, groups=1, causal=False, scale=None, start=0):
    torch, options = pytest.importorskip("torch"), {"causal": causal, "scale": scale}
    q, k, v, y, lse = check_attention(queries, keys, depth, dtype, groups, start=start, **options)
    dy, mask = normal(q.shape, dtype, 2), torch.tensor(hidden(q, k, causal, start))

    def formula(q, k, v):
        k, v = (x.repeat_interleave(2 // groups, dim=1) for x in (k, v))
        return torch.softmax(q @ k.mT * (depth**-0.5 if scale is None else scale) + mask, -1) @ v

    gradients = K.attention_backward(dy, q, k, v, y, lse, start=start, **options)
    for actual, expected in zip(gradients, autograd(torch, formula, dy, q, k, v)):
        # `y` and the gradient of the scores are rounded too.
        assert_close(actual, expected, 2 * SLACK[dtype])


def test_attention(device):
    arrays = heads(5, 140, 40, tile.f16, groups=2)
    assert_close(K.attention(*arrays), reference(*arrays)[0], SLACK[tile.f16])


@pytest.mark.parametrize(
    ("queries", "keys", "depth", "dtype", "start"),
    [(140, 150, 32, tile.bf16, 10), (40, 35, 8, tile.f32, 0)],
    ids=str,
)
def test_causal_attention_and_its_gradients(device, queries, keys, depth, dtype, start):
    check_gradients(queries, keys, depth, dtype, causal=True, start=start)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "start"),
    [(1, 2, 1), (33, 100, 0), (33, 100, 67), (100, 33, 0), (64, 64, 99)],
)
def test_unequal_lengths(cpu, queries, keys, start, causal):
    check_gradients(queries, keys, 16, tile.f32, groups=2, causal=causal, start=start)


@pytest.mark.parametrize("scale", [0.7, -0.4, 0])
def test_any_scale(cpu, scale):
    check_gradients(40, 40, 16, tile.f32, causal=True, scale=scale)


@pytest.mark.parametrize("target", ["sm_90a", "sm_89"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("depth", [64, 80, 96, 128, 256])
def test_common_depths(gpu, monkeypatch, target, depth, dtype):
    """sm_89 has the least shared memory."""
    monkeypatch.setenv("TILEDSL_TARGET", "" if target == "sm_90a" else target)
    check_gradients(515, 515, depth, dtype, causal=dtype is not tile.f16)
