"""Attention in all its forms against float64, and its gradients against PyTorch's autograd."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from support import FLOATS, assert_close, normal, poison, softmax, wide
from support.library import autograd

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


def reference(q, k, v, causal=False, scale=None, start=0, softcap=None):
    """The result and the log of the sum of exponentials. Heads come before the sequence."""
    k, v = (wide(x).repeat(q.shape[-3] // k.shape[-3], axis=-3) for x in (k, v))
    scores = wide(q) @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    scores += hidden(q, k, causal, start)
    return softmax(scores) @ v, np.logaddexp.reduce(scores, axis=-1)


def check_attention(queries, keys, depth, dtype, groups=1, **options):
    arrays = heads(queries, keys, depth, dtype, groups)
    y, lse = K.attention(*arrays, **options, return_lse=True)
    expected = reference(*arrays, **options)
    assert_close(y, expected[0], SLACK[dtype])
    assert_close(lse, expected[1])
    return *arrays, y, lse


def check_gradients(
    queries, keys, depth, dtype, groups=1, causal=False, scale=None, start=0, ordered=True
):
    torch, options = pytest.importorskip("torch"), {"causal": causal, "scale": scale}
    q, k, v, y, lse = check_attention(queries, keys, depth, dtype, groups, start=start, **options)
    dy, mask = normal(q.shape, dtype, 2), torch.tensor(hidden(q, k, causal, start))

    def formula(q, k, v):
        k, v = (x.repeat_interleave(2 // groups, dim=1) for x in (k, v))
        return torch.softmax(q @ k.mT * (depth**-0.5 if scale is None else scale) + mask, -1) @ v

    gradients = K.attention_backward(dy, q, k, v, y, lse, start=start, ordered=ordered, **options)
    for actual, expected in zip(gradients, autograd(formula, dy, q, k, v)):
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


@pytest.mark.devices("sim-sm_90a", "cuda")
@pytest.mark.parametrize(
    ("queries", "depth", "dtype", "scale"),
    [(70, 64, tile.bf16, None), (33, 128, tile.f16, -0.1)],
    ids=str,
)
def test_gradients_in_no_order(device, queries, depth, dtype, scale):
    check_gradients(queries, 2048, depth, dtype, scale=scale, ordered=False)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("depth", [64, 128])
def test_gradients_in_no_order_under_load(device, depth):
    q, dy = map(tile.device.asarray, normal((2, 3, 12, 1000, depth), tile.f16))
    k, v = map(tile.device.asarray, normal((2, 3, 6, 4096, depth), tile.f16, 1))
    arguments = dy, q, k, v, *K.attention(q, k, v, return_lse=True)
    expected = [wide(x.numpy()) for x in K.attention_backward(*arguments)]
    for _ in range(10):
        for actual, right in zip(K.attention_backward(*arguments, ordered=False), expected):
            assert_close(actual.numpy(), right, 2 * SLACK[tile.f16])


@pytest.mark.parametrize(
    ("keys", "depth", "causal", "target", "adds"),
    [
        (2048, 64, False, "sm_90a", True),
        (4096, 128, False, "sm_90a", True),
        (2048, 64, True, "sm_90a", False),
        (2050, 64, False, "sm_90a", False),
        (2048, 64, False, "sm_80", False),
    ],
)
def test_the_order_is_given_up_only_where_that_is_faster(keys, depth, causal, target, adds):
    q, k = (tile.spec((1, 2, length, depth), tile.bf16) for length in (100, keys))
    call = q, q, k, k, q, tile.spec((1, 2, 100), tile.f32), causal
    variants = tile.precompile(partial(K.attention_backward, ordered=False), [call], target=target)
    assert any("cp.reduce.async.bulk" in each.ptx for each in variants) == adds


@pytest.mark.parametrize(("depth", "most"), [(64, 16), (128, 0)])
def test_five_products_in_a_loop_hardly_spill(depth, most):
    q = tile.spec((2, 16, 4096, depth), tile.bf16)
    call = q, q, q, q, q, tile.spec(q.shape[:3], tile.f32)
    variants = tile.precompile(
        partial(K.attention_backward, ordered=False), [call], target="sm_90a"
    )
    assert max(each._compilation.assembly.spilled_bytes for each in variants) <= most


@pytest.mark.parametrize("scale", [0.7, -0.4, 0])
def test_any_scale(cpu, scale):
    check_gradients(40, 40, 16, tile.f32, causal=True, scale=scale)


@pytest.mark.devices("cpu", "cuda")
def test_the_unused_end_of_a_cache_takes_no_part(device):
    (q, k, v), options = heads(3, 40, 16, tile.f16), {"causal": True, "start": 5}
    k[:, :, 8:] = v[:, :, 8:] = np.nan
    used = k[:, :, :8].copy(), v[:, :, :8].copy()
    y, lse = K.attention(q, k, v, **options, return_lse=True)
    assert_close(y, reference(q, *used, **options)[0], SLACK[tile.f16])
    out = tuple(poison(x.shape, tile.f16) for x in (q, k, v))
    K.attention_backward(q, q, k, v, y, lse, **options, out=out)
    for actual, expected in zip(out, K.attention_backward(q, q, *used, y, lse, **options)):
        assert_close(actual[:, :, :8], wide(expected), SLACK[tile.f16])
        assert not actual[:, :, 8:].any()


@pytest.mark.devices("cpu", "sim-sm_80", "cuda")
def test_a_huge_score_gives_the_right_row_or_nan(device):
    q, k, v = heads(20, 20, 16, tile.f16)
    assert_close(K.attention(q, k, v, scale=3e6), reference(q, k, v, scale=3e6)[0], SLACK[tile.f16])
    assert np.isnan(K.attention(q, k, v, scale=1e12)).all()


def check_sequences(lengths, key_lengths, depth, dtype, causal):
    offsets, key_offsets = (
        np.cumsum([2, *each], dtype=np.int32) for each in (lengths, key_lengths)
    )
    q, (k, v) = (
        normal((offsets[-1] + 1, 2, depth), dtype),
        normal((2, key_offsets[-1] + 1, 1, depth), dtype, 1),
    )
    k[-1] = v[-1] = np.nan  # Tokens of no sequence take no part.
    out, keys = (
        poison(q.shape, dtype),
        {} if lengths == key_lengths else {"key_offsets": key_offsets},
    )
    K.varlen_attention(q, k, v, offsets, causal, **keys, out=out)
    assert np.isnan(wide(out[[0, 1, -1]])).all()
    for (first, end), (low, high) in zip(pairwise(offsets), pairwise(key_offsets)):
        blind = max(end - first - (high - low), 0) if causal or low == high else 0
        assert not out[first : first + blind].any()
        if (first := first + blind) < end:
            arrays = (x.swapaxes(0, 1) for x in (q[first:end], k[low:high], v[low:high]))
            expected, _ = reference(*arrays, causal, start=high - low - (end - first))
            assert_close(out[first:end].swapaxes(0, 1), expected, SLACK[dtype])


def test_sequences_of_many_lengths(device):
    check_sequences([3, 0, 133], [3, 0, 133], 32, tile.f16, causal=True)


@pytest.mark.parametrize("causal", [False, True])
def test_sequences_with_keys_of_their_own(cpu, causal):
    check_sequences([1, 70, 32, 5, 0, 40], [90, 70, 33, 0, 4, 9], 8, tile.f32, causal)


def paged(lengths, size, shape, dtype, window=None, softcap=None):
    """Arguments whose pages are shuffled, and hold NaN wherever they are not in use."""
    heads, groups, depth = shape
    pages = tile.cdiv(max(lengths), size)
    table = np.random.default_rng(0).permutation(len(lengths) * pages).reshape(-1, pages)
    q, expected = normal((len(lengths), heads, depth), dtype), []
    cache = poison((2, table.size, size, groups, depth), dtype)
    for b, length in enumerate(lengths):
        places, kv = np.arange(length), normal((2, length, groups, depth), dtype, 1 + b)
        oldest = max(length - (window or length), 0)
        places, kv = places[oldest:], kv[:, oldest:]
        cache[:, table[b, places // size], places % size] = kv
        table[b, : oldest // size] = table[b, tile.cdiv(length, size) :] = -1
        arrays = q[b, :, None], *kv.swapaxes(1, 2)
        expected.append(reference(*arrays, softcap=softcap)[0][:, 0] if length else 0 * wide(q[b]))
    return (q, *cache.swapaxes(2, 3), table, np.array(lengths, np.int32)), np.array(expected)


def check_pages(lengths, size, shape, dtype, **options):
    arguments, expected = paged(lengths, size, shape, dtype, **options)
    assert_close(K.paged_attention(*arguments, **options), expected, SLACK[dtype])


@pytest.mark.parametrize("size", [16, 5])
def test_paged_attention(device, size):
    check_pages([137, 0, 16], size, (4, 1, 32), tile.bf16)


@pytest.mark.parametrize("size", [1, 24, 100, 300])
@pytest.mark.parametrize("shape", [(2, 2, 8), (34, 1, 8)], ids=str)
def test_pages_of_any_size(cpu, size, shape):
    check_pages([min(size * 9, 290), 1], size, shape, tile.f32)


@pytest.mark.devices("cpu", "sim-sm_90a", "cuda")
@pytest.mark.parametrize("size", [72, 7])
def test_pages_with_a_window_and_a_cap(device, size):
    for window in 1, 50, 270:
        check_pages([333, 0, 20, 122], size, (2, 1, 16), tile.f16, window=window, softcap=1.5)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("lengths", [[2100, 900], [200, 0, 31, 129] * 16], ids=["parts", "blocks"])
def test_gathered_pages_in_several_parts_or_many_blocks(device, lengths):
    check_pages(lengths, 4 if len(lengths) == 2 else 16, (4, 2, 8), tile.f16)


@pytest.mark.parametrize(("size", "length"), [(16, 20), (4, 20), (4, 2100)])
@pytest.mark.parametrize("page", [-1, 9999])
def test_a_page_that_does_not_exist_gives_nan(cpu, page, size, length):
    (q, k, v, table, lengths), expected = paged([length, 20], size, (2, 1, 8), tile.f32)
    table[0, 1] = page
    out = K.paged_attention(q, k, v, table, lengths)
    assert np.isnan(out[0]).all()
    assert_close(out[1], expected[1])


@pytest.mark.parametrize("target", ["sm_90a", "sm_89", "sm_75"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("depth", [64, 80, 96, 128, 256])
def test_common_depths(gpu, monkeypatch, target, depth, dtype):
    """Each of these targets has its own tiles, or its own amount of shared memory."""
    monkeypatch.setenv("TILEDSL_TARGET", "" if target == "sm_90a" else target)
    check_gradients(515, 515, depth, dtype, causal=dtype is not tile.f16)
    check_sequences([300, 1, 129], [300, 1, 129], depth, dtype, causal=dtype is not tile.f16)
    check_pages([1000, 33], 48, (4, 4 if dtype is tile.f16 else 1, depth), dtype)


def test_a_long_sequence_of_shallow_heads(gpu):
    check_gradients(1700, 1801, 64, tile.f16, groups=2)
