"""Views: what a kernel gets for an array. They exist only here; the IR sees origins and counts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self, TypeVar

from ..errors import CompileError
from ..ir.core import Constant, Value
from ..ir.dtypes import DType, i64
from ..ir.types import ArrayType, Shape, TileType
from . import boxes, indexing, subscripts
from . import promotion as rules
from .axis_ranges import ZERO, AxisRange, Span, as_index
from .boxes import Box
from .context import builder, trace
from .tiles import Operand, Tile, describe, number

__all__ = ["ZERO", "AxisRange", "Mut", "Out", "Partition", "Tensor"]

View = TypeVar("View", bound="Tensor")
Indices = Operand | tuple[Operand, ...]


def dim(array: Value, axis: int) -> Value:
    return builder().value("dim", [array], TileType(i64), axis=axis)


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A read-only view of an array. As an annotation: the kernel may read all of the argument."""

    _name: str
    _array: Value
    _ranges: tuple[AxisRange, ...]
    """One for each axis of the array."""
    _axes: tuple[int, ...]
    """The array axis behind each axis of the view."""
    _piece_of: str | None = None

    _as_tile_advice = "; load a tile first, with .load_like(out) or .partition(shape).load(index)"

    def __repr__(self) -> str:
        return f"the view `{self._name}`"

    @property
    def dtype(self) -> DType:
        return self._array.dtype

    @property
    def ndim(self) -> int:
        return len(self._axes)

    @property
    def shape(self) -> tuple[int, ...]:
        """Run-time sizes, except that a piece's own sizes are constants."""
        return tuple(number(self._ranges[axis].clipped().size) for axis in self._axes)

    @property
    def T(self) -> Self:
        """The view with its axes reversed."""
        return replace(self, _axes=self._axes[::-1])

    def permute(self, axes: Sequence[int]) -> Self:
        """The view with its axes reordered."""
        order = rules.as_permutation(axes, self.ndim)
        return replace(self, _axes=tuple(self._axes[axis] for axis in order))

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> NoReturn:
        raise CompileError(
            f"cannot unpack or loop over {self}; loop over range({self._name}.shape[0])"
        )

    def __getitem__(self, key: Any) -> Any:
        """A narrower view; or, with every axis indexed, one scalar."""
        view = self._narrowed(key)
        if view.ndim:
            return view
        scalar = view._load(view._box(), None)
        # Offsets made from a loaded integer must not overflow, so it widens to a Python number.
        widens = scalar.dtype.is_integer and scalar.dtype.name != "u64"
        return number(builder().cast(scalar._value, i64)) if widens else scalar

    def __setitem__(self, key: Any, value: Operand) -> None:
        view = self._narrowed(key)
        if view.ndim:
            raise CompileError("assignment stores one scalar; store tiles with .store")
        view._store(view._box(), value)

    def _narrowed(self, key: Any) -> Self:
        ranges, axes = list(self._ranges), []
        items = subscripts.expand_key(key, self.ndim)
        if len(items) > self.ndim:
            raise CompileError("a view cannot get new axes; load a tile and index that with None")
        for axis, item in zip(self._axes, items):
            if isinstance(item, slice):
                ranges[axis] = ranges[axis].sliced(item)
                axes.append(axis)
            else:
                ranges[axis] = ranges[axis].indexed(item)
        return replace(self, _ranges=tuple(ranges), _axes=tuple(axes))

    def partition(self, shape: Sequence[int]) -> Partition:
        """Cut the view into a grid of tiles of `shape`."""
        sizes = rules.as_shape(shape)
        if len(sizes) != self.ndim:
            raise CompileError(
                f"{self} has {self.ndim} axes, so tiles need as many sizes, not {sizes}"
            )
        return Partition(self._clipped(), sizes)

    def view_like(self, out: Out) -> Tensor:
        """The part of this view that lies where `out`'s piece lies, broadcast as in NumPy."""
        if not isinstance(out, Out) or out._whole is None or out._whole != out._form():
            raise CompileError(f"expected a tile.Out parameter as it came, not {describe(out)}")
        if self.ndim > out.ndim:
            raise CompileError(f"{self} has {self.ndim} axes, more than the {out.ndim} of {out}")
        build, array, ranges = builder(), self._array, list(self._ranges)
        for own_axis, axis in enumerate(self._axes):
            out_axis = own_axis + out.ndim - self.ndim
            own, extent = ranges[axis].clipped(), dim(out._array, out_axis)
            if own.limit is not None:
                raise CompileError(f"{self} is already a piece, so it has no whole to broadcast")
            fits = [build.elementwise("eq", own.size, other) for other in (extent, 1)]
            fault = f"`{self._name}` does not broadcast to `{out._name}`: axis {own_axis} has size "
            message = fault, own.size, ", not ", extent, " or 1"
            trace().check(build.elementwise("or", *fits), message, always=True)
            # Only a parameter's own axes of extent 1 come with a stride of zero.
            if (own.start, own.size) != (ZERO, dim(self._array, axis)) or self._array.op:
                array = build.value("window", [array, own.start, own.size], array.type, axis=axis)
            ranges[axis] = out._ranges[out_axis]
        aligned = array is self._array and self._axes == tuple(range(self._array.rank))
        return Tensor(self._name, array, tuple(ranges), self._axes, out._name if aligned else None)

    def load_like(self, out: Out, pad: Operand | None = None) -> Tile:
        """The tile that lies where `out`'s piece lies, broadcast as in NumPy."""
        part = self.view_like(out)
        if any(isinstance(size, Tile) for size in part.shape):
            raise CompileError(
                f"{out} has an axis of size None, so its piece is no single tile; loop over"
                f" {self._name}.view_like({out._name}).partition(shape)"
            )
        return part.load(pad)

    def load(self, pad: Operand | None = None) -> Tile:
        """The whole of a view that has a window or a constant size on each axis, as a piece has."""
        return self._load(self._box(), pad)

    def store(self, t: Operand) -> None:
        """Write the whole of a view that `load` could read. `t` broadcasts."""
        self._expect_writable()
        self._store(self._box(), t)

    def gather(
        self, indices: Indices, mask: Operand | None = None, pad: Operand | None = None
    ) -> Tile:
        """The elements at `indices`: one tile for each axis, broadcast together.

        Positions that are masked off or outside the view are missing, or hold `pad`.
        """
        return indexing.gather(self, indices, mask, pad)

    def scatter(self, indices: Indices, t: Operand, mask: Operand | None = None) -> None:
        """Write `t` at `indices`. Where an element is named twice, one of the values wins."""
        indexing.scatter(self, indices, t, mask)

    def atomic_add(self, indices: Indices, t: Operand, mask: Operand | None = None) -> Tile:
        """Add `t` to the elements at `indices`. Gives the old values."""
        return indexing.atomic(self, "add", indices, mask, t)

    def atomic_max(self, indices: Indices, t: Operand, mask: Operand | None = None) -> Tile:
        """Keep the greater of `t` and the elements at `indices`. Gives the old values."""
        return indexing.atomic(self, "max", indices, mask, t)

    def atomic_min(self, indices: Indices, t: Operand, mask: Operand | None = None) -> Tile:
        """Keep the lesser of `t` and the elements at `indices`. Gives the old values."""
        return indexing.atomic(self, "min", indices, mask, t)

    def atomic_and(self, indices: Indices, t: Operand, mask: Operand | None = None) -> Tile:
        """AND `t` into the elements at `indices`. Gives the old values."""
        return indexing.atomic(self, "and", indices, mask, t)

    def atomic_or(self, indices: Indices, t: Operand, mask: Operand | None = None) -> Tile:
        """OR `t` into the elements at `indices`. Gives the old values."""
        return indexing.atomic(self, "or", indices, mask, t)

    def atomic_xor(self, indices: Indices, t: Operand, mask: Operand | None = None) -> Tile:
        """XOR `t` into the elements at `indices`. Gives the old values."""
        return indexing.atomic(self, "xor", indices, mask, t)

    def atomic_exchange(self, indices: Indices, t: Operand, mask: Operand | None = None) -> Tile:
        """Write `t` over the elements at `indices`. Gives the old values."""
        return indexing.atomic(self, "exchange", indices, mask, t)

    def atomic_cas(
        self, indices: Indices, expected: Operand, t: Operand, mask: Operand | None = None
    ) -> Tile:
        """Write `t` over the elements that have the bits of `expected`; gives the old values."""
        return indexing.atomic(self, "cas", indices, mask, t, expected)

    def _clipped(self) -> Self:
        return replace(self, _ranges=tuple(each.clipped() for each in self._ranges))

    def _box(self) -> Box:
        """All of the view, as one tile."""
        lengths = [self._ranges[axis].length for axis in self._axes]
        if None in lengths:
            raise CompileError(
                f"the size of axis {lengths.index(None)} of {self} is known only at run time; slice"
                " it to a constant length, as in [i : i + 64], or take tiles with .partition(shape)"
            )
        rules.as_shape(lengths)
        return [each.whole() for each in self._ranges]

    def _expect_writable(self) -> None:
        if not isinstance(self, Out | Mut):
            raise CompileError(f"{self} is read-only; annotate it tile.Out or tile.Mut to write it")

    def _note_read(self) -> None:
        trace().pieces_read.setdefault(self._name, set()).add(self._piece_of)

    def _load(self, box: Box, pad: Operand | None) -> Tile:
        self._note_read()
        return boxes.load(self, box, pad)

    def _store(self, box: Box, t: Any) -> None:
        self._expect_writable()
        boxes.store(self, box, t)


