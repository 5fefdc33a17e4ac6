"""Lowers warp roles, rings of mbarriers, and TMA."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...ir.core import Op, Value
from ...ir.memory_ops import Access
from ...ir.types import Digit, RingType
from .. import buffers, layouts, program
from ..layouts import COLUMN, ROW
from ..targets import PRODUCER_REGISTERS, WARP, WARPGROUP, registers_per_consumer
from . import transfers
from .products import STEP, strip
from .shared_memory import buffer_type
from .state import Emitter, Registers, lowers
from .transfers import listed, packed
from .writer import Index, Register, Variable, literal

_STORE_MATRICES = "stmatrix.sync.aligned.m8n8.x4.shared.b16"
_CLUSTER_BARRIER = "barrier.cluster.arrive; barrier.cluster.wait;"
_WAIT = "{ .reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [#0], #1; @!p bra W; }"


@dataclass(frozen=True)
class _Cursor:
    """A slot of a ring, and the parity of the number of times round."""

    slot: Variable
    phase: Variable


class _Ring:
    """Each slot has a full barrier, and 8 bytes later an empty one."""

    def __init__(self, emitter: Emitter, op: Op) -> None:
        assert isinstance(op.result.type, RingType)
        self.emitter, self.writer, self.slots = emitter, emitter.writer, op.result.type.slots
        self.barriers: Index = emitter.shared + op["offset"]
        self.is_paired = emitter.scalar(op.operands[0]) if op.operands else None
        self.next, self.oldest = self.cursor(), self.cursor()

    def cursor(self) -> _Cursor:
        cursor = _Cursor(self.writer.variable("i32"), self.writer.variable("i32"))
        cursor.slot.set(literal(0))
        cursor.phase.set(literal(0))
        return cursor

    def advance(self, cursor: _Cursor) -> tuple[Index, Index]:
        slot, phase = (self.emitter.index(v.get()) for v in (cursor.slot, cursor.phase))
        wraps = slot.compare("eq", self.slots - 1)
        cursor.slot.set(self.writer.select(wraps, literal(0), (slot + 1).register))
        cursor.phase.set(self.writer.select(wraps, (phase ^ 1).register, phase.register))
        return slot, phase

    def full(self, slot: Index | int) -> Register:
        return (self.barriers + slot * 16).register

    def empty(self, slot: Index | int) -> Register:
        return (self.barriers + slot * 16 + 8).register


@lowers("ring")
def _ring(emitter: Emitter, op: Op) -> _Ring:
    ring, writer = _Ring(emitter, op), emitter.writer
    with writer.when(emitter.thread.compare("eq", 0)):
        for slot in range(ring.slots):
            for barrier, arrivals in (
                (ring.full(slot), 1),
                (ring.empty(slot), emitter.threads // WARP * (2 if op.operands else 1)),
            ):
                writer.asm(f"mbarrier.init.shared::cta.b64 [#0], {arrivals};", barrier)
    return ring


@lowers("roles")
def _roles(emitter: Emitter, op: Op) -> None:
    """The consumers are the first threads, so layouts need not know of the producer."""
    writer, (producer, consumer) = emitter.writer, op.regions
    with writer.when(emitter.thread.compare("eq", emitter.threads)):
        for number in range(len(program.tensor_maps(emitter.kernel))):
            writer.asm("prefetch.tensormap [#0];", _map_address(emitter, number))
    writer.asm("fence.mbarrier_init.release.cluster;")
    has_partner = "cluster" in emitter.kernel.attributes
    writer.asm(_CLUSTER_BARRIER if has_partner else "bar.sync 0;")

    # With one consumer warpgroup, every thread can have all the registers it could use anyway.
    groups, share = emitter.threads // WARPGROUP, registers_per_consumer(emitter.threads)

    def produce() -> Registers:
        if groups > 1:
            writer.asm(f"setmaxnreg.dec.sync.aligned.u32 {PRODUCER_REGISTERS};")
        with writer.when(emitter.thread.compare("eq", emitter.threads)):
            emitter.emit(producer)
        return []

    def consume() -> Registers:
        if groups > 1:
            writer.asm(f"setmaxnreg.inc.sync.aligned.u32 {share};")
        emitter.emit(consumer)
        return []

    writer.branch(emitter.group_start.compare("eq", emitter.threads), [produce, consume])
    if has_partner:  # A block must outlive its partner's last release.
        writer.asm(_CLUSTER_BARRIER)


@lowers("reserve")
def _reserve(emitter: Emitter, op: Op) -> Registers:
    ring: _Ring = emitter[op.operands[0]]
    slot, phase = ring.advance(ring.next)
    # A new barrier counts as having just finished its odd phase, so the first round goes through.
    emitter.writer.asm(_WAIT, ring.empty(slot), (phase ^ 1).register)
    text = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [#0], {op['bytes']};"
    emitter.writer.asm(text, ring.full(slot))
    return [slot.register]


@lowers("acquire")
def _acquire(emitter: Emitter, op: Op) -> Registers:
    ring: _Ring = emitter[op.operands[0]]
    slot, phase = ring.advance(ring.next)
    emitter.writer.asm(_WAIT, ring.full(slot), phase.register)
    return [slot.register]


@lowers("release")
def _release(emitter: Emitter, op: Op) -> None:
    ring: _Ring = emitter[op.operands[0]]
    slot, _ = ring.advance(ring.oldest)
    writer, barrier = emitter.writer, ring.empty(slot)
    if ring.is_paired is None:
        writer.asm(
            "mbarrier.arrive.shared::cta.b64 _, [#0];", barrier, when=_is_first_lane(emitter)
        )
        return
    # Two lanes tell a block each. With no partner, both tell this block.
    lane = emitter.thread % WARP
    block = writer.select(ring.is_paired, (lane % 2).register, writer.special("cluster.ctarank"))
    text = "mapa.shared::cluster.u32 $0, #0, #1;"
    (barrier,) = writer.asm(text, barrier, block, outputs=["i32"], is_pure=True)
    text = "mbarrier.arrive.shared::cluster.b64 _, [#0];"
    writer.asm(text, barrier, when=lane.compare("ult", 2))


def _is_first_lane(emitter: Emitter) -> Register:
    return (emitter.thread % WARP).compare("eq", 0)


def _map_address(emitter: Emitter, number: int) -> Register:
    return emitter.writer.value("i64", f"ptrtoint ptr %map.{number} to i64")


class _Boxes:
    """The operands that name a box of an access: its tensor map, and the box's corner."""

    def __init__(self, emitter: Emitter, op: Op) -> None:
        self.map = program.tensor_map(emitter.kernel, op)
        self.address = _map_address(emitter, program.tensor_maps(emitter.kernel).index(self.map))
        origins: Sequence[Value] = Access.of(op).origins
        narrow = (
            emitter.writer.convert("trunc", emitter.scalar(origins[a]), "i32")
            for a in self.map.axes
        )
        self.origin = [emitter.index(register) for register in narrow]
        self.rank, (self.columns, self.rows) = len(self.origin), self.map.box[:2]
        self.text = f"[#0, {listed('#', range(1, self.rank + 1))}]"

    def at(self, row: Index | int, column: Index | int) -> Registers:
        corner = self.origin[0] + column, self.origin[1] + row, *self.origin[2:]
        return [self.address, *(coordinate.register for coordinate in corner)]


