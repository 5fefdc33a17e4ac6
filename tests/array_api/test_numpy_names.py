"""Each expression gives in a kernel what it gives on the host, where `np` is NumPy itself."""

import functools
import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from support import apply, assert_close, assert_equal, normal, softmax, whole, wide

import tiledsl as tile

ELEMENTWISE = {
    "add": lambda a, b: np.subtract(np.add(a, b), np.multiply(a, np.square(b))),
    "negative": lambda a, b: np.negative(a) + np.positive(b) * np.sign(a),
    "floor_divide": lambda a, b: np.floor_divide(a, 3) + np.remainder(b, -3),
    "divide": lambda a, b: np.trunc(np.divide(a, 2)) + np.reciprocal(np.copysign(2.0 + 0 * a, b)),
    "equal": lambda a, b: np.equal(a, b) * 1 + np.not_equal(a, 1) * 2 + np.signbit(b) * 4,
    "less": lambda a, b: np.less(a, b) * 1 + np.less_equal(a, b) * 2,
    "greater": lambda a, b: np.greater(a, b) * 1 + np.greater_equal(a, b) * 2,
    "logical": lambda a, b: np.logical_and(a, b) * 1 + np.logical_or(a, np.logical_not(b)) * 2,
    "logical_xor": lambda a, b: np.logical_xor(a, b) * 1 + np.isfinite(a) * 2,
    "bits": lambda a, b: np.bitwise_or(
        np.bitwise_and(np.left_shift(a.astype(int), 2), np.invert(np.astype(b, np.int8))),
        np.bitwise_xor(np.right_shift(b.astype(np.int16), 1), 5),
    ),
    "like": lambda a, b: np.zeros_like(a) + np.ones_like(b, np.int8) + np.full_like(a, 3) + a,
    "triangles": lambda a, b: np.tril(a, -1) + 2 * np.triu(b, 2) + np.triu(a > 0),
    "clip": lambda a, b: a.clip(-1, 2) + np.clip(b, None, 1) + b.round() + np.float32(2),
}
ALONG_AXES = {
    "sum": lambda a, b: np.sum(a, axis=1) + b.sum(1) + a.max(1) - b.min(axis=-2),
    "mean": lambda a, b: a.mean(axis=(0, 2), keepdims=True) + np.mean(b, (0, 2), keepdims=True),
    "any": lambda a, b: a.all(0) * 1 + (b > 2).any(0) * 2 + np.count_nonzero(a, 0) + b.prod(0),
    "argmax": lambda a, b: a.argmax(1) + 10 * np.argmin(b, axis=1),
    "cumsum": lambda a, b: a.cumsum(2) + b.cumprod(0),
    "var": lambda a, b: a.var(axis=2) + np.var(b, 2, ddof=1) + np.std(a, -1, correction=2),
    "std": lambda a, b: a + b.std() + a.var(1, keepdims=True),
    "matmul": lambda a, b: np.matmul(a, b.mT) + a @ np.matrix_transpose(a),
    "vecdot": lambda a, b: np.vecdot(a, b[0], axis=-2),
    "dot": lambda a, b: a[0].dot(b[1].T) + np.dot(a[1], b[0, 0]) + np.dot(a[0, :, :1], 2),
    "dot of batches": lambda a, b: np.dot(a, b.mT),
    "tensordot": lambda a, b: np.tensordot(a, b, ([2, 0], [2, 0])) + np.tensordot(a[0], b[1]),
    "einsum": lambda a, b: np.einsum("bik,bjk->jbi", a, b) + np.einsum("bik,bjk->bi", a, b),
    "einsum implied": lambda a, b: np.einsum("...ji,...jk", a, b) + np.einsum("kj,ki", a[0], b[1]),
    "einsum chain": lambda a, b: np.einsum("bik, jk, b -> ij", a, b[0], b[:, 0, 0]),
    "einsum of one": lambda a, b: np.einsum("i...k->k...", a) + np.einsum("ijk,ijk", a, b),
    "einsum outer": lambda a, b: np.einsum("i,jk->kij", a[0, 0], b[0]),
    "isin": lambda a, b: np.isin(a, b[0, 0]) * 1 + np.isin(b, [0, 3], invert=True) * 2,
    "searchsorted": lambda a, b: (
        np.searchsorted(np.sort(b[0, 0]), a) + 10 * np.searchsorted((-1, 0, 2), a, side="right")
    ),
    "take_along_axis": lambda a, b: np.take_along_axis(a, b.astype(int) % 3, 1),
    "sorted by another": lambda a, b: np.take_along_axis(a, np.argmax(b, 2, keepdims=True), 2),
    "diag": lambda a, b: np.diag(a[0, 0]) + np.diag(a[0].T @ b[0]),
    "where": lambda a, b: (
        a.sum(1, where=b > 0, initial=2)
        + a.prod(1, where=b > 0)
        + a.max(1, where=b > 0, initial=-1) * a.min(1, initial=1)
        + a.mean(1, where=(b > 0) | (b == b.max(1, keepdims=True)))
        + (a.all(1, where=b > 0) ^ a.any(1, where=b > 2))
    ),
    "bincount": lambda a, b: np.bincount(abs(a).astype(int).ravel(), b.ravel(), 6),
    "diff at the ends": lambda a, b: np.diff(a, prepend=0.5).sum(0),
    "ufuncs": lambda a, b: (
        np.logaddexp.reduce(a, 1) + np.fmax.accumulate(b, 1).sum(1) + np.nanstd(a, 1)
    ),
    "tables": lambda a, b: np.interp(a, [-2, 0, 3], b[0, 0, :3]) + np.quantile(b, 0.3, 0),
    "exponents": lambda a, b: np.ldexp(*np.frexp(a / 3)) + np.bitwise_count(b.astype(np.int16)),
    "diff": lambda a, b: np.diff(a, 2) + np.diff(b > 0)[..., :-1],
}
MOVES = {
    "tile index": lambda a, b: a[b[0].astype(int) % 2 - 1] + a[1, :, b[0].astype(int)][..., None],
    "tile index inside": lambda a, b: a[:, None, b[0, :2].astype(int) % 3, 1],
    "take": lambda a, b: np.take(a, b[0].astype(int) * 7) + a.take([1, -1, 0], 1)[0],
    "diagonals": lambda a, b: np.diag(np.diag(a[0], 2), -1) + np.diag(np.diag(b[0], 1), 1),
    "ravel": lambda a, b: np.ravel(a) + b.flatten() + a.size,
    "squeeze": lambda a, b: np.expand_dims(a, (0, -2)).squeeze(0) + b[:1, :1].squeeze(),
    "transpose": lambda a, b: a.transpose(2, 0, 1) + np.permute_dims(b, (2, 0, 1)),
    "reversed axes": lambda a, b: a.transpose() + np.transpose(b) + a.swapaxes(0, -1),
    "moveaxis": lambda a, b: np.moveaxis(a, (0, 1), (-1, 0)),
    "broadcast": lambda a, b: np.broadcast_to(a[0], b.shape) + np.broadcast_arrays(a[:, :1], b)[0],
    "meshgrid": lambda a, b: np.stack(np.meshgrid(a[0, 0], b[0, :, 0], a[:, 0, 0])),
    "meshgrid ij": lambda a, b: np.stack(np.meshgrid(a[0, 0], b[0, :, 0], indexing="ij")),
    "concat": lambda a, b: np.concat([np.concatenate((a, b), 1), a[0]], axis=None),
    "unstack": lambda a, b: np.stack(np.unstack(a, axis=1)[::-1]),
    "roll": lambda a, b: np.roll(a, 7) + np.roll(b, (1, -2), (0, 2)) + np.roll(a, 6, (1, -1)),
    "repeat": lambda a, b: np.concat([a.repeat(2, 1).ravel(), np.repeat(b, 3)]),
    "tile": lambda a, b: np.tile(a[0], (2, 1, 3)) + np.tile(b, 3),
    "pad": lambda a, b: np.pad(a[0], ((1, 0), (2, 3)), constant_values=7) + np.pad(b[0, 0], (2, 3)),
    "flat": lambda a, b: a.cumsum() + np.sort(b, None) + np.diff(b.ravel(), append=1),
    "decimals": lambda a, b: (a / 7).round(2) + np.round(b.astype(int) * 17, -1),
    "constants": lambda a, b: a.reshape(np.prod(a.shape[:2]), -1) * np.cumsum([1, 2, 3, 4, 0.5]),
    "grids": lambda a, b: a * np.mgrid[:2, 1:7:2, 0:1:5j][2] + np.add(*np.ogrid[:3, 5:0:-1]),
    "joins": lambda a, b: np.c_[np.r_[a[0, 0], 7, :2], np.r_[b[0, 0], [1, 2, 3]]],
    "lists": lambda a, b: np.maximum(a, [0, 1, 2, 1, 0]) + np.add(b, 2**-30, dtype=float),
    "list operands": lambda a, b: [[1], [2], [3]] * a - (b == [0, 1, 2, 1, 0]),
    "outer": lambda a, b: np.outer(a[0], b[0, 0]),
    "argsort": lambda a, b: (a * 8 + np.asarray([0, 1, 2, 3, a[0, 0, 0] * 0 + 4])).argsort(),
}
SHAPE = 2, 3, 5


