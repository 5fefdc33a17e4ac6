"""`tile.Array`, and the other things that stand for arrays in a call."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ..errors import LaunchError
from ..ir.dtypes import FROM_NUMPY, DType, tf32
from ..ir.types import Shape
from .driver import Context, DeviceMemory
from .strided import Strided

A = TypeVar("A")
_HOST_MEMORIES: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Partitioned(NamedTuple, Generic[A]):
    """An array cut into pieces, one for each block."""

    array: A
    piece: tuple[int | None, ...]


def partition(array: A, shape: Sequence[int | None]) -> Partitioned[A]:
    """Cut `array` into pieces of `shape` for a `tile.Out` parameter; this makes the grid.

    A size of None gives each block the whole axis.
    """
    try:
        piece = tuple([None if size is None else operator.index(size) for size in shape])
        if all(size is None or size > 0 for size in piece):
            return Partitioned(array, piece)
    except TypeError:
        pass
    raise LaunchError(f"a partition's shape is a tuple of positive integers or None, not {shape!r}")


def as_shape(shape: int | Sequence[int]) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
        if min(sizes, default=0) >= 0:
            return sizes
    except TypeError:
        pass
    raise LaunchError(f"an array's shape is a tuple of integers, 0 or more, not {shape!r}")


def as_dtype(dtype: Any) -> DType:
    """Takes tiledsl's dtypes and NumPy's."""
    if dtype is tf32:
        raise LaunchError("tf32 is a dtype of tiles; keep the array in f32, and cast in the kernel")
    try:
        return dtype if isinstance(dtype, DType) else FROM_NUMPY[np.dtype(dtype)]
    except (KeyError, TypeError):
        raise LaunchError(f"{dtype} is not one of tiledsl's dtypes") from None


class Spec(NamedTuple):
    shape: Shape
    dtype: DType

    def partition(self, shape: Sequence[int | None]) -> Partitioned[Spec]:
        return partition(self, shape)


def spec(shape: int | Sequence[int], dtype: DType) -> Spec:
    """A dense, aligned array with no data, for `kernel.compile`."""
    return Spec(as_shape(shape), as_dtype(dtype))


class Array:
    """An array on the current device. Make one with the functions of `tile.device`."""

    def __init__(self, memory: DeviceMemory | Any, view: Strided | None = None) -> None:
        if view is None:
            raise LaunchError("make a tile.Array with tile.device.asarray, empty or their like")
        # On the `cpu` and `sim` devices, the memory is a NumPy array of bytes.
        self._memory = memory
        self._view = view

    @staticmethod
    def _empty(context: Context | None, shape: Shape, dtype: DType) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        memory = np.empty(nbytes, np.uint8) if context is None else DeviceMemory(context, nbytes)
        if context is None:
            _HOST_MEMORIES[_address(memory)] = memory
        return Array(memory, Strided.dense(_address(memory), dtype, shape))

    @staticmethod
    def _holding(context: Context | None, values: Any) -> Array:
        array = Array._empty(context, values.shape, as_dtype(values.dtype))
        if context is None:
            array._on_host()[...] = values
        else:
            array._memory.write(0, np.ascontiguousarray(values))
        return array

    @property
    def _context(self) -> Context | None:
        return self._memory.context if isinstance(self._memory, DeviceMemory) else None

    def _on_host(self) -> Any:
        return self._view.over(self._memory, self.ptr - _address(self._memory))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self._view.dtype

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes, as in NumPy. An axis of extent 1 has 0."""
        return tuple(stride * self.dtype.itemsize for stride in self._view.strides)

    @property
    def ptr(self) -> int:
        """The address of the first element."""
        return self._view.address

    @property
    def T(self) -> Array:
        """A view with the axes reversed."""
        return self._rearranged(lambda array: array.T)

    def permute(self, axes: Sequence[int]) -> Array:
        """A view with the axes in this order."""
        return self._rearranged(lambda array: array.transpose(axes))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError("a tile.Array becomes a NumPy array only by a copy")
        return np.asarray(self.numpy(), dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        place = "the host" if self._context is None else f"cuda:{self._context.ordinal}"
        return f"<tile.Array of {self.dtype}{list(self.shape)} on {place}>"

    def __getitem__(self, key: Any) -> Array:
        """A view, by integers, slices, `...` and None."""
        items = key if isinstance(key, tuple) else (key,)
        for item in items:
            is_integer = isinstance(item, int | np.integer) and not isinstance(item, bool)
            if not (is_integer or item is None or item is ... or isinstance(item, slice)):
                raise IndexError("a tile.Array takes only integers, slices, ... and None")
        # With `...` NumPy gives a view even of one element, and so reads nothing.
        return self._rearranged(lambda array: array[items if ... in items else (*items, ...)])

    def _rearranged(self, change: Any) -> Array:
        view = Strided.of(change(self._view.phantom()), self.dtype)
        return Array(self._memory, view._replace(address=self.ptr) if 0 in view.shape else view)

    def reshape(self, shape: int | Sequence[int], *more: int) -> Array:
        """A view if this array is dense, and otherwise a copy."""
        if self._view != Strided.dense(self.ptr, self.dtype, self.shape) and 0 not in self.shape:
            return self.copy().reshape(shape, *more)
        return self._rearranged(lambda array: array.reshape(shape, *more, copy=False))

    def numpy(self) -> Any:
        """A copy on the host, made once the device has finished its work."""
        if self._context is None:
            return self._on_host().copy()
        first, end = self._view.reach
        data = np.empty(end - first, np.uint8)
        self._memory.read(self.ptr + first - self._memory.address, data)
        return np.asarray(self._view.over(data, -first), order="C")

    def copy(self) -> Array:
        """A dense copy on the same device."""
        return Array._holding(self._context, self.numpy())

    def partition(self, shape: Sequence[int | None]) -> Partitioned[Array]:
        """The same as `tile.partition(self, shape)`."""
        return partition(self, shape)


def host_memory_from(address: int) -> Any:
    """The bytes from `address` to the end of the `Array` on the host that has it; or None."""
    for start, memory in list(_HOST_MEMORIES.items()):
        if start <= address < start + len(memory):
            return memory[address - start :]
    return None


def _address(memory: Any) -> int:
    return int(memory.address if isinstance(memory, DeviceMemory) else memory.ctypes.data)
