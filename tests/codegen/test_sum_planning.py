"""How a launch makes its sums: the copies, the loops and the code that they get."""

import re

import numpy as np
import pytest
from support import assert_close, assert_equal, normal, poison, whole, wide
from support.sums import anew, column_sums, histogram, limit_blocks, one_product_each, split_product

import tiledsl as tile
from tiledsl import ir
from tiledsl.codegen.sums import planning
from tiledsl.codegen.targets import TARGETS

WIDE = 128, 256, 64
WEIGHTS = [tile.spec(shape, tile.bf16) for shape in [(1024, 1024), (1024, 65536), (65536, 1024)]]


def steps(compiled):
    return [step.kernel for step in compiled._arrangement.steps]


def methods(compiled):
    return [each.method for each in compiled._arrangement.scheme.sums]


@tile.entry
def adding(total: tile.Sum, x: tile.Tensor, add: tile.Const[object]):
    add(total, x.partition((8,)).load((tile.block_id(0),)), tile.block_id(0), x.shape[0])


def in_a_loop(total, t, b, n):
    for k in range(n):
        total.partition((8,)).add((k,), t)


def twice_in_a_loop(total, t, b, n):
    for k in range(n):
        total.partition((8,)).add((k // 2,), t)


def in_a_branch(total, t, b, n):
    if b < n:
        total.partition((8,)).add((b,), t)


@pytest.mark.parametrize(
    ("add", "copies", "method", "kernels"),
    [
        (lambda s, t, b, n: s.partition((8,)).add((b,), t), 0, "store", 1),
        (in_a_branch, 0, "store", 1),
        (lambda s, t, b, n: s[16 * b + n : 16 * b + n + 8].add(t), 0, "store", 2),
        (lambda s, t, b, n: s[7 * b : 7 * b + 8].add(t), 4, "store", 3),
        (lambda s, t, b, n: s.partition((8,)).add((b // 2,), t), 4, "store", 3),
        (
            lambda s, t, b, n: [s.partition((8,)).add((2 * b + k,), t) for k in (0, 1)],
            0,
            "store",
            2,
        ),
        (lambda s, t, b, n: [s.partition((8,)).add((b + k,), t) for k in (0, 1)], 4, "store", 3),
        (lambda s, t, b, n: [s[k : k + 8].add(t) for k in (0, 7)], 4, "update", 3),
        (in_a_loop, 4, "store", 3),
        (twice_in_a_loop, 4, "update", 3),
    ],
)
def test_only_blocks_that_may_meet_get_copies(add, copies, method, kernels):
    compiled = adding[4].compile(tile.spec(32, tile.f32), tile.spec(32, tile.f32), add)
    assert compiled._arrangement.copies[0].shape == (copies, 32)
    assert (methods(compiled), len(steps(compiled))) == ([method], kernels)


@pytest.mark.parametrize(("kernel", "parts"), [(split_product, 4), (one_product_each, 1024)])
def test_a_split_product_keeps_its_pipeline(kernel, parts):
    compiled = kernel[parts, 8, 4].compile(*WEIGHTS, WIDE, target="sm_90a")
    assert compiled._arrangement.workers == (4, 8, 4) and steps(compiled) == [planning.MAIN, "0"]
    scheduled = ir.parse(compiled.scheduled_ir)
    assert scheduled.find("warp_specialise") and len(scheduled.find("tma_load")) == 2
    # The loop's products run on from trip to trip, into the only accumulator.
    assert any(op["pending"] for op in scheduled.find("wait_mma")) and not scheduled.find("load")
    assert re.search(r"Fast paths not taken\n  none", compiled.explain())


def test_one_part_is_stored_in_place_by_tma():
    compiled = split_product[1, 8, 4].compile(*WEIGHTS, WIDE, target="sm_90a")
    assert steps(compiled) == [planning.MAIN] and "tma_store" in compiled.scheduled_ir


def test_blocks_that_loop_keep_their_totals_in_registers(device, monkeypatch):
    limit_blocks(monkeypatch, 4)
    x, y = whole((70, 150), tile.f16), whole((150, 40), tile.f16, seed=1)
    for kernel, arguments, expected in [
        (anew(column_sums)[9, 2], (poison(21), x[:, :21]), wide(x[:, :21]).sum(axis=0)),
        (anew(one_product_each)[5, 2, 1], (poison((70, 40)), x, y), wide(x) @ wide(y)),
    ]:
        assert_equal(kernel(*arguments), expected)
        compiled = kernel.compile(*arguments)
        assert compiled._arrangement.workers[:2] == (2, 2) and methods(compiled) == ["store"]


@pytest.mark.parametrize(
    ("shape", "piece", "workers"),
    [
        ((32768, 4096), (128, 64), (8, 64)),  # More blocks would gain nothing,
        ((32768, 4096), (1, 4096), (512, 1)),  # and fewer would have too few bytes in flight.
        ((256, 65536), (128, 64), (1, 1024)),  # One copy needs no merge.
        ((1024, 1024), (128, 64), (8, 16)),
    ],
)
def test_blocks_loop_only_while_enough_remain(shape, piece, workers):
    specs = tile.spec(shape[1], tile.bf16), tile.spec(shape, tile.bf16)
    compiled = column_sums[tuple(map(tile.cdiv, shape, piece))].compile(*specs, piece)
    assert compiled._arrangement.workers == workers
    assert len(steps(compiled)) == 1 + (workers[0] > 1)


@pytest.mark.parametrize(("size", "second"), [(8192, "store"), (16384, "update")])
def test_totals_leave_registers_for_the_kernel(size, second):
    @tile.entry
    def moments(first: tile.Sum, second: tile.Sum, x: tile.Tensor):
        t = x[tile.block_id(0), 0:size].load()
        first[0:size].add(t)
        second[0:size].add(t * t)

    vector, x = tile.spec(size, tile.f32), tile.spec((4096, size), tile.f32)
    assert methods(moments[4096].compile(vector, vector, x)) == ["store", second]


def test_the_workspace_is_bounded_and_says_what_that_costs():
    arguments = tile.spec(1 << 24, tile.f32), tile.spec(1 << 24, tile.f32), in_a_loop
    compiled = adding[1000].compile(*arguments)
    assert compiled._arrangement.nbytes == planning.MOST_BYTES
    assert re.search(r"side by side\n.*only\s+4\s+of\s+1,000", compiled.explain(), re.S)
    unordered = adding[1000].options(ordered=False).compile(*arguments)
    assert unordered._arrangement.nbytes == 0 and methods(unordered) == ["atomic"]
    assert "side by side" not in unordered.explain()


def test_atomics_are_not_used_where_copies_are_cheap():
    compiled = split_product[4, 8, 4].options(ordered=False).compile(*WEIGHTS, WIDE)
    assert methods(compiled) == ["store"]


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_makes_the_same_sums(target, monkeypatch):
    monkeypatch.setenv("TILEDSL_DEVICE", "sim")
    monkeypatch.setenv("TILEDSL_TARGET", target)
    x = whole((20, 5), tile.bf16)
    assert_equal(column_sums[3, 1](poison(5, tile.bf16), x), wide(x).sum(axis=0))


def test_many_blocks_give_the_same_bits_every_time(gpu):
    x, y = normal((20011, 1000), tile.f16), normal((20011, 520), tile.f16, seed=1)
    columns, product = wide(x).sum(axis=0), wide(x).T @ wide(y)
    x, y = tile.device.asarray(x), tile.device.asarray(y)
    for kernel, arguments, expected in [
        (column_sums[2502, 63], [x], columns),
        (column_sums[157, 16], [x, (128, 64)], columns),
        (split_product[11, 8, 3], [x.T, y, WIDE], product),
        (one_product_each[313, 8, 3], [x.T, y, WIDE], product),
    ]:
        runs = [kernel(tile.device.full(expected.shape, np.nan), *arguments) for _ in range(20)]
        assert_close(runs[0].numpy(), expected, slack=1e-4)
        assert len({run.numpy().tobytes() for run in runs}) == 1
    values = whole(1 << 22, tile.i32, limit=300)
    counts = histogram[1 << 12](poison(256, tile.i32), values, 1024)
    assert_equal(counts, np.bincount(values[(values >= 0) & (values < 256)]))


@tile.entry
def sums_rows_in_a_loop(total: tile.Sum, x: tile.Tensor, shape: tile.Const[tuple[int, ...]]):
    tiles = x.partition(shape)
    for i in range(tiles.count[0]):
        t = tiles.load((i, 0))
        total[: shape[1]].add((t - t.max(axis=1, keepdims=True)).sum(axis=0))


@pytest.mark.parametrize("shape", [(4, 512), (64, 40)], ids=str)
def test_short_rows_are_added_up_after_the_loop(device, shape):
    x = whole((3 * shape[0] + 1, shape[1] - 8), tile.bf16).astype(np.float32)
    arguments = poison(x.shape[1]), x, shape
    terms = x - x.max(axis=1, keepdims=True)
    assert_equal(sums_rows_in_a_loop[1](*arguments), terms.sum(axis=0))
    kernel = ir.parse(sums_rows_in_a_loop[1].compile(*arguments).scheduled_ir)
    in_loop = [op for op in kernel.find("reduce") if op in kernel.repeated()]
    trading = [
        op for op in in_loop if any(d.axis == op["axis"] for d in op.operands[0].layout.threads)
    ]
    assert [op["axis"] for op in trading] == [1]


@pytest.mark.parametrize(("shape", "warps"), [((2, 1024), 4), ((2, 768), 3), ((1, 1280), 5)])
def test_a_loop_of_reductions_gets_warps_that_need_no_padding(shape, warps):
    specs = tile.spec(shape[1], tile.f32), tile.spec((64, shape[1]), tile.bf16)
    assert f"{warps} warps" in sums_rows_in_a_loop[1].compile(*specs, shape).explain()
