"""Source, IR and PTX, one file each in snapshots/. `make snapshots` rewrites them."""

import shutil

import pytest
from support import ROOT, run_python
from support.catalogue import CASES, compiled, digest

NAMES = [name for name in CASES if name != "gemm_ragged"]
PIPELINED = ["gemm", "attention"]


@pytest.mark.parametrize("name", NAMES)
def test_source_ir_and_ptx(name, stored):
    for stage in ("source", "ir", "ptx"):
        assert compiled(name) == stored(name, stage)


@pytest.mark.parametrize("name", PIPELINED)
@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_schedule(name, target, stored):
    assert compiled(name, target).scheduled_ir == stored(f"{name}.{target}", "ir")


def test_ptx_without_wgmma(stored):
    assert compiled("gemm", "sm_80") == stored("gemm.sm_80", "ptx")


def test_every_file_belongs_to_a_kernel():
    assert {path.name.split(".")[0] for path in (ROOT / "snapshots").glob("*.*")} == set(NAMES)


def test_no_stage_depends_on_the_path_or_the_hash_seed(tmp_path):
    for folder in ("tiledsl", "kernels", "examples", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / "moved é" / folder)
    script = (
        "import sys; sys.path[:0] = ['.', 'tests', 'examples']; import support.catalogue as t;"
        " assert 'moved' in t.CASES['add'][0].__wrapped__.__code__.co_filename; print(t.digest())"
    )
    done = run_python("-c", script, cwd=tmp_path / "moved é", PYTHONHASHSEED="4242")
    assert done.stdout.strip() == digest(), done.stderr
