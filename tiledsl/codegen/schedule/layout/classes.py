"""Sorts tiles into classes that share a layout, and follows layouts from class to class.

Values tied by elementwise ops, carries and branches form a class. Tiles made only of iotas and
scalars belong to none. Those, and the indices and masks that are made of them and of short loads,
are made again in each layout that needs them, and never moved between threads.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from ....ir.core import Kernel, Op, Value
from ....ir.ops.control import Loop
from ....ir.ops.elementwise import ELEMENTWISE
from ....ir.ops.indexed import INDEXED
from ....ir.ops.tiles import Product
from ....ir.types import Layout
from ... import layouts
from ..repeatable import find_repeatable

MAX_STACKED, MAX_IN_THREAD = 16, 32
POSITIONWISE = ELEMENTWISE | {"fill_edge", "scan", *INDEXED}
"""Ops whose operands and results all share one layout."""
Step = Callable[[Layout], Layout | None]


def tiles_of(values: Sequence[Value]) -> list[Value]:
    return [value for value in values if value.is_tile]


def backward(op: Op, source: Value) -> Step | None:
    """For a shape op: from its result's layout to the one in which that operand is ready."""
    if op.kind == "broadcast":
        # An axis of size 1 may be padded, as a product's single row is. Padding needs no values.
        sizes = zip(source.shape, op.result.shape)
        kept = {axis: axis for axis, (old, new) in enumerate(sizes) if old == new}
        return lambda layout: layouts.renamed(layout, kept)
    if op.kind == "permute":
        return lambda layout: layouts.renamed(layout, dict(enumerate(op["axes"])))
    if op.kind == "reshape":
        shapes = op.result.shape, source.shape
        return lambda layout: layouts.reshaped(layouts.projected(layout, shapes[0]), *shapes)
    return _stacking(op, joins=op.kind == "slice") or _in_thread(op, source)


def _forward(op: Op) -> Step | None:
    if op.kind == "reduce":
        return lambda layout: layouts.reduced(layout, op["axis"])
    if op.kind == "permute":
        return lambda layout: layouts.renamed(layout, {a: i for i, a in enumerate(op["axes"])})
    if op.kind == "reshape":
        return lambda layout: layouts.reshaped(layout, op.operands[0].shape, op.result.shape)
    if op.kind == "slice" and 0 <= op["start"] < op["step"] > 1:
        axis, step = op["axis"], op["step"]
        if op.result.shape[axis] * step == op.operands[0].shape[axis]:
            return lambda layout: layouts.thinned(layout, axis, step)
    return _stacking(op, joins=op.kind == "cat") or _in_thread(op, op.results[0])


def _stacking(op: Op, joins: bool) -> Step | None:
    """A cat of a few equal parts, or a slice that is one of them, can stay in registers."""
    if op.kind not in ("cat", "slice") or op.attributes.get("step", 1) != 1:
        return None
    axis = op["axis"]
    *parts, whole = sorted(value.shape[axis] for value in op.operands + op.results)
    size, count = parts[0], whole // parts[0]
    if (
        whole % size
        or op.attributes.get("start", 0) % size
        or size != parts[-1]
        or count > MAX_STACKED
    ):
        return None
    if joins:
        return lambda layout: layouts.stacked(layout, axis, size, count)
    return lambda layout: layouts.unstacked(layout, axis, size)


def _in_thread(op: Op, tile: Value) -> Step | None:
    """So can any cat or slice along a short axis, if each thread holds all of that."""
    if op.kind not in ("cat", "slice"):
        return None
    axis = op["axis"]
    if max(value.shape[axis] for value in op.operands + op.results) > MAX_IN_THREAD:
        return None
    return lambda layout: layouts.in_thread(layout, axis, tile.shape[axis])


def _ties(op: Op) -> Iterator[Sequence[Value]]:
    if op.kind in POSITIONWISE:
        yield op.operands + op.results
    elif op.kind == "reduce":
        yield from (op.operands, op.results)
    elif op.kind == "tally":
        yield op.operands
    elif op.kind == "mma":
        yield Product.of(op).accumulator, op.result
    elif op.kind == "for":
        loop = Loop.of(op)
        yield from zip(loop.initial, loop.carries, loop.body.yielded, op.results)
    elif op.kind == "if":
        yield from zip(op.results, *(branch.yielded for branch in op.regions))


class Classes:
    def __init__(self, kernel: Kernel) -> None:
        self.ops = ops = list(kernel.body.walk())
        self.repeatable, self.classless = find_repeatable(kernel)
        self.parents: dict[Value, Value] = {}
        self.steps: dict[Value, list[tuple[Value, Step]]] = {}
        for op in ops:
            for tie in _ties(op):
                roots = [self.root(value) for value in self.members(tie)]
                self.parents.update({root: roots[0] for root in roots if root is not roots[0]})
        for op in ops:
            sources = self.members(op.operands if op.kind == "cat" else op.operands[:1])
            for source, result in itertools.product(sources, self.members(op.results[:1])):
                both = (source, result, _forward(op)), (result, source, backward(op, source))
                for start, end, step in both:
                    if step is not None:
                        self.steps.setdefault(self.root(start), []).append((end, step))

    def members(self, values: Sequence[Value]) -> list[Value]:
        return [value for value in tiles_of(values) if value not in self.classless]

    def root(self, value: Value) -> Value:
        while (parent := self.parents.get(value)) is not None:
            self.parents[value] = self.parents.get(parent, parent)
            value = parent
        return value

    def spread(
        self, chosen: dict[Value, Layout], seeds: Iterable[tuple[Value, Layout | None]]
    ) -> None:
        """Gives each class that has no layout the first that reaches it without moving."""
        pending = deque(seeds)
        while pending:
            value, layout = pending.popleft()
            if layout is not None and (root := self.root(value)) not in chosen:
                chosen[root] = layout
                pending += [(end, step(layout)) for end, step in self.steps.get(root, ())]
