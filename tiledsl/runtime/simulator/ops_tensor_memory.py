"""The tcgen05 instructions that allocate, fill, read and order tensor memory."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .block import Block
from .clocks import AGENT_BITS, ORDERED, SIGNALLED
from .descriptors import operand_chunks
from .instruction import Gated, Instruction, Reader, Run, decodes
from .mbarriers import Signal
from .ops_matrix import by_warps
from .ops_sync import mbarriers_named
from .reports import Fault, Kind
from .shadow import Access
from .tensor_maps import CHUNK
from .tensor_memory import COPIED, LANES, Actor
from .values import U32, U64, WARP, Array, Lanes

ONE_BLOCK = "cta_group::1"
_COUNTS = " ".join(f"x{1 << n}" for n in range(8))

_Fragment = Callable[[Array, Array], tuple[Array, Array]]
# For each shape: the registers of one repeat, and the lane and column of a thread's register.
_FRAGMENTS: dict[str, tuple[int, _Fragment]] = {
    "32x32b": (1, lambda t, r: (t, r)),
    "16x32bx2": (1, lambda t, r: (t % 16, r)),
    "16x64b": (1, lambda t, r: (t // 4 + t % 2 * 8, t // 2 % 2 + r * 2)),
    "16x128b": (2, lambda t, r: (t // 4 + r % 2 * 8, t % 4 + r // 2 * 4)),
    "16x256b": (4, lambda t, r: (t // 4 + r // 2 % 2 * 8, t % 4 * 2 + r % 2 + r // 4 * 8)),
}
_MOVE_MODIFIERS = f"sync aligned {' '.join(_FRAGMENTS)} {_COUNTS}"
_COPY_SHAPES = "128x256b 128x128b 32x128b"


def _warps(block: Block, lanes: Lanes) -> list[Lanes]:
    return [warp for _, warp in lanes.split_by(np.arange(block.size) // WARP)]


def _common(read: Reader, block: Block, warp: Lanes) -> int:
    values = read(block.registers)[warp.index]
    if (values != values[0]).any():
        raise Fault(Kind.INVALID, "the warp's threads give different operands", warp.first)
    return int(values[0])


@decodes("tcgen05.alloc", f"{ONE_BLOCK} sync aligned shared")
def _allocate(instruction: Instruction) -> Gated:
    space = instruction.choice("shared", "generic")
    target, counts = instruction.address(0, space), instruction.source(1, U32)

    def gate(block: Block, lanes: Lanes) -> Array:
        room = block.tensor_memory.room_for(int(counts(block.registers)[lanes.first]), lanes.first)
        return block.converged(lanes) & (room is not None)

    def run(block: Block, lanes: Lanes) -> None:
        warp, *others = _warps(block, lanes)
        if others:
            raise Fault(Kind.INVALID, "only one warp may allocate", others[0].first)
        first = block.tensor_memory.allocate(_common(counts, block, warp), warp.first)
        leader = Lanes(np.arange(block.size) == warp.first)
        access = block.access(leader, target(block.registers), 4)
        block.memory.store(space, access, np.array([[first]], np.uint32))
        block.clocks.observe(warp.threads, warp.first, access.tick)

    return Gated(gate, by_warps(run).run)


@decodes("tcgen05.dealloc", f"{ONE_BLOCK} sync aligned")
def _free(instruction: Instruction) -> Gated:
    operands = instruction.source(0, U32), instruction.source(1, U32)

    def run(block: Block, lanes: Lanes) -> None:
        for warp in _warps(block, lanes):
            first, columns = (_common(read, block, warp) for read in operands)
            block.tensor_memory.free(first, columns, warp)
        block.has_news = True

    return by_warps(run)


@decodes("tcgen05.relinquish_alloc_permit", f"{ONE_BLOCK} sync aligned")
def _relinquish(instruction: Instruction) -> Gated:
    def run(block: Block, lanes: Lanes) -> None:
        block.tensor_memory.may_allocate = False

    return by_warps(run)


def _fragment(
    instruction: Instruction, position: int, registers: int, halves: int
) -> Callable[[Block, Lanes], tuple[Actor, Array]]:
    """The cells of a warp's load or store, by (register, thread, half of the register)."""
    shape, verb = instruction.choice(" ".join(_FRAGMENTS)), instruction.words[1]
    each, place = _FRAGMENTS[shape]
    if registers != (wanted := each * int(instruction.choice(_COUNTS)[1:])) or wanted > 128:
        raise ValueError(f"this shape takes {wanted} registers, and none takes over 128")
    threads = np.arange(WARP)[:, None]
    lanes, columns = place(threads, np.arange(registers)[:, None, None])
    columns = columns * halves + np.arange(halves)
    if shape == "16x32bx2":
        columns = columns + threads // 16 * instruction.integer(position + 1)
    addresses, height = instruction.address(position, "shared"), int(lanes.max()) + 1

    def find(block: Block, warp: Lanes) -> tuple[Actor, Array]:
        memory, address = block.tensor_memory, _common(addresses, block, warp)
        lane, own = address >> 16, memory.first_lane(warp.first)
        if lane not in range(own, own + WARP, height):
            message = f"a warp that has lanes {own} to {own + 31} cannot take {height} from {lane}"
            raise Fault(Kind.OUT_OF_BOUNDS, message, warp.first)
        actor = Actor(warp.threads, memory.mover(verb, warp.first), block.clocks.tick())
        return actor, memory.cells(address, lanes, columns, warp.first)

    return find


