"""Barriers, mbarriers and fences."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .block import Block
from .clocks import FENCED
from .cluster import own_address
from .instruction import Gated, Instruction, Run, decodes
from .mbarriers import MBarrier
from .memory import WINDOWS
from .ops_memory import copiers
from .values import PRED, U32, U64, WARP, Array, Lanes

_MBARRIER_MODIFIERS = "shared release acquire relaxed cta cluster"


@decodes("bar barrier", "cta sync arrive aligned")
def _barrier(instruction: Instruction) -> Gated:
    waits = instruction.choice("sync arrive") == "sync"
    read_number = instruction.source(0, U32)
    read_count = instruction.source(1, U32) if len(instruction.operands) > 1 else None

    def arrive(block: Block, lanes: Lanes) -> None:
        for number, group in lanes.split_by(read_number(block.registers)):
            count = int(read_count(block.registers)[group.first]) if read_count else None
            block.has_news |= block.barriers.arrive(number, group, count, waits)

    def arrive_and_wait(block: Block, lanes: Lanes) -> Array:
        newcomers = lanes.where(block.converged(lanes) & ~block.barriers.arrived)
        if newcomers is not None:
            arrive(block, newcomers)
        return block.barriers.released

    if waits:
        return Gated(arrive_and_wait, lambda block, lanes: block.barriers.leave(lanes))
    return Gated(Block.converged, arrive)


@decodes("bar.warp.sync")
def _warp_barrier(instruction: Instruction) -> Gated:
    members = instruction.source(0, U32)

    def run(block: Block, lanes: Lanes) -> None:
        teams = np.arange(block.size) // WARP << WARP | members(block.registers)
        for _, team in lanes.split_by(teams):
            block.clocks.acquire(team, block.clocks.release(team))

    return Gated(lambda block, lanes: block.converged(lanes, members(block.registers)), run)


@decodes("fence membar", "sc acq_rel acquire release cta cluster gpu gl sys")
def _fence(instruction: Instruction) -> Run:
    return lambda block, lanes: block.flags.fence(lanes)


@decodes("fence.proxy.async", "shared global")
def _proxy_fence(instruction: Instruction) -> Run:
    spaces = list(filter(instruction.has, FENCED)) or list(FENCED)

    def run(block: Block, lanes: Lanes) -> None:
        for space in spaces:
            block.clocks.fence_proxy(lanes, space)

    return run


def _mbarrier_address(instruction: Instruction, position: int) -> Callable[[Block], Array]:
    if instruction.has("shared"):
        shared = instruction.address(position, "shared")
        return lambda block: shared(block.registers)
    generic = instruction.address(position, "generic")
    return lambda block: generic(block.registers) - WINDOWS["shared"]


def mbarriers_named(
    instruction: Instruction, position: int
) -> Callable[[Block, Lanes], list[tuple[MBarrier, Lanes]]]:
    """Finds the mbarriers that an operand names, each with the threads that name it."""
    addresses = _mbarrier_address(instruction, position)
    reaches_cluster = instruction.reaches_cluster

    def find(block: Block, lanes: Lanes) -> list[tuple[MBarrier, Lanes]]:
        places, owners = addresses(block), [(block, lanes)]
        if reaches_cluster:
            places, owners = own_address(places), block.cluster.owners(block, lanes, places)
        return [
            (owner.mbarriers.find(address, group), group)
            for owner, visitors in owners
            for address, group in visitors.split_by(places)
        ]

    return find


@decodes("mbarrier.init", "shared")
def _initialise(instruction: Instruction) -> Run:
    read_addresses, read_counts = _mbarrier_address(instruction, 0), instruction.source(1, U32)

    def run(block: Block, lanes: Lanes) -> None:
        addresses, counts = read_addresses(block), read_counts(block.registers)
        for thread in lanes.threads.tolist():
            block.mbarriers.initialise(int(addresses[thread]), int(counts[thread]), thread)

    return run


@decodes("mbarrier.inval", "shared")
def _invalidate(instruction: Instruction) -> Run:
    addresses = _mbarrier_address(instruction, 0)

    def run(block: Block, lanes: Lanes) -> None:
        for address, group in lanes.split_by(addresses(block)):
            block.mbarriers.invalidate(address, group)

    return run


@decodes("mbarrier.arrive", f"{_MBARRIER_MODIFIERS} expect_tx")
def _arrive(instruction: Instruction) -> Run:
    write_state, barriers = instruction.destination(0, U64), mbarriers_named(instruction, 1)
    amounts = instruction.source(2, U32) if len(instruction.operands) > 2 else None
    expects, releases = instruction.has("expect_tx"), not instruction.has("relaxed")
    scope = instruction.choice("cluster", "cta")

    def run(block: Block, lanes: Lanes) -> None:
        for barrier, group in barriers(block, lanes):
            threads = len(group.threads)
            amount = int(amounts(block.registers)[group.index].sum()) if amounts else threads
            arrivals, transactions = (threads, amount) if expects else (amount, 0)
            barrier.check_arrivals(arrivals, group)
            write_state(block.registers, group, np.full(block.size, barrier.phase, np.uint64))
            clock, needed = block.clocks.release(group), "cta"
            if not releases:
                clock = block.clocks.relaxed(clock)
            elif barrier not in block.mbarriers.by_address.values():
                if scope == "cluster":
                    needed = scope
                else:
                    clock = block.clocks.finished(clock)
            barrier.signal(clock, arrivals, transactions, needed)
        block.has_news = True

    return run


@decodes("mbarrier.expect_tx", _MBARRIER_MODIFIERS)
def _expect(instruction: Instruction) -> Run:
    barriers, amounts = mbarriers_named(instruction, 0), instruction.source(1, U32)

    def run(block: Block, lanes: Lanes) -> None:
        for barrier, group in barriers(block, lanes):
            barrier.signal(None, 0, int(amounts(block.registers)[group.index].sum()))
        block.has_news = True

    return run


@decodes("cp.async.mbarrier.arrive", "noinc shared")
def _arrive_after_copies(instruction: Instruction) -> Run:
    barriers, counts = mbarriers_named(instruction, 0), instruction.has("noinc")

    def run(block: Block, lanes: Lanes) -> None:
        for barrier, group in barriers(block, lanes):
            arrivals = len(group.threads) if counts else 0
            barrier.check_arrivals(arrivals, group)
            clock = block.clocks.covering(copiers(block, group), block.clocks.now)
            barrier.signal(clock, arrivals, 0)
        block.has_news = True

    return run


@decodes("mbarrier.try_wait", f"{_MBARRIER_MODIFIERS} parity")
def _wait(instruction: Instruction) -> Gated:
    """It may suspend a thread for any time, so here it does until it can give true."""
    write, barriers = instruction.destination(0, PRED), mbarriers_named(instruction, 1)
    awaited = instruction.source(2, U32 if instruction.has("parity") else U64)
    acquires, scope = not instruction.has("relaxed"), instruction.choice("cluster", "cta")

    def gate(block: Block, lanes: Lanes) -> Array:
        parities = awaited(block.registers) & 1
        ready = np.zeros(block.size, bool)
        for barrier, group in barriers(block, lanes):
            ready |= group.mask & (parities != barrier.phase & 1)
        return ready

    def run(block: Block, lanes: Lanes) -> None:
        for barrier, group in barriers(block, lanes):
            for clock in barrier.see(scope):
                block.clocks.acquire(group, clock if acquires else block.clocks.relaxed(clock))
        write(block.registers, lanes, lanes.mask)

    return Gated(gate, run)
