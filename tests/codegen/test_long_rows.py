"""Tiles that span a cluster of blocks, and rows that do not start on 16-byte boundaries."""

import re

import numpy as np
import pytest
from support import apply, assert_close, assert_equal, normal, poison, softmax, whole, wide

import tiledsl as tile
from tiledsl.codegen.targets import TARGETS
from tiledsl.kernels import normalization

LONG = 16392
"""Just too long for one block."""


def cluster_of(compiled):
    return int(next(iter(re.findall(r"\.reqnctapercluster (\d+)", compiled.ptx)), 1))


def reasons(compiled):
    return " ".join(compiled.explain().partition("not taken")[2].split())


def compiled_softmax(length, target="sm_90a", **options):
    x = tile.spec((1024, length), tile.bf16)
    kernel = normalization.softmax.options(**options)
    return kernel.compile(x.partition((1, length)), x, target=target)


@pytest.mark.parametrize("length", [32768, 50257, 131072])
def test_a_long_row_is_read_once_in_vectors_by_small_blocks(length):
    compiled = compiled_softmax(length)
    threads = int(re.search(r"\.reqntid (\d+)", compiled.ptx)[1])
    assert cluster_of(compiled) > 1 and not compiled._compilation.assembly.spilled_bytes
    assert 3 * threads * compiled._compilation.assembly.registers <= 65536, (
        "three blocks must fit together"
    )
    assert compiled.ptx.count("barrier.cluster.wait") == 1 and "bar.sync" not in compiled.ptx
    vectors = -(-length // (8 * threads * cluster_of(compiled)))
    for access in r"ld\.global\S*v4|cp\.async\.cg", r"st\.global\.v4":
        assert vectors <= len(re.findall(access, compiled.ptx)) <= vectors + 1
    # Only the elements at the ends of each warp's stretch go one by one.
    assert len(re.findall(r"(?:ld|st)\.global\S*\.b16", compiled.ptx)) == 2 * (length % 2)
    assert reasons(compiled) == "none"
    assert str(tile.ir.parse(compiled.scheduled_ir)) == compiled.scheduled_ir


def test_an_edge_between_vectors_masks_whole_vectors():
    x = tile.spec((1024, 4000), tile.bf16)
    ptx = normalization.softmax.compile(x.partition((1, 4096)), x).ptx
    assert ptx.count("selp") < 16, "each of two reductions has 32 elements, in 4 vectors"


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_assembles_a_long_unaligned_row(target):
    compiled, has_clusters = compiled_softmax(LONG + 1, target), TARGETS[target].has_clusters
    assert compiled.cubin and ("cp.async.cg" in compiled.ptx) == TARGETS[target].has_async_copies
    assert (cluster_of(compiled) > 1) == has_clusters != ("no clusters" in reasons(compiled))


def test_a_row_too_long_for_small_blocks_says_so():
    assert "room for few" in reasons(compiled_softmax(1 << 18))


def test_num_warps_asks_for_one_block():
    compiled = compiled_softmax(LONG, num_warps=16)
    assert cluster_of(compiled) == 1 and "num_warps" in reasons(compiled)


@pytest.mark.parametrize(
    ("length", "piece"), [(LONG, (1, 20480)), (17001, (2, 20480)), (50257, (1, 50257))]
)
def test_softmax_of_long_rows(device, length, piece):
    x, out = normal((3, length), tile.bf16), poison((3, length), tile.bf16)
    x[1, 5:] = -np.inf
    x[2, -1] = 80  # The other quotients are too small for the shared reciprocal.
    normalization.softmax(tile.partition(out, piece), x)
    assert_close(out, softmax(x), slack=1e-7)


def test_a_norm_in_place_mixes_aligned_and_unaligned_operands(device):
    x, residual, weight = (normal(s, tile.f16, n) for n, s in enumerate([(2, 17003)] * 2 + [17003]))
    h = wide(x) + wide(residual)
    expected = h / np.sqrt((h * h).mean(-1, keepdims=True) + 1e-5) * wide(weight)
    arguments = tile.partition(x, (1, 20480)), x, residual, weight
    assert_close(normalization.fused_residual_rmsnorm(*arguments), expected)
    compiled = normalization.fused_residual_rmsnorm.compile(*arguments, target="sm_90a")
    assert "barrier(" not in compiled.scheduled_ir


@tile.entry
def statistics(out: tile.Out, x: tile.Tensor, size: tile.Const[int]):
    """Reductions of every width, in a loop whose branches take unequal numbers of them."""
    chunks, score = x[tile.block_id(0)].partition((size,)), tile.zeros((), tile.i64)
    for j in range(chunks.count[0]):
        t = chunks.load((j,))
        if tile.any(t > 100):
            score += tile.argmax(t) + tile.max(t).astype(tile.i64)
        score = 3 * score + tile.sum(t.astype(tile.i64))
    out.store(score)


def test_reductions_in_loops_and_branches(device):
    x = whole((2, 2 * LONG + 77), tile.i8)
    x[0, 5000] = x[0, -1] = x[1, LONG + 8000] = 101
    arguments = tile.partition(poison(2, tile.i64), (1,)), x, LONG
    expected = np.zeros(2, np.int64)
    for t in np.split(x.astype(np.int64), [LONG, 2 * LONG], axis=1):
        expected = 3 * (expected + (t.max(1) > 100) * (t.argmax(1) + t.max(1))) + t.sum(1)
    assert_equal(statistics(*arguments), expected)
    assert cluster_of(statistics.compile(*arguments, target="sm_90a")) > 1


@tile.entry
def slide(x: tile.Mut, totals: tile.Mut, size: tile.Const[int]):
    """Each step reads what other threads wrote, and overwrites what others read."""
    for _ in range(2):
        t = x[8:].partition((size,)).load((0,))
        x.partition((size,)).store((0,), t + 1)
        totals.atomic_add((0,), tile.sum(t))
        totals[1] += x[size - 1]


def test_a_cluster_keeps_program_order_and_has_each_effect_once(device):
    x, totals = whole(LONG + 8, tile.i32), np.zeros(2, np.int32)
    expected, sums = x.copy(), np.zeros(2, np.int32)
    for _ in range(2):
        sums += expected[8:].sum(), expected[-1] + 1
        expected[:LONG] = expected[8:] + 1
    slide[1](x, totals, LONG)
    assert_equal(x, expected)
    assert_equal(totals, sums)
    assert cluster_of(slide[1].compile(x, totals, LONG, target="sm_90a")) > 1


@tile.entry
def mapped(out: tile.Out, x: tile.Tensor, function: tile.Const[object]):
    out.store(function(x.load_like(out)))


@pytest.mark.parametrize(
    ("function", "meaning"),
    [
        (lambda t: tile.cumsum(t, 0) - tile.max(t), lambda x: x.cumsum() - x.max()),
        (lambda t: tile.flip(t) - tile.max(t), lambda x: x[::-1] - x.max()),
    ],
    ids=["scan", "slice"],
)
def test_what_needs_one_blocks_shared_memory_stays_in_one_block(device, function, meaning):
    x = whole(LONG, tile.i32)
    arguments = tile.partition(poison(LONG, tile.i32), (LONG,)), x, function
    assert_equal(mapped(*arguments), meaning(x))
    compiled = mapped.compile(*arguments, target="sm_90a")
    assert cluster_of(compiled) == 1 and "shared memory of one block" in reasons(compiled)


@pytest.mark.parametrize("dtype", [tile.bool, tile.u8, tile.bf16], ids=str)
@pytest.mark.parametrize(("length", "piece"), [(4099, (1, 4097)), (1500, (4, 2048))])
def test_unaligned_rows_touch_nothing_outside_their_views(device, dtype, length, piece):
    """An odd pitch gives rows every misalignment, and the two arrays different ones."""
    x = (whole((17, length + 5 - length % 2), tile.u8) + 1).astype(dtype.numpy)
    out = np.zeros((17, length + 9 - length % 2), dtype.numpy)
    expected, source = out.copy(), x[:, 1 : 1 + length]
    expected[:, 4 : 4 + length] = source
    arguments = tile.partition(out[:, 4 : 4 + length], piece), source, lambda t: t
    mapped(*arguments)
    assert_equal(out, expected)
    assert mapped.compile(*arguments, target="sm_80").scheduled_ir.count("warp_buffers=") == 2


def test_an_unaligned_load_gives_zeros_past_its_edge(device):
    @tile.entry
    def padded(out: tile.Out, x: tile.Tensor):
        out.store(x.partition(out.shape).load((tile.block_id(0), 0), pad=0))

    x, out = whole((8, 2051), tile.f16) + 5, poison((9, 4096), tile.f16)
    assert_equal(padded(tile.partition(out, (1, 4096)), x), np.pad(x, ((0, 1), (0, 2045))))


@pytest.mark.parametrize("shape", [(256, 64), (100, 70), (24, 1100)])
def test_many_totals_are_each_worked_out_once(device, shape):
    x = whole(shape, tile.bf16, limit=50)
    ranks = apply(lambda t: tile.argmax(t, 0) + tile.sum(t, 0), x, shape=shape[1:], dtype=tile.f32)
    assert_equal(ranks, wide(x).argmax(0) + wide(x).sum(0))


def test_a_sum_of_columns_reads_little_shared_memory():
    x = tile.spec((256, 64), tile.bf16)
    ptx = mapped.compile(x.partition(x.shape), x, lambda t: t - tile.sum(t, 0)).ptx
    assert 0 < len(re.findall(r"ld\.shared\.b32", ptx)) == ptx.count("ld.shared") <= 16 + 8


def test_columns_of_unaligned_rows_are_scanned_even_if_stretches_do_not_fit(device):
    x = whole((16, 4093), tile.i32)
    out = tile.partition(poison(x.shape, tile.i32), (16, 4096))
    assert_equal(mapped(out, x, lambda t: tile.cumsum(t, 0)), x.cumsum(0))


@tile.entry
def with_running_rows(out: tile.Out, x: tile.Tensor):
    rows, totals = x.partition(out.shape), [tile.zeros(out.shape) for _ in range(3)]
    for i in range(rows.count[0]):
        t = rows.load((i, 0))
        t -= tile.mean(t)
        totals = [total + t * (n + 1) for n, total in enumerate(totals)]
    out.store(totals[0] * totals[1] + totals[2])


def test_a_cluster_has_warps_for_all_the_tiles_that_are_alive():
    out, x = (tile.spec((rows, 65536), tile.f32) for rows in (1, 64))
    compiled = with_running_rows.compile(out.partition((1, 65536)), x, target="sm_90a")
    assert cluster_of(compiled) == 8
    assert "Spills         none" in compiled.explain()
