"""Checks each argument of a launch, and reads what the launch needs from it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...codegen.access_facts import VECTOR_BYTES, Geometry
from ...errors import LaunchError
from ...frontend.parameters import Parameter, Role
from ...ir.analysis.symbols import Symbol, as_scalar, concrete
from ...ir.dtypes import DType, convert
from .. import driver
from ..arrays import Array, Partitioned, Ragged, Spec
from ..arrays.foreign import BadArray, Placement, is_foreign_array, locate
from ..arrays.memory import GpuMemory, StandIn, host_memory_from
from ..arrays.strided import Strided, may_repeat
from ..lazy import DeviceOp
from ..programs.nodes import Real


class ArrayArgument(NamedTuple):
    parameter: Parameter
    source: Any
    view: Strided
    gpu: int | None
    """The ordinal of the device that holds it."""
    on_host: Any
    """A NumPy view of it, unless it is on a GPU or is only a `tile.spec`."""
    memory: GpuMemory | StandIn | None
    """Unless it is on the host, or belongs to PyTorch or CuPy, whose rules then hold."""
    piece: tuple[int | None, ...] | None
    is_workspace: bool = False
    """Its address counts from the start of a launch's workspace."""

    def refuse(self, problem: str) -> LaunchError:
        return refuse(self.parameter, problem)

    @property
    def is_written(self) -> bool:
        return self.parameter.is_written

    @property
    def geometry(self) -> Geometry:
        address, _, shape, strides = self.view
        return Geometry(shape, strides, address % VECTOR_BYTES, None, self.is_workspace)


def refuse(parameter: Parameter, problem: str) -> LaunchError:
    return LaunchError(f"argument `{parameter.name}` {problem}")


def read_array(parameter: Parameter, value: Any) -> ArrayArgument:
    piece = None
    if isinstance(value, Partitioned):
        value, piece = value.array, concrete(value.piece)
    if (piece is None) == (is_out := parameter.role is Role.OUT) or type(value) is Ragged:
        how = "tile.partition(array, shape)" if is_out else "the array without a partition"
        raise refuse(parameter, f"is a {parameter.role.value}, so pass {how}")
    try:
        place = (_locate if parameter.pointee is None else _locate_pointer)(parameter, value)
    except BadArray as problem:
        raise refuse(parameter, str(problem)) from None
    argument = ArrayArgument(parameter, value, *place, piece)
    view = argument.view
    if piece is not None and len(piece) != len(view.shape):
        raise refuse(parameter, f"has shape {view.shape}, so pieces of shape {piece} do not fit")
    if parameter.stands_for is not None:
        _check_stand_in(argument, parameter.stands_for.dtype)
    if argument.is_written:
        if not place.is_writable:
            raise refuse(parameter, "is read-only, but the kernel may write it")
        if may_repeat(view.shape, view.strides):
            raise refuse(parameter, "is written, but its strides repeat elements")
    return argument


def _check_stand_in(array: ArrayArgument, scalar: DType | None) -> None:
    """An array that holds a scalar, or else the offsets of a ragged partition."""
    _, dtype, shape, _ = array.view
    if scalar is None:
        if not dtype.is_integer or len(shape) != 1:
            raise array.refuse(f"must be integers along one axis, not {dtype} of shape {shape}")
    elif shape:
        raise array.refuse(f"must be a number, or an array of no axes, not one of shape {shape}")
    elif not scalar.is_float and (
        dtype.is_float or dtype.limits[0] < scalar.limits[0] or dtype.limits[1] > scalar.limits[1]
    ):
        raise array.refuse(f"is an array of {dtype}, whose value may not fit {scalar}; cast it")


def check_offsets(offsets: ArrayArgument, rows: int) -> None:
    """Where the host can read them. A GPU clips them instead."""
    values = offsets.on_host
    if values is None or not len(values):
        return
    if len(falls := np.flatnonzero(values[1:] < values[:-1])):
        at = falls[0]
        raise offsets.refuse(f"must not fall, but has {values[at]} and then {values[at + 1]}")
    if values[0] < 0 or values[-1] > rows:
        raise offsets.refuse(f"runs from {values[0]} to {values[-1]}, outside the {rows} rows")


def _locate(parameter: Parameter, value: Any) -> Placement:
    if isinstance(value, Array):
        return value._place()
    if isinstance(value, Spec):
        return Placement(Strided.dense(0, value.dtype, value.shape))
    if isinstance(value, DeviceOp):
        raise BadArray("is a tile.DeviceOp, which has not run; call kernel.lazy, or sync it first")
    return locate(value, is_written=parameter.role is not Role.TENSOR)


def _locate_pointer(parameter: Parameter, value: Any) -> Placement:
    """A pointer is an array of one axis: the memory that is known to follow its address."""
    dtype = parameter.pointee
    assert dtype is not None
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        address = int(value)
        if not 0 < address < 1 << 63 or address % dtype.itemsize:
            raise BadArray(f"is {address:#x}, which is not an address of {dtype}")
        if (data := host_memory_from(address)) is None:
            if (gpu := driver.device_holding(address)) is None:
                raise BadArray(f"is {address:#x}, which is in no array on the device")
            return Placement(Strided(address, dtype, (0,), (1,)), gpu)
        flat = Strided(address, dtype, (len(data) // dtype.itemsize,), (1,))
        return Placement(flat, on_host=flat.over(data, 0))
    view, gpu, on_host, memory = _locate(parameter, value)
    if view.dtype is not dtype:
        raise BadArray(f"points to {dtype}, but the array is of {view.dtype}")
    if view.reach[0] < 0:
        raise BadArray("is a pointer, so the array cannot have negative strides")
    flat = Strided(view.address, dtype, (view.reach[1] // dtype.itemsize,), (1,))
    if on_host is not None:
        on_host = flat.phantom(on_host, on_host.flags.writeable).view(dtype.numpy)
    return Placement(flat, gpu, on_host, memory)


def read_scalar(parameter: Parameter, value: Any) -> Any:
    """The value as a NumPy array of no axes, unless it is a symbol."""
    dtype = parameter.dtype
    assert dtype is not None
    number = value.item() if isinstance(value, np.generic) else value
    if dtype.is_float:
        if isinstance(number, Real | Symbol):
            return Real.of(number)
        if isinstance(number, float) or (isinstance(number, int) and abs(number) < 1 << 1023):
            return convert(float(number), dtype)
    elif isinstance(number, int | Symbol):
        if not dtype.limits[0] <= number <= dtype.limits[1]:
            raise refuse(parameter, f"is {number}, which does not fit {dtype}")
        return as_scalar(number, dtype)
    wanted = "a number" if dtype.is_float else "an integer" if dtype.is_integer else "a bool"
    raise refuse(parameter, f"must be {wanted}, not {type(value).__name__}")


def check_constant(parameter: Parameter, value: Any) -> None:
    if isinstance(value, Array | Partitioned | Ragged | Spec) or is_foreign_array(value):
        raise refuse(parameter, "is a tile.Const, so it cannot be an array")
    elif isinstance(value, tuple | list):
        for item in value:
            check_constant(parameter, item)
