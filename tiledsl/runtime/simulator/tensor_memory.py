"""A block's tensor memory: its allocations, its words, and whether an access races."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .clocks import AGENT_BITS, AGENT_MASK, ORDERED, SIGNALLED, Agent, Clocks
from .reports import Fault, Kind, SimulationError
from .values import WARP, Array, Lanes

LANES, COLUMNS = 128, 512
COPIED = "tcgen05.cp"


class Actor(NamedTuple):
    """Who touches tensor memory. `threads` issue the instruction, and `agent` performs it."""

    threads: Array
    agent: int
    tick: int
    pipeline: Hashable = None
    """`COPIED` for a copy. For an mma, what another must share to follow it with no wait."""


class TensorMemory:
    """Cells are numbered `lane * COLUMNS + column`, and each holds 32 bits."""

    def __init__(self, clocks: Clocks, first_thread: int) -> None:
        self._clocks, self._first_thread = clocks, first_thread
        self._allocations: dict[int, tuple[int, int]] = {}
        """The columns and the stamp of each, by its first column."""
        self._is_allocated = np.zeros(COLUMNS, bool)
        self._most_columns = COLUMNS
        self.may_allocate = True
        self._reads: dict[int, Array] = {}
        self._pipelines: dict[int, Hashable] = {}
        self._issuers: dict[int, int] = {}
        # What each thread's last `tcgen05.fence::after_thread_sync` has followed.
        self._fenced = np.zeros((clocks.known.shape[1], 0), np.int32)

    @cached_property
    def _words(self) -> Array:
        return np.zeros(LANES * COLUMNS, np.uint32)

    @cached_property
    def _writes(self) -> Array:
        return np.zeros(LANES * COLUMNS, np.int64)

    def first_lane(self, thread: int) -> int:
        """Of the quarter that a thread's warp can reach."""
        return (thread - self._first_thread) // WARP * WARP % LANES

    def mover(self, verb: str, thread: int) -> int:
        """The agent of the loads, or of the stores, of a thread's warp."""
        name = f"the tcgen05.{verb} of warp {thread // WARP}"
        return self._clocks.number(Agent(name, is_asynchronous=True))

    def tensor_core(self, thread: int) -> int:
        """The agent of a thread's products and copies."""
        name = f"the tensor core, for thread {thread}"
        agent = self._clocks.number(Agent(name, is_asynchronous=True, uses_async_proxy=True))
        self._issuers[agent] = thread
        return agent

    def room_for(self, columns: int, thread: int) -> int | None:
        """The last columns that are free, so that code which forgets the base is caught."""
        if columns not in (32, 64, 128, 256, 512):
            raise Fault(Kind.INVALID, f"{columns} columns cannot be allocated", thread)
        if not self.may_allocate:
            raise Fault(Kind.INVALID, "the block has given up its permit to allocate", thread)
        if columns > self._most_columns:
            message = f"an allocation of {columns} columns follows one of {self._most_columns}"
            raise Fault(Kind.INVALID, message, thread)
        free = np.flatnonzero(~self._is_allocated.reshape(-1, columns).any(axis=1))
        return int(free[-1]) * columns if len(free) else None

    def allocate(self, columns: int, thread: int) -> int:
        first = self.room_for(columns, thread)
        assert first is not None
        self._allocations[first] = columns, self._clocks.tick() << AGENT_BITS | thread
        self._is_allocated[first : first + columns], self._most_columns = True, columns
        return first

    def free(self, first: int, columns: int, warp: Lanes) -> None:
        if self._allocations.get(first, (0,))[0] != columns:
            message = f"no allocation of {columns} columns is at address {first:#x}"
            raise Fault(Kind.INVALID, message, warp.first)
        cells = self.cells(first, np.arange(LANES)[:, None], np.arange(columns), warp.first)
        self._check(Actor(warp.threads, warp.first, self._clocks.tick()), cells, "release")
        self._writes[cells] = 0
        self._is_allocated[first : first + columns] = False
        del self._allocations[first]

    def check_exit(self) -> None:
        for _, stamp in self._allocations.values():
            party = self._clocks.party(stamp)
            message = f"the block exits without freeing its tensor memory\n  at {party}"
            raise SimulationError(Kind.INVALID, message, party.site.location)

    def cells(self, address: int, lanes: Array, columns: Array, thread: int) -> Array:
        """Those at these offsets from an address, which has its lane in the upper half."""
        lanes, columns = lanes + (address >> 16), columns + (address & 0xFFFF)
        if (
            lanes.max() >= LANES
            or columns.max() >= COLUMNS
            or not self._is_allocated[columns].all()
        ):
            message = (
                f"lanes {lanes.min()} to {lanes.max()}, columns {columns.min()} to {columns.max()}"
                " are not all in allocated tensor memory"
            )
            raise Fault(Kind.OUT_OF_BOUNDS, message, thread)
        cells: Array = lanes * COLUMNS + columns
        return cells

    def read(self, actor: Actor, cells: Array, is_updated: bool = False) -> Array:
        """With `is_updated`, the same instruction writes the cells next."""
        stamps = self._writes[cells]
        if not stamps.all():
            message = f"read of {_place(cells[stamps == 0])}, which nothing has written"
            raise Fault(Kind.UNINITIALISED, message, actor.threads[0])
        if not is_updated:
            self._check_against(stamps, "write", actor, cells, "read")
            if actor.agent not in self._reads:
                self._reads[actor.agent] = np.zeros_like(self._writes)
            self._reads[actor.agent][cells] = actor.tick << AGENT_BITS | actor.agent
        words: Array = self._words[cells]
        return words

    def write(self, actor: Actor, cells: Array, words: Array) -> None:
        self._check(actor, cells, "write")
        self._words[cells], self._writes[cells] = words, actor.tick << AGENT_BITS | actor.agent
        if actor.pipeline is not None:
            self._pipelines[actor.tick] = actor.pipeline

    def fence_after_sync(self, lanes: Lanes) -> None:
        known = self._clocks.known[SIGNALLED]
        self._fenced = np.pad(self._fenced, ((0, 0), (0, known.shape[1] - self._fenced.shape[1])))
        self._fenced[lanes.index] = known[lanes.index]

    def _check(self, actor: Actor, cells: Array, verb: str) -> None:
        self._check_against(self._writes[cells], "write", actor, cells, verb)
        for reads in self._reads.values():
            self._check_against(reads[cells], "read", actor, cells, verb)

    def _check_against(
        self, stamps: Array, earlier_verb: str, actor: Actor, cells: Array, verb: str
    ) -> None:
        clocks, flat = self._clocks, stamps.reshape(-1)
        distinct = np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0]))
        for stamp in distinct[distinct > 0].tolist():
            tick, agent = stamp >> AGENT_BITS, stamp & AGENT_MASK
            if earlier_verb == "write" and self._is_pipelined(tick, actor, verb):
                agent = self._issuers[agent]  # It is enough that it was issued.
            is_known = clocks.known[ORDERED, actor.threads, agent].min() >= tick
            if self._follows_fence(actor, agent, tick) or (is_known and self._is_own(actor, agent)):
                continue
            if is_known and not clocks.needs_tcgen05_fences:
                continue
            if is_known:
                is_signalled = clocks.known[SIGNALLED, actor.threads, agent].min() >= tick
                side = "after" if is_signalled else "before"
                kind = Kind.MISSING_TCGEN05_FENCE
                problem = f"has no tcgen05.fence::{side}_thread_sync after"
            elif clocks.is_in_flight(stamp):
                kind, problem = Kind.IN_FLIGHT, "does not wait for"
            else:
                kind, problem = Kind.RACE, "races with"
            place = _place(cells[stamps == stamp])
            message = f"{verb} of {place} {problem} an earlier {earlier_verb}"
            raise Fault(kind, message, actor.threads[0], clocks.party(stamp))

    def _is_pipelined(self, tick: int, actor: Actor, verb: str) -> bool:
        """An mma runs after a copy, and after an mma of its kind, shape and accumulator."""
        if actor.pipeline in (None, COPIED):
            return False
        earlier = self._pipelines.get(tick)
        return earlier == COPIED or (verb == "write" and earlier == actor.pipeline)

    def _follows_fence(self, actor: Actor, agent: int, tick: int) -> bool:
        return agent < self._fenced.shape[1] and self._fenced[actor.threads, agent].min() >= tick

    def _is_own(self, actor: Actor, agent: int) -> bool:
        """Fences are for other threads' work, and for what an mbarrier reports."""
        thread = int(actor.threads[0])
        return agent in (thread, self.mover("ld", thread), self.mover("st", thread))


def _place(cells: Array) -> str:
    lane, column = divmod(int(cells.flat[0]), COLUMNS)
    return f"lane {lane}, column {column} of tensor memory"
