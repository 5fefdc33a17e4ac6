"""`explain()` says what the generated code does."""

import re

import numpy as np
import pytest
from support import tool_kernels as kernels
from support.catalogue import CASES, compiled
from support.sums import column_sums

import tiledsl as tile
from tiledsl.codegen.targets import TARGETS
from tiledsl.inspection import resources
from tiledsl.inspection.listings import ptx_listing
from tiledsl.inspection.ptx import without_line_info
from tiledsl.runtime import devices


def under(report, text):
    """What the report says of the line that holds `text`."""
    heading = rf"  tool_kernels\.py:{kernels.line_of(text)}  .*\n"
    return [
        line.strip() for line in re.search(heading + r"((?: {6}.*\n)+)", report)[1].splitlines()
    ]


def figure(report, name):
    return re.search(rf"^  {name}  +(.*)", report, re.MULTILINE)[1]


def test_resources_are_those_of_ptxas_and_the_launch():
    variant = kernels.compile_gemm(stages=3)
    report, registers = (
        variant.explain(),
        re.search(r"Used (\d+) reg", variant._compilation.assembly.report)[1],
    )
    shared_bytes = int(re.search(r"shared_bytes=(\d+)", variant.scheduled_ir)[1])
    threads = re.search(r"\.reqntid (\d+)", variant.ptx)[1]
    assert figure(report, "Registers").startswith(f"{registers} a thread")
    assert figure(report, "Shared memory") == f"{shared_bytes:,} of 232,448 bytes"
    assert f" {threads} threads" in figure(report, "Block")
    assert figure(report, "Spills") == "none"
    assert repr(report) == report.rstrip()


@pytest.mark.parametrize(
    ("target", "dtype", "load", "product"),
    [
        ("sm_90a", tile.bf16, "TMA, 2 stages", "wgmma.mma_async.m64n128k16.f32.bf16.bf16"),
        ("sm_80", tile.f16, "cp.async, 16 bytes at a time, 2 stages", "mma.sync.m16n8k16"),
        ("sm_80", tile.f32, "cp.async, 16 bytes at a time, 2 stages", "not tensor cores"),
    ],
)
def test_loads_stages_and_products_are_under_their_lines(target, dtype, load, product):
    report = kernels.compile_gemm(dtype, target, stages=2).explain()
    assert under(report, "left = ") == [f"load {dtype}[128, 64] of x: {load}"]
    assert under(report, "right = ") == [f"load {dtype}[64, 128] of y: {load}"]
    (note,) = under(report, "tile.mma")
    assert note.startswith("mma 128x128x64: ") and product in note


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (np.s_[:4096], "vectors of 4, 16 bytes at a time"),
        (np.s_[::2], "single elements, 4 bytes at a time"),
    ],
)
def test_vector_width_follows_the_arguments(view, expected):
    out, x = tile.spec(4096, tile.f32), np.zeros(8192, np.float32)[view]
    report = kernels.scale.options(line_info=False).compile(out.partition((1024,)), x).explain()
    assert under(report, "loaded = ") == [f"load f32[1024] of x: {expected}"]
    assert under(report, "store(scaled)") == [
        "store f32[1024] of out: vectors of 4, 16 bytes at a time"
    ]


def test_relayouts_and_inlined_lines():
    x = tile.spec((64, 64), tile.f32)
    report = kernels.symmetrise.compile(x.partition((64, 64)), x, 3).explain()
    cause = f"the permute at tool_kernels.py:{kernels.line_of('square + square.T')}"
    assert under(report, "range(trips)") == [
        f"relayout f32[64, 64] for {cause}: through shared memory, in every trip of the loop"
    ]
    where = f"(tool_kernels.py:{kernels.line_of('tile.sum')})"
    notes = under(report, "square / row_sums")
    assert any(note.startswith("reduce f32[64, 64]") and note.endswith(where) for note in notes)


@pytest.mark.parametrize(
    ("length", "piece", "said"),
    [(1 << 17, 1 << 17, "across a cluster's blocks"), (5001, 5120, "realigned through shared")],
)
def test_long_and_odd_rows(length, piece, said):
    x = tile.spec((64, length), tile.bf16)
    assert said in CASES["softmax"][0].compile(x.partition((1, piece)), x).explain()


