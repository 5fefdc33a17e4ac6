"""Attention's options against float64, and their gradients against PyTorch's autograd."""

import os
import random
import re

import numpy as np
import pytest
from support import ROOT, assert_close, assert_equal, normal, poison, wide
from support.attention_options import as_tensor, formula, random_options, survivors, torch
from support.manual import run

import tiledsl as tile
from tiledsl import kernels as K

# The kernels round their weights to the dtype of `v`.
SLACK = {tile.f32: 1e-5, tile.f16: 2**-11, tile.bf16: 2**-8}
LEARNED = "bias", "sinks"
EVERYTHING = "window:40 softcap:2.0 alibi_slopes sinks mask:011 bias:101 key_mask dropout"


def compare(forward, backward, reference, arrays, options):
    dtype = tile.spec((), arrays[0].dtype).dtype
    y, lse = forward(*arrays, **options, return_lse=True)
    tensors, given = list(map(as_tensor, arrays)), {n: as_tensor(x) for n, x in options.items()}
    expected, log_sum = reference(*tensors, **given)
    assert_close(y, expected.detach().numpy(), SLACK[dtype])
    np.testing.assert_allclose(lse, log_sum.numpy(), rtol=1e-5, atol=1e-5)

    dy, names = normal(y.shape, dtype, 3), [name for name in LEARNED if name in options]
    learned = {f"d{name}": poison(options[name].shape, dtype) for name in names}
    out = tuple(poison(x.swapaxes(-2, -3).shape, dtype).swapaxes(-2, -3) for x in arrays)
    backward(dy, *arrays, y, lse, **options, **learned, out=out)
    wanted = torch.autograd.grad(expected, tensors + [given[n] for n in names], as_tensor(dy))
    for actual, gradient in zip((*out, *learned.values()), wanted, strict=True):
        # `y` and the gradient of the scores are rounded too, and their terms may all cancel.
        allowed = 2 * SLACK[dtype] * np.abs(gradient.numpy()).max(initial=1)
        np.testing.assert_allclose(wide(actual), gradient, 2 * SLACK[dtype], allowed)


def check_batches(names, queries, keys, depths=(16, 16), dtype=tile.f32, heads=(2, 4, 2)):
    (batch, count, groups), shape = heads, (*heads[:2], queries, keys)
    sizes = (queries, count, depths[0]), (keys, groups, depths[0]), (keys, groups, depths[1])
    arrays = [normal((batch, *size), dtype, n).swapaxes(1, 2) for n, size in enumerate(sizes)]

    def reference(*tensors, dropout=0, seed=None, start=0, **options):
        kept = torch.tensor(survivors(shape, dropout, seed, start)) if dropout else 1
        return formula(*tensors, start=start, kept=kept, **options)

    compare(
        K.attention, K.attention_backward, reference, arrays, random_options(names, shape, dtype)
    )


def check_sequences(names, lengths, key_lengths, depths=(16, 16), dtype=tile.f32, heads=(4, 2)):
    offsets, key_offsets = (
        np.cumsum([0, *each], dtype=np.int32) for each in (lengths, key_lengths)
    )
    (count, groups), tokens, keys = heads, sum(lengths), sum(key_lengths)
    sizes = (tokens, count, depths[0]), (keys, groups, depths[0]), (keys, groups, depths[1])
    places = {"offsets": offsets} | ({} if lengths == key_lengths else {"key_offsets": key_offsets})

    def one(s, q, k, v, dropout=0, seed=None, offsets=None, key_offsets=None, **options):
        key_offsets = offsets if key_offsets is None else key_offsets
        rows, columns = (slice(*each[s : s + 2]) for each in (offsets, key_offsets))
        for name in {"mask", "bias"} & set(options):
            options[name] = options[name].expand(count, tokens, keys)[:, rows, columns]
        if "key_mask" in options:
            options["key_mask"] = options["key_mask"][columns]
        start, shape = key_lengths[s] - lengths[s], (s + 1, count, lengths[s], key_lengths[s])
        if dropout and 0 not in shape:
            options["kept"] = torch.tensor(survivors(shape, dropout, seed, start)[s])
        parts = (x.transpose(0, 1) for x in (q[rows], k[columns], v[columns]))
        return [x.transpose(0, 1) for x in formula(*parts, start=start, **options)]

    def reference(*tensors, **options):
        return map(torch.cat, zip(*(one(s, *tensors, **options) for s in range(len(lengths)))))

    arrays = [normal(size, dtype, n) for n, size in enumerate(sizes)]
    options = random_options(names, (count, tokens, keys), dtype) | places
    compare(K.varlen_attention, K.varlen_attention_backward, reference, arrays, options)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize(
    ("names", "queries", "keys"),
    [
        ("window:20 start:-30 alibi_slopes", 70, 50),
        ("causal start:-40", 50, 37),
        ("causal softcap:1.5 scale:-0.4 sinks start:-3", 35, 40),
        ("mask:0110 bias:1111", 35, 40),
        ("causal window:9 start:69 key_mask", 1, 70),
        (f"causal start:10 {EVERYTHING}", 60, 70),
    ],
)
def test_options(device, names, queries, keys):
    check_batches(names, queries, keys, heads=(2, 2, 1))


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("names", ["window:9", f"causal {EVERYTHING}"])
def test_options_of_sequences(device, names):
    check_sequences(names, [1, 40, 5, 0, 36], [50, 40, 0, 4, 9], heads=(2, 1))


