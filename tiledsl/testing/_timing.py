"""Times a launch."""

from __future__ import annotations

import functools
import statistics
import sys
import time
from collections.abc import Callable

from .. import device
from ..deployment.trials import FLUSH_BYTES
from ..runtime.queues.streams import Event, as_stream

_LEAD_PER_FLUSH, _MOST_FLUSHES = 30e-6, 32
"""Each flush keeps the GPU busy for at least this much longer than the host takes to ask for it."""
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
    filler, pairs, on_host = device.empty(FLUSH_BYTES // 4), [], host_times(function, 1)
    for _ in range(calls):
        # The GPU has to stay busy until the whole call is queued, or its wait would be timed.
        with as_stream(stream):
            for _ in range(min(2 + int(on_host[0] / _LEAD_PER_FLUSH), _MOST_FLUSHES)):
                filler[...] = 0
        start = Event(stream)
        on_host = host_times(function, 1)
        pairs.append((start, Event(stream)))
    return [end.seconds_since(start) for start, end in pairs]
