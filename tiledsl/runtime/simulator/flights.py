"""The registers that a wgmma owns until it has been waited for."""

from __future__ import annotations

from typing import NamedTuple

from .clocks import Clocks
from .instruction import Step
from .operands import Register
from .reports import Fault, Kind
from .values import WARPGROUP, Lanes


class _Flight(NamedTuple):
    stamp: int
    tick: int
    is_accumulator: bool
    # ptxas gives both sides of a `mov` one register, so the value may now live under another name.
    was_copied: bool = False


class Flights:
    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self._by_warpgroup: dict[int, dict[int, _Flight]] = {}
        # The slots that are in flight in any warpgroup, for a quick test on every instruction.
        self.slots: set[int] = set()
        self.fenced_warpgroups: set[int] = set()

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
