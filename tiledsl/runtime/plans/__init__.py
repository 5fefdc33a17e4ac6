"""Plans: programs that check a call by its guards and launch it, at any size, with no Python.

A call that no plan takes goes the ordinary way, and is then rehearsed on symbols (`recorder`),
which `reading` makes from its arguments. `starting` writes the steps that follow the guards.
"""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .. import driver
from ..programs.nodes import DECLINED
from ..queues import commands

__all__ = ["DECLINED", "Plans", "make_plan"]

Plan = Callable[..., Any]
"""Takes the chosen stream or None, and then the call's values."""
MOST_PLANS = 128
_PATIENCE = 32
"""After this many calls that the first plan did not take, another may become the first."""
MISSES_FOR_A_PLAN = 32
"""Making a plan costs about as much as this many ordinary launches."""


def _decline(*_: Any) -> Any:
    return DECLINED


def _may_plan() -> bool:
    return bool(driver.contexts) and not commands.is_recording()


def make_plan(
    ordinary: Callable[..., Any], stream: Any, values: Sequence[Any], *, is_bound: bool = False
) -> Plan:
    """For a call that has passed its checks. If it can have none, this one takes no call."""
    from .recorder import record  # A process's first launch has no use for it.

    try:
        return record(ordinary, stream, values, is_bound=is_bound) if _may_plan() else _decline
    except Exception:  # Whatever the reason, the ordinary way still works.
        return _decline


class Plans:
    """Those of one kernel or host function. A caller tries `first`, and then `run`."""

    def __init__(self, pinned: Callable[..., Hashable] = lambda *values: None) -> None:
        """`pinned` gives what a call's plan would be for alone, such as the addresses in a list."""
        self._pinned = pinned
        self.clear()

    def clear(self) -> None:
        self.first: Plan = _decline
        self._strays, self._since = 0, 0.0
        self._lasted: dict[Plan, float] = {}
        """How long each plan was first. Hits are not counted, so time tells which has more."""
        self._known: tuple[Plan, ...] = ()
        self._met: collections.deque[int] = collections.deque(maxlen=_PATIENCE)
        self._credit = MOST_PLANS * MISSES_FOR_A_PLAN
        """Misses earn it and plans spend it, so calls that never repeat cost twice at most."""

    def find(self, stream: Any, *values: Any, tried: Plan | None = None) -> Any:
        """The result of the plan that takes this call, if any does."""
        for plan in self._known:
            if plan is not tried and (result := plan(stream, *values)) is not DECLINED:
                self._strays += plan is not self.first
                if self._strays >= _PATIENCE:
                    self._challenge(plan)
                return result
        return DECLINED

    def run(self, ordinary: Callable[..., Any], stream: Any, *values: Any) -> Any:
        if (result := self.find(stream, *values, tried=self.first)) is not DECLINED:
            return result
        result = ordinary(*values)
        if (kind := hash(self._pinned(*values))) in self._met:  # What comes once needs no plan.
            self.learn(ordinary, stream, *values)
        else:
            self._met.append(kind)
        return result

    def learn(self, ordinary: Callable[..., Any], stream: Any, *values: Any) -> None:
        if not _may_plan():
            return
        self._credit = min(self._credit + 1, MOST_PLANS * MISSES_FOR_A_PLAN)
        if self._credit >= MISSES_FOR_A_PLAN:
            self._credit -= MISSES_FOR_A_PLAN
            if (plan := make_plan(ordinary, stream, values)) is not _decline:
                self._promote(plan)

    def _challenge(self, plan: Plan) -> None:
        """One that did worse than the first does now has to wait, though not for ever."""
        lasted, before = time.monotonic() - self._since, self._lasted.get(plan, math.inf)
        self._lasted[self.first], self._lasted[plan] = lasted, before * 1.5
        self._promote(plan if lasted <= before else self.first)

    def _promote(self, plan: Plan) -> None:
        others = [each for each in self._known if each is not plan]
        self._strays, self.first, self._known = 0, plan, (plan, *others[: MOST_PLANS - 1])
        self._since = time.monotonic()
        self._lasted = {each: t for each, t in self._lasted.copy().items() if each in self._known}
