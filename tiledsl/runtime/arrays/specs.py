"""`tile.partition` and `tile.spec`, and the reading of a shape or a dtype that a user gives."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar, overload

import numpy as np

from ...errors import LaunchError
from ...ir.analysis.symbols import index
from ...ir.dtypes import BY_LONG_NAME, DType, from_numpy, spelled, tf32
from ...ir.types import Shape

A = TypeVar("A")
_new_tuple = tuple.__new__


class Partitioned(NamedTuple, Generic[A]):
    """An array cut into pieces, one for each block."""

    array: A
    piece: tuple[int | None, ...]


class Ragged(NamedTuple, Generic[A]):
    """An array whose first axis is cut into segments, and each of those into pieces."""

    array: A
    piece: tuple[int | None, ...] | None
    """None if tuning is to choose it."""
    offsets: Any


@overload
def partition(array: A, shape: Sequence[int | None]) -> Partitioned[A]: ...
@overload
def partition(
    array: A, shape: Sequence[int | None] | None = None, *, offsets: Any
) -> Partitioned[A] | Ragged[A]: ...
def partition(array: A, shape: Any = None, offsets: Any = None) -> Partitioned[A] | Ragged[A]:
    """Cut `array` into pieces of `shape` for a `tile.Out` parameter; this makes the grid.

    A size of None gives each block the whole axis. With `offsets`, an integer array, the first axis
    is first cut into the segments `offsets[g] : offsets[g + 1]`, which no piece crosses.
    """
    if offsets is not None:
        return Ragged(array, None if shape is None else partition(array, shape).piece, offsets)
    if type(shape) is tuple:  # This is part of every launch, so the usual case is quick.
        for size in shape:
            if size is not None and (type(size) is not int or size <= 0):
                break
        else:
            return _new_tuple(Partitioned, (array, shape))
    try:
        piece = tuple([None if size is None else operator.index(size) for size in shape])
        if all(size is None or size > 0 for size in piece):
            return Partitioned(array, piece)
    except TypeError:
        pass
    raise LaunchError(f"a partition's shape is a tuple of positive integers or None, not {shape!r}")


def as_shape(shape: int | Sequence[int]) -> Shape:
    try:
        sizes = tuple(map(index, shape if isinstance(shape, tuple | Sequence) else (shape,)))
        if all(size >= 0 for size in sizes):
            return sizes
    except TypeError:
        pass
    raise LaunchError(f"an array's shape is a tuple of integers, 0 or more, not {shape!r}")


def as_dtype(dtype: Any) -> DType:
    """Takes tiledsl's dtypes, NumPy's and PyTorch's."""
    if dtype is tf32:
        raise LaunchError("tf32 is a dtype of tiles; keep the array in f32, and cast in the kernel")
    if dtype is not None:  # NumPy would take it for f64.
        with contextlib.suppress(KeyError, TypeError, ValueError):
            ours = BY_LONG_NAME.get(dtype) if isinstance(dtype, str) else spelled(dtype)
            return ours or from_numpy(np.dtype(dtype))
    raise LaunchError(f"{dtype} is not one of tiledsl's dtypes")


class Spec(NamedTuple):
    shape: Shape
    dtype: DType

    def partition(
        self, shape: Sequence[int | None], offsets: Any = None
    ) -> Partitioned[Spec] | Ragged[Spec]:
        return partition(self, shape, offsets=offsets)


def spec(shape: int | Sequence[int], dtype: DType) -> Spec:
    """A dense, aligned array with no data, for `kernel.compile`."""
    return Spec(as_shape(shape), as_dtype(dtype))
