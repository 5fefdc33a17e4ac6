"""What a launch's sizes, strides and addresses let the compiler assume.

Code is specialised on these facts and never on the sizes themselves, so many launches share one
variant. Facts come in two rounds: which tiles cross an edge, and then, on the kernel that is left,
how memory can be reached and which integers fit 32 bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .core import Constant, Kernel, Op, Value, slice_of
from .dtypes import i32, i64
from .memory_ops import Access, accessed_tile, parameter_behind
from .rewrite import Rewriter
from .spans import Span, Spans, is_integral, tracked_ops

VECTOR_BYTES = 16
MAX_GRID_YZ = 65535
MAX_BOX_RANK = 5
_COMPARISONS = ("eq", "ne", "lt", "le")


class Geometry(NamedTuple):
    """An array without its data. Strides count elements, and are 0 on axes of extent 1."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int
    """The address, modulo `VECTOR_BYTES`."""


class AccessFacts(NamedTuple):
    contiguous: int | None
    """The tile axis along which neighbours in the tile are neighbours in memory."""
    vector: int
    """Runs of this many elements along that axis are aligned."""
    whole_vectors: bool
    """No run is cut by the edge."""
    boxed: bool
    """The access is a box of the array, clipped only by the array, as TMA needs."""


class Facts(NamedTuple):
    """Ops are named by their place among the tracked or accessing ops of the trimmed kernel."""

    accesses: tuple[AccessFacts, ...]
    narrow: frozenset[int]
    small_grid: bool
    """The grid fits the hardware's three axes."""
    aliases: tuple[tuple[int, int], ...]
    """Pairs of parameters that are the same memory: one that is read, and one that is written."""


Edges = tuple[int | None, ...]
"""For each `overlap`: None if its tiles are whole, else the first overlap that it equals."""


