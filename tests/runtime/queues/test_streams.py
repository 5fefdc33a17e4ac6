"""Streams, events, and the order that `tile.Array`s keep between streams."""

import asyncio
import threading

import numpy as np
import pytest
from support.host import PIECE, add, copy_slowly, increment

import tiledsl as tile
from tiledsl.device import empty, full, zeros
from tiledsl.runtime import driver


@pytest.fixture(params=["ours", "foreign"])
def side(request, any_gpu):
    """A stream. Of one that is only a handle, tiledsl cannot know how long it lives."""
    if request.param == "ours":
        return tile.Stream()
    return tile.Stream(int(driver.context(0).call("cuStreamCreate", 1)))


def test_a_reader_waits_for_a_slow_producer_on_another_stream(side):
    x, z = zeros(100), zeros(100)
    for value in (1, 2, 3):  # Later launches have plans.
        copy_slowly(x, full(100, value), side)
        assert (add(z.partition(PIECE), x, x).numpy() == 2 * value).all()


def test_a_writer_waits_for_a_slow_reader_on_another_stream(side):
    x, seen = zeros(100), empty(100)
    for value in (0, 1, 2):
        copy_slowly(seen, x, side)
        assert (increment(x.partition(PIECE)).numpy() == value + 1).all()
        assert (seen.numpy() == value).all()


def test_a_side_stream_waits_for_the_default_one(side):
    x, z = zeros(100), zeros(100)
    for value in (1, 2, 3):
        copy_slowly(x, full(100, value))
        with side:
            assert (add(z.partition(PIECE), x, x).numpy() == 2 * value).all()


def test_memory_is_not_reused_under_a_running_kernel(side):
    seen = empty(100)
    copy_slowly(seen, full(100, 7), side)
    others = [full(100, -1) for _ in range(4)]
    assert (others[-1].numpy() == -1).all()
    assert (seen.numpy() == 7).all()


def test_readers_on_two_streams_do_not_wait_for_each_other(fake):
    x, first, second = full(100, 1), tile.Stream(), tile.Stream()
    with first:
        kept = copy_slowly(empty(100), x)
        unfinished = tile.Event()
    with second:
        assert (copy_slowly(empty(100), x).numpy() == 1).all()
    assert not unfinished.is_done() and (kept.numpy() == 1).all()


def test_events_order_and_time_work(any_gpu):
    first, second, x, z = tile.Stream(), tile.Stream(), full(100, 1), empty(100)
    copy_slowly(z, x)
    start = tile.Event(first)
    copy_slowly(z, x, first)
    end = tile.Event(first)
    assert not end.is_done()
    second.wait(end)
    second.synchronize()
    assert end.is_done() and 0 < end.seconds_since(start) < 60

    copy_slowly(z, x, first)
    end = tile.Event(first)
    second.wait(first)

    async def wait():
        await tile.Event(second)

    asyncio.run(wait())
    assert end.is_done()


def test_the_same_code_runs_on_every_device(anywhere):
    with tile.Stream() as stream:
        start = tile.Event()
        z = increment(zeros(10).partition(PIECE))
        end = tile.Event()
    tile.Stream(0).wait(end)
    stream.synchronize()
    assert end.is_done() and end.seconds_since(start) > 0 and (z.numpy() == 1).all()
    assert (increment.options(stream=stream)(tile.partition(np.ones(3), PIECE)) == 2).all()


def test_the_current_stream_nests_and_belongs_to_one_thread(fake):
    outer, inner, z = tile.Stream(), tile.Stream(), zeros(10)

    def stream_taken():
        before = {stream: len(queue) for stream, queue in fake.queues.items()}
        increment(z.partition(PIECE))
        (taken,) = (s for s, queue in fake.queues.items() if len(queue) > before.get(s, 0))
        return taken

    taken = []
    with outer:
        with inner:
            taken.append(stream_taken())
        taken.append(stream_taken())
        thread = threading.Thread(target=lambda: taken.append(stream_taken()))
        thread.start()
        thread.join()
    assert taken == [inner.handle, outer.handle, 0] and (z.numpy() == 3).all()


def test_streams_are_used_again(any_gpu):
    assert len({tile.Stream().handle for _ in range(50)}) == 1


@pytest.mark.parametrize("stream", ["side", 1.5, -1, True, np.zeros(3)], ids=repr)
def test_what_is_no_stream_is_refused(cpu, stream):
    with pytest.raises(tile.LaunchError, match=r"`stream` must be a tile\.Stream"):
        add.options(stream=stream)


def test_a_gpus_number_is_not_taken_for_a_handle(cpu):
    with pytest.raises(tile.LaunchError, match=r"use tile\.Stream\(gpu=3\)"):
        tile.Stream(3)
    with pytest.raises(tile.LaunchError, match="a GPU's number"):
        tile.Stream(gpu="cuda:0")


def test_a_kernel_runs_on_the_gpu_of_its_arguments(fake):
    with tile.Stream(gpu=1) as there:
        far = full(10, 2)
    near, first = zeros(10), fake.CtxGetCurrent()
    for _ in range(3):
        increment(near.partition(PIECE))
        increment(far.partition(PIECE))
    assert "cuda:1" in repr(far.copy()) and fake.CtxGetCurrent() == first
    with pytest.raises(tile.LaunchError, match="`x` is on cuda:1, but `z` is on cuda:0"):
        add(near.partition(PIECE), far, far)
    with pytest.raises(tile.LaunchError, match="stream is on cuda:1, but the arrays are on cuda:0"):
        increment.options(stream=there)(near.partition(PIECE))
    with pytest.raises(tile.DeviceError, match="there is no GPU 2"):
        tile.Stream(gpu=2)
    assert (near.numpy() == 3).all() and (far.numpy() == 5).all()


def test_a_launch_leaves_another_context_current(gpu):
    z, version = zeros(10), driver.api().CUDA_VERSION
    increment(z.partition(PIECE))
    other = driver.call("cuCtxCreate", *[None] * (version >= 13000), 0, 0)
    try:
        increment(z.partition(PIECE))
        assert (z.numpy() == 2).all() and int(driver.call("cuCtxGetCurrent")) == int(other)
    finally:
        driver.call("cuCtxDestroy", other)
