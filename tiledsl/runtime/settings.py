"""Environment variables that turn something on or off."""

from __future__ import annotations

import os

from ..errors import TileError

ON, OFF = ("1", "on", "true", "yes"), ("0", "off", "false", "no")


def is_on(variable: str) -> bool:
    """True unless it is set to say otherwise."""
    setting = os.environ.get(variable) or "on"
    if setting.lower() not in ON + OFF:
        raise TileError(f"{variable} is {setting!r}; use on or off")
    return setting.lower() in ON
