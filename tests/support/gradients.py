"""Compares a derived gradient with PyTorch's autograd in f64."""

import numpy as np
import pytest

import tiledsl as tile

from . import normal, poison, wide

TOLERANCES = {"float64": 1e-11, "float32": 3e-5, "float16": 4e-3, "bfloat16": 3e-2}


def out(shape, piece, dtype=tile.f64):
    return tile.partition(poison(shape, dtype), piece)


def randoms(*shapes, dtype=tile.f64):
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes, 1)]


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def assert_near(actual, expected, tolerance):
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(wide(actual), expected, rtol=0, atol=tolerance * max(scale, 1e-3))


def check_gradient(kernel, formula, outs, inputs, *others, wrt=None, tolerance=None, unused=()):
    """The kernel takes `outs`, `inputs` and `others`. `formula` takes the inputs as tensors.

    The outputs at the places `unused` get no cotangent.
    """
    torch = pytest.importorskip("torch")
    plain = getattr(kernel, "_kernel", kernel)
    names = list(plain._definition.signature.parameters)[len(outs) :]
    floats = {n: x for n, x in zip(names, inputs) if x.dtype.name in TOLERANCES}
    wrt = wrt or list(floats)
    results, pullback = tile.vjp(kernel, wrt)(*outs, *inputs, *others)
    tensors = {
        name: torch.tensor(wide(x).copy(), requires_grad=True)
        if name in floats
        else torch.tensor(x)
        for name, x in zip(names, inputs)
    }
    tolerance = tolerance or max(TOLERANCES[floats[name].dtype.name] for name in wrt)
    cotangents, loss = [], sum(tensors[name].flatten()[:0].sum() for name in wrt)
    pairs = zip(listed(results), listed(formula(*tensors.values())), strict=True)
    for place, (result, expected) in enumerate(pairs):
        assert_near(result, expected.detach().double().numpy(), tolerance)
        if place in unused or result.dtype.name not in TOLERANCES:
            cotangents.append(None)
        else:
            cotangents.append(normal(result.shape, tile.f64, 100 + place).astype(result.dtype))
            loss = loss + (expected * torch.tensor(wide(cotangents[-1]))).sum()
    gradients = pullback(*cotangents)
    wanted = torch.autograd.grad(loss, [tensors[name] for name in wrt])
    for name, actual, expected in zip(wrt, gradients, wanted, strict=True):
        assert (actual.dtype, actual.shape) == (floats[name].dtype, floats[name].shape)
        assert_near(actual, expected.numpy(), tolerance)
    return gradients
