"""Ops that make tiles, move their elements, or combine them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..core import Op, Value
from ..dtypes import boolean, convert
from ..types import SharedType, resized
from .effects import Effect, Proxy, reads
from .elementwise import ELEMENTWISE
from .kinds import Machine, declare, expect_tiles, expect_types
from .signatures import expect, optional


def _source(op: Op) -> Value:
    (source,) = op.operands
    expect_tiles(op.results)
    expect(source.dtype is op.result.dtype, "keeps its operand's dtype")
    return source


def _expect_axis(op: Op, tile: Value) -> int:
    expect(0 <= op["axis"] < tile.rank, f"has no axis {op['axis']}")
    return int(op["axis"])


def _iota_rule(op: Op) -> None:
    expect(op.result.is_tile, "gives a tile")
    expect(op.result.rank == 1 and op.result.dtype.is_integer, "gives a row of integers")


@declare("iota", "", _iota_rule)
def _iota(_: Machine, op: Op) -> Any:
    """The numbers from 0."""
    return np.arange(op.result.shape[0]).astype(op.result.dtype.numpy)


def _broadcast_rule(op: Op) -> None:
    source, shape = _source(op), op.result.shape
    expect(source.rank in (0, len(shape)), "takes a scalar, or a tile of its result's rank")
    expect(all(a in (1, b) for a, b in zip(source.shape, shape)), "stretches only axes of size 1")


@declare("broadcast", "source: tile", _broadcast_rule)
def _broadcast(_: Machine, op: Op, values: Any) -> Any:
    """Stretches a scalar, or the axes of size 1."""
    return np.broadcast_to(values, op.result.shape)


def _reshape_rule(op: Op) -> None:
    size = math.prod(_source(op).shape)
    expect(size == math.prod(op.result.shape), "keeps the number of elements")


@declare("reshape", "source: tile", _reshape_rule, scratch=optional(int))
def _reshape(_: Machine, op: Op, values: Any) -> Any:
    """The same elements, in row-major order."""
    return np.reshape(values, op.result.shape)


def _permute_rule(op: Op) -> None:
    shape = _source(op).shape
    expect(sorted(op["axes"]) == list(range(len(shape))), "names each axis once")
    expect(op.result.shape == tuple(shape[a] for a in op["axes"]), "has the wrong result shape")


@declare("permute", "source: tile", _permute_rule, axes=tuple)
def _permute(_: Machine, op: Op, values: Any) -> Any:
    """Reorders the axes."""
    return np.transpose(values, op["axes"])


def _slice_rule(op: Op) -> None:
    source = _source(op)
    axis = _expect_axis(op, source)
    size = op.result.shape[axis]
    expect(op.result.shape == resized(source.shape, axis, size), "cuts one axis only")
    ends = op["start"], op["start"] + (size - 1) * op["step"]
    expect(all(0 <= end < source.shape[axis] for end in ends), "reaches outside its operand")


@declare("slice", "source: tile", _slice_rule, axis=int, start=int, step=int, scratch=optional(int))
def _slice(_: Machine, op: Op, values: Any) -> Any:
    """Evenly spaced positions along one axis."""
    positions = op["start"] + op["step"] * np.arange(op.result.shape[op["axis"]])
    return np.take(values, positions, op["axis"])


def _cat_rule(op: Op) -> None:
    expect_tiles(op.results)
    axis, shape = _expect_axis(op, op.result), op.result.shape
    for part in op.operands:
        expect(part.dtype is op.result.dtype, "joins tiles of one dtype")
        expect(resized(part.shape, axis, shape[axis]) == shape, "joins along one axis only")
    expect(sum(part.shape[axis] for part in op.operands) == shape[axis], "has the wrong size")


@declare("cat", "parts: tile*", _cat_rule, axis=int, scratch=optional(int))
def _cat(_: Machine, op: Op, *parts: Any) -> Any:
    """Joins tiles along one axis."""
    return np.concatenate(parts, op["axis"])


def _fill_edge_rule(op: Op) -> None:
    tile, _, value = op.operands
    _expect_axis(op, tile)
    expect(value.dtype is tile.dtype, "fills with a scalar of the tile's dtype")
    expect_types(op.results, [tile], "results")


@declare(
    "fill_edge",
    "source: tile, count: i32, value: scalar",
    _fill_edge_rule,
    axis=int,
    likely=optional(bool),
)
def _fill_edge(_: Machine, op: Op, values: Any, count: Any, value: Any) -> Any:
    """Keep the first `count` positions along the axis, and put `value` in the rest."""
    filled = np.array(values)
    np.moveaxis(filled, op["axis"], 0)[max(int(count), 0) :] = value
    return filled


def _combiner_rule(op: Op) -> None:
    count = len(op.results)
    tiles, identities = op.operands[:count], op.operands[count:]
    expect_tiles(op.results)
    axis, (combiner,) = _expect_axis(op, tiles[0]), op.regions
    shape = tiles[0].shape if op.kind == "scan" else resized(tiles[0].shape, axis, 1)
    for tile, identity, result in zip(tiles, identities, op.results):
        expect(tile.shape == tiles[0].shape and result.shape == shape, "has mismatched shapes")
        expect(tile.dtype is identity.dtype is result.dtype, "has mismatched dtypes")
    expect_types(combiner.arguments, identities * 2, "combiner arguments")
    expect_types(combiner.yielded, identities, "combiner results")
    for inner in combiner.ops[:-1]:
        expect(inner.kind in ELEMENTWISE and inner.result.is_scalar, "combines by scalar math")


def _combine(machine: Machine, op: Op, earlier: list[Any], later: list[Any]) -> list[Any]:
    """Run the scalar combiner on whole arrays at once."""
    combined = machine.run(op.regions[0], earlier + later)
    return [np.broadcast_to(values, earlier[0].shape) for values in combined]


@declare(
    "reduce",
    "tiles: tile[results], identities: scalar[results]",
    _combiner_rule,
    regions=1,
    axis=int,
    scratch=optional(int),
    across_cluster=optional(bool),
)
def _reduce(machine: Machine, op: Op, *operands: Any) -> Any:
    """Combines along an axis, which stays with size 1. The region joins two tuples of scalars."""
    rows = [np.moveaxis(tile, op["axis"], 0) for tile in operands[: len(op.results)]]
    while (size := len(rows[0])) > 1:
        pairs = _combine(machine, op, [r[: size - 1 : 2] for r in rows], [r[1::2] for r in rows])
        rows = [np.concatenate([pair, row[size // 2 * 2 :]]) for pair, row in zip(pairs, rows)]
    return [np.moveaxis(row, 0, op["axis"]) for row in rows]


@declare(
    "scan",
    "tiles: tile[results], identities: scalar[results]",
    _combiner_rule,
    regions=1,
    axis=int,
    reverse=bool,
    scratch=optional(int),
)
def _scan(machine: Machine, op: Op, *operands: Any) -> Any:
    """The running totals of a `reduce`."""
    order = slice(None, None, -1 if op["reverse"] else 1)
    rows = [np.moveaxis(tile, op["axis"], 0)[order] for tile in operands[: len(op.results)]]
    reach = 1
    while reach < len(rows[0]):
        sums = _combine(machine, op, [r[:-reach] for r in rows], [r[reach:] for r in rows])
        rows = [np.concatenate([row[:reach], done]) for row, done in zip(rows, sums)]
        reach *= 2
    return [np.moveaxis(row[order], 0, op["axis"]) for row in rows]


ENGINES = "tcgen05", "wgmma", "mma_sync", "mma_f64", "fma"
_FACTOR_READS = [
    effect
    for side in ("left", "right")
    for effect in (
        reads(side, when=("asynchronous", False)),
        reads(side, when=("asynchronous", True), proxy=Proxy.ASYNC, until="wait_mma"),
    )
]


class Product(NamedTuple):
    """The operands of an `mma`."""

    left: Value
    right: Value
    accumulator: Value

    @staticmethod
    def of(op: Op) -> Product:
        return Product(*op.operands[:3])


def scales_of(product: Op) -> list[Value]:
    """Of the rows and of the columns, each with the summed axis last; or none."""
    return product.operands[3:]


def combiner_kind(op: Op) -> str | None:
    """The one op by which a reduction or a scan combines, such as `add`."""
    (region,) = op.regions
    inner = region.ops[0]
    is_plain = len(region.ops) == 2 and set(inner.operands) == set(region.arguments)
    is_plain = is_plain and region.yielded == inner.results
    return inner.kind if is_plain and inner.kind in ("add", "maximum", "minimum") else None


def is_any_or_all(op: Op) -> bool:
    """Whether it reduces one tile of bools by `or` or by `and`."""
    if op.kind != "reduce" or len(op.results) != 1 or op.result.dtype is not boolean:
        return False
    (region,) = op.regions
    combining = region.yielded[0].made_by("or", "and")
    return combining is not None and combining.operands == region.arguments


def is_asynchronous(op: Op) -> bool:
    """Whether `op` is an mma whose result can be read only after a `wait_mma`."""
    return bool(op.attributes.get("asynchronous")) and "delegated" not in op.attributes


def _mma_rule(op: Op) -> None:
    a, b, accumulator, *scales = op.operands
    expect(len(scales) in (0, 2), "needs scales for both factors or for neither")
    expect(a.rank == b.rank == accumulator.rank == 2, "multiplies matrices")
    expect(a.dtype is b.dtype, "needs operands of one dtype")
    expect(a.dtype.is_float == accumulator.dtype.is_float, "cannot mix floats and integers")
    expect(accumulator.dtype.bits >= max(32, a.dtype.bits), "needs a wide accumulator")
    expect_types(op.results, [accumulator], "results")
    if not isinstance(b.type, SharedType):  # Buffers are padded, and may be transposed.
        expect(a.shape[1] == b.shape[0], "has mismatched inner sizes")
        expect(accumulator.shape == (a.shape[0], b.shape[1]), "has the wrong accumulator shape")


@declare(
    "mma",
    "left: factor, right: factor, accumulator: held, scales: held*",
    _mma_rule,
    Effect.PURE,
    *_FACTOR_READS,
    engine=optional(*ENGINES),
    asynchronous=optional(bool),
    delegated=optional(bool),
    detached=optional(bool),
    negated=optional(bool),
    overlaps=optional(bool),
    k=optional(int),
    warps=optional(tuple),
    transposed=optional(tuple),
)
def _mma(_: Machine, op: Op, a: Any, b: Any, accumulator: Any) -> Any:
    """`left @ right + accumulator`. Scheduling gives it its attributes, and may use buffers.
    A `negated` product is subtracted.
    One that `overlaps` may still be running when the next trip's starts. The sums of one that
    is `detached` leave their loop through copies. An `issuer` runs one that is `delegated`.
    Scheduling may also give it the `scales` of its rows and of its columns, and then counts `k`
    in bytes."""
    wide = np.float64 if op.result.dtype.is_float else np.int64
    product = a.astype(wide) @ b.astype(wide) * (-1 if "negated" in op.attributes else 1)
    return convert(product + accumulator.astype(wide), op.result.dtype)
