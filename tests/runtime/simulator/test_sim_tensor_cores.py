"""TMA, and matrix products by the Ampere and the Hopper path."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.sim_harness import SCHEDULES, address_of, report, run, without

from tiledsl.errors import LaunchError
from tiledsl.runtime.simulator import Kind, encode_tensor_map

LOAD = "cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes"
STORE = "cp.async.bulk.tensor.{}d.global.shared::cta.bulk_group"
SWIZZLE_MODES = {0: 0, 128: 1, 64: 2, 32: 3}


def matrix(seed, *shape, dtype=np.float16):
    """Small integers, whose products and sums are exact."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def product(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


def tensor_map(position, array, box, swizzle=0):
    strides = array.strides[-2::-1]
    extents = array.shape[::-1]
    return encode_tensor_map(address_of(position), array.itemsize, extents, strides, box, swizzle)


def registers(count):
    return "{" + ", ".join(f"%f{i}" for i in range(count)) + "}"


def wait(barrier, parity):
    return (
        "{ .reg .pred p; W: "
        f"mbarrier.try_wait.parity.shared.b64 p, [{barrier}], {parity}; @!p bra W; }}"
    )


def load_boxes(copies, size):
    """Thread 0 makes `copies` of `size` bytes in all, and everyone waits for them."""
    return f"""
        .shared .align 8 .b64 full;
        setp.eq.u32 %p0, %t, 0;
        @%p0 mbarrier.init.shared.b64 [full], 1;
        bar.sync 0;
        @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [full], {size};
        {" ".join(f"@%p0 {copy}, [full];" for copy in copies)}
        {wait("full", 0)} // wait
    """


