"""The library's kernels against float64, on every path that the compiler can take for them."""

import numpy as np
import pytest
import support
from support import FLOATS, assert_close, assert_equal, normal, poison, whole, wide

import tiledsl as tile
from tiledsl.kernels import elementwise, movement, normalization, products

ROWS = [((3, 4096), (1, 4096)), ((5, 700), (2, 768)), ((2, 5001), (1, 5120)), ((9, 3), (4, 3))]


@pytest.mark.parametrize("dtype", [*FLOATS, tile.i32, tile.i64], ids=str)
@pytest.mark.parametrize("length", [1, 2048, 2056, 2049])
def test_add(device, length, dtype):
    x, y = whole(length, dtype, limit=100), whole(length, dtype, 1, limit=100)
    assert_equal(elementwise.add(tile.partition(poison(length, dtype), (1024,)), x, y), x + y)


@pytest.mark.parametrize("dtype", [tile.f32, tile.bf16], ids=str)
@pytest.mark.parametrize("shape", [(128, 256), (136, 200), (77, 131)])
@pytest.mark.parametrize("piece", [(64, 64), (128, 128)])
def test_transpose(device, shape, piece, dtype):
    x = normal(shape, dtype)
    assert_equal(movement.transpose(tile.partition(poison(shape[::-1], dtype), piece), x), x.T)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("shape", "piece"), ROWS)
def test_softmax(device, shape, piece, dtype):
    x = normal(shape, dtype)
    out = normalization.softmax(tile.partition(poison(shape, dtype), piece), x)
    assert_close(out, support.softmax(x))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("shape", "piece"), ROWS)
def test_residual_rmsnorm(device, shape, piece, dtype):
    x, r, w = normal(shape, dtype), normal(shape, dtype, 1), normal(shape[1], dtype, 2)
    out = tile.partition(poison(shape, dtype), piece)
    out = normalization.fused_residual_rmsnorm(out, x, r, w, 0.01)
    h = wide(x) + wide(r)
    assert_close(out, h / np.sqrt((h * h).mean(axis=1, keepdims=True) + 0.01) * wide(w))


def test_a_piece_narrower_than_its_rows_is_refused(cpu):
    with pytest.raises(tile.LaunchError, match="a piece must hold whole rows"):
        normalization.softmax(tile.partition(poison((2, 9)), (1, 8)), normal((2, 9)))


def check_gemm(x, y, piece, depth, out=None, **options):
    dtype = tile.spec((), x.dtype).dtype
    out = poison((x.shape[0], y.shape[1]), dtype) if out is None else out
    products.gemm.options(**options)(tile.partition(out, piece), x, y, depth)
    assert_close(out, wide(x) @ wide(y))


@pytest.mark.parametrize(
    ("sizes", "tiles"),
    [
        ((256, 512, 192), (128, 256, 64)),
        ((264, 296, 200), (128, 256, 64)),
        ((300, 136, 72), (256, 128, 32)),
        ((200, 200, 96), (192, 96, 48)),
        ((72, 80, 40), (64, 48, 16)),
        ((16, 264, 256), (16, 128, 128)),
        ((100, 100, 100), (72, 40, 24)),
        ((9, 7, 5), (4, 4, 4)),
    ],
)
def test_gemm(device, sizes, tiles):
    m, n, k = sizes
    check_gemm(normal((m, k), tile.bf16), normal((k, n), tile.bf16, 1), tiles[:2], tiles[2])


@pytest.mark.parametrize("orders", ["CCF", "CFC", "FCC", "FFC"])
@pytest.mark.parametrize(
    ("dtype", "tiles"),
    [(tile.f16, (128, 64, 64)), (tile.bf16, (64, 32, 16)), (tile.f32, (32, 32, 8))],
    ids=str,
)
def test_gemm_transposed(device, orders, dtype, tiles):
    arrays = normal((136, 80), dtype), normal((80, 72), dtype, 1), poison((136, 72), dtype)
    x, y, out = (np.asarray(array, order=order) for array, order in zip(arrays, orders))
    check_gemm(x, y, tiles[:2], tiles[2], out)


@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_short_pipelines(device, stages):
    for depth in (0, 1, 32, 33, 64, 96):
        x, y = normal((128, 96), tile.bf16)[:, :depth], normal((96, 192), tile.bf16, 1)[:depth]
        check_gemm(x, y, (64, 64), 32, stages=stages)


def test_gemm_on_operands_that_tma_cannot_take(device):
    x, y = normal((128, 511), tile.bf16), normal((511, 64), tile.bf16, 1)
    check_gemm(x, y, (128, 64), 64)
    check_gemm(normal((128, 512), tile.bf16)[:, 130:258], y[:128], (128, 64), 64)


def test_gemm_leaves_the_columns_beside_its_output_alone(device):
    x, y, whole_out = (
        normal((72, 64), tile.f16),
        normal((64, 64), tile.f16, 1),
        poison((80, 64), tile.f16),
    )
    for columns in (40, 43):
        check_gemm(x, y[:, :columns], (64, 64), 64, whole_out[:72, :columns])
        assert np.isnan(whole_out[:, columns:]).all() and np.isnan(whole_out[72:]).all()


@pytest.mark.parametrize("warps", [1, 2, 4, 8, 12])
def test_gemm_with_any_number_of_warps(device, warps):
    check_gemm(
        normal((72, 96), tile.f16), normal((96, 72), tile.f16, 1), (64, 64), 32, num_warps=warps
    )


@pytest.mark.parametrize("keys", [0, 64, 128, 192])
def test_two_products_a_trip_with_few_trips(device, keys):
    @tile.entry
    def relay(out: tile.Out, q: tile.Tensor, k: tile.Tensor):
        queries, ks, acc = q.load_like(out), k.partition((64, 64)), tile.ones((64, 64))
        for j in range(ks.count[0]):
            scores = queries @ ks.load((j, 0)).T
            acc = tile.mma(scores.astype(q.dtype), ks.load((j, 0)), acc * 2)
        out.store(acc)

    q, k = whole((320, 64), tile.f16, limit=2), whole((192, 64), tile.f16, 1, limit=2)
    expected = np.ones((320, 64))
    for part in wide(k[:keys]).reshape(-1, 64, 64):
        expected = expected * 2 + wide(q) @ part.T @ part
    assert_equal(relay(tile.partition(poison((320, 64)), (64, 64)), q, k[:keys]), expected)


@pytest.mark.parametrize(
    ("queries", "keys", "depth", "tiles"),
    [
        (256, 256, 128, (128, 128)),
        (100, 100, 64, (64, 64)),
        (136, 300, 96, (128, 64)),
        (5, 33, 80, (16, 32)),
    ],
)
def test_attention(device, queries, keys, depth, tiles):
    q, (k, v) = (
        normal((1, 2, queries, depth), tile.bf16),
        normal((2, 1, 2, keys, depth), tile.bf16, 1),
    )
    out = tile.partition(poison(q.shape, tile.bf16), (1, 1, tiles[0], depth))
    out = products.flash_attention(out, q, k, v, depth**-0.5, tiles[1])
    # The kernel rounds its weights to bf16, each by up to 2^-9.
    assert_close(out, support.attention(q, k, v, depth**-0.5), slack=2**-8)
