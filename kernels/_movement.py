"""Host functions for the kernels of `movement`."""

import tiledsl as tile

from . import _pieces
from . import movement as kernels
from ._arguments import check, check_rank, output
from ._arrays import Array

_SIDE = 64


def transpose(x: Array, *, out: Array | None = None) -> Array:
    """A copy of `x` with its last two axes swapped."""
    dtype = check("x", x)
    check_rank("x", x, 2)
    shape = *x.shape[:-2], x.shape[-1], x.shape[-2]
    out = output(out, x, shape, dtype)
    sides = tuple(min(_pieces.power_of_two(extent), _SIDE) for extent in shape[-2:])
    kernel = kernels.transpose if x.ndim == 2 else kernels.batched_transpose
    return kernel(tile.partition(out, _pieces.ending_with(shape, sides, _SIDE * _SIDE)), x)
