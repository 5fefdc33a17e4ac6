"""Tensor memory's rules of order and allocation, on a product that is written by hand."""

import numpy as np
import pytest
from support.sim_harness import SCHEDULES, report, run, without

from tiledsl.runtime.simulator import Kind

BEFORE, AFTER = (f"tcgen05.fence::{side}_thread_sync;" for side in ("before", "after"))
MMA = "@%p1 tcgen05.mma.cta_group::1.kind::tf32 [%r1], [%r5], %rd0, %r4, %p2;"
FORM = 128 >> 4 << 24 | 8 >> 3 << 17 | 2 << 10 | 2 << 7 | 1 << 4
EIGHT = "{" + ", ".join(f"%f{n}" for n in range(8)) + "}"

# Thread t stores t in 8 columns, as the sums and as the left factor. The right one is all ones.
PRODUCT = f"""
setp.lt.u32 %p0, %t, 32; setp.eq.u32 %p1, %t, 0; setp.eq.u32 %p2, %t, %t;
@%p0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%s+512], 32;
@%p0 tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;
@%p1 mbarrier.init.shared.b64 [%s+520], 1;
st.shared.b32 [%sw], 0f3F800000;
fence.proxy.async; // proxy
bar.sync 0;
ld.shared.b32 %r1, [%s+512]; add.u32 %r5, %r1, 8;
and.b32 %r2, %t, 96; shl.b32 %r2, %r2, 16; add.u32 %r2, %r2, %r1;
cvt.rn.f32.u32 %f0, %t; {" ".join(f"mov.b32 %f{n}, %f0;" for n in range(1, 8))}
tcgen05.st.sync.aligned.32x32b.x8.b32 [%r2], {EIGHT}; // sums
tcgen05.st.sync.aligned.32x32b.x8.b32 [%r2+8], {EIGHT};
tcgen05.wait::st.sync.aligned; // wait for stores
{BEFORE} // before the product
bar.sync 0; // barrier
{AFTER} // after the stores
shr.u32 %r3, %s, 4; or.b32 %r3, %r3, {8 << 16}; mov.b32 %r6, {1 << 14}; mov.b64 %rd0, {{%r3, %r6}};
mov.b32 %r4, {FORM};
{MMA}
{MMA}
@%p1 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%s+520]; // commit
{{ .reg .pred p; W: mbarrier.try_wait.parity.shared.b64 p, [%s+520], 0; @!p bra W; }} // wait
{AFTER} // after the product
tcgen05.ld.sync.aligned.32x32b.x8.b32 {EIGHT}, [%r2];
st.global.b32 [%w0], %f7;
tcgen05.wait::ld.sync.aligned; // wait for loads
{BEFORE} // before freeing
bar.sync 0;
{AFTER} // after the loads
@%p0 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r1, 32; // free
"""


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("wait", ["try_wait", "try_wait.relaxed.cluster"])
def test_products_of_one_shape_add_in_turn(schedule, wait):
    z = np.zeros(128, np.float32)
    run(PRODUCT.replace("try_wait", wait), z, schedule=schedule)
    np.testing.assert_array_equal(z, 17 * np.arange(128))


@pytest.mark.parametrize(
    ("step", "kind", "words"),
    [
        ("proxy", Kind.MISSING_PROXY_FENCE, "shared memory"),
        ("sums", Kind.UNINITIALISED, "tensor memory"),
        ("wait for stores", Kind.IN_FLIGHT, "the tcgen05.st of warp 0"),
        ("before the product", Kind.MISSING_TCGEN05_FENCE, "before_thread_sync"),
        ("barrier", Kind.RACE, "the tcgen05.st of warp 1"),
        ("after the stores", Kind.MISSING_TCGEN05_FENCE, "after_thread_sync"),
        ("commit", Kind.DEADLOCK, "lacks 1 of 1 arrivals"),
        ("wait", Kind.IN_FLIGHT, "the tensor core"),
        ("after the product", Kind.MISSING_TCGEN05_FENCE, "after_thread_sync"),
        ("wait for loads", Kind.IN_FLIGHT, "release of lane 0"),
        ("before freeing", Kind.MISSING_TCGEN05_FENCE, "before_thread_sync"),
        ("after the loads", Kind.MISSING_TCGEN05_FENCE, "after_thread_sync"),
        ("free", Kind.INVALID, "without freeing"),
    ],
)
def test_each_step_is_needed(step, kind, words):
    error = report(without(PRODUCT, step), np.zeros(128, np.float32))
    assert error.kind == kind and words in str(error)


OTHER_SHAPE = f"mov.b32 %r4, {FORM - (4 << 24)}; {MMA}"
ALLOCATE = "@%p0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%s+528], {};"
COMMIT = "@%p1 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%s+520];"


@pytest.mark.parametrize(
    ("old", "new", "kind", "words"),
    [
        (f"{MMA}\n{MMA}", f"{MMA} {OTHER_SHAPE}", Kind.IN_FLIGHT, "does not wait for"),
        ("// commit", "\nst.shared.b32 [%sw], 0;", Kind.IN_FLIGHT, "the tensor core"),
        ("// free", f"\n{COMMIT}", Kind.IN_FLIGHT, "without waiting for a commit"),
        ("%r2, %t, 96", "%r2, %t, 32", Kind.OUT_OF_BOUNDS, "lanes 64 to 95"),
        ("ld.shared.b32 %r1, [%s+512]", "mov.b32 %r1, 0", Kind.OUT_OF_BOUNDS, "allocated"),
        ("%r2, %t, 96", "%r2, %t, 97", Kind.INVALID, "different operands"),
        ("[%s+512], 32", "[%s+512], 48", Kind.INVALID, "48 columns"),
        ("// proxy", f"\n{ALLOCATE.format(32)}", Kind.INVALID, "permit"),
        ("[%s+512], 32;", f"[%s+512], 32; {ALLOCATE.format(64)}", Kind.INVALID, "follows one"),
        ("[%s+512], 32;", f"[%s+512], 512; {ALLOCATE.format(32)}", Kind.DEADLOCK, "alloc"),
        ("%r1, 32; // free", "%r1, 64;", Kind.INVALID, "no allocation of 64"),
        (f"%r6, {1 << 14}", "%r6, 0", Kind.INVALID, "no descriptor"),
        (str(FORM), str(FORM - (6 << 24)), Kind.INVALID, "32x8"),
        (str(FORM), str(FORM - (2 << 7)), Kind.INVALID, "kind::tf32 lacks"),
        (str(FORM), str(FORM | 4), Kind.UNKNOWN_INSTRUCTION, "sparse"),
        ("cta_group::1.kind", "cta_group::2.kind", Kind.UNKNOWN_INSTRUCTION, "cta_group::2"),
    ],
)
def test_misuse_is_reported(old, new, kind, words):
    assert old in PRODUCT
    error = report(PRODUCT.replace(old, new), np.zeros(128, np.float32))
    assert error.kind == kind and words in str(error)
