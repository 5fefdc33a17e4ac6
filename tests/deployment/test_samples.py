"""Files that the first release wrote. Every later one must open and run them as they are.

Never make them again. A new version of a format gets a sample of its own.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support import assert_equal, poison, sample_kernels, whole

import tiledsl as tile
from tiledsl.cli import main
from tiledsl.codegen.launch_info import LaunchInfo

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def exported(device, monkeypatch):
    """With the compiler off, only the file's code can run. A GPU may need to compile its PTX."""
    needs_jit = device == "cuda" or tile.device.target() == "sm_75"  # The file has none for sm_75.
    monkeypatch.setenv("TILEDSL_JIT", "on" if needs_jit else "off")
    kernels = tile.load_exported(SAMPLES / "export_v1.tiledsl")
    assert list(kernels) == ["axpy", "gemm", "window", "tally"]
    return kernels


def test_exported_defaults_scalars_and_checks(device, exported):
    x, y = whole(2048), whole(2048, seed=1)
    assert_equal(exported["axpy"](tile.partition(poison(2048), (512,)), x), 2 * x)
    z = tile.partition(poison(77), (512,))
    assert_equal(exported["axpy"](z, x[1:78], y[3:80], a=-3), y[3:80] - 3 * x[1:78])
    with pytest.raises(tile.LaunchError, match="x has 5 elements"):
        exported["axpy"](z, x[:5], y[:77])


def test_an_exported_pipeline(device, exported):
    x, y = whole((192, 256), tile.f16), whole((256, 128), tile.f16, seed=1)
    z = exported["gemm"](tile.partition(poison((192, 128), tile.f16), (64, 64)), x, y)
    assert_equal(z, x.astype(float) @ y)


def test_exported_scalars_that_decide_the_variant(device, exported):
    x = whole(50)
    for start in (30, 45):
        z = exported["window"](tile.partition(poison(32), (32,)), x, x, start)
        assert_equal(z, [*2 * x[start:], *[-1] * (start - 18)])


def test_an_exported_grid_pointer_and_print(device, exported, capsys):
    total = np.zeros(1, np.int32)
    exported["tally"][3, 4](total, 7, "step")
    assert total == 84 and capsys.readouterr().out == "step 007 [0, 1, 2]\n"


@pytest.fixture
def hopper(device, monkeypatch):
    if tile.device.target() != "sm_90a":
        pytest.skip("this file's code runs only on Hopper")
    monkeypatch.setenv("TILEDSL_JIT", "off")
    return tile.load_exported(SAMPLES / "export_v1_hopper.tiledsl")


on_hopper = pytest.mark.devices("sim-sm_90a", "cuda")


@on_hopper
@pytest.mark.parametrize("sizes", [(190, 168, 200), (64, 64, 128), (320, 40, 8)])
def test_exported_pairs_of_blocks(hopper, sizes):
    x, y = whole(sizes[:2], tile.f16), whole(sizes[1:], tile.f16, seed=1)
    z = hopper["gemm"](tile.partition(poison(sizes[::2], tile.f16), (64, 128)), x, y)
    assert_equal(z, x.astype(float) @ y)


@on_hopper
@pytest.mark.parametrize("stop", [77, 64, 100, 0])
def test_exported_code_for_slices_takes_whole_arrays_too(hopper, stop):
    x = whole((100, 64), tile.f16)
    x[stop:] = np.nan
    z = hopper["gram"](tile.partition(poison((64, 64)), (64, 64)), x, stop)
    assert_equal(z, x[:stop].T.astype(float) @ x[:stop])
    with pytest.raises(tile.CompileError, match="as TMA can take its rows"):
        hopper["gram"](tile.partition(z, (64, 64)), np.broadcast_to(x[0], x.shape), stop)


@on_hopper
def test_an_exported_tensor_map_rounds(hopper):
    x, y = np.full((64, 64), 1 + 3 * 2**-12, np.float32), np.eye(64, dtype=np.float32)
    z = hopper["rounded_product"](tile.partition(poison((64, 64)), (64, 64)), x, y)
    assert (z == 1 + 2**-10).all()


@on_hopper
def test_an_exported_cluster(hopper):
    x = np.arange(3 * 16402, dtype=np.float32).reshape(3, -1)[:, 1:]
    z = hopper["below_peak"](tile.partition(poison(x.shape), (1, 16401)), x)
    assert_equal(z, x - x[:, -1:])


RACY = SAMPLES / "export_v1_racy.tiledsl"


def test_exported_code_with_a_race_is_compiled_again(device):
    x, y = whole((256, 256), tile.f16), whole((256, 256), tile.f16, seed=1)
    kernel, z = tile.load_exported(RACY)["relu_gemm"], tile.partition(poison(x.shape), (64, 64))
    assert_equal(kernel(z, x, y), np.maximum(x, 0).astype(float) @ y)
    compiled = kernel.compile(z, x, y, target="sm_90a")
    assert "fence.proxy.async" in compiled.ptx and "slots=2" in compiled.scheduled_ir


@on_hopper
def test_exported_code_with_a_race_is_refused_when_it_cannot_be_compiled(hopper):
    kernels, x, z = tile.load_exported(RACY), whole((256, 256), tile.f16), poison((256, 256))
    with pytest.raises(tile.CompileError, match=r"had a race.*Export it with this release"):
        kernels["relu_gemm"](tile.partition(z, (64, 64)), x, x)
    assert np.isnan(z).all()
    # This one has TMA loads, and plain loads of other shared memory. It is sound, so it runs.
    x, y = whole((256, 64), tile.f16), whole((64, 64), tile.f16, seed=1)
    products = (x.astype(float) @ y).reshape(4, -1)
    z = kernels["peaks"](tile.partition(poison(x.shape, tile.f16), (64, 64)), x, y)
    assert_equal(z.reshape(4, -1), products - products.max(axis=1, keepdims=True))


