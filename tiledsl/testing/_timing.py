"""Times a launch."""

from __future__ import annotations

import functools
import statistics
import sys
import time
from collections.abc import Callable

from .. import device
from ..runtime import devices, driver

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
    uses_torch = torch is not None and torch.cuda.is_initialized()
    stream = torch.cuda.current_stream(0).cuda_stream if torch and uses_torch else 0
    filler = device.empty(_FLUSH_BYTES // 4)
    with devices.context(0):
        events = [driver.call("cuEventCreate", 0) for _ in range(2 * calls)]
        pairs = list(zip(events[::2], events[1::2]))
        try:
            for start, end in pairs:
                driver.call("cuMemsetD32Async", filler.ptr, 0, _FLUSH_BYTES // 4, stream)
                driver.call("cuEventRecord", start, stream)
                function()
                driver.call("cuEventRecord", end, stream)
            device.synchronize()
            return [driver.call("cuEventElapsedTime", *pair) / 1e3 for pair in pairs]
        finally:
            for event in events:
                driver.call("cuEventDestroy", event)
