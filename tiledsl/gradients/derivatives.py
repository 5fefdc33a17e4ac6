"""The gradient of one trace of a kernel by some of its parameters, and its launches.

A call is given here as its operands: one for each parameter of the IR.
"""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..autodiff.buffers import Workspace
from ..autodiff.programs import Backward, Forward
from ..codegen.access_facts import Geometry
from ..codegen.targets import Options
from ..errors import LaunchError
from ..frontend.parameters import Parameter, Role
from ..frontend.tracing import trace_kernel
from ..ir.core import Value
from ..ir.dtypes import DType, i64
from ..ir.preamble import on_host
from ..runtime.arrays import Partitioned
from ..runtime.arrays.allocation import empty
from ..runtime.launch.arguments import read_array, read_scalar, refuse
from ..runtime.launch.array_lists import read_list
from ..runtime.launch.calls import Call
from ..runtime.launch.definitions import Function
from ..runtime.launch.spreading import spread
from ..runtime.plans.functions import planned
from .launchers import Launcher

Run = Callable[[Launcher, list[Any]], Any]
_GRID = Parameter("grid", Role.NUMBER, i64)


class Outline(NamedTuple):
    """It stands for an array whose elements the backward pass does not read."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(shape: Sequence[int], strides: Sequence[int]) -> Outline:
        """A kernel sees a stride of 0 along an axis of one element."""
        return Outline(tuple(shape), tuple([0 if n == 1 else s for n, s in zip(shape, strides)]))


def operands_of(
    parameters: Sequence[Parameter], values: Sequence[Any], grid: Sequence[int] | None
) -> tuple[list[Parameter], tuple[Any, ...]]:
    """Each with its leaf."""
    pairs = [
        (leaf, value.array if type(value) is Partitioned else value)
        for leaf, value in zip(*spread(parameters, values))
        if leaf.role is not Role.CONST and value is not None
    ]
    if not any(leaf.role is Role.OUT for leaf, _ in pairs):
        pairs += [(_GRID, extent) for extent in grid or ()]
    return [leaf for leaf, _ in pairs], tuple([value for _, value in pairs])


def _launch(step: Launcher, arguments: list[Any]) -> None:
    step.kernel._run(arguments)


class Derivative:
    def __init__(
        self, function: Function, call: Call, leaves: Sequence[Parameter], wrt: Sequence[int]
    ) -> None:
        """`wrt` has the places of the operands that get gradients."""
        assert call.variants.interface is not None
        form, source = call.variants.interface.call, function.source
        traced = trace_kernel(
            function.function, source, function.parameters, form, call.geometries, keeps_rules=True
        )
        self.is_current = traced.dependencies.quick_test()
        self.values, self.leaves, self.wrt = traced.kernel.body.arguments, leaves, wrt
        self.returned = [place for place, leaf in enumerate(leaves) if leaf.is_returned]
        inputs, outputs = ([self.values[place] for place in each] for each in (wrt, self.returned))
        self.program = Forward(
            traced.kernel, inputs, outputs, dict(zip(self.values, call.geometries))
        )
        self.is_read = [
            leaf.dtype is not None or leaf.is_list or value in self.program.read
            for leaf, value in zip(leaves, self.values)
        ]
        self._source, self._options = source.text, call.options
        self._forward = self._step(self.program.kernel, call.options)
        self._backwards: dict[Sequence[DType | None], list[tuple[Backward, list[Launcher]]]] = {}
        self._lock = threading.Lock()
        self.forward, self.backward = planned(self.run_forward), planned(self.run_backward)

    def _step(self, kernel: Any, options: Options) -> Launcher:
        return Launcher(self._source, kernel, dict(zip(self.values, self.leaves)), vars(options))

    def geometries(self, operands: Sequence[Any]) -> dict[Value, Any]:
        return {v: _geometry(*pair) for v, *pair in zip(self.values, self.leaves, operands)}

    def run_forward(
        self, operands: Sequence[Any], saved: Sequence[Any] | None = None, run: Run = _launch
    ) -> tuple[Any, ...]:
        """Gives what it has saved, in new arrays unless it is given some."""
        if saved is None:
            sizes, like = self.geometries(operands), operands[self.wrt[0]]
            saved = [_allocated(like, each, sizes) for each in self.program.saved]
        run(self._forward, [*operands, *saved])
        return tuple(saved)

    def run_backward(
        self,
        operands: Sequence[Any],
        saved: Sequence[Any],
        cotangents: Sequence[Any],
        run: Run = _launch,
        gradients: Sequence[Any] = (),
    ) -> tuple[Any, ...]:
        """There is a cotangent or None for each result. `gradients` are new unless given."""
        sizes, given = self.geometries(operands), dict(zip(self.values, operands))
        given.update(zip((each.array for each in self.program.saved), saved))
        backward, steps = self.derive(sizes, cotangents)
        for place, cotangent in zip(self.returned, cotangents):
            if cotangent is not None:
                given[backward.cotangents[self.values[place]]] = cotangent
        arrays = (operands[self.wrt[0]], *cotangents)
        like = next(each for each in arrays if each is not None and type(each) is not Outline)
        inputs = [self.values[place] for place in self.wrt]
        gradients = gradients or [
            empty(like if type(given[v]) is Outline else given[v], sizes[v].shape, v.dtype)
            for v in inputs
        ]
        given.update({backward.gradients[v]: each for v, each in zip(inputs, gradients)})
        given.update({each.array: _allocated(like, each, sizes) for each in backward.workspaces})
        for step in steps:
            run(step, step.arguments(given, sizes))
        return tuple(gradients)

    def derive(
        self, sizes: dict[Value, Any], cotangents: Sequence[Any]
    ) -> tuple[Backward, list[Launcher]]:
        checked = {}
        for place, cotangent in zip(self.returned, cotangents):
            if cotangent is not None:
                output = self.values[place]
                checked[output] = _checked_cotangent(output, sizes[output].shape, cotangent)
        dtypes = tuple(checked[v][0] if v in checked else None for v in self.program.outputs)

        def with_cotangents(parameters: dict[Value, Value]) -> dict[Value, Any]:
            return sizes | {parameters[output]: each for output, (_, each) in checked.items()}

        with self._lock:
            for backward, steps in self._backwards.setdefault(dtypes, []):
                if backward.assumptions.hold(with_cotangents(backward.cotangents)):
                    return backward, steps
            parameters = self.program.cotangent_parameters(dtypes)
            backward = self.program.backward(parameters, with_cotangents(parameters))
            # The forward kernel's warps and stages are for its own tiles.
            options = dataclasses.replace(self._options, num_warps=None, stages=None)
            steps = [self._step(kernel, options) for kernel in backward.kernels]
            self._backwards[dtypes].append((backward, steps))
            return backward, steps


def _geometry(leaf: Parameter, operand: Any) -> Any:
    if type(operand) is Outline:
        return operand
    if leaf.dtype is not None:
        return read_scalar(leaf, operand)
    if leaf.is_list:
        return read_list(leaf, operand).geometry
    return read_array(leaf if leaf.pointee else Parameter(leaf.name, Role.TENSOR), operand).geometry


def _checked_cotangent(output: Value, shape: tuple[int, ...], given: Any) -> tuple[DType, Geometry]:
    parameter = Parameter(f"d{output.name}", Role.TENSOR)
    if not output.dtype.is_float:
        raise refuse(parameter, f"must be None, since `{output.name}` holds {output.dtype}")
    array = read_array(parameter, given)
    if not array.view.dtype.is_float:
        raise refuse(parameter, f"must hold floats, not {array.view.dtype}")
    if array.view.shape != tuple(shape):
        raise LaunchError(
            f"the cotangent of `{output.name}` has shape {array.view.shape}, not {tuple(shape)}"
        )
    return array.view.dtype, array.geometry


def _allocated(like: Any, workspace: Workspace, sizes: dict[Value, Any]) -> Any:
    return empty(like, tuple(on_host(workspace.extents, sizes)), workspace.array.dtype)
