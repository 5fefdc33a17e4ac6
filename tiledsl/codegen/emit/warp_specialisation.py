"""Lowers warp specialisation, and its rings of mbarriers."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir.core import Op, Region
from ...ir.types import RingType
from ..targets import WARP, WARPGROUP, registers_per_consumer, registers_per_producer
from .copies import copy_async, copy_gathered
from .state import Emitter, Registers, lowers
from .tma import map_address
from .writer import TRUE, Index, Register, Variable, literal


@dataclass(frozen=True)
class _Cursor:
    """A slot of a ring, and the parity of the number of times round."""

    slot: Variable
    phase: Variable


class Ring:
    """Each slot has a full barrier, and 8 bytes later an empty one."""

    def __init__(self, emitter: Emitter, op: Op) -> None:
        assert isinstance(op.result.type, RingType)
        self.emitter, self.writer, self.slots = emitter, emitter.writer, op.result.type.slots
        self.barriers: Index = emitter.shared + op["offset"]
        self.is_paired = emitter.scalar(op.operands[0]) if op.operands else None
        self.copies: int = op.attributes.get("copies", 0)
        self.issuer: str | None = op.attributes.get("issuer")
        self.next, self.oldest = self.cursor(), self.cursor()

    def cursor(self) -> _Cursor:
        cursor = _Cursor(self.writer.variable("i32"), self.writer.variable("i32"))
        cursor.slot.set(literal(0))
        cursor.phase.set(literal(0))
        return cursor

    def advance(self, cursor: _Cursor) -> tuple[Index, Index]:
        slot, phase = (self.emitter.index(v.get()) for v in (cursor.slot, cursor.phase))
        if self.slots == 1:  # A constant address needs no register.
            slot = self.emitter.index(0)
        wraps = slot.compare("eq", self.slots - 1)
        cursor.slot.set(self.writer.select(wraps, literal(0), (slot + 1).register))
        cursor.phase.set(self.writer.select(wraps, (phase ^ 1).register, phase.register))
        return slot, phase

    def wait_until_empty(self) -> None:
        """For the one thread that releases slots."""

        def wait(state: Registers) -> Registers:
            slot, phase = self.advance(self.oldest)
            self.emitter.wait_for_mbarrier(self.empty(slot), phase ^ 1)
            return [self.writer.binary("add", state[0], 1)]

        self.writer.loop(
            [literal(0)], lambda state: self.writer.binary("icmp slt", state[0], self.slots), wait
        )

    def full(self, slot: Index | int) -> Register:
        return (self.barriers + slot * 16).register

    def empty(self, slot: Index | int) -> Register:
        return (self.barriers + slot * 16 + 8).register


@lowers("ring")
def _ring(emitter: Emitter, op: Op) -> Ring:
    ring, writer = Ring(emitter, op), emitter.writer
    # Each thread fences its own loads from tensor memory, and so arrives for itself.
    releases = {"reads": 1, "writes": emitter.threads, None: emitter.threads // WARP}[ring.issuer]
    with writer.when(emitter.thread.compare("eq", 0)):
        for slot in range(ring.slots):
            for barrier, arrivals in (
                (ring.full(slot), 1 + WARPGROUP * ring.copies),
                (ring.empty(slot), releases * (2 if op.operands else 1)),
            ):
                writer.asm(f"mbarrier.init.shared::cta.b64 [#0], {arrivals};", barrier)
    return ring


@lowers("warp_specialise")
def _warp_specialise(emitter: Emitter, op: Op) -> None:
    """The consumers are the first threads, so layouts need not know of the producer."""
    writer, (producer, consumer) = emitter.writer, op.regions
    with writer.when(emitter.thread.compare("eq", emitter.threads)):
        for number in range(len(emitter.tensor_maps)):
            writer.asm("prefetch.tensormap [#0];", map_address(emitter, number))
    if emitter.target.spills_scalars:  # Or both roles share tests of the sign of their loop's step.
        workers = emitter.index(emitter.kernel.body.arguments[-1])
        writer.call("void", "llvm.assume", workers.compare("sgt", 0))
    writer.asm("fence.mbarrier_init.release.cluster;")
    has_partner = "cluster" in emitter.kernel.attributes
    if has_partner:
        emitter.sync_cluster()
    else:
        writer.asm("bar.sync 0;")

    # With one consumer warpgroup, every thread can have all the registers it could use anyway.
    groups, copies = emitter.threads // WARPGROUP, emitter.producer_copies
    issuers, thread = [each for each in producer.ops if each.kind == "issuer"], emitter.thread
    kept = op.attributes.get("producer_registers") or registers_per_producer(copies)
    share = registers_per_consumer(emitter.threads, copies, kept)

    def produce() -> Registers:
        if groups > 1:
            writer.asm(f"setmaxnreg.dec.sync.aligned.u32 {kept};")
        if copies:
            consumers = emitter.threads
            emitter.thread, emitter.threads = thread % WARPGROUP, WARPGROUP
            emitter.emit(producer)
            # PTX does not promise that a thread's copies and their arrivals outlive it.
            writer.asm("cp.async.wait_all;")
            emitter.thread, emitter.threads = thread, consumers
            return []
        with writer.when(thread.compare("eq", emitter.threads)):
            emitter.emit(Region(ops=[each for each in producer.ops if each not in issuers]))
        emitter.emit(Region(ops=issuers))
        return []

    def consume() -> Registers:
        if groups > 1:
            writer.asm(f"setmaxnreg.inc.sync.aligned.u32 {share};")
        emitter.emit(consumer)
        return []

    writer.branch(emitter.group_start.compare("eq", emitter.threads), [produce, consume])
    if has_partner:  # A block must outlive its partner's last release.
        emitter.sync_cluster()


@lowers("issuer")
def _issuer(emitter: Emitter, op: Op) -> None:
    rings = [each.result for each in emitter.kernel.find("ring") if "issuer" in each.attributes]
    with emitter.writer.when(emitter.thread.compare("eq", emitter.threads + WARP)):
        emitter.emit(op.regions[0])
        # The block must outlast the arrivals of its last releases, which nothing else awaits.
        for ring in (emitter[each] for each in rings if emitter[each].issuer == "reads"):
            ring.wait_until_empty()


@lowers("reserve")
def _reserve(emitter: Emitter, op: Op) -> Registers:
    ring: Ring = emitter[op.operands[0]]
    slot, phase = ring.advance(ring.next)
    # A new barrier counts as having just finished its odd phase, so the first round goes through.
    is_free = ring.empty(slot), phase ^ 1
    if ring.issuer == "writes":
        emitter.wait_for_mbarrier(*is_free)
        emitter.fence_tensors("after")
        return [slot.register]
    if ring.copies:
        emitter.wait_for_mbarrier(*is_free)
    with emitter.one_producer():
        if not ring.copies:  # A thread that the slot does not wait for could miss a phase.
            emitter.wait_for_mbarrier(*is_free)
        text = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [#0], {op['bytes']};"
        emitter.writer.asm(text, ring.full(slot))
    return [slot.register]


@lowers("produce_copy", "produce_gathered")
def _produce(emitter: Emitter, op: Op) -> None:
    """Each thread arrives once its copies have landed."""
    (copy_async if op.kind == "produce_copy" else copy_gathered)(emitter, op)
    *_, ring, slot = op.operands
    text = "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [#0];"
    emitter.writer.asm(text, emitter[ring].full(emitter.index(slot)))


@lowers("acquire")
def _acquire(emitter: Emitter, op: Op) -> Registers:
    ring: Ring = emitter[op.operands[0]]
    slot, phase = ring.advance(ring.next)
    emitter.wait_for_mbarrier(ring.full(slot), phase)
    if ring.copies:  # In the producer, the fence might wait for the copies of later trips.
        emitter.fence_proxy()
    if ring.issuer:
        emitter.fence_tensors("after")
    return [slot.register]


@lowers("release")
def _release(emitter: Emitter, op: Op) -> None:
    ring: Ring = emitter[op.operands[0]]
    slot, _ = ring.advance(ring.oldest)
    writer, barrier = emitter.writer, ring.empty(slot)
    if ring.issuer == "reads":
        emitter.commit_products(barrier)
        return
    if ring.is_paired is None:
        arrives = TRUE if ring.issuer else emitter.is_first_lane()
        writer.asm("mbarrier.arrive.shared::cta.b64 _, [#0];", barrier, when=arrives)
        return
    # Two lanes tell a block each. With no partner, both tell this block.
    lane = emitter.thread % WARP
    block = writer.select(ring.is_paired, (lane % 2).register, writer.special("cluster.ctarank"))
    # The slot's reads are over, so nothing needs `.release.cluster`, which would wait for L2.
    text = "mbarrier.arrive.shared::cluster.b64 _, [#0];"
    writer.asm(text, emitter.in_block(barrier, block), when=lane.compare("ult", 2))
