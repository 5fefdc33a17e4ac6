"""The CUDA driver: calls, errors and contexts. Nothing here runs until a GPU is first used."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import itertools
import os
import platform
import sys
from collections.abc import Callable
from typing import Any

from ..errors import DeviceError, OutOfMemoryError

DEFAULT_STREAM = 0
_NOT_READY, _OUT_OF_MEMORY = 600, 2
_FAULTS = {700, 702, 710, 714, 715, 716, 717, 718, 719}
"""A kernel's failures. After one of them, every call on the context gives the same status."""
_REFUSED_IMAGE = {200, 209, 218, 221, 222, 223, 300}
"""What loading gives for code that is for another GPU, or is newer than the driver."""
OLDEST_VERSION, _OLDEST_RELEASE = 12000, 525
"""CUDA 12.0, and the first driver that has it."""
NON_BLOCKING, _NO_TIMING, _RELAXED_CAPTURE = 1, 2, 2

launched: collections.deque[str] = collections.deque(maxlen=64)
"""The names of the latest kernels that are not known to have finished."""


class ImageError(DeviceError):
    """The driver cannot load a cubin, or cannot compile some PTX."""


@functools.cache
def api() -> Any:
    from cuda.bindings import driver

    return driver


@functools.cache
def native(name: str) -> Any:
    """A driver function for ctypes, in the version that the oldest driver has.

    cuda-python binds the newest version that it knows, and takes time to convert each argument.
    """
    address = call("cuGetProcAddress", name.encode(), OLDEST_VERSION, 0)
    if not address:
        raise DeviceError(f"the NVIDIA driver has no {name}")
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(address))


def call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(api(), name)(*arguments)
    if status:
        raise failure(name, status)
    return results[0] if results else None


def failure(action: str, status: int) -> DeviceError:
    result = api().CUresult(status)
    text = api().cuGetErrorString(result)[1] or b"unknown error"
    description = f"{text.decode()} ({result.name})"
    if status in _FAULTS:
        return DeviceError(
            f"a kernel failed on the GPU: {description}. {_suspects()} CUDA cannot recover from"
            " this, so the process must restart. TILEDSL_DEVICE=sim names the line of a bad access"
        )
    if status in _REFUSED_IMAGE:
        return ImageError(description)
    kind = OutOfMemoryError if status == _OUT_OF_MEMORY else DeviceError
    return kind(f"{action} failed: {description}")


def launches_wait() -> bool:
    return os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"


def _suspects() -> str:
    names = [f"`{name}`" for name in dict.fromkeys(reversed(launched.copy()))]
    if not names:
        return "No kernel of tiledsl's was running."
    if launches_wait():
        return f"It was {names[0]}."
    return (
        f"tiledsl last launched {', and before it '.join(names[:4])};"
        " CUDA_LAUNCH_BLOCKING=1 stops at the launch that fails."
    )


@functools.cache
def version() -> int | None:
    """The driver's CUDA version, such as 12040 for 12.4, or None if there is no driver.

    cuda-python cannot tell: its later releases fail on an old driver as they do on none.
    """
    try:
        library = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    number = ctypes.c_int()
    return None if library.cuDriverGetVersion(ctypes.byref(number)) else number.value


def version_text() -> str:
    major, rest = divmod(version() or 0, 1000)
    return f"CUDA {major}.{rest // 10}"


def why_no_gpu() -> str | None:
    """None if there is a GPU to use."""
    if platform.system() == "Darwin":
        return "macOS has no CUDA"
    try:
        call("cuInit", 0)
        reason = None if call("cuDeviceGetCount") else "no CUDA device was found"
    except ImportError:
        reason = "cuda-python is not installed"
    except DeviceError as error:
        reason = str(error)
    except Exception as error:  # Each release of cuda-python raises something else.
        reason = f"cuda-python failed: {error}" if version() else "no NVIDIA driver was found"
    if 0 < (version() or 0) < OLDEST_VERSION:
        return (
            f"the NVIDIA driver is too old (it has {version_text()}, and tiledsl needs driver"
            f" {_OLDEST_RELEASE} or later)"
        )
    return reason


def device_holding(address: int) -> int | None:
    """The ordinal of the GPU whose memory has `address`."""
    if why_no_gpu():
        return None
    attribute = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, ordinal = api().cuPointerGetAttribute(attribute, address)
    return None if status else int(ordinal)


