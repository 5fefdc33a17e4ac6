"""The steps that start a plan's work, once its guards have held.

In the usual case they call the driver directly. If streams have to be kept in order, a graph is
being captured, or another context is current, they hand the work to `commands.submit`.
"""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ...codegen.program import TENSOR_MAP_BYTES, WORD_BYTES
from ...ir.analysis.guards import Node
from ...ir.analysis.symbols import node_of
from .. import driver
from ..arrays import Array
from ..arrays.memory import StandIn
from ..devices.cuda import Gpu
from ..interop.libraries import StreamReader, autograd_notifier, is_torch
from ..launch.cuda_launch import check_launches, configuration, encoder_arguments
from ..launch.launches import Encoding, InWorkspace, Launch, Work
from ..programs.nodes import (
    Branch,
    as_object,
    block,
    call,
    call_c,
    integer,
    is_same,
    load,
    status_of,
)
from ..queues import commands
from ..queues.streams import Stream

Steps = list[Node | Branch]


def _sum(nodes: Sequence[Node]) -> Node:
    return functools.reduce(functools.partial(Node, "add"), nodes)


def _differs(node: Node, other: Node | int) -> Node:
    return Node("eq", Node("eq", node, other), 0)


class Start:
    def __init__(
        self,
        gpu: Gpu,
        works: Sequence[Work],
        uses: dict[Any, bool],
        chosen: Node | None,
        result: Node,
    ) -> None:
        self.gpu, self.works, self.chosen, self.result = gpu, tuple(works), chosen, result
        self.modules = [launch.executable for work in works for launch in work.launches]
        self.own: list[tuple[Node, bool]] = []
        """The memories that know their streams, with whether each is written."""
        libraries, written = dict[StreamReader, None](), []
        for memory, is_written in uses.items():
            node, example, library = memory.origin if type(memory) is StandIn else (None,) * 3
            if library:
                libraries[library] = None
                written += [node] * (is_written and is_torch(example))
            else:
                held = (
                    call(operator.attrgetter("_memory"), node) if type(example) is Array else memory
                )
                self.own.append((as_object(held), is_written))
        self.libraries, self.written = tuple(libraries), as_object(tuple(written))
        self.notifies = bool(written)

    def submitted(self) -> list[Node]:
        submit = functools.partial(_submit, self.gpu, self.modules, self.libraries)
        return [
            self.result,
            call(submit, self.works, tuple(self.own), self.written, self.chosen),
            self.result,
        ]

    def steps(self, workspace: Callable[[int], Any]) -> Steps:
        """`workspace` gives the address of that many bytes, or None."""
        sizes = [work.workspace_bytes for work in self.works]
        if any(sizes) and (self.chosen or commands.SCOPE.get()):
            return [*self.submitted()]  # PyTorch's memory is only for its own current stream.
        workspaces = [workspace(nbytes) if nbytes else 0 for nbytes in sizes]
        if len(self.libraries) > 1 or any(each is None for each in workspaces):
            return [*self.submitted()]
        stream = self._stream()
        steps: Steps = [Branch(_sum(self._obstacles(stream)), self.submitted())]
        encodings: list[Node] = []
        arguments = [
            _launch_arguments(launch, address, stream, encodings)
            for work, address in zip(self.works, workspaces)
            for launch in work.launches
        ]
        if encodings:
            steps.append(Branch(_sum(encodings), self.submitted()))
        # What can fail or decline comes before the first launch.
        steps += [self.result, self.written, *(each for a in arguments for each in a[::2])]
        return steps + self._launches(arguments)

    def _stream(self) -> Node:
        context = self.gpu.context
        if commands.SCOPE.get():
            streams = call(commands.streams_for, context, self.libraries, self.chosen)
            return integer(call(operator.getitem, streams, 0))
        if self.chosen:
            return integer(call(Stream._handle_on, self.chosen, context))
        if self.libraries:
            return integer(call(self.libraries[0], context.ordinal))
        return integer(call(commands.captured_stream, context))

    def _obstacles(self, stream: Node) -> list[Node]:
        """Each is 0 if the driver can be called directly."""
        current, capture = block(0), block(0)
        asks = driver.native("cuStreamIsCapturing"), stream, capture
        found = [
            status_of(call_c(driver.native("cuCtxGetCurrent"), current)),
            _differs(load(current), int(self.gpu.context.handle)),
            status_of(call_c(*asks, unless=Node("eq", stream, driver.DEFAULT_STREAM))),
            load(capture),
        ]
        if self.own or commands.SCOPE.get():
            is_in_order = call(_is_in_order, Node("box", stream), tuple(self.own))
            found.append(is_same(is_in_order, False))
        return found

    def _launches(self, arguments: Sequence[tuple[Node, int, Node]]) -> Steps:
        """The driver waits if its queue is full, so other threads get the GIL meanwhile."""
        thread = call_c(ctypes.pythonapi.PyEval_SaveThread)
        statuses: list[Node] = []
        failed = None
        for each in arguments:
            launch = call_c(driver.native("cuLaunchKernelEx"), *each, 0, unless=failed)
            statuses.append(status_of(launch))
            failed = Node("add", failed, statuses[-1]) if failed else statuses[-1]
        assert failed is not None
        names = tuple(module.name for module in self.modules)
        report = call(check_launches, names, *(Node("box", each) for each in statuses))
        return [
            *(thread, failed, call_c(ctypes.pythonapi.PyEval_RestoreThread, thread)),
            Branch(failed, [report]),
            *(call(driver.launched.append, name) for name in names),
            *([call(autograd_notifier(), self.written)] if self.notifies else []),
            self.result,
        ]


def _launch_arguments(
    launch: Launch, workspace: Any, stream: Node, encodings: list[Node]
) -> tuple[Node, int, Node]:
    """Those of cuLaunchKernelEx. `encodings` gets the status of each tensor map."""
    pointers = []
    for each in launch.parameters:
        if isinstance(each, Encoding):
            pointers.append(block(*[0] * (TENSOR_MAP_BYTES // WORD_BYTES)))
            given = (block(*a) if isinstance(a, list) else a for a in encoder_arguments(each))
            encode = driver.native("cuTensorMapEncodeTiled")
            encodings.append(status_of(call_c(encode, pointers[-1], *given)))
        else:
            word = workspace + each.offset if isinstance(each, InWorkspace) else each
            pointers.append(Node("address", node_of(word)))
    return block(*configuration(launch, stream)), int(launch.executable.function), block(*pointers)


def _is_in_order(stream: int, uses: Sequence[tuple[Any, bool]]) -> bool:
    """Whether a launch leaves nothing for `commands.submit` to wait for or to note."""
    for memory, writes in uses:
        if not memory.is_in_order(stream, writes):
            return False
    return commands.scope().streams_used is None


def _submit(
    gpu: Gpu,
    modules: Sequence[object],
    libraries: Sequence[StreamReader],
    works: Sequence[Work],
    uses: Sequence[tuple[Any, bool]],
    written: Sequence[Any],
    chosen: Stream | None,
) -> None:
    start = functools.partial(gpu.starter, works)
    commands.submit(commands.Command(gpu.context, start, uses, modules, libraries, written), chosen)
