"""The model of the ops that skip missing positions: reductions, scans and matrix products."""

import functools
import operator

import numpy as np
from fuzz.model_numbers import (
    BOOL,
    F32,
    F64,
    Undefined,
    accumulator,
    always_fits,
    cast,
    finite_size,
    is_float,
    is_fp8,
    join,
    precision,
    quantum,
    ulps,
)
from fuzz.model_tiles import Tile, all_of, language, promote, provides, unknown_where


def _axes(t, axis):
    listed = range(t.ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
    return tuple(each % t.ndim for each in listed)


def _taking_part(t, axes):
    return all_of([mask for along, mask in t.gaps if along & set(axes)], t.shape)


def _surviving(t, axes):
    """The gaps that a reduction leaves, with `axes` kept at size 1."""
    gaps = []
    both = [(along, mask) for along, mask in t.gaps if along & set(axes) and along - set(axes)]
    if both:
        left = _taking_part(t, axes).any(axes, keepdims=True)
        alone = all_of([mask for _, mask in both], t.shape).any(axes, keepdims=True)
        if not left.any() or (left != alone).any():
            raise Undefined("with nothing present, the result may be missing or the identity")
        gaps.append(({a for along, _ in both for a in along}, left))
    return gaps + [(a, m.any(axes, keepdims=True)) for a, m in t.gaps if not a & set(axes)]


def _skipping(t, part, identity):
    """`t` as a full tile, with `identity` wherever it takes no part."""
    return Tile(t.values, [((), part)], t.slack).fill(identity)


def _reduced(t, axes, keepdims, values, slack):
    result = Tile(values, _surviving(t, axes), slack)
    return result[tuple(0 if a in axes and not keepdims else slice(None) for a in range(t.ndim))]


def sum_slack(t, over):
    """`over(ufunc, array)` reduces or accumulates. A sum that fits is exact in any order."""
    unknown = unknown_where(over(np.add, t.slack) > 0)
    if not is_float(t.dtype):
        return unknown
    size, count = over(np.add, finite_size(t.values)), over(np.add, np.ones(t.shape))
    is_exact = always_fits(size, over(np.minimum, quantum(t.values)), t.dtype)
    return unknown + np.where(is_exact, 0, ulps(count, size, t.dtype))


def _product_slack(t, over):
    unknown = unknown_where(over(np.add, t.slack) > 0)
    if not is_float(t.dtype):
        return unknown
    sizes = np.where(finite_size(t.values) > 0, finite_size(t.values), 1)
    bits = over(np.add, np.log2(sizes / quantum(sizes)))
    scale = over(np.add, np.abs(np.log2(sizes)))
    return unknown + unknown_where((bits > precision(t.dtype) - 1) | (scale > 100))


def _fold(ufunc, identity, slack_of, t, axis=None, keepdims=False):
    t, axes = t.astype(accumulator(t.dtype)), _axes(t, axis)
    full = _skipping(t, _taking_part(t, axes), identity)

    def over(ufunc, array):
        return ufunc.reduce(array, axes, array.dtype, keepdims=True)

    return _reduced(t, axes, keepdims, over(ufunc, full.values), slack_of(full, over))


def _running(ufunc, identity, slack_of, t, axis, reverse=False):
    t = t.astype(accumulator(t.dtype))
    full, flipped = _skipping(t, _taking_part(t, _axes(t, axis)), identity), (axis,) * reverse

    def over(ufunc, array):
        return np.flip(ufunc.accumulate(np.flip(array, flipped), axis, array.dtype), flipped)

    return Tile(over(ufunc, full.values), t.gaps, slack_of(full, over))


def _extreme(ufunc, t, axis=None, keepdims=False):
    axes, limits = _axes(t, axis), (-np.inf, np.inf) if is_float(t.dtype) else (False, True)
    if t.dtype.kind in "iu":
        limits = np.iinfo(t.dtype).min, np.iinfo(t.dtype).max
    full = _skipping(t, _taking_part(t, axes), limits[ufunc is np.minimum])
    slack = unknown_where(full.slack.any(axes, keepdims=True))
    return _reduced(t, axes, keepdims, ufunc.reduce(full.values, axes, keepdims=True), slack)


vars(language).update(
    sum=functools.partial(_fold, np.add, 0, sum_slack),
    prod=functools.partial(_fold, np.multiply, 1, _product_slack),
    cumsum=functools.partial(_running, np.add, 0, sum_slack),
    cumprod=functools.partial(_running, np.multiply, 1, _product_slack),
    max=functools.partial(_extreme, np.maximum),
    min=functools.partial(_extreme, np.minimum),
    any=lambda t, *where, **how: _extreme(np.maximum, t.astype(BOOL), *where, **how),
    all=lambda t, *where, **how: _extreme(np.minimum, t.astype(BOOL), *where, **how),
)


@provides("mean")
def mean(t, axis=None, keepdims=False):
    total = language.sum(t if is_float(t.dtype) else t.astype(F32), axis, keepdims)
    count = _taking_part(t, _axes(t, axis)).sum(_axes(t, axis), keepdims=keepdims)
    return total / Tile(count).astype(total.dtype)


def _scanned(tiles, identities, part, axis, combine):
    """Doubling: `combine` works on whole tiles, and must not depend on the grouping."""
    order = [axis, *(a for a in range(part.ndim) if a != axis)]
    rows = [_skipping(t, part, i).permute(order) for t, i in zip(tiles, identities)]
    distance = 1
    while distance < part.shape[axis]:
        combined = combine(tuple(r[:-distance] for r in rows), tuple(r[distance:] for r in rows))
        rows = [language.cat((r[:distance], c), 0) for r, c in zip(rows, combined)]
        distance *= 2
    return [row.permute(np.argsort(order).tolist()) for row in rows]


def _on_tuples(function):
    def general(t, axis, identity, fn, flag=False):
        if not isinstance(t, tuple):
            return general((t,), axis, (identity,), lambda a, b: (fn(*a, *b),), flag)[0]
        shape = np.broadcast_shapes(*(each.shape for each in t))
        tiles = [each.broadcast(shape) for each in t]
        together = Tile(tiles[0].values, [gap for each in tiles for gap in each.gaps])
        return tuple(function(tiles, together, _axes(together, axis), identity, fn, flag))

    return general


@provides("reduce")
@_on_tuples
def reduce(tiles, together, axes, identities, fn, keepdims):
    part = _taking_part(together, axes)
    for axis in axes:
        last = (*[slice(None)] * axis, slice(-1, None))
        tiles = [t[last] for t in _scanned(tiles, identities, part, axis, fn)]
        part = np.ones(tiles[0].shape, bool)
    return [_reduced(together, axes, keepdims, t.values, t.slack) for t in tiles]


@provides("scan")
@_on_tuples
def scan(tiles, together, axes, identities, fn, reverse):
    flipped = axes * reverse
    part = np.flip(_taking_part(together, axes), flipped)
    tiles = _scanned([language.flip(t, flipped) for t in tiles], identities, part, axes[0], fn)
    tiles = [language.flip(t, flipped) for t in tiles]
    return [Tile(t.values, together.gaps, t.slack) for t in tiles]


def _ranks(t, axes, descending):
    """Integers that order as the values do, with NaN greatest, and missing positions last."""
    values = cast(t.values, F64) if is_float(t.dtype) else t.values
    ranks = np.unique(values, return_inverse=True)[1].reshape(t.shape)
    return np.where(_taking_part(t, axes), -ranks if descending else ranks, ranks.size)


def _has_slack(t, axes):
    return unknown_where(((t.slack > 0) & _taking_part(t, axes)).any(axes, keepdims=True))


def _first_extreme(is_greatest, t, axis=None, keepdims=False):
    axes = _axes(t, axis)
    is_nan = np.isnan(cast(t.values, F64)) & _taking_part(t, axes)
    ranks = np.where(is_nan, -t.values.size, _ranks(t, axes, is_greatest))
    return _reduced(t, axes, keepdims, ranks.argmin(axis, keepdims=True), _has_slack(t, axes))


def _sorted(t, axis, descending):
    """The values in order, and where they came from."""
    (axis,) = axes = _axes(t, axis)
    order = np.argsort(_ranks(t, axes, descending), axis, kind="stable")
    gaps = [(along, mask) for along, mask in t.gaps if axis not in along]
    if spanned := {a for along, _ in t.gaps if axis in along for a in along}:
        gaps.append((spanned, np.take_along_axis(_taking_part(t, axes), order, axis)))
    values = np.take_along_axis(t.values, order, axis)
    return Tile(values, gaps, _has_slack(t, axes)), Tile(order, gaps, _has_slack(t, axes))


@provides("topk")
def topk(t, k, axis):
    return tuple(r[(*[slice(None)] * (axis % t.ndim), slice(k))] for r in _sorted(t, axis, True))


vars(language).update(
    argmax=functools.partial(_first_extreme, True),
    argmin=functools.partial(_first_extreme, False),
    sort=lambda *arguments: _sorted(*arguments)[0],
    argsort=lambda *arguments: _sorted(*arguments)[1],
)


@provides("matmul")
def matmul(a, b):
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = batch + a.shape[-2:-1] + b.shape[-1:] * (b.ndim > 1)
    return mma(a, b, language.zeros(shape, accumulator(promote(a, b))))


@provides("mma")
def mma(a, b, acc):
    dtype, has_fp8 = promote(a, b), is_fp8(a.dtype) and is_fp8(b.dtype)
    a, b = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (t.astype(dtype).broadcast(batch + t.shape[-2:]) for t in (a, b))
    wide, row, column = accumulator(join(dtype, acc.dtype)), len(batch), len(batch) + 1
    total = acc.reshape(a.shape[:-1] + b.shape[-1:]).astype(wide)
    in_a, in_b = _taking_part(a, [column]), _taking_part(b, [row])
    left, right = _skipping(a, in_a, 0), _skipping(b, in_b, 0)
    slack = unknown_where((left.slack > 0) @ in_b | in_a @ (right.slack > 0) | (total.slack > 0))
    if is_float(wide):
        x, y = cast(left.values, F64), cast(right.values, F64)
        values = cast(_float_product(x, in_a, y, in_b) + total.values, wide)
        slack = slack + _mma_slack(x, y, total.values, has_fp8 and not language.precise)
    else:
        values = total.values + left.values.astype(wide) @ right.values.astype(wide)
    product = Tile(values, [*total.gaps, *_surviving(a, (column,)), *_surviving(b, (row,))], slack)
    return product.astype(acc.dtype).reshape(acc.shape)


def _float_product(x, in_x, y, in_y):
    if np.isfinite(x).all() and np.isfinite(y).all():
        return x @ y
    terms = (
        np.where(in_x[..., [k]] & in_y[..., [k], :], x[..., [k]] * y[..., [k], :], 0)
        for k in range(x.shape[-1])
    )
    return functools.reduce(operator.add, terms)


def _mma_slack(x, y, total, is_fast_fp8):
    size = finite_size(x) @ finite_size(y) + finite_size(total)
    unit = quantum(x).min(-1, keepdims=True) * quantum(y).min(-2, keepdims=True)
    unit = np.minimum(unit, quantum(total))
    if is_fast_fp8:  # Hopper keeps only about 13 bits of these sums.
        return unknown_where(~always_fits(size, unit, F32, spare_bits=12))
    # Tensor cores line terms up and truncate, so leave them room.
    is_exact = always_fits(size, unit, total.dtype, spare_bits=2)
    return np.where(is_exact, 0, ulps(2 * x.shape[-1] + 2, size, total.dtype))
