"""Finds the gradients that one addition fills, and stores those. The others are `tile.Sum`s."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence

from ...ir.analysis.offsets import run_of
from ...ir.analysis.places import Nesting, terms_of
from ...ir.core import Kernel, Op, Value, number_of
from ...ir.dtypes import i32, i64
from ...ir.ops.arrays import parameters_behind
from ...ir.ops.control import Loop, ends_early
from ...ir.ops.indexed import Indexing
from ...ir.ops.memory import WRITES, Access
from ...ir.ops.sums import ADDS
from ...ir.padding import access_with, padded, positions, whole_box
from ...ir.rewrite import Rewriter, needed_by
from ...ir.types import Shape, resized
from ..assumptions import Assumptions
from ..terms import Term, extent_of

Terms = dict[Value | None, int]


def _terms(*values: Value, times: int = 1) -> Terms:
    total = Counter[Value | None]()
    for value in values:
        total.update(terms_of(value))
    return {term: weight * times for term, weight in total.items() if weight}


def _by_gradient(kernel: Kernel) -> list[list[Op]]:
    groups: dict[Value, list[Op]] = {}
    for op in kernel.find(*ADDS):
        groups.setdefault(parameters_behind(op.operands[0])[0], []).append(op)
    return list(groups.values())


def _fills(kernel: Kernel, add: Op, host: Assumptions) -> bool:
    """Whether its tiles, over all blocks and trips, lie side by side and cover its array."""
    if add.kind != "accumulate" or add.operands[0].op is not None:
        return False
    (blocks,), access = kernel.find("blocks"), Access.of(add)
    ranges = {id: n for id, n in zip(blocks.results, blocks.operands) if number_of(n) != 1}
    for op in Nesting(kernel).around[add]:
        if op.kind != "for" or ends_early(op) or list(map(number_of, op.operands[:3:2])) != [0, 1]:
            return False
        ranges[Loop.of(op).counter] = Loop.of(op).stop
    for axis, (origin, size) in enumerate(zip(access.origins, access.box(add.operands[-1].shape))):
        terms, reach = _terms(origin), host.term(size)
        index = next((index for index in ranges if index in terms), None)
        if index is not None:
            count = ranges.pop(index)
            last = _terms((host.term(count) - 1).value, times=size)
            if count.dtype is not i64 or terms not in ({index: size}, last | {index: -size}):
                return False
            reach *= count
        if (terms and index is None) or not host.grants(
            reach >= extent_of(host.builder, access.array, axis)
        ):
            return False
    return all(
        count.dtype is i64 and host.grants(host.term(count).equals(1)) for count in ranges.values()
    )


def store_owned(kernel: Kernel, host: Assumptions) -> Kernel:
    owned = [
        add for add, *others in _by_gradient(kernel) if not others and _fills(kernel, add, host)
    ]
    return _Storer(kernel, owned).run()


class _Storer(Rewriter):
    def __init__(self, kernel: Kernel, owned: Sequence[Op]) -> None:
        super().__init__(kernel)
        self.owned = owned

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op not in self.owned:
            return self.copy(op)
        access = access_with(self.operands(op), op)
        box = whole_box(self.builder, access, op.operands[-1].shape)
        self.builder.op("store", [*box.place, padded(self.builder, access, box)], **box.attributes)
        return []


def join_additions(kernel: Kernel, host: Assumptions) -> Kernel:
    """Makes one addition of several to a gradient, so that it may own its tiles."""
    while pair := next(
        (p for adds in _by_gradient(kernel) if (p := _joinable(kernel, adds, host))), None
    ):
        kernel = _Joiner(kernel, *pair).run()
    return kernel


def _joinable(kernel: Kernel, adds: Sequence[Op], host: Assumptions) -> tuple[Op, Op] | None:
    """An addition, and another whose tile it can take."""
    regions = kernel.parents()
    for place, add in enumerate(adds):
        for other in adds[:place] if add.kind == "accumulate" else ():
            if regions[add] is regions[other] and other.kind == add.kind and _seam(add, other):
                return add, other
    for add in (each for each in adds if each.kind == "accumulate"):
        for other in (
            each for each in adds if each.kind != add.kind and regions[each] is kernel.body
        ):
            holder = (*Nesting(kernel).around[add], add)[0]
            is_apart = holder not in _made_before(kernel, other) and not kernel.find(*WRITES)
            if is_apart and _rows(kernel, add, other) is not None and _fills(kernel, add, host):
                return add, other
    return None


def _made_before(kernel: Kernel, op: Op) -> set[Op]:
    """The outermost ops that it needs. A loop or a branch moves whole, with all that it reads."""
    found, more = set[Op](), {op}
    while more != found:
        found, inner = more, [each for outer in more for each in outer.walk()]
        more = set(kernel.body.ops) & needed_by(kernel, inner)
    return found


def _seam(add: Op, other: Op) -> tuple[int, int] | None:
    """The tile axis along which the other tile lies just before or after, and 1 if after.

    With the same place, it is (0, 0).
    """
    own, theirs = Access.of(add), Access.of(other)
    shapes = own.rest[0].shape, theirs.rest[0].shape
    if (own.array, own.axes) != (theirs.array, theirs.axes) or own.skips or theirs.skips:
        return None
    starts = [[_terms(origin) for origin in each.origins] for each in (own, theirs)]
    apart = [axis for axis, (a, b) in enumerate(zip(*starts)) if a != b]
    if not apart:
        return (0, 0) if shapes[0] == shapes[1] else None
    if len(apart) > 1 or apart[0] not in own.axes:
        return None
    axis, (a, b) = own.axes.index(apart[0]), (each[apart[0]] for each in starts)
    distance = b.pop(None, 0) - a.pop(None, 0)
    if a != b or resized(shapes[0], axis, 1) != resized(shapes[1], axis, 1):
        return None
    first = min(
        each.get(None, 0)
        for each in (_terms(own.origins[apart[0]]), _terms(theirs.origins[apart[0]]))
    )
    side = 1 if distance == shapes[0][axis] else -1 if -distance == shapes[1][axis] else 0
    # A tile that starts below 0 adds nothing, which must not hold for its neighbour too.
    is_inside = first >= 0 and all(
        term and term.made_by("blocks") and n > 0 for term, n in a.items()
    )
    return (axis, side) if side and is_inside else None


def _rows(kernel: Kernel, add: Op, scatter: Op) -> dict[int, int] | None:
    """If a scatter has one element for each row of the block's own tiles: the tile axis of the
    addition that each of its long axes runs along."""
    access, (array, _, indices, (tile,)), found = Access.of(add), Indexing.of(scatter), {}
    ids = set(kernel.find("blocks")[0].results)
    if array is not access.array:
        return None
    for axis, (origin, size) in enumerate(zip(access.origins, access.box(add.operands[-1].shape))):
        if ids.intersection(terms := _terms(origin)):
            run = run_of(indices[axis])
            if not run or _terms(*run.terms) != terms or (run.axis is None) != (size == 1):
                return None
            if run.axis is not None:
                found[run.axis] = access.axes.index(axis)
    long = {axis: size for axis, size in enumerate(tile.shape) if size > 1}
    is_in_order = list(found) == sorted(found) and list(found.values()) == sorted(found.values())
    sizes = {axis: add.operands[-1].shape[along] for axis, along in found.items()}
    return found if sizes == long and is_in_order else None


class _Joiner(Rewriter):
    def __init__(self, kernel: Kernel, add: Op, other: Op) -> None:
        super().__init__(kernel)
        self.add, self.other = add, other

    def run(self) -> Kernel:
        """A scatter's operands may have to be made sooner than they were."""
        ops = self.kernel.body.ops
        early = _made_before(self.kernel, self.other) if self.other.kind != "accumulate" else set()
        self.visit(
            sorted(ops, key=lambda op: op not in early and op.kind != "blocks") if early else ops
        )
        return self.finish()

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op is self.add:
            access = access_with(self.operands(op), op)
            box = whole_box(self.builder, access, op.operands[-1].shape)
            join = self.with_box if self.other.kind == "accumulate" else self.with_scatter
            box, tile = join(box, padded(self.builder, access, box))
            self.builder.op("accumulate", [*box.place, tile], **box.attributes)
        return [] if op in (self.add, self.other) else self.copy(op)

    def with_box(self, box: Access, tile: Value) -> tuple[Access, Value]:
        build, theirs = self.builder, access_with(self.operands(self.other), self.other)
        other = padded(build, theirs, whole_box(build, theirs, theirs.rest[0].shape))
        axis, side = _seam(self.add, self.other) or (0, 0)
        if not side:
            return box, build.elementwise("add", tile, other)
        tile = build.cat([tile, other][::side], axis)
        return whole_box(build, box if side > 0 else theirs, tile.shape), tile

    def with_scatter(self, box: Access, tile: Value) -> tuple[Access, Value]:
        """Each row compares its positions with the one that it picked."""
        build, rows = self.builder, _rows(self.kernel, self.add, self.other) or {}
        _, mask, indices, (values,) = Indexing.of(Op("scatter", self.operands(self.other)))
        column: Shape = tuple(
            n if axis in rows.values() else 1 for axis, n in enumerate(tile.shape)
        )

        def spread(value: Value) -> Value:
            return build.broadcast(
                build.reshape(value, column) if value.is_tile else value, tile.shape
            )

        is_picked, tests = Term(build, mask), []
        for axis, (origin, size) in enumerate(zip(box.origins, box.box(tile.shape))):
            along = box.axes.index(axis) if axis in box.axes else None
            if along not in rows.values():
                place = Term(build, indices[axis]).astype(i64) - build.cast(origin, i64)
                is_picked &= (place >= 0) & (place < size)
                if along is not None:
                    steps = Term(build, positions(build, tile.shape, along))
                    tests.append(steps.equals(spread(place.astype(i32).value)))
        picked = Term(build, spread(Term(build, values).where(is_picked, 0).value))
        picked = functools.reduce(lambda each, test: each.where(test, 0), tests, picked)
        return box, (picked + tile).value
