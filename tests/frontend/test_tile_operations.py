"""Shape operations, reductions, scans and products, on tiles of awkward sizes."""

import operator

import numpy as np
import pytest
from support import apply, assert_equal, poison, whole, wide

import tiledsl as tile

MOVES = {
    "permute": (lambda t: t.permute((2, 0, 1)), lambda a: a.transpose(2, 0, 1)),
    "reshape": (lambda t: t.T.reshape((-1, 6)), lambda a: a.T.reshape(-1, 6)),
    "slice": (lambda t: t[1:, None, ::-2, 2], lambda a: a[1:, None, ::-2, 2]),
    "flip": (tile.flip, np.flip),
    "cat": (
        lambda t: tile.cat((t, t[:, :1] + 1), 1),
        lambda a: np.concatenate((a, a[:, :1] + 1), 1),
    ),
    "stack": (lambda t: tile.stack((t, -t), -1), lambda a: np.stack((a, -a), -1)),
    "broadcast": (
        lambda t: t[:, :1].broadcast((2, *t.shape)),
        lambda a: np.broadcast_to(a[:, :1], (2, *a.shape)),
    ),
}


@pytest.mark.parametrize("shape", [(3, 2, 5), (4, 12, 96)])
@pytest.mark.parametrize("name", MOVES)
def test_moves(device, name, shape):
    (ours, numpys), x = MOVES[name], whole(shape, limit=1000)
    assert_equal(apply(ours, x, shape=numpys(x).shape), numpys(x))


def test_a_move_too_large_for_one_round_of_shared_memory(device):
    x = whole((192, 160), limit=1000)
    assert_equal(apply(lambda t: t.T, x, shape=x.T.shape), x.T)


@pytest.mark.parametrize("dtype", [tile.f32, tile.i64], ids=str)
@pytest.mark.parametrize("shape", [(3, 5, 7), (96, 2, 40), (2, 3, 768)])
def test_reductions_and_scans_along_each_axis(device, shape, dtype):
    x = whole(shape, dtype)
    for axis in (0, 1, 2, (0, 2), None):
        assert_equal(apply(lambda t: tile.sum(t, axis), x, shape=x.sum(axis).shape), x.sum(axis))  # noqa: B023
    for axis in range(3):
        assert_equal(apply(lambda t: tile.cumsum(t, axis), x), x.cumsum(axis))  # noqa: B023


@pytest.mark.parametrize("warps", [1, 2, 3, 4, 8])
def test_a_tile_smaller_than_the_block(device, warps):
    x = whole((16, 1), limit=100) - 200
    assert apply(tile.max, x, shape=(), num_warps=warps) == x.max()


@pytest.mark.parametrize("values", [[np.nan, np.inf], [np.inf, np.nan]])
def test_nan_wins_a_maximum(device, values):
    assert np.isnan(apply(tile.max, np.array(values, np.float32), shape=()))


def test_any_and_all(device):
    x = np.array([[0, 0, 0], [0, 2, 0], [1, 2, 3]], np.float32)
    both = apply(
        lambda t: tile.stack((tile.any(t, 1), tile.all(t, 1))), x, shape=(2, 3), dtype=tile.bool
    )
    assert_equal(both, [x.any(1), x.all(1)])


def test_a_reverse_scan_never_subtracts(device):
    x = np.array([1e8] * 32 + [1] * 32, np.float32)
    assert apply(lambda t: tile.cumsum(t, 0, reverse=True), x)[32] == 32


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_of_tuples_keeps_its_order(device, reverse):
    def recurrence(a, b):
        def compose(earlier, later):
            return earlier[0] * later[0], earlier[1] * later[0] + later[1]

        return tile.scan((a, b), 0, (1, 0), compose, reverse)[1]

    a, b = whole(3000, tile.i32, limit=1) | 1, whole(3000, tile.i32, 1)
    state, expected = 0, np.zeros(3000, np.int32)
    for i in range(3000)[:: -1 if reverse else 1]:
        state = expected[i] = state * a[i] + b[i]
    assert_equal(apply(recurrence, a, b), expected)


def test_a_combining_function_may_branch(device):
    def farthest(t):
        return tile.reduce(t, 0, 0, lambda a, b: a if abs(a) > abs(b) else b)

    x = whole(300, limit=50)
    x[123] = -77
    assert apply(farthest, x, shape=()) == -77


@pytest.mark.parametrize("dtype", [tile.bf16, tile.f32, tile.f64, tile.i8], ids=str)
@pytest.mark.parametrize(
    "shapes", [((70, 50), (50, 30)), ((64, 64), (64,)), ((33,), (33, 200)), ((9,), (9,))], ids=str
)
def test_products_of_any_shape(device, shapes, dtype):
    a, b = whole(shapes[0], dtype), whole(shapes[1], dtype, 1)
    expected = wide(a) @ wide(b)
    assert_equal(apply(operator.matmul, a, b, shape=expected.shape, dtype=tile.f64), expected)


@pytest.mark.parametrize("warps", [4, 8])
def test_chained_products(device, warps):
    a, b = np.ones((64, 128), tile.bf16.numpy), np.ones((128, 64), tile.bf16.numpy)
    out = apply(lambda a, b: (a @ b).astype(tile.bf16) @ a, a, b, num_warps=warps)
    assert_equal(out, np.full((64, 128), 8192))


def test_scratch_is_reused_safely_in_a_loop(device):
    @tile.entry
    def repeated(out: tile.Out, x: tile.Tensor):
        t = x.load_like(out)
        for _ in range(1000):
            t = (t + tile.sum(t)) % 1021
        out.store(t)

    expected = x = whole(1024, tile.i32, limit=100)
    for _ in range(1000):
        expected = (expected + expected.sum()) % 1021
    assert_equal(repeated(tile.partition(poison(1024, tile.i32), (1024,)), x), expected)


def test_a_block_reads_what_it_has_stored(device):
    @tile.entry
    def normalise_and_swap(x: tile.Out):
        t = x.load()
        x.store(t - tile.max(t, axis=1, keepdims=True))
        halves = x.partition((8, 128))
        left, right = halves.load((0, 0)), halves.load((0, 1))
        halves.store((0, 0), right)
        halves.store((0, 1), left)

    x = whole((16, 256), limit=100)
    expected = np.roll(x - x.max(1, keepdims=True), 128, 1)
    assert_equal(normalise_and_swap(tile.partition(x, (8, 256))), expected)
