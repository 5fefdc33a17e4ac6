"""Lowers the ops on buffers in shared memory."""

from __future__ import annotations

import functools
import math
from typing import Any

from ...ir.core import Constant, Op, Value
from ...ir.types import Digit
from .. import buffers
from ..access_facts import VECTOR_BYTES
from ..layouts import COLUMN
from . import transfers
from .state import Emitter, Registers, constant, lowers
from .writer import Index, Register


def addresses(
    emitter: Emitter, buffer: Value, digits: tuple[Digit, ...], transposed: bool = False
) -> transfers.SharedAddresses:
    """The addresses of a matrix that `buffer` holds, perhaps as its transpose."""
    offset = functools.partial(buffers.offset, buffers.type_of(buffer))
    place = (lambda row, column: offset(column, row)) if transposed else offset
    return transfers.SharedAddresses(emitter, emitter[buffer], digits, 2, place)


@lowers("alloc")
def _alloc(emitter: Emitter, op: Op) -> Index:
    return emitter.shared + int(op["offset"])


@lowers("slot")
def _slot(emitter: Emitter, op: Op) -> Index:
    allocation, slot = op.operands
    return emitter.index(slot) * buffers.slot_bytes(buffers.type_of(allocation)) + emitter.index(
        emitter[allocation]
    )


@lowers("barrier")
def _barrier(emitter: Emitter, op: Op) -> None:
    emitter.barrier()


@lowers("warp_barrier")
def _warp_barrier(emitter: Emitter, op: Op) -> None:
    emitter.sync_warp()


@lowers("proxy_fence")
def _proxy_fence(emitter: Emitter, op: Op) -> None:
    emitter.fence_proxy()


@lowers("shared_store")
def _shared_store(emitter: Emitter, op: Op) -> None:
    writer, (buffer, tile) = emitter.writer, op.operands
    layout, registers = tile.layout, emitter[tile]
    length = transfers.run_length(
        layout, COLUMN, VECTOR_BYTES // tile.dtype.itemsize, tile.shape[COLUMN]
    )
    targets, is_inside = (
        addresses(emitter, buffer, layout.threads),
        emitter.bounds(layout, tile.shape),
    )
    is_owner = emitter.is_owner(layout)
    for offsets, run in transfers.runs(layout, 2, COLUMN, length):
        when = writer.both(is_owner, is_inside(offsets))
        transfers.store(writer, "shared", targets[offsets], [registers[r] for r in run], when)
    if buffer.shape != tile.shape:
        _clear_padding(emitter, buffer, tile)


@lowers("shared_load")
def _shared_load(emitter: Emitter, op: Op) -> Registers:
    (buffer,), tile, (*rows, column) = op.operands, op.result, op["axes"]
    layout, type = tile.layout, buffers.type_of(buffer)
    length = transfers.run_length(layout, column, VECTOR_BYTES // tile.dtype.itemsize)

    def place(*at: Any) -> Any:
        row = at[rows[0]] if rows else 0
        return buffers.offset(type, row, at[column] + op.attributes.get("start", 0))

    sources = transfers.SharedAddresses(emitter, emitter[buffer], layout.threads, tile.rank, place)
    is_inside = emitter.bounds(layout, tile.shape)
    loaded: dict[int, Register] = {}
    for at, run in transfers.runs(layout, tile.rank, column, length):
        elements = transfers.load(
            emitter.writer, "shared", sources[at], tile.dtype, length, is_inside(at)
        )
        loaded.update(zip(run, elements))
    return [loaded[register] for register in range(len(loaded))]


def _clear_padding(emitter: Emitter, buffer: Value, tile: Value) -> None:
    writer, width, zero = emitter.writer, buffer.shape[COLUMN], constant(Constant(0, tile.dtype))
    length = math.gcd(VECTOR_BYTES // tile.dtype.itemsize, tile.shape[COLUMN], width)

    def clear(state: Registers) -> Registers:
        element = emitter.index(state[0])
        row, column = element // width, element % width
        outside = row.compare("sge", tile.shape[0]), column.compare("sge", tile.shape[1])
        address = transfers.Address(
            emitter[buffer] + buffers.offset(buffers.type_of(buffer), row, column)
        )
        transfers.store(writer, "shared", address, [zero] * length, writer.binary("or", *outside))
        return [(element + emitter.threads * length).register]

    size, first = math.prod(buffer.shape), (emitter.thread * length).register
    writer.loop([first], lambda state: writer.binary("icmp ult", state[0], size), clear)
