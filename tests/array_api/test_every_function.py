"""Every function and method, against NumPy's: its values, its dtype, and which positions it has.

A row calls `f`, which is NumPy's function on the host and one of our spellings in a kernel. The
tiles are larger than the arrays on every axis, so each call also meets gaps.
"""

import functools
import inspect
import re
from typing import NamedTuple

import numpy as np
import pytest
from support import apply, softmax, whole, wide
from support.manual import read

import tiledsl as tile
from tiledsl.frontend.numpy_calls import NUMPY_FORMS

SHAPE, TILE = (2, 3, 5), (3, 4, 6)
MISSING = -12345.0
FLOATS, INTEGERS = [tile.f16, tile.f32, tile.f64], [tile.i8, tile.u32, tile.i64]
NUMBERS, BITS = FLOATS + INTEGERS, [*INTEGERS, tile.bool]
ANY = [*NUMBERS, tile.bool]


class Row(NamedTuple):
    dtypes: list
    calls: tuple
    moves: bool
    """Gaps travel with their positions. Otherwise the result is NumPy's of the arrays alone."""
    widens: bool
    """Floats of under 32 bits give f32, and such integers i32."""


TABLE = {}


def row(names, dtypes, *calls, moves=False, widens=False):
    for name in names.split():
        assert name not in TABLE
        TABLE[name] = Row(dtypes, calls, moves, widens)


def along(*axes, **keywords):
    return [lambda f, a, b, axis=axis: f(a, axis=axis, **keywords) for axis in axes]


def places(t, size):
    """Indices from `-size` to `size - 1`, with the gaps of `t`."""
    return t.astype(np.int64) * 3 % (2 * size) - size


def of_one(f, a, b):
    return f(a)


def of_two(f, a, b):
    return f(a, b[0])


MATH = "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh"
row(f"{MATH} acos asin atan acosh asinh atanh softplus silu fabs rint", NUMBERS, of_one)
row("abs negative positive square sign relu real conj conjugate copy", NUMBERS, of_one)
row("floor ceil trunc reciprocal", FLOATS, lambda f, a, b: f(a * 0.75))
row("round around", NUMBERS, of_one, lambda f, a, b: f(a / 8))
row("isnan isinf isfinite signbit", NUMBERS, of_one, lambda f, a, b: f(a / b))
row("nan_to_num", FLOATS, lambda f, a, b: f(a / b, nan=7, posinf=8, neginf=-9))
row("logical_not", ANY, of_one)
row("bitwise_invert", BITS, of_one)
row("add multiply maximum minimum logical_and logical_or logical_xor", ANY, of_two)
row("equal not_equal less less_equal greater greater_equal", ANY, of_two, lambda f, a, b: f(1, a))
row("subtract divide floor_divide remainder fmod", NUMBERS, of_two, lambda f, a, b: f(a, 3))
row("atan2 hypot logaddexp copysign", NUMBERS, of_two)
row("nextafter", FLOATS, lambda f, a, b: (f(a, b) > a) * 1 - (f(a, b) < a))
row("isclose", NUMBERS, of_two, lambda f, a, b: f(a, b, 0.25, atol=1))
row("pow", NUMBERS, lambda f, a, b: f(a, 3), lambda f, a, b: f(a, abs(b)))
row("bitwise_and bitwise_or bitwise_xor", BITS, of_two)
row("bitwise_left_shift bitwise_right_shift", INTEGERS, lambda f, a, b: f(a, b & 3))
row("where", ANY, lambda f, a, b: f(a > b, a, b[0]))
row("clip", NUMBERS, lambda f, a, b: f(a, 1, b), lambda f, a, b: f(a, min=None, max=2))
row("astype", ANY, lambda f, a, b: f(a, np.int16, copy=False), lambda f, a, b: f(a, "float32"))
row("tril triu", ANY, of_one, lambda f, a, b: f(a, k=-1))
row("asarray array", ANY, of_one, lambda f, a, b: f(a, dtype=np.float64))

