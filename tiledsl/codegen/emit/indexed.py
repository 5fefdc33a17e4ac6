"""Lowers gather and scatter."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from ...ir.core import Op, Value
from ...ir.ops.indexed import Indexing
from ...ir.ops.memory import accessed_tile
from ...ir.types import Shape
from . import transfers
from .state import Emitter, Registers, lowers
from .transfers import Address
from .writer import Index, Register


def indexed_runs(
    emitter: Emitter, op: Op, tile: Value, axis: int | None, length: int
) -> Iterator[tuple[Shape, list[int], Address, Register]]:
    """Each run of a thread's registers: its offsets, those registers, its address and its mask."""
    array, mask, indices, _ = Indexing.of(op)
    memory, itemsize, unit = emitter[array], array.dtype.itemsize, op.attributes.get("unit_axis")
    masks, places = emitter.spread(mask, tile), [emitter.spread(index, tile) for index in indices]
    # The indices that vary least are added first, so that addresses share their partial sums.
    order = sorted(range(array.rank), key=lambda a: 0 if a == unit else len(set(places[a])))

    is_small = "small_arrays" in emitter.kernel.attributes

    @functools.cache
    def moved(start: Index, array_axis: int, index: Register) -> Index:
        stride = 1 if array_axis == unit else memory.strides[array_axis]
        if is_small:  # The sum fits wherever the mask is true, so its terms may wrap.
            return start + emitter.index(index).narrowed() * emitter.index(stride).narrowed()
        return start + emitter.index(index).widened() * (stride * itemsize)

    @functools.cache
    def address(end: Index) -> Index:
        return memory.address + end.widened() * itemsize if is_small else end

    origin = emitter.index(0) if is_small else memory.address
    for offsets, run in transfers.runs(emitter.layout(tile), tile.rank, axis, length):
        end, further = origin, 0
        for array_axis in order:
            index = places[array_axis][run[0]]
            if array_axis == unit:
                index, further = emitter.offsets.split(index)
            end = moved(end, array_axis, index)
        yield offsets, run, Address(address(end), further * itemsize), masks[run[0]]


def accessed_runs(
    emitter: Emitter, op: Op, longest: int = 0
) -> Iterator[tuple[list[int], Address, Register]]:
    """Each run of a thread's registers, its address, and whether it is accessed."""
    layout = emitter.layout(tile := accessed_tile(op))
    is_inside = emitter.bounds(layout, tile.shape)
    is_owner = [] if op.kind == "gather" else [emitter.is_owner(layout)]
    length = transfers.run_length(layout, op["contiguous"], op["vector"], longest)
    for offsets, run, address, mask in indexed_runs(emitter, op, tile, op["contiguous"], length):
        yield run, address, emitter.writer.both(*is_owner, is_inside(offsets), mask)


@lowers("gather")
def _gather(emitter: Emitter, op: Op) -> Registers:
    space, loaded = emitter.read_only_space if op["read_only"] else "global", dict[int, Register]()
    for run, address, when in accessed_runs(emitter, op):
        elements = transfers.load(
            emitter.writer,
            space,
            address,
            op.result.dtype,
            len(run),
            when,
            op.attributes.get("fill", 0),
        )
        loaded.update(zip(run, elements))
    return [loaded[register] for register in range(len(loaded))]


@lowers("scatter")
def _scatter(emitter: Emitter, op: Op) -> None:
    registers = emitter[op.operands[-1]]
    for run, address, when in accessed_runs(emitter, op):
        # Plain stores to one place would be a race; of relaxed ones, one wins.
        elements = [registers[register] for register in run]
        transfers.store(emitter.writer, "relaxed.gpu.global", address, elements, when)
