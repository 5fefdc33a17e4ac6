"""The model of views, and of a launch."""

import dataclasses
import functools
import math
import operator

import numpy as np
from fuzz import model_numpy, model_random  # noqa: F401 - they add functions to `language`
from fuzz.model_indexing import ATOMICS, Indexed
from fuzz.model_numbers import Undefined
from fuzz.model_tiles import Tile, as_tile, language, provides


def looked_up(places, indices):
    """-1 for an index that is outside."""
    is_inside = (indices >= 0) & (indices < len(places))
    return np.append(places, -1)[np.where(is_inside, indices, np.int64(-1)).astype(np.int64)]


def _named(places, positions):
    return looked_up(places, np.array([min(max(p, -1), len(places)) for p in positions], np.int64))


def _clipped(places, item):
    size, step = len(places), item.step or 1
    start, stop = item.start, item.stop
    if step > 0:
        start = start and max(start, start % step)
        return places[start : stop and max(stop, 0) : step]
    if start is not None and start < 0:
        return places[:0]
    return places[start : None if stop is None or stop < 0 else min(stop, size) : step]


@dataclasses.dataclass(frozen=True)
class Axis:
    """The place in the data of each position, with -1 for one that is missing."""

    places: np.ndarray
    window: np.ndarray | None = None
    """The same, for a load or a store of the whole. Rules write only slices that are windows."""

    def sliced(self, item):
        if item == slice(None):
            return self
        named = range(item.start or 0, item.stop or 0, item.step or 1)[: 1 << 16]
        is_window = 0 < len(named) < 1 << 16
        return Axis(_clipped(self.places, item), _named(self.places, named) if is_window else None)

    def picked(self, indices):
        if ((indices.slack > 0) & indices.present).any():
            raise Undefined("indices must be known")
        return Axis(np.where(indices.present, looked_up(self.places, indices.values), -1))


@dataclasses.dataclass
class View(Indexed):
    data: np.ndarray
    slack: np.ndarray
    axes: tuple = None
    """By default, all of the data."""
    is_inside: bool = True
    """False once an index has fallen outside."""
    origin: tuple = ()
    array_shape: tuple = ()
    segment: int = 0
    segment_range: tuple = ()

    def __post_init__(self):
        if self.axes is None:
            self.axes = tuple(Axis(np.arange(size)) for size in self.data.shape)
        self.shape = tuple(len(axis.places) for axis in self.axes)
        self.dtype, self.size = self.data.dtype, math.prod(self.shape)

    def moved(self, move, axes):
        return View(move(self.data), move(self.slack), axes and tuple(axes), self.is_inside)

    def along(self, axes):
        return View(self.data, self.slack, tuple(axes), self.is_inside)

    def locate(self, axis, indices):
        return looked_up(self.axes[axis].places, indices)

    @property
    def T(self):
        return self.permute(range(len(self.shape))[::-1])

    def permute(self, axes):
        return self.moved(lambda array: array.transpose(axes), tuple(self.axes[n] for n in axes))

    transpose = permute

    def plain(self):
        """The same view, as all of its data. Its places must be evenly spaced, and all present."""

        def as_slice(places):
            step = places[1] - places[0] if len(places) > 1 else 1
            stop = places[-1] + step if len(places) else 0
            return slice(places[0] if len(places) else 0, stop if stop >= 0 else None, step)

        key = (*(as_slice(axis.places) for axis in self.axes), ...)
        return self.moved(lambda array: array[key], None)

    def reshape(self, shape):
        view = self.plain().moved(lambda array: array.reshape(shape), None)
        if not np.shares_memory(view.data, self.data):
            raise Undefined("a view cannot be a copy")
        return view

    def without(self, axis, place):
        view, before = self, (slice(None),) * axis
        if place < 0:
            shape = (*self.data.shape[:axis], 1, *self.data.shape[axis + 1 :])
            view, place = View(np.zeros(shape, self.dtype), np.zeros(shape), self.axes, False), 0
        return view.moved(
            lambda a: a[(*before, place, ...)], self.axes[:axis] + self.axes[axis + 1 :]
        )

    def with_unit(self, axis):
        axes = (*self.axes[:axis], Axis(np.arange(1)), *self.axes[axis:])
        return self.moved(lambda array: np.expand_dims(array, axis), axes)

    def narrowed(self, key):
        """Rules never part a tile of indices from a scalar index, which would move its axis."""
        view, axis = self, 0
        for item in () if key is ... else key if isinstance(key, tuple) else (key,):
            if item is None:
                view = view.with_unit(axis)
            elif isinstance(item, slice | Tile):
                own = view.axes[axis]
                own = own.sliced(item) if isinstance(item, slice) else own.picked(item)
                view = view.along((*view.axes[:axis], own, *view.axes[axis + 1 :]))
            else:
                view, axis = view.without(axis, *_named(view.axes[axis].places, [item])), axis - 1
            axis += 1
        return view

    def names_elements(self, key):
        items = key if isinstance(key, tuple) else (key,)
        is_full = len(items) == len(self.shape) and all(isinstance(i, Tile | int) for i in items)
        return items if is_full and any(isinstance(i, Tile) and i.shape for i in items) else None

    def __getitem__(self, key):
        if indices := self.names_elements(key):
            return self.gather(indices)
        view = self.narrowed(key)
        if view.shape:
            return view
        if self.dtype.kind not in "iu" or self.dtype == np.uint64:
            return view.load()
        if view.slack.any():
            raise Undefined("a Python number must be known")
        return int(view.load().values)

    def __setitem__(self, key, value):
        if indices := self.names_elements(key):
            self.scatter(indices, value)
        elif value is not _UPDATED:
            self.narrowed(key).store(value.load() if isinstance(value, View) else value)

    def _updated(self, function, t):
        self.store(function(self.load(), t))
        return _UPDATED

    __isub__ = functools.partialmethod(_updated, operator.sub)
    __imul__ = functools.partialmethod(_updated, operator.mul)

    def __sub__(self, t):
        return self.load() - t

    def __add__(self, elements):
        """A pointer is a view of one axis."""
        return self[elements:]

    def part(self, origin, sizes):
        axes = zip(self.axes, origin, sizes)
        return self.along(Axis(_named(own.places, range(o, o + n))) for own, o, n in axes)

    def piece(self, index, shape):
        """A size of None takes the whole axis."""
        sizes = tuple(whole if size is None else size for size, whole in zip(shape, self.shape))
        origin = tuple(i * size for i, size in zip(index, sizes))
        return dataclasses.replace(self.part(origin, sizes), origin=origin, array_shape=self.shape)

    def partition(self, shape):
        return Partition(self, shape)

    def view_like(self, out):
        axes = zip(self.axes, out.axes[len(out.shape) - len(self.shape) :])
        return self.along(
            Axis(looked_up(own.places, np.minimum(piece.places, 0) if size == 1 else piece.places))
            for size, (own, piece) in zip(self.shape, axes)
        )

    def load_like(self, out, pad=None):
        return self.view_like(out).load(pad)

    def whole(self):
        """A view of the one tile, and the indices of all of it. An axis of size 1 has no gap."""
        view = self.along(Axis(a.places if a.window is None else a.window) for a in self.axes)
        for axis, own in enumerate(view.axes):
            if len(own.places) == 1:
                view = view.without(axis, own.places[0]).with_unit(axis)
        return view, tuple(map(Tile, np.indices(view.shape, sparse=True)))

    def load(self, pad=None):
        if not self.shape:
            return self.with_unit(0).load(pad)[0]
        view, indices = self.whole()
        return view.gather(indices, pad=pad)

    def store(self, t):
        view, indices = (self if self.shape else self.with_unit(0)).whole()
        view.scatter(indices, as_tile(t, self.dtype).broadcast(view.shape))

    def _atomic(self, operation, *arguments, mask=None):
        if isinstance(arguments[0], tuple):
            return super()._atomic(operation, *arguments, mask=mask)
        view, indices = self.whole()
        return view._atomic(operation, indices, *arguments, mask=mask)