REDUCING = [*along(None, 0, (0, 2)), *along(-1, keepdims=True)]
row("max min amax amin any all count_nonzero", ANY, *REDUCING)
row("sum", ANY, *REDUCING, *along(1, dtype=np.int8), widens=True)
row("prod", ANY, *along(0, -2), *along(1, dtype=np.float64, keepdims=True), widens=True)
row("mean", ANY, *REDUCING, *along(1, dtype=np.float16), widens=True)
row("var std", NUMBERS, *REDUCING, *along(1, ddof=1, dtype=np.float64), widens=True)
row("logsumexp", NUMBERS, *REDUCING, widens=True)
row("median", NUMBERS, *along(None, 0), *along(-1, keepdims=True), widens=True)
row("softmax", NUMBERS, *along(0, -1))
row("linalg.norm", FLOATS, *REDUCING, *along(1, ord=1), *along(0, ord=np.inf), widens=True)
row("argmax argmin", ANY, *along(0), *along(-1, keepdims=True), lambda f, a, b: f(a[1, 2]))
row("cumsum cumprod", ANY, *along(0, -2), *along(1, dtype=np.float64), widens=True)
row(
    "cumulative_sum cumulative_prod",
    ANY,
    *along(0),
    *along(1, include_initial=True),
    *along(-1, dtype=np.float64, include_initial=True),
    lambda f, a, b: f(a[0, 0]),
    widens=True,
)
row("sort argsort", ANY, *along(0, -1, stable=True))
row("diff", ANY, *along(0, -1), *along(-1, n=2), lambda f, a, b: f(a, axis=1, prepend=b[:, :1]))
row("bincount", [tile.u32], lambda f, a, b: f(a.ravel(), minlength=5))
row("isin", ANY, lambda f, a, b: f(a, b[0, 0, 3:]), lambda f, a, b: f(a, [0, 3], invert=True))
row(
    "searchsorted",
    NUMBERS,
    lambda f, a, b: f(np.sort(a[0, 0]), b),
    lambda f, a, b: f(a[0, 0], b, side="right", sorter=np.argsort(a[0, 0])),
    lambda f, a, b: f(np.sort(a[0, 0]), 2),
)
row("take", ANY, lambda f, a, b: f(a, places(b[0], 3) % 3, axis=1))
row("take_along_axis", ANY, lambda f, a, b: f(a, places(b, 3) % 3, axis=1))

row("matmul", NUMBERS, lambda f, a, b: f(a, b.mT), lambda f, a, b: f(a, b[0, 0]), widens=True)
row("dot", NUMBERS, lambda f, a, b: f(a, b[0].T), lambda f, a, b: f(a, b.mT), widens=True)
row("vecdot", NUMBERS, of_two, lambda f, a, b: f(a, b, axis=1), widens=True)
row("tensordot", NUMBERS, lambda f, a, b: f(a, b, axes=([1], [1])), widens=True)
row("einsum", NUMBERS, lambda f, a, b: f("bik,bjk->jbi", a, b, optimize=True), widens=True)
row("outer", ANY, lambda f, a, b: f(a[0, 0], b[0, :, 0]))
row("trace", NUMBERS, lambda f, a, b: f(a, 1, 1, 2), of_one, widens=True)

