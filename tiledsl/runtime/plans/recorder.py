"""Makes a plan, by rehearsing a call on stand-ins whose sizes and addresses are symbols."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, cast

from ...frontend.dependencies import Dependencies
from ...ir.analysis.guards import Node
from ...ir.analysis.symbols import value_of
from ...ir.dtypes import DType, u8
from ...ir.types import Shape
from .. import devices
from ..arrays import Array
from ..arrays.memory import StandIn
from ..arrays.strided import Strided
from ..devices.cuda import Gpu
from ..interop import tracers
from ..interop.libraries import is_torch
from ..launch.calls import Call
from ..launch.launches import Work, work_of
from ..programs import assembler, machine, python
from ..programs.nodes import Program, as_object, call, has_entry, late
from ..queues import commands
from ..queues.streams import current_context
from .reading import Origin, Reader, Unplannable
from .starting import Start

_SETTINGS = "TILEDSL_DEVICE", "TILEDSL_TARGET", "TILEDSL_JIT"


def record(
    function: Callable[..., Any], stream: Any, values: Sequence[Any], *, is_bound: bool
) -> Callable[..., Any]:
    """A bound launch keeps its sizes, and its device and target whatever the settings become."""
    if native := machine.current():
        with contextlib.suppress(assembler.TooWide):
            program = Recorder(is_bound, is_native=True).program(function, stream, values)
            return assembler.function_of(program, native)
    return python.function_of(Recorder(is_bound, is_native=False).program(function, stream, values))


class Recorder:
    target = None

    def __init__(self, is_bound: bool, *, is_native: bool) -> None:
        self.is_bound, self.reader = is_bound, Reader(is_native=is_native, pins_sizes=is_bound)
        self.works: list[Work] = []
        self.uses: dict[Any, bool] = {}
        """Each stand-in's memory, and each table of a list, with whether it is written."""
        self.dependencies: list[Dependencies] = []

    def program(self, function: Callable[..., Any], stream: Any, values: Sequence[Any]) -> Program:
        reader, inputs = self.reader, [Node("input") for _ in (stream, *values)]
        reader.require_same(Node("type", inputs[0]), type(stream))
        self._require_surroundings(() if self.is_bound else _SETTINGS)
        given = list(map(reader.read, inputs[1:], values))
        contexts = {array._context for array in reader.origins}
        if len(contexts) != 1:
            raise Unplannable
        (self.context,), others = contexts, list[commands.Command]()
        with commands.scoped(rehearsal=self, recording=others):
            result = self._as_object(function(*given))
        if others:  # It has filled or copied an array.
            raise Unplannable
        for each in self.dependencies:
            reader.require_same(call(each.quick_test()), True)
        steps: list[Any] = [result]
        if self.works:
            start = Start(self.gpu, self.works, self.uses, stream and inputs[0], result)
            steps = start.steps(self._workspace) if reader.is_native else start.submitted()
        return Program(inputs, reader.guards.finish(), steps)

    def _require_surroundings(self, settings: Sequence[str]) -> None:
        """Those settings stay as they are, and nothing is tracing or recording."""
        reader, environment = self.reader, cast(Any, os.environ)
        entries: list[tuple[Any, ...]] = []
        for key in map(environment.encodekey, settings):
            if (setting := environment._data.get(key)) is None:
                entries.append((environment._data, key, None))
            else:
                is_same = call(operator.eq, call(environment._data.get, key), setting)
                reader.require_same(late(is_same), True)
        if "torch" not in sys.modules:
            entries.append((sys.modules, "torch", None))
        elif sys.modules["torch"] is not None:
            is_jit, flags, name = tracers.quick_probes()
            if is_jit() or flags[name]:
                raise Unplannable
            reader.require_same(late(call(is_jit)), False)
            entries.append((flags, name, False))
        for entry in entries:
            reader.guards.require(late(has_entry(*entry)), 1, 1)
        if commands.SCOPE.get() is None:
            reader.require_same(call(commands.SCOPE.get), None)
        else:
            reader.require_same(call(commands.is_recording), False)

    def launch(self, call: Call) -> None:
        gpu = devices.device_for(call.arrays, call.stream)
        if not isinstance(gpu, Gpu) or not all(type(a.memory) is StandIn for a in call.arrays):
            raise Unplannable
        steps, workspace_bytes = gpu.prepare(call := gpu.with_tables(call))
        if gpu.context is not self.context or any(step.info.prints for step in steps):
            raise Unplannable
        self.gpu = gpu
        self.dependencies.append(call.variants.traced.dependencies)
        if steps:
            self.works.append(work_of(steps, workspace_bytes))
            self.uses |= {each.table: False for each in call.lists}
            for array in call.arrays:
                self.uses[array.memory] = array.is_written or self.uses.get(array.memory, False)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        """Of the kind that all the call's arrays have."""
        origins = self.reader.origins
        if all(is_torch(each.example) for each in origins.values()):
            like = next((a for a in origins if a.dtype is dtype), next(iter(origins)))
            node, example = _new_tensor(
                origins[like], shape, None if like.dtype is dtype else dtype
            )
        elif all(type(each.example) is Array for each in origins.values()):
            node = call(_new_array, shape, dtype)
            with commands.scoped(rehearsal=None, recording=None):
                example = _new_array((), dtype)
        else:
            raise Unplannable
        late(node)
        is_null = is_torch(example) and not math.prod(map(value_of, shape))
        address = 0 if is_null else StandIn.address(len(origins))
        view = Strided.dense(self.reader.address_of(node, example, address), dtype, shape)
        assert self.context is not None
        return self.reader.stand_in(node, example, view, self.context, True)

    def _workspace(self, nbytes: int) -> Any:
        """An address from PyTorch's allocator, which is quicker than the driver's; or None."""
        if not all(is_torch(each.example) for each in self.reader.origins.values()):
            return None
        return self.empty((nbytes,), u8)._view.address

    def _as_object(self, result: Any) -> Node:
        if type(result) is tuple:
            return as_object(tuple(map(self._as_object, result)))
        if type(result) is Array and result not in self.reader.origins:
            raise Unplannable
        return self.reader.origins[result].node if type(result) is Array else as_object(result)


def _new_array(shape: Shape, dtype: DType) -> Array:
    return Array._empty(current_context(), shape, dtype)


def _new_tensor(like: Origin, shape: Shape, dtype: DType | None) -> tuple[Node, Any]:
    """With an example that has one element."""
    torch = sys.modules["torch"]
    new = torch.Tensor.new_empty
    if dtype is not None:
        new = functools.partial(new, dtype=getattr(torch, dtype._long_name))
    return call(new, like.node, *shape or [()]), new(like.example, (1,) * len(shape))
