"""Steps, new axes, transposing and reshaping narrow a view as they do a NumPy array."""

import itertools

import numpy as np
import pytest
from support import assert_equal, poison, whole

import tiledsl as tile

pytestmark = pytest.mark.filterwarnings("error::tiledsl.CompileWarning")


@tile.entry
def copy(out: tile.Out, x: tile.Tensor, narrow: tile.Const[object], n: int = 0):
    view = narrow(x, n)
    assert view.shape == out.array_shape and view.size == out.array_shape[0] * out.array_shape[1]
    out.store(view.load_like(out))


@tile.entry
def paste(x: tile.Mut, values: tile.Tensor, narrow: tile.Const[object], n: int = 0):
    at = tile.block_id(0), tile.block_id(1)
    narrow(x, n).partition((4, 8)).store(at, values.partition((4, 8)).load(at))


NARROWINGS = {
    "steps": lambda x, n: x[1::2, ::3, 1],
    "run-time step": lambda x, n: x[n - 2 : 11 : n, 2, ::n],
    "backwards": lambda x, n: x[::-1, 20:n:-2, 0],
    "steps of steps": lambda x, n: x[::2][1::2, ::-1][:, n::-1, 2],
    "new axis": lambda x, n: x[None, 2, :, n],
    "new last axis": lambda x, n: x[:, n, 1][..., None][::2],
    "transpose": lambda x, n: x.transpose(2, 0, 1)[1].transpose()[::2],
    "merge": lambda x, n: x.reshape(-1, x.shape[2]),
    "split": lambda x, n: x[2].reshape((n * 2, -1)),
    "split a step": lambda x, n: x[::2, 1, 0].reshape(n, 2),
    "merge and slice": lambda x, n: x[1:4].reshape(3, -1)[:, 5::7],
    "units": lambda x, n: x[:, 1:2, :3].reshape(1, 12, 3, 1)[0, :, :, 0],
}


@pytest.mark.parametrize("name", NARROWINGS)
def test_a_narrowed_view_has_numpys_elements(device, name):
    narrow, x = NARROWINGS[name], np.arange(12 * 9 * 4, dtype=np.float32).reshape(12, 9, 4)
    expected = narrow(x, 3).copy()
    assert_equal(copy(tile.partition(poison(expected.shape), (4, 8)), x, narrow, 3), expected)
    written = x.copy()
    paste[tuple(map(tile.cdiv, expected.shape, (4, 8)))](written, -expected, narrow, 3)
    narrow(x, 3)[...] = -expected
    assert_equal(written, x)


@tile.entry
def sliced(out: tile.Mut, x: tile.Tensor, bounds: tile.Tensor, step: tile.Const[int]):
    n = tile.block_id(0)
    view = x[bounds[n, 0] : bounds[n, 1] : step]
    out[n, 0] = view.size
    out[n, 1:9] = view.partition((8,)).load((0,), pad=-1)


@pytest.mark.parametrize("step", [2, 3, -1, -3, 2**62])
def test_bounds_anywhere(cpu, step):
    x, ends = np.arange(7), [0, 1, 2, 5, 6, 7, 8, 2**63 - 1]
    bounds = np.array(list(itertools.product(ends, ends)))
    out = np.zeros((len(bounds), 9), np.int64)
    sliced[len(bounds)](out, x, bounds, step)
    for (start, stop), (size, *values) in zip(bounds, out):
        expected = x[start:stop:step].tolist()
        assert (size, values) == (len(expected), expected + [-1] * (8 - size))


@tile.entry
def windows(out: tile.Mut, x: tile.Tensor, dilation: int):
    n = tile.block_id(0)
    i = n + x[0] - 20
    out[n, 0, :4] = x[i : i + 8 : 2].load(pad=-1)
    out[n, 1, :4] = x[i : i + 4 * dilation : dilation].load(pad=-1)
    out[n, 2, :4] = x[i + 3 : i - 1 : -1].load(pad=-1)


def test_a_window_with_a_step_keeps_its_positions(device):
    x, out = np.arange(10, 17), np.zeros((20, 3, 4), np.int64)
    windows[20](out, x, 3)
    for i, found in enumerate(out, -10):
        places = i + np.array([[0, 2, 4, 6], [0, 3, 6, 9], [3, 2, 1, 0]])
        assert_equal(found, np.where((places >= 0) & (places < 7), places + 10, -1))


