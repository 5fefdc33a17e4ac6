"""Repeated and bound launches go by plans, and still follow their arguments."""

import gc
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_equal, whole
from support.host import PIECE, add, counting_long_launches, in_four_threads, increment
from tiledsl.kernels.products import gemm

import tiledsl as tile
from tiledsl import kernels as K
from tiledsl.device import arange, asarray, empty, full, zeros
from tiledsl.ir.dtypes import convert
from tiledsl.runtime.plans.functions import planned

OFFSET = 1


@tile.entry
def offset(out: tile.Out):
    out.store(OFFSET)


def test_one_launch_of_a_kind_goes_the_long_way_after_a_kernels_first(any_gpu):
    @tile.entry
    def mixed(
        first: tile.Out,
        absent: tile.Out | None,
        x: tile.Tensor | None,
        scale: float,
        last: tile.Out,
        *,
        negate: tile.Const[bool] = False,
    ):
        first.store(scale if x is None else x.load_like(first) * scale)
        last.store(-scale if negate else scale)

    inputs = [full(10, value) for value in range(4)]
    with counting_long_launches() as long:
        for n, x in enumerate(inputs):
            a, b = empty(10), empty(10)
            assert mixed(a.partition(PIECE), None, x, n + 0.5, b.partition(PIECE)) == (a, b)
            assert (a.numpy() == n * (n + 0.5)).all() and (b.numpy() == n + 0.5).all()
            mixed(a.partition(PIECE), None, None, last=b.partition(PIECE), scale=n, negate=True)
            assert (a.numpy() == n).all() and (b.numpy() == -n).all()
    assert long.call_count == 3


SCALARS = {
    tile.f16: [0.1, 1e-7, 2049.0, 65519.9, 65520.0, -0.0, np.inf],
    tile.bf16: [0.1, 0.2, 0.0, -0.0, 1e39],
    tile.f32: [0.1, 1e-45, 16777217.0, 1e39, -0.0],
    tile.i8: [5, -128, 127],
    tile.u64: [0, (1 << 64) - 1],
    tile.bool: [True, False, 1, 0],
}


@pytest.mark.parametrize("dtype", SCALARS, ids=str)
def test_a_plan_packs_scalars_as_a_first_launch_does(any_gpu, dtype):
    @tile.entry
    def store(out: tile.Out, value: dtype):
        out.store(value)

    out = empty(1, dtype).partition((1,))
    for value in SCALARS[dtype] * 2:
        assert store(out, value).numpy().tobytes() == convert(value, dtype).tobytes()
    for bad in ["1", None] + ([] if dtype.is_float else [dtype.limits[1] + 1, 0.5]):
        with pytest.raises(tile.LaunchError, match="`value`"):
            store(out, bad)


def test_a_scalar_that_the_host_checks_is_checked_each_time(any_gpu):
    @tile.entry
    def pick(out: tile.Mut, x: tile.Tensor, index: int):
        assert index < 5
        out[tile.block_id(0)] = x[index]

    out, x = zeros(3, tile.i64), arange(10)
    for index, blocks in [(1, 1), (1, 2), (2, 3), (1, 1), (4, 2)] * 2:
        pick[blocks](out, x, index)
        assert (out.numpy()[:blocks] == index).all()
    with pytest.raises(tile.LaunchError, match="index < 5"):
        pick[2](out, x, 5)


def test_plans_tell_apart_the_ways_that_arrays_overlap(any_gpu):
    a, b = full(64, 1), full(64, 1)
    even, odd, other = a[0:32:2], a[1:32:2], b[0:32:2]
    with counting_long_launches() as long:
        for _ in range(3):
            add(even.partition(PIECE), even, odd)
            add(even.partition(PIECE), other, odd)
    assert long.call_count <= 3 and (even.numpy() == 2).all()
    with pytest.raises(tile.LaunchError, match="shares memory"):
        add(even.partition(PIECE), a[4:36:2], odd)


def test_tensor_maps_follow_their_arrays(any_gpu):
    values = [whole((64, 64), tile.f16, seed) for seed in range(3)]
    arrays = [asarray(each) for each in values]
    with counting_long_launches() as long:
        for i, j in [(0, 1), (1, 2), (2, 0), (0, 1)]:
            z = gemm(empty((64, 64), tile.f16).partition((64, 64)), arrays[i], arrays[j])
            assert_equal(z.numpy(), values[i] @ values[j])
    assert long.call_count <= 2


