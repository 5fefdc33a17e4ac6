"""Small kernels for the host's tests."""

import contextlib
import sys
import threading
from unittest import mock

import tiledsl as tile
from tiledsl.runtime import driver
from tiledsl.runtime.devices.cuda import Gpu

PIECE = (64,)


@tile.entry
def copy(out: tile.Out, x: tile.Tensor):
    out.store(x.load_like(out))


@tile.entry
def add(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
    z.store(x.load_like(z) + y.load_like(z))


@tile.entry
def increment(z: tile.Out, step: float = 1.0):
    z.store(z.load() + step)


@tile.entry
def _dawdle(out: tile.Out, x: tile.Tensor, trips: int):
    one = x.load_like(out).fill(0) * 0 + 1
    for _ in range(trips):
        one = tile.sqrt(one * one)
    out.store(x.partition(out.shape).load((tile.block_id(0) + int(tile.max(one)) - 1,)))


def copy_slowly(out, x, stream=None):
    """On a real GPU, this waits some tens of milliseconds before it reads `x` for the copy."""
    trips = 1 if type(driver.api()).__name__ == "FakeDriver" else 1_000_000
    return _dawdle.options(stream=stream)(tile.partition(out, PIECE), x, trips)


@contextlib.contextmanager
def counting_long_launches():
    """Those on a GPU that no plan takes."""
    with mock.patch.object(Gpu, "launch", autospec=True, side_effect=Gpu.launch) as spy:
        yield spy


def in_four_threads(work):
    """Each gets its number, and they change places as often as Python lets them."""
    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
    finally:
        sys.setswitchinterval(interval)
