"""Steps, choices, chosen rows and addresses, through everything that can run a kernel."""

import numpy as np
import pytest
from support import assert_equal, poison, whole

import tiledsl as tile
from tiledsl import cli
from tiledsl.codegen.targets import TARGETS
from tiledsl.testing import assert_matches_interpreter


@tile.entry
def mix(out: tile.Out, a: tile.Tensor, b: tile.Tensor, rows: tile.Tensor):
    i, (height, width) = out.origin[0], out.shape
    source = a[::2] if i == 0 else b.reshape(-1, width)
    out[...] = source[rows[i : i + height], :width] + a[0, -1 : width - 1].load(pad=0)


@tile.entry
def count(table: tile.Tensor, size: tile.Const[int] = 4):
    tile.view(table[0], (8,), dtype=tile.i32)[:size].atomic_add(1)


A, B, ROWS = whole((8, 4)), whole((2, 8), seed=1), np.array([3, 1, 0, 2])
EXPECTED = np.array([*A[::2][ROWS[:2]], *B.reshape(4, 4)[ROWS[2:]]]) + np.append(0, A[0, :3])


def out():
    return tile.partition(poison((4, 4)), (2, 4))


def test_export(compiling, tmp_path, monkeypatch):
    table = np.array([(counts := tile.device.zeros(8, tile.i32)).ptr])
    tile.export(
        path := tmp_path / "k.tiledsl", [mix.compile(out(), A, B, ROWS), count[1].compile(table)]
    )
    monkeypatch.setenv("TILEDSL_JIT", "off")
    loaded = tile.load_exported(path)
    assert_equal(loaded["mix"](out(), A, B, ROWS), EXPECTED)
    loaded["count"][3](table)
    assert counts.numpy().tolist() == [3] * 4 + [0] * 4
    with pytest.raises(tile.LaunchError, match="strides of `b` do not allow"):
        loaded["mix"](out(), A, B.T, ROWS)


def test_tuning_never_writes_through_an_address(compiling, capsys):
    table = np.array([(counts := tile.device.zeros(8, tile.i32)).ptr])
    tile.autotune(count, {"size": [8, 16]})[1](table)
    assert (counts.numpy() == 1).all()
    assert_equal(tile.autotune(mix, {"num_warps": [1, 2]})(out(), A, B, ROWS), EXPECTED)


def test_lazy_work_streams_and_graphs(compiling):
    a, b, rows = map(tile.device.asarray, (A, B, ROWS))
    y = tile.device.zeros((4, 4)).partition((2, 4))
    assert_equal(mix.lazy(y, a, b, rows).sync().numpy(), EXPECTED)
    graph = mix.lazy(y, a, b, rows).graph()
    rows[...] = 0
    graph.launch()
    assert_equal(y.array.numpy(), mix(out(), A, B, 0 * ROWS))
    assert_equal(assert_matches_interpreter(mix, out(), A, B, ROWS), EXPECTED)


def test_as_a_pytorch_operator():
    torch = pytest.importorskip("torch")
    y, operator = torch.empty(4, 4), tile.torch_op(mix, "tests::mix_views")
    operator(tile.partition(y, (2, 4)), *map(torch.from_numpy, (A, B, ROWS)))
    assert_equal(y.numpy(), EXPECTED)


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_runs_them(monkeypatch, target):
    monkeypatch.setenv("TILEDSL_DEVICE", "sim")
    monkeypatch.setenv("TILEDSL_TARGET", target)
    assert_equal(mix(out(), A, B, ROWS), EXPECTED)


def test_the_command_line_runs_its_ir(cpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mix.ir").write_text(mix.compile(out(), A, B, ROWS).ir)
    for name, array in {"a": A, "b": B, "rows": ROWS}.items():
        np.save(tmp_path / f"{name}.npy", array)
    assert (
        cli.main(["run", "mix.ir", "f32:4x4", "a.npy", "b.npy", "rows.npy", "-o", "out.npz"]) == 0
    )
    assert_equal(np.load(tmp_path / "out.npz")["out"], EXPECTED)
