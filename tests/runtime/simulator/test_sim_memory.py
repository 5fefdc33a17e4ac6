"""Loads, stores, atomics and barriers, each right and then with one fault."""

import numpy as np
import pytest
from support.sim_harness import SCHEDULES, address_of, report, run, without

from tiledsl.runtime.simulator import Buffer, Kind


def words(count=128):
    return np.arange(count, dtype=np.int32) * 3 + 1


def zeros(count=128):
    return np.zeros(count, np.int32)


def test_vector_and_narrow_accesses():
    body = """
        mad.wide.u32 %rd0, %t, 16, %a0; mad.wide.u32 %rd1, %t, 16, %a1;
        ld.global.nc.L1::no_allocate.v4.b32 {%r0, %r1, %r2, %r3}, [%rd0];
        ld.global.s8 %r0, [%rd0+1]; ld.global.u16 %r1, [%rd0+6];
        mov.b64 %rd2, {%r0, %r1}; mov.b64 %rd3, {%r3, %r2};
        st.global.v2.b64 [%rd1], {%rd2, %rd3};
    """
    x = np.random.default_rng(0).integers(-(2**31), 2**31, (128, 4), np.int32)
    out = np.zeros_like(x)
    run(body, x, out)
    expected = [x.view(np.int8)[:, 1], x.view(np.uint16)[:, 3], x[:, 3], x[:, 2]]
    np.testing.assert_array_equal(out.T, expected)


def test_one_generic_load_reaches_several_memories():
    body = """
        st.shared.b32 [%sw], %t;
        cvt.u64.u32 %rd0, %sw; cvta.shared.u64 %rd0, %rd0;
        setp.lt.u32 %p0, %t, 40; selp.b64 %rd0, %w0, %rd0, %p0;
        setp.ge.u32 %p0, %t, 100; selp.b64 %rd0, %w1, %rd0, %p0;
        ld.b32 %r0, [%rd0]; st.b32 [%w2], %r0;
    """
    out = zeros()
    run(body, words(), -words(), out)
    assert out.tolist() == [*words()[:40], *range(40, 100), *-words()[100:]]


GUARDED_COPY = """
    setp.lt.u32 %p0, %t, 100;
    @!%p0 ret; // guard
    ld.global.b32 %r0, [%w0]; st.global.b32 [%w1], %r0;
"""


def test_out_of_bounds_in_global_memory():
    out = zeros(100)
    run(GUARDED_COPY, words(100), out)
    np.testing.assert_array_equal(out, words(100))
    error = report(without(GUARDED_COPY, "guard"), words(100), out)
    assert error.kind == Kind.OUT_OF_BOUNDS
    assert "offset 400 of array0" in str(error) and "thread 100" in str(error)


@pytest.mark.parametrize(
    ("body", "kind", "text"),
    [
        ("ld.global.b32 %r0, [%w0+-4];", Kind.OUT_OF_BOUNDS, "offset -4 of array0"),
        ("mov.b64 %rd0, -8; ld.global.b32 %r0, [%rd0];", Kind.OUT_OF_BOUNDS, "offset -8"),
        ("st.shared.b32 [%sw+516], %t;", Kind.OUT_OF_BOUNDS, "offset 1024 of shared memory"),
        (".local .b32 x; st.local.b32 [x+4], %t;", Kind.OUT_OF_BOUNDS, "local memory"),
        ("ld.global.v2.b32 {%r0, %r1}, [%w0];", Kind.MISALIGNED, "thread 1"),
        ("st.shared.b32 [%sw+2], %t;", Kind.MISALIGNED, "multiple of 4"),
        ("st.shared.b16 [%sw], 1; ld.shared.b32 %r0, [%sw];", Kind.UNINITIALISED, "bytes 0 to 3"),
        ("red.shared.add.u32 [%s], 1;", Kind.UNINITIALISED, "atomic update"),
        ("st.global.b32 [%a0], %t;", Kind.RACE, "bytes 0 to 3 of array0"),
        ("red.global.add.u32 [%a0], 1; ld.global.b32 %r0, [%a0];", Kind.RACE, "atomic update"),
    ],
)
def test_faulty_accesses(body, kind, text):
    error = report(body, zeros(256))
    assert error.kind == kind
    assert text in str(error)


