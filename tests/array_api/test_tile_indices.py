"""Reading a tile by index tiles, and changing a copy of it by `.at`, against NumPy."""

import itertools

import numpy as np
import pytest
from support import apply, assert_equal, whole

import tiledsl as tile

A = whole((3, 4, 5), limit=99)
PICKS = np.array([[1, -1, 0], [0, 0, -2]])
KEYS = {
    "an element": lambda i: (1, -1, 2),
    "run-time scalars": lambda i: (i[0, 1], slice(None), i[0, 0]),
    "slices": lambda i: (slice(1, None), slice(None, None, -2), slice(1, 4)),
    "steps": lambda i: (None, ..., slice(1, None, 3)),
    "a list": lambda i: (slice(None, 2), [3, 0, 3]),
    "a tile": lambda i: (slice(None, None, -1), i),
    "two tiles": lambda i: (i[0][:, None], i[1]),
    "parted tiles": lambda i: (i, slice(1, 3), [4, 0, 0]),
}


def updated(t, key, value, how):
    copy = t.copy()
    if how == "set":
        copy[key] = value
    else:
        np.add.at(copy, key, np.broadcast_to(value, t[key].shape))
    return copy


def check(key, shape_of_value):
    value = whole(shape_of_value(A[key(PICKS)].shape), seed=1, limit=99)

    def both(t, i, v):
        return tile.stack([t.at[key(i.fill(0))].set(v), t.at[key(i.fill(0))].add(v)])

    expected = np.stack([updated(A, key(PICKS), value, how) for how in ("set", "add")])
    assert_equal(apply(both, A, PICKS, value, shape=expected.shape), expected)


@pytest.mark.parametrize("name", KEYS)
def test_an_update_is_numpys_assignment_to_a_copy(name, device):
    check(KEYS[name], lambda shape: shape)


@pytest.mark.parametrize("name", KEYS)
def test_a_value_broadcasts(name, cpu):
    check(KEYS[name], lambda shape: ())
    check(KEYS[name], lambda shape: shape[:-1] + (1,) * bool(shape))
    check(KEYS[name], lambda shape: shape[-1:])


def test_several_indices_go_where_numpy_puts_them(cpu):
    others = [(0, None), (..., [1, 0, -1]), (slice(1, None), None), (None, ...)]
    for (other, more), order in itertools.product(
        others, [(0, 1, 2, 3), (1, 2, 0, 3), (3, 0, 2, 1)]
    ):

        def key(i, other=other, more=more, order=order):
            return tuple((i, i[0], other, more)[n] for n in order)

        expected = A[key(PICKS)]
        assert_equal(apply(lambda t, i: t[key(i)], A, PICKS, shape=expected.shape), expected)
        check(key, lambda shape: shape)


def test_with_two_index_tiles_a_gap_stays_and_an_index_outside_gives_zero(device):
    t, rows, columns = A[0, :2, :2], np.array([1, 2, 0, 9, 0, 1]), np.array([0, 0, 2, 1, -9])
    found = apply(
        lambda t, i, j: t[i, j].fill(-1), t, rows, columns, shape=(6,), tiles=[(3, 3), (6,), (6,)]
    )
    assert_equal(found, [t[1, 0], -1, -1, 0, 0, -1])


def test_what_is_missing_or_outside_writes_nothing_and_gaps_stay(device):
    def both(t, index, value):
        return tile.stack([t.at[index].set(value), t.at[index].add(value)]).fill(-1)

    t, index = np.array([10, 20, 30], np.int8), np.array([0, 3, 1 << 32, -5, 0, 0, 1])
    value = np.array([1, 2, 3, 4, 5], np.int8)
    found = apply(both, t, index, value, shape=(2, 4), tiles=[(4,), (8,), (8,)])
    assert found.tolist() == [[5, 20, 30, -1], [16, 20, 30, -1]]


def test_a_mask_takes_a_scalar(device):
    def masked(t):
        return t.at[t > 0].set(0) + t.at[1:, t[0] < 0].add(t[0, 0, 0].fill(0))

    expected = updated(A, A > 0, 0, "set") + updated(A, (np.s_[1:], A[0] < 0), A[0, 0, 0], "add")
    assert_equal(apply(masked, A, piece=(4, 4, 8), tiles=[(4, 4, 8)]), expected)


def test_other_positions_keep_their_bits_and_narrow_floats_round_once(device):
    t = np.array([2048, -0.0, np.inf], np.float16)
    found = apply(lambda t: t.at[[0, 0]].add(1), t)
    assert found.tobytes() == np.array([2050, -0.0, np.inf], np.float16).tobytes()


def test_python_floats_keep_their_digits(cpu):
    def made(_):
        return np.zeros(3).at[0].set(0.1).at[[1, 2]].add([0.2, 0.3])

    assert apply(made, np.zeros(3)).tolist() == [0.1, 0.2, 0.3]


def test_a_loop_carries_an_updated_tile(device):
    def running(t):
        for i in range(1, 4):
            t = t.at[i].add(t[i - 1])
        return t

    assert_equal(apply(running, A[0], piece=(4, 8), tiles=[(4, 8)]), A[0].cumsum(0))


def test_a_shift_may_be_known_only_at_run_time(device):
    for shift in (-7, 1 << 62):
        found = apply(lambda t, n: np.roll(t, n.fill(0)[0], 1), A[0], np.array([shift]))
        assert_equal(found, np.roll(A[0], shift % 5, 1))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda t: t.at[0], r"finish it with \.set"),
        (lambda t: t.at[2].set(0), "outside an axis of size 2"),
        (lambda t: t.at[[0, 1], [0, 3]].set(0), "outside an axis of size 3"),
        (lambda t: t.at[0].set(t), r"in positions of shape \(3,\)"),
        (lambda t: t.astype(int).at[0].add(t[0]), "would lose values"),
        (lambda t: t.astype(int).at[0].set(0.5), "would lose values"),
        (lambda t: t.astype(tile.i8).at[0].set(300), "does not fit"),
        (lambda t: t.at[t > 0].set(t), "a mask takes one scalar"),
        (lambda t: t.at[t[0] > 0].set(0), r"cannot index axes of \(2,\)"),
        (lambda t: t.at[t].set(0), "indices are integers"),
        (lambda t: t.astype(tile.f8e4m3).at[0].add(1), "no arithmetic"),
    ],
)
def test_a_wrong_update_is_refused(function, message, cpu):
    with pytest.raises(tile.CompileError, match=message):
        apply(function, np.ones((2, 3), np.float32))
