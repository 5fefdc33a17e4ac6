"""The edge rule: which positions of a tile are missing.

A traced tile carries a list of conditions, each true where the tile is present. They become
selects and store bounds only where a value is combined or written, so the IR has only full tiles.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..errors import Location
from ..ir.core import Constant, Value
from ..ir.dtypes import boolean, i32
from ..ir.types import Shape, TileType, regrouping
from .context import builder


@dataclass(frozen=True)
class Gap:
    """A condition that varies along `axes` of a tile.

    For an edge, `value` counts the positions present at the start of one axis. Otherwise it is a
    bool tile with an axis for each of `axes`, in that order.
    """

    axes: tuple[int, ...]
    value: Value
    source: Location | None = field(default=None, compare=False)

    @property
    def is_edge(self) -> bool:
        return self.value.dtype is i32


Gaps = tuple[Gap, ...]
MAX_SEPARATE_EDGES = 8
ALWAYS, NEVER = Constant(True, boolean), Constant(False, boolean)


class _Union(tuple[Gap, ...]):
    """It keeps its dictionary, so that a sum of many loads does not hash each gap at each step."""

    members: dict[Gap, None]


def union(*lists: Iterable[Gap]) -> Gaps:
    members: dict[Gap, None] = {}
    for gaps in lists:
        members |= gaps.members if isinstance(gaps, _Union) else dict.fromkeys(gaps)
    result = _Union(members)
    result.members = members
    return result


def moved(gaps: Gaps, destination: Mapping[int, int] | Sequence[int]) -> Gaps:
    return tuple(replace(gap, axes=tuple(destination[a] for a in gap.axes)) for gap in gaps)


def widened(gaps: Gaps, rank: int, new_rank: int) -> Gaps:
    """The gaps after broadcasting adds leading axes."""
    return gaps if rank == new_rank else moved(gaps, range(new_rank - rank, new_rank))


def _only(shape: Shape, axes: Iterable[int]) -> Shape:
    kept = set(axes)
    return tuple(size if axis in kept else 1 for axis, size in enumerate(shape))


def present(gaps: Iterable[Gap], shape: Shape) -> Value:
    """A mask of `shape`, or a scalar, that is true where no gap lies."""
    build = builder()
    mask: Value = Constant(True, boolean)
    for gap in gaps:
        if gap.is_edge:
            positions = build.value("iota", [], TileType(i32, (shape[gap.axes[0]],)))
            part = build.elementwise("lt", positions, gap.value)
        else:
            part = gap.value
        sizes = dict(zip(gap.axes, part.shape))
        part = build.permute(part, tuple(gap.axes.index(axis) for axis in sorted(gap.axes)))
        part = build.reshape(part, tuple(sizes.get(axis, 1) for axis in range(len(shape))))
        mask = build.elementwise("and", mask, build.broadcast(part, shape))
    return mask


def along(gaps: Sequence[Gap], shape: Shape, axes: Iterable[int]) -> Value:
    """The mask as a tile of the rank of `shape` that is long only on `axes`."""
    narrow = _only(shape, axes)
    return builder().broadcast(present(gaps, narrow), narrow)


def from_mask(mask: Value, shape: Shape, axes: Iterable[int], source: Location | None) -> Gap:
    ordered = tuple(sorted(axes))
    return Gap(ordered, builder().reshape(mask, tuple(shape[axis] for axis in ordered)), source)


def _fewest(gaps: Sequence[Gap]) -> Sequence[Gap]:
    """Many edges become the nearest on each axis. A few stay apart, for passes to remove singly."""
    if len(gaps) <= MAX_SEPARATE_EDGES:
        return gaps
    nearest: dict[tuple[int, ...], Value] = {}
    for gap in gaps:
        if gap.is_edge:
            known = nearest.get(gap.axes, gap.value)
            nearest[gap.axes] = builder().elementwise("minimum", known, gap.value)
    return [*(Gap(*pair) for pair in nearest.items()), *(gap for gap in gaps if not gap.is_edge)]


def filled(tile: Value, gaps: Sequence[Gap], scalar: Value) -> Value:
    build = builder()
    for gap in _fewest(gaps):
        if gap.is_edge:
            tile = build.value("fill_edge", [tile, gap.value, scalar], tile.type, axis=gap.axes[0])
        else:
            tile = build.elementwise("select", present([gap], tile.shape), tile, scalar)
    return tile


def reshaped(gaps: Gaps, old: Shape, new: Shape) -> Gaps:
    groups = regrouping(old, new)
    intact = {left[0]: right[0] for left, right in groups if len(left) == len(right) == 1}
    result: list[Gap] = []
    for gap in gaps:
        if all(axis in intact for axis in gap.axes):
            result += moved((gap,), intact)
            continue
        touched = [(left, right) for left, right in groups if set(left) & set(gap.axes)]
        mask = along([gap], old, [axis for left, _ in touched for axis in left])
        axes = [axis for _, right in touched for axis in right]
        result.append(from_mask(mask, new, axes, gap.source))
    return union(result)


def sliced(gaps: Gaps, shape: Shape, axis: int, positions: range) -> Gaps:
    build, size = builder(), len(positions)
    result = []
    for gap in gaps:
        if axis not in gap.axes:
            result.append(gap)
        elif gap.is_edge and positions.step == 1 and size > 1:
            count = build.value(
                "overlap", [Constant(positions.start, i32), gap.value], TileType(i32), size=size
            )
            result.append(replace(gap, value=count))
        else:
            mask = build.slice(along([gap], shape, gap.axes), axis, positions)
            axes = [each for each in gap.axes if mask.shape[each] > 1]
            result.append(from_mask(mask, mask.shape, axes, gap.source))
    return tuple(result)


def joined(parts: Sequence[tuple[Gaps, Shape]], axis: int) -> Gaps:
    """The gaps of tiles laid end to end along `axis`."""
    shared = [
        gap for gap in parts[0][0] if axis not in gap.axes and all(gap in gaps for gaps, _ in parts)
    ]
    others = [([gap for gap in gaps if gap not in shared], shape) for gaps, shape in parts]
    result = list(shared)
    # Conditions on different axes stay apart, so that a reduction can close each on its own.
    for axes in dict.fromkeys(frozenset({axis, *gap.axes}) for gaps, _ in others for gap in gaps):
        alike = [[gap for gap in gaps if {axis, *gap.axes} == axes] for gaps, _ in others]
        masks = [along(gaps, shape, axes) for gaps, (_, shape) in zip(alike, others)]
        mask = builder().cat(masks, axis)
        source = next(gap.source for gaps in alike for gap in gaps)
        result.append(from_mask(mask, mask.shape, axes, source))
    return tuple(result)


def crossing(gaps: Gaps, axes: Iterable[int]) -> Gaps:
    """The gaps that a reduction along `axes` has to skip."""
    reduced = set(axes)
    return tuple(gap for gap in gaps if reduced & set(gap.axes))


def surviving(gaps: Gaps, shape: Shape, axes: Sequence[int]) -> Gaps:
    """The gaps that are left after a reduction along `axes`, which keep size 1."""
    skipped = crossing(gaps, axes)
    result = [gap for gap in gaps if gap not in skipped]
    spanned = {axis for gap in skipped for axis in gap.axes}
    if kept := spanned - set(axes):
        mask = along(skipped, shape, spanned)
        either: Callable[[Value, Value], Value] = functools.partial(builder().elementwise, "or")
        for axis in axes:
            mask = builder().reduce(mask, axis, Constant(False, boolean), either)
        result.append(from_mask(mask, mask.shape, kept, skipped[0].source))
    return tuple(result)


def nothing_missing(gap: Gap, shape: Shape) -> Value:
    """The value that `gap` would have if every position were present."""
    if gap.is_edge:
        return Constant(shape[gap.axes[0]], i32)
    everywhere = builder().broadcast(Constant(True, boolean), gap.value.shape)
    builder().hoist(everywhere)
    return everywhere


def only_when(gap: Gap, condition: Value, shape: Shape) -> Gap:
    """A gap that is there only if the scalar `condition` holds."""
    if condition == ALWAYS:
        return gap
    value = builder().elementwise("select", condition, gap.value, nothing_missing(gap, shape))
    return replace(gap, value=value)


def conditions(gaps: Gaps, shape: Shape, whole: Gaps = ()) -> dict[Gap, Value]:
    """Undoes `only_when`, except for those kept `whole`: each plain gap, and if it is there."""
    build, found = builder(), dict[Gap, Value]()

    def add(gap: Gap, applies: Value) -> None:
        build.hoist(gap.value)
        if gap.value == nothing_missing(gap, shape):
            return
        choice = gap.value.made_by("select")
        if gap in whole or not choice or choice.operands[0].shape:
            found[gap] = build.elementwise("or", found.get(gap, 0), applies)
            return
        test, *arms = choice.operands
        for arm, holds in zip(arms, (test, build.elementwise("not", test))):
            value = arm if arm.shape == gap.value.shape else build.broadcast(arm, gap.value.shape)
            add(replace(gap, value=value), build.elementwise("and", applies, holds))

    for gap in gaps:
        add(gap, ALWAYS)
    return found
