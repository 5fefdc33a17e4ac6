"""Finds loads that see one array through windows a few elements apart, as a stencil's do."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from ..core import Op
from ..ops.memory import Access
from ..types import Shape
from .offsets import terms_of

FARTHEST_APART = 32
Windows = dict[Op, Shape]
"""Loads, each with the literal part of its origin along each axis of the tile."""


def overlapping_windows(ops: Iterable[Op]) -> list[Windows]:
    """Among the ops of one region. A load that is merely repeated is no such window."""
    alike: dict[Hashable, list[Windows]] = {}
    for op in (op for op in ops if op.kind == "load"):
        access = Access.of(op)
        sums = [terms_of(access.origins[axis]) for axis in access.axes]
        offsets = tuple(terms.pop(None, 0) for terms in sums)
        sides = enumerate(zip(access.origins, access.counts))
        thin = tuple(side for axis, side in sides if axis not in access.axes)
        key = access.array, access.axes, op.result.type, thin, *(frozenset(s.items()) for s in sums)
        groups = alike.setdefault(key, [])
        if group := next((each for each in groups if _overlaps(each, offsets)), None):
            group[op] = offsets
        else:
            groups.append({op: offsets})
    return [each for groups in alike.values() for each in groups if len(set(each.values())) > 1]


def _overlaps(group: Windows, offsets: Shape) -> bool:
    load, first = next(iter(group.items()))
    sides = zip(first, offsets, load.result.shape)
    return all(abs(a - b) < min(size, FARTHEST_APART) for a, b, size in sides)