def test_steps_on_a_piece_stop_at_its_arrays_end(device):
    @tile.entry
    def interleave(out: tile.Out, back: tile.Out):
        out[0::2], out[1::2] = tile.arange(4), -1
        back[::-1] = tile.arange(8)

    buffer = np.full((2, 16), 99)
    interleave(*(tile.partition(row[:11], (8,)) for row in buffer))
    assert buffer[0].tolist() == [0, -1, 1, -1, 2, -1, 3, -1, 0, -1, 1] + [99] * 5
    assert buffer[1].tolist() == [7, 6, 5, 4, 3, 2, 1, 0, 7, 6, 5] + [99] * 5


def test_a_new_axis_broadcasts(device):
    @tile.entry
    def outer(out: tile.Out, a: tile.Tensor, b: tile.Tensor):
        out.store(a[:, None].load_like(out) * b[None, ::2].load_like(out))

    a, b = whole(7), whole(21, seed=1)
    assert_equal(outer(tile.partition(poison((7, 11)), (4, 8)), a, b), np.outer(a, b[::2]))


@tile.entry
def reshape(out: tile.Mut, x: tile.Tensor, a: int, b: int, c: int):
    out.partition((8, 8, 8)).store(
        (0, 0, 0), x.reshape(a, b, c).partition((8, 8, 8)).load((0, 0, 0))
    )


def test_reshaping_is_allowed_just_where_numpy_need_not_copy(cpu):
    base = np.arange(4 * 4 * 4).reshape(4, 4, 4)
    arrays = [
        base[:2, :1],
        base[::2, :2, ::2],
        base[:2, :2, :2].T,
        base[:1, ::-2],
        base[:, :2, 1:2],
    ]
    arrays += [np.broadcast_to(base[0, 0, :2], (2, 2, 2)), base.reshape(16, 2, 2)[::-8]]
    shapes = [s for s in itertools.product((1, 2, 4, 8), repeat=3) if np.prod(s) == 8]
    for x, shape in itertools.product(arrays, shapes):
        out = np.zeros(shape, np.int64)
        if np.shares_memory(x.reshape(shape), x):
            reshape[1](out, x, *shape)
            assert_equal(out, x.reshape(shape))
        else:
            with pytest.raises(tile.LaunchError, match="strides of `x` do not allow"):
                reshape[1](out, x, *shape)
    reshape[1](np.zeros((3, 0, 2), np.int64), base[:0], 3, 0, 2)


@pytest.mark.parametrize("shape", [(3, 1, 1), (-2, -4, 1), (2**61 + 1, 8, 1), (0, 8, 1)])
def test_a_shape_of_another_size_is_refused_at_launch(cpu, shape):
    with pytest.raises(tile.LaunchError, match="cannot reshape `x`, of 8 elements"):
        reshape[1](np.zeros((1, 1, 1), np.int64), np.arange(8).reshape(2, 2, 2), *shape)


@pytest.mark.parametrize(
    ("narrow", "error", "message"),
    [
        (lambda x, n: x[::0], tile.CompileError, "cannot be zero"),
        (lambda x, n: x[::n], tile.LaunchError, "must be positive, or a negative constant, not -1"),
        (lambda x, n: x[::0.5], tile.CompileError, "must be an integer"),
        (lambda x, n: x[-2::2], tile.CompileError, "do not wrap"),
        (lambda x, n: x.reshape(-1, -1), tile.CompileError, "one may be -1"),
        (lambda x, n: x[tile.arange(2)].reshape(-1), tile.CompileError, "reshape the tile"),
    ],
)
def test_mistakes(cpu, narrow, error, message):
    with pytest.raises(error, match=message):
        copy(tile.partition(poison((4, 4)), (4, 4)), whole((4, 4)), narrow, -1)


@pytest.mark.parametrize(
    "narrow",
    [lambda x, n: x[::2, 0], lambda x, n: x.reshape(n, -1), lambda x, n: x[None, 1:, 1][0]],
)
def test_rows_that_stay_contiguous_load_in_vectors(narrow):
    @tile.entry
    def load(out: tile.Out, x: tile.Tensor, n: int):
        out.store(narrow(x, n).partition(out.shape).load((tile.block_id(0), 0)))

    out = tile.partition(tile.spec((32, 128), tile.f32), (8, 128))
    assert (
        "of x: vectors of 4" in load.compile(out, tile.spec((64, 2, 128), tile.f32), 32).explain()
    )
