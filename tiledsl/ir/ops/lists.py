"""Lists of arrays.

A list is a parameter of `i64` with a row for each array: its address, its extents and its strides.
One more row follows the last, for an empty array.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..core import Op
from ..dtypes import i64
from ..types import ArrayType, Shape
from .kinds import Machine, declare
from .signatures import expect

TABLE = ArrayType(i64, 2)


class ArrayList(NamedTuple):
    """What the interpreter takes for a list."""

    shape: Shape
    arrays: list[Any]


def _item_rule(op: Op) -> None:
    table = op.operands[0]
    expect(table.op is None and table.type == TABLE, "takes a parameter that is a list")
    expect(isinstance(op.result.type, ArrayType) and op.result.rank, "gives an array with axes")


@declare("item", "list: array, index: i64", _item_rule)
def _item(_: Machine, op: Op, table: ArrayList, index: Any) -> Any:
    """One array of a list, or an empty one if `index` is outside."""
    if 0 <= index < len(table.arrays):
        return table.arrays[index]
    return np.empty((0,) * op.result.rank, op.result.dtype.numpy)
