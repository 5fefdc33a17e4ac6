"""Times a launch."""

from __future__ import annotations

import functools
import statistics
import sys
import time
from collections.abc import Callable

from .. import device
from ..runtime.streams import Event, as_stream

_FLUSH_BYTES = 256 << 20
"""Over twice any GPU's L2. Clearing it also takes long enough for the host to get ahead."""
_LEAST_CALLS, _MOST_CALLS = 3, 1000


def seconds_per_call(function: Callable[[], object], *, duration: float = 0.1) -> float:
    """The median time of `function()`, over about `duration` seconds and after a call to warm up.

    On `cuda` it is the first GPU's own time, with a cold L2 cache, on PyTorch's current stream or
    else the default one. Elsewhere it is the host's time.
    """
    measure = _on_gpu if device.name() == "cuda" else host_times
    return median_time(functools.partial(measure, function), duration)


def median_time(measure: Callable[[int], list[float]], duration: float) -> float:
    measure(1)
    start = time.perf_counter()
    measure(1)
    calls = int(duration / (time.perf_counter() - start))
    return statistics.median(measure(min(max(calls, _LEAST_CALLS), _MOST_CALLS)))


def host_times(function: Callable[[], object], calls: int) -> list[float]:
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return times


def _on_gpu(function: Callable[[], object], calls: int) -> list[float]:
    torch = sys.modules.get("torch")
    stream = torch.cuda.current_stream(0) if torch and torch.cuda.is_initialized() else None
    filler, pairs = device.empty(_FLUSH_BYTES // 4), []
    for _ in range(calls):
        with as_stream(stream):
            filler[...] = 0
        start = Event(stream)
        function()
        pairs.append((start, Event(stream)))
    return [end.seconds_since(start) for start, end in pairs]
