"""Assignments and atomics on all of a window, a piece or a tile of a partition."""

import functools
import itertools
import re

import numpy as np
import pytest
from support import assert_equal, poison, whole

import tiledsl as tile
from tiledsl.frontend import advice

pytestmark = pytest.mark.filterwarnings("error::tiledsl.CompileWarning")


def test_assigning_to_a_window(device):
    @tile.entry
    def step(p: tile.Mut, m: tile.Mut, old: tile.Mut, g: tile.Tensor):
        s = slice(i := tile.block_id(0) * 8, i + 8)
        old[s] = p[s]
        m[s] = 2 * m[s].load() + g[s].load()
        p[s] -= m[s]
        part = m[s]
        part *= 3

    p, m, g, old = whole(13), whole(13, seed=1), whole(13, seed=2), poison(13)
    expected = p - (2 * m + g), 3 * (2 * m + g), p.copy()
    step[2](p, m, old, g)
    assert_equal([p, m, old], expected)


def test_assigning_to_a_piece(device):
    @tile.entry
    def fill(out: tile.Out, x: tile.Tensor, n: int):
        out[...] = x.view_like(out)
        out[0] = 7
        out[:, 1:3] *= 2
        for _ in range(n):
            out += 1

    x = whole((3, 6))
    out = fill(tile.partition(poison((3, 6)), (2, 4)), x, 2)
    x[::2] = 7
    x[:, [1, 2, 5]] *= 2
    assert_equal(out, x + 2)


EXPRESSIONS = [
    lambda x, k, s: 2 * x[s] - x[k[s]],
    lambda x, k, s: -x[s] * (x[s] == k[s]) + (x[s] != 1) + (k[s] < x[s]),
    lambda x, k, s: np.where(x[s] > 0, np.abs(k[s]), x[s].sum()),
    lambda x, k, s: np.stack([x[s], x[::-1][s]]).max(axis=0) + x[s].astype(np.float32),
    lambda x, k, s: x[k[s.start] : k[s.start] + 4],
]


@pytest.mark.parametrize("function", EXPRESSIONS)
def test_a_window_serves_as_its_tile(cpu, function):
    @tile.entry
    def kernel(out: tile.Out, x: tile.Tensor, k: tile.Tensor):
        out.store(function(x, k, slice(i := out.origin[0], i + 4)))

    x, k = whole(8), np.array([2, 4, 0, 1, 3, 3, 7, 0])
    expected = [function(x, k, slice(i, i + 4)) for i in (0, 4)]
    assert_equal(kernel(tile.partition(poison(8), (4,)), x, k), np.concatenate(expected))


def test_a_container_holds_the_view_and_not_its_tile(cpu):
    @tile.entry
    def kernel(a: tile.Out, b: tile.Out, ms: list[tile.Mut]):
        outs = [a]
        outs.append(b)
        for out, (other, _) in zip(outs, itertools.product(outs[::-1], [0])):
            out[:2], other[2:] = 1, 2
        functools.reduce(lambda first, _: first, outs).store(a.at[0].set(b[3]) + 1)
        outs[1] += 10
        ms[0][:2] += b[:2]

    m = np.zeros(2, np.float32)
    a, b = kernel(*(tile.partition(poison(4), (4,)) for _ in range(2)), [m])
    assert (a.tolist(), b.tolist(), m.tolist()) == ([3, 2, 3, 3], [11, 11, 12, 12], [11, 11])


def test_an_element_is_read_again_after_a_write(device):
    @tile.entry
    def kernel(x: tile.Mut, n: int):
        first = x[0]
        if n:
            x[n - 1] = 5
        x[1], x[2] = first, x[0]

    kernel[1](x := np.ones(3, np.int32), 1)
    assert x.tolist() == [5, 1, 5]


def test_an_update_is_one_load_and_one_store():
    @tile.entry
    def bump(x: tile.Mut, i: int):
        x[i - 1 : i + 7, ::2][:, :4] += 1

    ir = bump[1].compile(tile.spec((16, 16), tile.f32), 3).ir
    assert (ir.count("load("), ir.count("store(")) == (1, 1)


@tile.entry
def overlap_add(y: tile.Mut, tiles: tile.Mut, peaks: tile.Mut, frames: tile.Tensor):
    n = tile.block_id(0)
    frame = frames[n, :8].load()
    y[2 * n - 3 : 2 * n + 5].atomic_add(frame)
    tiles.partition((1, 8)).atomic_add((n % 2, 0), frame, mask=frame > 0)
    peaks[tile.arange(2) * 2, :8].atomic_max(frame)


def test_atomics_of_all_blocks(device):
    frames = whole((5, 7), tile.i32)
    y, tiles, peaks = (np.zeros(shape, np.int32) for shape in (9, (2, 6), (3, 8)))
    overlap_add[5](y, tiles, peaks, frames)
    assert_equal(y, sum(np.pad(f, (2 * n, 8 - 2 * n)) for n, f in enumerate(frames))[3:12])
    assert_equal(tiles, [frames[n::2, :6].clip(0).sum(axis=0) for n in (0, 1)])
    assert_equal(peaks, np.outer([1, 0, 1], [*frames.max(axis=0, initial=0), 0]))


