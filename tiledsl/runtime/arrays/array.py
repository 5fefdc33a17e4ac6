"""`tile.Array`, and how other values become one."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from ...errors import LaunchError
from ...ir.analysis.symbols import Symbol
from ...ir.dtypes import DType, convert, f32
from ...ir.types import Shape, dense_strides
from .. import driver
from ..driver import DEFAULT_STREAM, Context
from ..interop.libraries import holder, stream_reader
from ..interop.tracers import outside_dynamo, refuse_if_traced, tracer
from ..queues import commands
from ..queues.streams import LEGACY_STREAM, current_context, handle_of
from . import dlpack, transfers
from .foreign import BadArray, Placement, is_foreign_array, locate
from .memory import BorrowedMemory, GpuMemory, HostMemory, OwnMemory, StandIn
from .specs import Partitioned, Ragged, as_dtype, partition
from .strided import Strided

_NO_VALUES = "to test the values of a tile.Array, copy them to the host with .numpy()"


class Array:
    """An array on the current device. Make one with the functions of `tile.device`."""

    __slots__ = ("__weakref__", "_memory", "_view")

    def __init__(
        self, memory: HostMemory | GpuMemory | StandIn, view: Strided | None = None
    ) -> None:
        if view is None:
            raise LaunchError("make a tile.Array with tile.device.asarray, empty or their like")
        self._memory, self._view = memory, view

    @staticmethod
    def _empty(context: Context | None, shape: Shape, dtype: DType) -> Array:
        if rehearsal := commands.scope().rehearsal:
            return rehearsal.empty(shape, dtype)  # type: ignore[no-any-return]
        nbytes = math.prod(shape) * dtype.itemsize
        memory = (
            OwnMemory(context, nbytes, commands.lasting_stream(context))
            if context
            else HostMemory(nbytes)
        )
        return Array(memory, Strided.dense(memory.address, dtype, shape))

    @staticmethod
    def _holding(context: Context | None, values: Any) -> Array:
        """The values arrive now, even while a graph is being recorded."""
        array = Array._empty(context, values.shape, as_dtype(values.dtype))
        if isinstance(memory := array._memory, GpuMemory):
            memory.write(0, np.ascontiguousarray(values), commands.lasting_stream(memory.context))
        elif isinstance(memory, HostMemory):
            array._on_host()[...] = values
        return array

    @property
    def _context(self) -> Context | None:
        return self._memory.context

    def _on_host(self) -> Any:
        assert isinstance(self._memory, HostMemory)
        return self._view.over(self._memory.data, self._view.address - self._memory.address)

    def _check_real(self) -> None:
        if isinstance(self._memory, StandIn) and not commands.scope().rehearsal:
            raise LaunchError("this array was made under tile.precompile, and so has no elements")

    def _place(self) -> Placement:
        self._check_real()
        if isinstance(memory := self._memory, HostMemory):
            return Placement(self._view, on_host=self._on_host())
        gpu = memory.context.ordinal if memory.context else None
        return Placement(self._view, gpu, memory=memory)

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
        self._memory.is_exposed = True
        return self._view.address

    @property
    def T(self) -> Array:
        """A view with the axes reversed."""
        return self.permute(range(self.ndim)[::-1])

    def permute(self, axes: Sequence[int]) -> Array:
        """A view with the axes in this order."""
        return Array(self._memory, self._view.permuted(axes))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError("a tile.Array becomes a NumPy array only by a copy")
        return np.asarray(self.numpy(), dtype)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no length")
        return self.shape[0]

    def __bool__(self) -> NoReturn:
        raise TypeError(_NO_VALUES)

    def __eq__(self, other: object) -> bool:
        """By identity, so a test against a number could only mislead."""
        if isinstance(other, numbers.Number):
            raise TypeError(_NO_VALUES)
        return NotImplemented

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        place = "the host" if self._context is None else f"cuda:{self._context.ordinal}"
        return f"<tile.Array of {self.dtype}{list(self.shape)} on {place}>"

    def __getitem__(self, key: Any) -> Array:
        """A view, by integers, slices, `...` and None."""
        return Array(self._memory, self._view.indexed(key))

    @outside_dynamo
    def __setitem__(self, key: Any, values: Any) -> None:
        """Store a number, host values or another array, broadcast and cast, into a view."""
        self._check_real()
        target = self if key is ... else self[key]
        if not self._memory.is_writable:
            raise LaunchError("this array is read-only")
        if tracer() and (may_be_a_tensors(self) or may_be_a_tensors(values)):
            refuse_if_traced("this copy")
        source = _as_it_is(values)
        if not isinstance(source, Array):
            source = _cast(values, source, self.dtype)
            if not source.ndim:
                transfers.fill(target, source.copy())
                return
            source = Array._holding(self._context, source)
        elif source._context is not self._context:
            source = Array._holding(self._context, source.numpy())
        source._check_real()
        transfers.copy(target, source)

    def reshape(self, shape: int | Sequence[int], *more: int) -> Array:
        """A view if this array is dense, and otherwise a copy."""
        if not self._view.is_dense:
            return self.copy().reshape(shape, *more)
        sizes: Any = (shape,) if isinstance(shape, int | np.integer | Symbol) else shape
        return Array(self._memory, self._view.reshaped((*sizes, *more)))

    @outside_dynamo
    def numpy(self) -> Any:
        """A copy on the host, made once the work that writes this array has finished."""
        if commands.scope().rehearsal or isinstance(self._memory, StandIn):
            raise LaunchError(
                "tile.precompile runs nothing, so it has no values to copy to the host"
            )
        if commands.is_recording():
            raise LaunchError("a graph cannot copy to the host; do that after it is launched")
        memory, view = self._memory, self._view
        if not isinstance(memory, GpuMemory):
            return self._on_host().copy()
        first, end = view.reach
        data = np.empty(end - first, np.uint8)
        memory.read(
            view.address + first - memory.address, data, commands.lasting_stream(memory.context)
        )
        return np.asarray(view.over(data, -first), order="C")

    def copy(self) -> Array:
        """A dense copy on the same device."""
        return self._converted(self.dtype)

    def _converted(self, dtype: DType) -> Array:
        copy = Array._empty(self._context, self.shape, dtype)
        copy[...] = self
        return copy

    def partition(
        self, shape: Sequence[int | None], offsets: Any = None
    ) -> Partitioned[Array] | Ragged[Array]:
        """The same as `tile.partition(self, shape, offsets=offsets)`."""
        return partition(self, shape, offsets=offsets)

    def _lent(self, stream: int | None) -> Strided:
        """Makes the borrower's stream wait for ours. It has no 0 strides unless they matter."""
        memory, view = self._memory, self._view
        memory.is_exposed = True
        if (
            isinstance(memory, GpuMemory)
            and stream is not None
            and not memory.context.is_capturing(stream)
        ):
            memory.prepare(stream, True)
        return view._replace(strides=dense_strides(view.shape)) if view.is_dense else view

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CUDA, self._context.ordinal) if self._context else (dlpack.CPU, 0)

    @outside_dynamo
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        array = self
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if tuple(dl_device) != (dlpack.CPU, 0) or copy is False:
                raise BufferError(f"{self!r} can only be shared on its own device")
            array = Array._holding(None, self.numpy())
        elif copy:
            array = self.copy()
        elif min(self._view.strides, default=0) < 0:  # They end PyTorch's process.
            # Before DLPack 1, a capsule cannot say that it holds a copy.
            if copy is False or (max_version or (0, 0))[0] < 1:
                raise BufferError("an array with negative strides can only be shared as a copy")
            array = self.copy()
        return dlpack.lend(
            array._lent(None if stream == -1 else handle_of(stream or DEFAULT_STREAM)),
            array,
            array.__dlpack_device__(),
            max_version,
            is_writable=array._memory.is_writable,
            is_copy=array is not self,
        )

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._context is None or self.dtype.numpy.isbuiltin != 1:
            raise AttributeError(f"the CUDA array interface cannot describe {self!r}; use DLPack")
        view = self._lent(DEFAULT_STREAM)
        return {
            "version": 3,
            "shape": view.shape,
            "typestr": self.dtype.numpy.str,
            "strides": None if self._view.is_dense else self.strides,
            "data": (0 if 0 in view.shape else view.address, not self._memory.is_writable),
            "stream": LEGACY_STREAM,
        }


