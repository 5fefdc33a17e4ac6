"""The rules for ops that choose, move, combine or multiply the elements of tiles."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...ir.core import Op, Value, number_of
from ...ir.dtypes import bf16, i32
from ...ir.ops.memory import READS
from ...ir.ops.sums import wide_dtype
from ...ir.ops.tiles import combiner_kind
from ...ir.types import TileType, resized
from ..terms import Term, zeros
from .cotangents import Cotangent, Mask, Zeros, edges_of, masks_of, zeroed

_SINGULAR = {"div", "rcp", "fmod", "sqrt", "rsqrt", "pow", "log", "log2", "log1p"}
_SINGULAR |= {"for", "if", "inline_ptx", "bitcast"}


class Part(NamedTuple):
    """The cotangent of a slice. It waits for those of the other slices, which may fill its tile."""

    cotangent: Cotangent
    axis: int
    places: range


Rule = Callable[[Op, int, Cotangent, Sequence[Value], Value], Cotangent | Part]
"""Takes an op, the place of an operand, the result's cotangent, the operands and the result."""
RULES: dict[str, Rule] = {}


def _rule(kind: str) -> Callable[[Rule], Rule]:
    return functools.partial(RULES.setdefault, kind)


@_rule("cast")
@_rule("broadcast")
def _unchanged(op: Op, place: int, g: Cotangent, *_: object) -> Cotangent:
    """Every cotangent is then summed to its operand's shape, and cast."""
    return g


@_rule("reshape")
def _reshape(op: Op, place: int, g: Cotangent, *_: object) -> Cotangent:
    return g.reshaped(op.operands[0].shape)


@_rule("permute")
def _permute(op: Op, place: int, g: Cotangent, *_: object) -> Cotangent:
    return g.permuted(tuple(map(op["axes"].index, range(op.result.rank))))


@_rule("slice")
def _slice(op: Op, place: int, g: Cotangent, *_: object) -> Part:
    start, step, axis = op["start"], op["step"], op["axis"]
    places = range(start, start + step * op.result.shape[axis], step)
    if step < 0:
        return Part(g.sliced(axis, range(len(places))[::-1]), axis, places[::-1])
    return Part(g, axis, places)


@_rule("cat")
def _cat(op: Op, place: int, g: Cotangent, *_: object) -> Cotangent:
    *before, size = (part.shape[op["axis"]] for part in op.operands[: place + 1])
    return g.sliced(op["axis"], range(sum(before), sum(before) + size))


@_rule("select")
def _select(op: Op, place: int, g: Cotangent, operands: Sequence[Value], _: Value) -> Cotangent:
    return g.masked(masks_of(g.build, operands[0], wanted=place == 1))


@_rule("fill_edge")
def _fill_edge(op: Op, place: int, g: Cotangent, operands: Sequence[Value], _: Value) -> Cotangent:
    build, shape, axis = g.build, op.result.shape, op["axis"]
    if place == 0:
        return g.masked(edges_of(build, operands[1], axis, shape[axis]))
    return g.masked(masks_of(build, Mask(operands[1], axis).kept(build, shape), wanted=False))


@_rule("reduce")
def _reduce(op: Op, place: int, g: Cotangent, operands: Sequence[Value], y: Value) -> Cotangent:
    """The elements that tie for an extreme share its gradient evenly."""
    build, tile = g.build, operands[0]
    if combiner_kind(op) == "add":
        return g.moved(build.broadcast(g.tile, tile.shape))
    ties = Term(build, tile).equals(build.broadcast(y, tile.shape))
    share = Term(build, g.tile) / build.sum(ties.astype(g.tile.dtype).value, op["axis"])
    return g.holding(build.broadcast(share.value, tile.shape)).masked([Mask(ties.value)])


@_rule("scan")
def _running_sum(op: Op, place: int, g: Cotangent, *_: object) -> Cotangent:
    build, axis = g.build, op["axis"]
    g = g.without(lambda mask: axis in mask.axes and (op["reverse"] or mask.axis is None))
    g = g.applied(lambda mask: mask.axis == axis)
    zero = zeros(build, TileType(g.tile.dtype))
    with build.region(Value(zero.type), Value(zero.type)) as combiner:
        build.finish([build.elementwise("add", *combiner.arguments)])
    details = {"axis": axis, "reverse": not op["reverse"]}
    return g.moved(build.op("scan", [g.tile, zero], [g.tile.type], [combiner], **details).result)


