"""A slice of a loaded tile is loaded on its own, and holds what the slice would."""

import numpy as np
import pytest
from support import assert_equal, poison, whole

import tiledsl as tile


@tile.entry
def difference(out: tile.Out, x: tile.Tensor, distance: tile.Const[int]):
    (i, j), (H, W) = out.origin, out.shape
    h = x[i : i + H, j - distance : j + W + distance].load(pad=1).astype(tile.f32) * 2
    out.store(h[:, 2 * distance :] - h[:, :W])


@pytest.mark.parametrize(
    ("dtype", "distance"), [(tile.f32, 1), (tile.f32, 2), (tile.f16, 3), (tile.i8, 21)]
)
@pytest.mark.parametrize("columns", [128, 80, 77])
def test_neighbours_at_any_distance(device, dtype, distance, columns):
    x = whole((3, columns), dtype)
    h = np.pad(x, ((0, 0), (distance, distance)), constant_values=1).astype(np.float32) * 2
    out = difference(tile.partition(poison(x.shape), (2, 64)), x, distance)
    assert_equal(out, h[:, 2 * distance :] - h[:, :columns])


def test_a_stencil_needs_no_shared_memory_and_keeps_its_vectors():
    x = tile.spec((512, 512), tile.f32)
    compiled = difference.compile(tile.partition(x, (8, 128)), x, 1)
    assert "shared_bytes=0" in compiled.scheduled_ir
    assert "vectors of 4, 16 bytes at a time, shifted by 3 elements" in compiled.explain()


def test_halves_stay_in_their_registers():
    @tile.entry
    def halves(out: tile.Out, x: tile.Tensor):
        t = x[:1024].load()
        out.store(t[:512] * t[512:])

    x = tile.spec(1024, tile.f32)
    assert halves.compile(tile.partition(x, (512,)), x).ir.count("load(") == 1


@pytest.mark.parametrize("trips", [1, 2])
def test_memory_that_has_been_written_is_not_loaded_again(device, trips):
    @tile.entry
    def shift(out: tile.Out, alias: tile.Tensor, m: tile.Mut, n: int):
        own, other = alias.load_like(out), m[:8].load()
        for _ in range(n):
            m[:7] = other[1:]
        out[:7] = own[1:]
        out[1:] += own[:7]

    x, m = np.arange(8), np.arange(8)
    assert shift(tile.partition(x, (8,)), x, m, trips).tolist() == [1, 2, 4, 6, 8, 10, 12, 13]
    assert m.tolist() == [1, 2, 3, 4, 5, 6, 7, 7]
