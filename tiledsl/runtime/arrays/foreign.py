"""Finds where the elements of another library's array are, without copying them."""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

import numpy as np

from ...ir.dtypes import BY_LONG_NAME, DType, from_numpy
from ...ir.types import dense_strides
from .. import driver
from ..interop.libraries import is_cupy, is_instance, is_torch
from ..queues import commands
from ..queues.streams import LEGACY_STREAM, current_context, handle_of
from . import dlpack
from .memory import BorrowedMemory, GpuMemory, StandIn
from .strided import Strided, normalised


class BadArray(Exception):
    """Says what is wrong with an array, in words that can follow its name."""


class Placement(NamedTuple):
    view: Strided
    gpu: int | None = None
    on_host: Any = None
    memory: GpuMemory | StandIn | None = None

    @property
    def is_writable(self) -> bool:
        if self.on_host is not None:
            return bool(self.on_host.flags.writeable)
        return self.memory is None or self.memory.is_writable


def is_foreign_array(value: Any) -> bool:
    """Looks at the type where it can, since reading an array's interface may have effects."""
    if hasattr(type(value), "__dlpack__") or hasattr(type(value), "__cuda_array_interface__"):
        return True
    return not isinstance(value, type) and hasattr(value, "__cuda_array_interface__")


def locate(value: Any, is_written: bool = False) -> Placement:
    if is_torch(value):
        return _torch_tensor(value)
    if is_cupy(value):
        view = in_elements(value.data.ptr, value.dtype, value.shape, value.strides)
        return Placement(view, value.device.id)
    if isinstance(value, np.ma.MaskedArray) or not is_foreign_array(value):
        raise BadArray(
            "must be a NumPy array, a tile.Array, or an array that offers DLPack or the CUDA array"
            f" interface, not {type(value).__name__}"
        )
    if isinstance(value, np.ndarray):
        view = in_elements(value.ctypes.data, value.dtype, value.shape, value.strides)
        return Placement(view, on_host=np.asarray(value))
    try:
        if hasattr(value, "__dlpack__"):
            return _by_dlpack(value, is_written)
        return _by_interface(value)
    except (BufferError, RuntimeError, TypeError, ValueError, KeyError) as error:
        raise BadArray(f"cannot be shared: {error}") from None


def in_elements(address: int, numpy_dtype: Any, shape: Any, byte_strides: Any) -> Strided:
    try:
        dtype = from_numpy(numpy_dtype)
    except KeyError:
        raise BadArray(f"has dtype {numpy_dtype}, which kernels do not take") from None
    shape, size = tuple(shape), dtype.itemsize
    if byte_strides is None:
        byte_strides = [stride * size for stride in dense_strides(shape)]
    byte_strides = normalised(shape, tuple(byte_strides))
    if 0 not in shape and any(step % size for step in (address, *byte_strides)):
        raise BadArray("is not aligned to its elements' size; pass a copy")
    return Strided(address, dtype, shape, tuple([stride // size for stride in byte_strides]))


@functools.cache
def _torch_dtypes() -> dict[Any, DType]:
    torch = sys.modules["torch"]
    return {getattr(torch, name, None): dtype for name, dtype in BY_LONG_NAME.items()}


def _torch_tensor(tensor: Any) -> Placement:
    """PyTorch's DLPack refuses a tensor that requires grad, and its interface names no stream."""
    torch, dtype = sys.modules["torch"], _torch_dtypes().get(tensor.dtype)
    if dtype is None:
        raise BadArray(f"has dtype {tensor.dtype}, which kernels do not take")
    is_plain = tensor.layout is torch.strided and not tensor.is_neg() and not tensor.is_nested
    if not is_plain or not (tensor.is_cuda or tensor.is_cpu):
        raise BadArray("must be a plain strided tensor on a CUDA device or the CPU")
    try:
        # A view of storage that has been freed gives its offset.
        address = tensor.untyped_storage().data_ptr() and tensor.data_ptr()
    except RuntimeError:
        address = 0
    if not address and tensor.numel():
        raise BadArray("has no memory; under torch.compile, call the kernel through tile.torch_op")
    shape = tuple(tensor.shape)
    view = Strided(address, dtype, shape, normalised(shape, tensor.stride()))
    if address % dtype.itemsize:
        raise BadArray("is not aligned to its elements' size; pass a copy")
    if tensor.is_cuda:
        return Placement(view, tensor.get_device())
    return Placement(view, on_host=view.phantom(tensor.untyped_storage(), True).view(dtype.numpy))


def _by_dlpack(array: Any, is_written: bool) -> Placement:
    kind, ordinal = array.__dlpack_device__()
    if kind not in dlpack.ON_HOST + dlpack.ON_GPU:
        raise BadArray("is neither on a CUDA device nor on the host")
    context = driver.context(ordinal) if kind in dlpack.ON_GPU else None
    stream = commands.lasting_stream(context) if context else driver.DEFAULT_STREAM
    consumer = (stream or LEGACY_STREAM) if context else None
    view, is_writable, capsule = dlpack.borrow(array, consumer, is_written)
    if view.address % view.dtype.itemsize:
        raise BadArray("is not aligned to its elements' size; pass a copy")
    is_writable &= not is_instance(array, "jax", "Array")  # Its capsules do not say so.
    if context is None:
        return Placement(view, on_host=view.phantom(capsule, is_writable).view(view.dtype.numpy))
    memory = BorrowedMemory(
        context, view.address, capsule, is_writable=is_writable, ready_on=stream
    )
    return Placement(view, ordinal, memory=memory)


def _by_interface(array: Any) -> Placement:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise BadArray("has a mask, which kernels do not take")
    (address, is_read_only), dtype = interface["data"], np.dtype(interface["typestr"])
    view = in_elements(address, dtype, interface["shape"], interface.get("strides"))
    if 0 in view.shape:
        return Placement(view, context.ordinal if (context := current_context()) else 0)
    if (ordinal := driver.device_holding(address)) is None:
        raise BadArray(f"is at {address:#x}, which is not in the memory of a GPU")
    stream = interface.get("stream")
    home = None if stream is None else functools.partial(handle_of, stream)
    context = driver.context(ordinal)
    memory = BorrowedMemory(context, address, array, is_writable=not is_read_only, home=home)
    return Placement(view, ordinal, memory=memory)
