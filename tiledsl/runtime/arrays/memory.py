"""The memory behind arrays. On a GPU it knows which streams use it, and keeps them in order."""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...errors import OutOfMemoryError
from .. import driver
from ..driver import DEFAULT_STREAM, Context, Event, call
from ..interop.libraries import autograd_notifier, current_streams, is_torch

MOST_RETIRED, MOST_RETIRED_BYTES = 256, 256 << 20
KEPT_SHARE = 16
"""When the host waits for a GPU, the pool gives back what is unused past 1/16 of its memory."""

Mark = int | Event
"""What to wait for: a lasting stream, or an event on a stream that its owner may destroy."""

_HOST_MEMORIES: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_HELD_MARKS: dict[int, object] = {}
"""Python finalises a cycle in any order, and memory needs its events until it is released."""
_LOANS: collections.deque[tuple[list[Event], Any]] = collections.deque()


class HostMemory:
    """Of the `cpu` and `sim` devices."""

    context, is_writable, is_exposed = None, True, False

    def __init__(self, nbytes: int) -> None:
        try:
            self.data = np.empty(nbytes, np.uint8)
        except (MemoryError, ValueError):
            raise OutOfMemoryError(f"the host has no room for {_size(nbytes)}") from None
        self.address: int = self.data.ctypes.data
        _HOST_MEMORIES[self.address] = self.data


class StandIn:
    """Of an array in a rehearsal. It has no elements, and `origin` is the rehearsal's own note."""

    is_exposed = False

    def __init__(
        self, context: Context | None, is_writable: bool = True, origin: Any = None
    ) -> None:
        self.context, self.is_writable, self.origin = context, is_writable, origin

    @staticmethod
    def address(number: int) -> int:
        """Where a rehearsal's new array is said to be: far from the others, and from real ones."""
        return (1 << 60) + (number << 50)


def host_memories() -> dict[int, Any]:
    """The bytes of each `HostMemory`, by its address."""
    return dict(_HOST_MEMORIES.items())


def host_memory_from(address: int) -> Any:
    """The bytes from `address` to the end of the `HostMemory` that has it; or None."""
    for start, data in host_memories().items():
        if start <= address < start + len(data):
            return data[address - start :]
    return None


class GpuMemory(driver.Resource):
    is_writable = True
    is_exposed = False
    """Whether others have its address, and may use it on streams that are not known here."""

    def __init__(self, context: Context, address: int, stream: int) -> None:
        self.context, self.address = context, address
        self.used(stream, stream, True)

    def prepare(self, stream: int, writes: bool) -> None:
        """Make `stream` wait for the last write and, before a write, for the reads since."""
        if writes:
            for mark in list(self.users.values()):
                self.context.order(mark, stream)
        elif self.users.get(stream) != stream:
            self.context.order(self.writer, stream)

    def used(self, stream: int, mark: Mark, writes: bool) -> None:
        if writes:
            self.writer = mark
            self.users = {stream: mark}
        else:
            self.users[stream] = mark
        if isinstance(mark, Event):
            _HELD_MARKS[id(self)] = self.users

    def is_in_order(self, stream: int, writes: bool) -> bool:
        """Whether work on a stream may go ahead without `prepare` and `used`."""
        is_user = self.users.get(stream) == stream
        return is_user and (not writes or (self.writer == stream and len(self.users) == 1))

    def __del__(self, *_: object, forget: Callable[..., object] = _HELD_MARKS.pop) -> None:
        super().__del__()
        forget(id(self), None)

    def expose(self, capturing: int) -> None:
        """For a graph that another library captures, which cannot wait for work outside it."""
        self.is_exposed = True
        for mark in list(self.users.values()):
            if isinstance(mark, Event):
                mark.wait()
            elif mark != capturing:
                self.context.wait(mark)

    def write(self, offset: int, data: Any, stream: int = DEFAULT_STREAM) -> None:
        """Copy a contiguous NumPy array in, through a lasting stream, and wait."""
        with self.context.aside():
            self.prepare(stream, True)
            if data.nbytes:
                source = data.ctypes.data
                call("cuMemcpyHtoDAsync", self.address + offset, source, data.nbytes, stream)
            call("cuStreamSynchronize", stream)
        self.used(stream, stream, True)

    def read(self, offset: int, data: Any, stream: int = DEFAULT_STREAM) -> None:
        """Fill a contiguous NumPy array, once the last write has finished."""
        if self.is_exposed:
            self.context.synchronize()
        with self.context.aside():
            self.prepare(stream, False)
            if data.nbytes:
                target = data.ctypes.data
                call("cuMemcpyDtoHAsync", target, self.address + offset, data.nbytes, stream)
            call("cuStreamSynchronize", stream)
        end_loans()


