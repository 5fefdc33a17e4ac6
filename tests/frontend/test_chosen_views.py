"""A run-time `if` chooses between views or pointers, and a loop carries them."""

import numpy as np
import pytest
from support import assert_equal, poison, whole

import tiledsl as tile

pytestmark = pytest.mark.filterwarnings("error::tiledsl.CompileWarning")


def found_in_a_loop(a, b, xs, p, at, n):
    for i in range(len(xs)):
        if xs[i].shape[0] == 3 + n:
            return xs[i][1:]
    return a[0]


def walk(a, b, xs, p, at, n):
    v, other = a[:, 1], b[0, 1]
    for _ in range(n + 1):
        v, other = other[1:], v[::-1]
    return v


def halve(a, b, xs, p, at, n):
    v = a.reshape(-1)
    while v.size > 2 + 4 * n:
        v = v[1::2]
    return v


def turn(a, b, xs, p, at, n):
    v = a
    for _ in range(n):
        v = v.T[1:]
    return v[1]


def nested(a, b, xs, p, at, n):
    v = b[1, 0]
    for i in range(3):
        for j in range(i):
            if i + j == n + 1:
                v = a[at[j]]
                break
        if i == n:
            continue
        v = v[1:]
    return v


CHOICES = {
    "arrays": lambda a, b, xs, p, at, n: a[1] if n else b[1, :, 2],
    "parts": lambda a, b, xs, p, at, n: a[at[0], 2:] if n == 1 else a[at[1], :3],
    "axes": lambda a, b, xs, p, at, n: (a if n else a.T)[2],
    "three": lambda a, b, xs, p, at, n: xs[at[1]] if n == 0 else p[n:] if n == 1 else a[0, ::2],
    "rows": lambda a, b, xs, p, at, n: (a[[3, 0]] if n else b[1][[1, 2]])[:, 1],
    "indexed": lambda a, b, xs, p, at, n: (a, b[0])[0][0] if n > 1 else (a if n else b[0])[at[1]],
    **{each.__name__: each for each in (found_in_a_loop, walk, halve, turn, nested)},
}


@tile.entry
def negate(
    seen: tile.Mut,
    a: tile.Mut,
    b: tile.Mut,
    xs: list[tile.Mut],
    p: tile.Pointer[tile.i32],
    at: tile.Tensor,
    n: int,
    choose: tile.Const[object],
):
    view = choose(a, b, xs, tile.view(p, (6,)), at, n)
    tiles = view.partition((16,))
    seen[0], seen[1:17] = view.size, tiles.load((0,), pad=0)
    tiles.store((0,), -tiles.load((0,)))
    a[0, 0], b[0, 0, 0] = a[0, 0], b[0, 0, 0]


def arrays():
    shapes = [(5, 6), (2, 3, 7), (4,), (3,), (6,)]
    return [np.int32(100 * n + 1 + np.arange(np.prod(s))).reshape(s) for n, s in enumerate(shapes)]


@pytest.mark.parametrize("name", CHOICES)
def test_the_view_is_the_one_that_python_would_have(device, name):
    choose, at = CHOICES[name], np.array([2, 1])
    for n in range(3):
        (a, b, *xs, p), before, seen = arrays(), arrays(), np.zeros(17, np.int32)
        negate[1](seen, a, b, xs, p, at, n, choose)
        expected = choose(*before[:2], before[2:4], before[4], at, n)
        assert seen.tolist() == [expected.size, *expected, *[0] * (16 - expected.size)]
        for after, old in zip((a, b, *xs, p), before):
            assert_equal(after, np.where(np.isin(old, expected), -old, old))


@tile.entry
def smooth(a: tile.Mut, b: tile.Mut, sweeps: int):
    source, target = a, b
    for _ in range(sweeps):
        target[:256] = source[-1:255].load(pad=0) + source[1:257].load(pad=0)
        source, target = target, source
    a[:256] = source[:256]


@pytest.mark.parametrize("sweeps", [0, 3])
def test_buffers_that_change_places_keep_program_order(device, sweeps):
    a, b = whole(200), poison(200)
    expected = a.copy()
    for _ in range(sweeps):
        expected = np.convolve(expected, [1, 0, 1], "same")
    smooth[1](a, b, sweeps)
    assert_equal(a, expected)


def test_windows_pieces_and_partitions_keep_their_tiles(device):
    @tile.entry
    def choose(a: tile.Out, b: tile.Out, x: tile.Tensor, y: tile.Tensor):
        i = tile.block_id(0)
        out = a if i % 2 else b
        window = x[4 * i - 6 : 4 * i - 2] if i else y.view_like(a)
        tiles = (x if i < 2 else y).partition((4,))
        for _ in range(i):
            tiles = y.partition((4,)) if i == 1 else tiles
        out.store(window.load(pad=0) + tiles.load((i,)))

    x, y = np.arange(1, 11), np.arange(1, 11) * 100
    a, b = choose(*(tile.partition(np.zeros(10, np.int64), (4,)) for _ in range(2)), x, y)
    assert a.tolist() == [0, 0, 0, 0, 500, 600, 701, 802, 0, 0]
    assert b.tolist() == [101, 202, 303, 404, 0, 0, 0, 0, 903, 1004]


