"""What makes the code fast, checked with no GPU: its instructions, and the assembler's report."""

import re

import pytest
from support.catalogue import CASES, bf16, compiled, f32

import tiledsl as tile
from tiledsl.codegen import exchange
from tiledsl.codegen.targets import TARGETS
from tiledsl.kernels import elementwise, movement, products


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_assembles_without_spills_or_serialised_wgmma(name, target):
    if name == "attention" and not TARGETS[target].has_wide_mma:
        pytest.skip("its tiles are for tensor cores that take bf16")
    assembly = compiled(name, target)._compilation.assembly
    assert assembly.cubin.startswith(b"\x7fELF") and assembly.registers > 0
    assert assembly.spilled_bytes == 0, assembly.report
    assert not assembly.serialises_wgmma, assembly.report


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("name", CASES)
def test_both_irs_read_back(name, target):
    for text in compiled(name, target).ir, compiled(name, target).scheduled_ir:
        assert str(tile.ir.parse(text)) == text


def global_accesses(ptx):
    return set(re.findall(r"(?:ld|st)\.global(?:\.nc)?\.(\S+)", ptx))


@pytest.mark.parametrize("name", ["add", "transpose", "softmax", "residual_rmsnorm"])
def test_even_sizes_get_16_byte_accesses_and_no_masks(name):
    assert global_accesses(compiled(name).ptx) == {"v4.b32"}
    assert not re.search(r"@%p\d+ (ld|st)\.global", compiled(name).ptx)


def test_a_ragged_length_keeps_vectors_away_from_its_edge():
    x = f32(100_003)
    assert global_accesses(elementwise.add.compile(x.partition((1024,)), x, x).ptx) == {
        "v4.b32",
        "b32",
    }


@pytest.mark.parametrize("name", ["softmax", "residual_rmsnorm", "core_scan"])
def test_reductions_shuffle_and_never_change_layout(name):
    assert "shfl.sync" in compiled(name).ptx
    assert "relayout" not in compiled(name).scheduled_ir


@pytest.mark.parametrize("dtype", [tile.f32, tile.bf16, tile.i64], ids=str)
@pytest.mark.parametrize("piece", [(32, 32), (64, 64), (64, 128), (128, 64)])
def test_transposes_have_no_bank_conflicts(dtype, piece):
    x = tile.spec((4096, 4096), dtype)
    kernel = tile.ir.parse(movement.transpose.compile(x.partition(piece), x).scheduled_ir)
    (relayout,) = kernel.find("relayout")
    plan = exchange.plan(relayout, 32 * kernel.attributes["warps"])
    for side in (*plan.sources, plan.result):
        indices, width = side.tables()[0], side.vector(dtype.itemsize)[1] * dtype.itemsize
        starts = plan.offset(indices[:, indices[0] * dtype.itemsize % width == 0])
        # The lanes that are served together: a warp, or as many as fill the 32 banks.
        for lanes in starts.T.reshape(-1, min(32, 128 // width)):
            words = {(start + byte) // 4 for start in lanes for byte in range(width)}
            assert len({word % 32 for word in words}) == len(words)


@pytest.mark.parametrize("name", ["gemm", "gemm_ragged", "attention"])
def test_hopper_products_use_a_producer_tma_and_wgmma(name):
    ptx = compiled(name).ptx
    for instruction in ("wgmma.mma_async", "cp.async.bulk.tensor", "setmaxnreg", "stmatrix"):
        assert instruction in ptx
    assert not global_accesses(ptx)
    assert "relayout" not in compiled(name).scheduled_ir


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_ragged_attention_keeps_edges_out_of_its_main_loop(target):
    x = bf16(4, 32, 4000, 128)
    ragged = products.flash_attention.compile(
        x.partition((1, 1, 128, 128)), x, x, x, 0.1, target=target
    )
    *_, main, edge = tile.ir.parse(ragged.scheduled_ir).find("for")
    assert ["fill_edge" in {op.kind for op in loop.walk()} for loop in (main, edge)] == [
        False,
        True,
    ]
    assert (
        not ragged._compilation.assembly.spilled_bytes
        and not ragged._compilation.assembly.serialises_wgmma
    )


def test_attention_scales_its_maxima_and_not_its_scores():
    *_, main, other = tile.ir.parse(compiled("attention").scheduled_ir).find("for")
    sources = [
        next(op for op in l.walk() if op.kind == "reduce").operands[0] for l in (main, other)
    ]
    assert [source.op.kind for source in sources] == ["wait_mma", "mul"]


def test_attention_overlaps_its_softmax_with_the_second_product():
    loop = tile.ir.parse(compiled("attention").scheduled_ir).find("for")[-2]
    steps = [op.kind for op in loop.regions[0].ops if op.kind in ("mma", "wait_mma", "exp")]
    assert steps == ["mma", "mma", "wait_mma", "exp", "exp", "wait_mma"]


@pytest.mark.parametrize(
    "target", [name for name, t in TARGETS.items() if t.has_async_copies and not t.tma_engines]
)
@pytest.mark.parametrize("name", ["gemm", "gemm_ragged", "attention"])
def test_other_targets_use_async_copies_and_mma_sync(name, target):
    ptx = compiled(name, target).ptx
    for instruction in ("cp.async.cg", "ldmatrix", "mma.sync"):
        assert instruction in ptx


@pytest.mark.parametrize("name", ["gemm", "gemm_ragged", "attention"])
def test_a_pipelined_trip_has_one_barrier(name):
    loops = tile.ir.parse(compiled(name, "sm_80").scheduled_ir).find("for")
    assert {[op.kind for op in loop.walk()].count("barrier") for loop in loops} == {1}


@pytest.mark.parametrize(
    ("x", "piece", "depth"), [(f32(256, 256), (64, 64), 16), (bf16(16, 16), (4, 4), 4)]
)
def test_f32_and_tiny_products_use_plain_multiply_adds(x, piece, depth):
    ptx = products.gemm.compile(x.partition(piece), x, x, depth).ptx
    assert "fma.rn.f32" in ptx and "mma." not in ptx


def test_stages_shrink_to_fit():
    x = bf16(4096, 4096)
    fitted = products.gemm.options(stages=4).compile(x.partition((128, 128)), x, x, target="sm_89")
    assert "slots=3" in fitted.scheduled_ir


def test_many_lengths_share_a_few_variants():
    specs = [f32(length) for length in range(1, 5000, 5)]
    assert len({elementwise.add.compile(x.partition((1024,)), x, x) for x in specs}) <= 4
