"""`tiledsl.testing`, as a user's project meets it."""

import re
import shutil
import time

import numpy as np
import pytest
from support import normal, poison, run_python
from support import tool_kernels as kernels

import tiledsl as tile
from tiledsl.testing import assert_matches_interpreter, seconds_per_call

TESTS = """
import pytest
import tiledsl as tile
from tiledsl.testing.snapshots import IRSnapshot, PTXSnapshot, ScheduledIRSnapshot, SourceSnapshot

@tile.entry(line_info=True)
def wave(x: tile.Out):
    x.store(tile.tan(x.load()) * 2)

def test_code(snapshot):
    compiled = wave.compile(tile.spec(32, tile.f32).partition((32,)))
    for stage in (SourceSnapshot, IRSnapshot, ScheduledIRSnapshot, PTXSnapshot):
        assert compiled == snapshot(extension_class=stage)

@pytest.mark.devices("cpu", "sim-sm_80")
def test_some(device):
    assert tile.device.name() == device
"""


def test_a_project_of_a_users(tmp_path):
    def run(folder, *words):
        plain = {"TILEDSL_DEVICE": "", "TILEDSL_TARGET": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return run_python("-m", "pytest", "-p", "syrupy", "-v", *words, cwd=folder, **plain).stdout

    first, moved = tmp_path / "first", tmp_path / "moved"
    first.mkdir()
    (first / "conftest.py").write_text('pytest_plugins = ["tiledsl.testing.plugin"]')
    (first / "test_mine.py").write_text(TESTS)
    passed = re.findall(r"::(\S+) PASSED", run(first, "--snapshot-update"))
    assert passed == ["test_code", "test_some[cpu]", "test_some[sim-sm_80]"]
    files = sorted((first / "__snapshots__/test_mine").iterdir())
    assert sorted(path.suffix for path in files) == [".ir", ".ir", ".ptx", ".source"]
    assert "libdevice_tanf" in next(path for path in files if path.suffix == ".ptx").read_text()

    shutil.copytree(first, moved, ignore=shutil.ignore_patterns("__pycache__"))
    (moved / "test_mine.py").write_text(f"\n\n{TESTS}")
    assert "4 snapshots passed" in run(moved)
    (moved / "test_mine.py").write_text(TESTS.replace("* 2", "* 3"))
    assert re.search(r"\+ +x.store\(tile.tan\(x.load\(\)\) \* 3\)", run(moved))


@pytest.mark.parametrize("dtype", [tile.f32, tile.bf16])
def test_a_right_kernel_matches_the_interpreter(device, dtype):
    x, y, z = normal((70, 90), dtype), normal((90, 40), dtype, 1), poison((70, 40), dtype)
    assert assert_matches_interpreter(kernels.gemm, tile.partition(z, (64, 32)), x, y=y, BK=32) is z
    assert np.isfinite(z).all()


def test_arrays_of_each_kind_and_work_in_place(device):
    x = tile.device.arange(50, tile.f32)
    assert_matches_interpreter(kernels.scale, x.partition((32,)), x, 3.0)
    assert x.numpy().tolist() == list(range(0, 150, 3))
    totals = np.ones(3, np.int32)
    assert_matches_interpreter(kernels.count[1], totals, np.array([2, 0, 2]))
    assert totals.tolist() == [2, 1, 3]


@pytest.mark.devices("cpu", "cuda")
def test_pytorch_tensors(device):
    x = pytest.importorskip("torch").randn(9, 7).bfloat16().to(device).T
    out = assert_matches_interpreter(kernels.scale, tile.partition(x.new_zeros(7, 9), (4, 4)), x)
    assert out.equal(2 * x)


@pytest.mark.parametrize(("dtype", "fault"), [(tile.f32, 1e-3), (tile.f32, np.nan), (tile.i32, 1)])
def test_a_difference_is_found(cpu, monkeypatch, dtype, fault):
    def faulty(kernel, *args, launch=tile.Kernel.__call__):
        launch(kernel, *args)
        totals[2] += fault if tile.device.name() == "sim" else 0

    totals, keys = np.ones(4, dtype.numpy), np.array([2, 0])
    monkeypatch.setattr(tile.Kernel, "__call__", faulty)
    with pytest.raises(AssertionError, match=r"`totals` differs .* 1 of 4 .* at \(2,\)"):
        assert_matches_interpreter(kernels.count[1], totals, keys)
    if fault == 1e-3:
        assert_matches_interpreter(kernels.count[1], totals, keys, atol=1e-2)


def test_timing_leaves_out_the_first_call(cpu):
    delays = [0.2]
    seconds = seconds_per_call(lambda: time.sleep(delays.pop() if delays else 0.002), duration=0.01)
    assert 0.002 <= seconds < 0.2


def test_timing_waits_for_the_gpu(gpu):
    x, out = tile.device.empty(1 << 26), tile.device.empty(1 << 26)
    seconds = seconds_per_call(lambda: kernels.scale(out.partition((1024,)), x), duration=0.02)
    assert seconds > (8 << 26) / 20e12  # No GPU moves 20 TB a second.