def test_a_real_miss_is_at_its_line():
    missed = kernels.compile_gemm(tile.f32, "sm_80", stages=2).explain().partition("not taken")[2]
    assert re.search(rf":{kernels.line_of('tile.mma')}  tensor cores\n.*\n.*try: .*tf32", missed)


def test_spills_are_a_missed_fast_path():
    matrix = tile.spec((1024, 1024), tile.f16)
    kernel = kernels.gemm.options(num_warps=1)
    variant = kernel.compile(matrix.partition((128, 80)), matrix, matrix, 16, target="sm_80")
    spilled = f"{variant._compilation.assembly.spilled_bytes:,} bytes"
    assert figure(variant.explain(), "Spills") == spilled
    assert f"why: {spilled} spill" in variant.explain().partition("Fast paths not taken")[2]


def remarks_of(compiled):
    """Each one's line, fast path, reason and remedy."""
    text = " ".join(compiled.explain().partition("not taken\n")[2].split())
    parts = re.findall(r"\.py:(\d+) ([^:]+) why: (.*?)(?: try: (.*?))?(?= \w+\.py:|$)", text)
    return [(int(line), *rest) for line, *rest in parts]


def test_the_dearest_remark_is_first():
    """A stride costs more than an odd address, since it also wastes bandwidth."""
    memory = np.empty((2, 64, 128), np.float16)
    strided, odd = memory[0, :, ::2], memory[1, :, 1:65]
    lines = [kernels.line_of("loaded = "), kernels.line_of("store(scaled)")]
    for out, x, expected in [(odd, strided, lines), (strided, odd, lines[::-1])]:
        found = remarks_of(kernels.scale.compile(tile.partition(out, (16, 64)), x))
        assert [line for line, *_ in found] == expected


@pytest.mark.parametrize(
    ("x", "start", "reason"),
    [
        (np.s_[:, :256], lambda n, b: 16 * b, None),
        (np.s_[:, :256], lambda n, b: b, "the tile's start may fall inside a vector"),
        (np.s_[:, 1:257], lambda n, b: 16 * b, "the address or the rows of x allow no more"),
        (
            np.s_[:, :256],
            lambda n, b: n,
            "the address or the rows of x, or the tile's start, allow no more",
        ),
        (np.s_[:, ::2], lambda n, b: 16 * b, "no axis of the tile has a stride of 1 in x"),
    ],
)
def test_a_narrow_access_blames_only_what_may_be_unaligned(x, start, reason):
    out, x = tile.spec((16, 1024), tile.u8).partition((16, 128)), np.empty((16, 512), np.uint8)[x]
    found = [why for _, _, why, _ in remarks_of(kernels.window.compile(out, x, 3, start))]
    assert found == [f"a thread moves 1 byte at a time, since {reason}"] * bool(reason)


def test_a_remark_with_no_known_cure_is_still_made():
    x = tile.spec((64, 1024), tile.f32)
    variant = kernels.running_totals.compile(x.partition((1, 32)), x)
    ((line, missed, why, remedy),) = remarks_of(variant)
    assert (line, missed, remedy) == (kernels.line_of("cumsum"), "a loop without shuffles", "")
    assert (
        why == f"this scan of f32[1, 32] takes {variant.ptx.count('shfl')} shuffles in every trip"
    )


@pytest.mark.parametrize(
    ("stages", "said"), [(None, "1 trip ahead, in registers"), (1, "each trip waits for it")]
)
def test_a_load_in_a_loop_is_ahead_or_waited_for(stages, said):
    x = tile.spec((64, 1024), tile.f32)
    report = (
        kernels.running_totals.options(stages=stages).compile(x.partition((1, 32)), x).explain()
    )
    assert under(report, "chunk = ") == [
        f"load f32[1, 32] of x: vectors of 4, 16 bytes at a time; {said}"
    ]


@pytest.mark.parametrize(
    "name", ["add", "transpose", "softmax", "residual_rmsnorm", "gemm", "gemm_ragged", "attention"]
)
def test_the_benchmarked_kernels_get_no_remark(name):
    assert compiled(name).explain().endswith("Fast paths not taken\n  none\n")


