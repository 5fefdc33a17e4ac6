"""Gives each tile of a gradient one owner, by swapping a loop of products with axes of the grid.

A trip adds to a place that moves with the loop, but not with those axes. In a kernel of its own,
each block makes one trip for all the old blocks along them. What those had worked out before
the loop is passed on in workspaces.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...ir.analysis.places import Nesting, terms_of
from ...ir.core import Constant, Kernel, Op, Region, Value, number_of
from ...ir.dtypes import i64
from ...ir.ops.arrays import array_name
from ...ir.ops.control import Loop, ends_early
from ...ir.ops.memory import READS, WRITES, Access
from ...ir.rewrite import Rewriter, needed_by
from ..assumptions import Assumptions
from ..buffers import Buffer, Purpose, grid_of
from ..reverse.sweep import Task
from ..terms import Term, extent_of
from .bounds import Inverter
from .hoisting import has_products

_MOVES = "broadcast", "reshape", "permute"


class _Swap(NamedTuple):
    loop: Op
    shared: tuple[tuple[int, Op | None], ...]
    """The grid's axes that become loops. With a division, only blocks with one quotient do."""


def swap_loops(kernel: Kernel, task: Task) -> list[Kernel]:
    if kernel.find(*WRITES):  # A tape or a cotangent's copy ties the trips to their order.
        return [kernel]
    nesting, (blocks,), groups = Nesting(kernel), kernel.find("blocks"), dict[_Swap, list[Op]]()
    for add in kernel.find("accumulate"):
        if swap := _swap_for(kernel, blocks, add, nesting.around[add], task.host):
            groups.setdefault(swap, []).append(add)
    if not groups:
        return [kernel]
    staged = [value for swap, adds in groups.items() for value in _staged(kernel, swap.loop, adds)]
    rest = _Rest(kernel, [add for adds in groups.values() for add in adds], set(staged))
    kernels = [rest.run()]
    task.workspaces += (buffer.workspace for buffer in rest.buffers.values())
    for swap, adds in groups.items():
        kernels.append(_Swapper(kernel, swap, adds, rest.buffers, task.host).run())
        names = dict.fromkeys(array_name(add.operands[0]) for add in adds)
        kernels[-1].name += "".join(f"_{name}" for name in names)
        axes = " and ".join(str(axis) for axis, _ in swap.shared)
        task.notes[swap.loop.location] += (
            f"; for {' and '.join(f'`{name}`' for name in names)} it is swapped with the grid's"
            f" {'axes' if len(swap.shared) > 1 else 'axis'} {axes}"
        )
    return kernels


def _swap_for(
    kernel: Kernel, blocks: Op, add: Op, around: Sequence[Op], host: Assumptions
) -> _Swap | None:
    if (
        not around
        or not has_products(op := around[0])
        or any(each.kind == "for" for each in around[1:])
    ):
        return None
    loop, access = Loop.of(op), Access.of(add)
    if ends_early(op) or number_of(loop.step) != 1 or loop.counter.dtype is not i64:
        return None
    if not needed_by(kernel, [add]).isdisjoint(loop.carries):
        return None
    if not _is_fixed(loop, host) and _walked_axis(add, loop.counter) is None:
        return None
    used, divisions, pending = set[Value](), dict[Value, list[Op]](), list(access.place)
    for value in pending:
        made = value.op
        if (
            made
            and made.kind == "floordiv"
            and made.operands[0].op is blocks
            and host.knows(made.operands[1])
        ):
            divisions.setdefault(made.operands[0], []).append(made)
        elif made and made.regions:
            return None
        elif value not in used:
            used.add(value)
            pending += made.operands if made and made is not blocks else ()
    shared: list[tuple[int, Op | None]] = []
    for axis, (id, extent) in enumerate(zip(blocks.results, blocks.operands)):
        division, *others = dict.fromkeys(divisions.get(id, [None]))
        if id not in used and not others and number_of(extent) != 1:
            shared.append((axis, division))
    is_positive = (_is_positive(each.operands[1], host) for _, each in shared if each)
    return (
        _Swap(op, tuple(shared)) if shared and loop.counter in used and all(is_positive) else None
    )