def may_be_a_tensors(values: Any) -> bool:
    """Whether PyTorch may be using this memory. Other work is a constant to its tracers."""
    if isinstance(values, Array):
        return values._memory.is_exposed or isinstance(values._memory, BorrowedMemory)
    while isinstance(values, np.ndarray):
        values = values.base
    return is_foreign_array(values)


def _as_it_is(values: Any) -> Any:
    """An `Array` on the memory of any array on a GPU, and a NumPy array of host values."""
    if isinstance(values, Array):
        return values
    if isinstance(values, np.ndarray) or not is_foreign_array(values):
        try:
            array = np.asarray(values)
        except ValueError as error:
            raise LaunchError(f"these values make no array: {error}") from None
        as_dtype(array.dtype)
        return array
    try:
        view, gpu, on_host, memory = locate(values)
    except BadArray as problem:
        raise LaunchError(f"this array {problem}") from None
    if gpu is None:
        return on_host
    if memory is None:
        reader = stream_reader(values)
        home = None if reader is None else functools.partial(reader, gpu)
        memory = BorrowedMemory(driver.context(gpu), view.address, holder(values), home=home)
    return Array(memory, view)


def _cast(values: Any, array: Any, dtype: DType) -> Any:
    """`array` holds `values`. As in NumPy, arrays wrap round, but Python's integers must fit."""
    if dtype.is_integer and array.dtype.kind in "iu" and not hasattr(values, "dtype"):
        for number in int(array.min(initial=0)), int(array.max(initial=0)):
            if not dtype.limits[0] <= number <= dtype.limits[1]:
                raise LaunchError(f"{number} does not fit {dtype}")
    return convert(array, dtype)


def as_numpy(values: Any) -> Any:
    array = _as_it_is(values)
    return array.numpy() if isinstance(array, Array) else array.copy()


@outside_dynamo
def as_array(values: Any, dtype: DType | None = None) -> Array:
    if tracer() and may_be_a_tensors(values):
        refuse_if_traced("tile.device.asarray")
    array, context = _as_it_is(values), current_context()
    wanted = None if dtype is None else as_dtype(dtype)
    if isinstance(array, Array):
        if (array._context is None) == (context is None):
            return array if wanted in (None, array.dtype) else array._converted(wanted)
        array = array.numpy()
    elif wanted is None and not hasattr(values, "dtype") and array.dtype.kind == "f":
        wanted = f32
    copy = Array._holding(context, array if wanted is None else _cast(values, array, wanted))
    # Each launch of a graph starts from these values, whatever the last one made of them.
    return (
        copy.copy()
        if commands.is_recording() or (context and commands.captured_stream(context))
        else copy
    )
