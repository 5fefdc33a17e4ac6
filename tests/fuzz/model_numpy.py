"""The model of NumPy's names. Wherever it can, NumPy itself does the work."""

import functools
import operator
import types

import numpy as np
from fuzz import model_subscripts  # noqa: F401 - it adds to `language`
from fuzz.model_numbers import (
    BOOL,
    DTYPES,
    F32,
    F64,
    I64,
    Undefined,
    accumulator,
    always_fits,
    cast,
    finite_size,
    is_float,
    quantum,
    ulps,
)
from fuzz.model_tiles import (
    Tile,
    approximate,
    as_tile,
    elementwise,
    exp_error,
    language,
    loosely,
    positionwise,
    promote,
    provides,
    unknown_where,
)

# Elementwise

OPERATORS = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv"}
OPERATORS |= {"floor_divide": "floordiv", "remainder": "mod", "equal": "eq", "not_equal": "ne"}
OPERATORS |= {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"}
ON_BITS = {"bitwise_and": "and_", "bitwise_or": "or_", "bitwise_xor": "xor"}
ON_BITS |= {"bitwise_left_shift": "lshift", "bitwise_right_shift": "rshift"}
FORMULAS = ["acos", "asin", "atan", "acosh", "asinh", "atanh", "log10", "hypot"]


def _has_no_known_sign(x):
    return is_float(x.dtype) & ~(np.abs(cast(x, F64)) > 0)


def _logical(function):
    return lambda *tiles: positionwise(function, [t.astype(BOOL) for t in tiles])


def _logaddexp(a, b):
    result = approximate(np.logaddexp, lambda a, b: 8)(a, b)
    return Tile(result.values, result.gaps, result.slack + ulps(8, 1.0, result.dtype))


def _silu_slack(result, x):
    """The sigmoid gives 0 for what is subnormal."""
    flushed = finite_size(x) * float(np.finfo(x.dtype).tiny)
    return ulps(8 + exp_error(x), finite_size(result), result.dtype) + flushed


def _isclose(a, b, rtol, atol):
    wide = F64 if promote(a, b) == F64 or not is_float(promote(a, b)) else F32
    close = functools.partial(np.isclose, rtol=rtol, atol=atol)
    return positionwise(close, [a.astype(wide), b.astype(wide)])


vars(language).update(
    {name: getattr(operator, ours) for name, ours in (OPERATORS | ON_BITS).items()},
    **{name: approximate(getattr(np, name), lambda *_: 8) for name in FORMULAS},
    **{f"logical_{n}": _logical(getattr(np, f"logical_{n}")) for n in ("and", "or", "xor", "not")},
    **dict.fromkeys(["positive", "real", "conj", "copy"], lambda t: t),
    fabs=abs,
    rint=language.round,
    negative=operator.neg,
    bitwise_invert=operator.invert,
    square=lambda t: t * t,
    reciprocal=lambda t: 1 / t,
    relu=lambda t: language.maximum(t, 0),
    sign=elementwise(np.sign),
    trunc=elementwise(lambda x: np.trunc(x) if is_float(x.dtype) else x),
    isfinite=elementwise(np.isfinite, compares=True),
    signbit=lambda t: positionwise(
        lambda x: x < 0, [t], lambda _, x: unknown_where(_has_no_known_sign(x))
    ),
    copysign=elementwise(
        np.copysign, lambda _, a, b: unknown_where(_has_no_known_sign(b)), floats=True
    ),
    nextafter=lambda a, b: positionwise(np.nextafter, [a, b]),
    logaddexp=_logaddexp,
    softplus=lambda t: _logaddexp(t, 0),
    silu=elementwise(lambda x: x / (1 + np.exp(-x.astype(F64))), _silu_slack, floats=True),
    astype=Tile.astype,
)

# New tiles


def _made(function):
    return lambda *args, dtype, **kwargs: Tile(function(*args, **kwargs)).astype(dtype)


vars(language).update(
    {name: _made(getattr(np, name)) for name in ("arange", "linspace", "eye", "asarray")},
    full_like=lambda t, value: language.full(t.shape, value, t.dtype),
    zeros_like=lambda t: language.full_like(t, 0),
    empty_like=lambda t: language.full_like(t, 0),
    ones_like=lambda t: language.full_like(t, 1),
)

# Moving elements


def _moving(function, move_gaps=None):
    """`function` takes an array, and may put zeros in or give several."""

    def moved(t, *args, **kwargs):
        values, slack = (function(each, *args, **kwargs) for each in (t.values, t.slack))
        missing = (move_gaps or function)(~t.present, *args, **kwargs)
        if move_gaps:
            slack = slack + unknown_where(move_gaps(np.isinf(t.slack), *args, **kwargs))
        if isinstance(values, tuple | list):
            return tuple(loosely(v, ~m, s) for v, m, s in zip(values, missing, slack))
        result = loosely(np.asarray(values, t.dtype), ~missing, slack)
        result.twin = None if t.twin is None else moved(t.twin, *args, **kwargs)
        return result

    return moved


def _diag_gaps(missing, k):
    if missing.ndim == 2:
        return np.diag(missing, k)
    return np.diag(missing, k).any(axis=0) & np.ones((len(missing) + abs(k), 1), bool)


_MOVES = "ravel squeeze expand_dims transpose permute_dims swapaxes moveaxis matrix_transpose"
_MOVES += " broadcast_to roll repeat tile unstack split diagonal"
vars(language).update(
    {name: _moving(getattr(np, name)) for name in _MOVES.split()},
    tril=_moving(np.tril, lambda missing, k: missing),
    triu=_moving(np.triu, lambda missing, k: missing),
    diag=_moving(np.diag, _diag_gaps),
    pad=_moving(np.pad),
    hstack=lambda tiles: language.cat(tiles, int(tiles[0].ndim > 1)),
    vstack=lambda tiles: language.cat([t[None] if t.ndim == 1 else t for t in tiles], 0),
)


@provides("concat")
@provides("concatenate")
def concat(tiles, axis):
    flat = [t.reshape((t.size,)) for t in tiles]
    return language.cat(flat, 0) if axis is None else language.cat(tiles, axis % tiles[0].ndim)


@provides("broadcast_arrays")
def broadcast_arrays(*tiles):
    return tuple(t.broadcast(np.broadcast_shapes(*(t.shape for t in tiles))) for t in tiles)


@provides("meshgrid")
def meshgrid(a, b, indexing):
    grids = broadcast_arrays(a[:, None], b)
    return grids if indexing == "ij" else tuple(grid.T for grid in grids)


@provides("diff")
def diff(t, n, axis):
    before = (slice(None),) * (axis % t.ndim)
    for _ in range(n):
        later, earlier = t[(*before, slice(1, None))], t[(*before, slice(-1))]
        t = later != earlier if t.dtype == BOOL else later - earlier
    return t


# Along an axis


def _statistic(exact_and_slack, *, keeps_shape=False):
    """`exact_and_slack(x, over, eps, ...)` works in long doubles, and `over` skips the gaps."""

    def statistic(t, axis=None, keepdims=False, **kwargs):
        dtype = accumulator(t.dtype) if is_float(t.dtype) else F32
        x = cast(t.astype(dtype).values, F64).astype(np.longdouble)

        def over(function, array, **more):
            return function(array, axis=axis, keepdims=True, where=t.present, **more)

        values, slack = exact_and_slack(x, over, float(np.finfo(dtype).eps), **kwargs)
        is_wild = over(np.any, (t.slack > 0) | ~(np.abs(x) < 1e15)) | ~over(np.any, t.present)
        slack = np.where(is_wild | np.isnan(slack), np.inf, slack + float(np.finfo(dtype).tiny))
        if keeps_shape:
            narrow = t.dtype if is_float(t.dtype) else dtype
            slack = slack + ulps(1, finite_size(values.astype(F64)), narrow)
            return Tile(cast(values.astype(F64), narrow), t.gaps, slack.astype(F64))
        form = language.any(t, axis, keepdims)
        return Tile(
            values.astype(dtype).reshape(form.shape),
            form.gaps,
            slack.astype(F64).reshape(form.shape),
        )

    return statistic


def _variance(x, over, eps, ddof=0):
    count = over(np.sum, np.ones_like(x))
    mean, drift = over(np.sum, x) / count, eps * over(np.sum, np.abs(x))
    variance = over(np.sum, (x - mean) ** 2) / (count - ddof)
    slack = (count + 8) * eps * variance + 4 * drift**2
    return variance, np.where(count > ddof, slack, np.inf)


def _deviation(x, over, eps, ddof=0):
    variance, slack = _variance(x, over, eps, ddof)
    return np.sqrt(variance), np.sqrt(variance + slack) - np.sqrt(
        (variance - slack).clip(0)
    ) + 1e-18


def _logsumexp(x, over, eps):
    peak, count = over(np.max, x, initial=-np.inf), over(np.sum, np.ones_like(x))
    result = peak + np.log(over(np.sum, np.exp(x - peak)))
    return result, eps * (2 * count + 16 + np.abs(result))


def _softmax(x, over, eps):
    below = over(np.max, x, initial=-np.inf) - x
    result = np.exp(-below) / over(np.sum, np.exp(-below))
    return result, eps * result * (2 * over(np.sum, np.ones_like(x)) + 16 + 2 * np.abs(below))


def _norm(x, over, eps, ord):
    if np.isinf(ord):
        return over(np.max, np.abs(x), initial=0), 0 * over(np.sum, x)
    result = over(np.sum, np.abs(x) ** ord) ** (1 / ord)
    return result, eps * result * (over(np.sum, np.ones_like(x)) + 2) + 1e-18


def _median(x, over, eps):
    def median(array, axis, keepdims, where):
        return np.ma.median(np.ma.array(array, mask=~where), axis, keepdims=keepdims)

    result = np.ma.filled(over(median, x), 0)
    return result, eps * np.abs(result)


def _cumulative(function, identity):
    def cumulative(t, axis, include_initial):
        result, axis = function(t, axis), axis % t.ndim
        if not include_initial:
            return result
        first = result[(*[slice(None)] * axis, slice(1))]
        # Where nothing is present, the initial value may be missing too.
        unknown = unknown_where(
            ~(result.present & (result.slack < np.inf)).any(axis, keepdims=True)
        )
        first = Tile(np.full(first.shape, identity, first.dtype), (), unknown)
        return language.cat((first, result), axis)

    return cumulative


def _initial(reduce, combine, identity=None):
    def form(t, axis=None, keepdims=False, *, initial=None, where=None):
        if where is not None:
            t = language.where(where, t, initial if identity is None else identity)
        result = reduce(t, axis, keepdims)
        return result if initial is None else combine(result, initial)

    return form


vars(language).update(
    var=_statistic(_variance),
    std=_statistic(_deviation),
    logsumexp=_statistic(_logsumexp),
    softmax=_statistic(_softmax, keeps_shape=True),
    median=_statistic(_median),
    linalg=types.SimpleNamespace(norm=_statistic(_norm)),
    count_nonzero=lambda t, *a, **k: language.sum(t.astype(BOOL), *a, **k).astype(I64),
    cumulative_sum=_cumulative(language.cumsum, 0),
    cumulative_prod=_cumulative(language.cumprod, 1),
    sum=_initial(language.sum, operator.add, False),
    prod=_initial(language.prod, operator.mul, True),
    max=_initial(language.max, language.maximum),
    min=_initial(language.min, language.minimum),
    amax=language.max,
    amin=language.min,
    trace=lambda t, *where: language.sum(language.diagonal(t, *where), -1),
    isclose=_isclose,
    nan_to_num=lambda t: positionwise(np.nan_to_num, [t]),
)

# Products


def _contraction(function):
    """`function` sums products of its arrays. Counting with it tells what is present."""

    def contraction(*tiles):
        dtype = accumulator(promote(*tiles))
        tiles = [t.astype(promote(*tiles)).astype(dtype) for t in tiles]
        full, masks = [t.fill(0) for t in tiles], [t.present.astype(F64) for t in tiles]
        ones = [np.ones(t.shape) for t in tiles]
        alone = [function(*ones[:n], mask, *ones[n + 1 :]) > 0 for n, mask in enumerate(masks)]
        present, count = np.all(alone, axis=0), function(*masks)
        if not present.any() or any(t.slack.any() for t in full):
            raise Undefined("with nothing present, the result may be missing or 0")
        values = function(*(t.values.astype(F64 if is_float(dtype) else dtype) for t in full))
        slack = unknown_where(count == 0)
        if is_float(dtype):
            size = function(*(finite_size(t.values) for t in full))
            unit = np.prod([quantum(t.values).min() for t in full])
            rough = ulps(2 * count + 4, size, dtype) + unknown_where(unit < 1e-30)
            slack = slack + np.where(always_fits(size, unit, dtype, spare_bits=2), 0, rough)
            slack = slack + unknown_where(not all(np.isfinite(t.values).all() for t in full))
        return loosely(np.asarray(values).astype(dtype), present, slack)

    return contraction


vars(language).update(
    einsum=lambda text, *tiles: _contraction(functools.partial(np.einsum, text))(*tiles),
    tensordot=lambda a, b, axes: _contraction(lambda *x: np.tensordot(*x, axes))(a, b),
    vecdot=lambda a, b, axis: _contraction(lambda *x: np.vecdot(*x, axis=axis))(a, b),
    dot=_contraction(np.dot),
    outer=lambda a, b: a.ravel()[:, None] * b.ravel(),
)

# Searching


def _known(t):
    """The values that are present."""
    if not t.present.any() or t.slack[t.present].any():
        raise Undefined("what is searched must be known")
    return _comparable(t.values[t.present])


def _comparable(values):
    return cast(values, F64) if is_float(values.dtype) else values


@provides("searchsorted")
def searchsorted(ordered, values, side):
    return positionwise(lambda x: np.searchsorted(_known(ordered), _comparable(x), side), [values])


@provides("isin")
def isin(t, among, invert):
    return positionwise(lambda x: np.isin(_comparable(x), _known(among), invert=invert), [t])


@provides("bincount")
def bincount(t, weights=None, *, minlength):
    terms = as_tile(1, I64).broadcast(t.shape) if weights is None else weights
    if not (t.present & terms.present).any():
        raise Undefined("with nothing present, the result may be missing or 0")
    # Negative values are not counted, so they must not count from the end.
    bins = language.where(t.astype(I64) < 0, minlength, t.astype(I64))
    return language.zeros((minlength,), accumulator(terms.dtype)).at[bins].add(terms)


# The other ways to reach them


def _scalar_type(dtype):
    def convert(value):
        return as_tile(value, dtype)

    convert.dtype = dtype
    return convert


_METHODS = "all any argmax argmin argsort clip conj cumprod cumsum diagonal dot max mean min prod"
_METHODS += " ravel repeat round searchsorted squeeze std sum swapaxes trace transpose var"
METHODS = [*_METHODS.split(), "take"]
for _name in METHODS:
    setattr(Tile, _name, lambda *a, name=_name, **k: getattr(language, name)(*a, **k))
Tile.flatten, Tile.view, Tile.mT = Tile.ravel, Tile.bitcast, property(language.matrix_transpose)

numpy = language
"""What stands in for `np`: given a tile, its functions are `tile`'s."""
vars(numpy).update({d.name: _scalar_type(d) for d in DTYPES.values() if d.isnative and d != BOOL})
numpy.inf = np.inf
