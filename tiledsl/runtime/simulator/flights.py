"""The registers of a wgmma: fenced from their last use, and then its own until it is waited for."""

from __future__ import annotations

from typing import NamedTuple

from .clocks import Clocks
from .instruction import Step
from .operands import Register
from .reports import Fault, Kind, Party, Site
from .values import WARPGROUP, Lanes


class _Flight(NamedTuple):
    stamp: int
    tick: int
    is_accumulator: bool
    # ptxas gives both sides of a `mov` one register, so the value may now live under another name.
    was_copied: bool = False


class _SinceFence:
    """The registers that a warpgroup has used since its last `wgmma.fence`."""

    def __init__(self, warpgroup: int) -> None:
        self._members = slice(warpgroup * WARPGROUP, (warpgroup + 1) * WARPGROUP)
        # Most steps are followed by another fence first, so they are looked at only by a wgmma.
        self.steps: list[tuple[Step, Lanes]] = []
        # Where each was used, and the shape of the wgmma if it was as an accumulator.
        self.uses: dict[int, tuple[Site, str]] = {}

    def catch_up(self) -> None:
        uses = self.uses
        for step, lanes in self.steps:
            if step.is_product or not lanes.mask[self._members].any():
                continue
            if not (step.is_copy and step.reads):
                uses.update(dict.fromkeys(step.slots, (step.site, "")))
                continue
            # ptxas gives both sides of a `mov` one register.
            use = next((uses[r.slot] for r in step.reads if r.slot in uses), None)
            for register in step.writes:
                uses.pop(register.slot, None)
                uses.update({register.slot: use} if use else {})
        self.steps.clear()


class Flights:
    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self._by_warpgroup: dict[int, dict[int, _Flight]] = {}
        # The slots that are in flight in any warpgroup, for a quick test on every instruction.
        self.slots: set[int] = set()
        self.since_fence: dict[int, _SinceFence] = {}

    def fence(self, warpgroups: list[int]) -> None:
        self.since_fence.update((warpgroup, _SinceFence(warpgroup)) for warpgroup in warpgroups)

    def check_fence(
        self, warpgroup: int, shape: str, accumulators: list[int], operands: list[int]
    ) -> None:
        """Only wgmmas of one shape may pass an accumulator on with no fence between them."""
        clocks, first = self._clocks, warpgroup * WARPGROUP
        if (since := self.since_fence.get(warpgroup)) is None:
            message = "no wgmma.fence comes before the warpgroup's first wgmma"
            raise Fault(Kind.IN_FLIGHT, message, first)
        since.catch_up()
        for slots, allowed in (accumulators, shape), (operands, None):
            for site, used_as in filter(None, map(since.uses.get, slots)):
                if used_as != allowed:
                    message = "no wgmma.fence follows the last use of a register of this wgmma"
                    earlier = Party(clocks.block, f"warpgroup {warpgroup}", site)
                    raise Fault(Kind.IN_FLIGHT, message, first, earlier)
        since.uses.update(dict.fromkeys(accumulators, (clocks.site, shape)))

    def start(
        self, warpgroup: int, stamp: int, accumulators: list[int], operands: list[int]
    ) -> None:
        flights, tick = self._by_warpgroup.setdefault(warpgroup, {}), self._clocks.now
        flights.update(dict.fromkeys(operands, _Flight(stamp, tick, is_accumulator=False)))
        flights.update(dict.fromkeys(accumulators, _Flight(stamp, tick, is_accumulator=True)))
        self.slots.update(accumulators, operands)

    def finish(self, warpgroup: int, tick: int) -> None:
        flights = self._by_warpgroup.get(warpgroup, {})
        self._by_warpgroup[warpgroup] = {s: f for s, f in flights.items() if f.tick > tick}
        self.slots.clear()
        self.slots.update(*self._by_warpgroup.values())

    def check(self, step: Step, lanes: Lanes) -> None:
        for warpgroup, flights in self._by_warpgroup.items():
            members = lanes.mask[warpgroup * WARPGROUP :][:WARPGROUP]
            if step.slots.isdisjoint(flights) or not members.any():
                continue
            thread = warpgroup * WARPGROUP + int(members.argmax())
            copied = None
            for register in step.reads:
                flight = flights.get(register.slot)
                if flight is not None and step.is_copy:
                    flights[register.slot] = flight._replace(was_copied=True)
                    copied = flights[register.slot] if flight.is_accumulator else copied
                elif flight is not None and flight.is_accumulator:
                    raise self._fault("read", register, flight, thread)
            for register in step.writes:
                flight = flights.pop(register.slot, None)
                if flight is not None and not flight.was_copied and copied is None:
                    raise self._fault("write", register, flight, thread)
                if copied is not None:
                    flights[register.slot] = copied
                    self.slots.add(register.slot)

    def _fault(self, verb: str, register: Register, flight: _Flight, thread: int) -> Fault:
        role = "an accumulator" if flight.is_accumulator else "an operand"
        message = f"{verb} of {register.name}, {role} of a wgmma that has not been waited for"
        return Fault(Kind.IN_FLIGHT, message, thread, self._clocks.party(flight.stamp))