@tile.entry
def bump(out: tile.Out, p: tile.Pointer[tile.f32], q: tile.Pointer[tile.f32], n: int):
    total, here, there = tile.zeros(128), p if tile.block_id(0) else q, q
    for _ in range(n):
        total += tile.view(here, (128,)).load()
        here, there = there + 128, here
    out.store(total)


def test_pointers(device):
    p, q = whole((3, 128)), whole((3, 128), seed=1)
    out = bump(tile.partition(poison(256), (128,)), p, q, 3)
    assert_equal(out, np.concatenate([q[0] + 2 * q[1], p[0] + q[1] + p[1]]))


def test_what_all_choices_allow_still_loads_in_vectors():
    @tile.entry
    def chunks(out: tile.Out, a: tile.Tensor, b: tile.Tensor):
        total, rest = tile.zeros(512), (a if tile.block_id(0) % 2 else b)[1]
        while rest.size:
            total += rest[:512].load(pad=0)
            rest = rest[512:]
        out.store(total)

    x = tile.spec((2, 2048), tile.f32)
    out = tile.partition(tile.spec(1024, tile.f32), (512,))
    assert "f32[512] of a or b: vectors of 4" in chunks.compile(out, x, x).explain()
    assert "of a or b: single" in chunks.compile(out, x, tile.spec((2, 2047), tile.f32)).explain()
    out = tile.partition(tile.spec(256, tile.f32), (128,))
    assert "vector=4" in bump.compile(out, x, x, 3).scheduled_ir.split("load(")[1].split("\n")[0]


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_a_chosen_factor(monkeypatch, compiling, target):
    @tile.entry
    def product(z: tile.Out, x: tile.Tensor, y: tile.Tensor, w: tile.Tensor):
        xs = (x if tile.block_id(0) else y[::2]).partition((64, 32))
        acc = tile.zeros(z.shape)
        for k in range(xs.count[1]):
            acc = tile.mma(xs.load((0, k)), w.partition((32, 16)).load((k, 0)), acc)
        z.store(acc)

    monkeypatch.setenv("TILEDSL_TARGET", target if compiling == "sim" else "")
    x, y, w = (whole(s, tile.f16, n) for n, s in enumerate([(64, 72), (128, 72), (72, 16)]))
    z = tile.partition(poison((128, 16)), (64, 16))
    assert "of y or x: cp.async" in product.compile(z, x, y, w).explain().replace(
        "x or y", "y or x"
    )
    assert_equal(product(z, x, y, w), np.float32([*y[::2], *x]) @ np.float32(w))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda m, x, h, n: (m if n else h).shape, "one dtype and rank"),
        (lambda m, x, h, n: (m if n else m[0]).shape, "one dtype and rank"),
        (lambda m, x, h, n: (m if n else 0).shape, "one dtype and rank"),
        (lambda m, x, h, n: (m if n else m[[0, 1]]).shape, "as many indices"),
        (
            lambda m, x, h, n: (m.partition((1, 2)) if n else m.partition((2, 2))).count,
            "tile shape",
        ),
        (lambda m, x, h, n: (m if n else x)[:2, :2].store(1), "read-only"),
        (lambda m, x, h, n: (m[0, :2] if n else m[0, :3]).load(), "known only at run time"),
    ],
)
def test_mistakes(cpu, use, message):
    @tile.entry
    def kernel(m: tile.Mut, x: tile.Tensor, h: tile.Tensor, n: int):
        use(m, x, h, n)

    with pytest.raises(tile.CompileError, match=message):
        kernel[1](whole((4, 4)), whole((4, 4)), whole((4, 4), tile.f16), 1)


def test_a_loop_cannot_change_a_views_rank(cpu):
    @tile.entry
    def kernel(x: tile.Tensor, n: int):
        for _ in range(n):
            x = x[None]
        print(x.size)

    with pytest.raises(tile.CompileError, match=r"before the loop.* one dtype and rank"):
        kernel[1](whole(4), 1)


def test_a_choice_is_not_work_in_place(cpu):
    @tile.entry
    def kernel(out: tile.Out, x: tile.Tensor, y: tile.Tensor, n: int):
        out.store((x if n else y)[:4].load())

    x, y = whole(8), whole(8)
    with pytest.raises(tile.LaunchError, match="shares memory with `y`"):
        kernel(tile.partition(y, (4,)), x, y, 1)
