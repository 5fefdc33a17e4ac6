"""Loads, stores, atomics and cp.async."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from .barriers import Groups
from .block import Block
from .clocks import Agent
from .cluster import own_address
from .instruction import Instruction, Reader, Run, decodes
from .memory import check_alignment
from .operands import Address, Register, Symbol
from .reports import Fault, Kind, Unsupported
from .rounding import flush_subnormals
from .shadow import Manner
from .values import F32, PRED, U32, UNSIGNED, Array, Lanes

_SPACES = "global shared local const param param::entry param::func"
_ORDERS = "weak volatile relaxed acquire release acq_rel cta cluster gpu sys"
_CACHE_HINTS = (
    "nc ca cg cs lu cv wb wt L1::evict_normal L1::evict_unchanged L1::evict_first L1::evict_last "
    "L1::no_allocate L2::evict_normal L2::evict_first L2::evict_last L2::cache_hint L2::64B "
    "L2::128B L2::256B"
)
_MODIFIERS = f"{_SPACES} {_ORDERS} {_CACHE_HINTS} v2 v4 v8"


def _compare_and_swap(old: Array, expected: Array, new: Array) -> Array:
    return np.where(old == expected, new, old)


_UPDATES: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": _compare_and_swap,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}

_COPIER = Agent("the cp.async of thread {}", is_asynchronous=True)


def _space(instruction: Instruction, position: int) -> str:
    """Which of shared, local, global and generic memory an address operand is in."""
    address = instruction.operands[position]
    if isinstance(address, Address) and isinstance(address.base, Symbol):
        space = address.base.space
    else:
        space = instruction.choice(_SPACES, "generic")
    return space if space in ("shared", "local", "generic") else "global"


def relax_first_guesses(instructions: list[Instruction]) -> None:
    """Makes the loads that feed the expected value of an atom.cas into relaxed ones.

    LLVM starts a compare-and-swap loop with a plain load. It races, but only as a guess.
    """
    wanted = [x.operands[2] for x in instructions if x.has("cas") and len(x.operands) > 2]
    if not wanted:
        return
    definitions = defaultdict(list)
    for instruction in instructions:
        if instruction.name in ("ld", "mov", "and", "or") and instruction.operands:
            definitions[instruction.operands[0]].append(instruction)
    while wanted:
        for instruction in definitions.pop(wanted.pop(), []):
            if instruction.name == "ld":
                instruction.words = [*instruction.words, "relaxed"]
            else:
                wanted += instruction.operands[1:]


def _in_cluster(instruction: Instruction, address: Reader, size: int, is_store: bool) -> Run:
    """A plain `ld` or `st` whose address may be in another block's shared memory."""
    type_, parts = instruction.type, instruction.vector(int(is_store))
    reads = [instruction.reader(part, type_) for part in parts if is_store]
    writes = [instruction.writer(part, type_) for part in parts if not is_store]

    def run(block: Block, lanes: Lanes) -> None:
        registers, addresses = block.registers, address(block.registers)
        for owner, group in block.cluster.owners(block, lanes, addresses):
            access = block.access(group, own_address(addresses), size)
            if is_store:
                values = np.array([read(registers)[group.index] for read in reads]).T.copy()
                owner.memory.store("shared", access, values)
                continue
            loaded = owner.memory.load("shared", access).view(type_.dtype)
            for write, values in zip(writes, group.spread(loaded.T)):
                write(registers, group, values)

    return run


def _is_strong(instruction: Instruction) -> bool:
    return bool(instruction.choice("volatile relaxed acquire release", ""))


@decodes("ld ldu", _MODIFIERS)
def _load(instruction: Instruction) -> Run:
    type_, space = instruction.type, _space(instruction, 1)
    writes = [instruction.writer(target, type_) for target in instruction.vector(0)]
    address, size = instruction.address(1, space), type_.size * len(writes)
    is_strong, acquires = _is_strong(instruction), instruction.has("acquire")
    manner: Manner = "atomic" if is_strong else "non-coherent" if instruction.has("nc") else "plain"
    if instruction.reaches_cluster:
        return _in_cluster(instruction, address, size, is_store=False)

    def run(block: Block, lanes: Lanes) -> None:
        access = block.access(lanes, address(block.registers), size)
        loaded = block.memory.load(space, access, manner).view(type_.dtype)
        for write, values in zip(writes, lanes.spread(loaded.T)):
            write(block.registers, lanes, values)
        for region, _, _ in block.memory.locate(space, access) if is_strong else ():
            block.flags.read(region, lanes, acquires)

    return run


@decodes("st", _MODIFIERS)
def _store(instruction: Instruction) -> Run:
    type_, space = instruction.type, _space(instruction, 0)
    reads = [instruction.reader(source, type_) for source in instruction.vector(1)]
    address, size = instruction.address(0, space), type_.size * len(reads)
    is_strong, releases = _is_strong(instruction), instruction.has("release")
    if instruction.reaches_cluster:
        return _in_cluster(instruction, address, size, is_store=True)

    def run(block: Block, lanes: Lanes) -> None:
        registers = block.registers
        access = block.access(lanes, address(registers), size)
        values = np.array([read(registers)[lanes.index] for read in reads]).T.copy()
        for region, part, rows in block.memory.locate(space, access):
            if is_strong and not region.is_shared:
                region.update(part, _replace_with(values[rows]))
            else:
                region.store(part, values[rows])
            if is_strong:
                block.flags.write(region, lanes, releases)

    return run