def store_accumulators(array, columns):
    """Stores 16 rows a warp from %f0 on, to a row-major float32 array."""
    stores = [
        f"st.global.v2.b32 [%rd9+{4 * (i // 2 % 2 * 8 * columns + i // 4 * 8)}],"
        f" {{%f{i}, %f{i + 1}}};"
        for i in range(0, columns // 2, 2)
    ]
    return f"""
        shr.u32 %r30, %t, 5; bfe.u32 %r31, %t, 2, 3; mad.lo.u32 %r30, %r30, 16, %r31;
        mad.wide.u32 %rd9, %r30, {4 * columns}, {array};
        and.b32 %r31, %t, 3; mad.wide.u32 %rd9, %r31, 8, %rd9;
        {" ".join(stores)}
    """


def descriptor(register, address, swizzle, leading, stride):
    fields = SWIZZLE_MODES[swizzle] << 62 | stride // 16 << 32 | leading // 16 << 16
    return f"""
        shr.u32 %r29, {address}, 4; cvt.u64.u32 {register}, %r29;
        or.b64 {register}, {register}, {fields:#x};
    """


COPY_OUT = """
    mad.lo.u32 %r0, %t, 16, %s; mad.wide.u32 %rd0, %t, 16, %a1;
    ld.shared.v2.b64 {%rd1, %rd2}, [%r0]; st.global.v2.b64 [%rd0], {%rd1, %rd2};
"""


@pytest.mark.parametrize(
    ("swizzle", "first_chunks"),
    [(32, [0, 0, 0, 0, 1, 1, 1, 1]), (64, [0, 0, 1, 1, 2, 2, 3, 3]), (128, list(range(8)))],
)
def test_tma_swizzles_chunks_by_their_row(swizzle, first_chunks):
    rows, chunks = 2048 // swizzle, swizzle // 16
    x = np.arange(1024, dtype=np.int16).reshape(rows, -1)
    out = np.zeros((rows, chunks, 8), np.int16)
    body = load_boxes([f"{LOAD.format(2)} [%s], [%m0, {{0, 0}}]"], 2048) + COPY_OUT
    run(body, x, out, maps=[tensor_map(0, x, (swizzle // 2, rows), swizzle)], shared=2048)
    for row in range(rows):
        order = np.arange(chunks) ^ first_chunks[row % 8]
        np.testing.assert_array_equal(out[row], x[row].reshape(chunks, 8)[order])


@pytest.mark.parametrize("rank", range(1, 6))
def test_tma_loads_fill_with_zeros(rank):
    padded = np.arange(1, 12 * 3 ** (rank - 1) + 1, dtype=np.int32).reshape(*[3] * (rank - 1), 12)
    x = padded[..., :10]
    origin, box = [4, -1, 2, 1, 2][:rank], [8, 2, 2, 2, 2][:rank]
    expected = np.pad(x, 8)[tuple(slice(8 + o, 8 + o + n) for o, n in zip(origin, box))[::-1]]
    copy = f"{LOAD.format(rank)} [%s], [%m0, {{{', '.join(map(str, origin))}}}]"
    out = np.ones(expected.shape, np.int32)
    body = load_boxes([copy], out.nbytes) + COPY_OUT
    run(body, padded, out, maps=[tensor_map(0, x, box)], threads=out.nbytes // 16)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("place", "size", "kind"),
    [
        ("[%s], [%m0, {0}]", 272, Kind.DEADLOCK),
        ("[%s], [%m0, {1}]", 256, Kind.MISALIGNED),
        ("[%s+16], [%m0, {0}]", 256, Kind.MISALIGNED),
        ("[%s+896], [%m0, {0}]", 256, Kind.OUT_OF_BOUNDS),
        ("[%s], [%a0, {0}]", 256, Kind.INVALID),
    ],
)
def test_faulty_tma_loads(place, size, kind):
    x = np.zeros(64, np.int32)
    body = load_boxes([f"{LOAD.format(1)} {place}"], size)
    assert report(body, x, maps=[tensor_map(0, x, [64])]).kind == kind


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_tma_load_must_be_waited_for(schedule):
    x, out = np.arange(64, dtype=np.int32), np.zeros(64, np.int32)
    load = load_boxes([f"{LOAD.format(1)} [%s], [%m0, {{0}}]"], 256)
    options = {"maps": [tensor_map(0, x, [64])], "threads": 16, "schedule": schedule}
    assert report(without(load, "wait") + COPY_OUT, x, out, **options).kind == Kind.IN_FLIGHT
    assert "exits without waiting" in str(report(without(load, "wait"), x, out, **options))


def refill(action, read, fence="fence.proxy.async.shared::cta;", after_barrier=""):
    """TMA fills a buffer, all threads `read` it, and TMA fills it again."""
    body = f"""
        {load_boxes([f"{LOAD.format(1)} [%s], [%m0, {{0}}]"], 512)}
        and.b32 %r0, %t, 31; mad.lo.u32 %r0, %r0, 16, %s;
        {read} {fence} bar.sync 0; {after_barrier}
        @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [full], 512;
        @%p0 {LOAD.format(1)} [%s], [%m0, {{128}}], [full];
        {wait("full", 1)}
        ld.shared.b32 %r1, [%sw]; st.global.b32 [%w1], %r1;
    """
    x, out = np.arange(256, dtype=np.int32), np.zeros(128, np.int32)
    error = action(body, x, out, maps=[tensor_map(0, x, [128])])
    assert error or (out == x[128:]).all()
    return error


READS = [
    "ld.shared.b32 %r1, [%sw];",
    "ld.shared.b32 %r1, [%s];",
    f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {registers(4)}, [%r0];",
    "atom.shared.add.u32 %r1, [%sw], 1;",
]


@pytest.mark.parametrize("read", READS, ids=["own", "shared", "matrix", "atomic"])
@pytest.mark.parametrize(
    "fence",
    ["", "fence.proxy.async.global;", "fence.acq_rel.cta;", "@!%p0 fence.proxy.async;"],
    ids=["none", "global", "plain", "not all"],
)
def test_tma_writes_after_a_plain_read_only_through_a_proxy_fence(read, fence):
    refill(run, read)
    if fence.startswith("@") and read.startswith("ldmatrix"):  # It is one read by the whole warp.
        refill(run, read, fence)
    else:
        assert refill(report, read, fence).kind == Kind.MISSING_PROXY_FENCE


def test_a_later_read_by_wgmma_does_not_stand_for_a_plain_one():
    product = f"""
        {descriptor("%rd1", "%s", 0, 128, 0)} wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {registers(4)},
            {{%t, %t, %t, %t}}, %rd1, 0, 1, 1, 0;
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; bar.sync 0;
    """
    refill(run, "", "", product)
    error = refill(report, READS[1], "", product)
    assert error.kind == Kind.MISSING_PROXY_FENCE and "ld.shared" in str(error)


@pytest.mark.parametrize("access", ["st.global.b32 [%a0], 7;", "ld.global.b32 %r1, [%a0];"])
def test_a_proxy_fence_for_shared_memory_does_not_cover_global_memory(access):
    body = f"""
        {access} st.shared.v4.b32 [%s], {{1, 2, 3, 4}}; fence.proxy.async;
        {STORE.format(1)} [%m0, {{0}}], [%s];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;
    """
    out = np.zeros(4, np.int32)
    options = {"maps": [tensor_map(0, out, [4])], "threads": 1}
    run(body, out, **options)
    assert out.tolist() == [1, 2, 3, 4]
    error = report(body.replace("proxy.async", "proxy.async.shared::cta"), out, **options)
    assert error.kind == Kind.MISSING_PROXY_FENCE


@pytest.mark.parametrize(
    "change",
    [
        {"address": 8},
        {"extents": [64, 0]},
        {"byte_strides": [136]},
        {"box": [64, 257]},
        {"box": [4, 8]},
        {"swizzle_bytes": 64},
        {"extents": [1] * 6},
    ],
)
def test_tensor_maps_keep_the_limits_of_the_driver(change):
    valid = {"address": 256, "itemsize": 2, "extents": [64, 8], "byte_strides": [128]}
    valid |= {"box": [64, 8], "swizzle_bytes": 128}
    assert len(encode_tensor_map(**valid)) == 128
    with pytest.raises(LaunchError):
        encode_tensor_map(**valid | change)


# Each warp transposes the four 8x8 matrices of its 32 rows, and stores them with a bulk copy.
TRANSPOSE = f"""
    mad.lo.u32 %r0, %t, 16, %s; mad.wide.u32 %rd0, %t, 16, %a0;
    cp.async.cg.shared.global [%r0], [%rd0], 16; cp.async.wait_all;
    ldmatrix.sync.aligned.m8n8.x4.shared.b16 {registers(4)}, [%r0];
    stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%r0+2048], {registers(4)};
    fence.proxy.async.shared::cta; // fence
    bar.warp.sync -1; // gather
    and.b32 %r1, %t, 31; setp.eq.u32 %p0, %r1, 0;
    @%p0 {STORE.format(2)} [%m0, {{0, %t}}], [%r0+2048];
    cp.async.bulk.commit_group; // commit
    cp.async.bulk.wait_group.read 0; // wait
    bar.warp.sync -1; // release
    st.shared.b32 [%r0+2048], 0;
"""


def transpose(action, body):
    x, out = np.arange(1024, dtype=np.int16).reshape(128, 8), np.zeros((120, 8), np.int16)
    return action(body, x, out, maps=[tensor_map(1, out, (8, 32))], shared=4096), x, out


def test_transpose_with_a_bulk_store_that_the_edge_clips():
    _, x, out = transpose(run, TRANSPOSE)
    np.testing.assert_array_equal(out, x.reshape(16, 8, 8).swapaxes(1, 2).reshape(128, 8)[:120])


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("fence", Kind.MISSING_PROXY_FENCE),
        ("gather", Kind.RACE),
        ("commit", Kind.IN_FLIGHT),
        ("wait", Kind.IN_FLIGHT),
        ("release", Kind.RACE),
    ],
)
def test_transpose_without_a_needed_line(line, kind):
    assert transpose(report, without(TRANSPOSE, line))[0].kind == kind


def test_waiting_for_the_reads_of_a_bulk_store_does_not_cover_its_writes():
    body = TRANSPOSE + "mad.wide.u32 %rd1, %t, 16, %a1; @%p0 ld.global.b32 %r2, [%rd1];"
    assert transpose(report, body)[0].kind == Kind.IN_FLIGHT
    transpose(run, body.replace("wait_group.read", "wait_group"))


def test_a_bulk_store_writes_whole_chunks_past_the_last_column():
    body = f"""
        st.shared.v4.b32 [%s], {{1, 2, 3, 4}}; fence.proxy.async;
        {STORE.format(1)} [%m0, {{0}}], [%s];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;
    """
    out = np.zeros(3, np.int32)
    assert report(body, out, maps=[tensor_map(0, out, [4])], threads=1).kind == Kind.OUT_OF_BOUNDS


def ampere_gemm(type_):
    """(64, 64) @ (64, 16) in steps of 16, with 16 rows a warp and two stages of cp.async."""
    mma = f"mma.sync.aligned.m16n8k16.row.col.f32.{type_}.{type_}.f32"
    fetch = """
        @%p1 cp.async.cg.shared.global [%r1], [%rd0], 16;
        and.pred %p1, %p1, %p0;
        @%p1 cp.async.cg.shared.global [%r1+2048], [%rd1], 16;
        cp.async.commit_group;
        add.s64 %rd0, %rd0, 32; add.s64 %rd1, %rd1, 512; xor.b32 %r1, %r1, 4096;
    """
    return f"""
        shr.u32 %r0, %t, 1; mad.wide.u32 %rd0, %r0, 128, %a0;
        and.b32 %r0, %t, 1; mad.wide.u32 %rd0, %r0, 16, %rd0;
        mad.wide.u32 %rd1, %t, 16, %a1;
        mad.lo.u32 %r1, %t, 16, %s;
        and.b32 %r0, %t, 15; mad.lo.u32 %r3, %r0, 32, %s;
        and.b32 %r0, %t, 16; add.u32 %r3, %r3, %r0;
        shr.u32 %r0, %t, 5; mad.lo.u32 %r2, %r0, 512, %r3;
        {" ".join(f"mov.b32 %f{i}, 0;" for i in range(8))}
        setp.lt.u32 %p0, %t, 32; mov.pred %p1, 1; mov.b32 %r4, 0;
        {fetch}
    STEP:
        setp.lt.u32 %p1, %r4, 3;
        {fetch}
        cp.async.wait_group 1; // wait
        bar.sync 0; // full
        ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{%r8, %r9, %r10, %r11}}, [%r2];
        ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {{%r12, %r13, %r14, %r15}}, [%r3+2048];
        {mma} {{%f0, %f1, %f2, %f3}}, {{%r8, %r9, %r10, %r11}}, {{%r12, %r13}},
            {{%f0, %f1, %f2, %f3}};
        {mma} {{%f4, %f5, %f6, %f7}}, {{%r8, %r9, %r10, %r11}}, {{%r14, %r15}},
            {{%f4, %f5, %f6, %f7}};
        bar.sync 0; // empty
        xor.b32 %r2, %r2, 4096; xor.b32 %r3, %r3, 4096;
        add.u32 %r4, %r4, 1; setp.lt.u32 %p2, %r4, 4; @%p2 bra STEP;
        {store_accumulators("%a2", 16)}
    """


@pytest.mark.parametrize(("type_", "dtype"), [("f16", np.float16), ("bf16", bfloat16)])
def test_ampere_gemm(type_, dtype):
    a, b = matrix(0, 64, 64, dtype=dtype), matrix(1, 64, 16, dtype=dtype)
    c = np.zeros((64, 16), np.float32)
    run(ampere_gemm(type_), a, b, c, shared=8192)
    np.testing.assert_array_equal(c, product(a, b))


@pytest.mark.parametrize(
    ("line", "kind"), [("wait", Kind.IN_FLIGHT), ("full", Kind.RACE), ("empty", Kind.RACE)]
)
def test_ampere_gemm_without_a_needed_line(line, kind):
    arrays = matrix(0, 64, 64), matrix(1, 64, 16), np.zeros((64, 16), np.float32)
    assert report(without(ampere_gemm("f16"), line), *arrays, shared=8192).kind == kind


@pytest.mark.parametrize("swizzle", SWIZZLE_MODES)
@pytest.mark.parametrize("transposed", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_wgmma_reads_what_tma_wrote(swizzle, transposed):
    """A 64x64x64 product. Each operand lies in slabs of 64 rows that are one swizzle span wide."""
    pitch = swizzle or 16
    width, slab = pitch // 2, 64 * pitch
    copies = [
        f"{LOAD.format(2)} [%s+{8192 * side + i * slab}], [%m{side}, {{{i * width}, 0}}]"
        for side in (0, 1)
        for i in range(64 // width)
    ]
    body = load_boxes(copies, 16384) + "wgmma.fence.sync.aligned;"
    for k in range(0, 64, 16):
        for side in (0, 1):
            start = k * pitch if transposed[side] else k // width * slab + k % width * 2
            leading, stride = (128, slab) if transposed[side] and not swizzle else (slab, 8 * pitch)
            body += f"add.u32 %r0, %s, {8192 * side + start};"
            body += descriptor(f"%rd{side}", "%r0", swizzle, leading, stride)
        body += f"""wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {registers(32)},
            %rd0, %rd1, {min(k, 1)}, 1, 1, {transposed[0]}, {transposed[1]};"""
    body += "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"

    a, b = (matrix(seed, 64, 64, dtype=bfloat16) for seed in (0, 1))
    c = np.zeros((64, 64), np.float32)
    maps = [tensor_map(side, x, (width, 64), swizzle) for side, x in enumerate((a, b))]
    run(body + store_accumulators("%a2", 64), a, b, c, maps=maps, shared=16384)
    expected = product(a.T if transposed[0] else a, b if transposed[1] else b.T)
    np.testing.assert_array_equal(c, expected)


def register_product(action, in_flight="", marker=None):
    """-(64, 16) @ (8, 16).T, with the left operand in registers and the right one unswizzled."""
    body = f"""
        shr.u32 %r0, %t, 5; bfe.u32 %r1, %t, 2, 3; mad.lo.u32 %r0, %r0, 16, %r1;
        and.b32 %r1, %t, 3; mad.lo.u32 %r0, %r0, 8, %r1; mad.wide.u32 %rd0, %r0, 4, %a0;
        ld.global.b32 %r4, [%rd0]; ld.global.b32 %r5, [%rd0+256];
        ld.global.b32 %r6, [%rd0+16]; ld.global.b32 %r7, [%rd0+272];
        setp.lt.u32 %p0, %t, 64; @%p0 ld.global.b32 %r0, [%w1]; @%p0 st.shared.b32 [%sw], %r0;
        fence.proxy.async; // proxy fence
        bar.sync 0; // barrier
        {descriptor("%rd1", "%s", 0, 128, 0)}
        wgmma.fence.sync.aligned; // wgmma fence
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {registers(4)},
            {{%r4, %r5, %r6, %r7}}, %rd1, 0, -1, 1, 0;
        wgmma.commit_group.sync.aligned; // commit
        {in_flight}
        wgmma.wait_group.sync.aligned 0;
        {store_accumulators("%a2", 8)}
    """
    a, b, c = matrix(0, 64, 16), matrix(1, 8, 16), np.zeros((64, 8), np.float32)
    halves_of_b = b.reshape(8, 2, 8).swapaxes(0, 1).copy()
    error = action(without(body, marker) if marker else body, a, halves_of_b, c)
    if error is None:
        np.testing.assert_array_equal(c, -product(a, b.T))
    return error


def test_wgmma_with_its_left_operand_in_registers():
    register_product(run)


@pytest.mark.parametrize(
    ("use", "shape"),
    [("add.f32 %f1, %f1, %f1;", 8), ("neg.f32 %r9, %f1;", 8), ("not.b32 %r5, %r5;", 8), ("", 16)],
    ids=["write", "read", "operand", "shape"],
)
def test_a_wgmma_needs_a_fence_after_any_other_use_of_its_registers(use, shape):
    def again(use, shape, fence):
        return f"""
            wgmma.wait_group.sync.aligned 0; {use} {fence} mov.b32 %r12, %r5;
            wgmma.mma_async.sync.aligned.m64n{shape}k16.f32.f16.f16 {registers(shape // 2)},
                {{%r4, %r12, %r6, %r7}}, %rd1, 1, 1, 1, 0;
            wgmma.commit_group.sync.aligned;
        """

    def runs(*arguments):
        return run(*arguments) or "its value is another"

    register_product(runs, again("", 8, ""))
    register_product(runs, again(use, shape, "wgmma.fence.sync.aligned;"))
    assert "no wgmma.fence follows" in str(register_product(report, again(use, shape, "")))


def test_a_copy_of_an_accumulator_stays_in_flight():
    register_product(run, "mov.b32 %r9, %f0; mov.b32 %f0, 0; mov.b32 %f0, %r9;")
    error = register_product(report, "mov.b32 %r9, %f0; neg.f32 %r9, %r9;")
    assert "read of %r9, an accumulator" in str(error)


@pytest.mark.parametrize(
    ("in_flight", "marker", "kind"),
    [
        ("add.f32 %r9, %f2, %f2;", None, Kind.IN_FLIGHT),
        ("mov.b32 %f1, 0;", None, Kind.IN_FLIGHT),
        ("mov.b32 %r5, 0;", None, Kind.IN_FLIGHT),
        ("bar.sync 0; st.shared.b32 [%sw], 0;", None, Kind.IN_FLIGHT),
        ("", "commit", Kind.IN_FLIGHT),
        ("", "wgmma fence", Kind.IN_FLIGHT),
        ("", "proxy fence", Kind.MISSING_PROXY_FENCE),
        ("", "barrier", Kind.RACE),
    ],
)
def test_wgmma_faults(in_flight, marker, kind):
    assert register_product(report, in_flight, marker).kind == kind


# (128, 96) @ (32, 96).T in steps of 16 through a ring of two slots. Warpgroups 0 and 1 consume,
# with one wgmma in flight, and one thread of warpgroup 2 produces.
HOPPER_GEMM = f"""
    add.u32 %r10, %s, 10240;
    setp.lt.u32 %p0, %t, 2; mad.lo.u32 %r0, %t, 16, %r10;
    @%p0 mbarrier.init.shared.b64 [%r0], 1; @%p0 mbarrier.init.shared.b64 [%r0+8], 2;
    fence.mbarrier_init.release.cluster;
    bar.sync 0;
    mov.b32 %r1, 0;
    setp.lt.u32 %p0, %t, 256; @%p0 bra CONSUME;
    setp.ne.u32 %p0, %t, 256; @%p0 ret;
    prefetch.tensormap [%m0];
PRODUCE:
    and.b32 %r2, %r1, 1; mad.lo.u32 %r3, %r2, 16, %r10; mad.lo.u32 %r4, %r2, 5120, %s;
    bfe.u32 %r5, %r1, 1, 1; xor.b32 %r5, %r5, 1; shl.b32 %r6, %r1, 4;
    {wait("%r3+8", "%r5")} // wait until empty
    mbarrier.arrive.expect_tx.shared.b64 _, [%r3], 5120;
    {LOAD.format(2)} [%r4], [%m0, {{%r6, 0}}], [%r3];
    {LOAD.format(2)} [%r4+4096], [%m1, {{%r6, 0}}], [%r3];
    add.u32 %r1, %r1, 1; setp.lt.u32 %p0, %r1, 6; @%p0 bra PRODUCE;
    ret;
CONSUME:
    and.b32 %r2, %r1, 1; mad.lo.u32 %r3, %r2, 16, %r10; mad.lo.u32 %r4, %r2, 5120, %s;
    bfe.u32 %r5, %r1, 1, 1;
    {wait("%r3", "%r5")} // wait until full
    shr.u32 %r6, %t, 7; mad.lo.u32 %r6, %r6, 2048, %r4; add.u32 %r7, %r4, 4096;
    {descriptor("%rd0", "%r6", 32, 16, 256)}
    {descriptor("%rd1", "%r7", 32, 16, 256)}
    setp.ne.u32 %p1, %r1, 0;
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {registers(16)}, %rd0, %rd1, %p1, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 1; // wait for the previous product
    and.b32 %r8, %t, 127; setp.eq.and.u32 %p2, %r8, 0, %p1; xor.b32 %r3, %r3, 16;
    @%p2 mbarrier.arrive.shared.b64 _, [%r3+8]; // release
    add.u32 %r1, %r1, 1; setp.lt.u32 %p0, %r1, 6; @%p0 bra CONSUME;
    wgmma.wait_group.sync.aligned 0; // wait for the last product
    {store_accumulators("%a2", 32)}
"""


def hopper_gemm(action, body, schedule):
    a, b, c = matrix(0, 128, 96), matrix(1, 32, 96), np.zeros((128, 32), np.float32)
    maps = [tensor_map(0, a, (16, 128), 32), tensor_map(1, b, (16, 32), 32)]
    error = action(body, a, b, c, maps=maps, threads=384, shared=10272, schedule=schedule)
    return error, c, product(a, b.T)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_hopper_gemm(schedule):
    _, c, expected = hopper_gemm(run, HOPPER_GEMM, schedule)
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("line", "kinds"),
    [
        ("wait until empty", {Kind.RACE, Kind.IN_FLIGHT}),
        ("wait until full", {Kind.UNINITIALISED, Kind.IN_FLIGHT}),
        ("wait for the previous product", {Kind.IN_FLIGHT}),
        ("release", {Kind.DEADLOCK}),
        ("wait for the last product", {Kind.IN_FLIGHT}),
    ],
)
def test_hopper_gemm_without_a_needed_line(line, kinds, schedule):
    assert hopper_gemm(report, without(HOPPER_GEMM, line), schedule)[0].kind in kinds
