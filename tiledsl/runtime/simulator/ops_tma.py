"""Bulk copies of tensor boxes between global and shared memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .block import Block
from .clocks import AGENT_BITS, Agent
from .instruction import Instruction, Run, decodes
from .mbarriers import Signal
from .memory import check_alignment
from .operands import Address
from .ops_memory import commit_group, groups_left_pending
from .reports import Fault, Kind, Unsupported
from .rounding import flush_subnormals, to_tf32
from .shadow import Access
from .tensor_maps import CHUNK, MAP_BYTES, TensorMap, decode_tensor_map, swizzle
from .values import S32, UNSIGNED, Array, Lanes

_MULTICAST = "multicast::cluster"


class _Box(NamedTuple):
    """The 16-byte chunks of one copy."""

    in_shared: Array
    in_global: Array
    lengths: Array  # how many bytes of each lie inside the tensor
    element: str | None


def _chunks(tensor: TensorMap, origin: list[int], shared_address: int) -> _Box:
    start, row_bytes = origin[0] * tensor.itemsize, tensor.box[0] * tensor.itemsize
    offsets = np.arange(start, start + row_bytes, CHUNK)
    lengths = (tensor.extents[0] * tensor.itemsize - offsets).clip(0, CHUNK) * (offsets >= 0)
    for axis in range(1, len(origin)):
        indices = np.arange(origin[axis], origin[axis] + tensor.box[axis])[:, None]
        offsets = (indices * tensor.byte_strides[axis] + offsets).reshape(-1)
        lengths = (((indices >= 0) & (indices < tensor.extents[axis])) * lengths).reshape(-1)
    in_shared = swizzle(shared_address + CHUNK * np.arange(len(offsets)), tensor.swizzle_bytes)
    return _Box(in_shared, tensor.address + offsets, lengths, tensor.element)


def _read_map(block: Block, address: int, thread: int) -> TensorMap:
    addresses, threads = np.array([address]), np.array([thread])
    check_alignment(addresses, 64, threads)
    access = Access(addresses, MAP_BYTES, threads, threads, block.clocks.tick())
    tensor = decode_tensor_map(block.memory.load("global", access).tobytes())
    if tensor is None:
        raise Fault(Kind.INVALID, f"there is no tensor map at address {address:#x}", thread)
    if tensor.swizzle_bytes not in (0, tensor.box[0] * tensor.itemsize):
        message = "the simulator does not know the layout of box rows narrower than their swizzle"
        raise Fault(Kind.UNKNOWN_INSTRUCTION, message, thread)
    return tensor


def _box_reader(instruction: Instruction, is_load: bool) -> Callable[[Block, int], _Box]:
    map_position, shared_position = (1, 0) if is_load else (0, 1)
    operand = instruction.operands[map_position]
    if not isinstance(operand, Address) or not instruction.has(f"{len(operand.coordinates)}d"):
        raise Unsupported
    map_address = instruction.address(map_position, "generic")
    shared_address = instruction.address(shared_position, "shared")
    coordinates = [instruction.reader(coordinate, S32) for coordinate in operand.coordinates]

    def read_box(block: Block, thread: int) -> _Box:
        registers = block.registers
        tensor = _read_map(block, int(map_address(registers)[thread]), thread)
        origin = [int(read(registers)[thread]) for read in coordinates]
        if len(origin) != len(tensor.box):
            message = f"{len(origin)} coordinates for a tensor map of {len(tensor.box)} axes"
            raise Fault(Kind.INVALID, message, thread)
        if origin[0] * tensor.itemsize % CHUNK:
            message = f"the box at {origin} does not start at a multiple of 16 bytes"
            raise Fault(Kind.MISALIGNED, message, thread)
        if not is_load and min(origin) < 0:
            raise Fault(Kind.OUT_OF_BOUNDS, f"a store cannot start at {origin}", thread)
        start = shared_address(registers)[thread : thread + 1]
        check_alignment(start, 128, np.array([thread]))
        return _chunks(tensor, origin, int(start[0]))

    return read_box


def _access(addresses: Array, thread: int, agent: int, tick: int) -> Access:
    count = len(addresses)
    return Access(addresses, CHUNK, np.full(count, thread), np.full(count, agent), tick)


def _store_agents(block: Block, thread: int) -> tuple[int, int]:
    """A store has two agents, as a thread can wait for its reads without its writes."""
    agent = Agent(f"the bulk store of thread {thread}", is_asynchronous=True, uses_async_proxy=True)
    reader = block.clocks.number(agent, count=2)
    return reader, reader + 1


def _load(instruction: Instruction) -> Run:
    read_box, barrier_address = _box_reader(instruction, True), instruction.address(2, "shared")
    read_mask = instruction.source(3, UNSIGNED[16]) if instruction.has(_MULTICAST) else None

    def receivers(block: Block, lanes: Lanes) -> Iterator[tuple[Block, Lanes]]:
        if read_mask is None:
            yield block, lanes
            return
        for mask, group in lanes.split_by(read_mask(block.registers)):
            for rank in (rank for rank in range(mask.bit_length()) if mask >> rank & 1):
                # The receiver's own check that nothing is in flight covers its exit.
                yield block.cluster.visit(block, rank, group, is_awaited=True), group

    def run(block: Block, lanes: Lanes) -> None:
        for owner, senders in receivers(block, lanes):
            for address, group in senders.split_by(barrier_address(block.registers)):
                barrier = owner.mbarriers.find(address, group)
                agent = block.clocks.number(barrier.agent)
                for thread in group.threads.tolist():
                    box, tick = read_box(block, thread), block.clocks.tick()
                    source = _access(box.in_global, thread, agent, tick)
                    values = block.memory.load_padded(source, box.lengths)
                    values = to_tf32(values).view(np.uint8) if box.element == "TFLOAT32" else values
                    owner.memory.shared.store(source._replace(addresses=box.in_shared), values)
                    barrier.signals.append(Signal(tick, values.size))
                    barrier.last_signal = tick << AGENT_BITS | agent

    return run


def _adding(values: Array) -> Callable[[Array, Array], Array]:
    def add(old: Array, rows: Array) -> Array:
        terms = (flush_subnormals(x.reshape(-1).view(np.float32)) for x in (old, values[rows]))
        return flush_subnormals(np.add(*terms))

    return add


def _store(instruction: Instruction) -> Run:
    read_box = _box_reader(instruction, False)

    def run(block: Block, lanes: Lanes) -> None:
        for thread in lanes.threads.tolist():
            box, tick = read_box(block, thread), block.clocks.tick()
            reader, writer = _store_agents(block, thread)
            block.bulk_stores[thread] = tick << AGENT_BITS | reader
            # The hardware writes the whole of a chunk that the tensor's last column cuts.
            inside = box.lengths > 0
            if inside.any():
                source = _access(box.in_shared[inside], thread, reader, tick)
                target = _access(box.in_global[inside], thread, writer, tick)
                values = block.memory.shared.load(source)
                if not instruction.has("add"):
                    block.memory.store("global", target, values)
                    continue
                if box.element != "FLOAT32":
                    message = "the simulator adds only to a tensor map of FLOAT32"
                    raise Fault(Kind.UNKNOWN_INSTRUCTION, message, thread)
                for region, part, rows in block.memory.locate("global", target):
                    region.update(part, _adding(values[rows]))

    return run


@decodes(
    "cp.async.bulk.tensor",
    "1d 2d 3d 4d 5d shared global tile mbarrier::complete_tx::bytes bulk_group L2::cache_hint "
    + _MULTICAST,
)
def _copy(instruction: Instruction) -> Run:
    return _store(instruction) if instruction.has("bulk_group") else _load(instruction)


@decodes("cp.reduce.async.bulk.tensor", "1d 2d 3d 4d 5d shared global tile bulk_group add")
def _reduce(instruction: Instruction) -> Run:
    return _store(instruction)


@decodes("createpolicy", "fractional L2::evict_first")
def _create_policy(instruction: Instruction) -> Run:
    """Its bits are opaque, and there is no cache here."""
    write = instruction.writer(instruction.vector(0)[0], UNSIGNED[64])
    return lambda block, lanes: write(block.registers, lanes, np.zeros(block.size, np.uint64))


@decodes("cp.async.bulk.commit_group")
def _commit(instruction: Instruction) -> Run:
    return commit_group("bulk")


@decodes("cp.async.bulk.wait_group", "read")
def _wait(instruction: Instruction) -> Run:
    pending, reads_only = groups_left_pending(instruction), instruction.has("read")

    def run(block: Block, lanes: Lanes) -> None:
        ticks = lanes.spread(block.groups["bulk"].finished(lanes, pending))
        for thread in block.bulk_stores:
            agents = np.array(_store_agents(block, thread)[: 1 if reads_only else 2])
            block.clocks.observe(np.array([thread]), agents, ticks[thread])

    return run
