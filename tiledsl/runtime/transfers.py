"""Fills and copies `tile.Array`s on their device. Dense ones need no kernel, and so no compiler."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ..errors import LaunchError
from ..frontend.python_builtins import block_id
from ..frontend.shapes import iota
from ..frontend.views import Out, Tensor
from ..ir.dtypes import convert
from .arrays import Array
from .driver import Context
from .kernel import entry
from .memory import GpuMemory
from .strided import may_overlap
from .work import Work, submit

PIECE_ELEMENTS = 1024


@entry
def copy_array(out: Out, source: Tensor) -> None:
    out.store(source.load_like(out).astype(out.dtype))


@entry
def count_up(out: Out) -> None:
    out.store((block_id(0) * PIECE_ELEMENTS + iota(PIECE_ELEMENTS)).astype(out.dtype))


def fill(target: Array, element: Any) -> None:
    """`element` is a NumPy array of no axes, in the target's dtype."""
    memory, view = target._memory, target._view
    if not isinstance(memory, GpuMemory):
        submit(Work(None, lambda _: np.copyto(target._on_host(), element)))
    elif not view.is_dense:
        fill(one := Array._empty(memory.context, (), target.dtype), element)
        copy(target, one)
    elif count := math.prod(view.shape):
        run = functools.partial(_set, memory.context, view.address, count, element.tobytes())
        submit(Work(memory.context, run, [(memory, True)]))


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
    written, read = target._memory, source._memory
    if not isinstance(written, GpuMemory) or not isinstance(read, GpuMemory):
        submit(Work(None, lambda _: _copy_on_host(target, source)))
    elif into.is_dense and into[1:] == view[1:]:
        context, arguments = written.context, (into.address, view.address, into.reach[1])
        run = functools.partial(context.call, "cuMemcpyDtoDAsync", *arguments)
        submit(Work(context, run, [(read, False), (written, True)]))
    else:
        is_transposed = any(abs(stride) > 1 for stride in into.strides[-1:] + view.strides[-1:])
        copy_array(target.partition(_piece(into.shape, is_transposed)), source)


def _copy_on_host(target: Array, source: Array) -> None:
    target._on_host()[...] = convert(source._on_host(), target.dtype)


def _piece(shape: tuple[int, ...], is_transposed: bool) -> list[int]:
    """Sizes are powers of 4, so that few variants serve all shapes."""
    piece: list[int] = []
    for extent in reversed(shape):
        room = PIECE_ELEMENTS // math.prod(piece)
        if is_transposed and not piece and len(shape) > 1:
            room = 64  # A squarish piece is read and written in runs.
        piece.append(min(room, 4 ** (((extent - 1).bit_length() + 1) // 2)))
    return piece[::-1]