def check(function, dtype, tiles=None):
    a, b = (whole(SHAPE, dtype, seed) for seed in (1, 2))
    expected = function(a, b) if dtype.is_integer else function(wide(a), wide(b))
    # With gaps, the result is larger than the array, and its piece has to cover it.
    larger = function(*[np.ones(shape) for shape in tiles]).shape if tiles else None
    found = apply(function, a, b, shape=expected.shape, dtype=tile.f64, piece=larger, tiles=tiles)
    assert_close(found, expected, slack=1e-6)


@pytest.mark.parametrize("name", ELEMENTWISE | ALONG_AXES | MOVES)
def test_an_expression_has_numpys_value(name, device):
    check((ELEMENTWISE | ALONG_AXES | MOVES)[name], tile.f32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ELEMENTWISE | ALONG_AXES)
def test_gaps_have_no_effect(name, device):
    check((ELEMENTWISE | ALONG_AXES)[name], tile.f32, tiles=[(3, 4, 8)] * 2)


def test_gaps_move_with_their_positions(device):
    def moved(t):
        return tile.concat([tile.roll(t, 1), t.repeat(2), tile.tile(t, 2), tile.pad(t, 1)]).fill(-1)

    row = np.array([5, 6, -1], np.float32)
    expected = np.concat([np.roll(row, 1), row.repeat(2), np.tile(row, 2), np.pad(row, 1)])
    assert_equal(apply(moved, row[:2], shape=expected.shape, tiles=[(3,)]), expected)