def test_gaps_of_a_view_and_read_only_buffers_are_out_of_bounds():
    x = words(256)
    even_words = np.arange(1024) // 4 % 2 == 0
    view = Buffer("view", address_of(0), x.view(np.uint8), True, valid=even_words)
    store = "mad.wide.u32 %rd0, %t, 8, %a0; st.global.b32 [%rd0+{}], 0;"
    run(store.format(0), view)
    np.testing.assert_array_equal(x, words(256) * (np.arange(256) % 2))
    assert "in a gap" in str(report(store.format(4), view))
    constant = Buffer("constant", address_of(0), x.view(np.uint8), writable=False)
    assert "read-only" in str(report(store.format(0), constant))


def test_shared_memory_does_not_outlive_its_block():
    body = """
        setp.eq.u32 %p0, %block, 0; @%p0 st.shared.b32 [%sw], %t;
        ld.shared.b32 %r0, [%sw];
    """
    run(body)
    assert report(body, blocks=2).kind == Kind.UNINITIALISED


# Two rounds, each of which sums across the block and adds the sum to every thread's value.
REDUCTION = """
    ld.global.b32 %r0, [%w0];
    shr.u32 %r2, %t, 5; mad.lo.u32 %r2, %r2, 4, %s;
    mov.b32 %r3, 0;
ROUND:
    redux.sync.add.s32 %r1, %r0, -1;
    st.shared.b32 [%r2], %r1;
    bar.sync 0; // before reading
    ld.shared.v4.b32 {%r4, %r5, %r6, %r7}, [%s];
    add.s32 %r4, %r4, %r5; add.s32 %r6, %r6, %r7; add.s32 %r0, %r0, %r4; add.s32 %r0, %r0, %r6;
    bar.sync 0; // before reuse
    add.s32 %r3, %r3, 1; setp.lt.u32 %p0, %r3, 2; @%p0 bra ROUND;
    st.global.b32 [%w0], %r0;
"""


def test_reduction():
    x, once = words(), words() + words().sum()
    run(REDUCTION, x)
    np.testing.assert_array_equal(x, once + once.sum())


@pytest.mark.parametrize("barrier", ["before reading", "before reuse"])
def test_reduction_without_a_barrier(barrier):
    assert report(without(REDUCTION, barrier), words()).kind == Kind.RACE


def exchange(distance, barrier):
    return f"""
        st.shared.b32 [%sw], %t;
        {barrier}
        xor.b32 %r1, %sw, {4 * distance}; ld.shared.b32 %r0, [%r1]; st.global.b32 [%w0], %r0;
    """


PAIRS_OF_WARPS = "shr.u32 %r2, %t, 6; add.u32 %r2, %r2, 1; bar.sync %r2, 64;"


@pytest.mark.parametrize(
    ("barrier", "reach"),
    [("", 0), ("bar.warp.sync -1;", 31), (PAIRS_OF_WARPS, 63)],
)
def test_a_barrier_orders_only_the_threads_that_take_part(barrier, reach):
    out = zeros()
    run(exchange(reach, barrier), out)
    np.testing.assert_array_equal(out, np.arange(128) ^ reach)
    assert report(exchange(reach + 1, barrier), out).kind == Kind.RACE


def test_a_write_must_follow_every_reader_and_not_just_the_last():
    body = """
        setp.eq.u32 %p0, %t, 127; setp.lt.u32 %p1, %t, 32;
        @%p1 ld.global.b32 %r0, [%a0];
        @!%p1 ld.global.b32 %r0, [%a0];
        @!%p1 bar.sync 1, 96;
        @%p1 bar.arrive 2, 128; // all readers
        @!%p1 bar.sync 2, 128; // all readers
        @%p0 st.global.b32 [%a0], 5;
    """
    x = zeros(1)
    run(body, x)
    assert x[0] == 5
    assert report(without(body, "all readers"), x).kind == Kind.RACE


def test_barriers_do_not_wait_for_warps_that_have_exited():
    out = zeros()
    run("setp.ge.u32 %p0, %t, 64; @%p0 ret;" + exchange(32, "bar.sync 0;"), out)
    np.testing.assert_array_equal(out[:64], np.arange(64) ^ 32)


