"""`tiledsl check`: does this machine compute the right answers?"""

import argparse
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import tiledsl as tile

from ..codegen import toolchain
from ..runtime import driver
from ..testing import seconds_per_call
from ..testing._timing import host_times, median_time
from .check_untried import check_untried, untried_target
from .terminal import UsageError

COLUMNS = 128
_SECONDS = 0.02


@tile.entry
def _elementwise(out: tile.Out, x: tile.Tensor, function: tile.Const[Any]) -> None:
    out.store(function(x.load_like(out)))


class Case(NamedTuple):
    launch: Callable[..., Any]
    """Takes the inputs and `out`."""
    reference: Callable[..., Any]
    inputs: int = 1
    tolerance: float = 1e-4
    least: float = -3


def _softmax(x: Any) -> Any:
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def _layer_norm(x: Any) -> Any:
    return (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5)


def _relu(x: tile.Tile) -> tile.Tile:
    return tile.maximum(x, 0)


def cases() -> dict[str, Case]:
    from .. import kernels

    library: Any = kernels  # A checkout makes this module at run time.

    def applying(function: Callable[[tile.Tile], tile.Tile]) -> Callable[..., Any]:
        return lambda x, out: _elementwise(tile.partition(out, (8, COLUMNS)), x, function)

    return {
        "add": Case(library.add, np.add, inputs=2),
        "mul": Case(library.mul, np.multiply, inputs=2),
        "sub": Case(library.sub, np.subtract, inputs=2),
        "relu": Case(applying(_relu), lambda x: np.maximum(x, 0), tolerance=1e-5),
        "sigmoid": Case(applying(tile.sigmoid), lambda x: 1 / (1 + np.exp(-x)), tolerance=1e-5),
        "exp": Case(applying(tile.exp), np.exp),
        "log": Case(applying(tile.log), np.log, least=0.01),
        "softmax": Case(library.softmax, _softmax),
        "layer_norm": Case(lambda x, out: library.layer_norm(x, None, None, out=out), _layer_norm),
    }


def check_command(request: argparse.Namespace) -> int:
    if not 1 <= request.rows <= 1 << 24:
        raise UsageError(f"--rows must be from 1 to {1 << 24}")
    reason = driver.why_no_gpu()
    stand_in = "sim" if toolchain.find_libdevice() else "cpu"  # The PTX of `log` needs libdevice.
    name = os.environ.get("TILEDSL_DEVICE") or (stand_in if reason else "cuda")
    with mock.patch.dict(os.environ, TILEDSL_DEVICE=name):
        if reason and name != "cuda":
            print(f"There is no GPU to check: {reason}.")
        place = driver.context(0).name if tile.device.name() == "cuda" else f"the `{name}` device"
        print(f"Checking {request.rows}x{COLUMNS} elements of f32 on {place}, against float64.\n")
        print(f"{'kernel':<12}{'max error':>10}{'mean error':>12}{'limit':>8}{'speed-up':>10}")
        passes = [_check(kernel, case, request.rows) for kernel, case in cases().items()]
        print(f"\n{sum(passes)} of {len(passes)} passed on {place}.")
        if name == "cuda":
            print("The speed-up is NumPy's time over the GPU's. --rows 100000 keeps a GPU busy.")
        if target := untried_target():
            passes.append(check_untried(target))
    return 0 if all(passes) else 1


def _check(name: str, case: Case, rows: int) -> bool:
    shape = case.inputs, rows, COLUMNS
    inputs = np.random.default_rng(0).uniform(case.least, 3, shape).astype(np.float32)
    try:
        out = tile.device.full((rows, COLUMNS), np.nan)
        launch = functools.partial(case.launch, *map(tile.device.asarray, inputs), out=out)
        launch()
        errors = np.abs(out.numpy() - case.reference(*inputs.astype(np.float64)))
        ours = seconds_per_call(launch, duration=_SECONDS)
    except tile.TileError as error:
        print(f"{name:<12}FAILED: {error}")
        return False
    on_host = functools.partial(case.reference, *inputs)
    speed_up = median_time(functools.partial(host_times, on_host), _SECONDS) / ours
    passed = bool(errors.max() <= case.tolerance)
    figures = f"{errors.max():>10.1e}{errors.mean():>12.1e}{case.tolerance:>8.0e}"
    ratio = np.format_float_positional(speed_up, 2, fractional=False, trim="-")
    print(f"{name:<12}{figures}{ratio:>9}x  {'ok' if passed else 'FAILED'}", flush=True)
    return passed