@pytest.mark.devices("cpu", "cuda")
def test_values_of_another_depth(device):
    check_batches("causal", 35, 35, (24, 8), heads=(1, 4, 2))
    check_sequences("causal", [3, 35], [3, 35], (8, 40))


@pytest.mark.devices("sim-sm_90a", "cuda")
def test_generated_code(device):
    check_batches("causal window:70 softcap:2.0 key_mask", 140, 140, (32, 32), tile.bf16, (1, 2, 1))
    check_sequences("causal", [3, 0, 133], [3, 0, 133], (32, 32), tile.f16, (1, 1))


@pytest.mark.devices("sim-sm_90a", "cuda")
def test_nan_in_other_tokens_reaches_no_sequences_gradients(device):
    offsets, results = np.array([2, 5, 42, 130], np.int32), []
    for is_spoiled in False, True:
        q, k, v, dy = arrays = normal((4, 136, 1, 32), tile.f16)
        if is_spoiled:
            arrays[:, :5] = arrays[:, 42:] = np.nan
        y, lse = K.varlen_attention(q, k, v, offsets, True, return_lse=True)
        out = tuple(poison(arrays.shape, tile.f16)[:3])
        gradients = np.stack(
            K.varlen_attention_backward(dy, q, k, v, y, lse, offsets, True, out=out)
        )
        assert not gradients[:, :2].any() and not gradients[:, 130:].any()
        results.append(gradients[:, 5:42])
    assert_equal(*results)


@pytest.mark.parametrize("names", ["causal window:300", "softcap:50.0", "causal key_mask"])
@pytest.mark.parametrize("depth", [64, 128, 256])
def test_common_depths_with_options(gpu, names, depth):
    check_batches(names, 900, 900, (depth, depth), tile.bf16)
    check_sequences(names, [300, 1, 529], [300, 1, 529], (depth, depth), tile.bf16)


