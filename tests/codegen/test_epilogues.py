"""Results that leave without stopping the block: each warp's alone, or under the next product."""

import re

import numpy as np
import pytest
from support import assert_equal, poison, whole, wide

import tiledsl as tile


@tile.entry
def scatters(
    z: tile.Mut, x: tile.Tensor, y: tile.Tensor, rows: tile.Tensor, piece: tile.Const[tuple]
):
    (M, N), i, j = piece, tile.block_id(0), tile.block_id(1)
    xs, ys, acc = x.partition((M, 32)), y.partition((32, N)), tile.zeros(piece)
    for k in range(xs.count[1]):
        acc += xs.load((i, k)) @ ys.load((k, j))
    at = rows.partition((M,)).load((i,))[:, None], j * N + tile.iota(N)
    z.scatter(at, acc.astype(z.dtype))


def scattered(m, n, piece, dtype, launches=1):
    x, y = whole((m, 64), tile.f16, limit=1), whole((64, n), tile.f16, 1, 1)
    rows, expected = np.random.default_rng(0).permutation(m + 5)[:m], poison((m + 5, n), dtype)
    expected[rows] = wide(x) @ wide(y)
    kernel = scatters[tile.cdiv(m, piece[0]), tile.cdiv(n, piece[1])]
    for _ in range(launches):
        kernel(z := poison(expected.shape, dtype), x, y, rows, piece)
        assert z.tobytes() == expected.tobytes()
    return kernel.compile(z, x, y, rows, piece, target="sm_90a").scheduled_ir


@pytest.mark.parametrize(
    ("piece", "dtype"),
    [((128, 256), tile.bf16), ((64, 64), tile.f16), ((192, 128), tile.i8), ((100, 192), tile.f16)],
    ids=str,
)
def test_a_warp_scatters_its_own_rows(device, piece, dtype):
    text = scattered(piece[0] + 30, piece[1] + 16, piece, dtype)
    assert "in_warps=true" in text and "barrier()" not in text


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("piece", [(128, 256), (64, 64)], ids=str)
def test_warps_scatter_under_load(device, piece):
    assert "in_warps=true" in scattered(8000, 2048, piece, tile.f16, launches=20)


@tile.entry
def three_ways(z: tile.Out, w: tile.Mut, x: tile.Tensor, y: tile.Tensor):
    """As in attention's backward pass, scores go into the block's sum and a shared one."""
    own, ys, acc = x.load_like(z), y.partition((64, z.shape[1])), tile.zeros(z.shape)
    for i in range(ys.count[0]):
        other = ys.load((i, 0))
        scores = (own @ other.T).astype(x.dtype)
        part = scores.T @ own
        acc = tile.mma(scores, other, acc)
        w.atomic_add(((i * 64 + tile.iota(64))[:, None], tile.iota(z.shape[1])), part)
    z.store(acc)


def added(m, n, launches=1):
    x, y = whole((m, 128), tile.f16, limit=1), whole((n, 128), tile.f16, 1, 1)
    scores = wide(x) @ wide(y).T
    expected = scores @ wide(y), scores.T @ wide(x)
    for _ in range(launches):
        z, w = poison((m, 128)), np.zeros((n, 128), np.float32)
        three_ways(tile.partition(z, (128, 128)), w, x, y)
        assert_equal(z, expected[0])
        assert_equal(w, expected[1])
    return three_ways.compile(tile.partition(z, (128, 128)), w, x, y, target="sm_90a")


@pytest.mark.devices("sim-sm_90a", "cuda")
def test_one_product_is_added_while_the_next_runs(device):
    compiled = added(256, 192)
    order = re.findall(r"pending=\d|adds=true", compiled.scheduled_ir)
    assert order[-3:] == ["pending=1", "adds=true", "pending=0"]
    assert not compiled._compilation.assembly.serialises_wgmma


@pytest.mark.devices("cuda")
def test_products_are_added_under_the_next_under_load(device):
    assert "adds=true" in added(128 * 500, 1024, launches=20).scheduled_ir
