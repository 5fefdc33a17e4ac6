"""Blocks that share a barrier and each other's memory, each right and then with one fault."""

import numpy as np
import pytest
from support.sim_harness import SCHEDULES, address_of, report, run, without

from tiledsl.errors import LaunchError
from tiledsl.runtime.simulator import Kind, encode_tensor_map

MEET = "barrier.cluster.arrive; barrier.cluster.wait;"
WAIT = "{ .reg .pred p; W: mbarrier.try_wait.parity.shared.b64 p, [%s+1024], 0; @!p bra W; }"
WIDE_WAIT = WAIT.replace(".shared", ".acquire.cluster.shared")
# %r0 is the rank, %r1 the other of a pair, and %rd0 this thread's word of the last array.
PLACES = """
    mov.u32 %r0, %cluster_ctarank; xor.b32 %r1, %r0, 1; setp.eq.u32 %p0, %t, 0;
    mad.lo.u32 %r2, %block, 128, %t; mad.wide.u32 %rd0, %r2, 4, %a0;
    mapa.shared::cluster.u32 %r3, %sw, %r1; add.u32 %r4, %s, 1024;
    mapa.shared::cluster.u32 %r4, %r4, %r1;
"""
OPEN = """
    @%p0 mbarrier.init.shared.b64 [%s+1024], 1;
    fence.mbarrier_init.release.cluster; // fence
    barrier.cluster.arrive.relaxed; barrier.cluster.wait;
"""
PUSH = f"""{PLACES}
    {MEET} // start
    st.shared::cluster.b32 [%r3], %r2;
    {MEET} // publish
    ld.shared.b32 %r5, [%sw]; st.global.b32 [%rd0], %r5;
"""
PULL = f"""{PLACES}
    st.shared.b32 [%sw], %r2; {MEET}
    ld.shared::cluster.b32 %r5, [%r3]; st.global.b32 [%rd0], %r5;
    {MEET} // stay
"""
SEND = f"""{PLACES} {OPEN}
    @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%s+1024], 512;
    st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%r3], %r2, [%r4]; // send
    {WIDE_WAIT} // wait
    ld.shared.b32 %r5, [%sw]; st.global.b32 [%rd0], %r5;
"""
SIGNAL = f"""{PLACES} {OPEN}
    st.shared::cluster.b32 [%r3], %r2;
    bar.sync 0; // gather
    @%p0 mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r4];
    {WIDE_WAIT}
    ld.shared.b32 %r5, [%sw]; st.global.b32 [%rd0], %r5;
"""
PAIRS = {"cluster": 2, "blocks": 4, "shared": 1032}


@pytest.mark.parametrize("body", [PUSH, PULL, SEND, SIGNAL], ids=["push", "pull", "send", "signal"])
def test_the_blocks_of_each_pair_swap_words(body):
    out = np.zeros(512, np.int32)
    run(body, out, **PAIRS)
    np.testing.assert_array_equal(out, np.arange(512) ^ 128)


