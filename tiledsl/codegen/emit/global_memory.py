"""Lowers accesses to global memory: loads, stores and copies to shared memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ...ir.core import Op
from ...ir.dtypes import i32
from ...ir.ops.memory import Access, accessed_tile, is_signed
from ...ir.types import resized
from .. import buffers, layouts
from ..access_facts import VECTOR_BYTES
from ..layouts import COLUMN
from . import realigned, shared_memory, transfers
from .places import Place
from .state import Emitter, Registers, lowers
from .transfers import Address
from .writer import TRUE, Index, Register, Writer, literal

PLAIN_COPIES_AT_ONCE = 8


@lowers("overlap")
def _overlap(emitter: Emitter, op: Op) -> Registers:
    writer, (origin, limit) = emitter.writer, map(emitter.index, op.operands)
    if origin.register.type != limit.register.type:
        origin, limit = origin.widened(), limit.widened()
    type = origin.register.type
    if is_signed(op):
        return _counted(emitter, limit, origin, op["size"])
    remaining = writer.call(
        type, f"llvm.smin.{type}", (limit - origin).register, literal(op["size"], type)
    )
    overlaps = writer.both(origin.compare("sge", 0), origin.compare("slt", limit))
    return [writer.select(overlaps, writer.convert("trunc", remaining, "i32"), literal(0))]


@lowers("overhang")
def _overhang(emitter: Emitter, op: Op) -> Registers:
    origin = emitter.index(op.operands[0])
    return _counted(emitter, emitter.index(literal(0, origin.register.type)), origin, op["size"])


def _counted(emitter: Emitter, limit: Index, origin: Index, size: int) -> Registers:
    """`limit - origin`, kept within `0..size`."""
    writer, type = emitter.writer, origin.register.type
    distance = writer.call(type, f"llvm.ssub.sat.{type}", limit.register, origin.register)
    count = emitter.index(distance).at_least(0).at_most(size)
    return [writer.convert("trunc", count.register, "i32")]


def _in_runs(emitter: Emitter, op: Op, transfer: Callable[[Place, int], Registers]) -> Registers:
    """Transfer in vectors; but where the edge cuts one, its thread goes an element at a time."""
    layout, axis = emitter.layout(accessed_tile(op)), op["contiguous"]
    length = transfers.run_length(layout, axis, op["vector"])

    def with_runs(length: int) -> Registers:
        return transfer(Place(emitter, op, layout, axis), length)

    if length == 1 or op["whole_vectors"]:
        return with_runs(length)
    access, rank = Access.of(op), len(op["axes"])
    remaining = emitter.index(access.counts[access.axes[axis]])
    remaining -= emitter.position(layout.threads, rank)[axis]
    period = math.gcd(*(at[axis] for at, _ in transfers.runs(layout, rank, axis, length)))
    is_cut = ((remaining % period if period else remaining) - 1).compare("ult", length - 1)
    return emitter.writer.branch(is_cut, [lambda: with_runs(1), lambda: with_runs(length)])


@lowers("load")
def _load(emitter: Emitter, op: Op) -> Registers:
    tile, layout = op.result, emitter.layout(op.result)
    space = "global.nc" if op["read_only"] else "global"
    if "warp_buffers" in op.attributes:
        return realigned.load(emitter, op, space)
    most = VECTOR_BYTES // tile.dtype.itemsize
    if "shift" in op.attributes and layouts.run_length(layout, op["contiguous"]) % most == 0:
        return _load_shifted(emitter, op, most)

    def load(place: Place, length: int) -> Registers:
        loaded: dict[int, Register] = {}
        for offsets, run in transfers.runs(layout, tile.rank, op["contiguous"], length):
            address, inside = place.address(offsets), place.is_inside(offsets)
            loaded.update(
                zip(run, transfers.load(emitter.writer, space, address, tile.dtype, length, inside))
            )
        return [loaded[register] for register in range(len(loaded))]

    return _in_runs(emitter, op, load)


def _load_shifted(emitter: Emitter, op: Op, length: int) -> Registers:
    """Each run is the end of one aligned vector and the start of the next, and no edge cuts either.

    Of each, the smallest aligned part that has the run's elements is loaded.
    """
    tile, axis, shift = op.result, op["contiguous"], op["shift"]
    place, head = Place(emitter, op, tile.layout, axis), length - shift
    loaded: dict[int, Register] = {}
    for offsets, run in transfers.runs(tile.layout, tile.rank, axis, length):
        for first, count in ((0, head), (head, shift)):
            at, width = resized(offsets, axis, offsets[axis] + first), 1 << (count - 1).bit_length()
            extra = 0 if first else width - count
            address = place.address(resized(at, axis, at[axis] - extra))
            elements = transfers.load(
                emitter.writer, "global.nc", address, tile.dtype, width, place.is_inside(at)
            )
            loaded.update(zip(run[first : first + count], elements[extra:]))
    return [loaded[register] for register in range(len(loaded))]


@lowers("store")
def _store(emitter: Emitter, op: Op) -> None:
    if "warp_buffers" in op.attributes:
        return realigned.store(emitter, op)
    writer, (tile, *masks) = emitter.writer, Access.of(op).rest
    layout, registers = emitter.layout(tile), emitter[tile]
    mask = emitter.spread(masks[0], tile) if masks else [TRUE] * len(registers)

    def store(place: Place, length: int) -> Registers:
        is_owner = emitter.is_owner(layout)
        for offsets, run in transfers.runs(layout, tile.rank, op["contiguous"], length):
            when = writer.both(is_owner, place.is_inside(offsets), mask[run[0]])
            transfers.store(
                writer, "global", place.address(offsets), [registers[r] for r in run], when
            )
        return []

    _in_runs(emitter, op, store)
    return None


class _Copy(NamedTuple):
    """One vector, which is zeros unless it is `inside` the array."""

    target: Address
    source: Address
    inside: Register
    when: Register


def _start_copy(writer: Writer, copy: _Copy, nbytes: int) -> None:
    """A copy told to read no bytes writes zeros."""
    instruction = f"cp.async.{'cg' if nbytes == 16 else 'ca'}.shared.global"
    text = f"{instruction} {copy.target.operand(0)}, {copy.source.operand(1)}, {nbytes}"
    operands = [copy.target.base.register, copy.source.base.register]
    if copy.inside != TRUE:
        text += ", #2"
        operands.append(writer.select(copy.inside, literal(nbytes), literal(0)))
    writer.asm(f"{text};", *operands, when=copy.when)


def _copy_plainly(writer: Writer, copies: list[_Copy], nbytes: int) -> None:
    """Through registers, in batches, so that several loads are in flight at once."""
    for first in range(0, len(copies), PLAIN_COPIES_AT_ONCE):
        batch, loaded = copies[first : first + PLAIN_COPIES_AT_ONCE], []
        for copy in batch:
            reads = writer.both(copy.when, copy.inside)
            loaded.append(transfers.load(writer, "global.nc", copy.source, i32, nbytes // 4, reads))
        for copy, words in zip(batch, loaded):
            transfers.store(writer, "shared", copy.target, words, copy.when)


@lowers("copy_async")
def _copy_async(emitter: Emitter, op: Op) -> None:
    """Fills the whole buffer. Without `cp.async`, it is done at once and needs no wait."""
    writer, (buffer,), length = emitter.writer, Access.of(op).rest, op["vector"]
    layout = layouts.blocked(buffer.shape, emitter.threads, COLUMN, length)
    place, nbytes = Place(emitter, op, layout, COLUMN), length * buffer.dtype.itemsize
    in_buffer, is_owner = emitter.bounds(layout, buffer.shape), emitter.is_owner(layout)
    targets = shared_memory.addresses(emitter, buffer, layout.threads)
    count, copies = emitter.index(place.counts[COLUMN]), list[_Copy]()
    for offsets, _ in transfers.runs(layout, 2, COLUMN, length):
        when = writer.both(is_owner, in_buffer(offsets))
        if not op["whole_vectors"]:
            left = count - place.position[COLUMN] - offsets[COLUMN]
            when = writer.both(when, (left - 1).compare("uge", length - 1))
        copy = _Copy(targets[offsets], place.address(offsets), place.is_inside(offsets), when)
        if emitter.target.has_async_copies:
            _start_copy(writer, copy, nbytes)
        else:
            copies.append(copy)
    _copy_plainly(writer, copies, nbytes)
    if not op["whole_vectors"]:
        with writer.when((count % length).compare("ne", 0)):
            _copy_cut_vectors(emitter, op, count - count % length)


def _copy_cut_vectors(emitter: Emitter, op: Op, first_column: Index) -> None:
    """The one vector of each row that the edge cuts goes by plain loads and stores.

    `cp.async` could read part of it, but compute-sanitizer takes that for a read of the whole.
    """
    writer, (buffer,) = emitter.writer, Access.of(op).rest
    shape = buffer.shape[0], op["vector"]
    layout = layouts.blocked(shape, emitter.threads, COLUMN, 1)
    place = Place(emitter, op, layout, COLUMN, first_column)
    in_buffer, is_owner = emitter.bounds(layout, shape), emitter.is_owner(layout)
    elements = {
        at: transfers.load(
            writer, "global.nc", place.address(at), buffer.dtype, 1, place.is_inside(at)
        )
        for at in layouts.register_places(layout, 2)
    }
    for at, element in elements.items():
        row, column = (start + offset for start, offset in zip(place.position, at))
        offset = buffers.offset(buffers.type_of(buffer), row, first_column + column)
        when = writer.both(is_owner, in_buffer(at))
        transfers.store(writer, "shared", Address(emitter[buffer] + offset), element, when)


@lowers("commit_copies")
def _commit_copies(emitter: Emitter, op: Op) -> None:
    if emitter.target.has_async_copies:
        emitter.writer.asm("cp.async.commit_group;")


@lowers("wait_copies")
def _wait_copies(emitter: Emitter, op: Op) -> None:
    if emitter.target.has_async_copies:
        emitter.writer.asm(f"cp.async.wait_group {op['pending']};")
