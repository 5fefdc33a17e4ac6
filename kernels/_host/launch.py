"""Launches kernels that treat each position alone, and reshapes arrays for those that do not."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tiledsl as tile

from .. import movement
from .._tiling import pieces
from .._tiling.pieces import Shape
from .arguments import common_dtype, common_shape, output
from .arrays import Array, dense_like, is_dense, strides


def over_positions(
    kernel: Callable[..., Any], outs: Sequence[Array], inputs: Sequence[Array], *scalars: Any
) -> None:
    """Launch `kernel(*outs, *inputs, *scalars)`. The inputs broadcast to the shape of the outs."""
    arrays, shape = [*outs, *inputs], tuple(outs[0].shape)
    if not shape or all(array.shape == shape and is_dense(array) for array in arrays):
        arrays = [array if array.ndim == 1 else array.reshape(-1) for array in arrays]
        piece: Shape = (pieces.ELEMENTWISE,)
    elif len(shape) > 1 and any(map(_is_transposed, arrays)):
        # A square piece reads a transposed array in runs too.
        piece = pieces.ending_with(shape, pieces.fitted(shape[-1:], 32), pieces.ELEMENTWISE)
    else:
        piece = pieces.elementwise(shape)
    partitions = [tile.partition(array, piece) for array in arrays[: len(outs)]]
    kernel(*partitions, *arrays[len(outs) :], *scalars)


def _is_transposed(array: Array) -> bool:
    return bool(array.ndim) and array.shape[-1] != 1 and abs(strides(array)[-1]) > 1


def elementwise(kernel: tile.Kernel, out: Array | None, *scalars: Any, **inputs: Array) -> Array:
    """The result of a kernel whose inputs are float arrays that broadcast together."""
    dtype, arrays = common_dtype(**inputs), list(inputs.values())
    shape = common_shape(**{name: array.shape for name, array in inputs.items()})
    out = output(out, arrays[0], shape, dtype)
    over_positions(kernel, [out], arrays, *scalars)
    return out


def reshaped(array: Array, shape: Shape) -> Array:
    """An input in another shape: a view, or else a copy that a kernel makes."""
    if array.shape == shape:
        return array
    if not is_dense(array):
        source, array = array, dense_like(array)
        over_positions(movement.copy, [array], [source])
    return array.reshape(shape)


@contextlib.contextmanager
def writing_as(out: Array, shape: Shape) -> Iterator[Array]:
    """An output in another shape: a view, or else a new array that is copied to it afterwards."""
    if out.shape == shape or is_dense(out):
        yield reshaped(out, shape)
    else:
        dense = dense_like(out)
        yield dense.reshape(shape)
        over_positions(movement.copy, [out], [dense])


def matrix_shape(array: Array) -> tuple[int, int]:
    """The number of rows along the last axis, and their length."""
    return math.prod(array.shape[:-1]), array.shape[-1]
