"""Views: what a kernel gets for an array. They exist only here; the IR sees origins and counts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self, TypeVar

from ..errors import CompileError
from ..ir.core import Constant, Value
from ..ir.dtypes import DType, i64
from ..ir.ops.arrays import parameters_behind
from ..ir.types import ArrayType, Shape, TileType
from . import boxes, indexing, narrowing, restriding
from . import promotion as rules
from .atomics import Atomics
from .axis_ranges import ZERO, AxisRange, Span, as_index, dim
from .boxes import Box
from .context import builder, trace
from .lists import FrozenList
from .tiles import Operand, Tile, describe, number

__all__ = ["ZERO", "AxisRange", "Mut", "Out", "Partition", "Tensor", "dim"]

View = TypeVar("View", bound="Tensor")
Indices = Operand | tuple[Operand, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Tensor(Atomics):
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
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def T(self) -> Self:
        """The view with its axes reversed."""
        return replace(self, _axes=self._axes[::-1])

    def permute(self, axes: Sequence[int]) -> Self:
        """The view with its axes reordered."""
        order = rules.as_permutation(axes, self.ndim)
        return replace(self, _axes=tuple(self._axes[axis] for axis in order))

    def transpose(self, *axes: Any) -> Self:
        """As `permute`, or with no axes as `T`."""
        return self.T if not axes or axes[0] is None else self.permute(_one_tuple(axes))

    def reshape(self, *shape: Any) -> Self:
        """The same elements in another shape, where one size may be -1. Strides must allow it."""
        return restriding.reshaped(self, _one_tuple(shape))

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> NoReturn:
        raise CompileError(
            f"cannot unpack or loop over {self}; loop over range({self._name}.shape[0])"
        )

    def __getitem__(self, key: Any) -> Any:
        """A narrower view; or, with every axis indexed, a scalar or a gathered tile."""
        if indices := narrowing.element_indices(self, key):
            return self.gather(indices)
        view = self._narrowed(key)
        if view.ndim:
            return view
        scalar = view._load(view._box(), None)
        # Offsets made from a loaded integer must not overflow, so it widens to a Python number.
        widens = scalar.dtype.is_integer and scalar.dtype.name != "u64"
        return number(builder().cast(scalar._value, i64)) if widens else scalar

    def __setitem__(self, key: Any, value: Operand | Tensor) -> None:
        if indices := narrowing.element_indices(self, key):
            self.scatter(indices, loaded(value))
        else:
            self._narrowed(key).store(loaded(value))

    def _update(self, function: Callable[[Any, Any], Any], operand: Any) -> None:
        """`view += operand` and its like."""
        self._expect_writable()
        self.store(function(self.load(), loaded(operand)))

    def _elements(self) -> tuple[object, ...]:
        """Equal for views that are known to be the same."""
        return self._array, self._ranges, self._axes

    def _strides(self) -> list[Value]:
        """For each axis of the array."""
        return [restriding.stride(self._array, axis) for axis in range(self._array.rank)]

    def _narrowed(self, key: Any) -> Self:
        return narrowing.narrowed(self, key)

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
        if not isinstance(out, Out) or out._whole != out._elements():
            raise CompileError(f"expected a tile.Out parameter as it came, not {describe(out)}")
        if self.ndim > out.ndim:
            raise CompileError(f"{self} has {self.ndim} axes, more than the {out.ndim} of {out}")
        build, array, ranges = builder(), self._array, list(self._ranges)
        for own_axis, axis in enumerate(self._axes):
            out_axis = own_axis + out.ndim - self.ndim
            own, extent = ranges[axis].clipped(), dim(out._array, out_axis)
            if own.rows is not None:
                raise CompileError(
                    f"{self} is indexed by a tile, so it has no whole to broadcast; load the"
                    " piece's own indices, index the view by those, and take .load() of that"
                )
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

    def _atomic(self, operation: str, where: Any, values: list[Any], mask: Any) -> Tile:
        self._expect_writable()
        return indexing.atomic(
            self, operation, self._box() if where is None else where, mask, *values
        )

    def _clipped(self) -> Self:
        return replace(self, _ranges=tuple(each.clipped() for each in self._ranges))

    @property
    def _is_one_tile(self) -> bool:
        return all(self._ranges[axis].length for axis in self._axes)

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
        for parameter in parameters_behind(self._array):
            trace().pieces_read.setdefault(parameter.name, set()).add(self._piece_of)

    def _load(self, box: Box, pad: Operand | None) -> Tile:
        if boxes.has_rows(box):
            return indexing.gather(self, box, None, pad)
        self._note_read()
        return boxes.load(self, box, pad)

    def _store(self, box: Box, t: Any) -> None:
        self._expect_writable()
        if boxes.has_rows(box):
            indexing.scatter(self, box, t, None)
        else:
            boxes.store(self, box, t)


def loaded(value: Any) -> Any:
    return value.load() if isinstance(value, Tensor) else value


def as_operand(value: Any) -> Any:
    """A view that `load` could read stands for that tile, in a tuple or a list too."""
    if isinstance(value, Tensor):
        return value.load() if value._is_one_tile else value
    if type(value) in (tuple, FrozenList) and any(isinstance(each, Tensor) for each in value):
        return type(value)(map(as_operand, value))
    return value


def _one_tuple(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """NumPy takes both `f(a, b)` and `f((a, b))`."""
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], tuple) else arguments


class Mut(Tensor):
    """A writable view of a whole array. The kernel's author keeps blocks apart."""