class Context:
    """A device's primary context, which PyTorch uses too. Streams are handles, as integers."""

    def __init__(self, ordinal: int) -> None:
        if reason := why_no_gpu():
            raise DeviceError(f"cannot use a GPU: {reason}")
        if not 0 <= ordinal < (count := call("cuDeviceGetCount")):
            raise DeviceError(f"there is no GPU {ordinal}: this machine has {count}")
        self.ordinal = ordinal
        self._process = os.getpid()
        self._device = call("cuDeviceGet", ordinal)
        self.handle = call("cuDevicePrimaryCtxRetain", self._device)
        self.name: str = call("cuDeviceGetName", 128, self._device).split(b"\0")[0].decode()
        self.capability = tuple(self.get(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        self.processors = self.get("MULTIPROCESSOR_COUNT")
        self.shared_bytes = self.get("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.lasting_streams = {DEFAULT_STREAM}
        """Those that are never destroyed, so that their handles can be kept."""
        self.spare_streams: list[int] = []
        self.retired: collections.deque[Callable[[], object]] = collections.deque()
        """Releases of what kernels on unknown streams may be using. `synchronize` makes them."""
        self.retired_bytes = 0

    def get(self, attribute: str) -> int:
        key = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{attribute}")
        return int(call("cuDeviceGetAttribute", key, self._device))

    def make_current(self) -> Any:
        """Gives the context to restore, if any. A thread that had none keeps this one."""
        status, current = api().cuCtxGetCurrent()
        if not status and int(current) == int(self.handle):
            return None
        if os.getpid() != self._process:
            raise DeviceError(
                "CUDA does not survive a fork, and the parent process had already used the GPU;"
                " fork before the first launch, or use multiprocessing's `spawn` method"
            )
        call("cuCtxSetCurrent", self.handle)
        return current if int(current) else None

    def call(self, name: str, *arguments: Any) -> Any:
        other = self.make_current()
        try:
            return call(name, *arguments)
        finally:
            if other is not None:
                api().cuCtxSetCurrent(other)

    def call_native(self, name: str, *arguments: Any) -> None:
        with self.aside():
            status = native(name)(*arguments)
        if status:
            raise failure(name, status)

    def aside(self) -> _Aside:
        """Makes this context current, for calls that belong to no CUDA graph.

        While any thread captures a graph, CUDA otherwise refuses them, and ruins the capture.
        """
        return _Aside(self)

    def synchronize(self) -> None:
        due = []  # What is retired from here on may belong to later work.
        with contextlib.suppress(IndexError):
            while True:
                due.append(self.retired.popleft())
        try:
            self.call("cuCtxSynchronize")
        except BaseException:
            self.retired.extend(due)
            raise
        launched.clear()
        self.retired_bytes = 0
        with self.aside():
            for release in due:
                release()

    def take_stream(self) -> int:
        """One that does not wait for the default stream. It goes back to `spare_streams`."""
        try:
            return self.spare_streams.pop()
        except IndexError:
            with self.aside():
                self.lasting_streams.add(stream := int(call("cuStreamCreate", NON_BLOCKING)))
            return stream

    def is_capturing(self, stream: int) -> bool:
        return stream != DEFAULT_STREAM and bool(self.call("cuStreamIsCapturing", stream))

    def order(self, earlier: int | Event, stream: int) -> None:
        """Later work on `stream` waits for an event, or for all that is now on another stream."""
        if earlier != stream:
            event = earlier if isinstance(earlier, Event) else Event(self, earlier)
            self.call("cuStreamWaitEvent", stream, event.handle, 0)

    def wait(self, stream: int) -> None:
        with self.aside():
            call("cuStreamSynchronize", stream)


contexts: dict[int, Context] = {}
"""Those in use, by ordinal."""


def context(ordinal: int) -> Context:
    return contexts.get(ordinal) or contexts.setdefault(ordinal, Context(ordinal))


class _Aside:
    def __init__(self, context: Context) -> None:
        self.context, self.mode = context, ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE))

    def __enter__(self) -> None:
        self.other = self.context.make_current()
        native("cuThreadExchangeStreamCaptureMode")(self.mode)

    def __exit__(self, *_: object) -> None:
        native("cuThreadExchangeStreamCaptureMode")(self.mode)
        if self.other is not None:
            api().cuCtxSetCurrent(self.other)


class Resource:
    """Something of the driver's that is released when Python drops it."""

    def release(self) -> None:
        raise NotImplementedError

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # After a fault or a fork the context is gone, and all that it held. An object whose
        # constructor failed has no handle.
        if not is_finalizing():
            with contextlib.suppress(DeviceError, AttributeError):
                self.release()


class Event(Resource):
    """The point that a stream's queue has reached when this is made."""

    _numbers = itertools.count()

    def __init__(self, context: Context, stream: int, *, timed: bool = False) -> None:
        self.context = context
        self.handle = context.call("cuEventCreate", 0 if timed else _NO_TIMING)
        context.call("cuEventRecord", self.handle, stream)
        self.number = next(self._numbers)

    def is_done(self) -> bool:
        with self.context.aside():
            status = api().cuEventQuery(self.handle)[0]
        if status and status != _NOT_READY:
            raise failure("cuEventQuery", status)
        return not status

    def wait(self) -> None:
        with self.context.aside():
            call("cuEventSynchronize", self.handle)

    def seconds_since(self, start: Event) -> float:
        """Both are timed, and done."""
        elapsed = ctypes.c_float()
        handles = (ctypes.c_void_p(int(event.handle)) for event in (start, self))
        # cuda-python 13 binds a version of this that needs driver 570.
        self.context.call_native("cuEventElapsedTime", ctypes.byref(elapsed), *handles)
        return elapsed.value / 1000

    def release(self) -> None:
        self.context.call("cuEventDestroy", self.handle)
