"""Attention with every option, in plain PyTorch, and random arguments for it."""

import math

import numpy as np
import pytest

import tiledsl as tile
from support import normal, wide
from tiledsl import kernels as K

torch = pytest.importorskip("torch")


def formula(q, k, v, causal=False, scale=None, start=0, kept=1, **options):
    """The result and `lse`. `kept` is what dropout multiplies the weights by."""
    k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    s = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    ahead = torch.arange(k.shape[-2]) - torch.arange(q.shape[-2])[:, None] - start
    seen = (ahead.abs() < options.get("window", math.inf)) & ((ahead <= 0) | (not causal))
    if "softcap" in options:
        s = options["softcap"] * torch.tanh(s / options["softcap"])
    if "alibi_slopes" in options:
        s = s - options["alibi_slopes"][:, None, None] * ahead.abs()
    if "bias" in options:
        s, seen = s + options["bias"], seen & (options["bias"] > -(2**24))
    if "mask" in options:
        seen = seen & options["mask"]
    if "key_mask" in options:
        seen = seen & options["key_mask"][..., None, None, :].bool()
    sinks = options.get("sinks", torch.tensor([-math.inf]))[:, None, None].expand(*s.shape[:-1], 1)
    s = torch.cat([torch.where(seen, s, -math.inf), sinks], -1)
    is_blind = s.isneginf().all(-1, keepdim=True)
    weights = torch.where(is_blind, 0, s).softmax(-1)[..., :-1] * ~is_blind
    return weights * kept @ v, s.detach().logsumexp(-1)


def survivors(shape, dropout, seed, start=0):
    """What dropout multiplies the weights by, read off the result of equal scores."""
    batch, heads, queries, keys = shape
    q, k = (np.zeros((batch, heads, n, 1), np.float32) for n in (queries, keys))
    ones = np.broadcast_to(np.eye(keys, dtype=np.float32), (batch, heads, keys, keys))
    parts = [
        K.attention(q, k, ones[..., j : j + 256], start=start, dropout=dropout, seed=seed)
        for j in range(0, keys, 256)
    ]
    return (np.concatenate(parts, -1) > 0) / (1 - dropout)


def random_options(names, shape, dtype=tile.f32):
    """For scores of `shape`. `mask:1011` repeats along the heads, and `bias:11` has two axes."""
    rng, options = np.random.default_rng(5), {}
    for name, _, detail in (each.partition(":") for each in names.split()):
        if name in ("mask", "bias"):
            own = [n if on == "1" else 1 for n, on in zip(shape[-len(detail) :], detail)]
            options[name] = rng.random(own) < 0.7 if name == "mask" else normal(own, dtype, 6)
        elif name == "key_mask":  # Padding on the left, and on the right with a hole
            options[name] = np.ones((*shape[:-3], shape[-1]), bool)
            rows = options[name].reshape(-1, shape[-1])
            rows[0, : shape[-1] * 3 // 5] = rows[-1, shape[-1] * 7 // 8 :] = rows[-1, 1:3] = False
        elif name == "alibi_slopes":
            options[name] = 0.3 * rng.random(shape[-3], np.float32)
        elif name == "sinks":
            options[name] = normal(shape[-3], dtype, 7)
        elif name == "dropout":
            options |= {"dropout": 0.3, "seed": 1 << 40}
        else:
            options[name] = True if name == "causal" else (float if "." in detail else int)(detail)
    return options


def as_tensor(value):
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind in "bi":
        return torch.tensor(value)
    return torch.tensor(wide(value), requires_grad=True)
