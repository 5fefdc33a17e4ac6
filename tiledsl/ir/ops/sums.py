"""Ops on sums: array parameters that blocks add to, and that nothing reads.

They add in a wide dtype, and the array gets the total, rounded once, when the launch ends.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..core import Kernel, Op, Value
from ..dtypes import DType, boolean, convert, f32, i32, u32
from .effects import Effect, writes
from .indexed import INDEXING, Indexing, chosen
from .kinds import Machine, declare
from .memory import PLACE, PLACED, expect_access, touched
from .signatures import expect

ADDS = ("accumulate", "scatter_accumulate")


def wide_dtype(dtype: DType) -> DType:
    """The dtype in which an array of `dtype` is summed."""
    if dtype.bits == 64:
        return dtype
    return f32 if dtype.is_float else i32 if dtype.kind == "signed" else u32


def sums_of(kernel: Kernel) -> list[int]:
    """The places of the parameters that are sums."""
    begun = {op.operands[0] for op in kernel.body.ops if op.kind == "begin_sum"}
    return [place for place, each in enumerate(kernel.body.arguments) if each in begun]


@contextlib.contextmanager
def summing(kernel: Kernel, arguments: Sequence[Any]) -> Iterator[list[Any]]:
    """The arguments for the interpreter's blocks, with zeros in place of each sum."""
    given, dtypes = list(arguments), {n: kernel.body.arguments[n].dtype for n in sums_of(kernel)}
    for place, dtype in dtypes.items():
        wide = np.dtype(np.float64) if dtype.is_float else wide_dtype(dtype).numpy
        given[place] = np.zeros(arguments[place].shape, wide)
    yield given
    for place, dtype in dtypes.items():
        arguments[place][...] = convert(given[place], dtype)


def _begin_rule(op: Op) -> None:
    (array,) = op.operands
    expect(array.op is None and array.dtype is not boolean, "takes a parameter that has numbers")
    expect(not op.results, "has no results")


@declare("begin_sum", "array: array", _begin_rule, Effect.WRITES)
def _begin_sum(*_: Any) -> Any:
    """Declares that a parameter is a sum, which is 0 before the first block runs."""
    return []


def _expect_addend(op: Op, addend: Value) -> None:
    wide = wide_dtype(op.operands[0].dtype)
    expect(addend.dtype is wide, f"adds {wide} to this array")
    expect(not op.results, "has no results")


def _accumulate_rule(op: Op) -> None:
    access = expect_access(op)
    _expect_addend(op, op.operands[-1])
    expect(op.operands[-1].rank == len(access.axes), "needs an array axis for each tile axis")


@declare(
    "accumulate",
    f"{PLACE}, tile: tile",
    _accumulate_rule,
    Effect.WRITES,
    writes("array"),
    **PLACED,
)
def _accumulate(_: Machine, op: Op, total: Any, *operands: Any) -> Any:
    """Adds a tile to a sum, from the skips to the counts. No axis repeats."""
    target, source = touched(op, total, operands[:-1], np.asarray(operands[-1]))
    if source.size:
        target += source
    return []


def _scattered_rule(op: Op) -> None:
    _, mask, indices, (values,) = Indexing.of(op)
    _expect_addend(op, values)
    expect(mask.dtype is boolean and indices, "needs a bool mask, and an index")
    expect(all(index.dtype.name in ("i32", "i64") for index in indices), "needs i32 or i64 indices")
    expect(all(v.shape in ((), values.shape) for v in (mask, *indices)), "has mismatched shapes")


@declare(
    "scatter_accumulate",
    f"{INDEXING}, values: tile",
    _scattered_rule,
    Effect.WRITES,
    writes("array"),
)
def _scatter_accumulate(_: Machine, op: Op, total: Any, mask: Any, *operands: Any) -> Any:
    """Adds to the elements of a sum at the indices, where the mask is true, in any order."""
    values = np.asarray(operands[-1])
    mask, places = chosen(total, values.shape, mask, operands[:-1])
    np.add.at(total, places, values[mask])
    return []
