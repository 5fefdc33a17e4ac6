"""What a launch's sizes, strides and addresses let the compiler assume.

Code is specialised on these facts and never on the sizes themselves, so many launches share one
variant. Facts come in two rounds: which tiles cross an edge, and then, on the kernel that is left,
how memory can be reached and which integers fit 32 bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..ir.analysis.ranges import IntegerRanges, Range, Sizes, is_integral, tracked_ops
from ..ir.analysis.symbols import number_in
from ..ir.analysis.windows import overlapping_windows
from ..ir.core import Constant, Kernel, Op, Value, slice_of
from ..ir.dtypes import i32, i64
from ..ir.folding import is_true, is_zero, repeated_scalar
from ..ir.ops.indexed import INDEXED, Indexing
from ..ir.ops.memory import ACCESSES, Access, accessed_tile, is_signed
from ..ir.ops.tiles import Product
from ..ir.rewrite import Rewriter
from .access_facts import AccessFacts, Geometry, access_facts, is_small, splits_lines, window_facts
from .launch_info import frozen
from .streaming import stream_candidates
from .tallies import bins_needed, tally_candidates

MAX_GRID_YZ = 65535
_SETS = "narrow", "holding", "unsigned", "streamed"
_COMPARISONS = ("eq", "ne", "lt", "le")


class Facts(NamedTuple):
    """Ops are named by their place among the tracked or accessing ops of the trimmed kernel."""

    accesses: tuple[AccessFacts, ...]
    narrow: frozenset[int]
    small_grid: bool
    """The grid fits the hardware's three axes."""
    aliases: tuple[tuple[int, int], ...]
    """Pairs of parameters that are the same memory: one that is read, and one that is written."""
    split_lines: bool = False
    """A kernel with products loads rows that straddle cache lines. This only guides speed."""
    holding: frozenset[int] = frozenset()
    """The bounds that indices keep to, by their place among all the `lt`s and `le`s."""
    small_arrays: bool = False
    """It has indexed accesses, and 32 bits hold each extent and each offset of their arrays."""
    unsigned: frozenset[int] = frozenset()
    """The divisions in which nothing is negative, by their place among all of their kinds."""
    streamed: frozenset[int] = frozenset()
    """The factors whose elements are each read once. This only guides speed."""

    @staticmethod
    def from_json(fields: list[Any]) -> Facts:
        facts = Facts(*frozen(fields))
        sets: Any = {name: frozenset(getattr(facts, name)) for name in _SETS}
        return facts._replace(accesses=tuple(AccessFacts(*each) for each in facts.accesses), **sets)


Edges = tuple[int | None, ...]
"""For each `overlap` and `overhang`: None if its tiles are whole, else the first that it equals.
Then, for each extent that clips a slice, the first of those extents that it equals."""


