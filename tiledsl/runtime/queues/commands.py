"""Submits commands to streams, in order with the other users of their memory."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ..driver import DEFAULT_STREAM, Context, Event
from ..interop.libraries import StreamReader, autograd_notifier, torch_current_stream

if TYPE_CHECKING:
    from .streams import Stream

captured: dict[int, object] = {}
"""What the CUDA graphs of other libraries refer to. They do not say when they end, so it stays."""


class OrderedMemory(Protocol):
    """Memory that knows which streams use it, as `arrays.memory.GpuMemory` does."""

    def prepare(self, stream: int, writes: bool) -> None: ...
    def used(self, stream: int, mark: int | Event, writes: bool) -> None: ...
    def expose(self, capturing: int) -> None: ...


class Command(NamedTuple):
    """A launch, a fill, a copy or a whole graph, ready to go on a stream."""

    context: Context | None
    """None on the `cpu` and `sim` devices, where `run` does the work and does not queue it."""
    run: Callable[[int], object]
    """Takes the stream."""
    memories: Sequence[tuple[OrderedMemory, bool]] = ()
    """With each, whether it is written."""
    code: Sequence[object] = ()
    """What a graph must keep loaded."""
    libraries: Sequence[StreamReader] = ()
    """Those that own some of the arrays."""
    written_tensors: Sequence[Any] = ()
    arrays: Sequence[Any] = ()
    """What a graph must keep allocated."""
    name: str = ""
    """Of the kernel."""


class Rehearsal(Protocol):
    """Takes the place of the device, to learn what some host code would do."""

    target: Any
    """What it compiles for, unless that is the current device."""

    def launch(self, call: Any) -> None: ...
    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any: ...


class LaunchScope(NamedTuple):
    """What the code around a launch asks of it. It belongs to one thread or asyncio task."""

    stream: Stream | None = None
    recording: list[Command] | None = None
    """While `DeviceOp.graph` runs, work goes here and not to a stream."""
    rehearsal: Rehearsal | None = None
    """It gets the launches and the allocations. Other work goes to `recording`."""
    streams_used: set[tuple[Context, int]] | None = None
    outer: LaunchScope | None = None


SCOPE: contextvars.ContextVar[LaunchScope | None] = contextvars.ContextVar("scope", default=None)
_PLAIN = LaunchScope()


def scope() -> LaunchScope:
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


def submit(command: Command, chosen: Stream | None = None) -> None:
    context, around = command.context, scope()
    if around.recording is not None:
        around.recording.append(command)
        return
    if context is None:
        command.run(DEFAULT_STREAM)
    else:
        stream, *others = streams_for(context, command.libraries, chosen)
        if context.is_capturing(stream):
            _capture(command, stream)
        else:
            for other in others:
                context.order(other, stream)
            run_in_order(command, stream)
            for other in others:
                context.order(stream, other)
            if around.streams_used is not None:
                around.streams_used.add((context, stream))
    if command.written_tensors:
        autograd_notifier()(command.written_tensors)


def run_in_order(command: Command, stream: int) -> None:
    context = command.context
    assert context is not None
    for memory, writes in command.memories:
        memory.prepare(stream, writes)
    command.run(stream)
    if command.memories:
        mark = stream if stream in context.lasting_streams else Event(context, stream)
        for memory, writes in command.memories:
            memory.used(stream, mark, writes)


def _capture(command: Command, stream: int) -> None:
    captured.update({id(code): code for code in command.code})
    for memory, _ in command.memories:
        memory.expose(stream)
        captured[id(memory)] = memory
    command.run(stream)