@pytest.mark.parametrize(
    "body",
    [
        "bar.sync 1, 160;",
        "shr.u32 %r0, %t, 6; bar.sync %r0;",
        "setp.eq.u32 %p0, %t, 3; @%p0 shfl.sync.idx.b32 %r0, %t, 0, 31, -1; bar.sync 0;",
    ],
)
def test_deadlock(body):
    error = report(body)
    assert error.kind == Kind.DEADLOCK
    assert "bar.sync" in str(error)


def test_races_between_blocks():
    own_words = "mad.wide.u32 %rd0, %block, 512, %w0; // own\n"
    body = f"mov.b64 %rd0, %w0;\n{own_words} st.global.b32 [%rd0], %block;"
    out = zeros(256)
    run(body, out, blocks=2)
    np.testing.assert_array_equal(out, np.arange(256) // 128)
    error = report(without(body, "own"), out, blocks=2)
    assert error.kind == Kind.RACE_BETWEEN_BLOCKS
    assert "block (1, 0, 0)" in str(error) and "block (0, 0, 0)" in str(error)

    last_overwrites = """
        ld.global.b32 %r0, [%w0]; bar.sync 0;
        setp.eq.u32 %p0, %block, 2; @%p0 st.global.b32 [%w0], 0;
    """
    run(last_overwrites, out, blocks=2)
    assert report(last_overwrites, out, blocks=3).kind == Kind.RACE_BETWEEN_BLOCKS


def test_atomics_take_turns():
    body = """
        rem.u32 %r0, %t, 3; mad.wide.u32 %rd0, %r0, 4, %a0;
        atom.global.add.u32 %r1, [%rd0], 1;
        mad.wide.u32 %rd1, %block, 512, %w1; st.global.b32 [%rd1], %r1;
        red.global.max.s32 [%a0+12], %t;
        atom.global.cas.b32 %r2, [%a0+16], 0, %t;
        red.global.add.f32 [%a2], 0f3F000000;
    """
    counters, tickets, total = zeros(5), zeros(256), np.zeros(1, np.float32)
    run(body, counters, tickets, total, blocks=2)
    assert counters.tolist() == [86, 86, 84, 127, 1]
    assert sorted(tickets[np.arange(256) % 128 % 3 == 2]) == list(range(84))
    assert total == 128


def test_a_compare_and_swap_loop_may_start_from_a_plain_load():
    body = """
        ld.global.b32 %r0, [%a0];
    RETRY:
        add.s32 %r1, %r0, %t;
        atom.relaxed.sys.global.cas.b32 %r2, [%a0], %r0, %r1;
        setp.ne.b32 %p0, %r2, %r0; mov.b32 %r0, %r2; @%p0 bra RETRY;
    """
    total = zeros(1)
    run(body, total, blocks=2, threads=40)
    assert total == 2 * sum(range(40))


@pytest.mark.parametrize(
    "ticket",
    [
        "@%p0 atom.acq_rel.gpu.global.add.u32 %r0, [%a1], 1;",
        "fence.acq_rel.gpu; @%p0 atom.global.add.u32 %r0, [%a1], 1; fence.acq_rel.gpu;",
    ],
)
def test_the_last_block_may_read_what_the_others_released(ticket):
    body = """
        mad.wide.u32 %rd0, %block, 512, %w0; st.global.b32 [%rd0], %t;
        bar.sync 0;
        setp.eq.u32 %p0, %t, 0;
        {}
        @%p0 st.shared.b32 [%s], %r0;
        bar.sync 0;
        ld.shared.b32 %r0, [%s]; setp.ne.u32 %p1, %r0, 1; @%p1 ret;
        ld.global.b32 %r1, [%w0]; ld.global.b32 %r2, [%w0+512];
        add.s32 %r1, %r1, %r2; st.global.b32 [%w2], %r1;
    """
    out = zeros()
    run(body.format(ticket), zeros(256), zeros(1), out, blocks=2)
    np.testing.assert_array_equal(out, 2 * np.arange(128))
    relaxed = body.format("@%p0 atom.global.add.u32 %r0, [%a1], 1;")
    assert report(relaxed, zeros(256), zeros(1), out, blocks=2).kind == Kind.RACE_BETWEEN_BLOCKS


def test_cp_async_fills_with_zeros_past_its_source_size():
    body = """
        mad.lo.s32 %r0, %t, -16, 100; max.s32 %r0, %r0, 0; min.s32 %r0, %r0, 16;
        mad.wide.u32 %rd0, %t, 16, %a0; setp.eq.s32 %p0, %r0, 0; @%p0 mov.b64 %rd0, 3;
        mad.lo.u32 %r1, %t, 16, %s;
        cp.async.cg.shared.global [%r1], [%rd0], 16, %r0;
        cp.async.wait_all;
        bar.sync 0;
        ld.shared.b32 %r2, [%sw]; st.global.b32 [%w1], %r2;
    """
    out = words()
    run(body, words(25), out, shared=2048)
    assert out.tolist() == [*words(25), *[0] * 103]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_cp_async_groups_finish_in_order(schedule):
    body = """
        cp.async.ca.shared.global [%sw], [%w0], 4; cp.async.commit_group;
        cp.async.ca.shared.global [%sw+512], [%w0+512], 4; cp.async.commit_group;
        cp.async.wait_group 1;
        ld.shared.b32 %r0, [%sw+{}]; st.global.b32 [%w1], %r0;
    """
    out = zeros()
    run(body.format(0), words(256), out, schedule=schedule)
    np.testing.assert_array_equal(out, words())
    assert report(body.format(512), words(256), out, schedule=schedule).kind == Kind.IN_FLIGHT


HANDOVER = """
    setp.eq.u32 %p0, %t, 0; setp.lt.u32 %p1, %t, 64;
    @%p0 mbarrier.init.shared.b64 [%s+512], 64; // init
    bar.sync 0; // publish
    @%p1 bra CONSUME;
    cp.async.ca.shared.global [%sw], [%w0], 4;
    cp.async.mbarrier.arrive.noinc.shared.b64 [%s+512]; // arrive
    ret;
CONSUME:
    mbarrier.try_wait.parity.shared.b64 %p2, [%s+512], 0; @!%p2 bra CONSUME;
    ld.shared.b32 %r0, [%sw+256]; st.global.b32 [%w1], %r0;
"""


def test_an_mbarrier_hands_copies_to_other_warps():
    out = zeros(64)
    run(HANDOVER, words(), out)
    np.testing.assert_array_equal(out, words()[64:])


@pytest.mark.parametrize(
    ("line", "kind"),
    [("init", Kind.UNINITIALISED), ("publish", Kind.RACE), ("arrive", Kind.DEADLOCK)],
)
def test_mbarrier_faults(line, kind):
    assert report(without(HANDOVER, line), words(), zeros(64)).kind == kind


@pytest.mark.parametrize(
    "body",
    [
        "ld.global.nc.b32 %r0, [%w0]; bar.sync 0; st.global.b32 [%w0], 1;",
        "ld.global.nc.b32 %r0, [%w0]; red.global.add.u32 [%w0], 1;",
        "st.global.b32 [%w0], 1; bar.sync 0; ld.global.nc.b32 %r0, [%w0];",
        "red.global.add.u32 [%w0], 1; bar.sync 0; ld.global.nc.b32 %r0, [%w0];",
    ],
)
def test_nothing_orders_a_write_with_a_non_coherent_read(body):
    run(body.replace(".nc", ""), zeros())
    assert "non-coherent read" in str(report(body, zeros()))


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("st.shared.b8 [%s+15], 0;", "where an mbarrier lies"),
        ("st.shared.v4.b32 [%s], {0, 0, 0, 0};", "where an mbarrier lies"),
        ("mbarrier.init.shared.b64 [%s+8], 2;", "is still valid"),
    ],
)
def test_an_mbarrier_keeps_its_bytes_until_it_is_invalidated(step, words):
    body = f"""
        mbarrier.init.shared.b64 [%s+8], 1;
        mbarrier.inval.shared.b64 [%s+8]; // end
        {step}
    """
    run(body, threads=1)
    assert words in str(report(without(body, "end"), threads=1))


def test_a_phase_must_be_seen_to_end_before_the_next_begins():
    body = """
        mbarrier.init.shared.b64 [%s], 1; mbarrier.arrive.shared.b64 _, [%s];
        mbarrier.try_wait.parity.shared.b64 %p0, [%s], 0; // wait
        mbarrier.arrive.shared.b64 _, [%s];
    """
    run(body, threads=1)
    assert "before any wait has seen" in str(report(without(body, "wait"), threads=1))
