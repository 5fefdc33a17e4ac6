"""Which arguments of a call may share memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...errors import LaunchError
from ...frontend.parameters import Role
from ...ir import core as ir
from ...ir.ops.arrays import parameters_behind
from ...ir.ops.memory import ACCESSES, WRITES
from ..arrays.strided import may_overlap
from .arguments import ArrayArgument
from .array_lists import ListArgument

Aliases = tuple[tuple[int, int], ...]


class OverlapError(LaunchError):
    """A written argument shares memory with another, which `input` names if it is only read."""

    def __init__(self, message: str, input: str | None = None) -> None:
        super().__init__(message)
        self.input = input


def find_aliases(arguments: Sequence[Any], pieces_read: dict[str, set[str | None]]) -> Aliases:
    """The in-place pairs: the place of a `Tensor`, and of the `Out` that is the same view.

    Any other sharing with a written argument would let blocks race, and is refused.
    """
    arrays = [
        (place, argument)
        for place, argument in enumerate(arguments)
        if isinstance(argument, ArrayArgument) and argument.view.address
    ]
    if members := [m for a in arguments if isinstance(a, ListArgument) for m in a.members]:
        _check_members(members, [array for _, array in arrays])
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


def _check_members(members: list[ArrayArgument], others: list[ArrayArgument]) -> None:
    """Lists are long, so this goes up through memory, and compares only arrays whose spans meet."""
    arrays = [array for array in members + others if array.view.address]
    ordinary, open_spans = set(map(id, others)), list[tuple[int, ArrayArgument]]()
    for array in sorted(arrays, key=lambda each: each.view.address + each.view.reach[0]):
        start, end = (array.view.address + each for each in array.view.reach)
        open_spans = [span for span in open_spans if span[0] > start]
        for _, earlier in open_spans:
            written, other = (array, earlier) if array.is_written else (earlier, array)
            is_judged = written.is_written and not {id(array), id(earlier)} <= ordinary
            if is_judged and other.gpu == written.gpu and may_overlap(written.view, other.view):
                raise OverlapError(
                    f"argument `{written.parameter.name}` is written, but shares memory with"
                    f" `{other.parameter.name}`; pass a copy",
                    None if other.is_written else other.parameter.name,
                )
        open_spans.append((end, array))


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
    """Of one parameter, and of the arrays made from it."""
    parameter = kernel.body.arguments[place]
    return {op for op in kernel.find(*ACCESSES) if parameter in parameters_behind(op.operands[0])}
