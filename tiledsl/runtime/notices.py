"""Tells the user of trouble that a launch gets round."""

from __future__ import annotations

import functools
import sys


@functools.cache
def say_once(message: str) -> None:
    # Not `warnings`, which a program may have turned into errors.
    print(f"tiledsl: {message}", file=sys.stderr)
