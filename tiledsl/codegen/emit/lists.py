"""Reads an array's row of the table that stands for a list."""

from __future__ import annotations

from ...ir.core import Op
from ...ir.dtypes import i64
from .state import Emitter, GlobalView, lowers
from .transfers import Address, load


@lowers("item")
def _item(emitter: Emitter, op: Op) -> GlobalView:
    writer, table, rank = emitter.writer, emitter[op.operands[0]], op.result.rank
    index, width = emitter.index(op.operands[1]), 1 + 2 * rank
    # Unsigned, so that an index outside on either side finds the empty array.
    row = writer.call("i64", "llvm.umin.i64", index.register, table.extents[0].register)
    start = table.address + emitter.index(row) * (width * i64.itemsize)
    address, *sizes = (
        emitter.index(
            load(writer, emitter.read_only_space, Address(start, n * i64.itemsize), i64, 1)[0]
        )
        for n in range(width)
    )
    return GlobalView(address, sizes[:rank], sizes[rank:])
