"""Chooses the device that runs a launch."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Sequence
from typing import Any, Protocol

from ..codegen.targets import DEFAULT_TARGET, find_target
from ..errors import DeviceError
from ..ir.core import Op
from ..ir.interpreter import interpret
from . import driver
from .arguments import ArrayArgument, is_torch, refuse
from .calls import Call

NAMES = ("cuda", "cpu", "sim")


class Device(Protocol):
    def launch(self, call: Call) -> Any:
        """Gives what `Replays.remember` needs, if the launch can be repeated the short way."""


class Interpreter:
    """The `cpu` device."""

    def launch(self, call: Call) -> None:
        arguments = [a.on_host if isinstance(a, ArrayArgument) else a for a in call.arguments]
        interpret(call.variants.traced.kernel, arguments, call.grid(), _run_ptx)


def _run_ptx(op: Op, operands: Sequence[Any]) -> Any:
    from .inline import run_inline_ptx  # It is itself a kernel, and so needs this module.

    return run_inline_ptx(op, operands, _device("sim", DEFAULT_TARGET, 0))


def default_target() -> str:
    return os.environ.get("TILEDSL_TARGET") or DEFAULT_TARGET


def current_name() -> str:
    name = os.environ.get("TILEDSL_DEVICE") or _detected_name()
    if name not in NAMES:
        raise DeviceError(f"TILEDSL_DEVICE is {name!r}; choose from {', '.join(NAMES)}")
    return name


@functools.cache
def _detected_name() -> str:
    if (reason := driver.why_no_gpu()) is None:
        return "cuda"
    print(f"tiledsl: {reason}, so kernels run on the slow `cpu` device", file=sys.stderr)
    return "cpu"


@functools.cache
def context(ordinal: int) -> driver.Context:
    return driver.Context(ordinal)


def device_for(arrays: Sequence[ArrayArgument]) -> Device:
    """Arrays on a GPU choose which one. NumPy arrays are copied to it."""
    name, first = current_name(), None
    for array in arrays:
        if array.gpu is None:
            continue
        if name != "cuda":
            raise refuse(array.parameter, f"is on a GPU, but TILEDSL_DEVICE is {name}")
        first = first or array
        if array.gpu != first.gpu:
            other = f"`{first.parameter.name}` is on cuda:{first.gpu}"
            raise refuse(array.parameter, f"is on cuda:{array.gpu}, but {other}")
    if first is not None:
        for array in arrays:
            if array.gpu is None and is_torch(array.source):
                other = f"`{first.parameter.name}` is on cuda:{first.gpu}"
                raise refuse(array.parameter, f"is on the CPU, but {other}")
    return _device(name, os.environ.get("TILEDSL_TARGET"), (first and first.gpu) or 0)


@functools.cache
def _device(name: str, target: str | None, ordinal: int) -> Device:
    if name == "cuda":
        from .cuda import Gpu

        return Gpu(context(ordinal), find_target(target) if target else None)
    if name == "sim":
        from .sim import SimulatedGpu

        return SimulatedGpu(find_target(target or DEFAULT_TARGET))
    return Interpreter()
