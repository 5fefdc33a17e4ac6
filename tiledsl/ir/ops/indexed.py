"""Ops that reach global memory by a tile of indices: gather, scatter and atomics.

The mask and each index is a scalar or has the op's shape. Indices are inside the array wherever the
mask is true.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..core import Op, Value
from ..dtypes import DType, boolean, convert
from .effects import Effect, reads, writes
from .kinds import Machine, declare, expect_tiles
from .memory import ACCESS_FACTS
from .signatures import expect, one_of, optional

INDEXED = ("gather", "scatter", "atomic")
INDEXING = "array: array, mask: tile, indices: tile[axes]"


def _swap_if_equal(old: Any, new: Any, expected: Any) -> Any:
    bits = f"u{old.itemsize}"
    return np.where(old.view(bits) == expected.view(bits), new, old)


ATOMIC_OPERATIONS: dict[str, Any] = {
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exchange": lambda old, new: new,
    "cas": _swap_if_equal,
}


def has_atomic(operation: str, dtype: DType) -> bool:
    return dtype.bits >= 16 and (dtype.is_integer or operation not in ("and", "or", "xor"))


def elementwise_kind(operation: str) -> str:
    """The op that combines two values as an atomic `operation` does."""
    return {"max": "maximum", "min": "minimum"}.get(operation, operation)


class Indexing(NamedTuple):
    array: Value
    mask: Value
    indices: list[Value]
    values: list[Value]

    @staticmethod
    def of(op: Op) -> Indexing:
        array, mask, *others = op.operands
        return Indexing(array, mask, others[: array.rank], others[array.rank :])


def _indexed_rule(op: Op) -> None:
    array, mask, indices, values = Indexing.of(op)
    expect_tiles(op.results)
    operation = op.attributes.get("operation")
    count = {"gather": 0, "scatter": 1}.get(op.kind, 1 + (operation == "cas"))
    expect(len(values) == count, "has the wrong number of operands")
    expect(len(op.results) == (op.kind != "scatter"), "has the wrong number of results")
    expect(mask.dtype is boolean, "needs a bool mask")
    expect(all(index.dtype.name in ("i32", "i64") for index in indices), "needs i32 or i64 indices")
    data = values + op.results
    expect(all((v.dtype, v.shape) == (array.dtype, data[0].shape) for v in data), "has bad values")
    expect(all(v.shape in ((), data[0].shape) for v in (mask, *indices)), "has mismatched shapes")
    if op.kind == "atomic":
        is_known = has_atomic(op["operation"], array.dtype)
        expect(is_known and op.result.shape, f"cannot {operation} {array.dtype} like this")


def chosen(array: Any, shape: tuple[int, ...], mask: Any, indices: Any) -> tuple[Any, Any]:
    """The mask, and the indices of its true positions. An axis of extent 1 repeats."""
    mask = np.broadcast_to(mask, shape)
    places = [np.broadcast_to(i, shape)[mask] * (n != 1) for i, n in zip(indices, array.shape)]
    return mask, tuple(places)


@declare(
    "gather",
    INDEXING,
    _indexed_rule,
    Effect.READS,
    reads("array"),
    **ACCESS_FACTS,
    read_only=optional(bool),
    fill=optional(int),
)
def _gather(_: Machine, op: Op, array: Any, mask: Any, *indices: Any) -> Any:
    """The elements at the indices, and zero or else the integer `fill` where the mask is false."""
    tile = np.full(op.result.shape, op.attributes.get("fill", 0), array.dtype)
    mask, places = chosen(array, tile.shape, mask, indices)
    tile[mask] = array[places]
    return tile


@declare(
    "scatter",
    f"{INDEXING}, values: tile",
    _indexed_rule,
    Effect.WRITES,
    writes("array"),
    **ACCESS_FACTS,
)
def _scatter(_: Machine, op: Op, array: Any, mask: Any, *operands: Any) -> Any:
    """Writes the elements at the indices, where the mask is true."""
    tile = np.asarray(operands[-1])
    mask, places = chosen(array, tile.shape, mask, operands[:-1])
    array[places] = tile[mask]
    return []


@declare(
    "atomic",
    f"{INDEXING}, values: tile, expected: tile?",
    _indexed_rule,
    Effect.WRITES,
    writes("array"),
    operation=one_of(*ATOMIC_OPERATIONS),
    **ACCESS_FACTS,
    bins=optional(int),
)
def _atomic(_: Machine, op: Op, array: Any, mask: Any, *operands: Any) -> Any:
    """Gives the old values. Updates of one element happen here in row-major order."""
    mask, places = chosen(array, op.result.shape, mask, operands[: array.ndim])
    values = [tile[mask] for tile in operands[array.ndim :]]
    old, waiting = np.zeros_like(values[0]), np.arange(len(values[0]))
    elements = np.ravel_multi_index(places, array.shape) if len(waiting) else waiting
    while len(waiting):
        firsts = np.unique(elements[waiting], return_index=True)[1]
        turn, waiting = waiting[firsts], np.delete(waiting, firsts)
        where = tuple(place[turn] for place in places)
        old[turn] = array[where]
        new = ATOMIC_OPERATIONS[op["operation"]](old[turn], *(value[turn] for value in values))
        array[where] = convert(new, op.result.dtype)
    tile = np.zeros(op.result.shape, array.dtype)
    tile[mask] = old
    return tile
