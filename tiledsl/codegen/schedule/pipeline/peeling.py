"""Splits a loop of matrix products, so that most trips run with no edges and no masks.

Even a branch that is never taken stops ptxas from overlapping the work on its two sides. Tests
that are linear in the index come out the cheap way for one run of trips: tiles are whole, and
a causal or windowed mask keeps everything. That run gets a loop of its own, without them.
It is entered only if the factors that scale its maxima are positive, so they apply afterwards.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....ir.core import Constant, Kernel, Op, Region, Value, number_of
from ....ir.dtypes import boolean, i32, i64
from ....ir.ops.control import Loop, ends_early
from ....ir.rewrite import Rewriter
from ...advice import Miss, Remedy
from ...engines import uses_tensor_cores
from ...journal import remark
from ..context import PassContext
from .linear import Linear, Reader, total


def peel_edges(kernel: Kernel, context: PassContext) -> Kernel:
    """Gives the trips that need no edge and no mask a loop of their own."""
    return _Peeler(kernel).run() if kernel.find("mma") else kernel


class _Outcome(NamedTuple):
    """`op` gives `value` in the trips where `excess` is 0 or less at every position."""

    op: Op
    value: Constant
    excess: Linear
    origin: Linear | None = None
    """For an edge: where the tile starts, which must not be negative either."""


def _can_split(loop: Op) -> bool:
    (body,) = loop.regions
    # A wait with no operands may leave accumulators in flight from trip to trip.
    is_settled = all(op.operands or not op["pending"] for op in body.ops if op.kind == "wait_mma")
    has_product = any(map(uses_tensor_cores, body.ops))
    return (
        has_product and is_settled and not ends_early(loop) and number_of(Loop.of(loop).step) == 1
    )


def _outcomes(body: Region, reader: Reader) -> list[_Outcome]:
    found = {
        outcome.op: outcome
        for op in body.ops
        for outcome in _savings(op, reader)
        if outcome.excess.slope(reader.index) and outcome.excess.safe_size > 0
    }
    return list(found.values())


def _savings(op: Op, reader: Reader) -> Iterator[_Outcome]:
    """The outcomes with which `op` has nothing to do."""
    if op.kind == "fill_edge" and (overlap := op.operands[1].made_by("overlap")):
        origin, limit = map(reader.read, overlap.operands)
        if origin and limit and origin.slope(reader.index) > 0:
            size = overlap["size"]
            yield _Outcome(overlap, Constant(size, i32), origin + size - limit, origin)
    elif op.kind == "select" and op.operands[1].is_tile != op.operands[2].is_tile:
        outcomes = list(_making(op.operands[0], op.operands[1].is_tile, reader))
        if not outcomes and op.operands[0].made_by("lt", "le", "and", "or", "broadcast"):
            reason = "it is not a comparison of sums of iotas, scalars and the loop's index"
            remark(op.location, Miss.UNMASKED_TRIPS, reason, Remedy.BRANCH_ON_INDEX)
        yield from outcomes
    elif op.kind == "if" and any(result.is_tile for result in op.results):
        first, second = (len(arm.ops) == 1 for arm in op.regions)
        if first != second:
            yield from _making(op.operands[0], first, reader)


def _making(condition: Value, wanted: bool, reader: Reader, depth: int = 8) -> Iterator[_Outcome]:
    if (op := condition.op) is None or not depth:
        return
    if op.kind in ("and" if wanted else "or", "not", "broadcast", "reshape", "permute"):
        for operand in op.operands:
            yield from _making(operand, wanted != (op.kind == "not"), reader, depth - 1)
    elif op.kind == "le" and (overhang := op.operands[0].made_by("overhang")):
        if wanted and op.operands[1].made_by("iota") and (at := reader.read(overhang.operands[0])):
            yield _Outcome(overhang, Constant(0, i32), at * -1)
    elif op.kind in ("lt", "le"):
        left, right = map(reader.read, op.operands[:: 1 if wanted else -1])
        if left and right:
            is_strict = (op.kind == "lt") == wanted
            yield _Outcome(op, Constant(wanted, boolean), left - right + int(is_strict))


def _factor_before_maximum(op: Op) -> Value | None:
    """The scalar `c` in `max(t * c)`, where edges and masks may lie between the two."""
    if op.kind != "reduce" or [inner.kind for inner in op.regions[0].ops] != ["maximum", "yield"]:
        return None
    tile, identity = op.operands[0], op.operands[-1]
    if op.regions[0].ops[0].operands != op.regions[0].arguments or number_of(identity) != -math.inf:
        return None
    while mask := tile.made_by("fill_edge", "select", "if"):
        idle = [arm.yielded[0] for arm in mask.regions if len(arm.ops) == 1]
        kept = idle if mask.regions else mask.operands[mask.kind == "select" :]
        if not (kept := [value for value in kept if value.is_tile]):
            return None
        tile = kept[0]
    product = tile.made_by("mul")
    return next((v for v in product.operands if v.is_scalar), None) if product else None


class _Peeler(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.known: dict[Op, Constant] = {}
        self.factors: dict[Op, Value] = {}
        self.edges: set[Op] = set()

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.known:
            return [self.builder.value("broadcast", [self.known[op]], op.result.type)]
        if op in self.factors:
            return self.scaled_after(op, self[self.factors[op]])
        if op.kind == "fill_edge" and op.operands[1].op in self.edges:
            return self.copy(op, likely=True)
        return self.split(op) if op.kind == "for" and _can_split(op) else self.copy(op)

    def scaled_after(self, op: Op, factor: Value) -> Sequence[Value]:
        """Rounding keeps order, so this gives the same bits."""
        tile, identity = self.operands(op)
        if (product := tile.made_by("mul")) is None or factor not in product.operands:
            return self.copy(op)
        (greatest,) = self.copy(op, [next(v for v in product.operands if v.is_tile), identity])
        return [self.builder.elementwise("mul", greatest, factor)]

    def split(self, loop: Op) -> Sequence[Value]:
        (body,), reader = loop.regions, Reader(loop)
        outcomes = _outcomes(body, reader)
        factors = {
            op: factor
            for op in body.ops
            if (factor := _factor_before_maximum(op)) and factor not in reader.inside
        }
        if not outcomes and not factors:
            return self.copy(loop)
        start, stop, step, *carried = self.operands(loop)
        first, last = self.cheap_trips(loop, outcomes, [self[each] for each in factors.values()])
        self.edges.update(outcome.op for outcome in outcomes)
        if first != start:
            carried = self.copy(loop, [start, first, step, *carried], edge=True)
        outer = self.known, self.factors
        self.known = self.known | {outcome.op: outcome.value for outcome in outcomes}
        self.factors = self.factors | factors
        carried = self.copy(loop, [first, last, step, *carried])
        self.known, self.factors = outer
        return carried if last == stop else self.copy(loop, [last, stop, step, *carried], edge=True)

    def cheap_trips(
        self, loop: Op, outcomes: list[_Outcome], factors: list[Value]
    ) -> tuple[Value, Value]:
        build, index = self.builder, Loop.of(loop).counter
        calculate = build.elementwise
        start, stop = (build.cast(self[bound], i64) for bound in Loop.of(loop).bounds[:2])
        first, last, tests = start, stop, []
        safe_size = min((each.excess.safe_size for each in outcomes), default=0)
        scalars = [start, stop] if outcomes else []
        for _, _, excess, origin in outcomes:
            terms = [(self[value], weight) for value, weight in excess.terms if value is not index]
            scalars += [build.cast(value, i64) for value, _ in terms]
            rest, slope = total(build, terms, excess.high), excess.slope(index)
            trips = calculate("floordiv", calculate("neg", rest), abs(slope))
            if slope > 0:
                last = calculate("minimum", last, calculate("add", trips, 1))
            else:
                first = calculate("maximum", first, calculate("neg", trips))
            if origin is not None:
                terms = [(start if v is index else self[v], weight) for v, weight in origin.terms]
                tests.append(calculate("le", 0, total(build, terms, origin.low)))
        for value in dict.fromkeys(scalars):
            tests += [calculate("le", -safe_size, value), calculate("le", value, safe_size)]
        for factor in factors:
            infinity = Constant(math.inf, factor.dtype)
            tests += [calculate("lt", 0, factor), calculate("lt", factor, infinity)]
        for test in tests:
            last = calculate("select", test, last, start)
        if first != start:
            first = calculate("maximum", start, calculate("minimum", first, stop))
        last = calculate("maximum", first, last) if outcomes else last
        return build.cast(first, index.dtype), build.cast(last, index.dtype)