def test_a_residuals_one_slot_is_no_missed_stage():
    @tile.entry
    def plus_residual(z: tile.Out, x: tile.Tensor, residual: tile.Tensor):
        xs, ys, acc = x.partition((128, 64)), x.partition((64, 128)), tile.zeros(z.shape)
        for k in range(xs.count[1]):
            acc = tile.mma(xs.load((0, k)), ys.load((k, 0)), acc)
        z.store(acc + residual.load_like(z))

    x = tile.spec((1024, 1024), tile.bf16)
    variant = plus_residual.compile(x.partition((128, 128)), x, x)
    assert "of residual: TMA\n" in variant.explain() and not remarks_of(variant)


def test_a_light_loop_is_left_to_ptxas():
    @tile.entry
    def total(out: tile.Out, x: tile.Tensor):
        acc = tile.zeros(out.shape)
        for i in range(x.shape[0]):
            acc += x[i].load_like(out, pad=0)
        out.store(acc)

    out, x = tile.spec(4096, tile.f32), tile.spec((64, 4096), tile.f32)
    assert "trip" not in total.compile(out.partition((128,)), x).explain()


def test_the_producers_gathers_and_sums_by_tma_are_named():
    @tile.entry
    def scatter_product(z: tile.Mut, x: tile.Tensor, rows: tile.Tensor):
        picked, line, acc = rows[0:64].load(pad=0)[:, None], tile.iota(64), tile.zeros((64, 64))
        for k in range(0, x.shape[1], 64):
            acc += x.gather((picked, k + line), pad=0) @ x[k : k + 64, 0:64].load()
        z.atomic_add((line[:, None], line), acc)

    x, z = tile.spec((512, 512), tile.f16), tile.spec((64, 64), tile.f32)
    report = scatter_product.compile(z, x, tile.spec(64, tile.i32)).explain()
    assert (
        "gather f16[64, 64] of x: cp.async, 16 bytes at a time, by the producer, 6 stages" in report
    )
    assert "atomic f32[64, 64] of z: TMA\n" in report and report.endswith("none\n")


def test_the_loop_over_a_sums_parts_is_not_blamed_on_the_author():
    x = tile.spec((32768, 4096), tile.bf16)
    variant = column_sums[32768, 1].compile(tile.spec(4096, tile.bf16), x, (1, 4096))
    assert " for(" in variant.scheduled_ir and "trip" not in variant.explain()


def test_without_ptxas_the_rest_is_still_said(monkeypatch):
    monkeypatch.setattr(resources, "find_ptxas", lambda: None)
    report = kernels.compile_gemm(stages=3).explain()
    assert "ptxas was not found" in figure(report, "Registers")
    assert under(report, "left = ") == ["load bf16[128, 64] of x: TMA, 3 stages"]


@pytest.mark.parametrize("name", ["core_scan", "tutorial1_hello", "transpose", "softmax", "gemm"])
def test_the_ptx_that_is_explained_is_the_ptx_that_runs(name):
    listed = "".join(f"{line}\n" for line, _ in ptx_listing(compiled(name)._compilation))
    assert listed == without_line_info(compiled(name).ptx)


@pytest.mark.parametrize(
    ("target", "warps", "registers", "shared_bytes", "blocks"),
    [
        ("sm_90a", 4, 32, 0, 16),
        ("sm_90a", 4, 33, 0, 12),
        ("sm_90a", 1, 16, 0, 32),
        ("sm_90a", 4, 32, 113 << 10, 2),
        ("sm_90a", 4, 32, 114 << 10, 1),
        ("sm_86", 8, 32, 0, 6),
    ],
)
def test_occupancy(target, warps, registers, shared_bytes, blocks):
    limits = resources.block_limits(TARGETS[target], warps, registers, shared_bytes)
    assert min(limits.values()) == blocks


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("name", CASES)
def test_every_kernel_of_the_catalogue_is_explained(name, target):
    assert int(figure(compiled(name, target).explain(), "Occupancy").split()[0]) >= 1


@pytest.mark.parametrize("name", CASES)
def test_occupancy_is_the_drivers(gpu, name):
    device = devices.device_for([])
    variant = compiled(name, device.target.name)
    program, function = variant._launch_info, device.load(variant)
    blocks = device.resident_blocks(function, program.threads, program.shared_bytes)
    said = int(figure(variant.explain(), "Occupancy").split()[0])
    assert said * device.context.processors == blocks
