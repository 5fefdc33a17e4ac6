"""Arithmetic on strided views, wherever their memory lives."""

from __future__ import annotations

import math
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir.analysis.symbols import Symbol, concrete, index, maximum, remembered
from ...ir.dtypes import DType
from ...ir.types import Shape, dense_strides

_ANYWHERE = 1 << 62


class Strided(NamedTuple):
    """Strides count elements, and are 0 on axes of extent 1."""

    address: int
    dtype: DType
    shape: Shape
    strides: Shape

    @staticmethod
    def dense(address: int, dtype: DType, shape: Shape) -> Strided:
        return Strided(address, dtype, shape, _dense(shape))

    @property
    def reach(self) -> tuple[int, int]:
        """The first byte and the one after the last, counted from `address`."""
        return _reach(self.shape, self.strides, self.dtype.itemsize)

    @property
    def is_dense(self) -> bool:
        return 0 in self.shape or self.strides == _dense(self.shape)

    def indexed(self, key: Any) -> Strided:
        """As NumPy's basic indexing, which costs several times as much."""
        items = list(key) if isinstance(key, tuple) else [key]
        gaps = [place for place, item in enumerate(items) if item is ...]
        spare = len(self.shape) - sum([item is not None for item in items]) + len(gaps)
        if spare < 0 or len(gaps) > 1:
            raise IndexError(f"too many indices for an array of shape {self.shape}")
        place = gaps[0] if gaps else len(items)
        items[place : place + 1] = [slice(None)] * spare
        axes, offset, shape, strides = zip(self.shape, self.strides), 0, [], []
        for item in items:
            extent, stride = (1, 0) if item is None else next(axes)
            if item is None or type(item) is slice:
                start, count, step = _sliced(extent, item or slice(None))
                offset += start * stride
                shape.append(count)
                strides.append(0 if count == 1 else step * stride)
            elif type(item) not in (int, Symbol) and not isinstance(item, np.integer):
                raise IndexError("a tile.Array takes only integers, slices, ... and None")
            elif -extent <= item < extent:
                offset += (index(item) + extent * int(item < 0)) * stride
            else:
                raise IndexError(f"index {item} is outside an axis of size {extent}")
        address = self.address + (0 if 0 in shape else offset * self.dtype.itemsize)
        return Strided(address, self.dtype, tuple(shape), tuple(strides))

    def permuted(self, axes: Sequence[int]) -> Strided:
        order = _order(len(self.shape), tuple(axes))
        shape, strides = (tuple([sizes[axis] for axis in order]) for sizes in self[2:])
        return Strided(self.address, self.dtype, shape, strides)

    def reshaped(self, shape: Sequence[int]) -> Strided:
        """Of a dense view. One size may be -1."""
        return Strided.dense(self.address, self.dtype, _reshaped(self.shape, tuple(shape)))

    def over(self, data: Any, first: int) -> Any:
        """A NumPy view of this geometry on the bytes `data`, with element 0 at byte `first`."""
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype.numpy, data, first, strides)

    def phantom(self, owner: Any = None, is_writable: bool = False) -> Any:
        """A NumPy array of unsigned integers at this address, which keeps `owner` alive.

        Unless the memory is the host's, its elements must never be read.
        """
        size = self.dtype.itemsize
        interface = {
            "version": 3,
            "data": (self.address or size, not is_writable),
            "typestr": f"<u{size}",
            "shape": self.shape,
            "strides": tuple(stride * size for stride in self.strides),
        }
        return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner))


@remembered
def normalised(shape: Shape, strides: Shape) -> Shape:
    return tuple(0 if extent == 1 else stride for extent, stride in zip(shape, strides))


@remembered
def _dense(shape: Shape) -> Shape:
    return normalised(shape, dense_strides(shape))


def _sliced(extent: int, item: slice) -> tuple[int, int, int]:
    """The start, the count and the step. `range` would do, but it pins symbols."""
    if not (step := 1 if item.step is None else index(item.step)):
        raise ValueError("slice step cannot be zero")
    ends = (0, extent) if step > 0 else (extent - 1, -1)

    def clipped(given: Any, default: int) -> int:
        if given is None:
            return default
        place: int = index(given)
        return max(place + extent, min(ends)) if place < 0 else min(place, max(ends))

    start, stop = map(clipped, (item.start, item.stop), ends)
    return start, max(-((start - stop) // step), 0), step


@remembered
def _order(rank: int, axes: Shape) -> Shape:
    return np.empty(range(rank)).transpose(axes).shape  # NumPy checks the axes.


@remembered
def _reshaped(shape: Shape, wanted: Shape) -> Shape:
    sizes, count = tuple(map(index, wanted)), math.prod(shape)
    known = [size for size in sizes if size >= 0]
    if len(known) == len(sizes) - 1 and all(known):
        sizes = tuple(count // math.prod(known) if size < 0 else size for size in sizes)
    if any(size < 0 for size in sizes) or math.prod(sizes) != count:
        raise ValueError(f"cannot reshape array of size {count} into shape {wanted}")
    return sizes


@remembered
def _reach(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    if 0 in shape:
        return 0, 0
    ends = [(extent - 1) * stride * itemsize for extent, stride in zip(shape, strides)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + itemsize


def may_overlap(a: Strided, b: Strided) -> bool:
    """Exact, unless the strides are so tangled that the answer would take too long."""
    if 0 in a.shape or 0 in b.shape:
        return False
    (a_first, a_end), (b_first, b_end), distance = a.reach, b.reach, b.address - a.address
    if maximum(distance + b_first - a_end, a_first - distance - b_end) >= 0:
        return False
    if not distance:
        return True
    if any(_interleave(a, b, abs(stride) * a.dtype.itemsize) for stride in a.strides if stride):
        return False
    a, b = concrete((a._replace(address=_ANYWHERE), b._replace(address=_ANYWHERE + distance)))
    try:
        return bool(np.shares_memory(a.phantom(), b.phantom(), max_work=100_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _interleave(a: Strided, b: Strided, pitch: int) -> bool:
    """Whether each keeps to its own part of every `pitch` bytes, as two halves of rows do."""

    def within(view: Strided) -> tuple[int, int]:
        size = view.dtype.itemsize
        strides = tuple(0 if each * size % pitch == 0 else each for each in view.strides)
        first, end = _reach(view.shape, strides, size)
        return view.address + first, end - first

    (a_start, a_length), (b_start, b_length) = within(a), within(b)
    return a_length <= (b_start - a_start) % pitch <= pitch - b_length


@remembered
def may_repeat(shape: Shape, strides: Shape) -> bool:
    """Whether two positions of a view may be one element."""
    covered = 0
    for stride, extent in sorted((abs(s), n) for s, n in zip(strides, shape) if n > 1):
        if stride <= covered and 0 not in shape:
            if math.prod(shape) > 1 << 20:
                return True
            shape, strides = concrete((shape, strides))
            offsets = sum(np.ix_(*(np.arange(n) * s for s, n in zip(strides, shape))))
            return len(np.unique(offsets)) < math.prod(shape)
        covered += stride * (extent - 1)
    return False
