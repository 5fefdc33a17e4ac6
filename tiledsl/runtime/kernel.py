"""`@tile.entry`, and the kernels that it makes."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from sys import modules
from typing import Any, Self, overload

import numpy as np

from ..codegen.targets import OPTION_NAMES, Options, find_target
from ..errors import CompileError, LaunchError, TileError
from ..frontend.parameters import Parameter, Role
from ..ir.analysis.symbols import index
from . import devices, settings
from .arrays import Array, Spec
from .arrays.array import may_be_a_tensors
from .compile.compiled import Compiled
from .devices.cuda import Gpu
from .interop.libraries import is_torch
from .interop.tracers import is_under_dynamo, outside_dynamo, refuse_if_traced, tracer
from .launch.aliasing import check_inputs_kept
from .launch.calls import Call, check_call
from .launch.definitions import Definition, Function
from .launch.spreading import arrays_in, replace_arrays, spread
from .lazy import DeviceOp
from .plans import DECLINED, Plans, make_plan
from .queues import commands
from .queues.streams import Stream, as_stream

Grid = tuple[int, ...] | None
_ANY_GRID = (1024, 1024, 1024)
"""What `compile` assumes when neither a partition nor `kernel[grid]` gives a grid."""


class Kernel:
    """A function marked `@tile.entry`. Calling it launches it."""

    __iter__ = None  # Python would otherwise try every grid.

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        if not isinstance(function, types.FunctionType) or function.__name__ == "<lambda>":
            raise CompileError(f"@tile.entry goes on a function made with `def`, not {function!r}")
        self._define(Function(function), options)
        functools.update_wrapper(self, function, updated=())

    def _define(self, definition: Definition, options: dict[str, Any]) -> None:
        self._definition, self._options = definition, Options()
        self._stream: Stream | None = None
        self._grid: Grid = None
        self._keeps_inputs = False
        self._find_plans()
        self._configure(options)

    @property
    def name(self) -> str:
        return self._definition.name

    def __repr__(self) -> str:
        return f"<tile.Kernel {self.name}>"

    def __reduce__(self) -> str:
        """As for a function: a copy is the kernel itself, and a pickle has only its name."""
        return getattr(self, "__qualname__", self.name)

    def _configure(self, options: dict[str, Any]) -> None:
        if "stream" in options:
            stream = options.pop("stream")
            self._stream = None if stream is None else as_stream(stream)
        if options:
            known = [*OPTION_NAMES, "stream"]
            if unknown := options.keys() - known:
                raise CompileError(f"unknown option `{min(unknown)}`; there are {', '.join(known)}")
            self._options = dataclasses.replace(self._options, **options)
            self._find_plans()

    def _find_plans(self) -> None:
        key, known = (*vars(self._options).values(), self._keeps_inputs), self._definition.plans
        if key not in known:
            known.setdefault(key, Plans(functools.partial(_listed_addresses, self._definition)))
        self._plans: Plans = known[key]

    def _copy(self) -> Self:
        variant = object.__new__(type(self))
        variant.__dict__ = self.__dict__.copy()
        return variant

    def _keeping_inputs(self) -> Self:
        """This kernel, refusing also to work in place where it might read what it has written."""
        variant = self._copy()
        variant._keeps_inputs = True
        variant._find_plans()
        return variant

    def options(self, **options: Any) -> Self:
        """This kernel with other options, such as `num_warps`, `precise` or `stream`."""
        variant = self._copy()
        variant._configure(options)
        return variant

    def __getitem__(self, grid: int | Sequence[int]) -> Self:
        """This kernel on an explicit grid, which one with no `tile.Out` needs."""
        try:
            is_one = type(grid) is int or not isinstance(grid, tuple | Sequence)
            extents = tuple(map(index, [grid] if is_one else grid))  # type: ignore[arg-type]
            for extent in extents:
                if not 0 <= extent < 1 << 63:
                    break
            else:
                variant = self._copy()
                variant._grid = extents
                return variant
        except TypeError:
            pass
        raise LaunchError(f"a grid is a tuple of integers, 0 or more, not {grid!r}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Launch, and return the arrays behind the `Out`s and `Sum`s: none, one, or a tuple."""
        if "torch._dynamo" in modules and is_under_dynamo():  # A decorator would take longer.
            return modules["torch"].compiler.disable(self.__call__)(*args, **kwargs)
        try:
            if kwargs or len(args) != self._definition.arity:
                args = self._definition.bind(args, kwargs)
            plans = self._plans
            if (result := plans.first(self._stream, self._grid, args)) is DECLINED:
                return plans.run(self._launch, self._stream, self._grid, args)
            return result
        except TileError as error:
            raise _without_frames(error) from None

    def _run(self, values: Sequence[Any]) -> Any:
        """A launch with a value for each parameter."""
        given = self._stream, self._grid, tuple(values)
        result = self._plans.first(*given)
        return self._plans.run(self._launch, *given) if result is DECLINED else result

    @outside_dynamo
    def bind(self, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        """Check and compile a launch now. Each call of the result makes it, at the least cost."""
        definition = self._definition
        try:
            # A list is copied, so that a later change to it changes no launch.
            values = replace_arrays(
                definition.parameters, definition.bind(args, kwargs), lambda _, array: array
            )
            call = self._prepare_launch(self._grid, values)
            devices.device_for(call.arrays, call.stream).prepare(call)
        except TileError as error:
            raise _without_frames(error) from None
        return _Bound(self, tuple(values), call.result).launch

    def lazy(self, /, *args: Any, **kwargs: Any) -> DeviceOp[Any]:
        """The launch, as work that has not run yet. Arguments may be `DeviceOp`s."""
        self._definition.bind(args, kwargs)
        return DeviceOp(self, *args, **kwargs)

    def _launch(self, grid: Grid, values: Sequence[Any]) -> Any:
        """The ordinary way, which makes every check and words the errors."""
        call = self._prepare_launch(grid, values)
        if rehearsal := commands.scope().rehearsal:
            rehearsal.launch(call)
        elif isinstance(device := devices.device_for(call.arrays, call.stream), Gpu):
            device.launch(call)
        else:
            if commands.is_recording():
                device.prepare(call)  # Errors come as early as on a GPU.
            tensors = call.written_tensors
            commands.submit(
                commands.Command(None, lambda _: device.launch(call), written_tensors=tensors)
            )
        return call.result

    def _prepare_launch(self, grid: Grid, values: Sequence[Any]) -> Call:
        parameters, around = self._definition.parameters, commands.scope()
        if tracer():
            for parameter, value in arrays_in(parameters, values):
                is_address = parameter.pointee and isinstance(value, int | np.integer)
                if is_address or may_be_a_tensors(value):
                    refuse_if_traced(f"the launch of `{self.name}`")
        call = self._prepare(parameters, values, grid)
        for array in () if around.rehearsal else call.arrays:
            if isinstance(array.source, Spec):
                raise array.refuse("is a tile.spec, which only `compile` takes")
            if isinstance(array.source, np.ndarray) and around.recording is not None:
                raise array.refuse("is a NumPy array, which a graph cannot hold; use a tile.Array")
        return call

    def compile(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> Compiled:
        """The variant that a launch with these arguments would use. It needs no GPU.

        Arrays may be real or `tile.spec`s. `target` defaults to `TILEDSL_TARGET`, or to sm_90a.
        """
        try:
            values = self._definition.bind(args, kwargs)
            call = self._prepare(self._definition.parameters, values, self._grid_to_compile(values))
            return call.compiled(call.grid(), find_target(target or settings.default_target()))
        except TileError as error:
            raise _without_frames(error) from None

    def _grid_to_compile(self, values: Sequence[Any]) -> Grid:
        leaves, _ = spread(self._definition.parameters, values)
        has_outs = any(leaf.role is Role.OUT for leaf in leaves)
        return _ANY_GRID if self._grid is None and not has_outs else self._grid

    def _prepare(self, parameters: Sequence[Parameter], values: Sequence[Any], grid: Grid) -> Call:
        call = check_call(self._definition, parameters, values, grid, self._options, self._stream)
        if self._keeps_inputs:
            check_inputs_kept(call.arguments, call.aliases, call.variants.traced.kernel)
        return call


def _listed_addresses(definition: Definition, grid: Grid, values: Sequence[Any]) -> tuple[int, ...]:
    if not any(each.is_list or each.role is Role.TUPLE for each in definition.parameters):
        return ()
    leaves, values = spread(definition.parameters, values)
    arrays = [a for leaf, value in zip(leaves, values) if leaf.is_list for a in value or ()]
    return tuple(
        a.data_ptr() if is_torch(a) else a._view.address if type(a) is Array else id(a)
        for a in arrays
    )


class _Bound:
    def __init__(self, kernel: Kernel, values: tuple[Any, ...], result: Any) -> None:
        self.kernel, self.values, self.result = kernel, values, result
        self.plan = make_plan(kernel._launch, kernel._stream, (kernel._grid, values), is_bound=True)
        arrays = arrays_in(kernel._definition.parameters, values)
        self.views = {id(a): (a.data_ptr(), a.shape, a.stride()) for _, a in arrays if is_torch(a)}

    def launch(self) -> Any:
        kernel = self.kernel
        is_traced = "torch._dynamo" in modules and is_under_dynamo()
        if is_traced or self.plan(kernel._stream, kernel._grid, self.values) is DECLINED:
            self._launch_in_full()
        return self.result

    @outside_dynamo
    def _launch_in_full(self) -> None:
        definition = self.kernel._definition
        values = replace_arrays(definition.parameters, self.values, self._as_bound)
        args, kwargs = definition.unbind(values)
        self.kernel(*args, **kwargs)

    def _as_bound(self, _: Parameter, array: Any) -> Any:
        """PyTorch can change a tensor's shape in place. One with other memory is taken as it is."""
        address, *sizes = self.views.get(id(array), (None,))
        if sizes and array.data_ptr() == address and sizes != [array.shape, array.stride()]:
            return array.detach().as_strided(*sizes)
        return array


def _without_frames(error: TileError) -> TileError:
    """An error says where in the user's code it lies, so the compiler's frames are only noise."""
    return error.with_traceback(None)


@overload
def entry(function: Callable[..., Any], /) -> Kernel: ...
@overload
def entry(**options: Any) -> Callable[[Callable[..., Any]], Kernel]: ...
def entry(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Mark a function as a kernel. Use it bare, or with the options of `Kernel.options`."""
    return functools.partial(Kernel, **options) if function is None else Kernel(function, **options)
