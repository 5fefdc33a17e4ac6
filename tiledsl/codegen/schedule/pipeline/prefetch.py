"""Runs ahead the loads that a kernel of products needs in registers, while there is room.

In a loop these are factors that have to be converted first, and vectors such as scales, for which
one trip's lead would not hide the way from the L2 cache. After it, they are tiles such as a
residual, which the accumulator's layout would read from global memory in 16-byte scraps.
Each becomes a `fetch`, which is pipelined like any other, and a `shared_load`. A factor that is
also needed in registers, as for its norms, is read from the buffer that it has already.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ....ir.core import Kernel, Op, Value
from ....ir.ops.memory import READS, Access
from ....ir.ops.scheduled import FETCHES, has_own_buffer, is_produced
from ....ir.rewrite import Rewriter, needed_by
from ....ir.types import Shape, SharedType, Type, without_units
from ... import buffers
from ...engines import uses_tensor_cores
from ...program import MAX_BOX_SIDE
from ...scratch import bytes_needed
from ...targets import KIB, WARP, Target, registers_per_consumer
from .. import pressure
from ..context import PassContext, Strategy
from .dependences import Dependences, one_thread_can_run
from .operands import can_copy, fetch_details, suits_tma
from .updates import updated_loads

SMALLEST_BYTES = KIB
VECTOR_BYTES_PER_TRIP = KIB
"""So much fits beside any two stages of factors."""
LEAST_STAGES = 3
_SLACK_BYTES = 2 * KIB
"""For barriers and alignment."""


def prefetch_loads(kernel: Kernel, context: PassContext) -> Kernel:
    """Runs ahead a product's other loads, such as a factor to convert or a residual."""
    has_memory = context.strategy is not Strategy.PIECEWISE
    if not (has_memory and context.target.has_async_copies and kernel.find("mma")):
        return kernel
    engines = context.tma_engines(kernel)
    has_tma = any(op["engine"] in engines for op in kernel.find("mma"))
    return _Prefetcher(kernel, context.target, has_tma).run()


def _buffer(load: Op, is_updated: bool) -> tuple[SharedType, Shape] | None:
    """A buffer for a matrix that can be copied asynchronously, and its axes in the tile."""
    tile, column = load.result, load["contiguous"]
    rows = [axis for axis, size in enumerate(tile.shape) if size > 1 and axis != column]
    if len(rows) != 1 or not can_copy(load, is_updated):
        return None
    buffer = buffers.buffer_type(tile.dtype, tile.shape[rows[0]], tile.shape[column])
    return (buffer, (*rows, column)) if buffer.nbytes >= SMALLEST_BYTES else None


def _loads(kernel: Kernel) -> Iterator[Op]:
    """The loads in loops of products and then those after them, unless they are fetched too."""
    loops = [op for op in kernel.find("for") if any(map(uses_tensor_cores, op.walk()))]
    top = kernel.body.ops
    first = next((place for place, op in enumerate(top) if op in loops), len(top))
    fetched = [(op.result.dtype, op.operands) for op in kernel.find("fetch")]
    for op in [op for loop in loops for op in loop.regions[0].ops] + top[first:]:
        if op.kind == "load" and (op.result.dtype, Access.of(op).place) not in fetched:
            yield op


def _fetched_too(kernel: Kernel) -> dict[Op, Op]:
    """For a load, the fetch of the same tile. Not before a loop, which would hold its slot."""
    repeated, loads = kernel.repeated(), dict[Op, Op]()
    has_loop = not repeated.isdisjoint(kernel.find("mma"))
    for region in kernel.regions():
        fetches = [op for op in region.ops if op.kind == "fetch"]
        for fetch in (op for op in fetches if op in repeated or not has_loop):
            loads |= {op: fetch for op in region.ops if op.kind == "load" and _fills(op, fetch)}
    return loads


def _fills(load: Op, fetch: Op) -> bool:
    """Whether the buffer holds just that tile."""
    if list(Access.of(load).place) != fetch.operands or "part" in fetch.attributes:
        return False
    tile, buffer, sides = load.result, fetch.result, dict(zip(load["axes"], load.result.shape))
    shape = tuple(sides.get(axis) for axis in fetch["axes"])
    is_whole = shape == buffer.shape and len(without_units(tile.shape)) == 2
    return bool(load["read_only"] and tile.dtype is buffer.dtype and is_whole)


class _Plan(NamedTuple):
    buffer: SharedType
    axes: Shape
    """Those of the tile that the buffer runs along."""
    tma: bool
    is_copied: bool = False
    """Whether a producer copies it, an element at a time."""


