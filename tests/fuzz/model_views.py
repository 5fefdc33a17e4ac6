"""The model of views, and of a launch."""

import dataclasses

import numpy as np
from fuzz import model_numpy, model_random  # noqa: F401 - they add functions to `language`
from fuzz.model_indexing import Indexed
from fuzz.model_numbers import Undefined
from fuzz.model_tiles import Tile, as_tile, language, provides


@dataclasses.dataclass
class View(Indexed):
    """`data` is the part of the view that lies in the array, and `shape` may hang over it."""

    data: np.ndarray
    slack: np.ndarray
    shape: tuple
    is_inside: bool = True
    """False once an index has fallen outside."""
    origin: tuple = ()
    array_shape: tuple = ()
    segment: int = 0
    segment_range: tuple = ()

    @property
    def dtype(self):
        return self.data.dtype

    @property
    def T(self):
        return self.permute(range(len(self.shape))[::-1])

    def permute(self, axes):
        shape = tuple(self.shape[axis] for axis in axes)
        return View(self.data.transpose(axes), self.slack.transpose(axes), shape, self.is_inside)

    def narrowed(self, key):
        items = key if isinstance(key, tuple) else (key,)
        data, slack, shape, is_inside = self.data, self.slack, [], self.is_inside
        for item, size in zip((*items, *[slice(None)] * len(self.shape)), self.shape):
            before = (slice(None),) * len(shape)
            if isinstance(item, slice):
                item = slice(*(b if b is None else max(b, 0) for b in (item.start, item.stop)))
                shape.append(len(range(size)[item]))
            elif not 0 <= item < data.shape[len(shape)]:
                stand_in = (*data.shape[: len(shape)], 1, *data.shape[len(shape) + 1 :])
                data, slack = np.zeros(stand_in, data.dtype), np.zeros(stand_in)
                item, is_inside = 0, False
            data, slack = data[(*before, item, ...)], slack[(*before, item, ...)]
        return View(data, slack, tuple(shape), is_inside)

    def __getitem__(self, key):
        view = self.narrowed(key)
        if view.shape:
            return view
        if self.dtype.kind not in "iu" or self.dtype == np.uint64:
            return view.load()
        if view.slack.any():
            raise Undefined("a Python number must be known")
        return int(view.load().values)

    def __setitem__(self, key, value):
        self.narrowed(key).store(value)

    def piece(self, index, shape):
        """A size of None takes the whole axis."""
        sizes = tuple(whole if size is None else size for size, whole in zip(shape, self.shape))
        origin = tuple(i * size for i, size in zip(index, sizes))
        key = (*(slice(max(o, 0), max(o + size, 0)) for o, size in zip(origin, sizes)), ...)
        return View(self.data[key], self.slack[key], sizes, self.is_inside, origin, self.shape)

    def partition(self, shape):
        return Partition(self, shape)

    def view_like(self, out):
        skipped = len(out.shape) - len(self.shape)
        whole = out.array_shape[skipped:]
        data, slack = np.broadcast_to(self.data, whole), np.broadcast_to(self.slack, whole)
        key = (*(slice(o, o + n) for o, n in zip(out.origin, out.data.shape)), ...)[skipped:]
        return View(data[key], slack[key], out.shape[skipped:], self.is_inside)

    def load_like(self, out, pad=None):
        return self.view_like(out).load(pad)

    def __add__(self, elements):
        """A pointer is a view of one axis."""
        return self[elements:]

    def _corner(self):
        return (*map(slice, self.data.shape), ...)

    def load(self, pad=None):
        values = np.array(language.full(self.shape, pad or 0, self.dtype).values)
        slack = np.zeros(self.shape)
        if self.is_inside:
            values[self._corner()], slack[self._corner()] = self.data, self.slack
        positions = np.indices(self.shape, sparse=True)
        long_axes = [axis for axis, size in enumerate(self.shape) if size > 1 and pad is None]
        return Tile(values, [([a], positions[a] < self.data.shape[a]) for a in long_axes], slack)

    def store(self, t):
        t, corner = as_tile(t, self.dtype).broadcast(self.shape), self._corner()
        written = np.asarray(t.present)[corner] & self.is_inside
        np.copyto(self.data, t.values[corner], where=written)
        np.copyto(self.slack, t.slack[corner], where=written)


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


class ViewList(list):
    def __getitem__(self, index):
        if -len(self) <= index < len(self):
            return super().__getitem__(index)
        empty = np.zeros((0,) * len(self[0].shape), self[0].dtype)
        return View(empty, np.zeros(empty.shape), empty.shape, is_inside=False)


@provides("view")
def view(pointer, shape, strides=None):
    def strided(row):
        in_bytes = strides and [stride * row.itemsize for stride in strides]
        return np.ndarray(shape, row.dtype, row.view(np.uint8), 0, in_bytes)

    return View(strided(pointer.data), strided(pointer.slack), shape)


def enter_block(block, grid, precise):
    language.precise = precise
    language.block_id = lambda axis: (*block, *[0] * 8)[axis]
    language.num_blocks = lambda axis: (*grid, *[1] * 8)[axis]


def block_view(data, slack, piece, block, ragged=None):
    view, block = View(data, slack, data.shape), (*block, *[0] * len(piece or ()))
    if piece is None or ragged is None:
        return view if piece is None else view.piece(block, piece)
    segment, start, stop, number = ragged.pieces()[block[0]]
    part = view[start:stop].piece((number, *block[1:]), piece)
    part.origin, part.array_shape = (start + part.origin[0], *part.origin[1:]), data.shape
    part.segment, part.segment_range = segment, (start, stop)
    return part
