"""Proves which additions to a sum, or loads, go to different places. The others may meet."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..core import Constant, Kernel, Op, Region, Value, number_of
from ..dtypes import i64
from ..ops.control import Loop
from ..ops.memory import Access, accessed_tile
from ..verifier import is_launch_constant

Cover = tuple[tuple[int | None, int], ...]
"""For each axis of a sum: the grid's axis that steps along it, if one does, and the tile's size."""
_MAX_DEPTH = 10


class Nesting:
    """Where each op and value of a kernel lies."""

    def __init__(self, kernel: Kernel) -> None:
        self.around: dict[Op, tuple[Op, ...]] = {}
        """The loops and branches that hold an op, from the outermost."""
        self.regions: dict[Op, Region] = {}
        self._depths: dict[Value, int] = {}
        self._survey(kernel.body, ())

    def _survey(self, region: Region, around: tuple[Op, ...]) -> None:
        self._depths.update(dict.fromkeys(region.arguments, len(around)))
        for op in region.ops:
            self.around[op], self.regions[op] = around, region
            self._depths.update(dict.fromkeys(op.results, len(around)))
            for inner in op.regions:
                self._survey(inner, (*around, op))

    def depth(self, *values: Value) -> int:
        """How many regions lie around the innermost definition of any of `values`."""
        return max((self._depths.get(value, 0) for value in values), default=0)


class _Span(NamedTuple):
    """`size` positions, which start at `offset` plus each of `terms` times its factor."""

    terms: dict[Value, int]
    offset: int
    size: int


def terms_of(value: Value, depth: int = _MAX_DEPTH) -> Counter[Value | None]:
    """An integer as a sum of multiples, with None for 1. Narrow arithmetic may wrap, so is kept."""
    if isinstance(value, Constant):
        return Counter({None: value.number})
    op = value.made_by("add", "sub", "mul", "tile_start")
    if op is None or value.dtype is not i64 or not depth:
        return Counter({value: 1})
    first, last = op.operands[0], op.operands[-1]
    if op.kind in ("add", "sub"):
        terms = terms_of(first, depth - 1)
        (terms.update if op.kind == "add" else terms.subtract)(terms_of(last, depth - 1))
        return terms
    other, known = (last, first) if isinstance(first, Constant) else (first, last)
    factor = op["size"] if op.kind == "tile_start" else number_of(known)
    if factor is None or abs(factor) >> 31:
        return Counter({value: 1})
    return Counter({term: n * factor for term, n in terms_of(other, depth - 1).items()})


def _spans(add: Op) -> list[_Span]:
    """Along each axis of the array. They are of the whole tile, whatever its counts."""
    access, spans = Access.of(add), []
    for origin, size in zip(access.origins, access.box(accessed_tile(add).shape)):
        terms = terms_of(origin)
        variable = {term: n for term, n in terms.items() if term is not None and n}
        spans.append(_Span(variable, terms[None], size))
    return spans


def is_restrided(adds: Sequence[Op]) -> bool:
    """Whether some go through a view with other strides, which only a dense copy can take."""
    return any(add.operands[0].op is not None for add in adds)


def _are_comparable(adds: Sequence[Op], is_steady: Callable[[Value], bool]) -> bool:
    """Origins tell elements apart only within one array."""
    array, *others = {add.operands[0] for add in adds}
    return not others and is_steady(array)


def _separates(
    index: Value, step: int, adds: Sequence[Op], is_steady: Callable[[Value], bool]
) -> bool:
    """Whether `adds` keep apart for values of `index` that differ by `step` or more."""
    for spans in zip(*map(_spans, adds)) if _are_comparable(adds, is_steady) else ():
        terms = spans[0].terms
        reach = max(s.offset + s.size for s in spans) - min(s.offset for s in spans)
        if (
            reach <= abs(terms.get(index, 0) * step)
            and all(span.terms == terms for span in spans)
            and all(term is index or is_steady(term) for term in terms)
        ):
            return True
    return False


def shared_axes(kernel: Kernel, adds: Sequence[Op]) -> tuple[int, ...]:
    """The grid's axes along which two blocks may add to one place."""
    (blocks,) = kernel.find("blocks")
    return tuple(
        axis
        for axis, index in enumerate(blocks.results)
        if adds and not _separates(index, 1, adds, lambda v: is_launch_constant(kernel.body, [v]))
    )


def adds_once(nesting: Nesting, adds: Sequence[Op]) -> bool:
    """Whether one block never adds to an element twice."""
    inside: dict[Op, list[Op]] = {}
    for add in adds:
        for loop in (op for op in nesting.around[add] if op.kind == "for"):
            inside.setdefault(loop, []).append(add)

    def trips_keep_apart(op: Op) -> bool:
        loop, depth = Loop.of(op), len(nesting.around[op])
        step = number_of(loop.step) or 1
        return _separates(loop.counter, step, inside[op], lambda v: nesting.depth(v) <= depth)

    def never_meet(first: list[_Span], second: list[_Span]) -> bool:
        # Values that both use are from loops around both, whose trips keep apart.
        return any(
            a.terms == b.terms and not -b.size < b.offset - a.offset < a.size
            for a, b in zip(first, second)
        )

    if len({add.operands[0] for add in adds}) > 1:
        return False
    pairs = itertools.combinations(map(_spans, adds), 2)
    return all(map(trips_keep_apart, inside)) and all(never_meet(*pair) for pair in pairs)


def cover(nesting: Nesting, adds: Sequence[Op], grid_axes: Mapping[Value, int]) -> Cover | None:
    """How the tiles of a sum's one addition fill it, if every block makes that addition.

    `grid_axes` has the axis of each block id, which may be the counter of a loop.
    """
    if len(adds) != 1 or is_restrided(adds):
        return None
    if any(
        op.kind != "for" or Loop.of(op).counter not in grid_axes for op in nesting.around[adds[0]]
    ):
        return None
    unused, found = dict(grid_axes), list[tuple[int | None, int]]()
    for terms, offset, size in _spans(adds[0]):
        index = next((index for index in unused if terms == {index: size}), None)
        if offset or (terms and index is None):
            return None
        found.append((None if index is None else unused.pop(index), size))
    return tuple(found)