class Mut(Tensor):
    """A writable view of a whole array. The kernel's author keeps blocks apart."""


@dataclass(frozen=True, eq=False, repr=False)
class Out(Tensor):
    """A writable view of this block's own piece of `tile.partition(array, shape)`."""

    _whole: tuple[object, ...] | None = None
    _segment: tuple[Value, ...] = ()
    """If the partition is ragged: the segment's number, its start and its stop."""

    def _form(self) -> tuple[object, ...]:
        return self._ranges, self._axes

    @property
    def array_shape(self) -> tuple[int, ...]:
        """The shape of the whole array."""
        return tuple(number(dim(self._array, axis)) for axis in self._axes)

    @property
    def origin(self) -> tuple[int, ...]:
        """Where this piece starts in the whole array."""
        return tuple(number(self._ranges[axis].start) for axis in self._axes)

    @property
    def segment(self) -> int:
        """Which segment of a ragged partition this piece is in."""
        return self._of_segment()[0]

    @property
    def segment_range(self) -> tuple[int, ...]:
        """Where that segment starts and stops along the array's first axis."""
        return self._of_segment()[1:]

    def _of_segment(self) -> tuple[int, ...]:
        if not self._segment:
            raise CompileError(
                f"{self} has no segments; pass tile.partition(array, shape, offsets=offsets)"
            )
        return tuple(map(number, self._segment))


