"""Launches kernels that treat each position alone, and reshapes arrays for those that do not."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tiledsl as tile

from .. import movement
from .._tiling import pieces
from .._tiling.pieces import Shape
from .arguments import common_shape, output, refuse
from .arrays import Array, dense_like, empty, is_array, is_dense, strides
from .promotion import Operand, Rule, as_python, common_dtype, first_array, holds, promoted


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


def full(like: Array, shape: Shape, dtype: tile.DType, value: Any) -> Array:
    """A new array of `like`'s kind."""
    out, value = empty(like, shape, dtype), as_python(value)
    if dtype.is_float:
        over_positions(movement.fill, [out], [], value)
    else:
        is_high = value > tile.i64.limits[1]  # It wraps back to the same u64.
        over_positions(movement.fill_integer, [out], [], value - (1 << 64) * is_high)
    return out


def as_arrays(operands: Mapping[str, Operand], like: Array, dtype: tile.DType) -> list[Array]:
    """Each number becomes an array of no axes."""
    for name, each in operands.items():
        if not (is_array(each) or holds(dtype, each)):
            raise refuse(name, f"is {each}, which {dtype} cannot hold")
    return [each if is_array(each) else full(like, (), dtype, each) for each in operands.values()]


def shape_of(operands: Mapping[str, Operand]) -> Shape:
    return common_shape(**{name: each.shape for name, each in operands.items() if is_array(each)})


def elementwise(
    kernel: tile.Kernel,
    out: Array | None,
    *scalars: Any,
    rule: Rule = promoted,
    **operands: Operand,
) -> Array:
    """The result of a kernel whose operands broadcast. `rule` gives its dtype from their own."""
    dtype, like = rule(common_dtype(operands)), first_array(operands)
    out = output(out, like, shape_of(operands), dtype)
    over_positions(kernel, [out], as_arrays(operands, like, dtype), *scalars)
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
    """The number of rows along the last axis, and their length. No axes count as one row."""
    return math.prod(array.shape[:-1]), math.prod(array.shape[-1:])
