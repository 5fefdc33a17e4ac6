"""A call whose arguments have been checked, alone and against each other."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...codegen.layouts import ceil_div
from ...codegen.targets import Options, Target
from ...errors import LaunchError
from ...frontend.fingerprints import fingerprint
from ...frontend.parameters import Role
from ...frontend.tracing import ArrayForm
from .. import driver
from ..compile.compiled import Compiled
from ..compile.variants import Variants
from ..interop.libraries import StreamReader, is_torch, stream_reader
from ..queues import commands
from ..queues.streams import Stream, as_stream
from .aliasing import Aliases, find_aliases
from .arguments import ArrayArgument, check_constant, read_array, read_scalar, refuse

if TYPE_CHECKING:
    from .definitions import Definition


class Call(NamedTuple):
    variants: Variants
    arguments: list[Any]
    """An `ArrayArgument` or a NumPy scalar for each parameter of the IR."""
    aliases: Aliases
    options: Options
    stream: Stream | None

    @property
    def arrays(self) -> list[ArrayArgument]:
        return [argument for argument in self.arguments if isinstance(argument, ArrayArgument)]

    @property
    def geometries(self) -> list[Any]:
        return [a.geometry if isinstance(a, ArrayArgument) else a for a in self.arguments]

    @property
    def libraries(self) -> list[StreamReader]:
        """Those with a current stream that own some of the arrays."""
        readers = (stream_reader(array.source) for array in self.arrays if array.gpu is not None)
        return list(dict.fromkeys(filter(None, readers)))

    @property
    def written_tensors(self) -> list[Any]:
        return [a.source for a in self.arrays if a.is_written and is_torch(a.source)]

    @property
    def result(self) -> Any:
        return as_result([array.source for array in self.arrays if array.piece is not None])

    def stream_used(self) -> Stream:
        """Where a launch would go now."""
        ordinal = next((array.gpu for array in self.arrays if array.gpu is not None), None)
        if ordinal is None:
            return as_stream(self.stream)
        handles = commands.streams_for(driver.context(ordinal), self.libraries, self.stream)
        return Stream(handles[0], gpu=ordinal)

    def grid(self) -> tuple[int, ...]:
        return self.variants.grid(self.geometries)

    def compiled(self, grid: Sequence[int], target: Target) -> Compiled:
        return self.variants.compiled(self.geometries, grid, self.aliases, target, self.options)


def as_result(outs: Sequence[Any]) -> Any:
    """What a launch returns, from the arrays behind its `Out`s."""
    outs = [out for out in outs if out is not None]
    return tuple(outs) if len(outs) > 1 else outs[0] if outs else None


def check_call(
    definition: Definition,
    values: Sequence[Any],
    grid: tuple[int, ...] | None,
    options: Options,
    stream: Stream | None,
) -> Call:
    """`values` has one for each parameter. The kernel is traced, if it has not been for these."""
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
        _check_grids(outs, grid)
    if not outs:
        if grid is None:
            raise LaunchError(
                f"no tile.Out gives a grid, so launch as {definition.name}[grid](...)"
            )
        arguments += [np.array(extent, np.int64) for extent in grid]
    grid_rank = 0 if outs else len(grid or ())
    variants = definition.variants((*key, grid_rank), forms, grid_rank)
    aliases = find_aliases(arguments, variants.traced.pieces_read)
    return Call(variants, arguments, aliases, options, stream)


def _check_grids(outs: Sequence[ArrayArgument], explicit: tuple[int, ...] | None) -> None:
    """Every partition, and an explicit grid, must make the same grid but for trailing 1s."""

    def trimmed(grid: Sequence[int]) -> tuple[int, ...]:
        return trimmed(grid[:-1]) if grid and grid[-1] == 1 else tuple(grid)

    expected, source = explicit, "the launch asks for"
    for out in outs:
        sizes = zip(out.view.shape, out.piece or ())
        grid = tuple(1 if size is None else ceil_div(extent, size) for extent, size in sizes)
        if expected is None:
            expected, source = grid, f"`{out.parameter.name}` makes"
        elif trimmed(grid) != trimmed(expected):
            raise refuse(out.parameter, f"makes the grid {grid}, but {source} {expected}")
