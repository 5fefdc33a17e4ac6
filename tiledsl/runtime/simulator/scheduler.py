"""Runs the blocks of a cluster, with all of a block's threads at one instruction together."""

from __future__ import annotations

from random import Random

from .block import Block
from .flow import BasicBlock, Rank
from .instruction import Step
from .mbarriers import MBarrier
from .reports import Fault, Kind, Party, SimulationError
from .schedule import Schedule
from .values import Lanes


def run_together(schedulers: list[Scheduler]) -> None:
    """Each block goes as far as it can before the next has a turn."""
    while unfinished := [scheduler for scheduler in schedulers if not scheduler.is_finished]:
        moves = [scheduler.run() for scheduler in unfinished]
        if not any(moves):
            raise _deadlock(unfinished)


def _deadlock(schedulers: list[Scheduler]) -> SimulationError:
    parties = [party for scheduler in schedulers for party in scheduler.waiting_parties()]
    lines = ["every thread that has not exited is waiting"]
    lines += [f"at {party}" for party in parties]
    lines += [str(barrier) for scheduler in schedulers for barrier in scheduler.mbarriers()]
    return SimulationError(Kind.DEADLOCK, "\n  ".join(lines), parties[0].site.location)


class Scheduler:
    def __init__(
        self, code: dict[int, BasicBlock], block: Block, schedule: Schedule, random: Random
    ) -> None:
        self._code = code
        self._block = block
        self._order = schedule.order
        self._random = random
        # Threads by the basic block that they are about to enter.
        self._ready: dict[int, tuple[Rank, Lanes]] = {}
        self._waiting: dict[int, tuple[Rank, Lanes]] = {}
        self._everyone = Lanes(block.live.copy())
        self._send(0, (), self._everyone)

    @property
    def is_finished(self) -> bool:
        return not (self._ready or self._waiting)

    def run(self) -> bool:
        """Goes on until every thread has exited or waits. Returns whether any had cause to try."""
        block, ready, waiting, has_moved = self._block, self._ready, self._waiting, False
        block.clocks.block = block.index
        try:
            while ready or waiting:
                if self._order != "late" or not (ready or block.has_news):
                    self._deliver_signals()
                if block.has_news:
                    block.has_news = False
                    ready.update(waiting)
                    waiting.clear()
                if not ready:
                    return has_moved
                start, has_moved = self._pick(), True
                self._advance(start, *ready.pop(start))
        except Fault as fault:
            raise fault.report(block.clocks.block, block.clocks.site) from None
        self._check_nothing_in_flight()
        block.tensor_memory.check_exit()
        block.cluster.check_exit(block, self._everyone.threads)
        return True

    def _pick(self) -> int:
        ready = self._ready
        if len(ready) == 1:
            return next(iter(ready))
        if self._order == "seeded" and self._random.random() < 0.25:
            return self._random.choice(list(ready))
        return min(ready, key=lambda start: ready[start][0])

    def _deliver_signals(self) -> None:
        """Lets asynchronous work signal its mbarriers: at least one, if no thread can run."""
        block = self._block
        while barriers := block.mbarriers.with_signals():
            is_stuck = not (self._ready or block.has_news)
            if self._order == "seeded":
                if not is_stuck and self._random.random() < 0.75:
                    return
                barrier = self._random.choice(barriers)
            elif self._order == "early" or is_stuck:
                barrier = min(barriers, key=lambda barrier: barrier.signals[0].tick)
            else:
                return
            block.mbarriers.deliver_signal(barrier)
            block.has_news = True

    def _advance(self, start: int, rank: Rank, lanes: Lanes) -> None:
        """Runs one basic block."""
        block, code = self._block, self._code[start]
        clocks, registers, in_flight = block.clocks, block.registers, block.flights.slots
        fenced = block.flights.since_fence.values()
        passed = self._pass_gate(start, rank, lanes)
        if passed is None:
            return
        active: Lanes | None = passed
        for step in code.steps:
            active = passed if step.guard is None else passed.where(step.guard(registers))
            if active is not None and step.run is not None:
                clocks.site = step.site
                if in_flight and not in_flight.isdisjoint(step.slots):
                    block.flights.check(step, active)
                step.run(block, active)
                for since_fence in fenced:
                    since_fence.steps.append((step, active))

        staying: Lanes | None = passed
        if code.steps[-1].jump is not None and active is not None:
            self._jump(code, code.steps[-1], active)
            staying = None if active is passed else passed.where(~active.mask)
        if staying is not None:
            self._send(code.following, code.ranks.get(code.following, ()), staying)

    def _pass_gate(self, start: int, rank: Rank, lanes: Lanes) -> Lanes | None:
        """Sets aside the threads that must wait at the first step, and returns the others."""
        block, step = self._block, self._code[start].steps[0]
        if step.gate is None:
            return lanes
        active = lanes if step.guard is None else lanes.where(step.guard(block.registers))
        if active is None:
            return lanes
        block.clocks.site = step.site
        allowed = step.gate(block, active)
        stopped = None if allowed is active.mask else active.where(~allowed)
        if stopped is None:
            return lanes
        self._waiting[start] = rank, stopped
        return lanes.where(~stopped.mask)

    def _jump(self, code: BasicBlock, step: Step, lanes: Lanes) -> None:
        assert step.jump is not None
        targets, selector = step.jump.targets, step.jump.selector
        if not targets:
            self._exit(lanes)
            return
        choices = lanes.split_by(selector(self._block.registers)) if selector else [(0, lanes)]
        for choice, group in choices:
            if choice >= len(targets):
                self._block.clocks.site = step.site
                message = f"jump to target {choice} of a table of {len(targets)}"
                raise Fault(Kind.OUT_OF_BOUNDS, message, group.first)
            self._send(targets[choice], code.ranks.get(targets[choice], ()), group)

    def _send(self, start: int, rank: Rank, lanes: Lanes) -> None:
        if start not in self._code:
            self._exit(lanes)
            return
        present = self._ready.get(start) or self._waiting.pop(start, None)
        if present is not None:
            rank, lanes = max(rank, present[0]), lanes | present[1]
        self._ready[start] = rank, lanes

    def _exit(self, lanes: Lanes) -> None:
        self._block.live[lanes.index] = False
        self._block.barriers.notice_exits()
        self._block.cluster.notice_progress()
        self._block.has_news = True

    def waiting_parties(self) -> list[Party]:
        return [
            Party(self._block.index, str(lanes), self._code[start].steps[0].site)
            for start, (_, lanes) in sorted(self._waiting.items())
        ]

    def mbarriers(self) -> list[MBarrier]:
        return list(self._block.mbarriers.by_address.values())

    def _check_nothing_in_flight(self) -> None:
        """The next block takes over the shared memory, so nothing may still be using it."""
        block = self._block
        loads = [barrier.last_signal for barrier in self.mbarriers()]
        for stamp in [*loads, *block.bulk_stores.values()]:
            if stamp and block.clocks.is_in_flight(stamp):
                party = block.clocks.party(stamp)
                work = "a commit" if "tcgen05" in party.site.text else "a bulk copy"
                message = f"the block exits without waiting for {work}\n  at {party}"
                raise SimulationError(Kind.IN_FLIGHT, message, party.site.location)
