"""Views indexed by tiles: gathers, scatters, and views of chosen rows."""

import numpy as np
import pytest
from support import assert_equal, poison, whole

import tiledsl as tile

ROWS = np.array([5, 0, 9, 2, 7, 3], np.int32)
COLUMNS = np.array([3, 1, 0], np.int32)


@tile.entry
def read(
    out: tile.Mut, x: tile.Tensor, r: tile.Tensor, c: tile.Tensor, pick: tile.Const[object], n: int
):
    found = pick(x, r[:6].load(), c[:3].load(), n)
    if isinstance(found, tile.Tensor):
        assert found.shape == out.shape
        found = found.partition((8,) * found.ndim).load((0,) * found.ndim)
    out.partition(found.shape).store((0,) * found.ndim, found)


@tile.entry
def write(x: tile.Mut, r: tile.Tensor, c: tile.Tensor, pick: tile.Const[object], n: int):
    view = pick(x, r[:6].load(), c[:3].load(), n)
    view.partition((8,) * view.ndim).store((0,) * view.ndim, -1)


GATHERS = {
    "outer": lambda x, r, c, n: x[r[:, None], c, n],
    "pairs": lambda x, r, c, n: x[r[:3], c, c],
    "list": lambda x, r, c, n: x[[4, 1], 2, [0, 3]],
    "of rows": lambda x, r, c, n: x[r][c[:, None], c, 1],
}
VIEWS = {
    "rows": lambda x, r, c, n: x[r, :, 1],
    "columns": lambda x, r, c, n: x[n:, c, 0][:5],
    "parted": lambda x, r, c, n: x[n, :, c],
    "adjacent": lambda x, r, c, n: x[:7, n, c],
    "listed": lambda x, r, c, n: x[[3, 1]][:, None, 2],
    "sliced": lambda x, r, c, n: x[r][n:5, 1:, n],
    "stepped": lambda x, r, c, n: x[r][n::2, ::-1, 0].T,
    "backwards": lambda x, r, c, n: x[r][4::-2, 0],
    "one row": lambda x, r, c, n: x[r][n],
    "both axes": lambda x, r, c, n: x[r][:, c][..., 2],
    "rows of rows": lambda x, r, c, n: x[r][n:][c, 0],
}


@pytest.mark.parametrize("name", GATHERS | VIEWS)
def test_indexing_has_numpys_meaning(device, name):
    pick, x = (GATHERS | VIEWS)[name], np.arange(10 * 4 * 4, dtype=np.int32).reshape(10, 4, 4)
    expected = pick(x, ROWS, COLUMNS, 1)
    out = np.zeros_like(expected)
    read[1](out, x, ROWS, COLUMNS, pick, 1)
    assert_equal(out, expected)
    if name in VIEWS:
        written = x.copy()
        write[1](written, ROWS, COLUMNS, pick, 1)
        assert_equal(written, np.where(np.isin(x, expected), -1, x))


def test_rows_outside_the_view_and_missing_indices_are_missing(device):
    @tile.entry
    def move(out: tile.Mut, sums: tile.Mut, x: tile.Tensor, r: tile.Tensor):
        rows = r[:8].load()
        t = x[1:4][rows, :4].load()
        sums[:4], out[1:4][rows, :4] = t.sum(axis=0), t + 100

    x, out, sums = whole((6, 3)), np.zeros((6, 3), np.float32), poison(4)
    move[1](out, sums, x, np.array([2, -1, 3, 0, 2**62, -(2**63)]))
    assert_equal(sums, [*(x[1] + x[3]), np.nan])
    assert_equal(out, np.where(np.isin(np.arange(6), [1, 3])[:, None], x + 100, 0))


def test_assigning_is_a_scatter(device):
    @tile.entry
    def assign(x: tile.Mut, r: tile.Tensor):
        rows = r[:6].load()
        x[rows[:, None], tile.arange(2)] = rows[:, None]
        x[rows, 1] += 10
        x[rows, 2:4] -= tile.arange(2)

    x = whole((10, 4))
    expected = x.copy()
    expected[ROWS, :2] = ROWS[:, None] + [0, 10]
    expected[ROWS, 3] -= 1
    assign[1](x, ROWS)
    assert_equal(x, expected)


@tile.entry
def routed(y: tile.Out, x: tile.Tensor, tokens: tile.Tensor, w: tile.Tensor):
    (BM, BN), (i, j) = y.shape, y.origin
    xs, acc = x[tokens[i : i + BM].load()].partition((BM, 32)), tile.zeros((BM, BN))
    for k in range(xs.count[1]):
        acc = tile.mma(xs.load((0, k)), w[k * 32 : k * 32 + 32, j : j + BN].load(), acc)
    y.store(acc)


def test_chosen_rows_as_a_factor(device):
    x, w = whole((20, 40), tile.f16), whole((40, 16), tile.f16, seed=1)
    tokens = np.random.default_rng(0).integers(0, 20, 24)
    y = routed(tile.partition(poison((24, 16)), (16, 16)), x, tokens, w)
    assert_equal(y, x[tokens].astype(np.float32) @ w.astype(np.float32))


def test_chosen_rows_are_copied_in_vectors():
    x, tokens = tile.spec((512, 512), tile.bf16), tile.spec(512, tile.i32)
    compiled = routed.compile(tile.partition(x, (64, 64)), x, tokens, x)
    copies = [line for line in compiled.scheduled_ir.splitlines() if "produce_gathered(" in line]
    assert copies and all("vector=8" in line for line in copies)


def test_a_partition_of_rows_takes_a_run_time_index(device):
    @tile.entry
    def pages(out: tile.Out, x: tile.Tensor, r: tile.Tensor):
        out.store(x[r[:6].load()].partition((4, 4)).load((tile.block_id(0), 0), pad=-9))

    x = whole((10, 4))
    out = pages(tile.partition(poison((12, 4)), (4, 4)), x, ROWS)
    assert_equal(out, np.pad(x[ROWS], ((0, 6), (0, 0)), constant_values=-9))


def test_a_loop_carries_the_gaps_of_a_window_of_rows(device):
    @tile.entry
    def row_sums(out: tile.Out, x: tile.Tensor, r: tile.Tensor):
        rows, i, total = x[r[:6]], out.origin[0], tile.zeros(4)
        for k in range(0, x.shape[1], 2):
            total += rows[i : i + 4, k : k + 2].sum(axis=1)
        out.store(total.fill(-99))

    x = whole((9, 5))
    out = row_sums(tile.partition(poison(8), (4,)), x, ROWS)
    assert_equal(out, np.append(x.sum(axis=1), -99)[[*ROWS, 9, 9]])
