"""The driver's end of a launch: the loaded module, the parameter buffer and tensor maps."""

from __future__ import annotations

import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ...codegen.launch_info import LaunchInfo
from ...codegen.layouts import round_up
from ...codegen.program import TENSOR_MAP_BYTES
from .. import driver
from ..driver import Context, call


class Module(driver.Resource):
    """The program's entry in a cubin, or in PTX that the driver compiles."""

    def __init__(self, context: Context, image: bytes, info: LaunchInfo, name: str) -> None:
        self.context, self.name = context, name
        with context.aside():
            self._handle = call("cuModuleLoadData", image + b"\0")
            self.function = call("cuModuleGetFunction", self._handle, info.entry.encode())
            attributes = driver.api().CUfunction_attribute
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", self.function, limit, info.shared_bytes)

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        """How many blocks the whole device runs at once."""
        query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        each = self.context.call(query, self.function, threads, shared_bytes)
        return max(int(each), 1) * self.context.processors

    def release(self) -> None:
        self.context.retired.append(functools.partial(call, "cuModuleUnload", self._handle))


class _Configuration(ctypes.Structure):
    """The driver's CUlaunchConfig."""

    _fields_ = (
        ("shape", ctypes.c_uint * 7),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


def lay_out(parameters: Sequence[bytes], leading: Sequence[int]) -> tuple[Any, list[int]]:
    """A buffer of the parameters, and the address of each.

    Those that `leading` numbers come first in it, where one write changes them.
    """
    order = list(dict.fromkeys([*leading, *range(len(parameters))]))
    buffer = ctypes.create_string_buffer(b"".join(parameters[number] for number in order))
    sizes = (len(parameters[number]) for number in order)
    addresses = dict(zip(order, itertools.accumulate(sizes, initial=ctypes.addressof(buffer))))
    return buffer, [addresses[number] for number in range(len(parameters))]


def launch_arguments(
    module: Module, shape: tuple[int, ...], addresses: Sequence[int]
) -> tuple[_Configuration, tuple[Any, ...]]:
    """Those of cuLaunchKernelEx, after the configuration that names their stream."""
    configuration, pointers = _Configuration(shape), (ctypes.c_void_p * len(addresses))(*addresses)
    function = ctypes.c_void_p.from_param(int(module.function))
    return configuration, (ctypes.byref(configuration), function, ctypes.byref(pointers), None)


def start_kernel(module: Module, arguments: tuple[Any, ...]) -> None:
    """In the current context."""
    status = driver.native("cuLaunchKernelEx")(*arguments)
    if not status or driver.launches_wait():
        driver.launched.append(module.name)
    if status:
        raise driver.failure(f"launching `{module.name}`", status)


class Launch(threading.local):
    """The arguments of cuLaunchKernelEx. It releases the GIL, so each thread has its own."""

    def __init__(
        self,
        module: Module,
        shape: tuple[int, ...],
        parameters: Sequence[bytes],
        leading: Sequence[int] = (),
    ) -> None:
        self.module, (buffer, addresses) = module, lay_out(parameters, leading)
        self.configuration, self.arguments = launch_arguments(module, shape, addresses)
        self.quick = buffer, (ctypes.byref(_Configuration(shape)), *self.arguments[1:])
        """The buffer, and arguments that always name the default stream."""

    @staticmethod
    def driver_call() -> Callable[..., int]:
        """What a replay gives `arguments` to. It goes on to `start` unless this gives 0."""
        return driver.native("cuLaunchKernelEx")  # type: ignore[no-any-return]

    def start(self, stream: int) -> None:
        self.configuration.stream = stream
        other = self.module.context.make_current()
        try:
            start_kernel(self.module, self.arguments)
        finally:
            if other is not None:
                driver.api().cuCtxSetCurrent(other)


def encode_tensor_map(
    context: Context,
    address: int,
    itemsize: int,
    extents: Sequence[int],
    byte_strides: Sequence[int],
    box: Sequence[int],
    swizzle: int,
    element: str | None,
) -> bytes:
    api: Any = driver.api()
    element = element or f"UINT{8 * itemsize}"
    span = f"{swizzle}B" if swizzle else "NONE"
    manner = (
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{span}"),
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    wide, narrow = ctypes.c_uint64 * len(extents), ctypes.c_uint32 * len(extents)
    # The driver wants the result aligned, and the buffer that cuda-python would give it is not.
    buffer = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
    aligned = round_up(ctypes.addressof(buffer), TENSOR_MAP_BYTES)
    context.call_native(
        "cuTensorMapEncodeTiled",
        ctypes.c_void_p(aligned),
        int(getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}")),
        len(extents),
        ctypes.c_void_p(address),
        wide(*extents),
        wide(*byte_strides),
        narrow(*box),
        narrow(*[1] * len(box)),
        *map(int, manner),
    )
    return ctypes.string_at(aligned, TENSOR_MAP_BYTES)
