"""What a `tile.Sum` means, on every device."""

from typing import NamedTuple

import numpy as np
import pytest
from support import assert_equal, poison, whole, wide
from support.sums import column_sums, histogram, limit_blocks, split_product

import tiledsl as tile


@pytest.mark.parametrize("dtype", [tile.bf16, tile.f64, tile.i8], ids=str)
def test_column_sums_replace_the_old_values(device, dtype):
    x, total = whole((37, 21), dtype, limit=40), poison(21, dtype)
    assert column_sums[5, 2](total, x) is total
    exact = wide(x).sum(axis=0)
    assert_equal(total, (exact if dtype.is_float else exact.astype(int)).astype(dtype.numpy))


def test_a_narrow_sum_is_rounded_once(device):
    x = np.zeros((24, 1), tile.bf16.numpy)
    x[::8, 0] = 256, 1, 1  # In bf16, 256 + 1 is 256.
    assert column_sums[3, 1](poison(1, tile.bf16), x)[0] == 258


@pytest.mark.parametrize("grid", [(2, 1), (1, 1), (0, 2)], ids=str)
def test_what_no_block_adds_to_is_zero(device, grid):
    x, memory = whole((16, 21)), poison(42)
    expected = x[: 8 * grid[0]].sum(axis=0) * (np.arange(21) < 16)
    assert_equal(column_sums[grid](memory[::2], x), expected)
    assert np.isnan(memory[1::2]).all()


def test_sums_are_returned_with_outs_in_order(device):
    @tile.entry
    def kernel(
        loss: tile.Sum,
        y: tile.Out,
        absent: tile.Sum | None,
        bias: tile.Sum,
        idle: tile.Sum,
        x: tile.Tensor,
    ):
        t = x.load_like(y)
        y.store(2 * t)
        loss.add((t * t).sum())
        bias.view_like(y).add(t.sum(axis=0))
        if absent is not None:
            idle.add(1)

    x = whole((11, 13))
    arrays = poison(()), poison(x.shape), poison(13), poison((2, 3))
    results = kernel(arrays[0], tile.partition(arrays[1], (4, 8)), None, *arrays[2:], x)
    assert all(result is array for result, array in zip(results, arrays, strict=True))
    for result, expected in zip(results, [(x * x).sum(), 2 * x, x.sum(0), np.zeros((2, 3))]):
        assert_equal(result, expected)
    with pytest.raises(tile.LaunchError, match=r"`bias` cannot broadcast.* size 1, not 13"):
        kernel(arrays[0], tile.partition(arrays[1], (4, 8)), None, poison(1), arrays[3], x)


class Moments(NamedTuple):
    first: tile.Sum
    second: tile.Sum


def test_sums_go_with_tuples_lists_static_sizes_and_scalars_on_the_device(device):
    @tile.entry
    def kernel(moments: Moments, counts: tuple[tile.Sum, ...], xs: list[tile.Tensor], by: float):
        x = xs[tile.block_id(0)]
        t = x[0:4, 0 : tile.static(moments.first.shape[0])].load() * by
        for total, power in zip(moments, (t, t * t)):
            total[0 : t.shape[1]].add(power.sum(axis=0))
        for count in counts:
            count.add(x.shape[0])

    xs, moments = [whole((rows, 5), seed=rows) for rows in (4, 1, 3)], Moments(poison(5), poison(5))
    results = kernel[3](moments, (poison((), tile.i64),), xs, tile.device.full((), 2.0))
    x = 2 * np.concatenate(xs)
    for result, expected in zip(results, [x.sum(0), (x * x).sum(0), 8], strict=True):
        assert_equal(result, expected)


@pytest.mark.parametrize("blocks", [2, 4096])
def test_a_sum_for_each_segment_of_a_ragged_output(device, blocks, monkeypatch):
    @tile.entry
    def kernel(y: tile.Out, totals: tile.Sum, x: tile.Tensor):
        y.store(t := x.load_like(y))
        totals[y.segment].view_like(y).add(t.sum(axis=0))

    limit_blocks(monkeypatch, blocks)
    x, offsets = whole((23, 11)), np.array([0, 9, 9, 10, 23])
    y, totals = kernel(tile.partition(poison(x.shape), (4, 8), offsets=offsets), poison((4, 11)), x)
    assert_equal(y, x)
    assert_equal(totals, [part.sum(axis=0) for part in np.split(x, offsets[1:-1])])