def test_an_index_outside_gives_zero_and_a_missing_one_a_gap(device):
    t, index = np.array([5, -0.0, 7], np.float32), np.array([2, 1, 3, 4, -2, -5, 1 << 40, 0])
    found = apply(lambda t, i: t[i].fill(-1), t, index, shape=(9,), tiles=[(4,), (9,)])
    assert_equal(found, [7, 0, -1, 0, 7, 0, 0, 5, -1])
    assert np.signbit(found[1])
    far = np.array([(1 << 64) - 1, 0], np.uint64)
    assert_equal(apply(lambda t, i: t[i], t, far, shape=(2,)), [0, 5])


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted_puts_nan_last(side, cpu):
    row = np.array([-np.inf, 1, 1, np.inf, np.nan, np.nan])
    assert_equal(apply(lambda t: np.searchsorted(t, t, side), row), np.searchsorted(row, row, side))


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("arange", (5,)),
        ("arange", (9, -3, -4)),
        ("arange", (0.1, 1, 0.25)),
        ("arange", (1, 3.5)),
        ("linspace", (-0.3, 0.7, 7)),
        ("linspace", (0, 1, 4, False)),
        ("linspace", (2, 3, 1)),
        ("eye", (3,)),
        ("eye", (3, 5, -1)),
        ("asarray", (((1, 0.1), (True, -2)),)),
    ],
)
def test_a_new_tile_has_numpys_value_in_f64(name, args, device):
    expected, function = getattr(np, name)(*args), getattr(tile, name)
    found = apply(lambda _: function(*args), np.zeros(1), shape=expected.shape)
    assert_close(found, expected, slack=3e-16)


