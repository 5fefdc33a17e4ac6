"""`breakpoint()`, and what a failed `assert` shows."""

# ruff: noqa: F841 - the debugger reads these variables

import os
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from support import ROOT

import tiledsl as tile
from tiledsl.inspection.ptx import without_line_info

PROGRAM = """\
import numpy as np
import tiledsl as tile

GAIN = 10


def scaled(v):
    w = v * GAIN
    return w + 1


@tile.entry
def kernel(out: tile.Out, x: tile.Tensor):
    t = x.load_like(out)
    breakpoint()
    t = scaled(t)
    for k in range(3):
        t = t + k
    out.store(t)


if __name__ == "__main__":
    x = np.arange(6, dtype=np.int32)
    print("result", kernel(tile.partition(np.zeros_like(x), (4,)), x))
"""
RESULT = "result [ 4 14 24 34 44 54]"


@pytest.fixture
def session(tmp_path):
    """Runs the program under a real pdb. Gives its output, and each place where it stopped."""
    (tmp_path / "k.py").write_text(PROGRAM)

    def run(commands, arguments="k.py", **variables):
        settings = {"PYTHONPATH": str(ROOT), "TILEDSL_DEVICE": "cpu", "PYTHONBREAKPOINT": ""}
        done = subprocess.run(
            [sys.executable, *arguments.split()],
            input=commands.replace("; ", "\n") + "\n",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=tmp_path,
            env=os.environ | settings | {"HOME": str(tmp_path)} | variables,
            timeout=120,
            check=False,
        )
        return done.stdout, " ".join(re.findall(r"> \S+\.py\((\d+)\)", done.stdout))

    return run


def test_pdb_stops_at_the_line_in_each_block(session):
    printed, stops = session("p __block__, t.sum() * GAIN; ll; c; print(t, __block__); c")
    assert stops == "15 15" and "k.py(15)kernel()\n-> breakpoint()" in printed
    assert re.search(r"\(\(0,\), np.int\d+\(60\)\)", printed) and "[4 5 -- --] (1,)" in printed
    assert re.search(r"19\s+out.store\(t\)", printed) and RESULT in printed


def test_pdb_steps(session):
    first = "n; s; n; print('w', w); up; print('t', t); down; r; n; n; p 'k', k; until; c"
    printed, stops = session(f"{first}; n; n; c")
    assert stops == "15 16 8 9 16 9 17 18 18 19 15 16 17"
    assert "w [ 0 10 20 30]" in printed and "t [0 1 2 3]" in printed and "('k', 1)" in printed
    assert RESULT in printed


def test_pdb_sets_breakpoints_with_conditions_and_quits(session):
    printed, stops = session("b 18, k == 2; c; print(t); cl 1; c; q")
    assert stops == "15 18 15" and "[ 2 12 22 32]" in printed and "result [" not in printed


def test_pythonbreakpoint_turns_it_off(session):
    assert session("", PYTHONBREAKPOINT="0") == (f"{RESULT}\n", "")


def test_the_command_stops_too(session):
    printed, stops = session("p t.shape; c", "-m tiledsl run k.py i32:4@4 i32:4")
    assert stops == "15" and "(4,)" in printed and "out = [" in printed


@pytest.fixture
def stops(monkeypatch):
    """The variables at each stop, with the hook's arguments and the kernel's functions."""
    seen = []

    def hook(*args, **kwargs):
        frame, calls = sys._getframe(1), []
        seen.append({**frame.f_locals, "arguments": (args, kwargs), "calls": calls})
        while "__block__" in frame.f_locals:
            calls.insert(0, frame.f_code.co_name)
            frame = frame.f_back

    monkeypatch.setattr(sys, "breakpointhook", hook)
    return seen


def pieces(shape, piece, dtype=np.float32):
    return tile.partition(np.zeros(shape, dtype), piece)


