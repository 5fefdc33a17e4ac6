"""The cluster's barrier, and stores to the shared memory of its other blocks."""

from __future__ import annotations

import numpy as np

from .block import Block
from .clocks import Agent, join
from .cluster import RANK_BITS, own_address
from .instruction import Gated, Instruction, Run, decodes
from .reports import Fault, Kind
from .values import U32, Array, Lanes


@decodes("barrier.cluster.arrive", "release relaxed aligned")
def _arrive(instruction: Instruction) -> Run:
    releases = not instruction.has("relaxed")

    def run(block: Block, lanes: Lanes) -> None:
        clock = block.clocks.release(lanes) if releases else block.mbarriers.fenced_inits
        block.cluster.arrive(lanes, clock)

    return run


@decodes("barrier.cluster.wait", "acquire aligned")
def _wait(instruction: Instruction) -> Gated:
    return Gated(
        lambda block, lanes: block.cluster.released(),
        lambda block, lanes: block.cluster.leave(lanes),
    )


@decodes("fence.mbarrier_init", "release cluster")
def _fence_inits(instruction: Instruction) -> Run:
    return lambda block, lanes: block.mbarriers.fence_inits(lanes)


@decodes("mapa.shared")
def _map_address(instruction: Instruction) -> Run:
    def in_block(address: Array, rank: Array) -> Array:
        mapped: Array = own_address(address) | rank + 1 << RANK_BITS
        return mapped

    return instruction.compute(in_block, U32, U32, U32)


@decodes("st.async", "weak shared mbarrier::complete_tx::bytes v2 v4")
def _send(instruction: Instruction) -> Run:
    """It signals at once. Only a wait for the mbarrier orders a thread after it."""
    reads = [instruction.reader(source, instruction.type) for source in instruction.vector(1)]
    target, bell = instruction.address(0, "shared"), instruction.address(2, "shared")
    size = instruction.type.size * len(reads)

    def run(block: Block, lanes: Lanes) -> None:
        registers, clocks = block.registers, block.clocks
        targets, bells = target(registers), bell(registers)
        if (astray := lanes.where(targets >> RANK_BITS != bells >> RANK_BITS)) is not None:
            raise Fault(Kind.INVALID, "the data and its mbarrier are in two blocks", astray.first)
        for owner, visitors in block.cluster.owners(block, lanes, bells):
            for address, group in visitors.split_by(own_address(bells)):
                barrier = owner.mbarriers.find(address, group)
                agent = clocks.number(Agent(f"the st.async that signals {barrier.name}", True))
                access = block.access(group, own_address(targets), size)
                values = np.array([read(registers)[group.index] for read in reads]).T.copy()
                agents = np.full(len(values), agent)
                owner.memory.shared.store(access._replace(agents=agents), values)
                clock = join(clocks.release(group), clocks.covering(agent, access.tick))
                barrier.signal(
                    clock, 0, -size * len(values), "cta" if owner is block else "cluster"
                )
            owner.has_news = True

    return run
