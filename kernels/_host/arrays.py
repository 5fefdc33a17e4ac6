"""Treats NumPy and CuPy arrays, PyTorch tensors and `tile.Array`s alike."""

import functools
import math
import sys
from typing import Any, TypeAlias

import numpy as np

import tiledsl as tile

from .._private import empty
from .._tiling.pieces import Shape

__all__ = ["Array", "empty"]

Array: TypeAlias = Any

_DTYPES: tuple[tile.DType, ...] = (
    *(tile.f32, tile.f16, tile.bf16, tile.f64, tile.f8e4m3, tile.f8e5m2),
    *(tile.f8e8m0, tile.f4e2m1),
    *(tile.i8, tile.i16, tile.i32, tile.i64, tile.u8, tile.u16, tile.u32, tile.u64, tile.bool),
)


def _is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array(value: Any) -> bool:
    if _is_torch(value):
        return value.layout is sys.modules["torch"].strided
    cupy_array = getattr(sys.modules.get("cupy"), "ndarray", ())
    # A `numpy.matrix` keeps two axes however it is reshaped.
    return isinstance(value, (np.ndarray, tile.Array, cupy_array)) and type(value) is not np.matrix


def dtype_of(array: Array) -> tile.DType | None:
    """None for a dtype that no host function takes."""
    return array.dtype if isinstance(array, tile.Array) else _from_foreign(array.dtype)


@functools.cache
def _from_foreign(dtype: Any) -> tile.DType | None:
    return next((own for own in _DTYPES if own == dtype), None)


def dense_like(array: Array) -> Array:
    dtype = dtype_of(array)
    assert dtype is not None
    return empty(array, tuple(array.shape), dtype)


def address(array: Array) -> int:
    if isinstance(array, np.ndarray):
        return array.ctypes.data
    if isinstance(array, tile.Array):
        return array._view.address  # Once `ptr` is read, freeing the array waits for the whole GPU.
    return int(array.data_ptr() if _is_torch(array) else array.data.ptr)


def strides(array: Array) -> Shape:
    """In elements."""
    if _is_torch(array):
        return tuple(array.stride())
    return tuple(stride // array.dtype.itemsize for stride in array.strides)


def is_dense(array: Array) -> bool:
    """Whether the array is row-major with no holes, so that `reshape` gives a view."""
    if _is_torch(array):
        return bool(array.is_contiguous())
    if not isinstance(array, tile.Array):
        return bool(array.flags.c_contiguous)
    shape = array.shape
    return 0 in shape or all(
        shape[axis] == 1 or stride == math.prod(shape[axis + 1 :])
        for axis, stride in enumerate(strides(array))
    )


def with_new_axes(array: Array, axes: Shape) -> Array:
    """A view that has an extent of 1 at each of `axes`, and the array's own axes between."""
    key = [None if axis in axes else slice(None) for axis in range(array.ndim + len(axes))]
    return array[(*key, ...)] if axes else array


def swapped(array: Array) -> Array:
    """A view with the last two axes swapped."""
    if isinstance(array, tile.Array):
        return array.permute((*range(array.ndim - 2), -1, -2))
    return array.swapaxes(-1, -2)