@dataclass(frozen=True, eq=False, repr=False)
class Out(Tensor):
    """A writable view of this block's own piece of `tile.partition(array, shape)`."""

    _whole: tuple[object, ...] | None = None
    _segment: tuple[Value, ...] = ()
    """If the partition is ragged: the segment's number, its start and its stop."""

    def _in_array(self) -> tuple[int, ...]:
        """The axes of the view, which must still be the array's own."""
        if self._array.op is not None or any(each.rows for each in self._ranges):
            raise CompileError(
                f"{self} is no longer a plain part of one array; ask the tile.Out parameter itself"
                " for its place"
            )
        return self._axes

    @property
    def array_shape(self) -> tuple[int, ...]:
        """The shape of the whole array."""
        return tuple(number(dim(self._array, axis)) for axis in self._in_array())

    @property
    def origin(self) -> tuple[int, ...]:
        """Where this piece starts in the whole array."""
        return tuple(number(self._ranges[axis].start) for axis in self._in_array())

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
    out = Out(name, array, tuple(ranges), tuple(range(array.rank)))
    return replace(out, _whole=out._elements())


def tiles_along(extent: Value, size: int) -> Value:
    return builder().elementwise("floordiv", builder().elementwise("add", extent, size - 1), size)


@dataclass(frozen=True, eq=False, repr=False)
class Partition(Atomics):
    """A view cut into a grid of tiles. Those at its edges have missing positions."""

    _view: Tensor
    _shape: Shape

    _as_tile_advice = "; load a tile first, with .load(index)"

    def __repr__(self) -> str:
        return f"a partition of `{self._view._name}`"

    @property
    def count(self) -> tuple[int, ...]:
        """The number of tiles along each axis."""
        if self._view._array.made_by("view", "restride", "choose"):
            # Its sizes are any numbers, so rounding up may wrap.
            return tuple((n - 1) // size + 1 for n, size in zip(self._view.shape, self._shape))
        sizes = (self._view._ranges[axis].size for axis in self._view._axes)
        return tuple(number(tiles_along(*pair)) for pair in zip(sizes, self._shape))

    def load(self, index: Any, pad: Operand | None = None) -> Tile:
        """The tile at `index` in the grid. With `pad`, that value fills its gaps."""
        return self._view._load(self._box(index), pad)

    def store(self, index: Any, t: Operand) -> None:
        """Write the tile at `index` in the grid. `t` broadcasts."""
        self._view._store(self._box(index), t)

    def _atomic(self, operation: str, where: Any, values: list[Any], mask: Any) -> Tile:
        self._view._expect_writable()
        if where is None:
            raise CompileError(
                f"{self} needs the index of a tile first, as in .atomic_add(index, t)"
            )
        return indexing.atomic(self._view, operation, self._box(where), mask, *values)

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