def _is_positive(value: Value, host: Assumptions) -> bool:
    return host.grants(host.term(value) > 0)


def _is_fixed(loop: Loop, host: Assumptions) -> bool:
    """Whether every block makes the same trips."""
    return number_of(loop.start) == 0 and host.knows(loop.stop)


def _walked_axis(add: Op, counter: Value) -> tuple[int, int] | None:
    """The axis of the array along which trip `n` adds to tile `n`, and the tile's size."""
    access = Access.of(add)
    for axis, (origin, size) in enumerate(zip(access.origins, access.box(add.operands[-1].shape))):
        if terms_of(origin) == Counter({counter: size}) and axis not in access.skips:
            return (axis, size) if access.array.op is None else None
    return None


def _staged(kernel: Kernel, loop: Op, adds: Sequence[Op]) -> list[Value]:
    """The values from before the loop that are not worth making again in each trip."""
    needed, before = needed_by(kernel, adds), set(kernel.body.ops)
    pending = [
        v
        for op in loop.walk()
        if op in needed
        for v in op.operands
        if v in needed and v.op in before
    ]
    staged = []
    for value in pending:
        if (op := value.op) is not None and op.kind != "blocks":
            if _is_cheap(op):
                pending += [each for each in op.operands if each not in pending]
            else:
                staged.append(value)
    return staged


def _is_cheap(op: Op) -> bool:
    if op.kind in (*READS, *_MOVES) or (not op.regions and not any(v.is_tile for v in op.results)):
        return True
    if op.regions:
        return False
    source = op.operands[op.kind == "select"] if op.operands else op.result
    while moved := source.made_by(*_MOVES, "fill_edge"):
        source = moved.operands[0]
    is_widening = op.kind == "cast" and source.dtype.bits < op.result.dtype.bits
    is_light = op.kind in ("fill_edge", "select") or is_widening
    return not op.result.dtype.is_float or (is_light and bool(source.made_by(*READS)))


class _Rest(Rewriter):
    """The kernel without the additions that have moved, and with stores of what they need."""

    def __init__(self, kernel: Kernel, moved: Sequence[Op], staged: set[Value]) -> None:
        super().__init__(kernel)
        self.moved, self.staged, self.buffers = moved, staged, dict[Value, Buffer]()

    def rewrite(self, op: Op) -> Sequence[Value]:
        results = [] if op in self.moved else self.copy(op)
        for old, new in zip(op.results, results):
            if old in self.staged:
                grid = grid_of(self)
                self.buffers[old] = Buffer(self.builder, new, grid, Purpose.STAGED)
                self.buffers[old].store(self.builder, [index.value for index in grid], new)
        return results


