"""Lowers the ops that make tiles or move their elements."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, NamedTuple

from ...ir.core import Op, Value
from ...ir.dtypes import i32, i64
from ...ir.types import Layout
from .. import exchange, layouts
from ..exchange import Side, ThroughShared
from ..targets import WARP
from . import transfers
from .casts import cast
from .state import Emitter, Registers, llvm_type, lowers
from .transfers import Address
from .writer import TRUE, Index, Register


@lowers("iota")
def _iota(emitter: Emitter, op: Op) -> Registers:
    layout = op.result.layout
    (start,) = emitter.position(layout.threads, 1)
    offsets, dtype = [offset for (offset,) in layouts.register_places(layout, 1)], op.result.dtype
    if dtype in (i32, i64):
        (base,) = cast(emitter, [start.register], i32, dtype)
        return emitter.offsets.counting(base, offsets, layout.extent(0))
    return cast(emitter, [(start + offset).register for offset in offsets], i32, dtype)


@lowers("broadcast")
def _broadcast(emitter: Emitter, op: Op) -> Registers:
    (source,), result = op.operands, op.result
    if not source.shape:
        return emitter.spread(source, result)
    held, registers = layouts.register_places(source.layout, source.rank), emitter[source]
    return [
        registers[held[tuple(o if size > 1 else 0 for o, size in zip(offsets, source.shape))]]
        for offsets in layouts.register_places(result.layout, result.rank)
    ]


@lowers("permute")
def _permute(emitter: Emitter, op: Op) -> Any:
    return emitter[op.operands[0]]  # Only the layout's names for its axes change.


def filled(
    emitter: Emitter,
    registers: Registers,
    layout: Layout,
    limits: list[Index | int],
    value: Register,
) -> Registers:
    """`value` in place of the elements that are not below `limits`."""
    is_inside, places = emitter.bounds(layout, limits), layouts.register_places(layout, len(limits))
    return [emitter.writer.select(is_inside(p), r, value) for p, r in zip(places, registers)]


def limited(layout: Layout, rank: int, axis: int, limit: Index | int) -> list[Index | int]:
    """Limits that bound only `axis`."""
    return [limit if each == axis else layout.extent(each) for each in range(rank)]


@lowers("fill_edge")
def _fill_edge(emitter: Emitter, op: Op) -> Registers:
    tile, count, value = op.operands
    limit, axis, registers = emitter.index(count), op["axis"], emitter[tile]
    limits = limited(tile.layout, tile.rank, axis, limit)

    def fill() -> Registers:
        return filled(emitter, registers, tile.layout, limits, emitter.scalar(value))

    if op.attributes.get("likely"):
        return fill()
    # Most tiles are not at the edge, and a branch that the whole block takes is nearly free.
    return emitter.writer.branch(limit.compare("slt", tile.shape[axis]), [fill, lambda: registers])


@lowers(*exchange.EXCHANGES)
def _exchange(emitter: Emitter, op: Op) -> Registers:
    plan, dtype = exchange.plan(op, emitter.threads), op.result.dtype
    padding = Register(llvm_type(dtype), "zeroinitializer")
    if not isinstance(plan, ThroughShared):
        return [emitter[op.operands[held[0]]][held[1]] if held else padding for held in plan]

    writer, base = emitter.writer, emitter.shared + op["scratch"]
    meet = emitter.barrier
    if plan.parts > 1:
        base, meet = base + emitter.thread // WARP * plan.part_bytes, emitter.sync_warp
    results = [padding] * plan.result.layout.register_count
    for first in range(0, plan.size, plan.round_size):
        if first or plan.parts > 1:  # No pass puts a barrier between a warp's own uses.
            meet()
        for side, source in zip(plan.sources, op.operands):
            _write(emitter, _visits(emitter, plan, side, base, first), source)
        meet()
        for address, run, *tests in _visits(emitter, plan, plan.result, base, first):
            when = writer.both(*tests)
            loaded = transfers.load(writer, "shared", address, dtype, len(run), when)
            for register, element in zip(run, loaded):
                is_first = results[register] is padding
                results[register] = (
                    element if is_first else writer.select(when, element, results[register])
                )
    return results


class _Visit(NamedTuple):
    address: Address
    run: list[int]
    is_inside: Register
    is_in_round: Register


def _write(emitter: Emitter, visits: list[_Visit], source: Value) -> None:
    """Runs that the same threads have in this round share a branch, or ptxas gives each its own."""
    writer, is_owner = emitter.writer, emitter.is_owner(emitter.layout(source))
    for is_in_round, group in itertools.groupby(visits, lambda visit: visit.is_in_round):
        with contextlib.nullcontext() if is_in_round == TRUE else writer.when(is_in_round):
            for address, run, is_inside, _ in group:
                elements = [emitter[source][register] for register in run]
                transfers.store(
                    writer, "shared", address, elements, writer.both(is_owner, is_inside)
                )


def _visits(
    emitter: Emitter, plan: ThroughShared, side: Side, base: Index, first: int
) -> list[_Visit]:
    """The runs of a side that the round from element `first` holds in some thread."""
    rank, (indices, inside) = len(side.shape), side.tables()
    in_round = (indices >= first) & (indices < first + plan.round_size)

    def offset(*position: Any) -> Any:
        # Unsigned, so that tables and code agree for the threads outside this round too.
        return plan.offset(side.element(position) - first & (1 << 24) - 1)

    addresses = transfers.SharedAddresses(emitter, base, side.layout.threads, rank, offset)
    is_inside = emitter.bounds(side.layout, side.shape)
    own = emitter.index(side.element(addresses.position)) - first
    visits, tests = [], dict[bytes, Register]()
    for offsets, run in transfers.runs(side.layout, rank, *side.vector(plan.itemsize)):
        threads = inside[:, run[0]]
        if in_round[threads, run[0]].any():
            is_in_round = TRUE
            if not in_round[threads, run[0]].all():
                step = side.element(offsets) - side.base
                test = (own + step).compare("ult", plan.round_size)
                is_in_round = tests.setdefault(in_round[:, run[0]].tobytes(), test)
            visits.append(_Visit(addresses[offsets], run, is_inside(offsets), is_in_round))
    return visits