row("cbrt deg2rad degrees rad2deg radians sinc", NUMBERS, of_one)
row("heaviside", NUMBERS, of_two, lambda f, a, b: f(a, 0.5))
row("fmax fmin", NUMBERS, of_two, lambda f, a, b: f(a / b, b / a), lambda f, a, b: f(1, a))
row("isneginf isposinf", NUMBERS, of_one, lambda f, a, b: f(a / b))
row("divmod", NUMBERS, lambda f, a, b: f(a, b)[0], lambda f, a, b: f(a, 3)[1])
row("modf frexp", FLOATS, lambda f, a, b: f(a / b)[0], lambda f, a, b: f(a / b)[1])
row("ldexp", FLOATS, lambda f, a, b: f(a, b.astype(np.int8)), lambda f, a, b: f(a, -2))
row("bitwise_count", BITS, of_one, lambda f, a, b: f(~a))
row(
    "polyval",
    [tile.f64, tile.i64],
    lambda f, a, b: f([2, 0, 1], a),
    lambda f, a, b: f(b[0, 0, :2], a),
)
row("select", NUMBERS, lambda f, a, b: f([a > 2, b > 1], [b, a + b], 7))
row("unravel_index", [tile.u32], *(lambda f, a, b, n=n: f(a * 5, (4, 3, 2))[n] for n in range(3)))
row("allclose array_equal", ANY, lambda f, a, b: f(a, a), lambda f, a, b: f(a, b))
row(
    "cross",
    NUMBERS,
    lambda f, a, b: f(a[..., :3], b[0, :, 2:5]),
    lambda f, a, b: f(a[:, :3], b[:, :3], axis=1),
)
row("inner", NUMBERS, of_two, widens=True)
row("vdot", NUMBERS, lambda f, a, b: f(a, b), widens=True)
row("partition", [tile.f32], lambda f, a, b: f(a, 2)[..., 2], lambda f, a, b: f(a, 1, axis=1)[:, 1])
row("argpartition", [tile.i8], lambda f, a, b: np.take_along_axis(a, f(a, 2), -1)[..., 2])


