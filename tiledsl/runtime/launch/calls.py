"""A call whose arguments have been checked, alone and against each other."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ...codegen.layouts import ceil_div
from ...codegen.targets import Options, Target
from ...errors import LaunchError
from ...frontend.entry import ArrayForm, CallForm
from ...frontend.fingerprints import fingerprint
from ...frontend.parameters import Parameter, Role
from ...ir.analysis.symbols import as_scalar, concrete
from ...ir.dtypes import i64
from .. import driver
from ..compile.compiled import Compiled
from ..compile.variants import Variants
from ..interop.libraries import StreamReader, is_torch, stream_reader
from ..queues import commands
from ..queues.streams import Stream, as_stream
from .aliasing import Aliases, find_aliases
from .arguments import ArrayArgument, check_constant, check_offsets, read_array, read_scalar, refuse
from .array_lists import ListArgument, read_list
from .spreading import spread

if TYPE_CHECKING:
    from .definitions import Definition


class Call(NamedTuple):
    variants: Variants
    arguments: list[Any]
    """An `ArrayArgument`, a `ListArgument` or a NumPy scalar for each parameter of the IR."""
    aliases: Aliases
    options: Options
    stream: Stream | None

    @property
    def arrays(self) -> list[ArrayArgument]:
        """Those in lists too."""
        arrays = [argument for argument in self.arguments if isinstance(argument, ArrayArgument)]
        return arrays + [member for each in self.lists for member in each.members]

    @property
    def lists(self) -> list[ListArgument]:
        return [argument for argument in self.arguments if isinstance(argument, ListArgument)]

    @property
    def geometries(self) -> list[Any]:
        return _geometries(self.arguments)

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
        return as_result([array.source for array in self.arrays if array.parameter.is_returned])

    def stream_used(self) -> Stream:
        """Where a launch would go now."""
        ordinal = next((array.gpu for array in self.arrays if array.gpu is not None), None)
        if ordinal is None:
            return as_stream(self.stream)
        handles = commands.streams_for(driver.context(ordinal), self.libraries, self.stream)
        return Stream(handles[0], gpu=ordinal)

    def check_offsets(self) -> None:
        """When the kernel is about to run, since earlier work may have written them."""
        arrays = [argument for argument in self.arguments if isinstance(argument, ArrayArgument)]
        for offsets in (array for array in arrays if array.parameter.is_offsets):
            check_offsets(offsets, next(a.view.shape[0] for a in arrays if a.piece is not None))

    def grid(self) -> tuple[int, ...]:
        return self.variants.grid(self.geometries)

    def compiled(self, grid: Sequence[int], target: Target) -> Compiled:
        return self.variants.compiled(self.geometries, grid, self.aliases, target, self.options)


def _geometries(arguments: Sequence[Any]) -> list[Any]:
    return [a.geometry if isinstance(a, ArrayArgument | ListArgument) else a for a in arguments]


def as_result(outs: Sequence[Any]) -> Any:
    """What a launch returns, from the arrays behind its `Out`s and `Sum`s."""
    outs = [out for out in outs if out is not None]
    return tuple(outs) if len(outs) > 1 else outs[0] if outs else None


def check_call(
    definition: Definition,
    parameters: Sequence[Parameter],
    values: Sequence[Any],
    grid: tuple[int, ...] | None,
    options: Options,
    stream: Stream | None,
) -> Call:
    """`parameters` are the definition's, or their leaves. The kernel is traced, if need be."""
    leaves, values = spread(parameters, values)
    arguments: list[Any] = []
    forms: list[Any] = []
    key: list[Hashable] = []
    for parameter, value in zip(leaves, values):
        if parameter.role is Role.CONST:
            check_constant(parameter, value := concrete(value))
            forms.append(value)
            key.append(fingerprint(value))
            continue
        form = None
        if parameter.dtype is not None:
            arguments.append(read_scalar(parameter, value))
        elif value is not None or not parameter.optional:
            if parameter.is_list:
                arguments.append(read_list(parameter, value))
                array = arguments[-1].members[0]
            else:
                arguments.append(array := read_array(parameter, value))
            form = ArrayForm(array.view.dtype, len(array.view.shape), array.piece)
        forms.append(form)
        key.append(form)

    outs = [a for a in arguments if isinstance(a, ArrayArgument) and a.piece is not None]
    if leaves and leaves[-1].is_offsets:
        _check_ragged(outs, grid)
    if len(outs) + (grid is not None) > 1:
        _check_grids(outs, grid)
    if not outs:
        if grid is None:
            raise LaunchError(
                f"no tile.Out gives a grid, so launch as {definition.name}[grid](...)"
            )
        arguments += [as_scalar(extent, i64) for extent in grid]
    grid_rank = 0 if outs else len(grid or ())
    variants = definition.variants(
        (leaves, *key, grid_rank), CallForm(leaves, forms, grid_rank), _geometries(arguments)
    )
    aliases = find_aliases(arguments, variants.traced.pieces_read)
    return Call(variants, arguments, aliases, options, stream)


def _check_ragged(outs: Sequence[ArrayArgument], explicit: tuple[int, ...] | None) -> None:
    first = outs[0]
    if explicit is not None:
        raise first.refuse("has offsets, which decide the grid; launch without [grid]")
    for out in outs:
        if (out.view.shape[0], (out.piece or ())[:1]) != (
            first.view.shape[0],
            (first.piece or ())[:1],
        ):
            raise out.refuse(
                f"has the offsets of `{first.parameter.name}`, so it needs as many rows, in all"
                " and in a piece"
            )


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