def whole_view(kind: type[View], name: str, array: Value) -> View:
    assert isinstance(array.type, ArrayType)
    axes = tuple(range(array.rank))
    return kind(name, array, tuple(AxisRange(ZERO, dim(array, axis)) for axis in axes), axes)


def piece_view(name: str, array: Value, piece: Sequence[int | None]) -> Out:
    ranges = []
    for axis, (size, block) in enumerate(zip(piece, trace().block_ids)):
        extent = dim(array, axis)
        if size is None:
            ranges.append(AxisRange(ZERO, extent))
        else:
            start = builder().elementwise("mul", block, size)
            ranges.append(AxisRange(start, Constant(size, i64), extent))
    form = tuple(ranges), tuple(range(array.rank))
    return Out(name, array, *form, _whole=form)


def tiles_along(extent: Value, size: int) -> Value:
    return builder().elementwise("floordiv", builder().elementwise("add", extent, size - 1), size)


@dataclass(frozen=True, eq=False, repr=False)
class Partition:
    """A view cut into a grid of tiles. Those at its edges have missing positions."""

    _view: Tensor
    _shape: Shape

    _as_tile_advice = "; load a tile first, with .load(index)"

    def __repr__(self) -> str:
        return f"a partition of `{self._view._name}`"

    @property
    def count(self) -> tuple[int, ...]:
        """The number of tiles along each axis."""
        if self._view._array.made_by("view"):  # Its sizes are any numbers, so rounding up may wrap.
            return tuple((n - 1) // size + 1 for n, size in zip(self._view.shape, self._shape))
        sizes = (self._view._ranges[axis].size for axis in self._view._axes)
        return tuple(number(tiles_along(*pair)) for pair in zip(sizes, self._shape))

    def load(self, index: Any, pad: Operand | None = None) -> Tile:
        """The tile at `index` in the grid. With `pad`, that value fills its gaps."""
        return self._view._load(self._box(index), pad)

    def store(self, index: Any, t: Operand) -> None:
        """Write the tile at `index` in the grid. `t` broadcasts."""
        self._view._store(self._box(index), t)

    def _box(self, index: Any) -> Box:
        indices = index if isinstance(index, tuple) else (index,)
        if len(indices) != len(self._shape):
            raise CompileError(
                f"{self} needs {len(self._shape)} indices, one for each axis, not {len(indices)}"
            )
        tiles = {
            axis: (builder().value("tile_start", [as_index(i)], TileType(i64), size=size), size)
            for axis, i, size in zip(self._view._axes, indices, self._shape)
        }
        return [Span(r, *tiles.get(axis, (ZERO, 1))) for axis, r in enumerate(self._view._ranges)]
