"""The part of `tiledsl check` for a card that can run an untried target's products.

Such code may hang or ruin the CUDA context, so it runs in a child process.
"""

import functools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import tiledsl as tile

from ..codegen.targets import UNTRIED_TARGETS
from ..runtime import driver
from ..runtime.devices.cuda import capability_of
from ..testing import seconds_per_call

PATIENCE = 600
"""In seconds."""
_REPEATS = 5


def untried_target() -> str | None:
    """The GPU's. The simulator has the one that it is asked for."""
    if tile.device.name() != "cuda":
        asked = tile.device.target() if tile.device.name() == "sim" else ""
        return asked if asked in UNTRIED_TARGETS else None
    capability = driver.context(0).capability
    return next((name for name in UNTRIED_TARGETS if capability_of(name) == capability), None)


def check_untried(target: str) -> bool:
    print(f"\nNo card had run the code for {target} when this version was made. Trying it now;")
    print(
        "please send us all that this command prints, and what `tiledsl info` does.\n", flush=True
    )
    command = [sys.executable, "-m", __name__, target]
    try:
        child = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=PATIENCE, check=False
        )
    except subprocess.TimeoutExpired as late:
        print(f"{(late.output or b'').decode()}FAILED: stopped after {PATIENCE} seconds")
        return False
    print(child.stdout.decode(), end="")
    return child.returncode == 0


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    """Takes the inputs and `out`."""
    inputs: list[Any]
    expected: list[Any]
    dtype: tile.DType
    tolerance: float = 0
    """Of the largest expected value. Products of small integers are exact."""


def _cases(size: int) -> Iterator[Case]:
    """At 4,096, each persistent block of a GPU takes several pieces."""
    from .. import kernels

    library: Any = kernels  # A checkout makes this module at run time.
    random = np.random.default_rng(0)
    x, y = random.integers(-2, 3, (2, size, size)).astype(np.float32)
    product = x @ y
    for dtype in tile.bf16, tile.f8e4m3, tile.f32:
        a, b = x.astype(dtype.numpy), np.asfortranarray(y.astype(dtype.numpy))
        matmul = functools.partial(library.matmul, tf32=dtype is tile.f32)
        name = "tf32" if dtype is tile.f32 else dtype.name
        yield Case(f"matmul {name}", matmul, [a, b], [product], tile.f32)
    a, b = x.astype(np.float16), y.astype(np.float16)
    yield Case("matmul f16", library.matmul, [a, b], [product], tile.f16, 1e-3)
    cut = [a[:-3, :-6].copy(), b[:-6, :-2].copy()]
    yield Case("matmul unaligned", library.matmul, cut, [x[:-3, :-6] @ y[:-6, :-2]], tile.f32)
    third = size // 3
    groups = [a, np.stack([b, -b]), np.array([0, third, size], np.int32)]
    signed = np.concatenate([product[:third], -product[third:]])
    yield Case("grouped matmul", library.grouped_matmul, groups, [signed], tile.f32)

    shape = 4, 1, size // 128, min(size, 1024), 64
    halves = random.standard_normal(shape).astype(np.float16)
    q, k, v, dy = halves.astype(np.float64)
    p = np.exp(q @ k.mT / 8) * np.tri(shape[3])
    total = p.sum(-1, keepdims=True)
    p /= total
    out = p @ v
    ds = p * (dy @ v.mT - (dy * out).sum(-1, keepdims=True)) / 8
    attention = functools.partial(library.attention, causal=True)
    yield Case("attention", attention, list(halves[:3]), [out], tile.f16, 4e-3)
    saved = [halves[3], *halves[:3], out.astype(np.float16), np.log(total[..., 0], dtype="f4")]
    backward = functools.partial(library.attention_backward, causal=True)
    yield Case("its gradient", backward, saved, [ds @ k, ds.mT @ q, p.mT @ dy], tile.f16, 4e-3)


def _try(case: Case, target: str, is_timed: bool) -> tuple[float, float]:
    """The largest error of several launches, and the microseconds of one."""
    with mock.patch.dict(os.environ, TILEDSL_TARGET=target):
        inputs, errors = [_on_device(each) for each in case.inputs], []
        for _ in range(_REPEATS if is_timed else 1):
            outs = [tile.device.full(each.shape, np.nan, case.dtype) for each in case.expected]
            launch = functools.partial(
                case.function, *inputs, out=tuple(outs) if outs[1:] else outs[0]
            )
            launch()
            pairs = zip(outs, case.expected)
            errors += [np.abs(out.numpy() - want).max() / np.abs(want).max() for out, want in pairs]
        return float(np.max(errors)), 1e6 * seconds_per_call(launch) if is_timed else np.nan


def _on_device(array: Any) -> Any:
    return tile.device.asarray(array) if array.flags.c_contiguous else _on_device(array.T).T


def _report(target: str) -> bool:
    is_timed, usual = tile.device.name() == "cuda", target.removesuffix("a")
    times = f"{f'{target}, us':>14}{f'{usual}, us':>14}" * is_timed
    print(f"{'kernel':<18}{'max error':>10}{'limit':>8}{times}")
    passes = []
    for case in _cases(4096 if is_timed else 128):
        print(f"{case.name:<18}", end="", flush=True)
        error, time = _try(case, target, is_timed)
        times = f"{time:>14.1f}{_try(case, usual, True)[1]:>14.1f}" if is_timed else ""
        passes.append(error <= case.tolerance)
        print(f"{error:>10.1e}{case.tolerance:>8.0e}{times}  {'ok' if passes[-1] else 'FAILED'}")
    print(f"\n{sum(passes)} of {len(passes)} passed with TILEDSL_TARGET={target}.")
    return all(passes)


if __name__ == "__main__":
    sys.exit(not _report(sys.argv[1]))