def test_each_kind_of_variable(cpu, stops):
    captured = "outer"

    @tile.entry
    def kernel(
        out: tile.Out, x: tile.Tensor, p: tile.Pointer[tile.f32], n: int, c: tile.Const[str]
    ):
        t, whole = x.load_like(out), x.load_like(out, pad=-1)
        half, total, gone = t.astype(tile.bf16), t.sum(), t[0, 3]
        row, flipped, beyond, tiles, moved = x[1, 1:], x.T, x[n], x.partition((2, 2)), p + 4
        nest, function = [n + 0.5, (n > 0, captured, tile.f16)], lambda: 0
        mixed = 1
        if n > 0:
            mixed = "one"
        out.store(t + 1)
        breakpoint(n, header="here")
        later = 1

    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    kernel(pieces((2, 3), (2, 4)), x, x.flatten(), 5, "c")
    (seen,) = stops
    assert seen["t"].tolist() == seen["half"].tolist() == [[0, 1, 2, None], [3, 4, 5, None]]
    assert seen["half"].dtype == ml_dtypes.bfloat16 and "--" in repr(seen["half"])
    assert type(seen["whole"]) is np.ndarray and seen["whole"][1].tolist() == [3, 4, 5, -1]
    assert repr(seen["total"]) == repr(np.float32(15)) and seen["gone"] is np.ma.masked
    assert seen["out"].tolist() == (seen["t"] + 1).tolist()
    assert seen["row"].tolist() == [4, 5] and seen["flipped"].tolist() == x.T.tolist()
    assert seen["beyond"].tolist() == [None] * 3 and seen["moved"].tolist() == [4, 5]
    assert seen["tiles"].count == (1, 2) and seen["tiles"].view.tolist() == x.tolist()
    assert repr(seen["nest"]) == repr([5.5, (True, "outer", tile.f16)])
    assert (seen["c"], seen["captured"], repr(seen["function"])) == ("c", "outer", "<a function>")
    assert "on one branch" in repr(seen["mixed"]) and "later" not in seen
    assert seen["arguments"] == ((5,), {"header": "here"})
    with pytest.raises(ValueError, match="read-only"):
        seen["whole"][0] = 0


def test_it_stops_when_python_would(cpu, stops):
    def body(x, n):
        def helper(a):
            breakpoint("helper", a, total)
            return a + 1

        total, size = 0, 4
        while size > 1:
            size //= 2
            breakpoint("constant", size)
        for i in range(n):
            x[0] = i
            if i == 1:
                continue
            if i % 2:
                breakpoint("odd", i, x[0] + 0)
            total += helper(i)
            if total > 6:
                break
        [breakpoint("item", j, total) for j in (7, 8)]
        if n > 5:
            return
        breakpoint("end")

    @tile.entry
    def kernel(x: tile.Mut, n: int):
        body(x, n)

    for n in (0, 3, 9):
        body([0], n)
        expected = [stop["arguments"] for stop in stops]
        stops.clear()
        kernel[1](np.zeros(1, np.int32), n)
        assert [stop["arguments"] for stop in stops] == expected
        helpers = [stop for stop in stops if stop["arguments"][0][0] == "helper"]
        assert all(stop["calls"] == ["kernel", "body", "helper"] for stop in helpers)
        assert all(stop["arguments"][0][1:] == (stop["a"], stop["total"]) for stop in helpers)
        stops.clear()


def test_a_view_shows_the_stores_so_far(cpu, stops):
    @tile.entry
    def kernel(x: tile.Mut):
        for i in range(2):
            breakpoint()
            x[i] = 7
        breakpoint()

    kernel[1](np.zeros(2, np.int32))
    assert [stop["x"].tolist() for stop in stops] == [[0, 0], [7, 0], [7, 7]]


def test_views_with_steps_rows_and_choices(cpu, stops):
    @tile.entry
    def kernel(x: tile.Tensor, y: tile.Tensor, n: int):
        _views = x[::-2, None, 1], x[tile.arange(3) * 2][n:], (x if n == 0 else y)[n]
        breakpoint()

    x = np.arange(8).reshape(4, 2)
    kernel[1](x, -x, 1)
    shown = [view.tolist() for view in stops[0]["_views"]]
    assert shown == [[[7], [3]], [[4, 5], [None, None]], [-2, -3]]


