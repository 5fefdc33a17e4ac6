"""Vector clocks: which earlier accesses each thread is ordered after.

Every access takes the next tick of one counter, and is made by an agent: a thread, or an engine
that works for threads, such as a warpgroup's tensor core. `known[ORDERED, thread, agent]` is the
last tick of `agent` that happens before what `thread` does next. A thread learns of an engine's
ticks only by waiting for it, so work in flight is unordered with everything.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .reports import BlockIndex, Party, Site
from .values import Array, Lanes

# A stamp is a tick and an agent in one integer. Zero stands for no access.
AGENT_BITS = 16
AGENT_MASK = (1 << AGENT_BITS) - 1

# The planes of a clock. A FENCED one counts only the ticks that a `fence.proxy.async` for its
# state space has followed. The SIGNALLED one counts those before
# a `tcgen05.fence::before_thread_sync`.
ORDERED = 0
FENCED = {"shared": 1, "global": 2}
SIGNALLED = 3

_NEVER_BEHIND = np.iinfo(np.int32).max


@dataclass(frozen=True, slots=True)
class Agent:
    name: str
    is_asynchronous: bool = False
    uses_async_proxy: bool = False


def join(left: Array | None, right: Array) -> Array:
    """The later of two clocks, which may have been taken with different numbers of agents."""
    if left is None:
        return right
    narrow, wide = sorted((left, right), key=lambda clock: clock.shape[1])
    joined = wide.copy()
    common = joined[:, : narrow.shape[1]]
    np.maximum(common, narrow, out=common)
    return joined


class Clocks:
    """The clocks of the running cluster. Ticks and agent numbers last for the whole launch."""

    def __init__(self, threads: int, planes: int, needs_tcgen05_fences: bool) -> None:
        self.needs_tcgen05_fences = needs_tcgen05_fences
        self.agents = [Agent(f"thread {thread}") for thread in range(threads)]
        # One agent stands for all the blocks that have finished.
        self.earlier_blocks = threads
        self.agents.append(Agent("earlier blocks"))
        self.known = np.zeros((planes, threads, threads + 1), np.int32)
        self.in_async_proxy = np.zeros(threads + 1, bool)
        self.now = 0
        self.block: BlockIndex = (0, 0, 0)
        self.site = Site(0, "", None)
        self.block_start = 1
        # The last tick that a barrier of the whole block has followed.
        self.settled = 0
        self._events = [(self.block, self.site)]
        self._numbers: dict[Agent, int] = {}

    def start_cluster(self) -> None:
        self.block_start = self.now + 1
        self.known.fill(0)
        np.fill_diagonal(self.known[ORDERED], _NEVER_BEHIND)

    def tick(self) -> int:
        self._events.append((self.block, self.site))
        self.now += 1
        return self.now

    def number(self, agent: Agent, count: int = 1) -> int:
        """The number of `agent`, or of the first of `count` agents that are named by position."""
        if agent not in self._numbers:
            self._numbers[agent] = len(self.agents)
            self.agents += [
                Agent(agent.name.format(position), agent.is_asynchronous, agent.uses_async_proxy)
                for position in range(count)
            ]
            added = np.zeros((*self.known.shape[:2], count), np.int32)
            self.known = np.concatenate([self.known, added], axis=2)
            self.in_async_proxy = np.append(self.in_async_proxy, [agent.uses_async_proxy] * count)
        return self._numbers[agent]

    def party(self, stamp: int) -> Party:
        block, site = self._events[stamp >> AGENT_BITS]
        return Party(block, self.agents[stamp & AGENT_MASK].name, site)

    def is_from_earlier_block(self, stamps: Array) -> Array:
        return stamps < self.block_start << AGENT_BITS

    def is_in_flight(self, stamp: int) -> bool:
        """Whether the access is asynchronous, and no thread has waited for it."""
        agent = stamp & AGENT_MASK
        waited = self.known[:, :, agent].max() >= stamp >> AGENT_BITS
        return self.agents[agent].is_asynchronous and not waited

    def unordered(self, stamps: Array, threads: Array, plane: int = ORDERED) -> Array:
        """Which of the accesses in `stamps` do not happen before the matching one of `threads`."""
        agents = stamps & AGENT_MASK
        if self.block_start > 1:
            agents[self.is_from_earlier_block(stamps)] = self.earlier_blocks
        known = self.known[plane]
        result: Array = stamps >> AGENT_BITS > known.take(threads * known.shape[1] + agents)
        return result

    def release(self, lanes: Lanes) -> Array:
        """A clock that covers all that `lanes` have done or are ordered after."""
        clock: Array = self.known[:, lanes.index].max(axis=1)
        clock[ORDERED, lanes.index] = self.now
        return clock

    def relaxed(self, clock: Array) -> Array:
        """The part of a clock that passes through a relaxed arrival or wait."""
        part = np.zeros_like(clock)
        part[SIGNALLED:] = clock[SIGNALLED:]
        return part

    def finished(self, clock: Array) -> Array:
        """The part of a clock that needs no release: what was waited for, or proxy-fenced."""
        if len(clock) == 1:
            return np.zeros_like(clock)
        part = clock.copy()
        part[ORDERED] = np.where(self.in_async_proxy, clock[ORDERED], clock[FENCED["shared"]])
        return part

    def acquire(self, lanes: Lanes, clock: Array) -> None:
        width = clock.shape[1]
        if isinstance(lanes.index, slice):
            rows = self.known[:, lanes.index, :width]
            np.maximum(rows, clock[:, None], out=rows)
        else:
            rows = self.known[:, lanes.index, :width]
            self.known[:, lanes.index, :width] = np.maximum(rows, clock[:, None])

    def observe(self, threads: Array, agents: Array | int, ticks: Array | int) -> None:
        """Orders each thread after its agent's work up to its tick."""
        ordered = self.known[ORDERED]
        ordered[threads, agents] = np.maximum(ordered[threads, agents], ticks)

    def covering(self, agents: Array | int, tick: int) -> Array:
        """A clock that covers only the work of `agents` up to `tick`."""
        clock = np.zeros_like(self.known[:, 0])
        clock[ORDERED, agents] = tick
        return clock

    def fence_proxy(self, lanes: Lanes, space: str) -> None:
        if (plane := FENCED[space]) < len(self.known):
            self.known[plane, lanes.index] = self.known[ORDERED, lanes.index]
            self.known[plane, lanes.threads, lanes.threads] = self.now

    def fence_before_sync(self, lanes: Lanes) -> None:
        signalled, ordered = self.known[SIGNALLED], self.known[ORDERED]
        signalled[lanes.index] = np.maximum(signalled[lanes.index], ordered[lanes.index])
        signalled[lanes.threads, lanes.threads] = self.now
