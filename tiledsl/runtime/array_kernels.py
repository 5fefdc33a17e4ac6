"""The kernels behind `tile.Array`: a copy with strides or a cast, and `arange`."""

from __future__ import annotations

import functools
import math

from ..frontend.python_builtins import block_id
from ..frontend.shapes import iota
from ..frontend.views import Out, Tensor
from .arrays import Array, transfers
from .kernel import Kernel

PIECE_ELEMENTS = 1024
_kernel = functools.cache(Kernel)
"""Makes each on first use, since that reads its source."""


def copy_array(out: Out, source: Tensor) -> None:
    out.store(source.load_like(out).astype(out.dtype))


def count_up(out: Out) -> None:
    out.store((block_id(0) * PIECE_ELEMENTS + iota(PIECE_ELEMENTS)).astype(out.dtype))


def fill_with_indices(array: Array) -> None:
    _kernel(count_up)(array.partition((PIECE_ELEMENTS,)))


def _copy(target: Array, source: Array) -> None:
    last_strides = target._view.strides[-1:] + source._view.strides[-1:]
    is_transposed = any(abs(stride) > 1 for stride in last_strides)
    _kernel(copy_array)(target.partition(_piece(target.shape, is_transposed)), source)


def _piece(shape: tuple[int, ...], is_transposed: bool) -> list[int]:
    """Sizes are powers of 4, so that few variants serve all shapes."""
    piece: list[int] = []
    for extent in reversed(shape):
        room = PIECE_ELEMENTS // math.prod(piece)
        if is_transposed and not piece and len(shape) > 1:
            room = 64  # A squarish piece is read and written in runs.
        piece.append(min(room, 4 ** (((extent - 1).bit_length() + 1) // 2)))
    return piece[::-1]


transfers.copy_by_kernel = _copy
