"""The driver's end of a launch: the loaded module, its structures, and the calls that take them."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from ...codegen.launch_info import LaunchInfo
from ...codegen.layouts import round_up
from ...codegen.program import TENSOR_MAP_BYTES
from .. import driver
from ..arrays.memory import workspace
from ..driver import Context, call
from .launches import Encoding, Launch, Work

_OVERLAPS_IN_GRAPHS = 12030
"""The first version of CUDA whose graphs can hold a dependent launch."""
_OVERLAP = (ctypes.c_uint64 * 9)(6, 1)
"""The driver's CUlaunchAttribute for programmatic stream serialisation."""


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


def _paired(numbers: Sequence[Any]) -> list[Any]:
    """The words of an array of 32-bit integers."""
    return [low + high * (1 << 32) for low, high in zip(numbers[::2], [*numbers[1::2], 0])]


def configuration(launch: Launch, stream: Any) -> list[Any]:
    """The words of the driver's CUlaunchConfig."""
    attributes = launch.is_dependent if (driver.version() or 0) >= _OVERLAPS_IN_GRAPHS else 0
    return [*_paired(launch.shape), stream, ctypes.addressof(_OVERLAP), attributes]


def encoder_arguments(encoding: Encoding) -> list[Any]:
    """Those of cuTensorMapEncodeTiled after the first. A list is the words of an array."""
    address, itemsize, extents, byte_strides, box, swizzle, element = encoding
    api: Any = driver.api()
    element = element or f"UINT{8 * itemsize}"
    span = f"{swizzle}B" if swizzle else "NONE"
    manner = (
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{span}"),
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    kind = int(getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"))
    arrays = [*extents], [*byte_strides, 0], _paired(box), _paired([1] * len(box))
    return [kind, len(extents), address, *arrays, *map(int, manner)]


def _words(words: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(words))(*words)


def _encode(encoding: Encoding) -> bytes:
    # The driver wants the result aligned, and the buffer that cuda-python would give it is not.
    buffer = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
    aligned = round_up(ctypes.addressof(buffer), TENSOR_MAP_BYTES)
    arguments = [aligned, *encoder_arguments(encoding)]
    given = [_words(a) if isinstance(a, list) else ctypes.c_void_p(a) for a in arguments]
    if status := driver.native("cuTensorMapEncodeTiled")(*given):
        raise driver.failure("cuTensorMapEncodeTiled", status)
    return ctypes.string_at(aligned, TENSOR_MAP_BYTES)


class Starter:
    """Starts work on one GPU."""

    def __init__(self, context: Context) -> None:
        self.context, self._encode = context, functools.lru_cache(1024)(_encode)

    def __call__(self, works: Sequence[Work], stream: int) -> None:
        other = self.context.make_current()
        try:
            for launches, nbytes in works:
                if not nbytes:
                    self._start(launches, 0, stream)
                    continue
                with self.context.aside(), workspace(self.context, nbytes, stream) as address:
                    self._start(launches, address, stream)
        finally:
            if other is not None:
                driver.api().cuCtxSetCurrent(other)

    def _start(self, launches: Sequence[Launch], address: int, stream: int) -> None:
        for launch in launches:
            packed, module = launch.packed(self._encode, address), launch.executable
            status = driver.native("cuLaunchKernelEx")(
                _words(configuration(launch, stream)),
                ctypes.c_void_p(int(module.function)),
                (ctypes.c_char_p * len(packed))(*packed),
                None,
            )
            check_launches([module.name], status)


def check_launches(names: Sequence[str], *statuses: int) -> None:
    for name, status in zip(names, statuses):
        if not status or driver.launches_wait():
            driver.launched.append(name)
        if status:
            raise driver.failure(f"launching `{name}`", status)
