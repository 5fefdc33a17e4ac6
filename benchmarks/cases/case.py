"""What a row of the benchmark is made of."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

import tiledsl as tile


@dataclass
class Case:
    out: torch.Tensor
    expected: torch.Tensor
    work: float
    unit: str
    contenders: dict[str, list[Callable]]
    """Each one's tunings. A launch writes `out`, or returns a tensor of its own."""
    tolerance: float | None = None
    """The relative error allowed, if more than the rounding of the output can cause it."""
    yardstick: Callable | None = None
    """A plainer kernel of ours with the same work, to show what the rest of this one costs."""
    reset: Callable | None = None
    """For work in place: gives `out` its first values."""


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def ours(kernel, out, pieces, *inputs):
    """Default options always: only the piece's shape is tuned."""
    return [functools.partial(kernel, tile.partition(out, piece), *inputs) for piece in pieces]


def named(make, dtype, *all_sizes):
    """Cases by name. Each makes its data only when it is called."""
    return {
        f"{make.__name__} {dtype} {'x'.join(map(str, sizes))}": functools.partial(make, *sizes)
        for sizes in all_sizes
    }
