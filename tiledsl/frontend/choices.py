"""Views, partitions and pointers that come out of a run-time branch or loop.

The IR hands on only tiles and scalars. So each is taken apart into a form, which all the paths
share, and some values, from which it is put together again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from ..errors import Location
from ..ir.core import Constant, Value, number_of
from ..ir.dtypes import DType, i32, i64
from ..ir.ops.arrays import parameters_behind
from ..ir.types import ArrayType, Shape, TileType
from .axis_ranges import ZERO, AxisRange, Rows, Window
from .context import builder
from .pointers import Pointer
from .restriding import ONE, axes_of, restride, stride
from .sums import Sum
from .views import Mut, Out, Partition, Tensor

T = TypeVar("T")
_INDEX, _COUNT = TileType(i64), TileType(i32)
NO_LIMIT = Constant(1 << 62, i64)
RULE = (
    "Views can differ if they have one dtype and rank, and on each axis as many indices if a tile"
    " picks them; partitions need one tile shape too. A tile.Sum cannot change places with another"
    " array, so add to it on each path"
)


def _shared(a: T, b: T) -> T | None:
    return a if a == b else None


def _calculate(kind: str, *operands: Value | int) -> Value:
    return builder().elementwise(kind, *operands)


class _Source(NamedTuple):
    """How an array is made of a parameter: by the op of this kind, or else it is the parameter."""

    kind: str | None
    parameter: Value | None
    """None for the memory at an address."""
    type: Any


class _Place(NamedTuple):
    """Where an array's first element is."""

    source: Value
    """Its number among a form's sources."""
    key: Value
    """An index into a list, or an address."""
    offset: Value


def _sources(array: Value, kind: str | None = None) -> list[_Source]:
    op = array.op
    if op is None or op.kind == "pointer":
        return [_Source(kind, None if op else array, array.type)]
    if op.kind == "item":
        return [_Source(op.kind, op.operands[0], array.type)]
    earlier = op.operands[: 2 if op.kind == "choose" else 1]
    return [s for each in earlier for s in _sources(each, "view" if op.kind == "view" else kind)]


def _place(array: Value, sources: Sequence[_Source], kind: str | None = None) -> _Place:
    op = array.op
    if op is None or op.kind in ("pointer", "item"):
        number = Constant(sources.index(_sources(array, kind)[0]), i64)
        return _Place(number, op.operands[-1] if op else ZERO, ZERO)
    place = _place(op.operands[0], sources, "view" if op.kind == "view" else kind)
    if op.kind == "choose":
        pairs = zip(place, _place(op.operands[1], sources, kind))
        return _Place(*(_calculate("select", op.operands[2], *pair) for pair in pairs))
    offset = op.operands[1]
    if op.kind == "window":
        offset = _calculate("mul", offset, stride(op.operands[0], op["axis"]))
    return place._replace(offset=_calculate("add", place.offset, offset))


def _one_of(arrays: Sequence[Value], number: Value) -> Value:
    chosen = arrays[0]
    for place, array in enumerate(arrays[1:], 1):
        chosen = builder().value(
            "choose", [chosen, array, _calculate("lt", number, place)], array.type
        )
    return chosen


def _array_at(
    sources: Sequence[_Source], place: _Place, extents: list[Value], strides: list[Value]
) -> Value:
    build, arrays = builder(), []
    for number, (kind, parameter, type) in enumerate(sources):
        memory = parameter or build.value("pointer", [place.key], type)
        if kind == "view":  # The `cpu` device checks its bounds, so it is empty unless chosen.
            last = _calculate("select", _calculate("eq", place.source, number), extents[-1], 0)
            operands = [memory, place.offset, *extents[:-1], last, *strides]
            arrays.append(build.value(kind, operands, ArrayType(type.dtype, len(extents))))
        else:
            array = build.value(kind, [memory, place.key], type) if kind else memory
            arrays.append(restride(array, place.offset, extents + strides))
    return _one_of(arrays, place.source)


