"""The matrices in shared memory that wgmma and tcgen05 take through descriptors."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from .tensor_maps import CHUNK, swizzle
from .values import Array

STEP_BYTES = 32
"""Of each row of a factor, whatever its type."""
_SWIZZLE_BYTES = (0, 128, 64, 32)


@lru_cache(maxsize=1024)
def operand_chunks(descriptor: int, rows: int, transposed_size: int = 0, width: int = 2) -> Array:
    """The addresses of an operand's chunks, by (row, one of `width` along the depth).

    If its elements of `transposed_size` bytes run along the rows instead, by (rows, depth).
    """
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * CHUNK for shift in (0, 16, 32))
    span = _SWIZZLE_BYTES[descriptor >> 62]
    pitch = span or CHUNK
    if not transposed_size:
        eight, row = np.divmod(np.arange(rows)[:, None], 8)
        offsets = eight * stride + row * pitch + np.arange(width) * (CHUNK if span else leading)
    else:
        eight, depth = np.divmod(np.arange(STEP_BYTES // transposed_size), 8)
        spans, within = np.divmod(np.arange(0, rows * transposed_size, CHUNK)[:, None], pitch)
        across, along = (leading, stride) if span else (stride, leading)
        offsets = spans * across + within + eight * along + depth * pitch
    return swizzle(start + offsets.reshape(-1), span)


def as_rows(elements: Array, rows: int, transposed_size: int = 0) -> Array:
    """The elements of those chunks as (row, depth)."""
    if transposed_size:
        shape = -1, STEP_BYTES // transposed_size, CHUNK // transposed_size
        elements = elements.reshape(shape).transpose(0, 2, 1)
    return elements.reshape(rows, -1)