def test_atomics_give_the_old_values_with_the_windows_gaps(device):
    @tile.entry
    def swap(old: tile.Mut, x: tile.Mut, i: int):
        old[0, :4] = x[i : i + 4].atomic_exchange(7).fill(-1)
        old[1, :4] = x[i + 1 : i + 5].atomic_cas(7, 8).fill(-1)
        old[2, :4] = x.partition((4,)).atomic_cas((1,), expected=5, t=9).fill(-1)

    old, x = np.zeros((3, 4), np.int32), np.arange(6, dtype=np.int32)
    swap[1](old, x, -2)
    assert old.tolist() == [[-1, -1, 0, 1], [-1, 7, 7, 2], [4, 5, -1, -1]]
    assert x.tolist() == [8, 8, 2, 3, 4, 9]


def run(tmp_path, code):
    """Runs a statement on a piece `v`, and on `x`, which is a `Mut`; and gives both."""
    source = f"""def kernel(v: tile.Out, x: tile.Mut, y: tile.Tensor, n: int = 2):
    rows, columns, t, value, i = tile.arange(2), tile.arange(3), v.load(), 9, n
    mask, indices, index, shape = t > 5, (rows[0], columns[0]), (0, 0), (4, 4)
    v.store(t); x[0, 0] = x[0, 0]
    result = 0
    {code}
"""
    (path := tmp_path / "kernel.py").write_text(source)
    exec(compile(source, path, "exec"), scope := {"tile": tile})
    v, x, y = (np.arange(16).reshape(4, 4) for _ in range(3))
    tile.entry(scope["kernel"])(tile.partition(v, (4, 4)), x, y)
    return v, x


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("v[rows[:, None]].load()", re.escape(advice.VIEW_INDICES)),
        ("v[None, rows, rows]", re.escape(advice.VIEW_INDICES)),
        ("v[mask] = 0", re.escape(advice.VIEW_MASKS)),
        ("v[t / 2]", "integers, not an f32 tile"),
        ("x[rows].sum()", "load a tile first"),
        ("tile.exp(x[:2])", "load a tile first"),
        ("x[:2] == t", "load a tile first"),
        ("v.fill(0)", "has no `fill`"),
        ("x[:] = 0", r"axis 0 of the view `x` is known only at run time; slice"),
        ("x += 1", r"known only at run time"),
        ("x[rows].atomic_add(1)", r"axis 1 of the view `x` is known only at run time"),
        ("y[:4, :4] += 1", "read-only"),
        ("y.partition(shape).atomic_add(index, 1)", "read-only"),
        ("v[:2] = t", "cannot store an i64 tile of shape .4, 4. to a piece of shape .2, 4."),
        ("v[:2] /= 2", "convert it first"),
        ("x.atomic_add(index)", r"write .atomic_add\(indices, t\)"),
        ("x.partition(shape).atomic_add(t)", "needs the index of a tile first"),
        ("x[0, 0].atomic_add(1)", r"v.atomic_add\(\(i, j\), value\)"),
        ("v[:1].atomic_add(1, mask=mask)", "is no mask for"),
        ("v[::2].origin", "ask the tile.Out parameter itself"),
        ("y[rows].load_like(v)", "index the view by those"),
        ("v[n:][::-1]", "reverse it first"),
    ],
)
def test_a_mistake_is_an_error_at_its_line(cpu, tmp_path, code, message):
    with pytest.raises(tile.CompileError, match=message) as caught:
        run(tmp_path, code)
    assert caught.value.location.line == 6


X = np.arange(16).reshape(4, 4)
SUGGESTIONS = {
    "v[rows[:, None], columns]": ("x[:2, :3] = -{}", lambda v, x: x[:2, :3] == -X[:2, :3]),
    "tile.arange(n)": ("n = 4; x[0, :4] = -v[1, {}]", lambda v, x: x[0] == -X[1]),
    "v[rows][:, columns]": ("x[2:4, 1:4] = {}", lambda v, x: x[2:, 1:] == X[:2, :3]),
    "v.store(tile.where(mask, value, v.load()))": ("{}", lambda v, x: v == np.where(X > 5, 9, X)),
    "v.gather(indices, mask)": ("x[:4, :4] = {}", lambda v, x: x == np.where(X > 5, 0, X)),
    "v.atomic_add((i, j), value)": ("j = 1; {}", lambda v, x: v[2, 1] == 18),
}


def test_every_suggestion_does_what_it_says(cpu, tmp_path):
    texts = advice.VIEW_INDICES + advice.VIEW_MASKS + advice.ATOMICS
    for number, suggestion in enumerate(re.findall("`(.*?)`", texts)):
        code, holds = SUGGESTIONS[suggestion]
        (folder := tmp_path / str(number)).mkdir()
        assert np.all(holds(*run(folder, code.format(suggestion)))), suggestion
    assert number + 1 == len(SUGGESTIONS)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("x[i : i + 64, :64] = 0", np.where(X < 8, X, 0)),
        ("x.partition(shape).atomic_add(index, t)", 2 * X),
        ("x[:2, :4] = v[::-1][n:].partition((2, 4)).load((0, 0))", X[[1, 0, 2, 3]]),
        ("x[:4, :4] = y[y[:4, 0].load() // 8, :4].load()", X[[0, 0, 1, 1]]),
    ],
)
def test_what_the_other_errors_say_to_write(cpu, tmp_path, code, expected):
    assert_equal(run(tmp_path, code)[1], expected)
