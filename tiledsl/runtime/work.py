"""Puts launches and copies on streams, in order with the other users of their memory."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .driver import DEFAULT_STREAM, Context, Event
from .interop.libraries import StreamReader, autograd_notifier, torch_current_stream
from .memory import GpuMemory

if TYPE_CHECKING:
    from .streams import Stream

captured: dict[int, object] = {}
"""What the CUDA graphs of other libraries refer to. They do not say when they end, so it stays."""


class Work(NamedTuple):
    context: Context | None
    """None on the `cpu` and `sim` devices, where `run` does the work and does not queue it."""
    run: Callable[[int], object]
    """Takes the stream."""
    memories: Sequence[tuple[GpuMemory, bool]] = ()
    """With each, whether it is written."""
    code: object = None
    """What a graph must keep loaded."""
    libraries: Sequence[StreamReader] = ()
    """Those that own some of the arrays."""
    written_tensors: Sequence[Any] = ()
    arrays: Sequence[Any] = ()
    """What a graph must keep allocated."""
    name: str = ""
    """Of the kernel."""


class Scope(NamedTuple):
    """What the code around a launch asks of it. It belongs to one thread or asyncio task."""

    stream: Stream | None = None
    recording: list[Work] | None = None
    """While `DeviceOp.graph` runs, work goes here and not to a stream."""
    streams_used: set[tuple[Context, int]] | None = None
    outer: Scope | None = None


SCOPE: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)
_PLAIN = Scope()


def scope() -> Scope:
    return SCOPE.get() or _PLAIN


def enter_scope(**changes: Any) -> None:
    SCOPE.set(scope()._replace(outer=SCOPE.get(), **changes))


def leave_scope() -> None:
    SCOPE.set(scope().outer)


@contextlib.contextmanager
def scoped(**changes: Any) -> Iterator[None]:
    enter_scope(**changes)
    try:
        yield
    finally:
        leave_scope()


def is_recording() -> bool:
    return scope().recording is not None


def streams_for(
    context: Context, libraries: Sequence[StreamReader], chosen: Stream | None
) -> list[int]:
    """The stream that work goes to, and then any that it must keep in step with."""
    if chosen := chosen or scope().stream:
        return [chosen._handle_on(context)]
    return [read(context.ordinal) for read in libraries] or [captured_stream(context)]


def captured_stream(context: Context) -> int:
    """The stream that `torch.cuda.graph` is capturing, or else the default one."""
    stream = torch_current_stream(context.ordinal)
    return stream if stream and context.is_capturing(stream) else DEFAULT_STREAM


def lasting_stream(context: Context) -> int:
    """The current stream, if memory can be allocated on it; or else the default one."""
    stream = scope().stream
    if stream is None or stream.handle not in context.lasting_streams:
        return DEFAULT_STREAM
    return DEFAULT_STREAM if context.is_capturing(stream.handle) else stream.handle


def submit(work: Work, chosen: Stream | None = None) -> None:
    context, around = work.context, scope()
    if around.recording is not None:
        around.recording.append(work)
        return
    if context is None:
        work.run(DEFAULT_STREAM)
    else:
        stream, *others = streams_for(context, work.libraries, chosen)
        if context.is_capturing(stream):
            _capture(work, stream)
        else:
            for other in others:
                context.order(other, stream)
            run_in_order(work, stream)
            for other in others:
                context.order(stream, other)
            if around.streams_used is not None:
                around.streams_used.add((context, stream))
    if work.written_tensors:
        autograd_notifier()(work.written_tensors)


def run_in_order(work: Work, stream: int) -> None:
    context = work.context
    assert context is not None
    for memory, writes in work.memories:
        memory.prepare(stream, writes)
    work.run(stream)
    if work.memories:
        mark = stream if stream in context.lasting_streams else Event(context, stream)
        for memory, writes in work.memories:
            memory.used(stream, mark, writes)


def _capture(work: Work, stream: int) -> None:
    captured[id(work.code)] = work.code
    for memory, _ in work.memories:
        memory.expose(stream)
        captured[id(memory)] = memory
    work.run(stream)
