"""Fills and copies `tile.Array`s on their device. Dense ones need no kernel, and so no compiler."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import LaunchError
from ...ir.dtypes import convert
from ..driver import Context
from ..queues.commands import Command, submit
from .memory import HostMemory
from .strided import may_overlap

if TYPE_CHECKING:
    from .array import Array

copy_by_kernel: Callable[[Array, Array], None]
"""Kernels take arrays, and so lie above this folder. `array_kernels` sets this."""


def fill(target: Array, element: Any) -> None:
    """`element` is a NumPy array of no axes, in the target's dtype."""
    memory: Any = target._memory
    view = target._view
    if isinstance(memory, HostMemory):
        submit(Command(None, lambda _: np.copyto(target._on_host(), element)))
    elif not view.is_dense:
        fill(one := target._empty(memory.context, (), target.dtype), element)
        copy(target, one)
    elif count := math.prod(view.shape):
        run = functools.partial(_set, memory.context, view.address, count, element.tobytes())
        submit(Command(memory.context, run, [(memory, True)]))


def _set(context: Context, address: int, count: int, element: bytes, stream: int) -> None:
    halves = [int.from_bytes(half, "little") for half in (element[:4], element[4:]) if half]
    if len(set(halves)) == 1:
        name = f"cuMemsetD{8 * len(element[:4])}Async"
        context.call(name, address, halves[0], count * len(halves), stream)
    else:  # The driver sets 32 bits at most, so each half is a column of a matrix.
        for column, half in enumerate(halves):
            context.call("cuMemsetD2D32Async", address + 4 * column, 8, half, 1, count, stream)


def copy(target: Array, source: Array) -> None:
    """The source is broadcast and cast. Both are on one device."""
    into, view = target._view, source._view
    sizes = zip(view.shape[::-1], into.shape[::-1])
    if source.ndim > target.ndim or any(own not in (1, size) for own, size in sizes):
        raise LaunchError(f"an array of shape {view.shape} does not broadcast to {into.shape}")
    if 0 in into.shape or into == view:
        return
    if may_overlap(into, view):
        return copy(target, source.copy())
    written: Any = target._memory
    read: Any = source._memory
    if isinstance(written, HostMemory) or isinstance(read, HostMemory):
        submit(Command(None, lambda _: _copy_on_host(target, source)))
    elif into.is_dense and into[1:] == view[1:]:
        context, arguments = written.context, (into.address, view.address, into.reach[1])
        run = functools.partial(Context.call, context, "cuMemcpyDtoDAsync", *arguments)
        submit(Command(context, run, [(read, False), (written, True)]))
    else:
        copy_by_kernel(target, source)  # noqa: F821


def _copy_on_host(target: Array, source: Array) -> None:
    target._on_host()[...] = convert(source._on_host(), target.dtype)
