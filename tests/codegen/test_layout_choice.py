"""Layouts are chosen so that few elements move between threads."""

import numpy as np
import pytest
from support import assert_equal, poison, whole

import tiledsl as tile


def moves(kernel, *arguments):
    """Whether it shuffles, and whether it uses shared memory."""
    ptx = kernel.compile(*arguments).ptx
    return "shfl" in ptx, ".shared" in ptx.replace(".extern .shared", "")


@tile.entry
def weighs_channels(out: tile.Out, x: tile.Tensor, channels: tile.Const[int]):
    t = x.partition((out.shape[0], channels)).load((tile.block_id(0), 0)).astype(tile.i32)
    out.store(tile.sum(t * (1 + tile.iota(channels, tile.i32)), axis=1))


@tile.entry
def reverses_channels(out: tile.Out, x: tile.Tensor):
    t = x.load_like(out)
    out.store(tile.sum(t, axis=1, keepdims=True).astype(t.dtype) - t)


@pytest.mark.parametrize("rows", [2048, 1501])
@pytest.mark.parametrize(("dtype", "channels"), [(tile.u8, 3), (tile.i16, 5), (tile.i32, 3)])
def test_short_dense_rows(device, dtype, channels, rows):
    x = whole((rows, channels), dtype)
    arguments = tile.partition(poison(rows, tile.i32), (1024,)), x, channels
    assert_equal(weighs_channels(*arguments), x @ np.arange(1, channels + 1))
    out = reverses_channels(tile.partition(poison(x.shape, dtype), (1024, channels)), x)
    assert_equal(out, x.sum(axis=1, keepdims=True).astype(x.dtype) - x)


def test_a_short_last_axis_stays_in_a_thread_and_loads_in_vectors():
    arguments = tile.spec(4096, tile.i32).partition((2048,)), tile.spec((4096, 3), tile.u8), 3
    assert moves(weighs_channels, *arguments) == (False, False)
    assert "ld.global.nc.b8" not in weighs_channels.compile(*arguments).ptx


def test_rows_that_are_not_dense_are_not_read_as_if_they_were(device):
    x = whole((1024, 4), tile.u8)[:, :3]
    out = weighs_channels(tile.partition(poison(1024, tile.i32), (1024,)), x, 3)
    assert_equal(out, x @ np.arange(1, 4))


@tile.entry
def swaps_halves(out: tile.Out, x: tile.Tensor):
    t = x.load_like(out)
    out.store(tile.cat((-t[:, 64:], t[:, :64]), axis=1))


def test_halves_of_rows_stay_in_their_threads(device):
    x = whole((64, 128), tile.bf16)
    arguments = tile.partition(poison(x.shape, tile.bf16), (32, 128)), x
    assert_equal(swaps_halves(*arguments), np.concatenate([-x[:, 64:], x[:, :64]], axis=1))
    assert moves(swaps_halves, *arguments) == (False, False)


@tile.entry
def attends_once(z: tile.Out, q: tile.Tensor, keys: tile.Tensor):
    row, tiles = q.load_like(z), keys.partition((16, 16))
    top, acc = tile.zeros((1, 1)), tile.zeros((1, 16))
    for j in range(tiles.count[0]):
        s = tile.where(tile.iota(16) <= j, row @ tiles.load((j, 0)), 0)
        top = tile.maximum(top, s.max(axis=1, keepdims=True))
        acc += s - top
    z.store(acc)


def test_the_padding_of_a_single_row_is_given_no_values(device):
    q, keys, kernel = whole((1, 16), tile.f16), whole((48, 16), tile.f16), attends_once
    arguments = tile.partition(poison((1, 16)), (1, 16)), q, keys
    scores = np.tril(q[0].astype(float) @ keys.reshape(3, 16, 16))
    tops = np.maximum.accumulate(scores.max(axis=1, initial=0))
    assert_equal(kernel.options(num_warps=1)(*arguments), [scores.sum(axis=0) - tops.sum()])
    assert "in every trip" not in kernel.options(num_warps=1).compile(*arguments).explain()


@tile.entry
def scatters_a_product(z: tile.Mut, x: tile.Tensor, rows: tile.Tensor):
    t = x.partition((64, 64)).load((0, 0))
    z[rows.partition((64,)).load((0,))[:, None], tile.iota(64)] = t @ t


def test_indices_and_masks_are_made_again_and_not_moved():
    z, rows = tile.spec((100, 64), tile.f16), tile.spec(64, tile.i64)
    text = scatters_a_product[1].compile(z, tile.spec((64, 64), tile.f16), rows).scheduled_ir
    assert [line.split(" : ")[1][:3] for line in text.splitlines() if "relayout(" in line] == [
        "f16"
    ]


@tile.entry
def median_of_nine(out: tile.Out, x: tile.Tensor):
    (i, j), (H, W) = out.origin, out.shape
    h = x[i : i + H + 2, j : j + W + 2].load(pad=0)
    taps = [h[a : a + H, b : b + W] for a in range(3) for b in range(3)]
    out.store(tile.sort(tile.stack(taps), axis=0)[4])


def test_a_short_stack_is_sorted_in_a_thread(device):
    x = whole((7, 130), tile.f32)
    arguments = tile.partition(poison((5, 128)), (4, 128)), x
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3))
    assert_equal(median_of_nine(*arguments), np.median(windows, axis=(2, 3)))
    assert moves(median_of_nine, *arguments) == (False, False)


@tile.entry
def symmetrises(out: tile.Out, x: tile.Tensor):
    t = x.load_like(out)
    out.store(t + t.mT)


@pytest.mark.parametrize("count", [1024, 701])
def test_small_dense_matrices_move_in_vectors(device, count):
    x = whole((count, 3, 3), tile.f32)
    arguments = tile.partition(poison(x.shape), (512, 3, 3)), x
    assert_equal(symmetrises(*arguments), x + x.mT)
    assert symmetrises.compile(*arguments).explain().count("across its short rows") == 2
    apart = whole((count, 4, 3), tile.f32)[:, :3]
    assert_equal(symmetrises(arguments[0], apart), apart + apart.mT)


@tile.entry
def sums_down(out: tile.Out, x: tile.Tensor):
    out.store(tile.cumsum(x.load_like(out), axis=0))


@pytest.mark.parametrize("rows", [64, 50])
@pytest.mark.parametrize("width", [16, 128])
def test_a_thread_passes_on_one_total_for_each_column_of_a_scan(device, rows, width):
    x = whole((rows, 256), tile.f32)
    arguments = tile.partition(poison(x.shape), (64, width)), x
    assert_equal(sums_down(*arguments), x.cumsum(axis=0))
    assert sums_down.compile(*arguments).ptx.count("st.shared") <= 4
