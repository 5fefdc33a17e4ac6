"""The `cuda`, `sim` and `cpu` devices, and the choice of the one that runs a launch.

`gpu` is what `cuda` and `sim` share, with `mirrors` for host arrays and `print_log` for prints.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Protocol

from ...codegen.targets import DEFAULT_TARGET, Target, find_target
from .. import driver, settings
from ..interop.libraries import is_torch
from ..launch.arguments import ArrayArgument
from ..launch.calls import Call
from ..queues import commands
from ..queues.streams import Stream


class Device(Protocol):
    target: Target

    def prepare(self, call: Call) -> object:
        """Check and compile all that `launch` would."""

    def launch(self, call: Call) -> None: ...


def device_for(arrays: Sequence[ArrayArgument], stream: Stream | None = None) -> Device:
    """Arrays on a GPU choose which one, or else the stream does. NumPy arrays are copied to it."""
    name, first = settings.device_name(), None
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
    stream = stream or commands.scope().stream
    ordinal = first.gpu if first else stream and stream._gpu
    return named(name, os.environ.get("TILEDSL_TARGET"), ordinal or 0)


def current_target() -> Target:
    """Its `shared_bytes` is the card's own, which the target's name does not tell."""
    rehearsal = commands.scope().rehearsal
    return (rehearsal and rehearsal.target) or device_for(()).target


@functools.cache
def named(name: str, target: str | None, ordinal: int) -> Device:
    if name == "cuda":
        from .cuda import Gpu

        return Gpu(driver.context(ordinal), find_target(target) if target else None)
    if name == "sim":
        from .sim import SimulatedGpu

        return SimulatedGpu(find_target(target or DEFAULT_TARGET))
    from .cpu import Interpreter

    return Interpreter(find_target(target or DEFAULT_TARGET))