_UPDATED = object()
"""What `v[key] -= t` assigns, once the view has been written."""


@dataclasses.dataclass
class Partition:
    view: View
    shape: tuple

    @property
    def count(self):
        return tuple(-(-extent // size) for extent, size in zip(self.view.shape, self.shape))

    def load(self, index, pad=None):
        return self.view.piece(index, self.shape).load(pad)

    def store(self, index, t):
        self.view.piece(index, self.shape).store(t)

    def _atomic(self, operation, index, *values, mask=None):
        return self.view.piece(index, self.shape)._atomic(operation, *values, mask=mask)


for _name in ATOMICS:
    for _kind in (View, Partition):
        setattr(_kind, f"atomic_{_name}", functools.partialmethod(_kind._atomic, _name))


class ViewList(list):
    def __getitem__(self, index):
        if -len(self) <= index < len(self):
            return super().__getitem__(index)
        empty = np.zeros((0,) * len(self[0].shape), self[0].dtype)
        return View(empty, np.zeros(empty.shape), is_inside=False)


@provides("view")
def view(pointer, shape, strides=None, dtype=None):
    """An address, like a pointer, is a view of one axis."""

    def strided(row):
        in_bytes = strides and [stride * row.itemsize for stride in strides]
        return np.ndarray(shape, row.dtype, row.view(np.uint8), 0, in_bytes)

    return pointer.plain().moved(strided, None)


def enter_block(block, grid, precise):
    language.precise = precise
    language.block_id = lambda axis: (*block, *[0] * 8)[axis]
    language.num_blocks = lambda axis: (*grid, *[1] * 8)[axis]


def block_view(data, slack, piece, block, ragged=None):
    view, block = View(data, slack), (*block, *[0] * len(piece or ()))
    if piece is None or ragged is None:
        return view if piece is None else view.piece(block, piece)
    segment, start, stop, number = ragged.pieces()[block[0]]
    part = view[start:stop].piece((number, *block[1:]), piece)
    part.origin, part.array_shape = (start + part.origin[0], *part.origin[1:]), data.shape
    part.segment, part.segment_range = segment, (start, stop)
    return part
