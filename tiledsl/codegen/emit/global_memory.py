"""Lowers loads and stores of global memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

from ...ir.core import Op
from ...ir.ops.memory import Access, accessed_tile, is_signed
from ...ir.types import Shape, resized
from .. import dense, layouts
from ..access_facts import VECTOR_BYTES
from . import realigned, transfers
from .places import Place
from .state import Emitter, Registers, lowers
from .writer import TRUE, Index, Register, literal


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


Runs = Iterable[tuple[Shape, int, list[int]]]
"""The offsets of a row, the elements from there to a vector, and that vector's registers."""


def _in_dense_runs(
    emitter: Emitter, op: Op, length: int, transfer: Callable[[Place, Runs], Registers]
) -> Registers:
    """Transfer runs of rows as stretches; but by elements in a tile whose edge cuts a run."""
    tile, column, row = accessed_tile(op), op["contiguous"], dense.row_axis(op)
    layout, inner = tile.layout, dense.inner_axes(op)
    places, rows = layouts.register_places(layout, tile.rank), layouts.run_length(layout, row)
    stretches = []
    for at in (at for at in places if at[row] % rows == 0 and not any(at[a] for a in inner)):
        spots = [resized(at, row, at[row] + n) for n in range(rows)]
        for axis in inner:
            spots = [resized(spot, axis, n) for spot in spots for n in range(tile.shape[axis])]
        run = [places[spot] for spot in spots]
        stretches += [(at, n, run[n : n + length]) for n in range(0, len(run), length)]
    place = Place(emitter, op, layout, column)
    if isinstance(count := place.counts[row], int) and count % rows == 0:
        return transfer(place, stretches)
    is_cut = (emitter.index(count) % rows).compare("ne", 0)
    singly = [(at, 0, [register]) for at, register in places.items()]
    arms = [
        functools.partial(transfer, Place(emitter, op, layout, column), r)
        for r in (singly, stretches)
    ]
    return emitter.writer.branch(is_cut, arms)


def _in_runs(emitter: Emitter, op: Op, transfer: Callable[[Place, Runs], Registers]) -> Registers:
    """Transfer in vectors; but where the edge cuts one, its thread goes an element at a time."""
    tile, axis = accessed_tile(op), op["contiguous"]
    if length := dense.dense_run(op, layout := emitter.layout(tile)):
        return _in_dense_runs(emitter, op, length, transfer)
    length = transfers.run_length(layout, axis, op["vector"])

    def with_runs(length: int) -> Registers:
        runs = ((at, 0, run) for at, run in transfers.runs(layout, tile.rank, axis, length))
        return transfer(Place(emitter, op, layout, axis), runs)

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
    tile = op.result
    space = emitter.read_only_space if op["read_only"] else "global"
    if "warp_buffers" in op.attributes:
        return realigned.load(emitter, op, space)
    most = VECTOR_BYTES // tile.dtype.itemsize
    if "shift" in op.attributes and layouts.run_length(tile.layout, op["contiguous"]) % most == 0:
        return _load_shifted(emitter, op, most)

    def load(place: Place, runs: Runs) -> Registers:
        loaded: dict[int, Register] = {}
        for offsets, further, run in runs:
            address, inside = place.address(offsets, further), place.is_inside(offsets)
            elements = transfers.load(emitter.writer, space, address, tile.dtype, len(run), inside)
            loaded.update(zip(run, elements))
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
                emitter.writer,
                emitter.read_only_space,
                address,
                tile.dtype,
                width,
                place.is_inside(at),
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

    def store(place: Place, runs: Runs) -> Registers:
        is_owner = emitter.is_owner(layout)
        for offsets, further, run in runs:
            when = writer.both(is_owner, place.is_inside(offsets), mask[run[0]])
            address = place.address(offsets, further)
            transfers.store(writer, "global", address, [registers[r] for r in run], when)
        return []

    _in_runs(emitter, op, store)
    return None


@lowers("wait_for_earlier", "start_later")
def _order_kernels(emitter: Emitter, op: Op) -> None:
    action, least = ("wait", 1) if op.kind == "wait_for_earlier" else ("launch_dependents", 2)
    is_wanted = emitter.writer.binary("icmp sge", Register("i64", "%overlap"), least)
    emitter.writer.asm(f"griddepcontrol.{action};", when=is_wanted)
