"""`tile.Stream` and `tile.Event`. On the `cpu` and `sim` devices, work is done when it is given."""

from __future__ import annotations

import time
from collections.abc import Generator
from typing import Any

from ...errors import LaunchError
from .. import driver, settings
from ..driver import DEFAULT_STREAM, Context
from . import commands

LEGACY_STREAM = 1
"""How DLPack and the CUDA array interface name the default stream."""
_THREAD_STREAM, _LEAST_HANDLE = 2, 4096
"""Other handles are addresses, and the driver ends the process on a false one."""


def handle_of(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int or not 0 <= handle < 1 << 64 or hasattr(stream, "shape"):
        kinds = "a tile.Stream, a stream of PyTorch or CuPy, or a CUDA stream handle"
        raise LaunchError(f"`stream` must be {kinds}, not {stream!r}")
    if _THREAD_STREAM < handle < _LEAST_HANDLE:
        raise LaunchError(
            f"{handle} is no stream's handle; for a GPU, use tile.Stream(gpu={handle})"
        )
    return DEFAULT_STREAM if handle == LEGACY_STREAM else handle


class Stream:
    """A queue of work on a GPU: a new one, or another library's. `with` makes it current."""

    _owner: Context | None = None

    def __init__(self, existing: Any = None, *, gpu: int | None = None) -> None:
        if gpu is not None and type(gpu) is not int:
            raise LaunchError(f"`gpu` is a GPU's number, not {gpu!r}")
        self._existing, self._gpu, self._handle = existing, gpu, DEFAULT_STREAM
        if existing is not None:
            self._handle = handle_of(existing)
            for name in ("_gpu", "device_index", "device_id"):  # Ours, PyTorch's and CuPy's
                if self._gpu is None and (getattr(existing, name, None) or 0) >= 0:
                    self._gpu = getattr(existing, name, None)
        elif context := self._context:
            self._gpu, self._handle, self._owner = context.ordinal, context.take_stream(), context

    def __del__(self) -> None:
        if self._owner is not None:
            self._owner.spare_streams.append(self._handle)

    def __reduce__(self) -> Any:
        raise TypeError("a tile.Stream cannot be copied or pickled")

    @property
    def handle(self) -> int:
        """The CUstream, as an integer. The default stream is 0."""
        return self._handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle

    @property
    def _context(self) -> Context | None:
        return driver.context(self._gpu or 0) if settings.device_name() == "cuda" else None

    def _handle_on(self, context: Context) -> int:
        if self._gpu is not None and self._gpu != context.ordinal:
            raise LaunchError(
                f"the stream is on cuda:{self._gpu}, but the arrays are on cuda:{context.ordinal}"
            )
        return self._handle

    def __repr__(self) -> str:
        return f"<tile.Stream {self._handle:#x}>"

    def __enter__(self) -> Stream:
        commands.enter_scope(stream=self)
        return self

    def __exit__(self, *_: object) -> None:
        commands.leave_scope()

    def wait(self, other: Any) -> None:
        """Make later work on this stream wait for an `Event`, or for all now on another stream."""
        event = other if isinstance(other, Event) else Event(other)
        if event._event is not None and (context := self._context):
            context.order(event._event, self._handle)

    def synchronize(self) -> None:
        """Wait until the work on this stream has finished."""
        if context := self._context:
            context.wait(self._handle)


_DEFAULT = Stream(DEFAULT_STREAM)


def as_stream(stream: Any) -> Stream:
    """None stands for the current stream."""
    if stream is None:
        return commands.scope().stream or _DEFAULT
    return stream if isinstance(stream, Stream) else Stream(stream)


def current_context() -> Context | None:
    """Where new arrays go."""
    return as_stream(None)._context


def is_capturing(stream: Stream) -> bool:
    """Whether work given to the stream now would go into a graph, and not run."""
    context = stream._context
    return commands.is_recording() or (context is not None and context.is_capturing(stream.handle))


class Event:
    """Marks the work given to a stream so far; by default, to the current one."""

    def __init__(self, stream: Any = None) -> None:
        stream = as_stream(stream)
        context = stream._context
        self._event = context and driver.Event(context, stream.handle, timed=True)
        self._time = time.perf_counter()

    def is_done(self) -> bool:
        """Whether the work before this event has finished."""
        return self._event is None or self._event.is_done()

    def synchronize(self) -> None:
        """Wait until the work before this event has finished."""
        if self._event is not None:
            self._event.wait()

    def __await__(self) -> Generator[Any, None, None]:
        if self._event is not None:
            yield from finished(self._event).__await__()

    def seconds_since(self, start: Event) -> float:
        """The device's time from `start` to this event. It waits for both."""
        if not isinstance(start, Event):
            raise LaunchError(f"seconds_since takes a tile.Event, not {start!r}")
        if self._event is None or start._event is None:
            return self._time - start._time
        start.synchronize()
        self.synchronize()
        return self._event.seconds_since(start._event)


async def finished(event: driver.Event) -> None:
    import asyncio  # Slow to import, and whoever awaits has done so already.

    if not event.is_done():
        await asyncio.to_thread(event.wait)
