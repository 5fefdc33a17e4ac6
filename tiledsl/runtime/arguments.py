"""Checks each argument of a launch, and reads what the launch needs from it."""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

import numpy as np

from ..errors import LaunchError
from ..frontend.parameters import Parameter, Role
from ..ir.access_facts import VECTOR_BYTES, Geometry
from ..ir.dtypes import FROM_NUMPY, DType, convert
from . import driver
from .arrays import Array, Partitioned, Spec, host_memory_from
from .strided import Strided, may_repeat, normalised


class ArrayArgument(NamedTuple):
    parameter: Parameter
    source: Any
    view: Strided
    gpu: int | None
    """The ordinal of the device that holds it."""
    on_host: Any
    """A NumPy view of it, unless it is on a GPU or is only a `tile.spec`."""
    piece: tuple[int | None, ...] | None

    @property
    def is_written(self) -> bool:
        return self.parameter.role is not Role.TENSOR

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.view.shape, self.view.strides, self.view.address % VECTOR_BYTES)


def refuse(parameter: Parameter, problem: str) -> LaunchError:
    return LaunchError(f"argument `{parameter.name}` {problem}")


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def read_array(parameter: Parameter, value: Any) -> ArrayArgument:
    piece = None
    if isinstance(value, Partitioned):
        value, piece = value
    if (piece is None) == (parameter.role is Role.OUT):
        how = "tile.partition(array, shape)" if piece is None else "the array without a partition"
        raise refuse(parameter, f"is a {parameter.role.value}, so pass {how}")
    locate = _locate if parameter.pointee is None else _locate_pointer
    argument = ArrayArgument(parameter, value, *locate(parameter, value), piece)
    view = argument.view
    if piece is not None and len(piece) != len(view.shape):
        raise refuse(parameter, f"has shape {view.shape}, so pieces of shape {piece} do not fit")
    if argument.is_written:
        if argument.on_host is not None and not argument.on_host.flags.writeable:
            raise refuse(parameter, "is read-only, but the kernel may write it")
        if may_repeat(view.shape, view.strides):
            raise refuse(parameter, "is written, but its strides repeat elements")
    return argument


def _locate(parameter: Parameter, value: Any) -> tuple[Strided, int | None, Any]:
    if is_torch(value):
        return _locate_torch(parameter, value)
    if isinstance(value, Array):
        context = value._context
        if context is None:
            return value._view, None, value._on_host()
        return value._view, context.ordinal, None
    if isinstance(value, Spec):
        return Strided.dense(0, value.dtype, value.shape), None, None
    if not isinstance(value, np.ndarray) or isinstance(value, np.ma.MaskedArray):
        kinds = "a NumPy array, a PyTorch tensor or a tile.Array"
        raise refuse(parameter, f"must be {kinds}, not {type(value).__name__}")
    dtype = FROM_NUMPY.get(value.dtype)
    if dtype is None:
        raise refuse(parameter, f"has dtype {value.dtype}, which kernels do not take")
    if not value.flags.aligned:
        raise refuse(parameter, "is not aligned to its elements' size; pass a copy")
    return Strided.of(value, dtype), None, np.asarray(value)


def _locate_pointer(parameter: Parameter, value: Any) -> tuple[Strided, int | None, Any]:
    """A pointer is an array of one axis: the memory that is known to follow its address."""
    dtype = parameter.pointee
    assert dtype is not None
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        address = int(value)
        if not 0 < address < 1 << 63 or address % dtype.itemsize:
            raise refuse(parameter, f"is {address:#x}, which is not an address of {dtype}")
        if (data := host_memory_from(address)) is None:
            if (gpu := driver.device_holding(address)) is None:
                raise refuse(parameter, f"is {address:#x}, which is in no array on the device")
            return Strided(address, dtype, (0,), (1,)), gpu, None
        flat = Strided(address, dtype, (len(data) // dtype.itemsize,), (1,))
        return flat, None, flat.over(data, 0)
    view, gpu, on_host = _locate(parameter, value)
    if view.dtype is not dtype:
        raise refuse(parameter, f"points to {dtype}, but the array is of {view.dtype}")
    if view.reach[0] < 0:
        raise refuse(parameter, "is a pointer, so the array cannot have negative strides")
    flat = Strided(view.address, dtype, (view.reach[1] // dtype.itemsize,), (1,))
    if on_host is not None:
        bits = on_host.view(f"u{dtype.itemsize}")
        on_host = np.lib.stride_tricks.as_strided(bits, flat.shape, (dtype.itemsize,)).view(
            dtype.numpy
        )
    return flat, gpu, on_host


@functools.cache
def _torch_dtypes() -> dict[Any, DType]:
    torch = sys.modules["torch"]
    named = ((getattr(torch, numpy.name, None), dtype) for numpy, dtype in FROM_NUMPY.items())
    return dict(named)


def _locate_torch(parameter: Parameter, tensor: Any) -> tuple[Strided, int | None, Any]:
    torch, dtype = sys.modules["torch"], _torch_dtypes().get(tensor.dtype)
    if dtype is None:
        raise refuse(parameter, f"has dtype {tensor.dtype}, which kernels do not take")
    is_plain = tensor.layout is torch.strided and not tensor.is_neg() and not tensor.is_nested
    if not is_plain or not (tensor.is_cuda or tensor.is_cpu):
        raise refuse(parameter, "must be a plain strided tensor on a CUDA device or the CPU")
    if tensor.is_cuda:
        shape = tuple(tensor.shape)
        view = Strided(tensor.data_ptr(), dtype, shape, normalised(shape, tensor.stride()))
        return view, tensor.get_device(), None
    # NumPy lacks some of PyTorch's dtypes, so the bits go across as integers.
    bits = tensor.detach().view(getattr(torch, f"int{8 * dtype.itemsize}"))
    array = bits.numpy().view(dtype.numpy)
    return Strided.of(array, dtype), None, array


def read_scalar(parameter: Parameter, value: Any) -> Any:
    """The value as a NumPy array of no axes."""
    dtype = parameter.dtype
    assert dtype is not None
    number = value.item() if isinstance(value, np.generic) else value
    if dtype.is_float:
        if isinstance(number, float) or (isinstance(number, int) and abs(number) < 1 << 1023):
            return convert(float(number), dtype)
    elif isinstance(number, int):
        if not dtype.limits[0] <= number <= dtype.limits[1]:
            raise refuse(parameter, f"is {number}, which does not fit {dtype}")
        return np.array(number, dtype.numpy)
    wanted = "a number" if dtype.is_float else "an integer" if dtype.is_integer else "a bool"
    raise refuse(parameter, f"must be {wanted}, not {type(value).__name__}")


def check_constant(parameter: Parameter, value: Any) -> None:
    if isinstance(value, Array | Partitioned | Spec) or hasattr(value, "__dlpack__"):
        if not isinstance(value, type):
            raise refuse(parameter, "is a tile.Const, so it cannot be an array")
    elif isinstance(value, tuple | list):
        for item in value:
            check_constant(parameter, item)