class FactAnalysis:
    """Answers questions about one kernel, for launch after launch."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.tracked = tracked_ops(kernel)
        self.items = kernel.find("item")
        self.overlaps = kernel.find("overlap", "overhang")
        limits = [op.operands[1] for op in kernel.find("overlap")]
        clipped = slice_of([limit for limit in limits if not limit.made_by("dim")])
        self.clips = [
            op for op in kernel.find("dim") if op.result in clipped and op.operands[0].op is None
        ]
        """Merging those that are equal gives `k[a:b]` and `v[a:b]` one edge, not two."""
        self.accesses = kernel.find(*ACCESSES)
        groups = (each for region in kernel.regions() for each in overlapping_windows(region.ops))
        self.windows = {load for windows in groups for load in windows}
        indexings = [Indexing.of(op) for op in kernel.find(*INDEXED)]
        factors = (factor for op in kernel.find("mma") for factor in Product.of(op)[:2])
        zeroings = filter(None, (factor.made_by("select") for factor in factors))
        checks = slice_of([each.mask for each in indexings] + [op.operands[0] for op in zeroings])
        self.indexed = {each.array for each in indexings}
        self.bounds = {
            number: op
            for number, op in enumerate(kernel.find("lt", "le"))
            if op.result in checks and _is_bound(op)
        }
        self.divisions = {
            number: op
            for number, op in enumerate(kernel.find("floordiv", "mod"))
            if op.result.dtype in (i32, i64) and not isinstance(op.operands[1], Constant)
        }
        self.product_loads = kernel.find("load") if kernel.find("mma") else []
        self.streams = stream_candidates(kernel) if self.product_loads else {}
        self.tallies = tally_candidates(kernel)
        self.narrowable = _narrowable(kernel, self.tracked)
        addressing = [value for op in self.accesses for value in _addressing(op)]
        bounds = [value for op in kernel.find("for") for value in op.operands[:3]]
        edges = [value for op in self.overlaps for value in op.operands]
        self.inputs = slice_of(addressing + bounds + edges + kernel.find("blocks")[0].operands)
        """Scalar parameters outside this set change no fact."""

    def ranges(self, arguments: Sequence[Any]) -> IntegerRanges:
        numbers, sizes, items = {}, {}, {}
        for parameter, argument in zip(self.kernel.body.arguments, arguments):
            if isinstance(argument, Geometry):
                sizes[parameter] = Sizes(*([*map(Range.exactly, each)] for each in argument[:2]))
                if argument.items:
                    items[parameter] = Sizes(*argument.items[:2])
            elif parameter in self.inputs and is_integral(parameter):
                numbers[parameter] = number_in(argument)
        sizes |= {op.result: items[op.operands[0]] for op in self.items if op.operands[0] in items}
        return IntegerRanges(self.tracked, numbers, sizes)

    def edges(self, arguments: Sequence[Any]) -> Edges:
        ranges = self.ranges(arguments)
        alike: dict[object, list[tuple[Range, int]]] = {}
        edges: list[int | None] = []
        for number, op in enumerate(self.overlaps):
            origin, limit = op.operands[0], op.operands[-1]
            if ranges[op.result].point == _when_whole(op):
                edges.append(None)
            elif op.kind == "overlap" and limit.made_by("dim") and ranges[limit].point is not None:
                key = origin, op["size"], is_signed(op) and ranges[origin].low < 0
                alike.setdefault(key, []).append((ranges[limit], number))
                edges.append(next(first for end, first in alike[key] if end == ranges[limit]))
            else:
                edges.append(number)
        extents = [ranges[op.result] for op in self.clips]
        return *edges, *map(extents.index, extents)

    def trimmed(self, edges: Edges) -> Kernel:
        """The kernel without the edge handling that launches with these `edges` do not need."""
        return _Trimmer(self, edges).run()

    def facts(
        self, arguments: Sequence[Any], grid: Sequence[int], aliases: tuple[tuple[int, int], ...]
    ) -> Facts:
        ranges = self.ranges(arguments)
        arrays = dict(zip(self.kernel.body.arguments, arguments))
        return Facts(
            tuple(self._of_access(op, arrays, ranges) for op in self.accesses),
            frozenset(n for n, op in enumerate(self.narrowable) if _is_narrow(op, ranges)),
            len(grid) <= 3 and all(extent <= MAX_GRID_YZ for extent in grid[:-1]),
            aliases,
            any(splits_lines(op, arrays) for op in self.product_loads),
            frozenset(n for n, op in self.bounds.items() if ranges.holds(op)),
            bool(self.indexed) and all(is_small(each, arrays) for each in self.indexed),
            frozenset(n for n, op in self.divisions.items() if _is_unsigned(op, ranges)),
            frozenset(
                number
                for number, op in enumerate(self.accesses)
                if op in self.streams and all(grid[axis] == 1 for axis in self.streams[op])
            ),
        )

    def _of_access(
        self, op: Op, arrays: dict[Value, Geometry], ranges: IntegerRanges
    ) -> AccessFacts:
        facts = (window_facts if op in self.windows else access_facts)(op, arrays, ranges)
        return facts._replace(bins=bins_needed(op, arrays, ranges)) if op in self.tallies else facts

    def coarse(self, facts: Facts, arguments: Sequence[Any]) -> Facts:
        """The `facts` of these arguments without the finer ones, so that more calls meet them."""
        ranges, arrays = self.ranges(arguments), dict(zip(self.kernel.body.arguments, arguments))
        accesses = tuple(
            access_facts(op, arrays, ranges, trusts_bounds=False).coarse(op) for op in self.accesses
        )
        return facts._replace(
            accesses=accesses, holding=frozenset(), small_arrays=False, unsigned=frozenset()
        )


class _Trimmer(Rewriter):
    def __init__(self, analysis: FactAnalysis, edges: Edges) -> None:
        super().__init__(analysis.kernel)
        self.twins = {
            op: None if twin is None else analysis.overlaps[twin]
            for op, twin in zip(analysis.overlaps, edges)
        }
        firsts = zip(analysis.clips, edges[len(analysis.overlaps) :])
        self.equal_extents = {op: analysis.clips[first or 0] for op, first in firsts}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind == "require":
            return []
        if op.kind in ("load", "store"):
            return self.trim_access(op)
        if op not in self.twins:
            return self.copy(self.equal_extents.get(op, op))
        twin = self.twins[op]
        if twin is None:
            return [Constant(_when_whole(op), i32)]
        # A twin in a branch that was dropped has no copy to share.
        return self.copy(twin if twin.operands[-1] in self.copies else op)

    def trim_access(self, op: Op) -> Sequence[Value]:
        """Drops the skips and the mask that leave nothing out."""
        access = Access.of(op)
        skips = {axis: skip for axis, skip in access.skips.items() if not is_zero(self[skip])}
        masks = [mask for mask in access.rest[1:] if not is_true(self[mask])]
        access = access._replace(skips=skips)
        operands = [self[value] for value in (*access.place, *access.rest[:1], *masks)]
        types = [result.type for result in op.results]
        return self.builder.op(op.kind, operands, types, **access.attributes).results


def _when_whole(edge: Op) -> int:
    return int(edge["size"]) if edge.kind == "overlap" else 0


def _is_bound(test: Op) -> bool:
    """Whether it sets an index against 0, or against an array's extent."""
    low, high = (repeated_scalar(operand) or operand for operand in test.operands)
    return is_integral(low) and (is_zero(low) if test.kind == "le" else bool(high.made_by("dim")))


def _is_unsigned(division: Op, ranges: IntegerRanges) -> bool:
    return all(ranges[operand].low >= 0 for operand in division.operands)


def _addressing(op: Op) -> list[Value]:
    """The operands that say where an access goes, and not what it writes."""
    return [v for v in op.operands if v is not accessed_tile(op)]


def _narrowable(kernel: Kernel, tracked: list[Op]) -> list[Op]:
    fixed = "dim", "stride", "if", "overlap", "overhang", "cast"
    candidates = {op for op in tracked if op.kind not in fixed}
    return [
        op
        for op in kernel.body.walk()
        if (op in candidates or op.kind in _COMPARISONS)
        and any(value.dtype is i64 for value in _integers(op))
    ]


def _integers(op: Op) -> list[Value]:
    return op.operands[:3] if op.kind == "for" else op.operands + op.results


def _is_narrow(op: Op, ranges: IntegerRanges) -> bool:
    integers = [ranges[value] for value in _integers(op)]
    if op.kind == "for":  # The index takes one step past its end.
        start, stop, step = integers
        integers.append(
            Range(min(start.low, stop.low) + min(step.low, 0), stop.high + step.high, 1)
        )
    return all(interval.fits_i32 for interval in integers)
