"""Tuples, lists, static values and offsets, through export, tuning and the test helpers."""

import numpy as np
import pytest
from support import assert_equal, poison, whole
from support.parameter_kernels import Line, add_segment, descend, on_line, row_sums, segments_of

import tiledsl as tile
from tiledsl.testing import assert_matches_interpreter

CUTS = np.array([0, 3, 9])


def outs():
    return tuple(tile.partition(poison(9), (4,)) for _ in range(2))


def test_export(compiling, tmp_path, monkeypatch):
    x, sums = whole(9), tile.partition(poison(4), (4,))
    ragged = tile.partition(poison(9), (4,), offsets=CUTS)
    variants = [
        on_line.compile(outs(), x, Line(np.array(1.0), x)),
        descend[1].compile([poison(9)], [x], 1.0),
        add_segment.compile(ragged, x),
        *(row_sums.compile(sums, poison((4, n))) for n in (3, 5)),
    ]
    tile.export(tmp_path / "all.tiledsl", variants)
    monkeypatch.setenv("TILEDSL_JIT", "off")
    loaded = tile.load_exported(tmp_path / "all.tiledsl")

    assert_equal(loaded["on_line"](outs(), x, (np.array(2.0), x, 1))[1], -3 * x)
    params = [np.zeros(9, np.float32), np.zeros(5, np.float32)]
    loaded["descend"][2](params, [x, x[:5]], 1.0)
    assert_equal(np.concatenate(params), -np.concatenate([x, x[:5]]))
    assert_equal(loaded["add_segment"](ragged, x), x + segments_of(CUTS, 9, 0))
    for n in 5, 3:
        assert_equal(loaded["row_sums"](sums, np.ones((4, n), np.float32)), [n] * 4)

    with pytest.raises(tile.LaunchError, match=r"only for other values of tile.static: 3; 5"):
        loaded["row_sums"](sums, poison((4, 4)))
    with pytest.raises(tile.LaunchError, match=r"line.power=2\) was not exported"):
        loaded["on_line"](outs(), x, (np.array(2.0), x, 2))
    with pytest.raises(tile.CompileError, match="`grads` with a stride of 1"):
        loaded["descend"][1](params[:1], [np.ones(18, np.float32)[::2]], 1.0)


def test_tuning_writes_the_callers_arrays_once(compiling):
    params, x = [np.zeros(9, np.float32), np.zeros(200, np.float32)], whole(9)
    tuned = tile.autotune(descend, {"n": [32, 64]})[2]
    for _ in range(2):
        tuned(params, [np.ones_like(p) for p in params], np.array(1.5))
    assert (np.concatenate(params) == -3).all()

    tuned = tile.autotune(add_segment, {"out": [(2,), (4,)]})
    assert_equal(tuned(tile.partition(x, offsets=CUTS), x), whole(9) + segments_of(CUTS, 9, 0))
    with pytest.raises(tile.LaunchError, match=r"pass tile.partition\(array, offsets=offsets\)"):
        tuned(tile.partition(x, (4,), offsets=CUTS), x)


def test_comparing_with_the_interpreter(compiling):
    x, params = whole(9), [np.zeros(9, np.float32)]
    assert_matches_interpreter(descend[1], params, [x], 1.0)
    assert_equal(params[0], -x)
    assert_equal(assert_matches_interpreter(on_line, outs(), x, Line(2, x))[0], 3 * x)
    out = assert_matches_interpreter(add_segment, tile.partition(x, (4,), offsets=CUTS), x)
    assert_equal(out, whole(9) + segments_of(CUTS, 9, 0))
