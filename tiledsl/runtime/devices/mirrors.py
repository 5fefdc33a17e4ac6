"""Copies of host arrays on a real or simulated GPU, for the length of one launch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

import numpy as np

from ...codegen.access_facts import VECTOR_BYTES
from ..arrays.strided import Strided, may_overlap
from ..launch.arguments import ArrayArgument
from ..launch.array_lists import ListArgument

T = TypeVar("T")
SPARSEST = 4
"""A view is copied with its strides unless it spans this many times its size, and a megabyte."""


class Memory(Protocol):
    address: int

    def write(self, offset: int, data: Any) -> None: ...
    def read(self, offset: int, data: Any) -> None: ...


class Mirror:
    """Holds one view, or some pointers into one stretch of memory, at the same alignment."""

    def __init__(self, arrays: list[ArrayArgument], allocate: Callable[[int, str], Memory]) -> None:
        views = [array.view for array in arrays]
        first, end = views[0].reach
        if end - first > SPARSEST * arrays[0].on_host.nbytes + (1 << 20):
            views = [Strided.dense(0, view.dtype, view.shape) for view in views]
        lowest = min(view.address + view.reach[0] for view in views)
        highest = max(view.address + view.reach[1] for view in views)
        self.arrays, self.start = arrays, lowest % VECTOR_BYTES
        self.data = np.empty(highest - lowest, np.uint8)
        self.staged = [view.over(self.data, view.address - lowest) for view in views]
        for staged, array in zip(self.staged, arrays):
            staged[...] = array.on_host
        self.memory = allocate(self.start + len(self.data), arrays[0].parameter.name)
        self.memory.write(self.start, self.data)
        shift = self.memory.address + self.start - lowest
        self.views = [view._replace(address=view.address + shift) for view in views]

    def copy_back(self) -> None:
        if any(array.is_written for array in self.arrays):
            self.memory.read(self.start, self.data)
        for staged, array in zip(self.staged, self.arrays):
            if array.is_written:
                array.on_host[...] = staged


def connected(items: Iterable[T], meet: Callable[[T, T], bool]) -> list[list[T]]:
    """Groups the items that meet, directly or through others."""
    groups: list[list[T]] = []
    for item in items:
        met = [any(meet(item, other) for other in group) for group in groups]
        joined = [other for group, meets in zip(groups, met) if meets for other in group]
        groups = [group for group, meets in zip(groups, met) if not meets] + [[*joined, item]]
    return groups


def _belong_together(a: ArrayArgument, b: ArrayArgument) -> bool:
    are_pointers = a.parameter.pointee is not None and b.parameter.pointee is not None
    return a.view == b.view or (are_pointers and may_overlap(a.view, b.view))


def mirror_host_arrays(
    arguments: list[Any], allocate: Callable[[int, str], Memory]
) -> list[Mirror]:
    """Replaces each host array among `arguments` by one that has its copy's address."""
    listed = (a.members if isinstance(a, ListArgument) else [a] for a in arguments)
    on_host = [a for each in listed for a in each if isinstance(a, ArrayArgument) and a.gpu is None]
    mirrors = [Mirror(group, allocate) for group in connected(on_host, _belong_together)]
    copies = {id(a): a._replace(view=v) for m in mirrors for a, v in zip(m.arrays, m.views)}
    for place, argument in enumerate(arguments) if copies else ():
        if isinstance(argument, ListArgument):
            arguments[place] = argument.with_members(copies.get(id(m), m) for m in argument.members)
        else:
            arguments[place] = copies.get(id(argument), argument)
    return mirrors
