"""Lowers the loads and stores that pass through a warp's buffer; see `codegen/realignment.py`."""

from __future__ import annotations

from collections.abc import Iterator

from ...ir.core import Op
from ...ir.dtypes import i32
from ...ir.ops.memory import accessed_tile
from ...ir.types import Shape, resized
from .. import layouts
from ..access_facts import VECTOR_BYTES
from ..realignment import GRAIN, row_buffer_bytes
from ..targets import WARP
from . import transfers
from .places import Place
from .state import Emitter, Registers
from .transfers import Address
from .writer import TRUE, Index, Register, literal

_WARP_BYTES = WARP * VECTOR_BYTES


class _Stretch:
    """A warp's part of one row. In its buffer, it lies as far past `GRAIN` as in global memory."""

    def __init__(self, place: Place, op: Op, row: Shape, buffer: Index) -> None:
        emitter, writer = place.emitter, place.emitter.writer
        layout, axis, size = accessed_tile(op).layout, op["contiguous"], place.itemsize
        self.emitter, self.size = emitter, size
        self.buffer, self.buffer_bytes = buffer, row_buffer_bytes(op)
        self.lane = emitter.thread & WARP - 1
        before = self.lane * layouts.run_length(layout, axis)
        self.start = place.address(row).base - (before * size).widened()
        self.phase = emitter.index(writer.convert("trunc", self.start.register, "i32")) & GRAIN - 1
        self.own = buffer + self.phase + before * size

        left = emitter.index(place.counts[axis]) - place.position[axis] + before
        count = left.at_least(0).at_most(layouts.stretch(layout, axis))
        # An offset from before the row's start tests only the other axes.
        is_inside = place.is_inside(resized(row, axis, -layout.extent(axis)))
        self.nbytes = emitter.index(writer.select(is_inside, count.register, literal(0))) * size

    def vectors(self) -> Iterator[tuple[Address, Address, Register, Register]]:
        """This lane's: in global memory, in the buffer, if it fits there, and if it is whole."""
        first = self.lane * VECTOR_BYTES
        inward, limit = first - self.phase, (self.nbytes - (VECTOR_BYTES - 1)).at_least(0)
        far, near = self.start + inward.widened(), self.buffer + first
        for step in range(0, self.buffer_bytes, _WARP_BYTES):
            left = self.buffer_bytes - step
            fits = first.compare("slt", left) if left < _WARP_BYTES else TRUE
            is_whole = (inward + step).compare("ult", limit)
            yield Address(far, step), Address(near, step), fits, is_whole

    def end(self) -> tuple[Address, Address, Register]:
        """This lane's element of the two cut vectors, as for `vectors`, and whether it has one."""
        emitter, writer = self.emitter, self.emitter.writer
        head = (emitter.index(0) - self.phase & VECTOR_BYTES - 1).at_most(self.nbytes)
        tail, own = head + (self.nbytes - head & -VECTOR_BYTES), self.lane * self.size
        in_head = own.compare("slt", head)
        byte = emitter.index(writer.select(in_head, own.register, (tail + own - head).register))
        far, near = self.start + byte.widened(), self.buffer + self.phase + byte
        return Address(far), Address(near), byte.compare("slt", self.nbytes)


def _stretches(emitter: Emitter, op: Op) -> dict[Shape, _Stretch]:
    tile, axis, (start, pitch) = accessed_tile(op), op["contiguous"], op["warp_buffers"]
    place = Place(emitter, op, tile.layout, axis)
    buffer = emitter.shared + start + emitter.local_thread // WARP * pitch
    rows = [at for at in layouts.register_places(tile.layout, tile.rank) if not at[axis]]
    return {
        row: _Stretch(place, op, row, buffer + number * row_buffer_bytes(op))
        for number, row in enumerate(rows)
    }


def _own_runs(op: Op, stretches: dict[Shape, _Stretch]) -> Iterator[tuple[Address, list[int]]]:
    tile, axis = accessed_tile(op), op["contiguous"]
    length = transfers.run_length(tile.layout, axis, op["vector"])
    for at, run in transfers.runs(tile.layout, tile.rank, axis, length):
        yield Address(stretches[resized(at, axis, 0)].own, at[axis] * tile.dtype.itemsize), run


def load(emitter: Emitter, op: Op, space: str) -> Registers:
    writer, dtype, stretches, ends = emitter.writer, op.result.dtype, _stretches(emitter, op), []
    emitter.sync_warp()
    for stretch in stretches.values():
        for far, near, fits, is_whole in stretch.vectors():
            # A copy that is told to read no bytes writes zeros, as a load gives past its count.
            nbytes = writer.select(is_whole, literal(VECTOR_BYTES), literal(0))
            text = f"cp.async.cg.shared.global {near.operand(0)}, {far.operand(1)}, 16, #2;"
            writer.asm(text, near.base.register, far.base.register, nbytes, when=fits)
        far, near, has_one = stretch.end()
        ends.append((near, transfers.load(writer, space, far, dtype, 1, has_one), has_one))
    writer.asm("cp.async.wait_all;")
    emitter.sync_warp()
    for end in ends:
        transfers.store(writer, "shared", *end)
    emitter.sync_warp()
    loaded: dict[int, Register] = {}
    for address, run in _own_runs(op, stretches):
        loaded.update(zip(run, transfers.load(writer, "shared", address, dtype, len(run))))
    return [loaded[register] for register in range(len(loaded))]


def store(emitter: Emitter, op: Op) -> None:
    writer, tile, stretches = emitter.writer, accessed_tile(op), _stretches(emitter, op)
    emitter.sync_warp()
    for address, run in _own_runs(op, stretches):
        transfers.store(writer, "shared", address, [emitter[tile][register] for register in run])
    emitter.sync_warp()
    for stretch in stretches.values():
        moves = [(far, near, i32, 4, is_whole) for far, near, _, is_whole in stretch.vectors()]
        far, near, has_one = stretch.end()
        moves.append((far, near, tile.dtype, 1, has_one))
        for far, near, dtype, count, when in moves:
            elements = transfers.load(writer, "shared", near, dtype, count, when)
            transfers.store(writer, "global", far, elements, when)
