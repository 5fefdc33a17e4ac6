"""A kernel's entry: the IR's parameters, the grid, and the values that the function starts with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..ir.core import Constant, Kernel, Value
from ..ir.counting import count_loops
from ..ir.dtypes import DType, i64
from ..ir.ops.lists import TABLE
from ..ir.rewrite import Rewriter
from ..ir.slicing import slice_loads
from ..ir.taps import unroll_taps
from ..ir.types import ArrayType, TileType, Type
from . import ragged, views
from .array_lists import ViewList
from .context import Trace
from .host_values import as_constant
from .parameters import Parameter, Role
from .pointers import Pointer
from .sums import begin_sum
from .tiles import Tile

_VIEWS = {Role.TENSOR: views.Tensor, Role.MUT: views.Mut}


class ArrayForm(NamedTuple):
    dtype: DType
    rank: int
    piece: tuple[int | None, ...] | None


class CallForm(NamedTuple):
    """What a kernel is traced for."""

    leaves: Sequence[Parameter]
    """The parameters, with tuples taken apart and with those that only this call has."""
    forms: Sequence[Any]
    """For each leaf: an `ArrayForm`, a constant's value, or None."""
    grid_rank: int
    """Of an explicit grid, which counts only if there is no `Out`."""


class Entry:
    def __init__(self, state: Trace, parameters: Sequence[Parameter], call: CallForm) -> None:
        self.state, self.parameters, self.call = state, parameters, call
        self.body = state.builder.scopes[0].region
        self.values: dict[str, Any] = {}
        """By the names of the leaves."""
        self.pieces: dict[str, tuple[Value, tuple[int | None, ...]]] = {}
        self.offsets: Value | None = None
        self.branch: tuple[int, Value] | None = None
        """In a ragged launch: how many ops every block runs, and whether it runs the others."""

    def variables(self) -> dict[str, Any]:
        for leaf, form in zip(self.call.leaves, self.call.forms):
            self.values[leaf.name] = self.receive(leaf, form)
        self.declare_grid()
        return {parameter.name: self.assembled(parameter) for parameter in self.parameters}

    def finish(self, kernel: Kernel) -> Kernel:
        copier = ragged.SkipSpareSlots(kernel, *self.branch) if self.branch else Rewriter(kernel)
        # A launch lets a `Tensor` be an `Out` too, but only if it is read at that one's pieces.
        inputs = (leaf.name for leaf in self.call.leaves if leaf.role is Role.TENSOR)
        unshared = {name for name in inputs if None in self.state.pieces_read.get(name, ())}
        return slice_loads(unroll_taps(count_loops(copier.run())), unshared)

    def argument(self, type: Type, name: str) -> Value:
        self.body.arguments.append(Value(type, name=name))
        return self.body.arguments[-1]

    def receive(self, leaf: Parameter, form: Any) -> Any:
        name, role = leaf.name, leaf.role
        if leaf.dtype is not None:
            return Tile(self.argument(TileType(leaf.dtype), name), is_number=role is Role.NUMBER)
        if role is Role.CONST or form is None:
            return as_constant(form, name)
        if leaf.is_list:
            return ViewList(name, self.argument(TABLE, name), _VIEWS[role], form.dtype, form.rank)
        array = self.argument(ArrayType(form.dtype, form.rank), name)
        if role is Role.OUT:
            self.pieces[name] = array, form.piece
            return None  # Its view waits for the grid.
        if role is Role.SUM:
            return begin_sum(name, array)
        if role is Role.POINTER:
            return Pointer(name, array, views.ZERO)
        if leaf.is_offsets:
            self.offsets = array
            self.state.pieces_read[name] = {None}
        return views.whole_view(_VIEWS[role], name, array)

    def declare_grid(self) -> None:
        state = self.state
        if self.pieces:
            array, piece = max(self.pieces.values(), key=lambda pair: len(pair[1]))
            state.grid = [self.extent(array, axis, size) for axis, size in enumerate(piece)]
        else:
            axes = range(self.call.grid_rank)
            state.grid = [self.argument(TileType(i64), f"grid.{axis}") for axis in axes]
        types = [TileType(i64)] * len(state.grid)
        state.block_ids = state.builder.op("blocks", state.grid, types).results
        outs = {name: views.piece_view(name, *pair) for name, pair in self.pieces.items()}
        if self.offsets is not None:
            size = piece[0]
            place = ragged.find_place(self.offsets, views.dim(array, 0), size, state.block_ids[0])
            outs = {name: ragged.ragged_piece(out, place, size) for name, out in outs.items()}
            self.branch = len(self.body.ops), place.is_used
        self.values |= outs

    def extent(self, array: Value, axis: int, size: int | None) -> Value:
        if self.offsets is not None and axis == 0:
            return ragged.slots(self.offsets, views.dim(array, 0), size)
        return Constant(1, i64) if size is None else views.tiles_along(views.dim(array, axis), size)

    def assembled(self, parameter: Parameter) -> Any:
        value = self.values.get(parameter.name, len(parameter.members))
        if parameter.role is Role.TUPLE and value is not None:
            members = [self.assembled(parameter.member(place)) for place in range(value)]
            return parameter.annotation._make(members) if parameter.fields else tuple(members)
        if parameter.dtype is not None and isinstance(value, views.Tensor):
            scalar = self.state.builder.cast(value.load()._value, parameter.dtype)
            return Tile(scalar, is_number=parameter.role is Role.NUMBER)
        return value