def _replace_with(values: Array) -> Callable[[Array, Array], Array]:
    return lambda old, rows: values[rows].reshape(-1)


@decodes("atom red", f"{_MODIFIERS} {' '.join(_UPDATES)} noftz")
def _atomic(instruction: Instruction) -> Run:
    type_, name = instruction.type, instruction.choice(" ".join(_UPDATES))
    whole, at = UNSIGNED[type_.bits], int(instruction.name == "atom")
    space = _space(instruction, at)
    address = instruction.address(at, space)
    writes = [instruction.writer(target, whole) for target in instruction.vector(0)] if at else []
    operands = [
        [instruction.reader(source, whole) for source in instruction.vector(position)]
        for position in range(at + 1, at + (3 if name == "cas" else 2))
    ]
    size = type_.size * len(operands[0])
    releases = instruction.has("release") or instruction.has("acq_rel")
    acquires = instruction.has("acquire") or instruction.has("acq_rel")

    def combine(arguments: list[Array], flushes: bool) -> Callable[[Array, Array], Array]:
        def apply(old: Array, rows: Array) -> Array:
            inputs = [x.reshape(-1).view(type_.dtype) for x in (old, *(a[rows] for a in arguments))]
            if flushes:
                return flush_subnormals(_UPDATES[name](*map(flush_subnormals, inputs)))
            return _UPDATES[name](*inputs)

        return apply

    def run(block: Block, lanes: Lanes) -> None:
        registers = block.registers
        access = block.access(lanes, address(registers), size)
        arguments = [
            np.array([read(registers)[lanes.index] for read in reads]).T.copy()
            for reads in operands
        ]
        old = np.empty_like(arguments[0])
        for region, part, rows in block.memory.locate(space, access):
            # Adding f32 flushes subnormals in global memory only.
            flushes = type_ is F32 and not region.is_shared
            previous = region.update(part, combine([x[rows] for x in arguments], flushes))
            old[rows] = previous.view(whole.dtype).reshape(len(previous), -1)
            block.flags.write(region, lanes, releases)
            block.flags.read(region, lanes, acquires)
        for write, values in zip(writes, lanes.spread(old.T)):
            write(registers, lanes, values)

    return run


def copiers(block: Block, lanes: Lanes) -> Array:
    """The agents that perform the cp.async instructions of `lanes`."""
    return lanes.threads + block.clocks.number(_COPIER, block.size)


@decodes("cp.async", f"shared global {_CACHE_HINTS}")
def _copy(instruction: Instruction) -> Run:
    target, source = instruction.address(0, "shared"), instruction.address(1, "global")
    size = instruction.integer(2)
    if size not in ((16,) if instruction.has("cg") else (4, 8, 16)):
        raise ValueError(f"{instruction.opcode} cannot copy {size} bytes")
    has_length = len(instruction.operands) - instruction.has("L2::cache_hint") > 3
    length = instruction.operands[3 if has_length else 2]
    # In place of a length, there can be a predicate that says to ignore the source.
    is_predicate = isinstance(length, Register) and length.bits == 1
    read_length = instruction.reader(length, PRED if is_predicate else U32)

    def run(block: Block, lanes: Lanes) -> None:
        registers, threads = block.registers, lanes.threads
        lengths = read_length(registers)[lanes.index]
        if is_predicate:
            lengths = np.where(lengths, 0, size)
        if lengths.max() > size:
            message = f"a source size of {lengths.max()} is more than the {size} bytes copied"
            raise Fault(Kind.INVALID, message, threads[lengths.argmax()])
        access = block.access(lanes, target(registers), size)._replace(agents=copiers(block, lanes))
        sources = source(registers)[lanes.index]
        check_alignment(sources * (lengths > 0), size, threads)
        values = block.memory.load_padded(access._replace(addresses=sources), lengths)
        block.memory.shared.store(access, values)

    return run


def commit_group(queue: str) -> Run:
    return lambda block, lanes: block.groups[queue].commit(lanes, block.clocks.now)


def groups_left_pending(instruction: Instruction) -> int:
    count = instruction.integer(0)
    if count >= Groups.DEPTH:
        raise Unsupported
    return count


@decodes("cp.async.commit_group")
def _commit_copies(instruction: Instruction) -> Run:
    return commit_group("cp.async")


@decodes("cp.async.wait_group cp.async.wait_all")
def _wait_for_copies(instruction: Instruction) -> Run:
    waits_for_all = instruction.has("wait_all")
    pending = 0 if waits_for_all else groups_left_pending(instruction)

    def run(block: Block, lanes: Lanes) -> None:
        groups = block.groups["cp.async"]
        if waits_for_all:
            groups.commit(lanes, block.clocks.now)
        block.clocks.observe(lanes.threads, copiers(block, lanes), groups.finished(lanes, pending))

    return run