def with_nans(call):
    """Where `b` is small, which is all of some rows."""
    return lambda f, a, b: call(f, a * (b // 3) / (b // 3), b)


row("ptp", NUMBERS, *REDUCING)
row("nansum nanprod", FLOATS, *map(with_nans, along(0, 1)), widens=True)
row("nancumsum nancumprod", FLOATS, *map(with_nans, along(0, 1)), widens=True)
SKIPPING = [*along(1), *map(with_nans, [*along(None), *along(0, keepdims=True)])]
row("nanmax nanmin", [tile.f16, tile.i64], *SKIPPING)
row("nanmean nanvar nanstd", [tile.f16, tile.i64], *SKIPPING, widens=True)
row("nanmedian", [tile.f16], *map(with_nans, along(None, 0, -1)), widens=True)
row("nanargmax nanargmin", FLOATS, lambda f, a, b: f(np.where(b == 1, np.nan, a), axis=-1))
row(
    "average",
    NUMBERS,
    *REDUCING,
    lambda f, a, b: f(a, 1, b * b + 1),
    lambda f, a, b: f(a, -2, b[0, :, 0] ** 2 + 1, keepdims=True),
    widens=True,
)
row(
    "quantile",
    [tile.f32, tile.i8],
    *along(None, 1, (0, 2), q=0.375),
    *along(-1, q=[0, 0.5, 1]),
    widens=True,
)
row("percentile", [tile.f64], *along(None, -1, q=87.5, keepdims=True), widens=True)
row(
    "histogram",
    NUMBERS,
    lambda f, a, b: f(a, 4)[0],
    lambda f, a, b: f(a, 3, (-3, 3))[0],
    lambda f, a, b: f(a, [-1, 0, 2, 3], weights=b.astype(np.int64))[0],
)
row(
    "digitize",
    NUMBERS,
    lambda f, a, b: f(a, np.sort(b[0, 0])),
    lambda f, a, b: f(a, [3, 1, 0]),
    lambda f, a, b: f(a, [3, 1, 0], right=True),
)
row(
    "interp",
    [tile.f64],
    lambda f, a, b: f(a * 1.5, np.cumsum(abs(b[0, 0]) + 0.5) - 4, b[1, 1]),
    lambda f, a, b: f(a / b, [-1, 0.1, 2], [5, 0.3, 1], left=9, right=b[0, 0, 0]),
)
row("trapezoid", FLOATS, *along(0, -1, dx=0.5), lambda f, a, b: f(a, b, axis=1), widens=True)
row(
    "convolve correlate",
    [tile.i8],
    *(
        lambda f, a, b, n=n, mode=mode: f(a[0, 0, :n], b[1, 1, :4], mode)
        for n in (2, 3, 5)
        for mode in ("full", "same", "valid")
    ),
    widens=True,
)
row(
    "packbits",
    BITS,
    *along(0, -1),
    lambda f, a, b: f(np.hstack([a[0, 0, :5], b[0, 0]]), bitorder="little"),
)

COMBINING = {
    "maximum minimum fmax fmin logical_and logical_or logical_xor": ANY,
    "bitwise_and bitwise_or bitwise_xor": BITS,
    "logaddexp": FLOATS,
    "add multiply": NUMBERS,
}
COMPARING = "equal not_equal less less_equal greater greater_equal"
OTHERS = {f"subtract divide floor_divide remainder pow hypot atan2 {COMPARING}": FLOATS}
for names, dtypes in (COMBINING | OTHERS).items():
    for name in names.split():
        row(f"{name}.outer", dtypes[1:2], lambda f, a, b: f(a[0], b[0, 0]))
        if names in COMBINING:
            widens = names == "add multiply"
            row(f"{name}.reduce", dtypes[::2], of_one, widens=widens)
            row(f"{name}.accumulate", dtypes[1::2], *along(1), widens=widens)

row("ravel flatten transpose matrix_transpose", ANY, of_one, moves=True)
row("empty_like zeros_like ones_like", ANY, of_one, lambda f, a, b: f(a, np.int16), moves=True)
row("full_like", ANY, lambda f, a, b: f(a, fill_value=1), moves=True)
row("reshape", ANY, lambda f, a, b: f(a, (4, -1)), moves=True)
row("permute_dims", ANY, lambda f, a, b: f(a, (1, 2, 0)), moves=True)
row("swapaxes moveaxis", ANY, lambda f, a, b: f(a, 0, -1), moves=True)
row("flip", ANY, *along(None, 1, (0, -1)), moves=True)
row("expand_dims", ANY, *along(0, -2, (1, 4)), moves=True)
row("squeeze", ANY, lambda f, a, b: f(a[:1, 3:]), lambda f, a, b: f(a[None], 0), moves=True)
row("broadcast_to", ANY, lambda f, a, b: f(a[:, :1], (2, *b.shape)), moves=True)
row("broadcast_arrays", ANY, lambda f, a, b: np.stack(f(a[:, :1], b[0])), moves=True)
row("meshgrid", ANY, lambda f, a, b: np.stack(f(a[0, 0], b[0, :, 0])), moves=True)
row("stack concat concatenate", ANY, lambda f, a, b: f([a, b], axis=-2), moves=True)
row("fliplr flipud rot90 ascontiguousarray", ANY, of_one, moves=True)
row("atleast_1d atleast_2d", ANY, lambda f, a, b: f(a[0, 0, 0]), of_one, moves=True)
row("append", ANY, of_two, lambda f, a, b: f(a, b, 1), moves=True)
row("hsplit vsplit", ANY, lambda f, a, b: f(a, [1, 2])[2], moves=True)
row("array_split", ANY, *(lambda f, a, b, n=n: f(a, 4, -1)[n] for n in (1, 3)), moves=True)
row("ix_", NUMBERS, lambda f, a, b: np.add(*f(a[0, 0], b[0, :, 0])), moves=True)
row(
    "lib.stride_tricks.sliding_window_view",
    ANY,
    lambda f, a, b: f(a[0], (2, 3)),
    lambda f, a, b: f(a, 2, axis=1),
    moves=True,
)
row("unpackbits", [tile.u8], *along(0, -1), lambda f, a, b: f(a[0, 0] * 51, bitorder="little"))
row(
    "hstack vstack dstack column_stack",
    ANY,
    lambda f, a, b: f([a, b]),
    lambda f, a, b: f([a[0, 0]] * 2),
    moves=True,
)
row("unstack", ANY, lambda f, a, b: f(a, axis=1)[2], moves=True)
row("split", ANY, lambda f, a, b: f(a, 2, -1)[1], lambda f, a, b: f(a, [1, 3], 1)[1], moves=True)
row("roll", ANY, *along(None, 1, (0, 2), shift=-7), moves=True)
row("repeat", ANY, *along(None, 1, repeats=2), *along(0, repeats=[2, 0, 1]), moves=True)
row("tile", ANY, lambda f, a, b: f(a, (2, 1)), moves=True)
row(
    "pad",
    ANY,
    lambda f, a, b: f(a[0, 0], (1, 2), constant_values=True),
    *(
        lambda f, a, b, m=m: f(a[0], ((1, 0), (7, 2)), m)
        for m in ("edge", "reflect", "symmetric", "wrap")
    ),
    moves=True,
)
row("diag", ANY, lambda f, a, b: f(a[0], k=1), moves=True)
row("diagonal", ANY, of_one, lambda f, a, b: f(a, -1, 2, 0), moves=True)

row("zeros ones empty", ANY, lambda f, a, b: f((2, 3), dtype=a.dtype, device=None))
row("full", ANY, lambda f, a, b: f((2, 3), fill_value=1, dtype=a.dtype))
row("eye identity", ANY, lambda f, a, b: f(3, dtype=a.dtype))
row("arange", NUMBERS, lambda f, a, b: f(1, 9, 3, dtype=a.dtype))
row("linspace", FLOATS, lambda f, a, b: f(1, 9, num=5, dtype=a.dtype))
row("logspace", FLOATS, lambda f, a, b: f(1, 3, num=3, base=2, dtype=a.dtype))
row(
    "hanning hamming blackman",
    [tile.f64],
    *(lambda f, a, b, n=n: f(n) + a[0, 0, 0] for n in (1, 6)),
)
row("tri", ANY, lambda f, a, b: f(3, 4, -1, dtype=a.dtype))
row(
    "indices",
    INTEGERS,
    lambda f, a, b: f((2, 3), a.dtype),
    lambda f, a, b: f((2, 3), sparse=True)[0],
)
row("tril_indices triu_indices", [tile.i8], lambda f, a, b: np.stack(f(3, 1, 4)))
row("shape ndim size", ANY, lambda f, a, b: np.array(f(a[:2, :3, :1])))
row("broadcast_shapes", ANY, lambda f, a, b: np.array(f((3, 1), a[0, 0, :2].shape, 1)))
row("finfo", FLOATS, lambda f, a, b: np.array([f(a.dtype).eps, f(a.dtype).min], a.dtype))
row("iinfo", INTEGERS, lambda f, a, b: np.array([f(a.dtype).max, f(a.dtype).bits], a.dtype))
row("result_type", NUMBERS, lambda f, a, b: np.ones(1, f(a, np.int8, 1)))
row("can_cast", ANY, lambda f, a, b: np.array([f(a.dtype, d) for d in (np.int16, np.float32)]))
row("isdtype", ANY, lambda f, a, b: np.array([f(a.dtype, k) for k in ("integral", "numeric")]))
row("issubdtype", ANY, lambda f, a, b: np.array([f(a.dtype, k) for k in (np.floating, np.int8)]))


def logsumexp(a, **keywords):
    return np.log(np.exp(a).sum(**keywords))


REFERENCES = {
    "empty": np.zeros,
    "empty_like": np.zeros_like,
    "flatten": np.ndarray.flatten,
    "logsumexp": logsumexp,
    "relu": lambda a: np.maximum(a, 0),
    "silu": lambda a: a / (1 + np.exp(-(a * 1.0))),
    "softmax": lambda a, axis: np.moveaxis(softmax(np.moveaxis(a, axis, -1)), -1, axis).astype(
        np.exp(a).dtype
    ),
    "softplus": lambda a: np.logaddexp(a, 0),
}
METHODS = {name for name in dir(tile.Tile) if name[0] != "_" and hasattr(np.ndarray, name)}


def in_numpy(name):
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), np)


