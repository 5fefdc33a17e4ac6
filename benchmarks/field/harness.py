"""What the cases of this folder share. A file's `case_NAME(small, device)` gives a `Case`."""

import dataclasses
import functools
from collections.abc import Callable

import torch


@dataclasses.dataclass
class Case:
    """A contender takes no arguments and gives tensors. Of a list of them, the best counts."""

    ours: Callable | list[Callable]
    want: Callable
    peers: dict[str, Callable | list[Callable]]
    tolerance: float = 2e-2
    """On the norm of the error over the norm of the reference."""


def compiled(f, *args):
    get = functools.cache(lambda: torch.compile(f, dynamic=False))
    return lambda: get()(*args)


def cdiv(a, b):
    return -(-a // b)
