"""The blocks that run together: their barrier, and their accesses to each other's memory.

Threads are numbered through the whole cluster, so that one set of clocks serves all its blocks.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .clocks import AGENT_BITS, AGENT_MASK, ORDERED, Clocks, join
from .reports import Fault, Kind, SimulationError
from .values import Array, Lanes

if TYPE_CHECKING:
    from .block import Block

# An address from `mapa` has one more than its block's rank above these bits.
RANK_BITS = 24


class Cluster:
    def __init__(self, clocks: Clocks, threads: int) -> None:
        self._clocks = clocks
        self.blocks: list[Block] = []
        self._starts: list[int] = []
        self._visits: list[list[Array]] = []
        self._phase = 0
        self._arrivals = np.zeros(threads, np.int64)
        self._waits = np.zeros(threads, np.int64)
        self._gathered: Array | None = None
        self._completed: Array | None = None

    def add(self, block: Block) -> None:
        self.blocks.append(block)
        self._starts.append(self._clocks.tick() << AGENT_BITS | int(block.live.argmax()))
        self._visits.append([])

    def arrive(self, lanes: Lanes, clock: Array | None) -> None:
        if (again := lanes.where(self._arrivals > self._waits)) is not None:
            message = "a second arrival at the cluster's barrier, with no wait for the first"
            raise Fault(Kind.INVALID, message, again.first)
        self._arrivals[lanes.index] += 1
        if clock is not None:
            self._gathered = join(self._gathered, clock)
        self.notice_progress()

    def notice_progress(self) -> None:
        """Completes the barrier if every thread has arrived or exited."""
        absent = self._arrivals <= self._phase
        if absent.all() or any((block.live & absent).any() for block in self.blocks):
            return
        for block, start in zip(self.blocks, self._starts):
            started = self._clocks.covering(start & AGENT_MASK, start >> AGENT_BITS)
            self._gathered, block.has_news = join(self._gathered, started), True
        self._phase += 1
        self._completed = self._gathered

    def released(self) -> Array:
        return self._waits < self._phase

    def leave(self, lanes: Lanes) -> None:
        assert self._completed is not None
        self._waits[lanes.index] += 1
        self._clocks.acquire(lanes, self._completed)

    def owners(self, block: Block, lanes: Lanes, addresses: Array) -> list[tuple[Block, Lanes]]:
        """The blocks whose shared memory `addresses` are in, each with its visiting threads."""
        return [
            (self.visit(block, number - 1, group) if number else block, group)
            for number, group in lanes.split_by(addresses >> RANK_BITS)
        ]

    def visit(self, block: Block, rank: int, lanes: Lanes, is_awaited: bool = False) -> Block:
        """The block of a rank, whose shared memory `lanes` of `block` are about to touch."""
        if rank >= len(self.blocks):
            message = f"there is no block {rank} in a cluster of {len(self.blocks)}"
            raise Fault(Kind.OUT_OF_BOUNDS, message, lanes.first)
        owner, clocks = self.blocks[rank], self._clocks
        if owner is not block:
            early = clocks.unordered(np.array([self._starts[rank]]), lanes.threads)
            if early.any() or not owner.live.any():
                when = "may not have started" if early.any() else "has exited"
                message = f"use of the shared memory of block {owner.index}, which {when}"
                raise Fault(Kind.RACE_BETWEEN_BLOCKS, message, lanes.threads[early.argmax()])
            if not is_awaited:
                self._visits[rank].append(lanes.threads + (clocks.tick() << AGENT_BITS))
            owner.has_news = True
        return owner

    def check_exit(self, block: Block, threads: Array) -> None:
        """A block's shared memory goes with it, so some thread must have outlasted each visit."""
        if not (visits := self._visits[self.blocks.index(block)]):
            return
        stamps, known = np.concatenate(visits), self._clocks.known[ORDERED, threads].max(axis=0)
        late = stamps[stamps >> AGENT_BITS > known[stamps & AGENT_MASK]]
        if len(late):
            party = self._clocks.party(int(late[0]))
            message = (
                f"block {block.index} may exit before a use of its shared memory\n  at {party}"
            )
            raise SimulationError(Kind.RACE_BETWEEN_BLOCKS, message, party.site.location)


def own_address(addresses: Array) -> Array:
    """Cluster addresses, as the blocks that own them would write them."""
    return addresses & (1 << RANK_BITS) - 1
