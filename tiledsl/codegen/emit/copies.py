"""Lowers copies from global memory to a buffer, by `cp.async` where the target has it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from ...ir.core import Op, Value
from ...ir.dtypes import i32
from ...ir.ops.kinds import operands_named
from ...ir.ops.memory import Access
from ...ir.types import Layout, Shape
from .. import buffers, layouts
from ..layouts import COLUMN
from . import transfers
from .indexed import indexed_runs
from .places import Place
from .state import Emitter, lowers
from .transfers import Address
from .writer import TRUE, Index, Register, Writer, literal

PLAIN_COPIES_AT_ONCE = 8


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
        operands.append(writer.select_once(copy.inside, literal(nbytes), literal(0)))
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


def _send(emitter: Emitter, copies: Iterable[_Copy], nbytes: int) -> None:
    """Without `cp.async`, they are done at once and need no wait."""
    if not emitter.target.has_async_copies:
        return _copy_plainly(emitter.writer, list(copies), nbytes)
    for copy in copies:
        _start_copy(emitter.writer, copy, nbytes)


def _targets(
    emitter: Emitter, buffer: Value, layout: Layout, shape: Shape, axes: Shape, top: int = 0
) -> transfers.SharedAddresses:
    """For a tile whose last of `axes` runs along the buffer's columns, and the rest its rows."""

    def place(*at: Any) -> Any:
        row = 0
        for axis in axes[:-1]:
            row = row * shape[axis] + at[axis]
        return buffers.offset(buffers.type_of(buffer), top + row, at[axes[-1]])

    return transfers.SharedAddresses(emitter, emitter[buffer], layout.threads, len(shape), place)


@lowers("copy_gathered")
def copy_gathered(emitter: Emitter, op: Op) -> None:
    tile, (buffer,) = next(v for v in op.operands if v.is_tile), operands_named(op, "buffer")
    targets = _targets(emitter, buffer, tile.layout, tile.shape, op["axes"])
    is_owner, in_buffer = emitter.is_owner(tile.layout), emitter.bounds(tile.layout, tile.shape)
    copies = (
        _Copy(targets[at], source, inside, emitter.writer.both(is_owner, in_buffer(at)))
        for at, _, source, inside in indexed_runs(emitter, op, tile, op["axes"][-1], op["vector"])
    )
    _send(emitter, copies, op["vector"] * buffer.dtype.itemsize)


@lowers("copy_async")
def copy_async(emitter: Emitter, op: Op) -> None:
    """Fills the whole buffer. A vector that goes by elements may have any stride."""
    writer, buffer, length = emitter.writer, Access.of(op).rest[0], op["vector"]
    top, height = op.attributes.get("part", (0, buffer.shape[0]))
    rows = [] if buffers.is_row(buffers.type_of(buffer)) else op.attributes.get("box", [height])
    shape, column = (*rows, buffer.shape[COLUMN]), len(rows)
    layout = layouts.blocked(shape, emitter.threads, column, length)
    place = Place(emitter, op, layout, column if rows or length > 1 else None)
    in_buffer, is_owner = emitter.bounds(layout, shape), emitter.is_owner(layout)
    targets = _targets(emitter, buffer, layout, shape, tuple(range(len(shape))), top)
    count = emitter.index(place.counts[column])

    def copy_at(offsets: Shape) -> _Copy:
        when = writer.both(is_owner, in_buffer(offsets))
        if not op["whole_vectors"]:
            left = count - place.position[column] - offsets[column]
            when = writer.both(when, (left - 1).compare("uge", length - 1))
        return _Copy(targets[offsets], place.address(offsets), place.is_inside(offsets), when)

    copies = (copy_at(at) for at, _ in transfers.runs(layout, len(shape), column, length))
    _send(emitter, copies, length * buffer.dtype.itemsize)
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
            writer, emitter.read_only_space, place.address(at), buffer.dtype, 1, place.is_inside(at)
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
