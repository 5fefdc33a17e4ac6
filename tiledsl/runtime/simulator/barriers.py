"""The state of a block's means of synchronising: barriers, groups and flags."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .clocks import Clocks, join
from .memory import Region
from .reports import Fault, Kind
from .values import WARP, Array, Lanes


@dataclass(slots=True)
class _Gathering:
    """The warps that have reached a named barrier."""

    expected: int | None  # None is every warp that has not exited
    warps: int = 0
    clock: Array | None = None
    sleepers: Lanes | None = None


class NamedBarriers:
    def __init__(self, clocks: Clocks, live: Array) -> None:
        self._clocks = clocks
        self._live = live
        self._gatherings: dict[int, _Gathering] = {}
        self.arrived = np.zeros_like(live)
        self.released = np.zeros_like(live)

    def arrive(self, number: int, lanes: Lanes, threads: int | None, waits: bool) -> bool:
        """Counts the warps of `lanes` in. Returns whether that completed the barrier."""
        if not 0 <= number < 16 or (threads is not None and (threads % WARP or not threads)):
            message = f"there is no barrier {number} of {threads or 'all'} threads"
            raise Fault(Kind.INVALID, message, lanes.first)
        expected = None if threads is None else threads // WARP
        gathering = self._gatherings.setdefault(number, _Gathering(expected))
        wanted = self._wanted(gathering)
        if wanted != (expected or self._live_warps()):
            message = f"barrier {number} is already waiting for {wanted * WARP} threads"
            raise Fault(Kind.INVALID, message, lanes.first)
        warps = np.flatnonzero(lanes.mask.reshape(-1, WARP).any(axis=1))
        room = wanted - gathering.warps
        if len(warps) > room:
            message = f"more than {wanted * WARP} threads arrive together at barrier {number}"
            raise Fault(Kind.RACE, message, warps[room] * WARP)
        gathering.warps += len(warps)
        gathering.clock = join(gathering.clock, self._clocks.release(lanes))
        if waits:
            self.arrived |= lanes.mask
            gathering.sleepers = lanes | gathering.sleepers if gathering.sleepers else lanes
        return self._complete(number)

    def leave(self, lanes: Lanes) -> None:
        self.arrived[lanes.index] = self.released[lanes.index] = False

    def notice_exits(self) -> None:
        for number in list(self._gatherings):
            self._complete(number)

    def _live_warps(self) -> int:
        return int(np.count_nonzero(self._live.reshape(-1, WARP).any(axis=1)))

    def _wanted(self, gathering: _Gathering) -> int:
        return gathering.expected or self._live_warps()

    def _complete(self, number: int) -> bool:
        gathering = self._gatherings[number]
        if gathering.warps < self._wanted(gathering):
            return False
        del self._gatherings[number]
        if gathering.sleepers is not None and gathering.clock is not None:
            self._clocks.acquire(gathering.sleepers, gathering.clock)
            self.released |= gathering.sleepers.mask
            if gathering.sleepers.everyone:
                self._clocks.settled = self._clocks.now
        return True


class Groups:
    """The tick at which each thread committed each of its recent groups of asynchronous work."""

    DEPTH = 64

    def __init__(self, threads: int) -> None:
        self._ticks = np.zeros((self.DEPTH, threads), np.int32)
        self._counts = np.zeros(threads, np.int64)

    def commit(self, lanes: Lanes, now: int) -> None:
        self._ticks[self._counts[lanes.index] % self.DEPTH, lanes.threads] = now
        self._counts[lanes.index] += 1

    def finished(self, lanes: Lanes, still_pending: int) -> Array:
        """The last tick that is finished once only `still_pending` groups are left."""
        newest = self._counts[lanes.index] - 1 - still_pending
        ticks: Array = self._ticks[newest % self.DEPTH, lanes.threads]
        return ticks


class Flags:
    """Order through atomics that release and acquire. A whole region counts as one flag."""

    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self._last_release: dict[Region, int] = {}

    def start_cluster(self) -> None:
        clocks = self._clocks
        self._fenced: Array | None = None
        self._observed: Array | None = None
        self._last_release = {r: t for r, t in self._last_release.items() if not r.is_shared}
        self._published = {
            region: clocks.covering(clocks.earlier_blocks, tick)
            for region, tick in self._last_release.items()
        }

    def fence(self, lanes: Lanes) -> None:
        """Makes the relaxed reads before it acquire, and the relaxed writes after it release."""
        if self._observed is not None:
            self._clocks.acquire(lanes, self._observed)
        self._fenced = join(self._fenced, self._clocks.release(lanes))

    def write(self, region: Region, lanes: Lanes, releases: bool) -> None:
        clock = self._clocks.release(lanes) if releases else self._fenced
        if clock is not None:
            self._published[region] = join(self._published.get(region), clock)
            self._last_release[region] = max(self._last_release.get(region, 0), int(clock.max()))

    def read(self, region: Region, lanes: Lanes, acquires: bool) -> None:
        clock = self._published.get(region)
        if clock is not None:
            self._observed = join(self._observed, clock)
            if acquires:
                self._clocks.acquire(lanes, clock)
