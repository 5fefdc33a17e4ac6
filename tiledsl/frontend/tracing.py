"""Turns a kernel's function into tile IR, for one choice of dtypes, ranks and constants."""

from __future__ import annotations

import functools
import inspect
import types
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..errors import CompileError, Location, warn
from ..ir.builder import Builder
from ..ir.core import Constant, Kernel, Region, Value
from ..ir.dtypes import DType, i64
from ..ir.rewrite import Rewriter
from ..ir.types import ArrayType, TileType
from ..ir.verifier import verify
from . import surprises, views
from .context import ACTIVE, NeedsTuples, Trace
from .dependencies import Dependencies
from .host_values import as_constant
from .parameters import Parameter, Role
from .pointers import Pointer
from .scopes import Frame
from .source import Source
from .statements import Walker, call
from .tiles import Tile


class ArrayForm(NamedTuple):
    dtype: DType
    rank: int
    piece: tuple[int | None, ...] | None


class Traced(NamedTuple):
    kernel: Kernel
    """Its parameters are the arrays and run-time scalars in order, then an explicit grid."""
    dependencies: Dependencies
    pieces_read: dict[str, set[str | None]]


def trace_kernel(
    function: types.FunctionType,
    source: Source,
    parameters: Sequence[Parameter],
    forms: Sequence[Any],
    grid_rank: int,
) -> Traced:
    """`forms` has an `ArrayForm` for each array, and the value of each constant.

    `grid_rank` is the rank of an explicit grid, which counts only if there is no `Out`.
    """
    tuples: dict[Location | None, bool] = {}
    while True:
        state = Trace(Builder(body := Region()), call, tuples)
        arguments = functools.partial(_arguments, state, parameters, forms, grid_rank)
        try:
            _walk(state, function, source, arguments)
            break
        except NeedsTuples as needed:
            assert needed.places.keys() - tuples
            tuples |= needed.places
    kernel = Rewriter(Kernel(function.__name__, body)).run()
    verify(kernel)
    for (message, _, _), location in state.warnings.items():
        warn(message, location)
    return Traced(kernel, state.dependencies, state.pieces_read)


def _walk(
    state: Trace,
    function: types.FunctionType,
    source: Source,
    make_arguments: Callable[[], dict[str, Any]],
) -> None:
    frame = Frame(inspect.unwrap(function), source, None)
    here = state.builder.location = source.locate(source.definition, None)
    token = ACTIVE.set(state)
    try:
        values = make_arguments()
        if frame.function is function:
            state.dependencies.watch("@.__code__", function)
            result = Walker(frame).function_body(values)
        else:  # Another decorator lies under @tile.entry, and its wrapper is part of the kernel.
            signature = inspect.signature(function)
            ordered = OrderedDict((name, values[name]) for name in signature.parameters)
            bound = inspect.BoundArguments(signature, ordered)
            result = call(function, *bound.args, **bound.kwargs)
        if result is not None:
            raise CompileError("a kernel returns nothing; store results to a tile.Out")
        surprises.warn_of_lost_writes(frame, values)
    except RecursionError:
        raise CompileError("this kernel's calls and expressions nest too deeply", here) from None
    except CompileError as error:
        error.location = error.location or here
        raise
    finally:
        ACTIVE.reset(token)


def _arguments(
    state: Trace, parameters: Sequence[Parameter], forms: Sequence[Any], grid_rank: int
) -> dict[str, Any]:
    build, variables = state.builder, dict[str, Any]()
    arguments = build.scopes[0].region.arguments
    pieces = {}
    for parameter, form in zip(parameters, forms):
        name, role = parameter.name, parameter.role
        if parameter.dtype is not None:
            arguments.append(Value(TileType(parameter.dtype), name=name))
            variables[name] = Tile(arguments[-1], is_number=role is Role.NUMBER)
        elif role is Role.CONST or form is None:
            variables[name] = as_constant(form, name)
        else:
            arguments.append(Value(ArrayType(form.dtype, form.rank), name=name))
            if role is Role.OUT:
                pieces[name] = arguments[-1], form.piece
            elif role is Role.POINTER:
                variables[name] = Pointer(name, arguments[-1], views.ZERO)
            else:
                kind = views.Mut if role is Role.MUT else views.Tensor
                variables[name] = views.whole_view(kind, name, arguments[-1])

    if pieces:
        array, piece = max(pieces.values(), key=lambda pair: len(pair[1]))
        state.grid = [
            Constant(1, i64) if size is None else views.tiles_along(views.dim(array, axis), size)
            for axis, size in enumerate(piece)
        ]
    else:
        state.grid = [Value(TileType(i64), name=f"grid.{axis}") for axis in range(grid_rank)]
        arguments += state.grid
    state.block_ids = build.op("blocks", state.grid, [TileType(i64)] * len(state.grid)).results
    for name, (array, piece) in pieces.items():
        variables[name] = views.piece_view(name, array, piece)
    return variables
