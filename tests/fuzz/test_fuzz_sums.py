"""Random kernels that add to sums, in loops and branches, under random limits on the workspace.

Each also runs as plain Python, on NumPy arrays of small integers, so any order gives the same bits.
TILEDSL_FUZZ_SUMS=N runs N of them, and TILEDSL_FUZZ_SEED picks others.
"""

import itertools
import os
import random
import runpy
import types

import numpy as np
import pytest
from support import assert_equal, poison, whole, wide

import tiledsl as tile
from tiledsl.codegen.sums import planning, promotion

COUNT = int(os.environ.get("TILEDSL_FUZZ_SUMS", 12))
SEED = os.environ.get("TILEDSL_FUZZ_SEED", "0")
DTYPES = [tile.f32, tile.f32, tile.f32, tile.bf16, tile.f16, tile.f64, tile.i32, tile.i8, tile.i64]
HEAD = """\
import tiledsl as tile

def kernel(s0: tile.Sum, s1: tile.Sum, x: tile.Tensor, labels: tile.Tensor, n: int):
    def values(shape, seed):
        '''Those past the end of `x` are missing.'''
        if not shape:
            return x[seed % 3, 0, 0, 0]
        source = x[seed % 3][(0,) * (3 - len(shape))]
        return source.partition(shape).load((seed % 2,) * len(shape))
"""


class Model:
    """A view of NumPy's. What is missing is 0, which adds nothing either."""

    def __init__(self, array, spans=None, tile_shape=None):
        self.array, self.spans, self.tile_shape = array, spans, tile_shape

    @property
    def T(self):
        return Model(self.array.T)

    def reshape(self, shape):
        return Model(self.array.reshape(shape))

    def __iadd__(self, t):
        self.add(t)

    def __setitem__(self, key, added):
        assert added is None

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if key and all(np.ndim(item) or getattr(item, "stop", None) is not None for item in key):
            return Model(self.array, [np.r_[item] for item in key])
        if any(type(i) is int and not 0 <= i < size for i, size in zip(key, self.array.shape)):
            return Model(np.zeros(self.array.shape[sum(type(i) is int for i in key) :], int))
        return Model(self.array[key if ... in key else (*key, ...)])

    def partition(self, shape):
        return Model(self.array, tile_shape=shape)

    def places(self, index):
        spans = [i * size + np.arange(size) for i, size in zip(index, self.tile_shape or ())]
        return np.ix_(*(spans or self.spans or ()))

    def load(self, index):
        padded = np.pad(self.array, [(0, 2 * size) for size in self.tile_shape])
        return padded[self.places(index)]

    def add(self, *index_and_tile):
        *index, t = index_and_tile
        self.scatter_add(self.places(*index or [()]), t)

    def scatter_add(self, indices, t, mask=True):
        t, mask, *indices = np.broadcast_arrays(getattr(t, "array", t), mask, *indices)
        for index, size in zip(indices, self.array.shape):
            mask = mask & (index >= 0) & (index < size)
        if indices:
            np.add.at(self.array, tuple(index[mask] for index in indices), t[mask])
        else:
            self.array += t