def spellings(name):
    ours = None if name == "partition" else getattr(tile, name, None)
    is_method = name in METHODS and inspect.isfunction(getattr(tile.Tile, name))
    found = [ours, in_numpy(name), getattr(tile.Tile, name) if is_method else None]
    return [each for each in found if each]


def padded(array, value):
    return np.pad(array, [(0, t - s) for s, t in zip(SHAPE, TILE)], constant_values=value)


def our_dtype(name, call, given, numpys):
    """NumPy's, but where the manual's rules for numbers depart from it."""
    keywords = inspect.getclosurevars(call).nonlocals.get("keywords", ())
    if "dtype" in keywords or name in ("asarray", "array"):
        return numpys
    if numpys.kind == "f" and given.kind != "f":
        return np.dtype(np.float32)
    if TABLE[name].widens and given.itemsize < 4:
        return np.dtype(np.float32 if given.kind == "f" else np.int32)
    return given if TABLE[name].widens else numpys


def expectation(name, call, a, b):
    """NumPy's result in f64, with `MISSING` for our gaps, and the dtype that it should have."""
    f = REFERENCES.get(name) or in_numpy(name)
    larger = np.asarray(call(f, padded(a, 0), padded(b, 0)))
    if TABLE[name].moves:
        is_missing = np.isnan(call(f, *(padded(wide(each), np.nan) for each in (a, b))))
        return np.where(is_missing, MISSING, wide(larger)), larger.dtype
    dtype = our_dtype(name, call, a.dtype, larger.dtype)
    is_coarser = larger.dtype == np.float16 and dtype != np.float16
    result = np.asarray(call(f, wide(a), wide(b)) if is_coarser else call(f, a, b))
    expected = np.full(larger.shape, MISSING)
    expected[tuple(map(slice, result.shape))] = result
    return expected, dtype


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", TABLE)
def test_a_function_has_numpys_values_dtype_and_positions(name, cpu):
    entry = TABLE[name]
    ways = spellings(name)
    for n in range(max(len(entry.dtypes), len(ways))):
        dtype, f = entry.dtypes[n % len(entry.dtypes)], ways[n % len(ways)]
        limit = 1 if dtype is tile.bool else 4
        a, b = (whole(SHAPE, dtype, seed, limit) for seed in (1, 2))
        for call in entry.calls:
            expected, wanted = expectation(name, call, a, b)
            found = apply(
                filled(call, f, expected.shape, wanted),
                a,
                b,
                shape=expected.shape,
                dtype=tile.f64,
                tiles=[TILE] * 2,
            )
            eps = np.finfo(wanted).eps if wanted.kind == "f" else 0
            np.testing.assert_allclose(found, expected, 4 * eps, 4 * eps, err_msg=f"{f} of {dtype}")