def test_lists_sums_and_ragged_pieces(cpu, stops):
    @tile.entry
    def kernel(out: tile.Out, total: tile.Sum, xs: list[tile.Tensor]):
        out.store(out.segment + 1)
        total[:1].add(xs[out.segment][0])
        breakpoint()

    out = tile.partition(np.zeros(3, np.int32), (2,), offsets=np.array([0, 1, 3]))
    kernel(out, np.full(1, 9), [np.array([5]), np.array([6, 7])])
    assert [stop["out"].tolist() for stop in stops] == [[1, None], [2, 2]]
    assert [stop["total"].tolist() for stop in stops] == [[5], [11]]
    assert [each.tolist() for each in stops[0]["xs"]] == [[5], [6, 7]]


def test_a_combining_function_shows_many_pairs_at_once(cpu, stops):
    def add(a, b):
        breakpoint()
        return a + b

    @tile.entry
    def kernel(out: tile.Out):
        out.store(tile.reduce(tile.arange(4), 0, 0, add))

    assert kernel(pieces(1, (1,))) == 6
    assert [stop["b"].tolist() for stop in stops] == [[1, 3], [5]]


def nothing():
    pass


@tile.entry
def lowest(out: tile.Out, x: tile.Tensor, stop: tile.Const[object] = breakpoint):
    t, size, best = x.load_like(out), 1, 500 * x.shape[0]
    unused = tile.exp(t) + x.shape[0] * 3
    while size < 4:
        size *= 2
        stop()
    for k in range(x.shape[0]):
        stop()
        best = tile.minimum(best, tile.full((), k, tile.i8))
    out.store(t + tile.ones(size).sum() + best)


def test_it_changes_no_code():
    arguments = pieces(6, (4,)), np.zeros(6, np.float32)
    stopping, plain = lowest.compile(*arguments), lowest.compile(*arguments, nothing)
    assert stopping.ir == plain.ir == str(tile.ir.parse(stopping.ir))
    assert without_line_info(stopping.ptx) == without_line_info(plain.ptx)


def test_only_the_cpu_device_stops(device, stops):
    assert lowest(pieces(2, (4,)), np.ones(2, np.float32)).tolist() == [5, 5]
    assert len(stops) == (4 if os.environ["TILEDSL_DEVICE"] == "cpu" else 0)


def test_an_exported_kernel_does_not_stop(cpu, stops, tmp_path):
    @tile.entry
    def double(out: tile.Out, x: tile.Tensor):
        breakpoint()
        out.store(2 * x.load_like(out))

    x = np.ones(4, np.float32)
    tile.export(tmp_path / "k.tiledsl", [double.compile(pieces(4, (4,)), x)])
    assert tile.load_exported(tmp_path / "k.tiledsl")["double"](pieces(4, (4,)), x).sum() == 8
    assert not stops


def test_set_trace_says_what_to_write():
    import pdb

    @tile.entry
    def kernel():
        pdb.set_trace()

    with pytest.raises(tile.CompileError, match=r"with breakpoint\(\)"):
        kernel.compile()


@tile.entry
def checked(out: tile.Out, x: tile.Tensor, case: tile.Const[str]):
    t = x.load_like(out)
    if case == "all":
        assert (t < 5).all()
    for i in range(x.shape[0]):
        if case == "compare":
            assert x[i] < 2
        if case == "message":
            assert x[i] < 2, f"{x[i] / 3:.2f} at {i} of {t * 2}"
        if case == "effect":
            assert x[i] < 2, f"{out.store(t)}"
    out.store(0)


@pytest.mark.parametrize(
    ("case", "size", "shown"),
    [
        (
            "all",
            4,
            r"(?s)block \(1,\).* at 1 of 4 .* \[1\], where t\[1\] = 5.0\nt = \[4.0, 5.0, _, _\]",
        ),
        ("all", 64, r"t = \[0.0, 1.0, .*, _, \.\.\., _, "),
        ("compare", 4, r"(?s)it compares 2.0 with 2\n.*\ni = 2$"),
        ("message", 4, r"failed: 0.67 at 2 of \[0.0, 2.0, 4.0, 6.0\]"),
        ("effect", 4, "failed: None"),
    ],
)
def test_a_failed_assert_shows_its_values(cpu, case, size, shown):
    out = np.zeros(6, np.float32)
    with pytest.raises(tile.DeviceError, match=shown):
        checked(tile.partition(out, (size,)), np.arange(6, dtype=np.float32), case)
    assert not out.any()
    assert checked(tile.partition(out + 1, (size,)), out, case).sum() == 0