class Writer:
    def __init__(self, rng, grid):
        self.pick, self.lines = rng.choice, []
        self.blocks = [f"tile.block_id({axis})" for axis in range(len(grid))]
        self.pieces = [
            [self.pick([1, 3, 4, 8]) for _ in range(self.pick([0, 1, 1, 2, 2, 3]))] for _ in "01"
        ]
        self.homes = [
            rng.sample([*self.blocks, "0", "0", "0"], len(piece)) for piece in self.pieces
        ]
        """The index that most additions to each sum use, so that many kernels are regular."""
        self.wildness = self.pick([0, 0, 1, 3])
        for number in (0, 1):
            self.statement(number, self.blocks, 1)
        for _ in range(self.pick([0, 0, 1, 3])):
            self.statement(self.pick([0, 1]), self.blocks, 1)

    def index(self, names):
        a, b = self.pick(names), self.pick(names)
        forms = [a, a, a, f"{a} // 2", f"2 * {a}", f"2 * {a} + 1", f"{a} + {b}", f"{a} + n"]
        return self.pick([*forms, f"3 - {a}", f"{a} - 1", f"labels[{a} % 4]", "1", "n"])

    def statement(self, number, names, depth):
        kind = self.pick(["add", "add", "add", "for", "if"]) if depth < 4 else "add"
        if kind == "add":
            self.lines.append("    " * depth + self.addition(number, names))
            return
        if kind == "for":
            bounds = self.pick(["3", "n", f"{self.pick(names)}", "0, 5, 2", "2, -1, -1"])
            head, names = f"for k{depth} in range({bounds}):", [*names, *[f"k{depth}"] * 3]
        else:
            head = f"if ({self.index(names)}) % 3 != {self.pick([0, 1])}:"
        for line in [head, *["else:"] * (kind == "if" and self.pick([0, 0, 1]))]:
            self.lines.append("    " * depth + line)
            for each in [number, *[self.pick([0, 1])] * self.pick([0, 0, 1])]:
                self.statement(each, names, depth + 1)

    def narrowed(self, view, shape, index, names):
        """Another view, with the shape and the index of a tile of it."""
        same_rank = ["", "[1:]", "[::2]", "[1::2]", "[..., ::3]"]
        first, second = (view + self.pick(same_rank) for _ in "12")
        chosen = f"({first} if ({self.index(names)}) % 2 == 0 else {second})"
        return self.pick(
            [
                (f"{first}.T", shape[::-1], index[::-1]),
                (first, shape, index),
                (chosen, shape, index),
                (f"{first}[{index[0]}]", shape[1:], index[1:]),
                (f"{view}.reshape((-1,))", shape[-1:], index[-1:]),
                (f"{view}[None]", [2, *shape], ["0", *index])
                if len(shape) < 3
                else (view, shape, index),
            ]
        )

    def addition(self, number, names):
        view, shape, index = f"s{number}", list(self.pieces[number]), list(self.homes[number])
        kind = "tile"
        for _ in range(self.pick(range(self.wildness + 1)) if shape else 0):
            index[self.pick(range(len(index)))] = self.index(names)
            kind = self.pick(["tile", "tile", "tile", "window", "window", "rows", "scatter"])
        if shape and self.wildness and self.pick([0, 1]):
            view, shape, index = self.narrowed(view, shape, index, names)
        t = f"values({tuple(shape)}, {' + '.join(self.pick(names) for _ in '12')})"
        if not shape:
            return f"{view}.add({t})"
        if kind in ("window", "rows"):
            starts = [
                f"({i}) * {self.pick([size, size, 2])} - {self.pick([0, 0, 1])} + n - 1"
                for i, size in zip(index, shape)
            ]
            windows = [f"{start} : {start} + {size}" for start, size in zip(starts, shape)]
            if kind == "rows":
                windows[0] = f"tile.iota({shape[0]}) // 2 + ({index[0]})"
            return f"{view}[{', '.join(windows)}]" + self.pick([f".add({t})", f" += {t}"])
        if kind == "scatter":
            axes = ["".join(", None" for _ in shape[axis + 1 :]) for axis in range(len(shape))]
            places = [
                f"tile.iota({size})[:{axis}] // 2 + ({i})"
                for i, size, axis in zip(index, shape, axes)
            ]
            return f"{view}.scatter_add(({', '.join(places)},), {t}, tile.iota({shape[-1]}) != 1)"
        return f"{view}.partition({tuple(shape)}).add(({', '.join(index)},), {t})"


@pytest.mark.filterwarnings("ignore:.*(negative|starts below 0)")
@pytest.mark.parametrize("number", range(COUNT))
def test_random_sums(device, number, tmp_path, monkeypatch):
    rng = random.Random(f"{SEED} {number}")
    pick, most = rng.choice, 40 if device == "cuda" and number % 2 else 5
    grid = pick([(most,), (3,), (most, 2), (2, 3), (3, 1), (1, 2), (2, 2, 2), (1,)])
    writer = Writer(rng, grid)
    source = HEAD + "\n".join(writer.lines) + "\n"
    (tmp_path / "kernel.py").write_text(source)
    function = runpy.run_path(str(tmp_path / "kernel.py"))["kernel"]
    print(source)
    for name, choices in {
        "ENOUGH_BLOCKS": [1, 2, 3, 512],
        "MOST_BYTES": [0, 512, 1 << 28, 1 << 28],
        "MOST_SPREAD": [2, 32],
    }.items():
        monkeypatch.setattr(planning, name, pick(choices))
    monkeypatch.setattr(promotion, "ROOM", pick([0, 1 << 14, 1 << 14]))
    monkeypatch.setattr(promotion, "LARGEST_TOTAL", 8)

    def extent(size, home):
        tiles = grid[writer.blocks.index(home)] if home in writer.blocks else 1
        return max(size * tiles + pick([0, 0, 0, -1, -2, 3]), 1)

    shapes = [tuple(map(extent, *pair)) for pair in zip(writer.pieces, writer.homes)]
    totals = [np.asarray(poison(shape, pick(DTYPES)), order=pick("CCF")) for shape in shapes]
    x = whole((3, *(pick([5, 7, 16]) for _ in range(3))), tile.i8, seed=number)
    labels, n = np.array([2, 0, 2, 1]), pick([0, 1, 2])
    tile.entry(function)[grid].options(ordered=pick([True, True, False]))(*totals, x, labels, n)

    expected = [np.zeros(shape, int) for shape in shapes]
    for block in itertools.product(*map(range, grid)):
        names = types.SimpleNamespace(block_id=block.__getitem__, iota=np.arange)
        model = types.FunctionType(function.__code__, {"tile": names})
        model(*map(Model, [*expected, x.astype(int)]), labels.tolist(), n)
    for total, exact in zip(totals, expected):
        assert_equal(total, (wide(exact) if total.dtype.kind != "i" else exact).astype(total.dtype))
