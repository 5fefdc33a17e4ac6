"""Host functions for the kernels of `movement`."""

import tiledsl as tile

from .. import movement as kernels
from .._private import planned
from .._tiling import pieces
from .arguments import check, check_rank, output
from .arrays import Array, dense_like, strides, swapped
from .promotion import NUMBERS

_SIDE = 64


@planned
def transpose(x: Array, *, out: Array | None = None) -> Array:
    """A copy of `x` with its last two axes swapped."""
    dtype = check("x", x, (*NUMBERS, tile.f8e4m3, tile.f8e5m2))
    check_rank("x", x, 2)
    return _transpose(output(out, x, swapped(x).shape, dtype, x=x), x)


def with_dense_rows(x: Array) -> Array:
    """`x`, of any dtype; or a copy, if neighbours in a row are not neighbours in memory."""
    if x.shape[-1] == 1 or strides(x)[-1] == 1:
        return x
    return _transpose(dense_like(x), swapped(x))


def _transpose(out: Array, x: Array) -> Array:
    shape = out.shape
    sides = tuple(min(pieces.power_of_two(extent), _SIDE) for extent in shape[-2:])
    piece = pieces.ending_with(shape, sides, _SIDE * _SIDE)
    square = *[1] * (x.ndim - 2), _SIDE, _SIDE
    if pieces.count_blocks(shape, square) <= pieces.ENOUGH_BLOCKS:
        piece = square  # As in `pieces.usual`.
    kernel = kernels.transpose if x.ndim == 2 else kernels.batched_transpose
    return kernel(tile.partition(out, piece), x)
