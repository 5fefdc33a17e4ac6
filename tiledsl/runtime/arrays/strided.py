"""Arithmetic on strided views, wherever their memory lives."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir.dtypes import DType
from ...ir.types import Shape, dense_strides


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
                kept = range(extent)[item or slice(None)]
                offset += kept.start * stride
                shape.append(len(kept))
                strides.append(0 if len(kept) == 1 else kept.step * stride)
            elif type(item) is not int and not isinstance(item, np.integer):
                raise IndexError("a tile.Array takes only integers, slices, ... and None")
            elif -extent <= item < extent:
                offset += int(item) % extent * stride
            else:
                raise IndexError(f"index {item} is outside an axis of size {extent}")
        address = self.address + (0 if 0 in shape else offset * self.dtype.itemsize)
        return Strided(address, self.dtype, tuple(shape), tuple(strides))

    def permuted(self, axes: Sequence[int]) -> Strided:
        shape, strides = _permuted(self.shape, self.strides, tuple(axes))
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


@functools.lru_cache(maxsize=4096)
def normalised(shape: Shape, strides: Shape) -> Shape:
    return tuple(0 if extent == 1 else stride for extent, stride in zip(shape, strides))


@functools.lru_cache(maxsize=4096)
def _dense(shape: Shape) -> Shape:
    return normalised(shape, dense_strides(shape))


@functools.lru_cache(maxsize=4096)
def _permuted(shape: Shape, strides: Shape, axes: Shape) -> tuple[Shape, Shape]:
    permuted = np.broadcast_to(False, shape).transpose(axes).shape  # NumPy checks the axes.
    return permuted, tuple(strides[axis] for axis in axes)


@functools.lru_cache(maxsize=4096)
def _reshaped(shape: Shape, wanted: Shape) -> Shape:
    return np.broadcast_to(False, shape).reshape(wanted).shape


@functools.lru_cache(maxsize=4096)
def _reach(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    if 0 in shape:
        return 0, 0
    ends = [(extent - 1) * stride * itemsize for extent, stride in zip(shape, strides)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + itemsize


def may_overlap(a: Strided, b: Strided) -> bool:
    """Exact, unless the strides are so tangled that the answer would take too long."""
    (a_first, a_end), (b_first, b_end) = a.reach, b.reach
    if a.address + a_end <= b.address + b_first or b.address + b_end <= a.address + a_first:
        return False
    try:
        return bool(np.shares_memory(a.phantom(), b.phantom(), max_work=100_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


@functools.lru_cache(maxsize=4096)
def may_repeat(shape: Shape, strides: Shape) -> bool:
    """Whether two positions of a view may be one element."""
    covered = 0
    for stride, extent in sorted((abs(s), n) for s, n in zip(strides, shape) if n > 1):
        if stride <= covered and 0 not in shape:
            if math.prod(shape) > 1 << 20:
                return True
            offsets = sum(np.ix_(*(np.arange(n) * s for s, n in zip(strides, shape))))
            return len(np.unique(offsets)) < math.prod(shape)
        covered += stride * (extent - 1)
    return False
