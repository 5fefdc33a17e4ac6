"""`tile.Sum`: a view that blocks add to, and that nothing reads."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self

from ..errors import CompileError
from ..ir.core import Constant, Value
from ..ir.dtypes import DType, boolean, i64
from ..ir.ops.sums import wide_dtype
from . import arithmetic, boxes, gaps, indexing, narrowing
from . import promotion as rules
from .boxes import Box
from .context import builder, trace
from .tiles import Operand
from .views import Indices, Out, Partition, Tensor, dim, loaded, whole_view


class Sum(Tensor):
    """A view that blocks add to. As an annotation: the argument gets the total of the launch."""

    _as_tile_advice = "; a tile.Sum cannot be read, so add to it with .add(t)"
    _is_one_tile = False

    def __getitem__(self, key: Any) -> Any:
        """A narrower view, even with every axis indexed; or the elements that tiles choose."""
        indices = narrowing.element_indices(self, key)
        return SumElements(self, indices) if indices else self._narrowed(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(value, SumElements) or value._sum is not self or not value._is_updated:
            if narrowing.element_indices(self, key):
                self._expect_writable()
            super().__setitem__(key, value)

    def partition(self, shape: Sequence[int]) -> SumPartition:
        """Cut the view into a grid of tiles of `shape`."""
        return SumPartition(**vars(super().partition(shape)))

    def view_like(self, out: Out) -> Self:
        """The part of this view that lies where `out`'s piece lies. No axis may be broadcast."""
        super().view_like(out)
        calculate, ranges = builder().elementwise, list(self._ranges)
        for own_axis, axis in enumerate(self._axes):
            out_axis = own_axis + out.ndim - self.ndim
            own, piece = ranges[axis].clipped(), out._ranges[out_axis]
            extent = dim(out._array, out_axis)
            fault = f"the tile.Sum `{self._name}` cannot broadcast to `{out._name}`: its axis "
            message = f"{fault}{own_axis} has size ", own.size, ", not ", extent
            trace().check(calculate("eq", own.size, extent), message, always=True)
            limit = piece.limit and own.origin(piece.limit)
            ranges[axis] = replace(piece, start=own.origin(piece.start), limit=limit)
        return replace(self, _ranges=tuple(ranges))

    def add(self, t: Operand) -> None:
        """Add to all of a view that has a window or a constant size on each axis."""
        _add(self, self._box(), t)

    def scatter_add(self, indices: Indices, t: Operand, mask: Operand | None = None) -> None:
        """Add `t` to the elements at `indices`, which may repeat. Floats add in any order."""
        places = indexing.Places.of_indices(_Addends(**vars(self)), indices, mask, [t])
        builder().op("scatter_accumulate", places.operands())

    def _update(self, function: Callable[[Any, Any], Any], operand: Any) -> None:
        self.add(self._addend(function, operand))

    def _addend(self, function: Callable[[Any, Any], Any], operand: Any) -> Any:
        """What `+= operand` or `-= operand` adds."""
        if function not in (operator.add, operator.sub):
            self._expect_writable()
        addend = loaded(operand)
        if function is operator.sub:  # In the wide dtype, where -(-128) does not wrap.
            rules.expect_convertible(addend, self.dtype, "add")
            addend = -arithmetic.astype(addend, wide_dtype(self.dtype))
        return addend

    def _strides(self) -> list[Value]:
        """Blocks add to dense copies, so a sum counts as dense whatever its argument is."""
        if self._array.op is not None:
            return super()._strides()
        strides: list[Value] = [Constant(1, i64)] * self._array.rank
        for axis in reversed(range(1, len(strides))):
            strides[axis - 1] = builder().elementwise("mul", strides[axis], dim(self._array, axis))
        return strides

    def _note_read(self) -> NoReturn:
        raise CompileError(
            f"`{self._name}` is a tile.Sum, which has no value until the launch ends; read it in"
            " a later kernel"
        )

    def _expect_writable(self) -> NoReturn:
        raise CompileError(
            f"`{self._name}` is a tile.Sum, which can only be added to; use .add(t),"
            " .partition(shape).add(index, t) or .scatter_add(indices, t)"
        )


class SumElements:
    """`s[indices]`, with every axis of a `tile.Sum` indexed and some by tiles."""

    _as_tile_advice = Sum._as_tile_advice

    def __init__(self, view: Sum, indices: Indices) -> None:
        self._sum, self._indices = view, indices
        self._is_updated = False
        """After `s[indices] += t`, Python assigns this to `s[indices]`."""

    def __repr__(self) -> str:
        return f"elements of `{self._sum._name}`"

    def add(self, t: Operand) -> None:
        """As `scatter_add`, so an index that repeats adds each time."""
        self._sum.scatter_add(self._indices, t)

    def _update(self, function: Callable[[Any, Any], Any], operand: Any) -> None:
        self.add(self._sum._addend(function, operand))
        self._is_updated = True


class SumPartition(Partition):
    """A `tile.Sum` cut into a grid of tiles."""

    _as_tile_advice = "; a tile.Sum cannot be read, so add to it with .add(index, t)"

    def add(self, index: Any, t: Operand) -> None:
        """Add to the tile at `index` in the grid. `t` broadcasts."""
        _add(self._view, self._box(index), t)


class _Addends(Tensor):
    """A sum's view, with the dtype of what is added to it."""

    @property
    def dtype(self) -> DType:
        return wide_dtype(self._array.dtype)


def _add(view: Tensor, box: Box, t: Operand) -> None:
    build, view = builder(), _Addends(**vars(view))
    rules.expect_convertible(t, view._array.dtype, "add")
    if boxes.has_rows(box):
        build.op("scatter_accumulate", indexing.Places.of_box(view, box, None, [t]).operands())
        return
    tile, place = boxes.fitted(view, boxes.shape_of(view, box), t), boxes.access(view, box)
    for gap in tile._gaps:
        if gap.is_edge:
            axis = view._axes[gap.axes[0]]
            place.counts[axis] = build.elementwise("minimum", place.counts[axis], gap.value)
    others = [gap for gap in tile._gaps if not gap.is_edge]
    addend = gaps.filled(tile._value, others, Constant(0, view.dtype))
    build.op("accumulate", [*place.place, addend], **place.attributes)


def begin_sum(name: str, array: Value) -> Sum:
    if array.dtype is boolean:
        raise CompileError(f"`{name}` is a tile.Sum, so it needs numbers, not bool; pass integers")
    builder().op("begin_sum", [array])
    return whole_view(Sum, name, array)