def filled(call, f, shape, dtype):
    def function(a, b):
        result = call(f, a, b)
        assert result.shape == shape and result.dtype == dtype, f"{result.dtype} of {a.dtype}"
        return result.astype(tile.f64).fill(MISSING)

    return function


def test_the_table_has_every_function_and_method():
    functions = {name for name in dir(tile) if inspect.isfunction(getattr(tile, name))}
    ours = {name for name in functions if "array_api" in getattr(tile, name).__module__}
    shared = {name for name in functions if hasattr(np, name)} - {"broadcast", "partition"}
    # Those are not NumPy's, or are attributes. `view` and `item` have tests of their own.
    others = {"fill", "item", "view", "T", "mT", "dtype"}
    assert (ours | shared | METHODS | NUMPY_FORMS.keys()) - others - TABLE.keys() == set()


def test_the_manual_names_what_exists_only_under_np():
    named = set(re.findall(r"`(?:np\.)?([\w.]+)", read("docs/tiles.md")))
    methods = r"\.(reduce|accumulate|outer)$"
    assert {re.sub(methods, "", name) for name in NUMPY_FORMS} - named == set()


def test_each_name_of_the_standard_is_here_or_has_a_reason_in_the_manual():
    standard = pytest.importorskip("array_api_strict")
    names = {name for name in standard.__all__ if "strict" not in name.lower()}
    functions = {name for name in names if inspect.isfunction(getattr(standard, name))}
    section = read("docs/tiles.md").partition("## What is left out")[2].partition("\n## ")[0]
    excused = set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|[^|]*", section, re.MULTILINE))))
    assert {name for name in names if not hasattr(tile, name)} == excused & names
    assert functions - excused - TABLE.keys() == set()
    for name in names - functions - excused - {"nan", "__version__"}:
        assert getattr(tile, name) == getattr(np, name)
    assert np.isnan(tile.nan)
