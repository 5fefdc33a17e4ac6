"""The `tiledsl` command."""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, normal, parameter_kernels
from support import tool_kernels as kernels
from support.blackwell import IS_WIDE

import tiledsl as tile
from tiledsl import cli
from tiledsl.cli import check, check_untried, demo
from tiledsl.inspection.ptx import without_line_info
from tiledsl.runtime import driver

SCALE = "k.py:scale f32:100@64 f32:100"


@pytest.fixture
def tiledsl(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds k.py, and gives what it printed."""
    shutil.copy(kernels.__file__, tmp_path / "k.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])

    def run(line, status=0):
        try:
            code = cli.main(shlex.split(line))
        except SystemExit as exit:
            code = exit.code
        out, err = capsys.readouterr()
        assert code == status, err
        return out + err if status else out

    return run


@pytest.mark.devices("cpu", "cuda")
def test_demo(device, tiledsl):
    printed = tiledsl("demo")
    assert f"`{device}` device" in printed and "tile_ir 1" in printed and "wgmma" in printed
    assert "3 of 3 kernels agree" in printed


def test_demo_fails_on_a_wrong_answer(cpu, tiledsl, monkeypatch):
    monkeypatch.setattr(demo, "softmax", kernels.scale)
    assert "2 of 3 kernels agree" in tiledsl("demo", 1)


@pytest.mark.devices("cuda", "sim-sm_90a")
def test_check(device, tiledsl):
    printed = tiledsl("check")
    rows = re.findall(r"^(\w+) +(\S+) +(\S+) +(\S+) +([\d.]+)x  ok$", printed, re.MULTILINE)
    assert " ".join(row[0] for row in rows) == "add mul sub relu sigmoid exp log softmax layer_norm"
    assert all(
        float(mean) <= float(most) <= float(limit) <= 1e-4 for _, most, mean, limit, _ in rows
    )
    assert "9 of 9 passed" in printed


def test_check_fails_and_says_when_there_is_no_gpu(tiledsl, monkeypatch):
    add = check.cases()["add"]
    wrong = add._replace(reference=lambda a, b: a + b + 2e-4)
    idle = add._replace(launch=lambda a, b, out: None)
    monkeypatch.setattr(check, "cases", lambda: {"add": add, "wrong": wrong, "idle": idle})
    monkeypatch.setattr(driver, "why_no_gpu", lambda: "none is plugged in")
    monkeypatch.delenv("TILEDSL_DEVICE", raising=False)
    printed = tiledsl("check", 1)
    assert "There is no GPU to check: none is plugged in" in printed
    assert printed.count("FAILED") == 2 and "1 of 3 passed on the `sim` device" in printed


def test_info(device, tiledsl):
    printed = tiledsl("info")
    assert re.search(rf"^Device +{device}$", printed, re.MULTILINE)
    assert Path(re.search(r"^ptxas +\d[\d.]+, at (.*)", printed, re.MULTILINE)[1]).is_file()
    assert Path(re.search(r"^libdevice +(.*)", printed, re.MULTILINE)[1]).is_file()
    assert ("GPU  " if driver.why_no_gpu() else "cuda:0") in printed


def test_cache(tiledsl, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEDSL_CACHE", str(tmp_path / "cache"))
    assert "scale compiles for sm_86" in tiledsl(f"compile {SCALE} --target sm_86")
    assert re.search(r"Entries +[1-9]", tiledsl("cache"))
    assert "Removed" in tiledsl("cache clear")
    assert re.search(r"Entries +0", tiledsl("cache"))


@pytest.mark.parametrize("stage", ["source", "ir", "scheduled_ir", "ptx"])
def test_show_prints_the_stage_and_nothing_else(tiledsl, stage):
    x = tile.spec((8, 100), tile.bf16)
    variant = kernels.scale.options(num_warps=2).compile(x.partition((2, 64)), x, target="sm_80")
    printed = tiledsl(
        f"show k.py:scale --target sm_80 bf16:8x100@2x64 --stage {stage} x=bf16:8x100"
        " --option num_warps=2"
    )
    assert without_line_info(printed) == without_line_info(getattr(variant, stage))


def test_show_a_gradient(tiledsl):
    assert "The gradient of scale by x" in tiledsl(f"show {SCALE} --gradient x")
    printed = tiledsl(f"show {SCALE} --gradient x --stage ptx --target sm_80")
    assert re.findall(r"\.entry (\w+)", printed) == ["scale", "scale_backward"]


def test_show_finds_kernels_in_modules_and_packages(tiledsl):
    assert "Occupancy" in tiledsl("show tiledsl.kernels.elementwise:add f32:8@8 f32:8 f32:8")
    Path("mine").mkdir()
    Path("mine/__init__.py").write_text("print('noise')")
    shutil.copy("k.py", "mine/all.py")
    Path("mine/one.py").write_text("from .all import scale")
    assert tiledsl("show mine/one.py f32:8@8 f32:8 --stage ir").startswith("tile_ir")


def test_files_are_written(tiledsl):
    tiledsl(f"compile {SCALE} -o a.ptx -o a.cubin -o a.ir -o a.ll")
    assert Path("a.cubin").read_bytes().startswith(b"\x7fELF")
    for name, stage in [("a.ptx", "ptx"), ("a.ir", "ir"), ("a.ll", "llvm")]:
        assert Path(name).read_text() == tiledsl(f"show {SCALE} --stage {stage}")
    tiledsl(f"show {SCALE} --html a.html")
    assert Path("a.html").read_text(encoding="utf-8") == tiledsl(f"show {SCALE} --html")


def test_a_tuned_kernel_is_exported(cpu, tiledsl):
    Path("t.py").write_text("import k, tiledsl\nt = tiledsl.autotune(k.scale, {'out': [(8,)]})")
    tiledsl("compile t.py f32:100@64 f32:100 -o a.tiledsl")
    loaded, x = tile.load_exported("a.tiledsl")["scale"], normal(100)
    assert np.array_equal(loaded(tile.partition(np.empty_like(x), (64,)), x), 2 * x)


def test_edited_ir_runs(device, tiledsl):
    np.save("x.npy", x := normal(100))
    text = tiledsl(f"show {SCALE} --stage ir")
    Path("k.ir").write_text(text.replace("%scaled = mul(", "%scaled = sub("))
    tiledsl("run k.py:scale f32:100@64 x.npy 3 -o before.npz")
    tiledsl("run k.ir f32:100 x.npy factor=3 -o after.npz")
    assert np.array_equal(np.load("before.npz")["out"], x * 3)
    assert np.array_equal(np.load("after.npz")["out"], x - 3)


def test_ir_compiles_as_its_source_does(tiledsl):
    arrays = "bf16:512x512 bf16:512x512"
    tiledsl(f"compile k.py:gemm bf16:512x512@128x128 {arrays} -o k.ir -o python.ptx")
    tiledsl(f"compile k.ir bf16:512x512 {arrays} -o ir.ptx")
    python, ir = (without_line_info(Path(n).read_text()) for n in ("python.ptx", "ir.ptx"))
    assert python == ir
    assert re.search(
        r"k\.ir:\d+  %left = load.*\n.*TMA", tiledsl(f"show k.ir bf16:512x512 {arrays}")
    )
    assert "<title>gemm" in tiledsl(f"show k.ir bf16:512x512 {arrays} --html")


def test_run_with_a_grid_a_pointer_and_narrow_floats(cpu, tiledsl):
    np.save("zeros.npy", np.zeros(3, np.float32))
    np.save("keys.npy", np.array([2, 0, 2]))
    for name, arguments, printed in [
        ("count", "zeros.npy keys.npy", "totals = [1. 0. 2.]\n"),
        ("fill", "zeros.npy 2", "pointer = [1. 1. 0.]\n"),
    ]:
        tiledsl(f"compile k.py:{name} {arguments} --grid 1 -o k.ir")
        assert tiledsl(f"run k.py:{name} {arguments} --grid 1") == printed
        assert tiledsl(f"run k.ir {arguments} --grid 1") == printed
    assert not np.load("zeros.npy").any()
    tiledsl("run k.py:scale bf16:3@4 keys.npy 0.5 -o out.npz", 0)
    assert np.load("out.npz")["out"].tolist() == [1, 0, 1]


FILES = {
    "syntax.py": "import tiledsl\ndef (\n",
    "raises.py": "import json\njson.loads('')\n",
    "exits.py": "raise SystemExit(0)\n",
    "wrong.py": "import tiledsl as tile\n@tile.entry\ndef k():\n    unknown\n",
    "empty.py": "",
    "empty.npy": "",
    "damaged.ir": 'tile_ir 1\nkernel "k"() {\n  blocks(%a)\n}\n',
    "far.ir": 'tile_ir 1\nkernel "k"(%a: array<f32, 1>) {\n  blocks()\n'
    "  store(%a, i64 9, i32 1, f32 0.0, axes=())\n}\n",
    "scheduled.ir": 'tile_ir 1\nkernel "k"(warps=1) {\n  blocks()\n}\n',
}


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("shew", 2, "invalid choice"),
        ("show none.py:k", 2, "there is no file none.py"),
        ("show none.ir", 2, "there is no file none.ir"),
        ("show no.such:k", 2, "there is no file or module no.such"),
        ("show k.py", 2, "has several kernels; write k.py:NAME, with one of scale, gemm"),
        ("show k.py:row_sums", 2, "has no kernel `row_sums`"),
        ("show empty.py", 2, "no function marked @tile.entry"),
        ("show k.py:scale", 2, "`scale` takes out, x, factor"),
        ("show k.py:scale f32:8 f32:8", 2, "`out` is a tile.Out, so give its pieces"),
        ("show k.py:scale float32:8@8", 2, "`float32` is not a dtype"),
        ("show k.py:scale f32:8,8", 2, "`8,8` is not a shape"),
        ("show k.py:scale f32[8]", 2, "write an array as f32:64x128"),
        ("show k.py:scale x=1 x=2", 2, "`x` is given twice"),
        ("show k.py:scale f32:8@8 empty.npy", 2, "empty.npy is not a saved NumPy array"),
        ("show k.py:scale f32:8@8 none.npy", 1, "none.npy: No such file"),
        ("show k.py:scale f32:8@8 f32:9", 1, "`x`"),
        (f"show {SCALE} --option warps=2", 2, "unknown option `warps`"),
        ("show tiledsl.kernels:matmul", 2, "`matmul` is not marked @tile.entry"),
        (f"show {SCALE} --option precise", 2, "NAME=VALUE"),
        (f"show {SCALE} --html k.py", 2, "takes the name of a .html file"),
        (f"compile {SCALE} -o k.py", 2, "must end in one of"),
        (f"compile {SCALE} -o no/a.ptx", 1, "no/a.ptx: No such file"),
        (f"run k.py:scale f32:{10**17}x{10**17}@1x1", 2, "too large"),
        ("show syntax.py", 1, "syntax.py:2: SyntaxError"),
        ("show raises.py", 1, "raises.py:2: importing it raised JSONDecodeError"),
        ("show exits.py", 1, "exits.py:1: importing it raised SystemExit"),
        ("show wrong.py", 1, "wrong.py:4: `unknown` is not defined"),
        ("show damaged.ir", 1, "damaged.ir:3: %a is not defined"),
        ("show scheduled.ir", 2, "is scheduled IR"),
        (f"show {SCALE} --gradient x,z", 1, "`z`"),
        (f"show {SCALE} --gradient x --html", 2, "--gradient takes"),
        ("show far.ir", 2, "`k` takes a"),
        ("show far.ir f16:4", 1, "`a` must be an array of f32, of rank 1"),
        ("show far.ir f32:4@4", 1, "takes no @piece"),
        ("compile far.ir f32:4 -o far.ir", 2, "is the input"),
        ("compile far.ir f32:4 -o a.tiledsl", 1, "export"),
        ("run far.ir f32:4", 1, "store reaches outside its array"),
        ("check --rows 0", 2, "--rows must be"),
    ],
)
def test_a_mistake_gets_a_message_and_loses_nothing(cpu, tiledsl, line, status, message):
    for name, text in FILES.items():
        Path(name).write_text(text)
    assert message in tiledsl(line, status)
    assert Path("far.ir").read_text() == FILES["far.ir"]
    assert Path("k.py").read_bytes() == Path(kernels.__file__).read_bytes()


@pytest.mark.parametrize("command", ["show", "compile", "run"])
def test_the_examples_in_the_help_work(cpu, tiledsl, command):
    shutil.copy(ROOT / "examples/02_vector_add.py", "add.py")
    np.save("x.npy", normal(4096))
    np.save("y.npy", normal(4096))
    tiledsl("compile add.py f32:4096@512 f32:4096 f32:4096 -o add.ir")
    examples = re.findall(
        rf"tiledsl ({command} [^>\n]*)", tiledsl(f"{command} --help").split("examples:")[1]
    )
    assert len(examples) >= 2
    for line in examples:
        assert tiledsl(line)


@pytest.mark.parametrize(("stage", "setting"), [("ptx", ""), ("explain", ""), ("ir", "1")])
def test_a_terminal_gets_colour_unless_it_says_no(tiledsl, monkeypatch, stage, setting):
    plain = tiledsl(f"show {SCALE} --stage {stage}")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("NO_COLOR", setting)
    monkeypatch.setenv("TERM", "xterm")
    coloured = tiledsl(f"show {SCALE} --stage {stage}")
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == plain
    assert (coloured == plain) == bool(setting)


def test_a_pipe_gets_utf8_in_any_locale(tiledsl, monkeypatch):
    shutil.copy("k.py", "K2.PY")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    tiledsl("show K2.PY:scale f32:8@8 f32:8 --stage source")
    assert "é".encode() in sys.stdout.buffer.getvalue()


def test_a_closed_pipe_ends_it_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "tiledsl", "info"]
    done = subprocess.run(command, cwd=ROOT, stdout=writer, stderr=subprocess.PIPE, timeout=300)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_lists_tuples_and_offsets_as_arguments(cpu, tiledsl):
    shutil.copy(parameter_kernels.__file__, "p.py")
    np.save("ones.npy", np.ones(1, np.float32))
    assert "outs.1 = [-2.5]" in tiledsl("run p.py:on_line (f32:1@1,f32:1@1) ones.npy (2.5,None,1)")
    printed = tiledsl("run p.py:add_segment f32:3@2@[0,1,3] ones.npy")
    assert printed == "out = [1. 2. 2.]\n"
    call = "[f32:2,f32:3] [f32:2,f32:3] 0.5"
    printed = tiledsl(f"run p.py:descend {call} --grid 2")
    tiledsl(f"compile p.py:descend {call} --grid 2 -o p.ir")
    assert "params[1] = " in printed and tiledsl(f"run p.ir {call} --grid 2") == printed


@pytest.mark.skipif(not IS_WIDE, reason="needs TILEDSL_BLACKWELL=all")
@pytest.mark.parametrize("target", ["sm_100a", "sm_120a"])
def test_check_tries_the_products_of_an_untried_target(tiledsl, monkeypatch, target):
    monkeypatch.setenv("TILEDSL_DEVICE", "sim")
    monkeypatch.setenv("TILEDSL_TARGET", target)
    assert f"11 of 11 passed with TILEDSL_TARGET={target}" in tiledsl("check")


def test_check_stops_untried_code_that_hangs(tiledsl, monkeypatch):
    monkeypatch.setenv("TILEDSL_DEVICE", "sim")
    monkeypatch.setenv("TILEDSL_TARGET", "sm_100a")
    monkeypatch.setattr(check, "cases", dict)
    monkeypatch.setattr(check_untried, "PATIENCE", 0.01)
    assert tiledsl("check", 1).count("FAILED: stopped after") == len(check_untried.CASES)
