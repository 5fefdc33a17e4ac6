"""The state of a block's mbarriers."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .clocks import AGENT_BITS, Agent, Clocks, join
from .memory import SHARED_AT, Region
from .reports import Fault, Kind
from .values import Array, Lanes

_MBARRIER_LIMIT = (1 << 20) - 1


class Signal(NamedTuple):
    """What asynchronous work does to an mbarrier as it ends."""

    tick: int
    size: int = 0
    """A bulk copy delivers so many bytes."""
    clock: Array | None = None
    issuer: Lanes | None = None
    """A `tcgen05.commit` arrives for this thread, with that clock."""


@dataclass(slots=True, eq=False)
class MBarrier:
    name: str
    expected: int
    pending: int
    initialised: int  # the stamp of mbarrier.init
    phase: int = 0
    transactions: int = 0
    last_signal: int = 0  # its stamp
    # Whether a wait has seen the last phase complete. Only then may the next one's arrivals begin.
    was_seen: bool = True
    # By the scope that a wait needs for it: "cluster" for what another block's threads release.
    gathered: dict[str, Array] = field(default_factory=dict)
    # What a thread is ordered after once it has seen the last phase complete.
    completed: dict[str, Array] = field(default_factory=dict)
    # Those that have yet to come.
    signals: deque[Signal] = field(default_factory=deque)

    @property
    def agent(self) -> Agent:
        name = f"the bulk copy that signals {self.name}"
        return Agent(name, is_asynchronous=True, uses_async_proxy=True)

    def check_arrivals(self, arrivals: int, lanes: Lanes) -> None:
        if arrivals > self.pending:
            raise Fault(Kind.RACE, f"{arrivals} arrivals are too many: {self}", lanes.first)
        if arrivals and not self.was_seen:
            message = f"an arrival before any wait has seen the last phase end: {self}"
            raise Fault(Kind.RACE, message, lanes.first)

    def signal(
        self, clock: Array | None, arrivals: int, transactions: int, scope: str = "cta"
    ) -> None:
        if clock is not None:
            self.gathered[scope] = join(self.gathered.get(scope), clock)
        self.pending -= arrivals
        self.transactions += transactions
        if self.pending == 0 and self.transactions == 0:
            self.phase += 1
            self.pending = self.expected
            self.completed, self.was_seen = self.gathered.copy(), False

    def see(self, scope: str) -> list[Array]:
        """The clocks that a wait of this scope can acquire."""
        self.was_seen = True
        return [clock for needed, clock in self.completed.items() if needed in ("cta", scope)]

    def __str__(self) -> str:
        return (
            f"{self.name} is in phase {self.phase}, and lacks "
            f"{self.pending} of {self.expected} arrivals and {self.transactions} bytes"
        )


class MBarriers:
    def __init__(self, clocks: Clocks, shared: Region, rank: int) -> None:
        self._clocks = clocks
        self._owner = f" of the block of rank {rank}" if rank else ""
        self._shared, self._shared_bytes = shared, len(shared.data)
        self.by_address: dict[int, MBarrier] = {}
        # Covers the inits that a `fence.mbarrier_init` has followed.
        self.fenced_inits: Array | None = None

    def initialise(self, address: int, count: int, thread: int) -> None:
        offset = self._offset(address, thread)
        if not 1 <= count <= _MBARRIER_LIMIT:
            raise Fault(Kind.INVALID, f"an mbarrier cannot count {count} arrivals", thread)
        if address in self.by_address:
            raise Fault(Kind.INVALID, f"the mbarrier at offset {offset} is still valid", thread)
        self._shared.hold_mbarrier(offset, is_live=True)
        stamp = self._clocks.tick() << AGENT_BITS | thread
        name = f"the mbarrier at offset {offset}{self._owner}"
        self.by_address[address] = MBarrier(name, count, count, stamp)

    def invalidate(self, address: int, lanes: Lanes) -> None:
        barrier = self.find(address, lanes)
        if barrier.last_signal and self._clocks.is_in_flight(barrier.last_signal):
            message = f"{barrier.name} is invalidated before the work that signals it has ended"
            raise Fault(
                Kind.IN_FLIGHT, message, lanes.first, self._clocks.party(barrier.last_signal)
            )
        del self.by_address[address]
        self._shared.hold_mbarrier(address - SHARED_AT, is_live=False)

    def fence_inits(self, lanes: Lanes) -> None:
        for barrier in self.by_address.values():
            tick, thread = divmod(barrier.initialised, 1 << AGENT_BITS)
            if lanes.mask[thread]:
                self.fenced_inits = join(self.fenced_inits, self._clocks.covering(thread, tick))

    def find(self, address: int, lanes: Lanes) -> MBarrier:
        barrier = self.by_address.get(address)
        if barrier is None:
            offset = self._offset(address, lanes.first)
            message = f"no mbarrier has been initialised at offset {offset} of shared memory"
            raise Fault(Kind.UNINITIALISED, message, lanes.first)
        if barrier.initialised >> AGENT_BITS > self._clocks.settled:
            early = self._clocks.unordered(np.array([barrier.initialised]), lanes.threads)
            if early.any():
                message = f"use of {barrier.name} races with its init"
                earlier = self._clocks.party(barrier.initialised)
                raise Fault(Kind.RACE, message, lanes.threads[early.argmax()], earlier)
        return barrier

    def with_signals(self) -> list[MBarrier]:
        return [barrier for barrier in self.by_address.values() if barrier.signals]

    def deliver_signal(self, barrier: MBarrier) -> None:
        clocks = self._clocks
        tick, size, clock, issuer = barrier.signals.popleft()
        if issuer is None:
            barrier.signal(clocks.covering(clocks.number(barrier.agent), tick), 0, -size)
            return
        clocks.site = clocks.party(tick << AGENT_BITS).site
        barrier.check_arrivals(1, issuer)
        barrier.signal(clock, 1, 0)

    def _offset(self, address: int, thread: int) -> int:
        offset = address - SHARED_AT
        if not 0 <= offset <= self._shared_bytes - 8:
            message = f"mbarrier at offset {offset} of {self._shared_bytes} bytes of shared memory"
            raise Fault(Kind.OUT_OF_BOUNDS, message, thread)
        if offset % 8:
            raise Fault(Kind.MISALIGNED, f"mbarrier at offset {offset} of shared memory", thread)
        return offset
