"""What tests share. This file has random data, poisoned outputs and comparisons with float64."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import tiledsl as tile

ROOT = Path(__file__).parents[2]
FLOATS = [tile.f32, tile.f16, tile.bf16]


def example(name):
    return importlib.import_module(name)


def normal(shape, dtype=tile.f32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype.numpy)


def whole(shape, dtype=tile.f32, seed=0, limit=4):
    """Small integers, on which every order of addition gives the same bits."""
    low = -limit if dtype.kind in ("signed", "float") else 0
    return np.random.default_rng(seed).integers(low, limit + 1, shape).astype(dtype.numpy)


def poison(shape, dtype=tile.f32):
    return np.full(shape, np.nan if dtype.is_float else 99, dtype.numpy)


def wide(array):
    with np.errstate(invalid="ignore"):  # Some fp8 patterns are signalling NaNs.
        return np.asarray(array).astype(np.float64)


def assert_equal(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    if np.asarray(actual).dtype.kind in "iub":
        np.testing.assert_array_equal(actual, expected)
    else:
        np.testing.assert_array_equal(wide(actual), wide(expected))


def assert_close(actual, expected, slack=1e-5):
    """Within one rounding to the output's dtype, and `slack` of the largest value."""
    rounding = float(ml_dtypes.finfo(actual.dtype).eps) / 2
    allowed = slack * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(wide(actual), expected, rtol=rounding, atol=allowed, equal_nan=False)


def softmax(x):
    e = np.exp(wide(x) - wide(x).max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def attention(q, k, v, scale):
    return softmax(wide(q) @ wide(k).swapaxes(-1, -2) * scale) @ wide(v)


def apply(function, *arrays, shape=None, dtype=None, piece=None, tiles=None, **options):
    """Run `function` in a kernel, on one tile of each array, and return what it stores."""
    out = poison(
        arrays[0].shape if shape is None else shape, dtype or tile.spec((), arrays[0].dtype).dtype
    )
    tiles = tiles or [array.shape for array in arrays]
    inputs = [*arrays, None, None][:3]
    return _apply.options(**options)(
        tile.partition(out, piece or out.shape), *inputs, function, tuple(tiles)
    )


@tile.entry
def _apply(
    out: tile.Out,
    a: tile.Tensor,
    b: tile.Tensor | None,
    c: tile.Tensor | None,
    function: tile.Const[object],
    tiles: tile.Const[tuple],
):
    out.store(function(*[x.partition(s).load((0,) * len(s)) for x, s in zip((a, b, c), tiles)]))


def run_python(*arguments, cwd=ROOT, **environment):
    paths = [str(ROOT), os.environ.get("PYTHONPATH", "")]
    # A child that runs pytest must not take itself for one of xdist's workers.
    inherited = {name: text for name, text in os.environ.items() if "XDIST" not in name}
    environment = inherited | {"PYTHONPATH": os.pathsep.join(filter(None, paths))} | environment
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300
    )