def test_tiles_of_keys_that_no_query_sees_are_not_read(cpu):
    q, k, v = normal((3, 1, 1, 128, 8))
    q, is_real = q[:, :, :2], (np.arange(128) // 32 == 2)[None]
    for options in {"window": 5, "start": 70}, {"key_mask": is_real}:
        results = []
        for keys in (k, v), [np.where(is_real.T, x, np.nan) for x in (k, v)]:
            y, lse = K.attention(q, *keys, **options, return_lse=True)
            results.append((y, *K.attention_backward(q, q, *keys, y, lse, **options)))
        for pair in zip(*results):
            assert_equal(*pair)


@pytest.mark.parametrize("lowest", [-np.inf, np.finfo(np.float32).min, -1e30, -1e9])
def test_a_very_low_bias_is_a_mask(cpu, lowest):
    (q, k, v), seen = normal((3, 1, 1, 40, 8)), np.tri(40, 40, -2, bool)[:, ::-1]
    y, lse = K.attention(q, k, v, bias=np.float32(np.where(seen, 0, lowest)), return_lse=True)
    assert_close(y, K.attention(q, k, v, mask=seen))
    assert not y[0, 0, :2].any() and np.isneginf(lse[0, 0, :2]).all()


@pytest.mark.devices("cpu", "sim-sm_90a", "cuda")
def test_no_keys_at_all(device):
    q, k = normal((1, 1, 3, 8), tile.f16), normal((1, 1, 0, 8), tile.f16)
    y, lse = K.attention(q, k, k, return_lse=True)
    assert not y.any() and np.isneginf(lse).all()
    out = poison(q.shape, tile.f16), k.copy(), k.copy()
    assert not K.attention_backward(q, q, k, k, y, lse, out=out)[0].any()


def test_dropout_has_its_rate_and_no_pattern(cpu):
    kept = np.stack([survivors((2, 2, 64, 128), 0.25, seed) > 0 for seed in (0, 1)]) - 0.75
    assert abs(kept.mean()) < 4 * kept.std() / kept.size**0.5
    neighbours = [kept * np.roll(kept, 1, axis) for axis in range(kept.ndim)]
    for product in *neighbours, neighbours[-1] * np.roll(neighbours[-1], 1, -2):
        assert abs(product.mean()) < 6 * product.std() / kept.size**0.5


X = normal((1, 2, 3, 4))
MISTAKES = {
    "`window` is 0": {"window": 0},
    "`window` must be an integer": {"window": (2, 0)},
    "`softcap` is 0.0": {"softcap": 0},
    "`sinks` has shape (3,), not (2,)": {"sinks": X[0, 0, :, 0]},
    "`mask` has dtype f32, not bool": {"mask": X[..., :3]},
    "`bias` has shape (1, 2, 3, 4), which does not broadcast to (1, 2, 3, 3)": {"bias": X},
    "`key_mask` has shape (3,), not (1, 3)": {"key_mask": np.ones(3, bool)},
    "`dropout` is 1.0": {"dropout": 1, "seed": 0},
    "`seed` must be an integer, not NoneType": {"dropout": 0.5},
    "`dbias` is given, but `bias` is not": {"dbias": X},
    "`dbias` shares memory with `bias`": {"bias": X[0, 0, :, :3], "dbias": X[0, 0, :, :3]},
    "`dsinks` has shape (3,), not (2,)": {"sinks": X[0, :, 0, 0], "dsinks": X[0, 0, :, 0] + 1},
    "`windows` is no option of attention": {"windows": 3},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(cpu, message):
    with pytest.raises(tile.LaunchError, match=re.escape(message)):
        K.attention_backward(X, X, X, X, X, X[..., 0], **MISTAKES[message])


@pytest.mark.devices("cpu", "cuda")
def test_the_manual_runs(device, monkeypatch):
    run(ROOT / "docs/attention.md", monkeypatch)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TILEDSL_FUZZ_ATTENTION", "0"))))
def test_random_options(device, seed):
    rng = random.Random(seed)

    def length():
        return rng.choice([1, 2, 17, 64, 128, 129, 256, rng.randrange(1, 400)])

    def axes(rank):
        return "".join(rng.choices("01", k=rng.randrange(1, rank + 1)))

    is_packed, dtype = seed % 2, rng.choice([tile.bf16, tile.bf16, tile.f16, tile.f32])
    names = [f"window:{length()}", "softcap:3.0", "alibi_slopes", "sinks", "key_mask", "dropout"]
    names += [f"mask:{axes(4 - is_packed)}", f"bias:{axes(3 - is_packed)}1"]
    names = " ".join(["causal"] * rng.randrange(2) + rng.sample(names, rng.choice([0, 1, 2, 3, 8])))
    depths = rng.choice([(64, 64), (128, 128), (256, 256), (192, 128), (20, 72), (80, 80)])
    heads = rng.choice([(1, 1), (2, 1), (2, 2)])
    if is_packed:
        lengths = [[length() * (rng.random() < 0.9) for _ in range(2)] + [3] for _ in range(2)]
        check_sequences(names, lengths[0], rng.choice(lengths), depths, dtype, heads)
    else:
        names += f" start:{rng.choice([0, 0, length(), -length()])}"
        check_batches(names, length(), length(), depths, dtype, (rng.choice([1, 2]), *heads))
