"""Reads the environment: the device, the target, and what is turned on or off."""

from __future__ import annotations

import functools
import os
import sys

from ..codegen.targets import DEFAULT_TARGET
from ..errors import DeviceError, TileError
from . import driver

DEVICES = ("cuda", "cpu", "sim")
ON, OFF = ("1", "on", "true", "yes"), ("0", "off", "false", "no")


def is_on(variable: str) -> bool:
    """True unless it is set to say otherwise."""
    setting = os.environ.get(variable) or "on"
    if setting.lower() not in ON + OFF:
        raise TileError(f"{variable} is {setting!r}; use on or off")
    return setting.lower() in ON


def default_target() -> str:
    return os.environ.get("TILEDSL_TARGET") or DEFAULT_TARGET


def device_name() -> str:
    name = os.environ.get("TILEDSL_DEVICE") or _detected_device()
    if name not in DEVICES:
        raise DeviceError(f"TILEDSL_DEVICE is {name!r}; choose from {', '.join(DEVICES)}")
    return name


@functools.cache
def _detected_device() -> str:
    if (reason := driver.why_no_gpu()) is None:
        return "cuda"
    print(f"tiledsl: {reason}, so kernels run on the slow `cpu` device", file=sys.stderr)
    return "cpu"
