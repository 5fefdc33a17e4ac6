"""Each example runs as a script, and its kernels are right on random data at ragged sizes."""

import runpy

import numpy as np
import pytest
import support
from support import FLOATS, ROOT, assert_close, assert_equal, example, normal, poison, wide

import tiledsl as tile

SCRIPTS = [*sorted(path.name for path in ROOT.glob("examples/[0-9]*.py")), "core_operations.py"]


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_passes_its_own_check(device, script, capsys):
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("grid", [(2, 2, 1), (3, 1, 5)])
def test_hello_world(device, grid, capsys):
    example("01_hello_world").hello[grid]()
    expected = [f"Hello from block {block} of {grid}" for block in np.ndindex(grid)]
    assert sorted(capsys.readouterr().out.splitlines()) == expected


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("shape", "piece"), [((33, 30), (4, 4)), ((70, 520), (32, 128))])
def test_vector_add(device, shape, piece, dtype):
    x, y = normal(shape, dtype), normal(shape, dtype, seed=1)
    z = example("02_vector_add").add(tile.partition(poison(shape, dtype), piece), x, y)
    assert_equal(z, (wide(x) + wide(y)).astype(dtype.numpy))


@pytest.mark.parametrize(("shape", "piece"), [((5, 7), (2, 2)), ((3, 1001), (2, 256))])
def test_saxpy(device, shape, piece):
    x, y = normal(shape), normal(shape, seed=1)
    expected = -1.7 * wide(x) + y
    assert_close(example("03_saxpy").saxpy(tile.partition(y, piece), -1.7, x), expected, 1e-6)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("sizes", "tiles"), [((37, 29, 21), (16, 16, 8)), ((136, 72, 104), (64, 64, 32))]
)
def test_gemm_accumulates(device, sizes, tiles, dtype):
    m, n, k = sizes
    x, y, z = normal((m, k), dtype), normal((k, n), dtype, 1), normal((m, n), dtype, 2)
    expected = wide(z) + wide(x) @ wide(y)
    assert_close(example("04_gemm").gemm(tile.partition(z, tiles[:2]), x, y, tiles[2]), expected)


@pytest.mark.parametrize(("shape", "piece"), [((5, 7), (2, 8)), ((3, 1000), (2, 1024))])
def test_softmax(device, shape, piece):
    x = normal(shape) - 20
    out = example("05_softmax").softmax(tile.partition(poison(shape), piece), x)
    assert_close(out, support.softmax(x))


@pytest.mark.parametrize(("queries", "keys", "depth"), [(35, 21, 16), (7, 50, 13)])
def test_attention(device, queries, keys, depth):
    q, (k, v) = normal((2, 2, queries, depth)), normal((2, 2, 2, keys, depth), seed=1)
    out = tile.partition(poison((4, queries, depth)), (1, 16, 16))
    out = example("06_attention").attention(out, q, k, v, 0.3, 16)
    assert_close(out, support.attention(q, k, v, 0.3).reshape(out.shape))


@pytest.mark.parametrize(("sizes", "size"), [((13, 10, 7), 4), ((70, 33, 45), 32)])
def test_mlp(device, sizes, size):
    data, w0, w1 = normal(sizes[:2]), normal(sizes[1:], seed=1), normal(sizes[2], seed=2)
    out = example("08_mlp").mlp(*map(tile.device.asarray, (data, w0, w1)), size)
    assert_close(out.numpy(), np.maximum(wide(data) @ w0 @ w1, 0))