WEAK = {
    "diff": lambda i: np.diff(i * 0.07, prepend=0.1),
    "median": lambda i: np.median(i * 0.07, 0) + np.median(i) / 3 + np.median(i * 0.1, (1, 0)),
    "norm": lambda i: np.linalg.norm(i * 0.07, 3, 1) + np.linalg.norm(i),
    "vecdot": lambda i: np.vecdot(i * 0.07, i),
    "nan_to_num": lambda i: np.nan_to_num(i * 0.07),
    "mean": lambda i: np.mean(i * 0.07, where=i > 2),
    "like": lambda i: np.full_like(i * 0.5, 0.1) + np.ones_like(i / 2) * 0.3,
    "eye": lambda i: np.eye(3, 4, 1) * 0.1 + np.identity(3)[:, :1] / 3 + i,
    "isin": lambda i: np.isin(i + 2**24, [2.0**24, 2.0**24 + 3]),
    "searchsorted": lambda i: np.searchsorted([2.0**24 + 0.5, 2.0**24 + 4.5], i + 2**24),
}


@pytest.mark.parametrize("name", WEAK)
def test_python_floats_keep_their_digits(name, cpu):
    i = np.arange(1, 13).reshape(3, 4)
    expected = WEAK[name](i)
    found = apply(WEAK[name], i, shape=expected.shape, dtype=tile.f64)
    np.testing.assert_allclose(found, expected, rtol=1e-14)


@pytest.mark.parametrize(("dtype", "high"), [(np.int8, 120), (np.uint8, 240), (np.float16, 6e4)])
def test_steps_on_the_way_do_not_overflow_a_narrow_dtype(dtype, high, device):
    t = np.array([high, 0 if dtype is np.uint8 else -high, 2], dtype)
    line = apply(lambda t: np.linspace(t.max(), t.min(), 3), t, dtype=tile.f64)
    assert_equal(line, np.linspace(high, float(t.min()), 3))
    cubes = apply(lambda t: np.einsum("i,i,ij->j", t, t, tile.diag(t)), t, dtype=tile.f64)
    np.testing.assert_allclose(cubes, t.astype(float) ** 3, rtol=1e-7)


def test_a_shift_past_the_greatest_index_still_rolls(device):
    t = np.array([1, 2, 2**63 + 4], np.uint64)
    assert_equal(apply(lambda t: np.roll(t, t.max()), t), np.roll(t, (2**63 + 4) % 3))


def test_foreign_dtypes_serve_in_annotations_on_the_host_and_in_exports(compiling, tmp_path):
    torch = pytest.importorskip("torch")

    @tile.entry
    def kernel(out: tile.Pointer[np.float32], x: torch.float16, dtype: tile.Const[object]):
        assert x.dtype == np.dtype("f2") == x.dtype == np.dtype(x.dtype)
        tile.view(out, (1,))[0] = x.astype(dtype)

    out = tile.device.zeros(1, torch.float32)
    tile.export(tmp_path / "k", [kernel[1].compile(out, 1, d) for d in (np.int8, torch.float64)])
    loaded = tile.load_exported(tmp_path / "k")["kernel"]
    for dtype, expected in (torch.int8, 2), (np.float64, np.float16(2.7)), (np.dtype("i1"), 2):
        loaded[1](out, 2.7, dtype)
        assert out.numpy()[0] == expected


def test_scalars_have_the_dtype_that_is_called(cpu):
    def dtypes(t):
        assert tile.f16(2).dtype == np.float16 and np.uint8(t).dtype == tile.u8
        assert t.astype(float).dtype == tile.f64 and t.bitcast(np.int32).dtype == tile.i32
        assert tile.arange(3, dtype=bool).dtype == tile.bool and tile.arange(1.5).dtype == tile.f32
        return tile.zeros(1, ml_dtypes.bfloat16) + tile.f16(0.1)

    assert apply(dtypes, np.zeros(1, np.float32))[0] == np.float16(0.1)


IN_NUMPY = "acos asin atan acosh asinh atanh log10 hypot logaddexp sign cbrt"
MATH = {name: getattr(np, name) for name in IN_NUMPY.split()} | {
    "softplus": lambda x: np.logaddexp(x, 0),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
}


