"""Atomics whose old values go unused are combined in the block, or sent in vectors."""

import re

import numpy as np
import pytest
from support import assert_equal, whole

import tiledsl as tile

UFUNCS = {
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "xor": np.bitwise_xor,
}


@tile.entry
def scatters(out: tile.Mut, at: tile.Tensor, values: tile.Tensor, operation: tile.Const[str]):
    i, j, t = (v.partition((512,)).load((tile.block_id(0),)) for v in (at[0], at[1], values))
    getattr(out, f"atomic_{operation}")((i, j), t, t != 3)


@pytest.mark.parametrize("shape", [(7, 9), (1, 30), (40, 30)], ids=["few", "one row", "many"])
@pytest.mark.parametrize(
    ("operation", "dtype"), [*((name, tile.i32) for name in UFUNCS), ("add", tile.f32)]
)
def test_updates_scattered_by_data(device, operation, dtype, shape):
    at = np.random.default_rng(0).integers(-1, np.array(shape)[:, None] + 1, (2, 1200))
    values, out = whole(1200, dtype, limit=9), whole(shape, dtype, 1)
    kept = (values != 3) & (at >= 0).all(axis=0) & (at < np.array(shape)[:, None]).all(axis=0)
    UFUNCS[operation].at(expected := out.copy(), tuple(at[:, kept]), values[kept])
    scatters[3](out, at, values, operation)
    assert_equal(out, expected)
    compiled = scatters[3].compile(out, at, values, operation)
    assert ("tally(" in compiled.scheduled_ir) == (out.size <= 512)


@tile.entry
def counts_in_view(out: tile.Mut, at: tile.Tensor, width: int):
    i, j = (v.partition((1024,)).load((0,)) for v in (at[0], at[1]))
    out.reshape((-1, width)).atomic_add((i, j), 1)


@pytest.mark.parametrize(
    ("shape", "bins"), [((16, 16), 256), ((1, 257), 512), ((128, 8), 1024), ((205, 5), 0)]
)
def test_a_tally_has_a_bin_for_each_element_of_a_view(device, shape, bins):
    at = np.random.default_rng(0).integers(0, np.array(shape)[:, None], (2, 1024))
    at[:, 0], out = np.subtract(shape, 1), np.zeros(shape, np.int32).ravel()
    counts_in_view[2](out, at, shape[1])
    assert_equal(out, 2 * np.bincount(np.ravel_multi_index(at, shape)))
    text = counts_in_view[2].compile(out, at, shape[1]).scheduled_ir
    assert re.findall(r"tally\(.*i32\[(\d+)\]", text) == [str(bins)] * bool(bins)


@pytest.mark.parametrize("dtype", [tile.f32, tile.f64], ids=str)
@pytest.mark.parametrize("operation", ["max", "min"])
def test_extremes_of_floats_need_no_loop(device, operation, dtype):
    """Every pair of these meets, and each element gets two updates."""
    numbers = np.array([0.5, 2, np.inf, np.nan, 1e-40], dtype.numpy)
    numbers = np.concatenate((numbers, -numbers))
    out = np.tile(numbers, (100, 1))
    at = np.tile(np.indices(out.shape).reshape(2, -1), 2)
    values = np.concatenate((numbers[at[0, :1000] % 10], numbers[at[0, :1000] // 10]))
    with np.errstate(invalid="ignore"):
        UFUNCS[operation].at(expected := out.copy(), tuple(at), values)
    scatters[4](out, at, values, operation)
    assert_equal(out, expected)
    assert ".cas" not in scatters[4].compile(out, at, values, operation).ptx


@tile.entry
def column_peaks(out: tile.Mut, x: tile.Tensor):
    t = x.partition((32, 64)).load((tile.block_id(0), 0))
    out.atomic_max((tile.iota(64),), t, t != 4)


@pytest.mark.parametrize("dtype", [tile.f32, tile.i64])
def test_an_axis_that_goes_to_one_element_is_reduced_first(device, dtype):
    x, out = (
        whole((70, 50), dtype) - 3 * (np.arange(50) % 4).astype(dtype.numpy),
        whole(50, dtype, 1),
    )
    expected = np.maximum(out, np.where(x != 4, x, -99).max(axis=0))
    column_peaks[3](out, x)
    assert_equal(out, expected)
    assert "reduce(" in column_peaks[3].compile(out, x).scheduled_ir


@tile.entry
def adds_rows(out: tile.Mut, x: tile.Tensor, rows: tile.Tensor):
    at = rows.partition((16,)).load((tile.block_id(0),))
    out.atomic_add((at[:, None], tile.iota(64)), x.partition((16, 64)).load((tile.block_id(0), 0)))


@pytest.mark.parametrize("width", [64, 50, 33])
@pytest.mark.parametrize("dtype", [tile.f32, tile.f16, tile.bf16, tile.f64])
def test_rows_are_added_in_vectors(device, dtype, width):
    x, out = whole((40, width), dtype), whole((20, width), dtype, 1)
    rows = np.random.default_rng(0).integers(0, 20, 40)
    np.add.at(expected := out.copy(), rows, x)
    adds_rows[3](out, x, rows)
    assert_equal(out, expected)
    ptx = adds_rows[3].compile(out, x, rows, target="sm_90a").ptx
    assert "atom." not in ptx and (
        width != 64 or dtype is tile.f64 or "add.v4" in ptx.replace(".noftz", "")
    )


@tile.entry
def adds_products(z: tile.Mut, x: tile.Tensor, y: tile.Tensor, rows: tile.Const[int]):
    """Each block takes some of the depth, and adds to all the rows."""
    k, j = tile.block_id(0), tile.block_id(1)
    xs, right = x.partition((rows, 32)), y.partition((32, 128)).load((k, j))
    for i in range(xs.count[0]):
        at = (i * rows + tile.iota(rows))[:, None], j * 128 + tile.iota(128)
        z[1].atomic_add(at, xs.load((i, k)) @ right)


def added_products(m, n, k, rows, launches=1):
    x, y, start = whole((m, k), tile.f16, limit=2), whole((k, n), tile.f16, 1, 2), whole((2, m, n))
    z, kernel = tile.device.asarray(start), adds_products[k // 32, tile.cdiv(n, 128)]
    for _ in range(launches):
        kernel(z, x, y, rows)
    start[1] += launches * (x.astype(np.float32) @ y.astype(np.float32))
    assert_equal(z.numpy(), start)
    return kernel.compile(start, x, y, rows, target="sm_90a").ptx


@pytest.mark.parametrize(("m", "rows"), [(128, 64), (256, 128), (100, 64)])
def test_products_are_added_by_tma_unless_an_edge_cuts_them(device, m, rows):
    assert ("cp.reduce.async.bulk" in added_products(m, 128, 64, rows)) == (m % rows == 0)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("rows", [64, 128])
def test_products_are_added_under_load(device, rows):
    assert "cp.reduce.async.bulk" in added_products(1024, 2048, 2048, rows, launches=20)


@tile.entry
def adds_columns(z: tile.Mut, x: tile.Tensor):
    t = x[:64, :64].load()
    z.atomic_add((tile.iota(64),), t @ t)


def test_a_product_is_reduced_before_it_is_added(device):
    x, z = whole((64, 64), tile.f16), np.zeros(64, np.float32)
    adds_columns[2](z, x)
    assert_equal(z, 2 * (x.astype(np.float32) @ x.astype(np.float32)).sum(axis=0))
