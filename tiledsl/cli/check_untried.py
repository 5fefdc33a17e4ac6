"""The part of `tiledsl check` for a card that can run an untried target's products.

Such code may hang or ruin the CUDA context, so each case runs in a child process.
"""

import functools
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import tiledsl as tile

from ..codegen.targets import UNTRIED_TARGETS
from ..ir.ops.scaled import GROUPS
from ..runtime import driver
from ..runtime.devices.cuda import capability_of
from ..testing import seconds_per_call

PATIENCE = 120
"""In seconds, for each case."""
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
    print("please send us all that this command prints, and what `tiledsl info` does.\n")
    times = f"{f'{target}, us':>14}{f'{_usual(target)}, us':>14}" * _is_timed()
    print(f"{'kernel':<18}{'max error':>10}{'limit':>8}{times}")
    passes = [_passes_in_child(name, target) for name in CASES]
    print(f"\n{sum(passes)} of {len(passes)} passed with TILEDSL_TARGET={target}.")
    return all(passes)


def _is_timed() -> bool:
    return tile.device.name() == "cuda"


def _usual(target: str) -> str:
    return target.removesuffix("a")


def _passes_in_child(name: str, target: str) -> bool:
    print(f"{name:<18}", end="", flush=True)
    command = [sys.executable, "-m", __name__, name, target]
    try:
        child = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=PATIENCE, check=False
        )
    except subprocess.TimeoutExpired as late:
        print(f"{(late.output or b'').decode()}  FAILED: stopped after {PATIENCE} seconds")
        return False
    print(f"{child.stdout.decode().rstrip()}  {'FAILED' if child.returncode else 'ok'}")
    return not child.returncode


class Case(NamedTuple):
    function: Callable[..., Any]
    """Takes the inputs and `out`."""
    inputs: list[Any]
    expected: list[Any]
    dtype: tile.DType = tile.f32
    tolerance: float = 0
    """Of the largest expected value. Products of small integers are exact."""


def _library() -> Any:
    from .. import kernels  # A checkout makes this module at run time.

    return kernels


def _integers(size: int) -> Any:
    return np.random.default_rng(0).integers(-2, 3, (2, size, size)).astype(np.float32)


def _matmul(dtype: tile.DType, size: int) -> Case:
    x, y = _integers(size)
    matmul = functools.partial(_library().matmul, tf32=dtype is tile.f32)
    return Case(matmul, [x.astype(dtype.numpy), y.astype(dtype.numpy, order="F")], [x @ y])


def _halves(size: int) -> Case:
    x, y = _integers(size)
    return Case(_library().matmul, [x.astype("f2"), y.astype("f2")], [x @ y], tile.f16, 1e-3)


def _unaligned(size: int) -> Case:
    x, y = _integers(size)
    x, y = x[:-3, :-6], y[:-6, :-2]
    return Case(_library().matmul, [x.astype("f2"), y.astype("f2")], [x @ y])


def _grouped(size: int) -> Case:
    (x, y), third = _integers(size), size // 3
    inputs = [x.astype("f2"), np.stack([y, -y]).astype("f2"), np.array([0, third, size], "i4")]
    signs = np.where(np.arange(size) < third, 1, -1)[:, None]
    return Case(_library().grouped_matmul, inputs, [signs * (x @ y)])


def _scaled(values: tile.DType, scales: tile.DType, size: int) -> Case:
    """Each group has a scale of its own, so one that is read from the wrong place shows."""
    numbers, group = _integers(size), GROUPS[values, scales]
    steps = 2 ** np.random.default_rng(1).integers(0, 3, (2, size, size // group)).astype("f4")
    if values is tile.f4e2m1:
        codes = (2 * np.abs(numbers) + 8 * (numbers < 0)).astype(np.uint8)
        a, w = (codes[..., ::2] | codes[..., 1::2] << 4).view(values.numpy)
    else:
        a, w = numbers.astype(values.numpy)
    (a_scale, w_scale), (x, y) = steps.astype(scales.numpy), numbers * steps.repeat(group, -1)
    return Case(_library().scaled_matmul, [a, a_scale, w, w_scale], [x @ y.T])


def _attention(size: int, is_gradient: bool = False) -> Case:
    shape = 4, 1, size // 128, min(size, 1024), 64
    halves = np.random.default_rng(0).standard_normal(shape).astype(np.float16)
    q, k, v, dy = halves.astype(np.float64)
    p = np.exp(q @ k.mT / 8) * np.tri(shape[3])
    total = p.sum(-1, keepdims=True)
    p /= total
    out = p @ v
    if not is_gradient:
        attention = functools.partial(_library().attention, causal=True)
        return Case(attention, list(halves[:3]), [out], tile.f16, 4e-3)
    ds = p * (dy @ v.mT - (dy * out).sum(-1, keepdims=True)) / 8
    saved = [halves[3], *halves[:3], out.astype(np.float16), np.log(total[..., 0], dtype="f4")]
    backward = functools.partial(_library().attention_backward, causal=True)
    return Case(backward, saved, [ds @ k, ds.mT @ q, p.mT @ dy], tile.f16, 4e-3)


CASES: dict[str, Callable[[int], Case]] = {
    "matmul bf16": functools.partial(_matmul, tile.bf16),
    "matmul f8e4m3": functools.partial(_matmul, tile.f8e4m3),
    "matmul tf32": functools.partial(_matmul, tile.f32),
    "matmul f16": _halves,
    "matmul unaligned": _unaligned,
    "grouped matmul": _grouped,
    "MXFP8": functools.partial(_scaled, tile.f8e4m3, tile.f8e8m0),
    "MXFP4": functools.partial(_scaled, tile.f4e2m1, tile.f8e8m0),
    "NVFP4": functools.partial(_scaled, tile.f4e2m1, tile.f8e4m3),
    "attention": _attention,
    "its gradient": functools.partial(_attention, is_gradient=True),
}
"""Each takes a size. At 4,096, each persistent block of a GPU takes several pieces."""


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


def _report(name: str, target: str) -> bool:
    is_timed = _is_timed()
    case = CASES[name](4096 if is_timed else 128)
    error, time = _try(case, target, is_timed)
    times = f"{time:>14.1f}{_try(case, _usual(target), True)[1]:>14.1f}" if is_timed else ""
    print(f"{error:>10.1e}{case.tolerance:>8.0e}{times}")
    return error <= case.tolerance


if __name__ == "__main__":
    sys.exit(not _report(*sys.argv[1:]))