@pytest.mark.parametrize(
    ("body", "missing", "kind", "words"),
    [
        (PUSH, "start", Kind.RACE_BETWEEN_BLOCKS, "may not have started"),
        (PUSH, "publish", Kind.UNINITIALISED, "nothing has written"),
        (PULL, "stay", Kind.RACE_BETWEEN_BLOCKS, "exit"),
        (SEND, "fence", Kind.RACE, "races with its init"),
        (SEND, "wait", Kind.UNINITIALISED, "nothing has written"),
        (SEND, "send", Kind.DEADLOCK, "rank 1 is in phase 0, and lacks 0 of 1 arrivals and 512"),
        (SIGNAL, "gather", Kind.RACE_BETWEEN_BLOCKS, "races with an earlier write"),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_each_missing_step_is_reported(body, missing, kind, words):
    error = report(without(body, missing), np.zeros(512, np.int32), **PAIRS)
    assert error.kind == kind and words in str(error)


@pytest.mark.parametrize(
    ("body", "scope"),
    [(SEND, ".acquire.cluster"), (SIGNAL, ".acquire.cluster"), (SIGNAL, ".release.cluster")],
    ids=["send", "acquire", "release"],
)
def test_an_mbarrier_orders_another_block_only_in_the_scope_of_the_cluster(body, scope):
    error = report(body.replace(f"{scope}.shared", ".shared"), np.zeros(512, np.int32), **PAIRS)
    assert error.kind in (Kind.RACE_BETWEEN_BLOCKS, Kind.IN_FLIGHT)


def test_reads_that_a_proxy_fence_has_finished_need_no_scope():
    """Each block reads its buffer, and then lets the other fill it by TMA."""
    body = f"""{PLACES}
        @%p0 mbarrier.init.shared.b64 [%s+1032], 1; {OPEN}
        st.shared.b32 [%sw], %t; fence.proxy.async; {MEET}
        ld.shared.b32 %r5, [%sw];
        fence.proxy.async; // proxy fence
        bar.sync 0;
        @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%s+1032], 512;
        @%p0 mbarrier.arrive.shared::cluster.b64 _, [%r4];
        {WAIT}
        shl.b32 %r6, 1, %r1; cvt.u16.u32 %h0, %r6;
        @%p0 cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes\
.multicast::cluster [%s], [%m0, {{0}}], [%s+1032], %h0;
        {WAIT.replace("1024", "1032")}
        ld.shared.b32 %r5, [%sw]; st.global.b32 [%rd0], %r5; {MEET}
    """
    x, out = np.arange(128, dtype=np.int32) * 3, np.zeros((4, 128), np.int32)
    maps = [encode_tensor_map(address_of(1), 4, [128], [], [128], 0)]
    options = PAIRS | {"maps": maps, "shared": 1040}
    run(body, out, x, **options)
    np.testing.assert_array_equal(out, [x] * 4)
    error = report(without(body, "proxy fence"), out, x, **options)
    assert error.kind == Kind.RACE_BETWEEN_BLOCKS and "an earlier read" in str(error)


def test_a_block_must_outlast_a_visit_even_if_it_happened_to():
    body = f"{PLACES} {MEET} setp.eq.u32 %p1, %r0, 1; @%p1 st.shared::cluster.b32 [%r3], %r2;"
    error = report(body, np.zeros(512, np.int32), **PAIRS)
    assert error.kind == Kind.RACE_BETWEEN_BLOCKS and "may exit before" in str(error)


def test_the_barrier_orders_global_memory_and_does_not_wait_for_exited_threads():
    body = f"""{PLACES}
        setp.ge.u32 %p1, %t, 40; @%p1 ret;
        st.global.b32 [%rd0], %r2;
        {MEET} // meet
        xor.b64 %rd1, %rd0, 512; ld.global.b32 %r5, [%rd1]; st.global.b32 [%rd0+256], %r5;
    """
    out = np.zeros((4, 128), np.int32)
    run(body, out, **PAIRS)
    np.testing.assert_array_equal(out[:, 64:104], out[[1, 0, 3, 2], :40])
    assert report(without(body, "meet"), out, **PAIRS).kind == Kind.RACE_BETWEEN_BLOCKS


def test_a_grid_must_be_whole_clusters():
    with pytest.raises(LaunchError, match="clusters of 2"):
        run("", cluster=2, blocks=3)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_block_multicasts_half_of_a_tile(schedule):
    body = f"""{PLACES} {OPEN}
        mad.lo.u32 %r6, %r0, 256, %s; mul.lo.u32 %r7, %r0, 64; mov.b16 %h0, 3;
        @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%s+1024], 512;
        @%p0 cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes\
.multicast::cluster [%r6], [%m0, {{%r7}}], [%s+1024], %h0;
        {WAIT} // wait
        ld.shared.b32 %r5, [%sw]; st.global.b32 [%rd0], %r5;
    """
    x, out = np.arange(128, dtype=np.int32) * 3, np.zeros((4, 128), np.int32)
    options = PAIRS | {"maps": [encode_tensor_map(address_of(1), 4, [128], [], [64], 0)]}
    run(body, out, x, schedule=schedule, **options)
    np.testing.assert_array_equal(out, [x] * 4)
    error = report(without(body, "wait"), out, x, schedule=schedule, **options)
    assert error.kind in (Kind.IN_FLIGHT, Kind.UNINITIALISED)
