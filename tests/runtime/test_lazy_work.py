"""`DeviceOp`s and graphs."""

import asyncio
import gc

import numpy as np
import pytest
from support import assert_equal, example
from support.host import PIECE, add, copy_slowly, increment

import tiledsl as tile
from tiledsl.device import asarray, empty, full, zeros


@tile.entry
def sum_and_difference(total: tile.Out, difference: tile.Out, x: tile.Tensor, y: tile.Tensor):
    total.store(x.load_like(total) + y.load_like(total))
    difference.store(x.load_like(total) - y.load_like(total))


def new(length=10):
    return tile.lazy(empty, length).partition(PIECE)


def test_nothing_runs_before_sync_and_an_op_used_twice_runs_once(anywhere):
    counter = zeros(10)
    once = increment.lazy(counter.partition(PIECE))
    both = sum_and_difference.lazy(new(), new(), once, y=tile.lazy(full, 10, 3))
    op = tile.join(both[0], both[1][2:4], once, "text").numpy()
    assert not counter.numpy().any()
    for _ in range(2):
        total, difference, count, text = op.sync()
        assert (total == 4).all() and difference.tolist() == [-2, -2] and (count == 1).all()
    assert text == "text" and once.sync() is counter and (counter.numpy() == 1).all()


def test_ops_may_lie_in_containers_and_be_returned(cpu):
    x, log = tile.lazy(full, 10, 2), []
    doubled = x.then(lambda a: add.lazy(tile.partition(tile.lazy(empty, 10), PIECE), a, x))
    tile.lazy(lambda into, found: into.append(found["all"][0]), log, {"all": [doubled]}).sync()
    assert (log[0].numpy() == 4).all()


def test_a_long_chain_needs_no_recursion(cpu):
    op = tile.lazy(int)
    for _ in range(5000):
        op = op.then(lambda n: n + 1)
    assert op.sync() == 5000


def test_an_op_that_fails_does_not_run_again(cpu):
    counter = zeros(10)
    op = tile.lazy(lambda: add(increment(counter.partition(PIECE)), counter, counter))
    for _ in range(2):
        with pytest.raises(tile.LaunchError, match=r"`z` is a tile\.Out"):
            op.then(print).sync()
    assert (counter.numpy() == 1).all()


def test_an_op_that_is_interrupted_does_not_run_again(cpu):
    def interrupted():
        increment(counter.partition(PIECE))
        raise KeyboardInterrupt

    counter, op = zeros(10), tile.lazy(interrupted)
    with pytest.raises(KeyboardInterrupt):
        op.sync()
    with pytest.raises(tile.LaunchError, match="interrupted"):
        op.sync()
    assert (counter.numpy() == 1).all()


def test_mistakes_are_named_early(cpu):
    with pytest.raises(TypeError, match="not known yet"):
        bool(tile.lazy(lambda: False))
    with pytest.raises(tile.LaunchError, match="missing a required argument: 'y'"):
        add.lazy(new(), new())
    with pytest.raises(tile.LaunchError, match="needs a function"):
        tile.lazy(zeros(1))
    with pytest.raises(TypeError, match=r"use op\[0\]"):
        _, _ = tile.join(new(), new())
    with pytest.raises(tile.LaunchError, match=r"`x` is a tile\.DeviceOp"):
        add(zeros(1).partition(PIECE), tile.lazy(zeros, 1), zeros(1))


def test_sync_waits_for_every_stream_that_was_used(any_gpu):
    stream, events = tile.Stream(), []

    def work():
        with stream:
            out = copy_slowly(empty(10), zeros(10))
            events.append(tile.Event())
        return out

    tile.lazy(work).then(lambda _: zeros(1)).sync()
    assert events[0].is_done()


def test_other_tasks_run_while_one_awaits(any_gpu):
    order, x = [], full(10, 3)
    shared = tile.lazy(copy_slowly, empty(10), x)

    async def wait(name):
        order.append((name, (await shared.numpy()).sum()))

    async def other():
        order.append("other")

    async def main():
        await asyncio.gather(wait("a"), other(), wait("a"))

    asyncio.run(main())
    assert order == ["other", ("a", 30), ("a", 30)]


def test_a_graph_runs_nothing_until_launched_and_sees_new_inputs(anywhere):
    x, launches = zeros(10), zeros(10)

    def step():
        increment(launches.partition(PIECE))
        scratch = increment(asarray(np.ones(10, np.float32)).partition(PIECE))
        scratch = add(scratch.partition(PIECE), scratch, increment(zeros(10).partition(PIECE)))
        return add(empty(10).partition(PIECE), scratch, x[::-1].copy())

    step(), step()  # Launches that have plans must be recorded too.
    launches[...] = 1
    graph = tile.lazy(step).graph()
    gc.collect()
    assert (launches.numpy() == 1).all()
    for values in (np.arange(10), np.arange(10) ** 2):
        x[...] = values
        assert graph.launch() is graph.result
        assert_equal(graph.result.numpy(), values[::-1] + 3)
    assert (launches.numpy() == 3).all()


def test_a_graph_keeps_order_with_other_streams(any_gpu):
    x, first, second = zeros(10), tile.Stream(), tile.Stream()
    graph = add.lazy(new(), x, x).graph()
    copy_slowly(x, full(10, 2), first)
    assert (graph.launch(second).numpy() == 4).all()


def test_graphs_nest_and_leave_their_ops_unrun(anywhere):
    counter = tile.lazy(zeros, 10)
    counter.sync()
    op = increment.lazy(counter.partition(PIECE))
    inner = op.graph()
    outer = tile.join(tile.lazy(inner.launch), tile.lazy(inner.launch)).graph()
    del inner
    assert (outer.launch()[0].numpy() == 2).all()
    assert (op.sync().numpy() == 3).all()
    assert tile.lazy(int).graph().launch() == 0


def test_what_a_graph_cannot_hold_is_refused(anywhere):
    x, done = zeros(10), tile.lazy(zeros, 10)
    done.sync()
    for op, message in [
        (tile.lazy(x.copy).numpy(), "cannot copy to the host"),
        (tile.lazy(done.sync), "cannot wait for a result"),
        (add.lazy(new(), x, np.zeros(10)), "`y` is a NumPy array"),
        (add.lazy(new(), x, zeros(7)), "`y` does not broadcast"),
        (done, "this op has run"),
    ]:
        with pytest.raises(tile.LaunchError, match=message):
            op.graph()
    assert (increment(x.partition(PIECE)).numpy() == 1).all()


def test_a_graph_cannot_print(any_gpu):
    with pytest.raises(tile.LaunchError, match="cannot print"):
        example("01_hello_world").hello[1, 1, 1].lazy().graph()


def test_a_graph_is_one_launch_and_frees_all_when_dropped(fake):
    graph = example("07_lazy_composition").doubled_sum(full(10, 1), full(10, 2), 10).graph()
    fake.calls.clear()
    result = graph.launch()
    assert fake.calls["cuGraphLaunch"] == 1 and not fake.calls["cuLaunchKernelEx"]
    del graph
    assert (result.numpy() == 6).all()
    del result
    tile.device.synchronize()
    assert not fake.graphs and not fake.buffers