@on_hopper
def test_exported_code_that_ptxas_can_spoil_is_not_run(hopper, monkeypatch):
    kernel = tile.load_exported(SAMPLES / "export_v1_clobbered.tiledsl")["relay"]
    q, k, v = whole((128, 32), tile.bf16), whole((192, 32), tile.f16), whole((192, 64), tile.f16)
    z = tile.partition(poison((128, 64)), (64, 64))
    with pytest.raises(tile.CompileError, match="the wrong registers"):
        kernel(z, q, k, v)
    monkeypatch.setenv("TILEDSL_JIT", "on")
    assert_equal(kernel(z, q, k, v), q.astype(float) @ k.T @ v)


@on_hopper
def test_the_same_kernel_exported_now_needs_no_compiler(hopper, monkeypatch, tmp_path):
    x, z = whole((256, 256), tile.f16), tile.partition(poison((256, 256)), (64, 64))
    with monkeypatch.context() as compiling:
        compiling.setenv("TILEDSL_JIT", "on")
        tile.export(tmp_path / "new", sample_kernels.relu_gemm.compile(z, x, x))
    kernel = tile.load_exported(tmp_path / "new")["relu_gemm"]
    assert_equal(kernel(z, x, x), np.maximum(x, 0).astype(float) @ x)


def halves(rows, columns, pitch=None, start=0):
    return np.zeros((rows, pitch or columns), np.float16)[:, start : start + columns]


def pieces(array, *shape):
    return tile.partition(array, shape)


SQUARE, OUT = halves(128, 128), pieces(halves(128, 128), 64, 64)
LINE, HUGE = np.zeros(4096, np.float32), tile.spec(1 << 32, tile.f32)
BREACHES = {
    "an edge": ("axpy", pieces(LINE[:1000].copy(), 512), LINE[:1000]),
    "an odd address": ("axpy", pieces(LINE[:1024].copy(), 512), LINE[2:1026]),
    "a stride": ("axpy", pieces(LINE[:1024].copy(), 512), LINE[:2048:2]),
    "a reversal": ("axpy", pieces(LINE.copy(), 512), LINE[::-1]),
    "in place": ("axpy", pieces(LINE, 512), LINE),
    "64-bit indices": ("axpy", HUGE.partition((512,)), HUGE),
    "a short depth": ("gemm", OUT, halves(128, 120), halves(120, 128)),
    "an odd pitch": ("gemm", OUT, halves(128, 128, 132), SQUARE),
    "an odd start": ("gemm", OUT, SQUARE, halves(128, 128, 136, 4)),
    "a transposed factor": ("gemm", OUT, SQUARE, SQUARE.T),
    "unequal extents": ("window", pieces(LINE[:32].copy(), 32), LINE[:41], LINE[:43], 21),
}


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("breach", BREACHES)
def test_the_assumptions_in_a_file_keep_their_meaning(exported, monkeypatch, breach):
    monkeypatch.setenv("TILEDSL_JIT", "off")
    name, *arguments = BREACHES[breach]
    with pytest.raises(tile.CompileError, match="no exported variant fits"):
        exported[name].compile(*arguments, target="sm_90a")


@pytest.mark.parametrize(
    ("kind", "cluster", "blocks"),
    [
        ("axes", 1, (5, 3, 1)),
        ("axes", 4, (20, 3, 1)),
        ("flat", 4, (60, 1, 1)),
        ("persistent", 1, (15, 1, 1)),
        ("persistent", 2, (14, 1, 1)),
    ],
)
def test_grids_and_clusters_keep_their_meaning(kind, cluster, blocks):
    program = LaunchInfo("entry", 128, 0, kind, cluster, (), (), (), 0)
    assert program.blocks((3, 5), resident=lambda: 15) == blocks


def test_tuning_records(cpu, tmp_path):
    file = shutil.copy(SAMPLES / "tuning_v1.json", tmp_path)
    tuned = tile.autotune(sample_kernels.gemm, sample_kernels.CANDIDATES, file=file)
    x, y = whole((1000, 1024), tile.f16), whole((1024, 1024), tile.f16, seed=1)
    z, best = poison((1000, 1024), tile.f16), {"z": (64, 128), "BK": 64, "stages": None}
    assert tuned.choice(z, x, y) == best
    assert tuned.options(precise=True).choice(z[:100, 1:], x[:100], y.T[:, 1:]) == best
    assert_equal(tuned(z, x, y), (x.astype(np.float32) @ y.astype(np.float32)).astype(np.float16))


def test_ir_text(device, tmp_path, monkeypatch):
    x, y = whole((70, 100), tile.f16), whole((100, 65), tile.f16, seed=1)
    monkeypatch.chdir(tmp_path)
    np.save("x", x), np.save("y", y)
    assert not main(
        ["run", str(SAMPLES / "gemm_v1.ir"), "f16:70x65", "x.npy", "y.npy", "-o", "z.npz"]
    )
    assert_equal(np.load("z.npz")["z"], x.astype(float) @ y)


@pytest.mark.parametrize("name", ["gemm", "softmax", "copies"])
def test_scheduled_ir_reads_back_whole(name):
    text = (SAMPLES / f"scheduled_{name}_v1.ir").read_text(encoding="utf-8")
    assert str(tile.ir.parse(text)) == text


@on_hopper
def test_exported_sums_that_use_a_workspace(hopper):
    kernel, x = (
        tile.load_exported(SAMPLES / "export_v1_sums.tiledsl")["column_sums"],
        whole((512, 128)),
    )
    assert_equal(kernel[64](poison(128), x), x.sum(axis=0))