@decodes("tcgen05.ld", f"{_MOVE_MODIFIERS} pack::16b")
def _load(instruction: Instruction) -> Gated:
    """A use of its registers waits for it, so only the memory is in flight."""
    writes = [instruction.writer(target, U32) for target in instruction.vector(0)]
    packs = instruction.has("pack::16b")
    fragment = _fragment(instruction, 1, len(writes), 1 + packs)

    def run(block: Block, lanes: Lanes) -> None:
        loaded = np.zeros((len(writes), block.size), np.uint32)
        for warp in _warps(block, lanes):
            words = block.tensor_memory.read(*fragment(block, warp))
            loaded[:, warp.index] = (words.astype("u2").view("u4") if packs else words)[..., 0]
        for write, values in zip(writes, loaded):
            write(block.registers, lanes, values)

    return by_warps(run)


@decodes("tcgen05.st", f"{_MOVE_MODIFIERS} unpack::16b")
def _store(instruction: Instruction) -> Gated:
    reads = [instruction.reader(source, U32) for source in instruction.vector(-1)]
    unpacks = instruction.has("unpack::16b")
    fragment = _fragment(instruction, 0, len(reads), 1 + unpacks)

    def run(block: Block, lanes: Lanes) -> None:
        stored = np.array([read(block.registers) for read in reads])[..., None]
        for warp in _warps(block, lanes):
            words = stored[:, warp.index].copy()
            block.tensor_memory.write(
                *fragment(block, warp), words.view("u2") if unpacks else words
            )

    return by_warps(run)


@decodes("tcgen05.wait::ld tcgen05.wait::st", "sync aligned")
def _wait(instruction: Instruction) -> Gated:
    verb = instruction.words[1].removeprefix("wait::")

    def run(block: Block, lanes: Lanes) -> None:
        for first in lanes.threads[::WARP].tolist():
            agent = block.tensor_memory.mover(verb, first)
            block.clocks.observe(first + np.arange(WARP), agent, block.clocks.now)

    return by_warps(run)


@decodes("tcgen05.fence::before_thread_sync")
def _fence_before(instruction: Instruction) -> Run:
    return lambda block, lanes: block.clocks.fence_before_sync(lanes)


@decodes("tcgen05.fence::after_thread_sync")
def _fence_after(instruction: Instruction) -> Run:
    return lambda block, lanes: block.tensor_memory.fence_after_sync(lanes)


@decodes("tcgen05.commit", f"{ONE_BLOCK} mbarrier::arrive::one shared")
def _commit(instruction: Instruction) -> Run:
    barriers = mbarriers_named(instruction, 0)

    def run(block: Block, lanes: Lanes) -> None:
        clocks = block.clocks
        for barrier, group in barriers(block, lanes):
            for thread in group.threads.tolist():
                agent, tick = block.tensor_memory.tensor_core(thread), clocks.tick()
                issuer = Lanes(np.arange(block.size) == thread)
                clocks.fence_before_sync(issuer)
                clock = clocks.release(issuer)
                clock[[ORDERED, SIGNALLED], agent] = tick
                barrier.signals.append(Signal(tick, clock=clock, issuer=issuer))
                barrier.last_signal = tick << AGENT_BITS | agent

    return run


def read_shared(block: Block, actor: Actor, chunks: Array, size: int = CHUNK) -> Array:
    """The first `size` bytes of each chunk."""
    threads, agents = (np.full(len(chunks), each) for each in (actor.threads[0], actor.agent))
    access = Access(chunks, size, threads, agents, actor.tick)
    return block.memory.shared.load(access).view(np.uint8)


def checked_descriptor(descriptor: int, thread: int) -> int:
    """Those that the simulator knows have wgmma's fields, and a version."""
    if descriptor >> 46 & 7 != 1 or descriptor >> 53 & 0xFF or descriptor >> 61 in (3, 5, 7):
        raise Fault(Kind.INVALID, f"{descriptor:#x} is no descriptor of a matrix", thread)
    is_shifted = descriptor >> 49 & 7 and descriptor >> 61  # That is an offset into a swizzle.
    if is_shifted or descriptor >> 52 & 1 or descriptor >> 61 == 1:
        message = "the simulator knows no base offset, absolute stride or swizzle of 32-byte pieces"
        raise Fault(Kind.UNKNOWN_INSTRUCTION, message, thread)
    return descriptor


@decodes("tcgen05.cp", f"{ONE_BLOCK} {_COPY_SHAPES} warpx4")
def _copy(instruction: Instruction) -> Run:
    rows, bits = map(int, instruction.choice(_COPY_SHAPES)[:-1].split("x"))
    if instruction.has("warpx4") != (rows == WARP):
        raise ValueError(".warpx4 goes with .32x128b")
    addresses, descriptors = instruction.address(0, "shared"), instruction.source(1, U64)

    def run(block: Block, lanes: Lanes) -> None:
        memory, registers = block.tensor_memory, block.registers
        for thread in lanes.threads.tolist():
            agent = memory.tensor_core(thread)
            actor = Actor(np.array([thread]), agent, block.clocks.tick(), COPIED)
            descriptor = checked_descriptor(int(descriptors(registers)[thread]), thread)
            data = read_shared(block, actor, operand_chunks(descriptor, rows, width=bits // 128))
            words = np.tile(data.view(np.uint32).reshape(rows, -1), (LANES // rows, 1))
            place = int(addresses(registers)[thread]), np.arange(LANES)[:, None]
            memory.write(actor, memory.cells(*place, np.arange(bits // 32), thread), words)

    return run
