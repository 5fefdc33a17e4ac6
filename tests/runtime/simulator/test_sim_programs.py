"""Modules, control flow, warp exchanges, and the wording of reports."""

import pickle

import numpy as np
import pytest
from support.sim_harness import SCHEDULES, kernel, launch, report, run

from tiledsl.errors import DeviceError, LaunchError
from tiledsl.runtime.simulator import Buffer, Kind, Program, SimulationError

THREAD = np.arange(128, dtype=np.int32)
LANE = THREAD % 32


def result_of(body, **options):
    """What `body` leaves in %r0."""
    out = np.zeros(options.get("threads", 128), np.int32)
    run(f"{body}\nst.global.b32 [%w0], %r0;", out, **options)
    return out


def collatz_steps(n):
    return 0 if n == 1 else 1 + collatz_steps(3 * n + 1 if n % 2 else n // 2)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_threads_diverge_in_a_loop_and_meet_for_a_shuffle(schedule):
    body = """
        add.s32 %r1, %t, 1; mov.b32 %r2, 0;
        bra.uni TEST;
    DONE:
        shfl.sync.bfly.b32 %r0, %r2, 1, 31, -1;
        bra.uni END;
    ODD:
        mad.lo.s32 %r1, %r1, 3, 1;
    TEST:
        setp.eq.s32 %p0, %r1, 1; @%p0 bra DONE;
        add.s32 %r2, %r2, 1;
        and.b32 %r3, %r1, 1; setp.ne.s32 %p1, %r3, 0; @%p1 bra ODD;
        shr.u32 %r1, %r1, 1;
        bra.uni TEST;
    END:
    """
    expected = [collatz_steps((thread ^ 1) + 1) for thread in range(128)]
    assert result_of(body, schedule=schedule).tolist() == expected


def test_jump_table_in_a_block_that_ends_inside_a_warp():
    body = """
    TABLE: .branchtargets A, B, C;
        rem.u32 %r1, %t, 3; mov.b32 %r0, 0;
        brx.idx %r1, TABLE;
    A:  add.s32 %r0, %r0, 100;
    B:  add.s32 %r0, %r0, 10;
    C:  add.s32 %r0, %r0, 1;
        bar.sync 0;
    """
    assert result_of(body, threads=45).tolist() == [111, 11, 1] * 15


def test_scopes_have_their_own_registers_and_labels():
    count_up = """{ .reg .pred p; .reg .b32 n; mov.b32 n, 0;
        AGAIN: add.s32 n, n, 1; add.s32 %r0, %r0, n; setp.lt.s32 p, n, 3; @p bra AGAIN; }"""
    assert (result_of(f"mov.b32 %r0, %t; {count_up} {count_up}") == THREAD + 12).all()


def test_calls_tables_and_local_memory():
    preamble = """
    .const .align 4 .u32 squares[4] = {0, 1, 4, 9};
    .global .align 4 .b8 offset[4] = {232, 3};
    .func (.param .b32 result) look_up(.param .b64 where)
    {
        .reg .b32 %r<2>; .reg .b64 %rd<2>; .reg .pred %p<1>;
        ld.param.b64 %rd0, [where];
        ld.b32 %r0, [%rd0];  /* generic, and
                                in the caller's frame */
        st.param.b32 [result], -1;
        setp.gt.u32 %p0, %r0, 3; @%p0 ret;
        mov.b64 %rd1, squares; mad.wide.u32 %rd1, %r0, 4, %rd1;
        ld.const.b32 %r0, [%rd1]; ld.global.b32 %r1, [offset];
        add.s32 %r0, %r0, %r1;
        st.param.b32 [result], %r0;
        ret;
    }
    """
    body = """
        .local .align 4 .b8 depot[8];
        mov.b64 %rd0, depot; st.local.b32 [%rd0+4], %t;
        cvta.local.u64 %rd1, %rd0; add.s64 %rd1, %rd1, 4;
        { .param .b64 in; .param .b32 out;
          st.param.b64 [in], %rd1;
          call.uni (out),
              look_up, (in);
          ld.param.b32 %r0, [out]; }
    """
    assert result_of(body, preamble=preamble, threads=6).tolist() == [
        1000,
        1001,
        1004,
        1009,
        -1,
        -1,
    ]


def test_every_block_of_a_three_dimensional_grid_runs():
    body = """
        mov.u32 %r0, %ctaid.z; mov.u32 %r1, %nctaid.y; mov.u32 %r2, %ctaid.y;
        mad.lo.u32 %r0, %r0, %r1, %r2; mov.u32 %r1, %nctaid.x; mad.lo.u32 %r0, %r0, %r1, %block;
        mad.wide.u32 %rd0, %r0, 4, %a0; st.global.b32 [%rd0], %r0;
    """
    out = np.zeros(24, np.int32)
    Program(kernel(body, 1)).launch(
        grid=(2, 3, 4),
        threads=1,
        shared_bytes=0,
        parameters=[(4096).to_bytes(16, "little")],
        buffers=[Buffer("out", 4096, out.view(np.uint8), writable=True)],
    )
    assert out.tolist() == list(range(24))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;", THREAD ^ 5),
        ("shfl.sync.idx.b32 %r0, %t, 3, 31, -1;", THREAD - LANE + 3),
        ("shfl.sync.idx.b32 %r0, %t, 11, 0x181f, -1;", THREAD - THREAD % 8 + 3),
        ("shfl.sync.up.b32 %r0, %t, 2, 0, -1;", THREAD - 2 * (LANE >= 2)),
        ("shfl.sync.down.b32 %r0, %t, 4, 0x101f, -1;", THREAD + 4 * (THREAD % 16 < 12)),
        ("shfl.sync.up.b32 %r0|%p0, %t, 1, 0, -1; selp.b32 %r0, 1, 0, %p0;", LANE > 0),
        (
            "setp.lt.u32 %p0, %t, 35; vote.sync.ballot.b32 %r0, %p0, -1;",
            np.repeat([-1, 7, 0, 0], 32),
        ),
        ("redux.sync.add.s32 %r0, %t, -1;", THREAD.reshape(4, 32).sum(axis=1).repeat(32)),
        ("elect.sync _|%p0, -1; selp.b32 %r0, 1, 0, %p0;", LANE == 0),
    ],
)
def test_warp_exchanges(body, expected):
    np.testing.assert_array_equal(result_of(body), expected)


