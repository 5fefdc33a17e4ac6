"""Chooses the device that runs a launch."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from ..codegen.targets import DEFAULT_TARGET, Target, find_target
from ..errors import DeviceError
from . import driver, work
from .interop.libraries import is_torch

if TYPE_CHECKING:
    from .arguments import ArrayArgument
    from .calls import Call
    from .launching import Plan
    from .streams import Stream

NAMES = ("cuda", "cpu", "sim")


class Device(Protocol):
    target: Target

    def plan(self, call: Call) -> Plan | None:
        """Check and compile all that `launch` would."""

    def launch(self, call: Call) -> None: ...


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


contexts: dict[int, driver.Context] = {}
"""Those in use, by ordinal."""


def context(ordinal: int) -> driver.Context:
    return contexts.get(ordinal) or contexts.setdefault(ordinal, driver.Context(ordinal))


def device_for(arrays: Sequence[ArrayArgument], stream: Stream | None = None) -> Device:
    """Arrays on a GPU choose which one, or else the stream does. NumPy arrays are copied to it."""
    name, first = current_name(), None
    for array in arrays:
        if array.gpu is None:
            continue
        if name != "cuda":
            raise array.refuse(f"is on a GPU, but TILEDSL_DEVICE is {name}")
        first = first or array
        if array.gpu != first.gpu:
            other = f"`{first.parameter.name}` is on cuda:{first.gpu}"
            raise array.refuse(f"is on cuda:{array.gpu}, but {other}")
    if first is not None:
        for array in arrays:
            if array.gpu is None and is_torch(array.source):
                other = f"`{first.parameter.name}` is on cuda:{first.gpu}"
                raise array.refuse(f"is on the CPU, but {other}")
    stream = stream or work.scope().stream
    ordinal = first.gpu if first else stream and stream._gpu
    return named(name, os.environ.get("TILEDSL_TARGET"), ordinal or 0)


@functools.cache
def named(name: str, target: str | None, ordinal: int) -> Device:
    if name == "cuda":
        from .cuda import Gpu

        return Gpu(context(ordinal), find_target(target) if target else None)
    if name == "sim":
        from .sim import SimulatedGpu

        return SimulatedGpu(find_target(target or DEFAULT_TARGET))
    from .cpu import Interpreter

    return Interpreter(find_target(target or DEFAULT_TARGET))