@_rule("mma")
def _mma(op: Op, place: int, g: Cotangent, operands: Sequence[Value], _: Value) -> Cotangent:
    """The cotangent is rounded as the factors were, so that its products use the same engine."""
    if place == 2:
        return g
    build, other, along = g.build, operands[1 - place], 1 - place
    dtype = bf16 if other.dtype.is_fp8 else other.dtype
    # Zeros in the cotangent must not meet what the other factor holds at a missing position.
    other = zeroed(build, build.cast(other, dtype), [m for m in g.masks if m.axes == {along}])
    if g.zeros is Zeros.MASKS and _may_be_singular(other):  # Some rows of zeros may be masks.
        counts = build.sum((~Term(build, g.value).equals(0)).astype(i32).value, 1 - along)
        other = zeroed(build, other, [Mask((Term(build, counts) > 0).value)])
    factors = [build.cast(g.value, dtype), build.permute(other, (1, 0))]
    factors[0].name = factors[0].name or g.tile.name
    start = zeros(build, TileType(g.tile.dtype, op.operands[place].shape))
    tile = build.value("mma", [*factors[:: -1 if place else 1], start], start.type)
    return g.applied().combined_along({along}).holding(tile)


def _may_be_singular(tile: Value) -> bool:
    """Whether the zeros that a load gives at missing positions may have become NaN or infinite."""
    pending = [tile]
    for value in pending:
        if (op := value.op) is None:
            if value.is_tile or not math.isfinite(number_of(value) or 0):
                return True
        elif op.kind in _SINGULAR:
            return True
        elif op.kind not in READS:
            pending += [each for each in op.operands if each.dtype.is_float and each not in pending]
    return False


def total(terms: Sequence[Cotangent | Part], value: Value) -> Cotangent:
    """The sum of all that flows back to `value`."""
    wholes, groups = [each for each in terms if isinstance(each, Cotangent)], list[list[Part]]()
    parts = sorted((each for each in terms if isinstance(each, Part)), key=lambda p: p.places.start)
    for part in parts:
        group = next((group for group in groups if _follows(part, group[-1], value)), None)
        if group is None:
            groups.append([part])
        else:
            group.append(part)
    return functools.reduce(operator.add, wholes + [_joined(group, value) for group in groups])


def _step(part: Part) -> int:
    return part.places.step if len(part.places) > 1 else 1


def _interleaves(part: Part, value: Value) -> bool:
    return len(part.places) * _step(part) == value.shape[part.axis]


def _follows(part: Part, last: Part, value: Value) -> bool:
    """Whether one `cat` can hold both."""
    if (part.axis, _step(part)) != (last.axis, _step(last)):
        return False
    if _step(part) == 1:
        return part.places.start > last.places[-1]
    return _interleaves(part, value) and _interleaves(last, value) and part.places != last.places


def _joined(parts: Sequence[Part], value: Value) -> Cotangent:
    (first, axis, places), step = parts[0], _step(parts[0])
    size, shape = value.shape[axis], first.tile.shape
    if step == 1:
        return _laid_out([(part.places.start, part.cotangent) for part in parts], axis, size)
    # Spaced positions are a column of the axis, once that is cut into rows of `step`.
    column = (*shape[: axis + 1], 1, *shape[axis + 1 :])
    start = 0 if _interleaves(parts[0], value) else places.start
    columns = [(part.places.start - start, part.cotangent.reshaped(column)) for part in parts]
    spread = _laid_out(columns, axis + 1, step).reshaped(resized(shape, axis, len(places) * step))
    spread = spread.sliced(axis, range(min(len(places) * step, size - start)))
    return _laid_out([(start, spread)], axis, size)


def _laid_out(parts: Sequence[tuple[int, Cotangent]], axis: int, size: int) -> Cotangent:
    """Each part lies from its start, with zeros between."""
    first = parts[0][1]
    if first.tile.shape[axis] == size:
        return first
    build, tiles, end = first.build, list[Value](), 0
    shared = {m for m in first.masks if axis not in m.axes and all(m in g.masks for _, g in parts)}
    level, pending = Zeros.NOTHING, set[Mask]()

    def pad_to(start: int) -> None:
        nonlocal level
        if start > end:
            shape, level = resized(first.tile.shape, axis, start - end), Zeros.MASKS
            tiles.append(zeros(build, TileType(first.tile.dtype, shape)))

    for start, given in parts:
        pad_to(start)
        g = given.without(lambda mask: mask not in shared)
        tiles.append(g.tile)
        level, pending, end = max(level, g.zeros), pending | g.pending, start + g.tile.shape[axis]
    pad_to(size)
    return replace(g, tile=build.cat(tiles, axis), pending=frozenset(pending), zeros=level)


def fitted(g: Cotangent, operand: Value) -> Cotangent:
    g = g.summed_to(operand.shape)
    return g.moved(g.build.cast(g.tile, wide_dtype(operand.dtype)))