class OwnMemory(GpuMemory):
    """From a stream-ordered pool: to allocate or free it waits for nothing."""

    def __init__(self, context: Context, nbytes: int, stream: int = DEFAULT_STREAM) -> None:
        self.nbytes = max(nbytes, 1)
        tidy(context)
        with context.aside():
            address = _allocate(context, self.nbytes, stream)
        super().__init__(context, address, stream)

    def release(self) -> None:
        context, marks = self.context, list(self.users.values())
        streams = [mark for mark in marks if isinstance(mark, int)]
        if self.is_exposed or _pool(context) is None or any(map(context.is_capturing, streams)):
            context.retired.append(functools.partial(call, "cuMemFree", self.address))
            context.retired_bytes += self.nbytes
            return
        stream = streams[-1] if streams else DEFAULT_STREAM
        with context.aside():
            self.prepare(stream, True)
            call("cuMemFreeAsync", self.address, stream)


class BorrowedMemory(GpuMemory):
    """Another library's. `home` gives the stream on which that library uses it, if it says."""

    home: Callable[[], int] | None = None

    def __init__(
        self,
        context: Context,
        address: int,
        owner: Any,
        *,
        is_writable: bool = True,
        ready_on: int = DEFAULT_STREAM,
        home: Callable[[], int] | None = None,
    ) -> None:
        end_loans()
        self.owner, self.is_writable = owner, is_writable
        super().__init__(context, address, ready_on)
        self.home = home

    def prepare(self, stream: int, writes: bool) -> None:
        if self.home is not None:
            self.context.order(self.home(), stream)
        super().prepare(stream, writes)

    def used(self, stream: int, mark: Mark, writes: bool) -> None:
        super().used(stream, mark, writes)
        if self.home is not None:
            self.context.order(stream, self.home())
            if writes and is_torch(self.owner):
                autograd_notifier()([self.owner])

    def is_in_order(self, stream: int, writes: bool) -> bool:
        return False

    def release(self) -> None:
        """The owner's allocator knows nothing of our streams, so the owner stays until they end."""
        marks = self.users.values()
        events = [mark if isinstance(mark, Event) else Event(self.context, mark) for mark in marks]
        _LOANS.append((events, self.owner))


@contextlib.contextmanager
def workspace(context: Context, nbytes: int, stream: int) -> Iterator[int]:
    """The address of memory for the work that is given to `stream` meanwhile, in `context.aside`.

    If that stream is being captured, the graph gets nodes that allocate and free the memory.
    """
    has_pool = _pool(context) is not None
    is_kept = not has_pool and context.is_capturing(stream)  # A graph does not say when it ends.
    if not has_pool and not is_kept:
        tidy(context)
    address = _allocate(context, nbytes, stream)
    try:
        yield address
    finally:
        if has_pool:
            call("cuMemFreeAsync", address, stream)
        elif not is_kept:
            context.retired.append(functools.partial(call, "cuMemFree", address))
            context.retired_bytes += nbytes


def end_loans() -> None:
    with contextlib.suppress(IndexError):
        while loan := _LOANS.popleft():
            if not all(event.is_done() for event in loan[0]):
                _LOANS.appendleft(loan)
                return


def tidy(context: Context) -> None:
    """Release what has been retired, if there is enough of it to be worth waiting for the GPU."""
    is_due = len(context.retired) >= MOST_RETIRED or context.retired_bytes >= MOST_RETIRED_BYTES
    if is_due and _may_wait(context):
        context.synchronize()


def _may_wait(context: Context) -> bool:
    """To wait for a whole GPU would ruin a capture."""
    return not any(map(context.is_capturing, current_streams(context.ordinal)))


@functools.cache
def _pool(context: Context) -> Any:
    """None where the driver has no pools, as on some virtual GPUs."""
    if not context.get("MEMORY_POOLS_SUPPORTED"):
        return None
    api = driver.api()
    properties = api.CUmemPoolProps()
    properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = context.ordinal
    pool = call("cuMemPoolCreate", properties)
    threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    kept = api.cuuint64_t(api.cuMemGetInfo()[2] // KEPT_SHARE)
    call("cuMemPoolSetAttribute", pool, threshold, kept)
    return pool


def _allocate(context: Context, nbytes: int, stream: int) -> int:
    pool = _pool(context)
    for is_last_try in (False, True) if nbytes < 1 << 48 else ():
        with contextlib.suppress(OutOfMemoryError):
            if pool is None:
                return int(call("cuMemAlloc", nbytes))
            return int(call("cuMemAllocFromPoolAsync", nbytes, pool, stream))
        if not is_last_try and _may_wait(context) and not context.is_capturing(stream):
            context.synchronize()
            end_loans()
    _, free, total = driver.api().cuMemGetInfo()
    raise OutOfMemoryError(
        f"cuda:{context.ordinal} has no room for {_size(nbytes)}: {_size(free)} of its"
        f" {_size(total)} are free. PyTorch, CuPy and JAX each keep memory that they have freed"
    )


def _size(nbytes: int) -> str:
    return f"{nbytes / (1 << 30):,.2f} GiB" if nbytes >> 30 else f"{nbytes / (1 << 20):.2f} MiB"
