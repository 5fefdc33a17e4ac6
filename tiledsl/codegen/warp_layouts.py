"""Layouts that give each warp the same elements, and so differ only within warps."""

from __future__ import annotations

import math

from ..ir.types import Digit, Layout, Shape
from . import layouts
from .access_facts import LINE_BYTES, VECTOR_BYTES
from .targets import WARP


def lanes_of(source: Layout) -> list[Digit]:
    return [digit for place, digit in layouts.lanes_and_warps(source.threads) if place < WARP]


def _warps(source: Layout) -> list[Digit]:
    return [digit for place, digit in layouts.lanes_and_warps(source.threads) if place >= WARP]


def _nests(source: Layout) -> bool:
    """Whether the digits of each axis count its positions once each."""
    reach: dict[int, int] = {}
    for size, axis, stride in sorted(source.threads + source.registers, key=lambda d: d.stride):
        if axis is not None:
            if stride != reach.get(axis, 1):
                return False
            reach[axis] = stride * size
    return True


def stays_in_warps(source: Layout, result: Layout, rank: int) -> bool:
    """Whether a block has several warps, each with its own part, which is the same in both."""
    warps = _warps(source)
    if not warps or warps != _warps(result) or any(digit.axis is None for digit in warps):
        return False
    are_as_large = all(source.extent(axis) == result.extent(axis) for axis in range(rank))
    return are_as_large and _nests(source) and _nests(result)


def of_one_warp(source: Layout, rank: int) -> tuple[Layout, Shape]:
    """A warp's part as a tile of its own, padding and all."""
    warps = _warps(source)

    def closed_up(digit: Digit) -> Digit:
        between = (w.size for w in warps if w.axis == digit.axis and w.stride < digit.stride)
        return digit._replace(stride=digit.stride // math.prod(between))

    part = layouts.layout(map(closed_up, lanes_of(source)), map(closed_up, source.registers))
    return part, tuple(map(part.extent, range(rank)))


def in_lines(source: Layout, axis: int, vector: int) -> Layout | None:
    """Each warp keeps its part, and its lanes take whole cache lines along `axis`, in vectors."""
    if not _nests(source) or layouts.is_replicated(source):
        return None
    lanes = LINE_BYTES // VECTOR_BYTES
    own = sorted((*lanes_of(source), *source.registers), key=lambda d: (d.axis != axis, d[1:]))

    def take(count: int, is_along: bool) -> list[Digit]:
        taken = []
        for place, digit in enumerate(own):
            if (digit.axis == axis) == is_along:
                size = math.gcd(digit.size, count)
                taken.append(digit._replace(size=size))
                own[place] = Digit(digit.size // size, digit.axis, digit.stride * size)
                count //= size
        return taken

    run, along, across = take(vector, True), take(lanes, True), take(WARP // lanes, False)
    is_unbroken = layouts.run_length(layouts.layout([], run + along), axis) == vector * lanes
    if not is_unbroken or math.prod(digit.size for digit in along + across) != WARP:
        return None
    return layouts.layout([*along, *across, *_warps(source)], [*run, *own])