def _vectors(kernel: Kernel, loop: Op) -> dict[Op, _Plan]:
    """Those that can travel in the slots of the loop's factors."""
    # Its slot could be awaited before an inner loop, and filled only after it.
    if any(op.kind == "for" for op in loop.regions[0].walk()):
        return {}
    dependences, left, plans = Dependences(loop), VECTOR_BYTES_PER_TRIP, dict[Op, _Plan]()
    factors = [op for op in dependences.ops if op.kind in FETCHES]
    has_producer = any(map(is_produced, factors))
    for op in dependences.ops if factors else ():
        if op.kind != "load" or len(sides := without_units(op.result.shape)) != 1:
            continue
        buffer, axis = buffers.row_type(op.result.dtype, sides[0]), op.result.shape.index(sides[0])
        fits = sides[0] <= MAX_BOX_SIDE and buffers.slot_bytes(buffer) <= left
        if not (fits and op["read_only"] and dependences.inputs(op)):
            continue
        if has_producer:
            can_lead = (op["boxed"] or buffer.dtype.itemsize >= 4) and one_thread_can_run(
                kernel, [op]
            )
        else:
            can_lead = can_copy(op) and op["whole_vectors"] and dependences.feeders(op) is not None
        # Indices are needed long before their slot is full.
        if can_lead and op.result not in needed_by(kernel, kernel.find(*FETCHES, *READS)):
            left -= buffers.slot_bytes(buffer)
            tma = has_producer and op["boxed"]
            plans[op] = _Plan(buffer, (axis,), tma, is_copied=has_producer and not tma)
    copied = [op for op, plan in plans.items() if plan.is_copied]
    if copied and not _are_worth_copying(kernel, loop, copied):
        return {op: plan for op, plan in plans.items() if op not in copied}
    return plans


def _are_worth_copying(kernel: Kernel, loop: Op, loads: Collection[Op]) -> bool:
    """A producer that copies takes registers from the consumers, who are spared many loads."""
    threads = WARP * kernel.attributes["warps"]
    lost = registers_per_consumer(threads, False) - registers_per_consumer(threads, True)
    is_strewn = any(op["vector"] == 1 and pressure.registers(op.result) >= 8 for op in loads)
    return is_strewn and pressure.spare_registers(kernel, loop) >= lost


class _Prefetcher(Rewriter):
    def __init__(self, kernel: Kernel, target: Target, has_tma: bool) -> None:
        super().__init__(kernel)
        threads, top = WARP * kernel.attributes["warps"], kernel.body.ops

        def footprint(op: Op, buffer: SharedType) -> int:
            return buffers.slot_bytes(buffer) * (1 if op in top else LEAST_STAGES)

        free = target.shared_bytes - _SLACK_BYTES
        free -= sum(bytes_needed(op, threads) for op in kernel.body.walk())
        free -= sum(
            footprint(op, buffers.type_of(op.result))
            for op in kernel.find(*FETCHES)
            if has_own_buffer(op)
        )
        # Stores can make do with buffers half as wide.
        outlets = [Access.of(op).rest[1] for op in kernel.find("tma_store")]
        self.narrowed: dict[Value, SharedType] = {
            outlet: buffers.buffer_type(outlet.dtype, outlet.shape[0], 32)
            for outlet in outlets
            if outlet.shape[1] == 64
        }
        spare = sum(type.nbytes for type in self.narrowed.values())

        self.plans: dict[Op, _Plan] = {}
        updated = updated_loads(kernel)
        for op in _loads(kernel):
            if (plan := _buffer(op, op in updated)) and footprint(op, plan[0]) <= free + spare:
                tma = has_tma and suits_tma(op, plan[0]) and one_thread_can_run(kernel, [op])
                if tma or op not in top:
                    self.plans[op] = _Plan(*plan, tma)
                    free -= footprint(op, plan[0])
        if free >= 0 or not self.plans:
            self.narrowed = {}
        self.late: set[Op] = set()
        """Vectors that are read only as each is needed, since registers are short."""
        for loop in kernel.find("for"):
            self.plans |= (vectors := _vectors(kernel, loop))
            if len(vectors) > 1 and pressure.would_spill(kernel, loop):
                self.late.update(vectors)
        self.twins, self.parents = _fetched_too(kernel), kernel.parents()
        self.unread: dict[Op, tuple[Value, Shape]] = {}
        """Vectors and factors stay in their buffers until one of them is needed."""

    def type_of(self, value: Value) -> Type:
        return self.narrowed.get(value, value.type)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if self.unread and op.reads({load.result for load in self.unread}):
            for load in [each for each in self.unread if self.parents[each] is self.parents[op]]:
                if load not in self.late or op.reads({load.result}):
                    self.keep(load, [self.read(load, *self.unread.pop(load))])
        self.builder.location = op.location
        if op.kind == "relayout" and (read := self[op.operands[0]].made_by("shared_load")):
            # A buffer can be read in any layout.
            return [self.builder.value(read.kind, read.operands, op.result.type, **read.attributes)]
        if op.kind == "fetch" and op.result in self.copies:
            return [self[op.result]]
        if twin := self.twins.get(op):
            self.keep(twin, self.rewrite(twin))
            self.unread[op] = self[twin.result], tuple(map(op["axes"].index, twin["axes"]))
            return []
        if op not in self.plans:
            return self.copy(op)
        type, axes, tma, is_copied = self.plans[op]
        details = fetch_details(op, axes, tma)
        details |= {"late": True} if op in self.kernel.body.ops else {}
        if is_copied:
            details |= {"vector": 1, "whole_vectors": True, "produced": True}
        place = [self[value] for value in Access.of(op).place]
        fetch = self.builder.value("fetch", place, type, **details)
        if buffers.is_row(type):
            self.unread[op] = fetch, axes
            return []
        return [self.read(op, fetch, axes)]

    def read(self, load: Op, fetch: Value, axes: Shape) -> Value:
        self.builder.location = load.location
        details = {"late": True} if load in self.late else {}
        return self.builder.value("shared_load", [fetch], load.result.type, axes=axes, **details)