class _Swapper(Rewriter):
    def __init__(
        self,
        kernel: Kernel,
        swap: _Swap,
        adds: Sequence[Op],
        buffers: dict[Value, Buffer],
        host: Assumptions,
    ) -> None:
        super().__init__(kernel)
        self.swap, self.loop, self.buffers, self.host = swap, Loop.of(swap.loop), buffers, host
        self.adds, self.needed, (self.blocks,) = (
            adds,
            needed_by(kernel, adds),
            kernel.find("blocks"),
        )
        self.before = set(kernel.body.ops) - {swap.loop}

    def term(self, value: Value) -> Term:
        """A value from before the loop, which is made when it is first needed."""
        if value not in self.copies and (op := value.op) in self.before and op is not None:
            if value in self.buffers:
                ids = [index.value for index in grid_of(self)]
                self.copies[value] = self.buffers[value].load(self.builder, ids)
            else:
                for operand in op.operands:
                    self.term(operand)
                self.visit([op])
        return Term(self.builder, self[value])

    def rewrite(self, op: Op) -> Sequence[Value]:
        return self.copy(op) if op in self.needed or op.kind == "yield" or op.results else []

    def run(self) -> Kernel:
        build, blocks, shared = self.builder, self.blocks, dict(self.swap.shared)
        extents = {id: self.term(extent) for id, extent in zip(blocks.results, blocks.operands)}
        owned, ranges = (
            {self.loop.counter: self.trips()},
            dict[Value, Callable[[], tuple[Term, Term]]](),
        )
        for axis, (id, extent) in enumerate(extents.items()):
            division = shared.get(axis)
            if axis not in shared:
                owned[id] = extent
            elif division is None:
                ranges[id] = functools.partial(lambda end: (end.like(0), end), extent)
            elif self.host.grants((size := self.term(division.operands[1])).equals(1)):
                owned[id] = extent
            else:
                owned[division.result] = extent.cdiv(size)
                ranges[id] = functools.partial(self.group, division, extent)
        order = sorted(
            (v for v in owned if number_of(owned[v].value) != 1 or v is self.loop.counter),
            key=self.place_of,
        )
        build.location = blocks.location
        ids = build.op("blocks", [owned[v].value for v in order], [v.type for v in order]).results
        self.copies.update({v: Constant(0, i64) for v in owned} | dict(zip(order, ids)))
        for axis, division in shared.items():
            if division and blocks.results[axis] in owned:
                self.copies[division.result] = self[blocks.results[axis]]
        self.nest([(id, *bounds()) for id, bounds in ranges.items()])
        return self.finish()

    def group(self, division: Op, extent: Term) -> tuple[Term, Term]:
        size = self.term(division.operands[1])
        return (first := size * self[division.result]), (first + size).minimum(extent)

    def place_of(self, index: Value) -> int:
        """The new grid's axes come in the order of the gradient's."""
        origins = Access.of(self.adds[0]).origins
        behind = [
            {*terms_of(origin), *(v for t in terms_of(origin) if t and t.op for v in t.op.operands)}
            for origin in origins
        ]
        return next((axis for axis, own in enumerate(behind) if index in own), -1)

    def trips(self) -> Term:
        """Any later trip adds to no element."""
        if _is_fixed(self.loop, self.host):
            return self.term(self.loop.stop).maximum(0)
        counts = []
        for add in self.adds:
            axis, size = _walked_axis(add, self.loop.counter) or (0, 0)
            counts.append(
                Term(self.builder, extent_of(self.builder, add.operands[0], axis)).cdiv(size)
            )
        return functools.reduce(Term.maximum, counts)

    def nest(self, loops: Sequence[tuple[Value, Term, Term]], *, is_exact: bool = False) -> None:
        build, loop = self.builder, self.loop
        is_exact = is_exact or _is_fixed(loop, self.host)
        if not loops:
            return self.trip() if is_exact else self.trip_if_made()
        (id, start, stop), *inner = loops
        if (
            not inner
            and not is_exact
            and self.buffers.keys().isdisjoint(needed_by(self.kernel, [self.swap.loop]))
        ):
            inverter, after = Inverter(id, self.term), Term(build, self[loop.counter]) + 1
            first, last = (inverter.least(bound, after) for bound in (loop.stop, loop.start))
            if first and last:
                start, stop, is_exact = start.maximum(first), stop.minimum(last), True
        with build.region(self.argument(id)) as body:
            self.nest(inner, is_exact=is_exact)
        build.location = self.swap.loop.location
        build.op("for", [start.value, stop.value, Constant(1, i64)], regions=[body])

    def trip_if_made(self) -> None:
        counter = Term(self.builder, self[self.loop.counter])
        is_made = (self.term(self.loop.start) <= counter) & (counter < self.term(self.loop.stop))
        with self.builder.region() as body:
            self.trip()
        self.builder.location = self.swap.loop.location
        self.builder.op("if", [is_made.value], regions=[body, Region()])

    def trip(self) -> None:
        ops = [op for op in self.loop.body.ops if op in self.needed]
        for operand in (v for op in ops for each in op.walk() for v in each.operands):
            if operand in self.needed:
                self.term(operand)
        self.visit(ops)
