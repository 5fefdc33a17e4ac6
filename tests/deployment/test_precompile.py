"""`tile.precompile`, and what a process that may not compile can then run."""

import numpy as np
import pytest
from support import assert_equal, library_calls, whole
from support.deployment import new_add, output_of, run_add, write_script
from support.sums import anew, column_sums

import tiledsl as tile
from tiledsl import kernels as K
from tiledsl.codegen.toolchain import find_ptxas
from tiledsl.runtime.compile.sums import CompiledSums


@pytest.fixture(autouse=True)
def cache(compiling, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEDSL_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def serve(monkeypatch):
    return lambda: monkeypatch.setenv("TILEDSL_JIT", "off")


def vectors(length):
    x = tile.spec(length, tile.f32)
    return x.partition((32,)), x


def test_it_gives_each_variant_once_and_runs_nothing(serve):
    z = np.zeros(64, np.float32)
    calls = [vectors(n) for n in (64, 128, 0, 65, 67)] + [(tile.partition(z, (32,)), z + 1)]
    assert len(tile.precompile(new_add(), calls)) == 2 and not z.any()
    serve()
    for size in 64, 65:
        run_add(new_add(), size)


@pytest.mark.parametrize("where", ["this process", "the disk cache"])
def test_a_variant_that_is_held_serves_every_call_that_it_is_right_for(serve, monkeypatch, where):
    if where == "this process":
        monkeypatch.setenv("TILEDSL_CACHE", "off")
    tile.precompile(add := new_add(), [vectors(21)])
    serve()
    for size in 21, 64, 2, 100:
        run_add(add if where == "this process" else new_add(), size)


def test_the_best_of_those_held_is_taken_and_one_that_is_wrong_never(serve):
    (exact,) = tile.precompile(add := new_add(), [vectors(64)])
    serve()
    with pytest.raises(tile.CompileError, match=r"TILEDSL_JIT is off.*f32\[21\]"):
        run_add(add, 21)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEDSL_JIT", "on")
        (general,) = tile.precompile(add, [vectors(21)])
    target = exact.target
    assert [add.compile(*vectors(n), target=target) for n in (96, 36)] == [exact, general]


@pytest.mark.skipif(not find_ptxas(), reason="needs ptxas")
def test_a_variant_with_machine_code_comes_before_a_better_one_without(serve):
    (general,) = tile.precompile(add := new_add(), [vectors(21)])
    assert add.compile(*vectors(64), target=general.target).ptx
    serve()
    assert add.compile(*vectors(64), target=general.target) is general


def test_an_array_that_is_kept_from_a_rehearsal_is_refused():
    kept = []
    tile.precompile(lambda: kept.append(tile.device.zeros(4)), [()])
    for use in (K.silu, tile.Array.copy, tile.Array.numpy, lambda x: x.__setitem__(0, 1)):
        with pytest.raises(tile.LaunchError, match=r"tile\.precompile"):
            use(kept[0])


def test_a_sum_takes_another_scheme_that_is_held(serve):
    def sums(x):
        total = tile.device.empty(20)
        return anew(column_sums)[tile.cdiv(x.shape[0], 8), 2](total, x)

    tile.precompile(sums, [(tile.spec((21, 20), tile.f32),)])
    serve()
    for rows in 21, 8, 64:
        x = whole((rows, 20))
        assert_equal(sums(tile.device.asarray(x)).numpy(), x.sum(axis=0))


def test_a_host_function_may_make_views_fills_and_copies(serve):
    def layer(x, weights):
        padded = tile.device.zeros((x.shape[0], 32), x.dtype)
        padded[:, :16] = x
        hidden = K.matmul(padded, weights["up"].T)
        return K.add(hidden, tile.device.asarray(np.ones(16, np.float16)))

    specs = tile.spec((5, 16), tile.f16), {"up": tile.spec((16, 32), tile.f16)}
    assert {each.name for each in tile.precompile(layer, [specs])} >= {"fused_gemm", "add"}
    serve()
    x, up = whole((7, 16), tile.f16), whole((16, 32), tile.f16)
    y = layer(tile.device.asarray(x), {"up": tile.device.asarray(up)})
    assert_equal(y.numpy(), x @ up[:, :16].T + 1)


def test_partitions_that_share_offsets_still_do():
    @tile.entry
    def mark(a: tile.Out, b: tile.Out):
        a.store(1)
        b.store(2)

    x, offsets = tile.spec(64, tile.f32), tile.spec(3, tile.i32)
    assert (
        len(tile.precompile(mark, [(x.partition((8,), offsets), x.partition((8,), offsets))])) == 1
    )


def test_a_kernel_that_is_not_tuned_yet_has_every_candidate_compiled():
    tuned = tile.autotune(new_add(), {"z": [(16,), (32,)]})
    assert len(tile.precompile(tuned, [(tile.spec(64, tile.f32),) * 2])) == 2


def test_another_process_serves_with_no_llvm(tmp_path):
    prepare = "tile.precompile(shift, [(tile.spec(21, tile.f32).partition((4,)), 2)])"
    assert output_of(write_script(tmp_path, action=prepare)) == ["compiled"]
    launch = """
        for n in 64, 64, 5, 64:
            print(shift(tile.device.ones(n).partition((4,)), 2).numpy()[-1])"""
    script = write_script(tmp_path, action=launch)
    assert output_of(script, TILEDSL_JIT="off") == ["125.0"] * 4 + ["hit"]


def test_it_needs_no_gpu_and_its_variants_can_be_exported(cpu, tmp_path):
    variants = tile.precompile(K.softmax, [(tile.spec((8, 64), tile.f32),)], target="sm_80")
    assert [each.target for each in variants] == ["sm_80"]
    tile.export(tmp_path / "softmax.tiledsl", variants)
    assert list(tile.load_exported(tmp_path / "softmax.tiledsl")) == ["softmax"]


def test_mistakes_are_named():
    x = tile.spec((8, 64), tile.f32)
    for arguments, message in [
        ((3, []), "takes a kernel or a host function"),
        ((K.softmax, [x]), "each of `calls` is a tuple"),
        ((K.softmax, 5), "each of `calls` is a tuple"),
        ((K.add, [(x, x), (x, tile.spec(3, tile.f32))]), r"(?s)`b`.*in calls\[1\]"),
        ((lambda x: K.sum(x).numpy(), [(x,)]), "runs nothing"),
    ]:
        with pytest.raises(tile.LaunchError, match=message):
            tile.precompile(*arguments)
    assert_equal(K.scale(whole(3), 1), whole(3))


MOST_VARIANTS = {
    **{
        "transpose": 6,
        "rope": 5,
        "rope_qk": 5,
        "gated_linear": 14,
        "topk": 2,
        "sum": 12,
        "mul_backward": 13,
        "rms_norm_backward": 12,
    },
    **{"matmul": 19, "grouped_matmul": 8, "int4_matmul": 14, "attention": 9},
    **{"attention_backward": 28, "varlen_attention": 7, "paged_attention": 9},
}
"""The others have one."""


@pytest.mark.parametrize("name", library_calls.NAMES)
def test_any_number_of_rows_needs_few_variants(cpu, monkeypatch, name):
    monkeypatch.setattr(tile.Compiled, "_finish", lambda compiled: None)
    rows = {
        *range(1, 21),
        *(step * n + odd for step in (16, 256) for n in range(1, 33) for odd in (-4, -1, 0)),
    }
    calls = [library_calls.calls(n, tile.spec)[name]() for n in sorted(rows)]
    variants = tile.precompile(calls[0][0], [call[1:] for call in calls], target="sm_90a")
    parts = (
        each._steps.values() if isinstance(each, CompiledSums) else [each] for each in variants
    )
    assert len(set().union(*parts)) <= MOST_VARIANTS.get(name, 1)
