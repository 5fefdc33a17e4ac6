"""Reductions and scans. They skip missing positions."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import CompileError
from ..ir.builder import Builder
from ..ir.core import Constant, Op, Region, Value
from ..ir.dtypes import DType, boolean, f32, i32, tf32
from ..ir.ops.elementwise import ELEMENTWISE
from ..ir.types import TileType, resized
from . import arithmetic, functions, gaps, gradients, shapes, weak
from . import promotion as rules
from .context import builder, kernel_only, trace
from .tiles import Operand, Tile, describe

Axes = int | Sequence[int] | None


class _Combination:
    """The operands of a `reduce` or `scan`, which are single or in tuples."""

    def __init__(self, t: Any, identity: Any, fn: Callable[..., Any]) -> None:
        self.is_tuple, self.fn = isinstance(t, tuple), fn
        self.tiles = [rules.as_tile(tile) for tile in self.unpack(t)]
        identities = self.unpack(identity)
        if not self.tiles or len(identities) != len(self.tiles):
            raise CompileError("give one identity for each tile")
        self.shape = rules.broadcast_shapes(*(tile.shape for tile in self.tiles))
        self.tiles = [shapes.broadcast(tile, self.shape) for tile in self.tiles]
        self.identities = [arithmetic.filler(i, t.dtype) for i, t in zip(identities, self.tiles)]
        self.gaps = gaps.union(*(tile._gaps for tile in self.tiles))

    def unpack(self, item: Any) -> list[Any]:
        return list(item) if self.is_tuple and isinstance(item, tuple) else [item]

    def pack(self, items: Sequence[Tile]) -> Any:
        return tuple(items) if self.is_tuple else items[0]

    def filled(self, axes: Sequence[int]) -> list[Value]:
        skipped = gaps.crossing(self.gaps, axes)
        return [gaps.filled(t._value, skipped, i) for t, i in zip(self.tiles, self.identities)]

    def run(self, kind: str, values: list[Value], axis: int, **attributes: Any) -> list[Value]:
        build, shape = builder(), values[0].shape
        if shape[axis] == 1:
            return values
        shape = resized(shape, axis, 1) if kind == "reduce" else shape
        types, location = [TileType(value.dtype, shape) for value in values], build.location
        combiner = self.combiner(build)
        build.location = location
        operands = values + self.identities
        return build.op(kind, operands, types, [combiner], axis=axis, **attributes).results

    def combiner(self, build: Builder) -> Region:
        earlier, later = ([Value(i.type) for i in self.identities] for _ in range(2))
        with build.region(*earlier, *later) as region:
            pair = (self.pack([Tile(value) for value in side]) for side in (earlier, later))
            was_combining, trace().is_combining = trace().is_combining, True
            results = self.unpack(trace().call(self.fn, *pair))
            trace().is_combining = was_combining
            if len(results) != len(earlier):
                raise CompileError(f"the combining function must return {len(earlier)} values")
            build.finish([_as_combined(r, value.dtype) for r, value in zip(results, earlier)])
        region.ops = _without_branches(region.ops)
        return region


def _as_combined(result: Any, dtype: DType) -> Value:
    rules.as_scalar(result, "what the combining function returns")
    if rules.promote([result, Tile(Constant(0, dtype))]) is not dtype:
        raise CompileError(
            f"the combining function takes {dtype} but returns {describe(result)};"
            " convert the tile with .astype first"
        )
    return rules.coerce(result, dtype)


def _without_branches(ops: list[Op]) -> list[Op]:
    """Each thread combines its own values, so both arms of an `if` run and one is selected."""
    flat = []
    for op in ops:
        if op.kind == "if":
            for branch in op.regions:
                flat += [inner for inner in _without_branches(branch.ops) if inner.kind != "yield"]
            for result, *arms in zip(op.results, *(branch.yielded for branch in op.regions)):
                result.op = Op("select", [*op.operands, *arms], location=op.location)
                result.op.results.append(result)
                flat.append(result.op)
        elif op.kind == "yield" or (op.kind in ELEMENTWISE and op.result.is_scalar):
            flat.append(op)
        else:
            raise CompileError("a combining function may only do math on scalars", op.location)
    return flat


def _axes(axis: Axes, rank: int) -> tuple[int, ...]:
    return tuple(range(rank)) if axis is None else rules.as_axes(axis, rank)


@kernel_only
def reduce(
    t: Any, axis: Axes, identity: Any, fn: Callable[[Any, Any], Any], keepdims: bool = False
) -> Any:
    """Combine along `axis` with `fn`, which must be associative and commutative.

    `t` and `identity` may be tuples; `fn` then takes and returns tuples.
    """
    combination = _Combination(t, identity, fn)
    axes = _axes(axis, len(combination.shape))
    values = combination.filled(axes)
    whole = values[0]
    for each in sorted(axes):
        values = combination.run("reduce", values, each)
    if fn in (functions.maximum, functions.minimum) and trace().keeps_rules:
        values = _with_even_ties(combination, whole, axes, values)
    missing = gaps.surviving(combination.gaps, combination.shape, axes)
    kept = [size for a, size in enumerate(values[0].shape) if keepdims or a not in axes]
    return combination.pack([shapes.reshape(Tile(value, missing), kept) for value in values])


def _with_even_ties(
    combination: _Combination, whole: Value, axes: Sequence[int], results: list[Value]
) -> list[Value]:
    """For the gradient of an extreme, several axes are one."""
    if not whole.dtype.is_float or builtins.sum(whole.shape[axis] > 1 for axis in axes) < 2:
        return results
    build, kept = builder(), [axis for axis in range(whole.rank) if axis not in axes]
    shape = *(whole.shape[axis] for axis in kept), math.prod(whole.shape[axis] for axis in axes)
    flat = build.reshape(build.permute(whole, (*kept, *axes)), shape)
    twin = build.reshape(combination.run("reduce", [flat], len(kept))[0], results[0].shape)
    return list(gradients.with_rule(results, [twin], lambda g: [g], twins=True))


@kernel_only
def scan(
    t: Any, axis: int, identity: Any, fn: Callable[[Any, Any], Any], reverse: bool = False
) -> Any:
    """The inclusive running combination by `fn(earlier, later)`, which must be associative.

    With `reverse`, the last position is the earliest. Missing positions stay missing.
    """
    combination = _Combination(t, identity, fn)
    axis = rules.as_axis(axis, len(combination.shape))
    values = combination.run("scan", combination.filled([axis]), axis, reverse=bool(reverse))
    return combination.pack([Tile(value, combination.gaps) for value in values])


def _widened(t: Operand, dtype: DType | None = None) -> Tile:
    tile = rules.as_tile(t) if dtype is None else arithmetic.astype(t, dtype)
    return tile.astype(rules.accumulator_dtype(tile.dtype))


def converted(t: Tile, dtype: DType | None) -> Tile:
    return t if dtype is None else t.astype(dtype)


def as_floats(t: Operand, dtype: DType | None = None) -> Tile:
    """`t` in f32 or f64, by way of `dtype`."""
    if dtype is not None and not rules.as_dtype(dtype).is_float:
        raise CompileError(
            f"this is worked in floats, not {dtype}; convert its result with .astype"
        )
    tile = rules.as_tile(t) if dtype is None else arithmetic.astype(t, dtype)
    floats = _widened(tile) if tile.dtype.is_float else tile.astype(f32)
    return weak.with_twin(floats, [tile], lambda wide: wide)


def _reduced(t: Tile, axis: Axes, identity: Operand, fn: Any, keepdims: bool) -> Tile:
    result: Tile = reduce(t, axis, identity, fn, keepdims)
    return result


@kernel_only
@weak.preserved
def sum(
    t: Operand, axis: Axes = None, keepdims: bool = False, *, dtype: DType | None = None
) -> Tile:
    """The sum. Types under 32 bits accumulate in, and give, f32 or i32."""
    return converted(_reduced(_widened(t, dtype), axis, 0, operator.add, keepdims), dtype)


@kernel_only
@weak.preserved
def prod(
    t: Operand, axis: Axes = None, keepdims: bool = False, *, dtype: DType | None = None
) -> Tile:
    """The product. Types under 32 bits accumulate in, and give, f32 or i32."""
    return converted(_reduced(_widened(t, dtype), axis, 1, operator.mul, keepdims), dtype)


@kernel_only
@weak.preserved
def mean(
    t: Operand, axis: Axes = None, keepdims: bool = False, *, dtype: DType | None = None
) -> Tile:
    """The sum divided by the number of positions present, as a float."""
    tile = as_floats(t, dtype)
    axes = _axes(axis, tile.ndim)
    skipped = gaps.crossing(tile._gaps, axes)
    count: Any = 1
    if builtins.all(gap.is_edge for gap in skipped):
        for each in axes:
            along: Any = tile.shape[each]
            for gap in gaps.crossing(skipped, [each]):
                along = functions.minimum(along, Tile(gap.value))
            count = count * along
    else:
        count = sum(Tile(shapes.ones(tile.shape, i32)._value, skipped), axes, keepdims)
    return converted(sum(tile, axes, keepdims) / count, dtype)


@weak.preserved
def _extreme(t: Operand, axis: Axes, keepdims: bool, greatest: bool) -> Tile:
    tile = rules.as_tile(t)
    tile = tile.astype(f32) if tile.dtype is tf32 else tile
    low, high = (-math.inf, math.inf) if tile.dtype.is_float else tile.dtype.limits
    pick = functions.maximum if greatest else functions.minimum
    return _reduced(tile, axis, low if greatest else high, pick, keepdims)


@kernel_only
def max(t: Operand, axis: Axes = None, keepdims: bool = False) -> Tile:
    """The greatest value; NaN if there is one."""
    return _extreme(t, axis, keepdims, greatest=True)


@kernel_only
def min(t: Operand, axis: Axes = None, keepdims: bool = False) -> Tile:
    """The least value; NaN if there is one."""
    return _extreme(t, axis, keepdims, greatest=False)


@kernel_only
def any(t: Operand, axis: Axes = None, keepdims: bool = False) -> Tile:
    """Whether some value is not zero."""
    return max(arithmetic.astype(t, boolean), axis, keepdims)


@kernel_only
def all(t: Operand, axis: Axes = None, keepdims: bool = False) -> Tile:
    """Whether no value is zero."""
    return min(arithmetic.astype(t, boolean), axis, keepdims)


def _running(t: Tile, axis: int | None, identity: Operand, fn: Any, reverse: bool) -> Tile:
    """With no axis, it runs through the flattened tile."""
    t, axis = (t.reshape(-1), 0) if axis is None else (t, axis)
    result: Tile = scan(t, axis, identity, fn, reverse)
    return result


@kernel_only
@weak.preserved
def cumsum(
    t: Operand, axis: int | None = None, reverse: bool = False, *, dtype: DType | None = None
) -> Tile:
    """The running sum. Types under 32 bits accumulate in, and give, f32 or i32."""
    return converted(_running(_widened(t, dtype), axis, 0, operator.add, reverse), dtype)


@kernel_only
@weak.preserved
def cumprod(
    t: Operand, axis: int | None = None, reverse: bool = False, *, dtype: DType | None = None
) -> Tile:
    """The running product. Types under 32 bits accumulate in, and give, f32 or i32."""
    return converted(_running(_widened(t, dtype), axis, 1, operator.mul, reverse), dtype)