def test_a_plan_notices_a_changed_global_or_device(any_gpu, monkeypatch):
    out = empty(1).partition((1,))
    for value in (1, 1, 2, 2):
        monkeypatch.setitem(globals(), "OFFSET", value)
        assert offset(out).numpy() == value
    monkeypatch.setenv("TILEDSL_DEVICE", "cpu")
    with pytest.raises(tile.LaunchError, match="is on a GPU"):
        offset(out)


def test_threads_do_not_share_a_parameter_buffer(any_gpu):
    outs, count = [zeros(1) for _ in range(4)], 10 if any_gpu == "fake" else 5000

    def work(number):
        for _ in range(count):
            increment(outs[number].partition(PIECE), float(number))

    in_four_threads(work)
    assert [out.numpy().item() for out in outs] == [count * number for number in range(4)]


def test_bind_checks_at_once_and_launches_on_each_call(anywhere, monkeypatch):
    z, on_host = zeros(100), np.zeros(100)
    launches = [increment.bind(tile.partition(each, PIECE), step=2) for each in (z, on_host)]
    assert not z.numpy().any() and not on_host.any()
    for _ in range(3):
        assert launches[0]() is z and launches[1]() is on_host
    assert (z.numpy() == 6).all() and (on_host == 6).all()
    with pytest.raises(tile.LaunchError, match="`x` does not broadcast"):
        add.bind(z.partition(PIECE), zeros(7), z)

    launch = offset.bind(empty(1).partition((1,)))
    monkeypatch.setitem(globals(), "OFFSET", 9)
    assert launch().numpy() == 9


def test_a_thousand_lengths_compile_a_handful_of_variants(cpu):
    arrays = (tile.spec(length, tile.f32) for length in range(1, 7001, 7))
    assert len({add.compile(x.partition(PIECE), x, x) for x in arrays}) <= 8


def test_many_launches_on_changing_arrays_leak_nothing(gpu):
    def memory_after(launches):
        for n in range(launches):
            x = empty(64 + n % 50)
            add(empty(x.shape).partition(PIECE), x, x)
        tile.device.synchronize()
        gc.collect()
        driver, pool = tile.runtime.driver, tile.runtime.arrays.memory._pool(x._context)
        used = driver.api().CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
        return sys.getallocatedblocks(), int(driver.call("cuMemPoolGetAttribute", pool, used))

    before, after = memory_after(1000), memory_after(100_000)
    assert after[0] - before[0] < 1000 and after[1] <= before[1]


def test_memory_stays_flat_over_a_million_launches_at_random_sizes(torch):
    z, x = torch.ones(2, 1 << 16, device="cuda")

    def pages_after(launches):
        for n in np.random.default_rng(launches).integers(1, 1 << 16, launches, np.int32).data:
            add(tile.partition(z[:n], (1024,)), x[:n], x[:n])
        torch.cuda.synchronize()
        return int(Path("/proc/self/statm").read_text().split()[1])

    before = pages_after(100_000)
    assert max(pages_after(100_000 + n) for n in range(10)) - before < 1000


def test_launches_leave_no_memory_events_or_arrays_behind(fake):
    stream = tile.Stream(12345)
    for n in range(20):
        x = zeros(4 + n % 2)
        add.options(stream=stream if n % 3 else None)(empty(x.shape).partition(PIECE), x, x)
    del x
    tile.device.synchronize()
    assert not fake.buffers and not fake.events


def test_code_is_unloaded_when_its_variant_dies_and_has_finished(fake):
    def launched(value):
        @tile.entry
        def store(out: tile.Out):
            out.store(value)

        return store(empty(1).partition((1,)))

    outs = [launched(value) for value in range(3)]
    gc.collect()
    assert len(fake.modules) == 3
    tile.device.synchronize()
    assert not fake.modules and [out.numpy() for out in outs] == [0, 1, 2]


def test_a_plan_follows_a_number_that_is_an_operand(any_gpu):
    x = asarray(np.arange(5, dtype=np.uint8))
    for number in [1, 2, 3, 0.5, 1.5, 2.5, True, 255, 7] * 2:
        assert_equal(out := K.add(x, number).numpy(), expected := x.numpy() + number)
        assert out.dtype == expected.dtype
    with pytest.raises(tile.LaunchError, match="cannot hold"):
        K.add(x, 256)


def test_a_plan_compares_two_floats(any_gpu):
    @planned
    def by_the_greater(x, a, b):
        return K.scale(x, a if a > b else b)

    x = full(3, 1)
    with counting_long_launches() as long:
        for n in range(20):
            assert by_the_greater(x, n + 0.5, 9.0).numpy()[0] == max(n + 0.5, 9)
    assert long.call_count <= 4
