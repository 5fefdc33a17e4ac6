"""Derived gradients agree with finite differences on `cpu`, and `sim` or `cuda` agrees with that.

TILEDSL_FUZZ_GRADIENTS=N runs N kernels, and TILEDSL_FUZZ_SEED picks others.
"""

import os
import random

import numpy as np
import pytest
from fuzz.gradient_kernels import generate
from support import normal
from support.differences import slopes

import tiledsl as tile
from tiledsl.autodiff.arrange import sizing
from tiledsl.autodiff.reverse import tapes

KERNELS = int(os.environ.get("TILEDSL_FUZZ_GRADIENTS", 24))
SEED = os.environ.get("TILEDSL_FUZZ_SEED", "0")
INPUTS = ["q", "k", "v", "w", "bias"]

pytestmark = pytest.mark.filterwarnings("ignore::tiledsl.CompileWarning")


@pytest.mark.parametrize("number", range(KERNELS))
def test_a_random_kernels_gradient(number, monkeypatch):
    draw, is_gpu = random.Random(f"{SEED} {number}"), os.environ.get("TILEDSL_DEVICE") == "cuda"
    case, limits = generate(draw), sizing._Limits(draw.choice([4, 8, 16]), 256, draw.choice([2, 4]))
    monkeypatch.setattr(sizing, "_limits", lambda dtype: limits)  # Tiles this small change too.
    monkeypatch.setattr(tapes, "WHOLE_TAPE_BYTES", draw.choice([0, 1 << 30, 1 << 30]))
    monkeypatch.setattr(tapes, "SPARSE_TAPE_BYTES", 0)
    print(case.source, case.sizes)
    kernel, found = case.kernel(), []
    for name, (derived, measured) in slopes(kernel, case.values()).items():
        assert derived == pytest.approx(measured, rel=2e-5, abs=1e-6), name

    wrt = draw.sample(INPUTS, draw.randint(1, len(INPUTS)))
    for device in "cpu", "cuda" if is_gpu else "sim":
        monkeypatch.setenv("TILEDSL_DEVICE", device)
        results, pullback = tile.vjp(kernel, wrt)(*case.values())
        found.append(pullback(*(normal(each.shape, tile.f64) for each in results)))
    for on_cpu, compiled in zip(*found):
        np.testing.assert_allclose(compiled, on_cpu, rtol=1e-8, atol=1e-9)