@pytest.mark.parametrize("dtype", [tile.f32, tile.f64])
@pytest.mark.parametrize("name", MATH)
def test_math_is_accurate_over_the_whole_range(name, dtype, device):
    info = np.finfo(dtype.numpy)
    near_one = 1 + np.outer([1, -1], np.geomspace(info.eps, 0.9, 40)).ravel()
    sizes = [*np.geomspace(info.tiny * 4, info.max / 4, 150), *near_one, *range(20), np.inf, np.nan]
    x = np.outer([1, -1], sizes).ravel().astype(dtype.numpy)
    arrays = [x, np.roll(x, 252 if name == "hypot" else 3)][: 1 + (name in ("hypot", "logaddexp"))]
    with np.errstate(all="ignore"):
        expected = MATH[name](*(each.astype(np.longdouble) for each in arrays))
        found = apply(getattr(tile, name, MATH[name]), *arrays)
        is_finite = np.isfinite(expected)
        assert_equal(found[~is_finite], expected[~is_finite])
        scale = abs(expected) + (name == "logaddexp")  # Its terms can cancel.
        ulps = 8 + (1.25 * np.minimum(abs(x), 100) if name in ("softplus", "silu") else 0)
        allowed = ulps * info.eps * scale + 100 * info.tiny * (name in ("softplus", "silu"))
        assert x[is_finite & ~(abs(found - expected) <= allowed)].tolist() == []


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_exponents_are_exact_over_the_whole_range(dtype, cpu):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal * 3, info.tiny, 1 + info.eps, 1.5, info.max, np.inf, np.nan]
    x = np.outer([1, -1], sizes).astype(dtype).reshape(-1, 1)
    reach = info.maxexp - info.minexp + info.nmant + 9
    n = np.r_[-reach:reach, 1 << 30, -1 << 30].astype(np.int32)
    with np.errstate(all="ignore"):
        assert_equal(apply(np.ldexp, x, n, shape=(len(x), len(n))), np.ldexp(x, n))
    for place, expected in enumerate(np.frexp(x)):
        assert_equal(apply(lambda t, place=place: np.frexp(t)[place], x), expected)


def test_powers_of_ten_have_whole_logarithms(device):
    for dtype, count in (np.float32, 11), (np.float64, 23):
        powers = np.array([10**n for n in range(count)], dtype)
        assert_equal(apply(tile.log10, powers), np.arange(count))


def test_math_keeps_narrow_floats_and_python_numbers(cpu):
    def mixed(t):
        assert tile.hypot(t, 2.0).dtype == tile.f16 and tile.atan(t.astype(int)).dtype == tile.f32
        return tile.asin(tile.full(1, 0.1)).astype(tile.f64) + tile.acos(0.3)

    found = apply(mixed, np.ones(1, np.float16), dtype=tile.f64)
    assert found[0] == pytest.approx(math.asin(0.1) + math.acos(0.3), rel=1e-15)


