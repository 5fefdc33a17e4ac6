"""The types of IR values."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from .dtypes import DType

Shape = tuple[int, ...]


class Digit(NamedTuple):
    """One digit of a thread or register number: each unit moves `stride` along `axis`.

    A digit with no axis replicates the tile.
    """

    size: int
    axis: int | None
    stride: int


@dataclass(frozen=True, slots=True)
class Layout:
    """Which register of which thread holds each element. Digits come least significant first.

    The digits of an axis may reach past the tile's size. Those positions hold garbage.
    """

    threads: tuple[Digit, ...]
    registers: tuple[Digit, ...]

    @property
    def register_count(self) -> int:
        return math.prod(digit.size for digit in self.registers)

    def extent(self, axis: int) -> int:
        """How far the layout reaches along `axis`, padding included."""
        return math.prod(d.size for d in self.threads + self.registers if d.axis == axis)


@dataclass(frozen=True, slots=True)
class TileType:
    """An immutable array of constant shape. A scalar has shape `()`, and never a layout."""

    dtype: DType
    shape: Shape = ()
    layout: Layout | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, slots=True)
class ArrayType:
    """Strided global memory, whose extents are known at run time."""

    dtype: DType
    rank: int


@dataclass(frozen=True, slots=True)
class SharedType:
    """A matrix in shared memory, in the form that TMA, wgmma and ldmatrix agree on.

    Its columns are cut into slabs `swizzle` bytes wide. A slab holds its rows one after
    another, with the 16-byte pieces of a row permuted so that columns miss each other's banks.
    A vector is one row with a `swizzle` of 16, which permutes nothing.
    """

    dtype: DType
    shape: Shape
    swizzle: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class TensorType:
    """A matrix in tensor memory. Threads load and store it in `layout`, which decides its place."""

    dtype: DType
    shape: Shape
    layout: Layout


@dataclass(frozen=True, slots=True)
class RingType:
    """The full and empty barriers through which a producer hands slots to its consumers."""

    slots: int


Type = TileType | ArrayType | SharedType | TensorType | RingType


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def dense_strides(shape: Shape, fastest: int | None = None) -> Shape:
    """Row-major strides, except that the `fastest` axis comes last."""
    order = sorted(range(len(shape)), key=lambda axis: (axis != fastest, -axis))
    return tuple(
        math.prod(shape[a] for a in order[: order.index(axis)]) for axis in range(len(shape))
    )


def without_units(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def unit_reshape_axes(source: Shape, result: Shape) -> dict[int, int] | None:
    """Where each long axis goes in a reshape that only adds and drops 1s; else None."""
    if without_units(source) != without_units(result):
        return None
    before, after = ([a for a, size in enumerate(s) if size != 1] for s in (source, result))
    return dict(zip(before, after))


def regrouping(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The smallest runs of long axes, before and after a reshape, that hold the same elements."""
    before, after = ([axis for axis, size in enumerate(s) if size > 1] for s in (old, new))
    groups = []
    while before:
        left, right = [before.pop(0)], [after.pop(0)]
        while excess := math.prod(old[a] for a in left) - math.prod(new[a] for a in right):
            if excess > 0:
                right.append(after.pop(0))
            else:
                left.append(before.pop(0))
        groups.append((left, right))
    return groups