class _AxisForm(NamedTuple):
    size: int | None
    length: int | None
    has_limit: bool
    rows: int | None
    shifts_at: Location | None

    @staticmethod
    def of(own: AxisRange) -> _AxisForm:
        base, rows = (own.rows.within, own.rows.indices.shape[0]) if own.rows else (own, None)
        return _AxisForm(number_of(own.size), own.length, bool(base.limit), rows, own.shifts_at)

    def meet(self, other: _AxisForm) -> _AxisForm:
        return _AxisForm(
            _shared(self.size, other.size),
            _shared(self.length, other.length),
            self.has_limit or other.has_limit,
            self.rows,
            self.shifts_at or other.shifts_at,
        )

    @property
    def has_window(self) -> bool:
        return self.size is None and self.length is not None

    def types(self) -> list[TileType]:
        rows = [_INDEX, _INDEX, TileType(i64, (self.rows,))] if self.rows else []
        return [_INDEX] * (2 + self.has_limit + 3 * self.has_window) + rows

    def values(self, own: AxisRange) -> list[Value]:
        values = [own.start, own.size]
        if self.has_limit:
            values.append((own.rows.within if own.rows else own).limit or NO_LIMIT)
        if self.has_window:
            within, offset, _ = own.window or Window(own, ZERO, 0)
            values += within.start, within.size, offset
        if own.rows:
            values += own.rows.within.start, own.rows.within.size, own.rows.indices
        return values

    def made_of(self, values: Iterator[Value]) -> AxisRange:
        start, size = next(values), next(values)
        size = size if self.size is None else Constant(self.size, i64)
        own = AxisRange(start, size, next(values) if self.has_limit else None)
        window = [next(values) for _ in range(3 * self.has_window)]
        if self.rows:
            within = AxisRange(next(values), next(values), own.limit)
            own = AxisRange(start, size, rows=Rows(within, next(values)))
        if window and self.length:
            within = replace(own, start=window[0], size=window[1])
            own = replace(own, window=Window(within, window[2], self.length))
        return replace(own, shifts_at=self.shifts_at)