def test_windows_overlap_and_overhang(device):
    @tile.entry
    def overlap_add(signal: tile.Sum, frames: tile.Tensor):
        b = tile.block_id(0)
        signal[1:][4 * b - 3 : 4 * b + 5].add(frames[b].partition((8,)).load((0,)))

    frames, expected = whole((4, 7)), np.zeros(40)
    for b, frame in enumerate(frames):
        expected[4 * b : 4 * b + 7] += frame
    assert_equal(overlap_add[4](poison(13), frames), [0, *expected[3:15]])


def test_places_that_depend_on_data_keep_their_order(device):
    @tile.entry
    def by_label(total: tile.Sum, x: tile.Tensor, labels: tile.Tensor):
        for row in range(tile.block_id(0), x.shape[0], 2):
            total.T[labels[row]].partition((8,)).add((0,), x[row].partition((8,)).load((0,)))

    x, labels = whole((7, 5)), np.array([2, 0, 2, 9, 2, -1, 0])
    expected = [x[labels == label].sum(axis=0) for label in range(3)]
    assert_equal(by_label[2](poison((5, 3)), x, labels).T, expected)
    assert "atom" not in by_label[2].compile(poison((5, 3)), x, labels).ptx


@pytest.mark.parametrize("dtype", [tile.i32, tile.u8, tile.f16], ids=str)
def test_scatter_add_counts_repeats(device, dtype):
    values = whole(70 * 8 - 3, tile.i64, limit=6)
    expected = np.bincount(values[(values >= 0) & (values < 5)])
    assert_equal(histogram[70](poison(5, dtype), values), expected)


@pytest.mark.parametrize("parts", [1, 3])
def test_a_split_product(device, parts):
    x, y = whole((70, 100), tile.f16), whole((100, 40), tile.f16, seed=1)
    z = split_product[parts, 2, 1](poison((70, 40), tile.f16), x, y)
    assert_equal(z, wide(x) @ wide(y))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda s: s.partition((4,)).load((0,)), "no value until the launch ends"),
        (lambda s: s.gather((tile.iota(4),)), "no value until the launch ends"),
        (lambda s: s[0] + 1, r"cannot be read, so add to it with \.add\(t\)"),
        (lambda s: s.partition((4,)).store((0,), 1), "can only be added to"),
        (lambda s: s.atomic_add((tile.iota(4),), 1), "can only be added to"),
        (lambda s: s.partition((4,))[0], r"use \.add\(index, t\)"),
        (lambda s: tile.iota(4) + s[tile.iota(4)], "cannot be read"),
        (lambda s: s.__setitem__(tile.iota(4), s[tile.iota(4)]), "can only be added to"),
        (lambda s: s.add(1), "known only at run time"),
        (lambda s: s[0].add(0.5), "cannot add .* as i32"),
    ],
)
def test_misuse_is_refused(cpu, misuse, message):
    @tile.entry
    def kernel(total: tile.Sum, use: tile.Const[object]):
        use(total)

    total = poison(4, tile.i32)
    with pytest.raises(tile.CompileError, match=message):
        kernel[1](total, misuse)
    assert (total == 99).all()


def test_bad_arguments_are_refused(cpu):
    x = whole((8, 16))
    with pytest.raises(tile.LaunchError, match="`total` is written, but shares memory with `x`"):
        column_sums[1, 1](x[0], x)
    with pytest.raises(tile.LaunchError, match=r"is a tile\.Sum, so pass the array without"):
        column_sums[1, 1](tile.partition(poison(16), (16,)), x)
    with pytest.raises(tile.CompileError, match="needs numbers, not bool"):
        column_sums[1, 1](np.zeros(16, bool), x)
    assert_equal(x, whole((8, 16)))


def test_a_sum_that_gets_nothing_is_warned_of(cpu):
    @tile.entry
    def kernel(total: tile.Sum):
        pass

    with pytest.warns(UserWarning, match=r"`total` is a tile.Sum, but is never written.*\.add"):
        assert_equal(kernel[1](poison(3)), np.zeros(3))
