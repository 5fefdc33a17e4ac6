"""A call whose arguments have been checked, alone and against each other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..codegen.layouts import ceil_div
from ..codegen.targets import Options, Target
from ..errors import LaunchError
from ..frontend.parameters import Role
from ..ir import core as ir
from ..ir.memory_ops import ACCESSES, WRITES
from . import devices, work
from .arguments import ArrayArgument, refuse
from .compiled import Compiled
from .interop.libraries import StreamReader, is_torch, stream_reader
from .streams import Stream, as_stream
from .strided import may_overlap
from .variants import Variants

Aliases = tuple[tuple[int, int], ...]


class OverlapError(LaunchError):
    """A written argument shares memory with another, which `input` names if it is only read."""

    def __init__(self, message: str, input: str | None = None) -> None:
        super().__init__(message)
        self.input = input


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
        handles = work.streams_for(devices.context(ordinal), self.libraries, self.stream)
        return Stream(handles[0], gpu=ordinal)

    def grid(self) -> tuple[int, ...]:
        return self.variants.grid(self.geometries)

    def compiled(self, grid: Sequence[int], target: Target) -> Compiled:
        return self.variants.compiled(self.geometries, grid, self.aliases, target, self.options)


def as_result(outs: Sequence[Any]) -> Any:
    """What a launch returns, from the arrays behind its `Out`s."""
    outs = [out for out in outs if out is not None]
    return tuple(outs) if len(outs) > 1 else outs[0] if outs else None


def check_grids(outs: Sequence[ArrayArgument], explicit: tuple[int, ...] | None) -> None:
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


def find_aliases(arguments: Sequence[Any], pieces_read: dict[str, set[str | None]]) -> Aliases:
    """The in-place pairs: the place of a `Tensor`, and of the `Out` that is the same view.

    Any other sharing with a written argument would let blocks race, and is refused.
    """
    arrays = [
        (place, argument)
        for place, argument in enumerate(arguments)
        if isinstance(argument, ArrayArgument) and argument.view.address
    ]
    aliases = []
    for written_place, written in arrays:
        for place, other in arrays if written.is_written else ():
            if (
                other is written
                or other.gpu != written.gpu
                or not may_overlap(written.view, other.view)
            ):
                continue
            if written.parameter.role is other.parameter.role is Role.POINTER:
                continue  # The compiler assumes that any two pointers may meet.
            name, other_name = written.parameter.name, other.parameter.name
            is_in_place = (
                (written.parameter.role, other.parameter.role) == (Role.OUT, Role.TENSOR)
                and written.view == other.view
                and pieces_read.get(other_name, set()) <= {name}
            )
            if not is_in_place:
                raise OverlapError(
                    f"argument `{name}` is written, but shares memory with `{other_name}`; pass a"
                    " copy. To work in place, pass the very same view, and read it only through"
                    " load_like or view_like of the tile.Out",
                    None if other.is_written else other_name,
                )
            aliases.append((place, written_place))
    return tuple(aliases)


def check_inputs_kept(arguments: Sequence[Any], aliases: Aliases, kernel: ir.Kernel) -> None:
    """Refuses each in-place pair whose `Tensor` may be read after its `Out` is written."""
    for read, written in aliases:
        reads, writes = (_accesses(kernel, place) for place in (read, written))
        writes = {op for op in writes if op.kind in WRITES}
        has_written = False
        for op in kernel.body.walk():
            # A loop's later trips come after all that its first one writes.
            has_written |= not writes.isdisjoint(op.walk() if op.kind == "for" else [op])
            if has_written and op in reads:
                name = arguments[read].parameter.name
                raise OverlapError(f"argument `{name}` may be read after it is written", name)


def _accesses(kernel: ir.Kernel, place: int) -> set[ir.Op]:
    """Of one parameter, and of the windows on it."""
    arrays = {kernel.body.arguments[place]}
    for window in kernel.find("window"):
        if window.operands[0] in arrays:
            arrays.add(window.result)
    return {op for op in kernel.find(*ACCESSES) if op.operands[0] in arrays}