@dataclass(frozen=True)
class ViewForm:
    name: str
    kind: type[Tensor]
    dtype: DType
    axes: tuple[_AxisForm, ...]
    array: tuple[Value, tuple[int, ...]] | None
    """The one array of all the views, and their axes in it. Without that, a new array has those
    axes in order, and then one that stands for all that have been indexed."""
    sources: tuple[_Source, ...]
    piece_of: str | None
    segment: tuple[Value, ...] | None
    tiles: Shape | None
    """Of a partition."""

    @staticmethod
    def of(view: Tensor, tiles: Shape | None) -> ViewForm:
        return ViewForm(
            view._name,
            type(view),
            view.dtype,
            tuple(_AxisForm.of(view._ranges[axis]) for axis in view._axes),
            (view._array, view._axes),
            tuple(dict.fromkeys(_sources(view._array))),
            view._piece_of,
            view._segment if isinstance(view, Out) else None,
            tiles,
        )

    def _fixed(self) -> tuple[object, ...]:
        sum = self.sources if self.kind is Sum else None
        return self.dtype, [axis.rows for axis in self.axes], self.tiles, sum

    def meet(self, other: object) -> ViewForm | None:
        if not isinstance(other, ViewForm) or self._fixed() != other._fixed():
            return None
        kinds = {self.kind, other.kind}
        return replace(
            self,
            kind=self.kind if len(kinds) == 1 else Tensor if Tensor in kinds else Mut,
            axes=tuple(map(_AxisForm.meet, self.axes, other.axes)),
            array=_shared(self.array, other.array),
            sources=tuple(dict.fromkeys(self.sources + other.sources)),
            piece_of=_shared(self.piece_of, other.piece_of),
            segment=_shared(self.segment, other.segment),
        )

    def types(self) -> list[TileType]:
        types, rank = [type for axis in self.axes for type in axis.types()], len(self.axes)
        if self.array:
            return types + [_INDEX, _COUNT] * (self.array[0].rank - rank)
        return [*types, *[_INDEX] * len(_Place._fields), _COUNT, *[_INDEX] * 2 * rank]

    def values(self, leaf: Tensor | Partition) -> list[Value]:
        view = leaf._view if isinstance(leaf, Partition) else leaf
        ranges = (view._ranges[axis] for axis in view._axes)
        values = [value for form, own in zip(self.axes, ranges) for value in form.values(own)]
        if self.array:
            fixed = (own for own in view._ranges if own.fixed_count)
            return values + [v for own in fixed for v in (own.start, own.fixed_count) if v]
        place, axes = _place(view._array, self.sources), axes_of(view)
        offset: Value = place.offset
        count: Value = Constant(1, i32)
        for _, step, own in axes:
            if own.fixed_count:
                offset = _calculate("add", offset, _calculate("mul", own.start, step))
                count = _calculate("minimum", count, own.fixed_count)
        sizes = (size for axis in view._axes for size in axes[axis][:2])
        return [*values, *place._replace(offset=offset), count, *sizes]

    def made_of(self, given: Sequence[Value]) -> Tensor | Partition:
        values = iter(given)
        ranges = [form.made_of(values) for form in self.axes]
        if self.array:
            array, axes = self.array
            by_axis = dict(zip(axes, ranges))
            ranges = [
                by_axis.get(axis) or AxisRange(next(values), ONE, None, next(values))
                for axis in range(array.rank)
            ]
        else:
            place, count = _Place(next(values), next(values), next(values)), next(values)
            sizes = [*values, builder().cast(count, i64), ZERO]
            array = _array_at(self.sources, place, sizes[::2], sizes[1::2])
            axes, ranges = tuple(range(len(ranges))), [*ranges, AxisRange(ZERO, ONE, None, count)]
        view = self.kind(self.name, array, tuple(ranges), axes, self.piece_of)
        view = replace(view, _segment=self.segment or ()) if isinstance(view, Out) else view
        return view if self.tiles is None else view.partition(self.tiles)


@dataclass(frozen=True)
class PointerForm:
    name: str
    parameters: tuple[Value, ...]

    def meet(self, other: object) -> PointerForm | None:
        if (
            not isinstance(other, PointerForm)
            or self.parameters[0].type != other.parameters[0].type
        ):
            return None
        return replace(self, parameters=tuple(dict.fromkeys(self.parameters + other.parameters)))

    def types(self) -> list[TileType]:
        return [_INDEX, _INDEX]

    def values(self, pointer: Pointer[Any]) -> list[Value]:
        sources = [source for each in self.parameters for source in _sources(each)]
        return [_place(pointer._memory, sources).source, pointer._offset]

    def made_of(self, values: Sequence[Value]) -> Pointer[Any]:
        return Pointer(self.name, _one_of(self.parameters, values[0]), values[1])


Form = ViewForm | PointerForm


@dataclass(frozen=True, eq=False, repr=False)
class Blank:
    """Stands for something of this form on a path that never reads it. Its values are zeros."""

    form: Form

    @staticmethod
    def like(form: Form) -> Blank:
        if isinstance(form, ViewForm) and form.array and form.array[0].op:
            form = replace(form, array=None)  # The array may be made on the other path.
        return Blank(form)

    def __repr__(self) -> str:
        return f"`{self.form.name}`"


def form_of(leaf: Any) -> Form | None:
    """None for anything but a view, a partition or a pointer."""
    if isinstance(leaf, Blank):
        return leaf.form
    if isinstance(leaf, Pointer):
        return PointerForm(leaf._name, tuple(parameters_behind(leaf._memory)))
    if isinstance(leaf, Partition):
        return ViewForm.of(leaf._view, leaf._shape)
    return ViewForm.of(leaf, None) if isinstance(leaf, Tensor) else None


def values_of(leaf: Any, form: Form) -> list[Value]:
    if not isinstance(leaf, Blank):
        return form.values(leaf)
    return [builder().broadcast(Constant(0, each.dtype), each.shape) for each in form.types()]
