"""Ops that give an array's sizes, or that make an array of other memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ...errors import DeviceError
from ..core import Op, Value
from ..dtypes import i64
from ..types import ArrayType, TileType
from .effects import Effect
from .kinds import Machine, declare, expect_types
from .signatures import expect


def parameters_behind(array: Value) -> list[Value]:
    """Those whose memory an array may be. A `pointer` counts as one."""
    if array.op is None or array.op.kind == "pointer":
        return [array]
    sources = (operand for operand in array.op.operands if isinstance(operand.type, ArrayType))
    return list(dict.fromkeys(each for source in sources for each in parameters_behind(source)))


def parameters_reached(accesses: Iterable[Op]) -> set[Value]:
    return {parameter for op in accesses for parameter in parameters_behind(op.operands[0])}


def array_name(array: Value) -> str:
    return " or ".join("an address" if p.op else p.name for p in parameters_behind(array))


def _expect_array_axis(op: Op) -> None:
    expect(0 <= op["axis"] < op.operands[0].rank, f"has no axis {op['axis']}")


def _dim_rule(op: Op) -> None:
    _expect_array_axis(op)
    expect(op.result.type == TileType(i64), "gives an i64")


@declare("dim", "array: array", _dim_rule, axis=int)
def _dim(_: Machine, op: Op, array: Any) -> Any:
    """An array's extent."""
    return np.int64(array.shape[op["axis"]])


@declare("stride", "array: array", _dim_rule, axis=int)
def _stride(_: Machine, op: Op, array: Any) -> Any:
    """An array's stride in elements. A parameter's is 0 along an axis of extent 1."""
    # The host's checks see only an array's geometry, whose strides count elements already.
    stride = array.strides[op["axis"]] // getattr(array, "itemsize", 1)
    return np.int64(0 if array.shape[op["axis"]] == 1 else stride)


def _window_rule(op: Op) -> None:
    _expect_array_axis(op)
    expect_types(op.results, op.operands[:1], "results")


@declare("window", "array: array, start: index, size: index", _window_rule, axis=int)
def _window(_: Machine, op: Op, array: Any, start: Any, size: Any) -> Any:
    """The part of an array that lies `size` positions from `start` along an axis."""
    return array[(slice(None),) * op["axis"] + (slice(int(start), int(start + size)),)]


def _view_rule(op: Op) -> None:
    pointer, *sizes = op.operands
    expect(isinstance(op.result.type, ArrayType), "gives an array")
    expect(not pointer.made_by("view", "window", "restride", "item"), "views a whole pointer")
    expect(pointer.type == ArrayType(op.result.dtype, 1), "keeps its pointer's dtype")
    expect(len(sizes) == 1 + 2 * op.result.rank, "needs an extent and a stride for each axis")


@declare("view", "pointer: array, offset: i64, extents_and_strides: i64*", _view_rule, Effect.READS)
def _view(_: Machine, op: Op, memory: Any, *sizes: Any) -> Any:
    """An array in the memory behind a pointer, which has one axis."""
    offset, *rest = map(int, sizes)
    shape, strides = rest[: op.result.rank], rest[op.result.rank :]
    ends = [(extent - 1) * stride for extent, stride in zip(shape, strides)]
    first, last = (offset + sum(pick(end, 0) for end in ends) for pick in (min, max))
    if all(shape) and not 0 <= first <= last < len(memory):
        where = f"\n{op.location.excerpt()}" if op.location else ""
        has = f"`{array_name(op.operands[0])}` points to {len(memory)}"
        if op.operands[0].made_by("pointer"):
            has = f"{len(memory)} lie at its address, which must be aligned and in a tile.Array"
        raise DeviceError(f"this view reaches elements {first} to {last}, but {has}{where}")
    byte_strides = [stride * memory.itemsize for stride in strides]
    start = memory[offset:].view(f"u{memory.itemsize}")
    return np.lib.stride_tricks.as_strided(start, shape, byte_strides).view(memory.dtype)


def _restride_rule(op: Op) -> None:
    array, _, *sizes = op.operands
    expect(op.result.type == ArrayType(array.dtype, op.result.rank), "keeps the array's dtype")
    expect(len(sizes) == 2 * op.result.rank, "needs an extent and a stride for each axis")


@declare("restride", "array: array, offset: i64, extents_and_strides: i64*", _restride_rule)
def _restride(_: Machine, op: Op, array: Any, offset: Any, *sizes: Any) -> Any:
    """Some of an array's elements, from `offset` past its first, with other extents and strides."""
    as_strided, rank = np.lib.stride_tricks.as_strided, op.result.rank
    start = as_strided(array.view(f"u{array.itemsize}"), (2,), (offset * array.itemsize,))[1:]
    shape = [max(int(extent), 0) for extent in sizes[:rank]]
    strides = [stride * array.itemsize for stride in sizes[rank:]]
    return as_strided(start, shape, strides).view(array.dtype)


def _choose_rule(op: Op) -> None:
    expect_types(op.operands[:2], op.results * 2, "arrays")


@declare("choose", "first: array, second: array, takes_first: bool", _choose_rule)
def _choose(_: Machine, op: Op, first: Any, second: Any, takes_first: Any) -> Any:
    """One of two arrays."""
    return first if takes_first else second


def _pointer_rule(op: Op) -> None:
    expect(op.result.type == ArrayType(op.result.dtype, 1), "gives an array of one axis")


@declare("pointer", "address: i64", _pointer_rule)
def _pointer(machine: Machine, op: Op, address: Any) -> Any:
    """The memory from an address, for a `view`. It may be that of any other pointer."""
    dtype, data = op.result.dtype, machine.memory_from(int(address))
    if data is None or address % dtype.itemsize:
        return np.empty(0, dtype.numpy)
    return data[: len(data) - len(data) % dtype.itemsize].view(dtype.numpy)
