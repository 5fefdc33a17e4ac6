"""Tells the user of trouble that a launch gets round."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Collection, Iterator
from typing import TypeVar

T = TypeVar("T")


@functools.cache
def say_once(message: str) -> None:
    # Not `warnings`, which a program may have turned into errors.
    print(f"tiledsl: {message}", file=sys.stderr)


def with_progress(items: Collection[T], title: str, unit: str) -> Iterator[T]:
    """A bar is for a terminal or a notebook, and would only litter a log."""
    from tqdm import tqdm

    is_watched = "ipykernel" in sys.modules
    with contextlib.suppress(AttributeError, ValueError):
        is_watched |= sys.stderr.isatty()
    yield from tqdm(items, title, leave=False, unit=unit, disable=not is_watched)
