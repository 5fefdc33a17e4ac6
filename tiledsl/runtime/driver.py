"""The CUDA driver: contexts, memory and modules. Nothing here runs until a GPU is first used."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Sequence
from typing import Any

from ..errors import DeviceError


@functools.cache
def _api() -> Any:
    from cuda.bindings import driver

    return driver


def call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_api(), name)(*arguments)
    if status:
        description = _api().cuGetErrorString(status)[1] or b"unknown error"
        raise DeviceError(f"{name} failed: {description.decode()} ({status.name})")
    return results[0] if results else None


def why_no_gpu() -> str | None:
    """None if there is a GPU to use."""
    try:
        call("cuInit", 0)
        return None if call("cuDeviceGetCount") else "no CUDA device was found"
    except ImportError:
        return "cuda-python is not installed"
    except DeviceError as error:
        return str(error)
    except Exception:  # Each release of cuda-python raises something else for a missing driver.
        return "no NVIDIA driver was found"


def device_holding(address: int) -> int | None:
    """The ordinal of the GPU whose memory has `address`."""
    if why_no_gpu():
        return None
    attribute = _api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, ordinal = _api().cuPointerGetAttribute(attribute, address)
    return None if status else int(ordinal)


class Context:
    """A device's primary context, which PyTorch uses too. `with` makes it current."""

    def __init__(self, ordinal: int) -> None:
        if reason := why_no_gpu():
            raise DeviceError(f"cannot use a GPU: {reason}")
        self.ordinal = ordinal
        self._device = call("cuDeviceGet", ordinal)
        self._handle = call("cuDevicePrimaryCtxRetain", self._device)
        self._address = int(self._handle)
        self.name: str = call("cuDeviceGetName", 128, self._device).split(b"\0")[0].decode()
        self.capability = tuple(self._get(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        self.processors = self._get("MULTIPROCESSOR_COUNT")

    def _get(self, attribute: str) -> int:
        key = getattr(_api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{attribute}")
        return int(call("cuDeviceGetAttribute", key, self._device))

    def __enter__(self) -> None:
        call("cuCtxPushCurrent", self._handle)

    def __exit__(self, *_: object) -> None:
        _api().cuCtxPopCurrent()

    def launch(self, function: Any, shape: Sequence[int], stream: int, parameters: int) -> None:
        if int(_api().cuCtxGetCurrent()[1]) == self._address:
            call("cuLaunchKernel", function, *shape, stream, parameters, 0)
            return
        with self:
            call("cuLaunchKernel", function, *shape, stream, parameters, 0)

    def synchronize(self) -> None:
        with self:
            call("cuCtxSynchronize")

    def load(self, image: bytes, name: str, shared_bytes: int) -> Any:
        """The function `name` of a cubin, or of PTX that the driver compiles."""
        with self:
            function = call("cuModuleGetFunction", call("cuModuleLoadData", image), name.encode())
            limit = _api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", function, limit, shared_bytes)
        return function

    def resident_blocks(self, function: Any, threads: int, shared_bytes: int) -> int:
        """How many blocks the whole device runs at once."""
        with self:
            each = call(
                "cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, shared_bytes
            )
        return max(int(each), 1) * self.processors

    def encode_tensor_map(
        self,
        address: int,
        itemsize: int,
        extents: Sequence[int],
        byte_strides: Sequence[int],
        box: Sequence[int],
        swizzle: int,
    ) -> bytes:
        api = _api()
        wide, narrow = api.cuuint64_t, api.cuuint32_t
        with self:
            encoded = call(
                "cuTensorMapEncodeTiled",
                getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}"),
                len(extents),
                address,
                list(map(wide, extents)),
                list(map(wide, byte_strides)),
                list(map(narrow, box)),
                [narrow(1)] * len(box),
                api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}B"),
                api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        return ctypes.string_at(encoded.getPtr(), 128)


class DeviceMemory:
    def __init__(self, context: Context, nbytes: int) -> None:
        self.context = context
        with context:
            self.address = int(call("cuMemAlloc", max(nbytes, 1)))
        weakref.finalize(self, _free, context, self.address).atexit = False

    def write(self, offset: int, data: Any) -> None:
        """Copy a contiguous NumPy array in, and wait, so that any stream can then use it."""
        if data.nbytes:
            with self.context:
                call("cuMemcpyHtoD", self.address + offset, data.ctypes.data, data.nbytes)
                call("cuStreamSynchronize", 0)

    def read(self, offset: int, data: Any) -> None:
        """Wait for all work on the device, and fill a contiguous NumPy array."""
        self.context.synchronize()
        if data.nbytes:
            with self.context:
                call("cuMemcpyDtoH", data.ctypes.data, self.address + offset, data.nbytes)


def _free(context: Context, address: int) -> None:
    # After a fault on the device the context is gone, and its memory with it.
    with contextlib.suppress(DeviceError), context:
        call("cuCtxSynchronize")  # A kernel may still be using it.
        call("cuMemFree", address)
