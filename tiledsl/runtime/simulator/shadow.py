"""Shadow memory: who last touched each byte, and whether a new access races with them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from .clocks import AGENT_BITS, AGENT_MASK, FENCED, ORDERED, Clocks
from .reports import Fault, Kind
from .values import Array

_WIDEST_CELL = 16
_NOT_CROWDED = np.iinfo(np.int32).max

Manner = Literal["plain", "atomic", "non-coherent"]
"""Of a read. A non-coherent one, `ld.global.nc`, is for memory that the launch never writes."""
_READ, _UPDATE = "read", "atomic update"


class Access(NamedTuple):
    """One instruction's accesses, each of `size` bytes. The arrays have one element an access."""

    addresses: Array
    size: int
    threads: Array  # who issues it
    agents: Array  # who performs it
    tick: int

    def select(self, chosen: Array) -> Access:
        addresses, size, threads, agents, tick = self
        return Access(addresses[chosen], size, threads[chosen], agents[chosen], tick)

    @property
    def stamps(self) -> Array:
        return self.agents[:, None] + (self.tick << AGENT_BITS)


@dataclass(slots=True)
class _Sharers:
    """Accesses that do not conflict with each other, such as reads, since each cell's last write.

    The latest one usually follows all the others and stands for them. Where it does not, the cell
    is crowded, and the others are looked up in the log. None stands for one in another proxy.
    """

    verb: str
    in_async_proxy: bool
    latest: Array
    crowded_since: Array
    log: list[Access]


