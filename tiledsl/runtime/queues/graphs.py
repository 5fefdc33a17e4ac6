"""`tile.Graph`: recorded launches and copies, which a GPU repeats for the cost of one launch."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

from ...errors import LaunchError
from .. import driver
from ..driver import Context, call
from ..interop.tracers import outside_dynamo, refuse_if_traced
from . import commands
from .commands import Command, OrderedMemory
from .streams import as_stream

T = TypeVar("T")


@contextlib.contextmanager
def recording() -> Iterator[list[Command]]:
    """The user's code runs before CUDA's capture starts, so it can compile, allocate and fail."""
    steps: list[Command] = []
    with commands.scoped(recording=steps):
        if sys.modules.get("torch") is None:
            yield steps
            return
        from ..interop.torch_guard import OnlyViews

        with OnlyViews() as guard:
            yield steps
        guard.check_written([tensor for step in steps for tensor in step.written_tensors])


class _Steps(driver.Resource):
    """Runs as a CUDA graph on a GPU."""

    def __init__(self, context: Context | None, steps: Sequence[Command]) -> None:
        self.context, self.steps = context, steps
        self.names = [step.name for step in steps if step.name][-8:]
        if context is None:
            return
        relaxed = driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with context.aside(), contextlib.ExitStack() as cleanup:
            stream = int(call("cuStreamCreate", driver.NON_BLOCKING))  # No array knows of it.
            cleanup.callback(call, "cuStreamDestroy", stream)
            call("cuStreamBeginCapture", stream, relaxed)
            try:
                self.run_each(stream)
            finally:
                graph = call("cuStreamEndCapture", stream)
            cleanup.callback(call, "cuGraphDestroy", graph)
            self.executable = call("cuGraphInstantiate", graph, 0)

    def run_each(self, stream: int) -> None:
        for step in self.steps:
            step.run(stream)

    def run(self, stream: int) -> None:
        # CUDA cannot capture the launch of a graph.
        if self.context is None or self.context.is_capturing(stream):
            self.run_each(stream)
        else:
            self.context.call("cuGraphLaunch", self.executable, stream)
            driver.launched.extend(self.names)

    def release(self) -> None:
        if self.context is not None:
            with self.context.aside():
                call("cuGraphExecDestroy", self.executable)


class Graph(Generic[T]):
    """What `DeviceOp.graph` gives. It keeps its kernels and arrays alive."""

    def __init__(self, steps: Sequence[Command], result: T) -> None:
        context, *others = dict.fromkeys(step.context for step in steps) or [None]
        if others:
            raise LaunchError("a graph's work must all be on one device")
        writes: dict[OrderedMemory, bool] = {}
        for memory, is_written in (use for step in steps for use in step.memories):
            writes[memory] = is_written or writes.get(memory, False)
        tensors = {id(tensor): tensor for step in steps for tensor in step.written_tensors}
        libraries = dict.fromkeys(library for step in steps for library in step.libraries)
        code = _Steps(context, steps)
        self._result = result
        self._command = Command(
            context, code.run, [*writes.items()], [code], [*libraries], [*tensors.values()]
        )

    @property
    def result(self) -> T:
        """What the op gave. Each launch writes the same arrays."""
        return self._result

    @outside_dynamo
    def launch(self, stream: Any = None) -> T:
        """Run the recorded work again, without waiting for it, and give `result`."""
        refuse_if_traced("the launch of a tile.Graph")
        commands.submit(self._command, None if stream is None else as_stream(stream))
        return self._result