def test_a_race_report_names_both_sides():
    body = """
        .loc 1 10 4
        st.shared.b32 [%sw], %t;
        .loc 1 20 0
        .loc 2 7 1, function_name $L__name, inlined_at 1 20 0
        ld.shared.b32 %r0, [%s+12];
    """
    ptx = kernel(body, 0) + (
        '.file 1 "/src" "kernel.py"\n.file 2 "/src//lib.py"\n'
        ".section .debug_str {\n$L__name:\n.b8 102\n.b8 0\n}\n"
    )
    with pytest.raises(DeviceError) as caught:
        launch(ptx, [])
    load_line = ptx[: ptx.index("ld.shared")].count("\n") + 1
    assert str(caught.value).splitlines() == [
        "/src//lib.py:7: race: read of bytes 12 to 15 of shared memory races with an earlier write",
        f"  at block (0, 0, 0), thread 0, PTX line {load_line}: ld.shared.b32 %r0, [%s+12]",
        "    from /src//lib.py:7",
        "    called from /src/kernel.py:20",
        f"  after block (0, 0, 0), thread 3, PTX line {load_line - 3}: st.shared.b32 [%sw], %t",
        "    from /src/kernel.py:10",
    ]
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_failed_assert():
    preamble = """
    .extern .func __assertfail(.param .b64 a, .param .b64 b, .param .b32 c, .param .b64 d,
                               .param .b64 e);
    .global .align 1 .b8 text[4] = {98, 97, 100};
    .global .align 1 .b8 file[5] = {107, 46, 112, 121};
    """
    body = """
        setp.lt.u32 %p0, %t, 70; @%p0 bra FINE;
        mov.b64 %rd0, text; cvta.global.u64 %rd0, %rd0;
        mov.b64 %rd1, file; cvta.global.u64 %rd1, %rd1;
        { .param .b64 a; .param .b64 b; .param .b32 c; .param .b64 d; .param .b64 e;
          st.param.b64 [a], %rd0; st.param.b64 [b], %rd1; st.param.b32 [c], 12;
          st.param.b64 [d], %rd0; st.param.b64 [e], 1;
          call.uni __assertfail, (a, b, c, d, e); }
    FINE:
    """
    run(body, preamble=preamble, threads=70)
    error = report(body, preamble=preamble)
    assert error.kind == Kind.FAILED_ASSERT
    assert "bad (k.py:12)" in str(error) and "thread 70" in str(error)


@pytest.mark.parametrize(
    ("body", "kind", "named"),
    [
        ("dp4a.u32.u32 %r0, %t, %t, %t;", Kind.UNKNOWN_INSTRUCTION, "dp4a.u32.u32"),
        ("prmt.b32.f4e %r0, %t, %t, %t;", Kind.UNKNOWN_INSTRUCTION, "prmt.b32.f4e"),
        ("add.s32 %r0, %nowhere, 1;", Kind.INVALID, "%nowhere"),
        ("add.s64 %rd0, %r0, 1;", Kind.INVALID, "%r0 is too narrow"),
        ("? what;", Kind.INVALID, "? what"),
    ],
)
def test_what_cannot_be_decoded_is_named(body, kind, named):
    with pytest.raises(SimulationError) as caught:
        Program(kernel(body, 0))
    assert caught.value.kind == kind
    assert named in str(caught.value)


def test_a_launch_must_fit_the_entry():
    ptx = kernel("", 1).replace(")\n{", ")\n.maxntid 64, 1, 1\n.minnctapersm 1\n{")
    launch(ptx, [np.zeros(1)], threads=64)
    with pytest.raises(LaunchError, match="1 to 64 threads"):
        launch(ptx, [np.zeros(1)], threads=96)
    with pytest.raises(LaunchError, match="1 parameters, not 0"):
        launch(ptx, [], threads=64)