def test_softmax_and_logsumexp_skip_gaps_and_do_not_overflow(device):
    x = normal((3, 5)) + np.float32(200)
    x[0, 0] = -np.inf
    assert_close(apply(tile.softmax, x, piece=(4, 8), tiles=[(4, 8)]), softmax(x))
    x[1] = -np.inf
    found = apply(lambda t: tile.logsumexp(t, 1), x, shape=(3,), piece=(4,), tiles=[(4, 8)])
    np.testing.assert_allclose(found, np.logaddexp.reduce(wide(x), 1), rtol=2e-7)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda t: np.sum(t, 0, np.float32, None), "from 1 to 3 positional"),
        (lambda t: t.cumsum(0, np.float32, True), "all but axis and dtype by name"),
        (lambda t: np.broadcast(t, (2, 3)), "no counterpart"),
        (lambda t: np.subtract.reduce(t), "subtract.reduce has no counterpart"),
        (lambda t: np.exp(t, out=t), "there is no `out`"),
        (lambda t: np.average(t, weights=[1, 2, 3]), "the weights need"),
        (lambda t: np.quantile(t, 1.5), "from 0 to 1"),
        (lambda t: np.cross(t, t, axis=0), "vectors of 3"),
        (lambda t: np.convolve(t, t), "one axis"),
        (lambda t: np.interp(t, t[0], t[:, 0]), "has 3 points"),
        (lambda t: np.ldexp(t, t), "is an integer"),
        (lambda t: np.unpackbits(t), "takes u8"),
        (lambda t: np.array_split(t, 3), "into 3 parts"),
        (lambda t: np.mgrid[1:, :2], "have a stop"),
        (lambda t: tile.arange(t[0, 0]), r"arange\(start, start \+ 8\)"),
        (lambda t: tile.arange(3, 3), "is empty"),
        (lambda t: t.squeeze(0), "whose size is not 1"),
        (lambda t: np.pad(t, 1, "mean"), "only the mode"),
        (lambda t: np.pad(t, -1), "must be positive"),
        (lambda t: np.tril(t[0]), "expected a matrix"),
        (lambda t: np.vecdot(t, t[:, :1]), "vectors of 3 and 1"),
        (lambda t: np.tensordot(t, t.T), "cannot sum over axes"),
        (lambda t: t[tile.arange(2), tile.arange(3)], "do not broadcast"),
        (lambda t: np.take_along_axis(t, tile.arange(2), 0), "as many axes"),
        (lambda t: np.einsum("ii", t[:, :2]), "repeats a letter"),
        (lambda t: np.einsum("ij,jk", t, t), "`j` has sizes 3 and 2"),
        (lambda t: np.einsum("...j->j", t), "does not name"),
        (lambda t: np.einsum("ij->k", t), "no input has"),
        (lambda t: np.einsum("ij,j", t), "a tile for each input"),
        (lambda t: t.mean(dtype=int), "worked in floats"),
        (lambda t: t.max(where=t > 0), "give an `initial`"),
        (lambda t: np.cumulative_sum(t), "several axes"),
        (lambda t: np.bincount(t, minlength=2), "counts integers"),
        (lambda t: np.split(t, 2, 1), "3 positions into 2 equal"),
        (lambda t: np.repeat(t, [1, 2], 1), "cannot serve 3"),
        (lambda t: np.linalg.norm(t, 2), "None for a matrix"),
        (lambda t: t.clip(min=0, a_min=1), "multiple values"),
        (lambda t: np.diff(t, 3), "3 differences of 3"),
        (lambda t: tile.acos(t.astype(tile.f8e4m3)), "no arithmetic"),
    ],
)
def test_what_numpy_would_do_otherwise_is_refused(function, message, cpu):
    with pytest.raises(tile.CompileError, match=message):
        apply(function, np.ones((2, 3), np.float32))


def test_a_tile_as_an_index_goes_where_numpy_puts_it(cpu):
    a, picks = whole((2, 3, 4), limit=99), np.array([[1, -1, 0], [0, 0, -2]])
    parts = [0, None, ..., slice(None), slice(1, None)]
    for *others, place in itertools.product(parts, parts, range(3)):

        def indexed(a, picks, others=tuple(others), place=place):
            return a[(*others[:place], picks, *others[place:])]

        if others != [..., ...] and (expected := indexed(a, picks)).size:
            assert_equal(apply(indexed, a, picks, shape=expected.shape), expected)


def test_random_einsums_skip_gaps(cpu):
    rng, sizes = np.random.default_rng(0), {"i": 2, "j": 3, "k": 5, "l": 1}
    for _ in range(40):
        words = ["".join(rng.permutation([*sizes])[: rng.integers(1, 4)]) for _ in range(3)]
        output = "".join(rng.permutation(sorted({*"".join(words)}))[: rng.integers(1, 4)])
        text = f"{','.join(words)}->{output}"
        arrays = [whole([sizes[c] for c in word], seed=n) for n, word in enumerate(words)]
        *tiles, piece = (tuple(sizes[c] + 1 for c in word) for word in (*words, output))
        expected, function = np.einsum(text, *arrays), functools.partial(np.einsum, text)
        found = apply(function, *arrays, shape=expected.shape, piece=piece, tiles=tiles)
        assert_equal(found, expected)
