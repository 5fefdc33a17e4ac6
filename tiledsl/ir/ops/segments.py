"""The pieces of a ragged partition, whose segments' offsets only the device can read."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core import Op
from ..dtypes import i64
from ..types import TileType
from .kinds import Machine, declare
from .signatures import expect


def _find_piece_rule(op: Op) -> None:
    offsets = op.operands[0]
    expect(offsets.rank == 1 and offsets.dtype.is_integer, "needs offsets along one axis")
    expect([result.type for result in op.results] == [TileType(i64)] * 2, "gives two i64")
    expect(0 < op["size"] < 1 << 31, "needs a positive size")


@declare("find_piece", "offsets: array, rows: i64, slot: i64", _find_piece_rule, size=int)
def _find_piece(_: Machine, op: Op, offsets: Any, rows: Any, slot: Any) -> Any:
    """A segment, and the number of one of its pieces of `size` rows.

    Of `rows // size + segments` slots, each piece gets one, in no set order. A spare slot gets a
    number that its segment does not have.
    """
    lengths = np.diff(np.clip(offsets.astype(np.int64), 0, rows)).clip(0)
    firsts = np.concatenate([[0], np.cumsum(-(-lengths[:-1] // op["size"]))])
    segment = np.searchsorted(firsts, slot, side="right") - 1
    return [np.int64(segment), np.int64(slot - firsts[segment])]