class Shadow:
    """The history of one range of memory, in cells as wide as its narrowest access so far."""

    def __init__(self, name: str, space: str, address: int, size: int, clocks: Clocks) -> None:
        self._name = name
        self._fenced = FENCED[space]
        self._address = address
        self._origin = address - address % _WIDEST_CELL
        self._clocks = clocks
        self._cell_size = _WIDEST_CELL
        self._writes = np.zeros(-(-(address + size - self._origin) // _WIDEST_CELL), np.int64)
        self._sharers: dict[tuple[str, bool], _Sharers] = {}
        self._non_coherent_reads: Array | None = None

    def read(self, access: Access, must_be_written: bool, manner: Manner) -> None:
        cells = self._cells(access)
        if manner == "non-coherent":
            self._forbid(self._writes[cells], access, "non-coherent read", "write")
            if updates := self._sharers.get((_UPDATE, False)):
                self._forbid(updates.latest[cells], access, "non-coherent read", _UPDATE)
            if self._non_coherent_reads is None:
                self._non_coherent_reads = np.zeros_like(self._writes)
            self._non_coherent_reads[cells] = access.stamps
        self._check_writes(access, cells, _READ, must_be_written)
        if manner != "atomic":
            self._share(_READ, access, cells)

    def update(self, access: Access, must_be_written: bool) -> None:
        cells = self._cells(access)
        self._check_coherence(access, cells, _UPDATE)
        self._check_writes(access, cells, _UPDATE, must_be_written)
        self._share(_UPDATE, access, cells)

    def write(self, access: Access, before: Array, values: Array, after: Array) -> None:
        """Notes a write. Threads may write one value to one place with the same instruction."""
        cells = self._cells(access)
        self._check_coherence(access, cells, "write")
        self._check_writes(access, cells, "write", False, before == values)
        for sharers in self._sharers.values():
            if self._check_sharers(sharers, access, cells, "write"):
                sharers.latest[cells] = 0
                sharers.crowded_since[cells] = _NOT_CROWDED
        self._writes[cells] = access.stamps
        if after.tobytes() != values.tobytes():
            lost = (after != values)[:, None]
            self._raise(access, lost, self._writes[cells], "write", "write")

    def _cells(self, access: Access) -> Array:
        """The cells of each access, as one row each."""
        needed = access.size & -access.size
        if needed < self._cell_size:
            parts = self._cell_size // needed
            self._cell_size = needed
            self._writes = self._writes.repeat(parts)
            if self._non_coherent_reads is not None:
                self._non_coherent_reads = self._non_coherent_reads.repeat(parts)
            for sharers in self._sharers.values():
                sharers.latest = sharers.latest.repeat(parts)
                sharers.crowded_since = sharers.crowded_since.repeat(parts)
        first: Array = (access.addresses[:, None] - self._origin) // self._cell_size
        count = access.size // self._cell_size
        return first if count == 1 else first + np.arange(count)

    def _check_coherence(self, access: Access, cells: Array, verb: str) -> None:
        if self._non_coherent_reads is not None:
            self._forbid(self._non_coherent_reads[cells], access, verb, "non-coherent read")

    def _forbid(self, stamps: Array, access: Access, verb: str, earlier_verb: str) -> None:
        """For accesses that nothing can order."""
        if np.count_nonzero(stamps):
            self._raise(access, stamps != 0, stamps, verb, earlier_verb)

    def _check_writes(
        self,
        access: Access,
        cells: Array,
        verb: str,
        must_be_written: bool,
        unchanged: Array | None = None,
    ) -> None:
        clocks = self._clocks
        stamps = self._writes[cells]
        written = np.count_nonzero(stamps)
        if must_be_written and written < stamps.size:
            row = int((stamps == 0).any(axis=1).argmax())
            message = f"{verb} of {self._place(access, row)}, which nothing has written"
            raise Fault(Kind.UNINITIALISED, message, access.threads[row])
        if not written:
            return
        racing = clocks.unordered(stamps, access.threads[:, None])
        if np.count_nonzero(racing):
            if unchanged is not None:
                repeats = [stamp for stamp in np.unique(stamps[racing]) if self._is_repeat(stamp)]
                racing &= ~(unchanged[:, None] & np.isin(stamps, repeats))
            if np.count_nonzero(racing):
                self._raise(access, racing, stamps, verb, "write")
        if clocks.in_async_proxy[access.agents[0]]:
            self._check_fences(access, stamps, verb, "write")

    def _check_fences(self, access: Access, stamps: Array, verb: str, earlier_verb: str) -> None:
        """The async proxy follows plain accesses only through a fence. Completion is one back."""
        clocks = self._clocks
        generic = ~clocks.in_async_proxy[stamps & AGENT_MASK]
        if generic.any():
            unfenced = generic & clocks.unordered(stamps, access.threads[:, None], self._fenced)
            unfenced &= ~clocks.is_from_earlier_block(stamps)
            if unfenced.any():
                self._raise(access, unfenced, stamps, verb, earlier_verb, is_unfenced=True)

    def _is_repeat(self, stamp: int) -> bool:
        """Whether another thread of this block made the access with the running instruction."""
        clocks = self._clocks
        party = clocks.party(stamp)
        is_asynchronous = clocks.agents[stamp & AGENT_MASK].is_asynchronous
        return party.block == clocks.block and party.site is clocks.site and not is_asynchronous

    def _share(self, verb: str, access: Access, cells: Array) -> None:
        clocks = self._clocks
        for others in self._sharers.values():
            if others.verb != verb:
                self._check_sharers(others, access, cells, verb)
        key = verb, bool(clocks.in_async_proxy[access.agents[0]])
        if key not in self._sharers:
            uncrowded = np.full(len(self._writes), _NOT_CROWDED, np.int32)
            self._sharers[key] = _Sharers(*key, np.zeros_like(self._writes), uncrowded, [])
        sharers = self._sharers[key]
        if sharers.log and sharers.log[-1].tick < clocks.block_start:
            sharers.log.clear()
        sharers.log.append(access)

        previous, stamps = sharers.latest[cells], access.stamps
        if np.count_nonzero(previous):
            concurrent = clocks.unordered(previous, access.threads[:, None])
            if np.count_nonzero(concurrent):
                self._crowd(sharers, cells[concurrent], previous[concurrent] >> AGENT_BITS)
                # The log forgets finished blocks, so their accesses keep their place.
                is_kept = concurrent & clocks.is_from_earlier_block(previous)
                stamps = np.where(is_kept, previous, stamps)
        sharers.latest[cells] = stamps
        self._crowd(sharers, cells[sharers.latest[cells] != stamps], access.tick)

    @staticmethod
    def _crowd(sharers: _Sharers, cells: Array, since: Array | int) -> None:
        if len(cells):
            sharers.crowded_since[cells] = np.minimum(sharers.crowded_since[cells], since)

    def _check_sharers(self, sharers: _Sharers, access: Access, cells: Array, verb: str) -> bool:
        """Raises if the access races with a sharer. Returns whether the cells have any."""
        stamps = sharers.latest[cells]
        if not np.count_nonzero(stamps):
            return False
        self._check_pairs(sharers, access, stamps, verb)
        since = int(sharers.crowded_since[cells].min())
        if since != _NOT_CROWDED:
            self._check_log(sharers, since, access, cells, verb)
        return True

    def _crosses_proxies(self, sharers: _Sharers, access: Access) -> bool:
        return not sharers.in_async_proxy and bool(self._clocks.in_async_proxy[access.agents[0]])

    def _check_pairs(self, sharers: _Sharers, access: Access, stamps: Array, verb: str) -> None:
        racing = self._clocks.unordered(stamps, access.threads[:, None])
        if np.count_nonzero(racing):
            self._raise(access, racing, stamps, verb, sharers.verb)
        if self._crosses_proxies(sharers, access):
            self._check_fences(access, stamps, verb, sharers.verb)

    def _check_log(
        self, sharers: _Sharers, since: int, access: Access, cells: Array, verb: str
    ) -> None:
        clocks = self._clocks
        plane = self._fenced if self._crosses_proxies(sharers, access) else ORDERED
        known_to_all = rows = None
        for earlier in reversed(sharers.log):
            if earlier.tick < max(since, clocks.block_start):
                break
            is_asynchronous = clocks.agents[earlier.agents[0]].is_asynchronous
            if earlier.tick <= clocks.settled and plane == ORDERED and not is_asynchronous:
                continue
            if known_to_all is None:
                known_to_all = clocks.known[plane, np.unique(access.threads)].min(axis=0)
            if known_to_all[earlier.agents].min() >= earlier.tick:
                continue
            if rows is None:
                # For each cell, one more than the row of the access that touches it.
                rows = np.zeros(len(self._writes), np.int32)
                rows[cells] = np.arange(1, len(cells) + 1)[:, None]
            earlier_cells = self._cells(earlier)
            overlap = rows[earlier_cells] > 0
            if not overlap.any():
                continue
            overlap &= sharers.crowded_since[earlier_cells] <= earlier.tick
            later = access.select(rows[earlier_cells[overlap]] - 1)
            stamps = np.broadcast_to(earlier.stamps, overlap.shape)[overlap][:, None]
            if len(stamps):
                self._check_pairs(sharers, later, stamps, verb)

    def _place(self, access: Access, row: int) -> str:
        offset = int(access.addresses[row]) - self._address
        return f"bytes {offset} to {offset + access.size - 1} of {self._name}"

    def _raise(
        self,
        access: Access,
        faulty: Array,
        stamps: Array,
        verb: str,
        earlier_verb: str,
        is_unfenced: bool = False,
    ) -> None:
        clocks = self._clocks
        row, column = np.argwhere(faulty)[0]
        stamp = int(stamps[row, column])
        earlier = clocks.party(stamp)
        if is_unfenced:
            kind, problem = Kind.MISSING_PROXY_FENCE, "has no fence.proxy.async after"
        elif earlier.block != clocks.block:
            kind, problem = Kind.RACE_BETWEEN_BLOCKS, "races with"
        elif clocks.is_in_flight(stamp) and stamp >> AGENT_BITS != access.tick:
            kind, problem = Kind.IN_FLIGHT, "does not wait for"
        else:
            kind, problem = Kind.RACE, "races with"
        message = f"{verb} of {self._place(access, row)} {problem} an earlier {earlier_verb}"
        raise Fault(kind, message, access.threads[row], earlier)
