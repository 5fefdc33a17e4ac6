"""Kernels with a `tile.Sum` are exported, tuned, and run from the command line."""

import numpy as np
import pytest
from support import assert_equal, poison, whole
from support.sums import anew, column_sums, limit_blocks

import tiledsl as tile
from tiledsl import cli
from tiledsl.testing import assert_matches_interpreter

SPECS = tile.spec(21, tile.f32), tile.spec((37, 21), tile.f32)


def exported(path, *variants):
    tile.export(path / "sums.tiledsl", variants)
    (kernel,) = tile.load_exported(path / "sums.tiledsl").values()
    return kernel


def test_an_export_serves_other_sizes_with_no_compiler(compiling, tmp_path, monkeypatch):
    kernel = exported(tmp_path, column_sums[5, 2].compile(*SPECS))
    monkeypatch.setenv("TILEDSL_JIT", "off")
    # The same sizes; whole tiles and more copies; too few blocks to cover the sum; and none.
    for shape, grid in [
        ((37, 21), (5, 2)),
        ((160, 16), (20, 1)),
        ((9, 40), (2, 1)),
        ((0, 5), (0, 1)),
    ]:
        x = whole(shape)
        expected = x.sum(axis=0) * (np.arange(shape[1]) < 16 * grid[1])
        assert_equal(kernel[grid](poison(shape[1]), x), expected)


def test_an_export_that_cannot_serve_says_so_or_compiles(compiling, tmp_path, monkeypatch):
    one_copy = column_sums[1, 2].compile(SPECS[0], tile.spec((5, 21), tile.f32))
    kernel, x, total = exported(tmp_path, one_copy), whole((37, 21)), poison(21)
    monkeypatch.setenv("TILEDSL_JIT", "off")
    with pytest.raises(tile.CompileError, match="fewer blocks that add to one place"):
        kernel[5, 2](total, x)
    assert np.isnan(total).all()
    monkeypatch.setenv("TILEDSL_JIT", "on")
    assert_equal(kernel[5, 2](total, x), x.sum(axis=0))


def test_an_export_keeps_its_loops_when_the_compiler_would_have_none(compiling, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        limit_blocks(patch, 4)
        kernel = exported(tmp_path, anew(column_sums)[5, 2].compile(*SPECS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEDSL_JIT", "off")
        x = whole((37, 21))
        assert_equal(kernel[5, 2](poison(21), x), x.sum(axis=0))


def test_unordered_code_is_not_given_to_a_caller_who_wants_order(compiling, tmp_path, monkeypatch):
    @tile.entry(ordered=False)
    def twice(total: tile.Sum):
        total[0:4].add(1)
        total[2:6].add(1)

    kernel = exported(tmp_path, twice[2].compile(tile.spec(7, tile.f32)))
    monkeypatch.setenv("TILEDSL_JIT", "off")
    assert kernel[2](poison(7)).tolist() == [2, 2, 4, 4, 2, 2, 0]
    with pytest.raises(tile.CompileError, match="ordered=False"):
        kernel[2].options(ordered=True)(poison(7))


def test_it_is_tuned(compiling):
    tuned = tile.autotune(column_sums, {"piece": [(8, 16), (16, 32)], "ordered": [True, False]})
    kernel = tuned[lambda choice: [tile.cdiv(*pair) for pair in zip((37, 21), choice["piece"])]]
    x = whole((37, 21))
    assert_equal(kernel(poison(21), x), x.sum(axis=0))


def test_it_is_compared_with_the_interpreter(compiling):
    x = whole((37, 21))
    assert_equal(assert_matches_interpreter(column_sums[5, 2], poison(21), x), x.sum(axis=0))


def test_the_command_runs_it_from_python_and_from_ir(compiling, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", x := whole((37, 21)))
    arguments, python = ["f32:21", "x.npy", "--grid", "5x2"], "support.sums:column_sums"
    assert cli.main(["compile", python, *arguments, "-o", "sums.ir"]) == 0
    for kernel in (python, "sums.ir"):
        assert cli.main(["run", kernel, *arguments, "-o", "out.npz"]) == 0
        assert_equal(np.load("out.npz")["total"], x.sum(axis=0))