class Survey:
    """Answers questions about one kernel, for launch after launch."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.tracked = tracked_ops(kernel)
        self.overlaps = kernel.find("overlap")
        self.accesses = kernel.find("load", "store")
        self.narrowable = _narrowable(kernel, self.tracked)
        addressing = [value for op in self.accesses for value in Access.of(op).place]
        bounds = [value for op in kernel.find("for") for value in op.operands[:3]]
        edges = [value for op in self.overlaps for value in op.operands]
        self.inputs = slice_of(addressing + bounds + edges + kernel.find("blocks")[0].operands)
        """Scalar parameters outside this set change no fact."""

    def spans(self, arguments: Sequence[Any]) -> Spans:
        numbers, shapes = {}, {}
        for parameter, argument in zip(self.kernel.body.arguments, arguments):
            if isinstance(argument, Geometry):
                shapes[parameter] = argument.shape
            elif parameter in self.inputs and is_integral(parameter):
                numbers[parameter] = int(argument)
        return Spans(self.tracked, numbers, dict(shapes))

    def edges(self, arguments: Sequence[Any]) -> Edges:
        spans = self.spans(arguments)
        first: dict[object, int] = {}
        edges: list[int | None] = []
        for number, op in enumerate(self.overlaps):
            origin, limit = op.operands
            if spans[op.result].low == op["size"]:
                edges.append(None)
            elif limit.made_by("dim") and spans[limit].point is not None:
                edges.append(first.setdefault((origin, op["size"], spans[limit]), number))
            else:
                edges.append(number)
        return tuple(edges)

    def trimmed(self, edges: Edges) -> Kernel:
        """The kernel without the edge handling that launches with these `edges` do not need."""
        return _Trimmer(self, edges).run()

    def facts(
        self, arguments: Sequence[Any], grid: Sequence[int], aliases: tuple[tuple[int, int], ...]
    ) -> Facts:
        spans = self.spans(arguments)
        arrays = dict(zip(self.kernel.body.arguments, arguments))
        return Facts(
            tuple(_access_facts(op, arrays, spans) for op in self.accesses),
            frozenset(n for n, op in enumerate(self.narrowable) if _is_narrow(op, spans)),
            len(grid) <= 3 and all(extent <= MAX_GRID_YZ for extent in grid[:-1]),
            aliases,
        )


class _Trimmer(Rewriter):
    def __init__(self, survey: Survey, edges: Edges) -> None:
        super().__init__(survey.kernel)
        self.twins = {
            op: None if twin is None else survey.overlaps[twin]
            for op, twin in zip(survey.overlaps, edges)
        }

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind == "require":
            return []
        if op.kind != "overlap":
            return self.copy(op)
        twin = self.twins[op]
        if twin is None:
            return [Constant(op["size"], i32)]
        # A twin in a branch that was dropped has no copy to share.
        usable = twin.operands[1] in self.copies
        return self.copy(op, self.operands(twin if usable else op))


def _narrowable(kernel: Kernel, tracked: list[Op]) -> list[Op]:
    candidates = {op for op in tracked if op.kind not in ("dim", "overlap", "cast")}
    return [
        op
        for op in kernel.body.walk()
        if (op in candidates or op.kind in _COMPARISONS)
        and any(value.dtype is i64 for value in _integers(op))
    ]


def _integers(op: Op) -> list[Value]:
    return op.operands[:3] if op.kind == "for" else op.operands + op.results


def _is_narrow(op: Op, spans: Spans) -> bool:
    integers = [spans[value] for value in _integers(op)]
    if op.kind == "for":  # The index takes one step past its end.
        start, stop, step = integers
        integers.append(Span(min(start.low, stop.low) + min(step.low, 0), stop.high + step.high, 1))
    return all(span.fits_i32 for span in integers)


def _access_facts(op: Op, arrays: dict[Value, Geometry], spans: Spans) -> AccessFacts:
    access, shape = Access.of(op), accessed_tile(op).shape
    geometry, itemsize = arrays[parameter_behind(access.array)], access.array.dtype.itemsize
    strides = list(geometry.strides)
    alignment = math.gcd(geometry.misalignment, VECTOR_BYTES) // itemsize
    array = access.array
    while array.op is not None:
        window, (array, start, size) = array.op, array.op.operands
        alignment = math.gcd(alignment, spans[start].multiple * strides[window["axis"]])
        if spans[size].low <= 1:  # It may repeat, so its stride is not known to be 1.
            return AccessFacts(None, 1, True, False)

    contiguous = [i for i, axis in enumerate(access.axes) if strides[axis] == 1 and shape[i] > 1]
    if not contiguous:
        return AccessFacts(None, 1, True, False)
    axis = access.axes[contiguous[-1]]
    others = strides[:axis] + strides[axis + 1 :]
    origin, count = spans[access.origins[axis]], spans[access.counts[axis]]
    vector = math.gcd(alignment, origin.multiple, shape[contiguous[-1]], *others)
    boxed = (
        vector * itemsize == VECTOR_BYTES
        and access.array.op is None
        and len(strides) <= MAX_BOX_RANK
        and all(0 <= stride * itemsize < 1 << 40 for stride in others)
        and _is_box(access, shape, geometry, spans)
    )
    return AccessFacts(contiguous[-1], vector, count.multiple % vector == 0, boxed)


def _is_box(access: Access, shape: tuple[int, ...], geometry: Geometry, spans: Spans) -> bool:
    for origin, count, size, extent, stride in zip(
        access.origins, access.counts, access.box(shape), geometry.shape, geometry.strides
    ):
        place = spans[origin]
        if not (0 < extent < 1 << 31 and (stride or extent == 1)):
            return False
        if place.low < 0 or place.high + size >= 1 << 31:
            return False
        if overlap := count.made_by("overlap"):
            start, limit = overlap.operands
            if start != origin or overlap["size"] != size or spans[limit].point != extent:
                return False
        elif spans[count].low < size or place.high + size > extent:
            return False
    return True
