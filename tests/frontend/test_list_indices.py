"""A list in a subscript means what it does in NumPy, or is refused."""

import numpy as np
import pytest
from support import apply, assert_equal

import tiledsl as tile

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
ROWS = [1, 0]


def two(t):
    """In a kernel, it is known only at run time."""
    return t.fill(0)[0, 0, 2] if isinstance(t, tile.Tile) else 2


PICKS = [
    lambda t: t[[0, 1]],
    lambda t: t[ROWS],
    lambda t: t[[1]],
    lambda t: t[[0, 1], [1, 0]],
    lambda t: t[[[0], [1]], :, [3, -1, 0]],
    lambda t: t[:, [2, 0, -1, 2]],
    lambda t: t[..., (3, 1)],
    lambda t: t[None, 1, [2, 0], 1:],
    lambda t: t[:, 1, [2, 0, 1]],
    lambda t: t[1, :, [2, 0]],
    lambda t: t[:, 1, ..., [2, 0, 1]],
    lambda t: t[:, [0, 2, 1], None, 1],
    lambda t: t[0, 0][[i * i for i in range(2)]],
    lambda t: t[:, [int(two(t)), 0]],
]


@pytest.mark.parametrize("number", range(len(PICKS)))
def test_a_list_picks_positions_of_a_tile(cpu, number):
    expected = PICKS[number](X)

    def picked(t):
        result = PICKS[number](t)
        assert result.shape == shape
        return result

    shape = expected.shape
    assert_equal(apply(picked, X, shape=shape), expected)


def test_picked_rows_keep_their_gaps(device):
    out = apply(lambda t: t[[3, 0, 2]].fill(-1), X[0, :, :3], shape=(3, 4), tiles=[(4, 4)])
    assert out.tolist() == [[-1] * 4, [0, 1, 2, -1], [8, 9, 10, -1]]


def store_to_a_list(x, t):
    x[[0, 1]] = 1


REFUSED = {
    "a mask": lambda x, t: t[[True, False]],
    "an empty list": lambda x, t: t[[]],
    "ragged lists": lambda x, t: t[[[0], [1, 0]]],
    "a list of slices": lambda x, t: t[[slice(1), 0]],
    "a list of floats": lambda x, t: t[[0.0, 1.0]],
    "a bool": lambda x, t: t[True],
    "a run-time bool": lambda x, t: t[x[0, 0] > 0],
    "a view by a mask": lambda x, t: x[[True, False]],
    "a view from its end": lambda x, t: x[:, [0, -1]],
    "a view by a bool": lambda x, t: x[True],
    "a store": store_to_a_list,
    "a partition by a bool": lambda x, t: x.partition((1, 1)).load((True, 0)),
    "a gather by lists": lambda x, t: x.gather(([0, 1], [1, 0])),
    "a gather by a mask": lambda x, t: x[0].gather(t[0] > 0),
    "a bool axis": lambda x, t: tile.sum(t, True),
    "a list as a condition": lambda x, t: tile.where([True, False], t, 0),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_numpy_would_read_otherwise_is_refused(cpu, name):
    @tile.entry
    def kernel(x: tile.Mut, function: tile.Const[object]):
        function(x, tile.zeros((2, 2)))

    with pytest.raises(tile.CompileError) as caught:
        kernel[1](np.zeros((2, 2)), REFUSED[name])
    assert caught.value.location.line - REFUSED[name].__code__.co_firstlineno in (0, 1)
