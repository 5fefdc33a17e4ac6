"""`@tile.entry`, and the kernels that it makes."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import operator
import threading
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, overload

import numpy as np

from ..codegen.targets import Options, find_target
from ..errors import CompileError, LaunchError, TileError
from ..frontend.dependencies import fingerprint
from ..frontend.parameters import Parameter, Role, read_parameters
from ..frontend.source import Source, find_source, read_lines
from ..frontend.tracing import ArrayForm, trace_kernel
from . import devices
from .arguments import ArrayArgument, check_constant, is_torch, read_array, read_scalar, refuse
from .arrays import Spec
from .calls import Call, check_grids, find_aliases
from .replay import Glance, Replays, glance, tell_autograd
from .variants import Compiled, Variants

_ANY_GRID = (1024, 1024, 1024)
"""What `compile` assumes when neither a partition nor `kernel[grid]` gives a grid."""


class _Definition:
    """What all the copies of a kernel with other options or grids share."""

    def __init__(self, function: types.FunctionType) -> None:
        self.function, self.declared = function, inspect.unwrap(function)
        self.lines = read_lines(self.declared)  # Now, before an edit can change the file.
        self.signature = inspect.signature(function)
        self.traces: dict[Hashable, Variants] = {}
        self.replays = Replays()
        self.lock = threading.RLock()
        self._bindings: dict[Hashable, list[tuple[str, Any]]] = {}

    @functools.cached_property
    def source(self) -> Source:
        return find_source(self.declared, self.lines)

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        return read_parameters(self.declared, self.source)

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        """The value of each parameter. Python's own binding is slow, so its outcome is kept."""
        pattern = len(args), *kwargs
        if (rest := self._bindings.get(pattern)) is None:
            try:
                self.signature.bind(*args, **kwargs)
            except TypeError as error:
                raise LaunchError(f"{self.function.__name__}(): {error}") from None
            declared = list(self.signature.parameters.values())[len(args) :]
            rest = self._bindings[pattern] = [(each.name, each.default) for each in declared]
        return (*args, *[kwargs.get(*each) for each in rest]) if rest else args

    def variants(self, key: Hashable, forms: list[Any], grid_rank: int) -> Variants:
        known = self.traces.get(key)
        if known is not None and known.traced.dependencies.hold():
            return known
        with self.lock:
            if self.traces.get(key) is known:
                traced = trace_kernel(self.function, self.source, self.parameters, forms, grid_rank)
                self.traces[key] = Variants(self.source.text, traced)
            return self.traces[key]


class Kernel:
    """A function marked `@tile.entry`. Calling it launches it."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        if not isinstance(function, types.FunctionType) or function.__name__ == "<lambda>":
            raise CompileError(f"@tile.entry goes on a function made with `def`, not {function!r}")
        self._definition = _Definition(function)
        self._options, self._stream = Options(), None
        self._grid: tuple[int, ...] | None = None
        self._configure(options)
        functools.update_wrapper(self, function, updated=())

    @property
    def name(self) -> str:
        return self._definition.function.__name__

    def __repr__(self) -> str:
        return f"<tile.Kernel {self.name}>"

    def _configure(self, options: dict[str, Any]) -> None:
        known = [field.name for field in dataclasses.fields(Options)] + ["stream"]
        if unknown := options.keys() - known:
            raise CompileError(f"unknown option `{min(unknown)}`; there are {', '.join(known)}")
        stream = options.pop("stream", self._stream)
        self._stream = getattr(stream, "cuda_stream", stream)
        if not isinstance(self._stream, int | None):
            raise LaunchError(
                f"option `stream` must be a PyTorch stream or a handle, not {stream!r}"
            )
        self._options = dataclasses.replace(self._options, **options)
        self._settings: Hashable = *vars(self._options).values(), self._grid

    def options(self, **options: Any) -> Kernel:
        """This kernel with other `num_warps`, `stages`, `precise`, `line_info` or `stream`."""
        variant = copy.copy(self)
        variant._configure(options)
        return variant

    def __getitem__(self, grid: int | Sequence[int]) -> Kernel:
        """This kernel on an explicit grid, which one with no `tile.Out` needs."""
        variant = copy.copy(self)
        try:
            variant._grid = tuple(
                map(operator.index, grid if isinstance(grid, Sequence) else [grid])
            )
            if all(0 <= extent < 1 << 63 for extent in variant._grid):
                variant._settings = self._settings, variant._grid
                return variant
        except TypeError:
            pass
        raise LaunchError(f"a grid is a tuple of integers, 0 or more, not {grid!r}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Launch, and return the arrays behind the `tile.Out`s: none, one, or a tuple."""
        definition = self._definition
        try:
            values = definition.bind(args, kwargs)
            seen = glance(definition.parameters, values, self._settings)
            outs = seen and definition.replays.run(seen, self._stream)
            if outs is None:
                outs = self._launch(values, seen)
        except TileError as error:
            raise _without_frames(error) from None
        return tuple(outs) if len(outs) > 1 else outs[0] if outs else None

    def _launch(self, values: Sequence[Any], seen: Glance | None) -> list[Any]:
        call = self._prepare(values, self._grid)
        arrays = call.arrays
        for array in arrays:
            if isinstance(array.source, Spec):
                raise refuse(array.parameter, "is a tile.spec, which only `compile` takes")
        repeatable = devices.device_for(arrays).launch(call)
        if seen and repeatable:
            self._definition.replays.remember(seen, call, *repeatable)
        if written := [a.source for a in arrays if a.is_written and is_torch(a.source)]:
            tell_autograd(written)
        return [array.source for array in arrays if array.piece is not None]

    def compile(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> Compiled:
        """The variant that a launch with these arguments would use. It needs no GPU.

        Arrays may be real or `tile.spec`s. `target` defaults to `TILEDSL_TARGET`, or to sm_90a.
        """
        try:
            has_outs = any(p.role is Role.OUT for p in self._definition.parameters)
            grid = _ANY_GRID if self._grid is None and not has_outs else self._grid
            call = self._prepare(self._definition.bind(args, kwargs), grid)
            return call.compiled(call.grid(), find_target(target or devices.default_target()))
        except TileError as error:
            raise _without_frames(error) from None

    def _prepare(self, values: Sequence[Any], grid: tuple[int, ...] | None) -> Call:
        definition = self._definition
        arguments: list[Any] = []
        forms: list[Any] = []
        key: list[Hashable] = []
        for parameter, value in zip(definition.parameters, values):
            if parameter.role is Role.CONST:
                check_constant(parameter, value)
                forms.append(value)
                key.append(fingerprint(value))
                continue
            form = None
            if parameter.dtype is not None:
                arguments.append(read_scalar(parameter, value))
            elif value is not None or not parameter.optional:
                arguments.append(array := read_array(parameter, value))
                form = ArrayForm(array.view.dtype, len(array.view.shape), array.piece)
            forms.append(form)
            key.append(form)

        outs = [a for a in arguments if isinstance(a, ArrayArgument) and a.piece is not None]
        if len(outs) + (grid is not None) > 1:
            check_grids(outs, grid)
        if not outs:
            if grid is None:
                raise LaunchError(f"no tile.Out gives a grid, so launch as {self.name}[grid](...)")
            arguments += [np.array(extent, np.int64) for extent in grid]
        grid_rank = 0 if outs else len(grid or ())
        variants = definition.variants((*key, grid_rank), forms, grid_rank)
        aliases = find_aliases(arguments, variants.traced.pieces_read)
        return Call(variants, arguments, aliases, self._options, self._stream)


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