@lowers("tma_load")
def _tma_load(emitter: Emitter, op: Op) -> None:
    (buffer, ring, slot), boxes = Access.of(op).rest, _Boxes(emitter, op)
    barrier, rank = emitter[ring].full(emitter.index(slot)), boxes.rank
    instruction = (
        f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    )
    writer, places = emitter.writer, f"[#{rank + 1}], {boxes.text}, [#{rank + 2}]"

    def load(text: str, first: Index | int, rows: int, *mask: Register) -> Registers:
        for column in range(0, buffer.shape[COLUMN], boxes.columns):
            for row in (first + row for row in range(0, rows, boxes.rows)):
                target = emitter[buffer] + buffers.plain_offset(buffer_type(buffer), row, column)
                writer.asm(text, *boxes.at(row, column), target.register, barrier, *mask)
        return []

    def load_all() -> Registers:
        return load(f"{instruction} {places};", 0, buffer.shape[ROW])

    def load_half_for_both() -> Registers:
        text, half = (
            f"{instruction}.multicast::cluster {places}, #{rank + 3};",
            buffer.shape[ROW] // 2,
        )
        first = emitter.index(writer.special("cluster.ctarank")) * half
        return load(text, first, half, literal(0b11, "i16"))

    if op.attributes.get("multicast"):
        writer.branch(emitter[ring].is_paired, [load_half_for_both, load_all])
    else:
        load_all()


@lowers("tma_store")
def _tma_store(emitter: Emitter, op: Op) -> None:
    writer, (tile, room), boxes = emitter.writer, Access.of(op).rest, _Boxes(emitter, op)
    layout, registers, type = tile.layout, emitter[tile], buffer_type(room)
    warp = emitter.first_of(WARP)
    top, left = layouts.coordinates(layout.threads, warp, 2)
    own = emitter[room] + warp // WARP * (2 * STEP * type.swizzle)
    lanes = Digit(STEP, ROW, 1), Digit(2, COLUMN, 8)
    targets = transfers.SharedAddresses(
        emitter, own, lanes, 2, lambda *at: buffers.offset(type, *at)
    )
    pieces = [
        at
        for at in layouts.register_places(layout, 2)
        if at[ROW] % STEP == at[COLUMN] % boxes.columns == 0
    ]
    is_leader = _is_first_lane(emitter)
    for turn, (row, column) in enumerate(pieces):
        # After an odd number of pieces, the next tile starts in the buffer that was used last.
        pending = 0 if turn == 0 and len(pieces) % 2 else 1
        writer.asm(f"cp.async.bulk.wait_group.read {pending};", when=is_leader)
        writer.asm("bar.warp.sync -1;")
        half = turn % 2 * STEP
        for step in range(0, boxes.columns, STEP):
            places = strip(layout, row, range(column + step, column + step + STEP))
            target, words = targets[half, step], packed(emitter, [registers[p] for p in places])
            text = f"{_STORE_MATRICES} {target.operand(0)}, {listed('#', range(1, 5))};"
            writer.asm(text, target.base.register, *words)
        emitter.fence_for_tensor_cores()
        writer.asm("bar.warp.sync -1;")
        with writer.when(is_leader):
            instruction = f"cp.async.bulk.tensor.{boxes.rank}d.global.shared::cta.bulk_group"
            operands = *boxes.at(top + row, left + column), (own + half * type.swizzle).register
            writer.asm(f"{instruction} {boxes.text}, [#{boxes.rank + 1}];", *operands)
            writer.asm("cp.async.bulk.commit_group;")


@lowers("drain_stores")
def _drain_stores(emitter: Emitter, op: Op) -> None:
    emitter.writer.asm("cp.async.bulk.wait_group.read 0;", when=_is_first_lane(emitter))
