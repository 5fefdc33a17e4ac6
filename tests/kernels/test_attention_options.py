"""Attention's options against float64, and their gradients against PyTorch's autograd."""

import os
import random

import numpy as np
import pytest
from support import ROOT, assert_close, normal, poison, wide
from support.attention import as_tensor, formula, random_options, survivors, torch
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


@pytest.mark.parametrize(
    ("names", "queries", "keys"),
    [
        ("causal window:33 start:5", 100, 105),
        ("window:20 start:-30", 70, 50),
        ("causal start:-40", 50, 37),
        ("causal softcap:1.5 scale:-0.4", 35, 40),
        ("alibi_slopes start:7", 35, 70),
        ("causal sinks start:-3", 35, 35),
        ("mask:1011 bias:0101", 35, 70),
        ("mask:0110 bias:1111 causal", 35, 70),
        ("bias:1010", 35, 40),
        ("causal key_mask", 70, 70),
        ("causal dropout start:2", 35, 40),
        ("causal window:9 start:69 key_mask", 1, 70),
        (f"causal start:10 {EVERYTHING}", 60, 70),
    ],
)
def test_options(cpu, names, queries, keys):
    check_batches(names, queries, keys)


@pytest.mark.parametrize("names", ["causal", "window:9 sinks", f"causal {EVERYTHING}"])
def test_options_of_sequences(cpu, names):
    check_sequences(names, [1, 40, 5, 0, 36], [50, 40, 0, 4, 9])


@pytest.mark.parametrize("depths", [(24, 8), (8, 40)], ids=str)
def test_values_of_another_depth(cpu, depths):
    check_batches("causal", 35, 35, depths)
    check_sequences("causal", [3, 35], [3, 35], depths)


@pytest.mark.devices("sim", "cuda")
def test_generated_code(device):
    check_batches("causal window:70 softcap:2.0 key_mask", 140, 140, (32, 32), tile.bf16, (1, 2, 1))
    check_sequences("causal window:70", [3, 0, 133], [3, 0, 133], (32, 32), tile.f16, (2, 1))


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
    names += [f"mask:{axes(4 - is_packed)}", f"bias:{axes(4 - is_packed)}"]
    names = " ".join(["causal"] * rng.randrange(2) + rng.sample(names, rng.choice([0, 1, 2, 3, 8])))
    depths = rng.choice([(64, 64), (128, 128), (256, 256), (192, 128), (20, 72), (80, 80)])
    heads = rng.choice([(1, 1), (2, 1), (2, 2)])
    if is_packed:
        lengths = [[length() * (rng.random() < 0.9) for _ in range(2)] + [3] for _ in range(2)]
        check_sequences(names, lengths[0], rng.choice(lengths), depths, dtype, heads)
    else:
        names += f" start:{rng.choice([0, 0, length(), -length()])}"
        check_batches(names, length(), length(), depths, dtype, (rng.choice([1, 2]), *heads))
