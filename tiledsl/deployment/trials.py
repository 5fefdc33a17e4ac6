"""Times candidates on copies of a call's arrays, so that the caller's own are never written."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..ir.dtypes import u8, u32
from ..runtime.arrays import Array
from ..runtime.arrays.array import as_array
from ..runtime.arrays.strided import Strided, may_overlap
from ..runtime.devices.mirrors import connected
from ..runtime.launch.arguments import ArrayArgument
from ..runtime.queues.streams import Event, current_context

ALIGNMENT = 256
FLUSH_BYTES = 256 << 20
"""Over twice any GPU's L2. Clearing it also takes long enough for the host to get ahead."""
LEAST_ROUNDS, MOST_ROUNDS, SECONDS_EACH = 3, 30, 0.01
HOPELESS = 1.5
"""After the least rounds, a candidate this many times slower than the best is timed no more."""


class Scratch:
    """Stands in, with the same strides and alignment, for what is written or is on the host."""

    def __init__(self, arrays: Sequence[ArrayArgument]) -> None:
        self.stand_ins: dict[str, Array] = {}
        self._resets: list[tuple[Array, Array]] = []
        # Arrays that share memory have to share it in their copy too.
        for group in connected(arrays, lambda a, b: a.gpu == b.gpu and may_overlap(a.view, b.view)):
            if any(array.is_written or array.gpu is None for array in group):
                self._add(group)
        context = current_context()
        self._filler = Array._empty(context, (FLUSH_BYTES // 4 if context else 0,), u32)

    def _add(self, group: list[ArrayArgument]) -> None:
        lowest = min(array.view.address + array.view.reach[0] for array in group)
        size = max(array.view.address + array.view.reach[1] for array in group) - lowest
        if group[0].gpu is None:
            data = np.zeros(size, np.uint8)
            for array in group:
                array.view.over(data, array.view.address - lowest)[...] = array.on_host
            original = Array._holding(current_context(), data)
        else:
            original = Array(as_array(group[0].source)._memory, Strided.dense(lowest, u8, (size,)))
        room = Array._empty(current_context(), (size + ALIGNMENT,), u8)
        start = room._view.address + (lowest - room._view.address) % ALIGNMENT
        copy = Array(room._memory, Strided.dense(start, u8, (size,)))
        copy[...] = original
        if any(array.is_written for array in group):
            self._resets.append((copy, original))
        for array in group:
            view = array.view._replace(address=array.view.address - lowest + start)
            self.stand_ins[array.parameter.name] = Array(room._memory, view)

    def time(self, launch: Callable[[], Any]) -> tuple[Event, Event]:
        """Each launch starts from the caller's values, as a counter or a queue needs."""
        for copy, original in self._resets:
            copy[...] = original
        self._filler[...] = 0
        start = Event()
        launch()
        return start, Event()


def race(scratch: Scratch, launches: Sequence[Callable[[], Any]]) -> list[float]:
    """Each one's median seconds. They take turns, so that a change of clock speed favours none."""
    times: list[list[float]] = [[] for _ in launches]
    running = list(range(len(launches)))
    for done in _rounds(SECONDS_EACH * len(launches)):
        events = [scratch.time(launches[number]) for number in running]
        for number, (start, end) in zip(running, events):
            times[number].append(end.seconds_since(start))
        if done >= LEAST_ROUNDS:
            best = min(map(statistics.median_low, times))
            running = [n for n in running if min(times[n]) <= HOPELESS * best]
    return list(map(statistics.median_low, times))


def _rounds(seconds: float) -> Iterator[int]:
    deadline = time.perf_counter() + seconds
    for number in range(1, MOST_ROUNDS + 1):
        if number <= LEAST_ROUNDS or time.perf_counter() < deadline:
            yield number
