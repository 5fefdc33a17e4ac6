"""Workspaces, in which each block leaves a tile for a later trip or kernel."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import Location
from ..ir.analysis.places import terms_of
from ..ir.builder import Builder
from ..ir.core import Constant, Value, number_of
from ..ir.dtypes import DType, f32, i32, tf32
from ..ir.ops.elementwise import ELEMENTWISE
from ..ir.ops.memory import Access
from ..ir.rewrite import Rewriter
from ..ir.types import ArrayType, TileType, unit_reshape_axes, without_units
from .terms import Term, extent_of


class Purpose(enum.Enum):
    SAVED = "saved by the forward pass"
    TAPE = "kept on a tape"
    STAGED = "passed between kernels"


class Index(NamedTuple):
    """A block's id or a trip's number, and how many values the host knows it to have."""

    value: Value
    extent: Value


def grid_of(rewriter: Rewriter) -> list[Index]:
    """The axes of its kernel's grid, as it has copied them, that may have several blocks."""
    (blocks,) = rewriter.kernel.find("blocks")
    pairs = zip(blocks.results, blocks.operands)
    return [Index(rewriter[id], rewriter[extent]) for id, extent in pairs if number_of(extent) != 1]


class Workspace(NamedTuple):
    array: Value
    extents: Sequence[Value]
    purpose: Purpose
    what: str
    location: Location | None


class Buffer:
    """It has a tile for each value of some indices.

    A tile's axis lies along the index that it follows in the kernel's arrays. So the tiles join
    up as those of an array do, and a later kernel can read them in tiles of another size.
    """

    def __init__(
        self,
        build: Builder,
        tile: Value,
        indices: Sequence[Index],
        purpose: Purpose,
        dtype: DType | None = None,
    ) -> None:
        self.type, numbers = TileType(tile.dtype, tile.shape), [each.value for each in indices]
        unused, inner = list(range(len(indices))), list[tuple[int | None, int]]()
        for axis, size in enumerate(tile.shape):
            if size > 1:
                followed = followed_indices(tile, axis) if purpose is not Purpose.TAPE else set()
                place = next((n for n in unused if numbers[n] in followed), None)
                unused = [n for n in unused if n != place]
                inner.append((place, size))
        self._layout = [*((n, 1) for n in unused), *inner]
        self._axes = tuple(range(len(unused), len(self._layout)))
        stored = dtype or (f32 if tile.dtype is tf32 else tile.dtype)
        name = tile.name or "tile"
        self.array = Value(
            ArrayType(stored, len(self._layout)), name=f"{name}.{purpose.name.lower()}"
        )
        extents = [
            (Term(build, 1 if n is None else indices[n].extent) * size).value
            for n, size in self._layout
        ]
        what = (
            f"{f'`{tile.name}`' if tile.name else 'a value'}, as {stored}{list(tile.shape or '')}"
        )
        self.workspace = Workspace(self.array, extents, purpose, what, build.location)

    def _access(self, build: Builder, numbers: Sequence[Value]) -> Access:
        origins = [(Term(build, 0 if n is None else numbers[n]) * k).value for n, k in self._layout]
        counts = [
            build.value("overlap", [at, extent_of(build, self.array, axis)], TileType(i32), size=k)
            if k > 1
            else Constant(1, i32)
            for axis, (at, (_, k)) in enumerate(zip(origins, self._layout))
        ]
        return Access(self.array, origins, counts, {}, [], self._axes)

    def store(self, build: Builder, numbers: Sequence[Value], tile: Value) -> None:
        access = self._access(build, numbers)
        tile = build.reshape(build.cast(tile, self.array.dtype), without_units(tile.shape))
        build.op("store", [*access.place, tile], **access.attributes)

    def load(self, build: Builder, numbers: Sequence[Value]) -> Value:
        access = self._access(build, numbers)
        type = TileType(self.array.dtype, without_units(self.type.shape))
        tile = build.value("load", access.place, type, **access.attributes)
        return build.cast(build.reshape(tile, self.type.shape), self.type.dtype)


def followed_indices(tile: Value, axis: int) -> set[Value | None]:
    """Those that move the loads behind a tile's axis. It is a guess, on which only speed rests."""
    found, pending, seen = set[Value | None](), [(tile, axis)], set[tuple[Value, int]]()
    while pending:
        value, axis = item = pending.pop()
        if item in seen or (op := value.op) is None or axis >= value.rank or value.shape[axis] == 1:
            continue
        seen.add(item)
        if op.kind == "load":
            found |= set(terms_of(Access.of(op).origins[op["axes"][axis]]))
        elif op.kind == "permute":
            pending.append((op.operands[0], op["axes"][axis]))
        elif op.kind == "reshape":
            back = unit_reshape_axes(value.shape, op.operands[0].shape) or {}
            pending += [(op.operands[0], back[axis])] if axis in back else []
        elif op.kind == "mma":
            pending += [(op.operands[axis], axis), (op.operands[2], axis)]
        elif op.kind in ("for", "if"):
            pending += [(region.yielded[op.results.index(value)], axis) for region in op.regions]
        elif op.kind in (*ELEMENTWISE, "broadcast", "fill_edge", "reduce", "scan", "with_gradient"):
            pending += [(each, axis) for each in op.operands if each.rank == value.rank]
    return found
