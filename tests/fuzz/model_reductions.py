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


def _sum_slack(t, over):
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
    sum=functools.partial(_fold, np.add, 0, _sum_slack),
    prod=functools.partial(_fold, np.multiply, 1, _product_slack),
    cumsum=functools.partial(_running, np.add, 0, _sum_slack),
    cumprod=functools.partial(_running, np.multiply, 1, _product_slack),
    max=functools.partial(_extreme, np.maximum),
    min=functools.partial(_extreme, np.minimum),
    any=lambda t, *where: language.max(t.astype(BOOL), *where),
    all=lambda t, *where: language.min(t.astype(BOOL), *where),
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


@provides("matmul")
def matmul(a, b):
    return mma(a, b, language.zeros(a.shape[:-1] + b.shape[1:], accumulator(promote(a, b))))


@provides("mma")
def mma(a, b, acc):
    dtype = promote(a, b)
    a, b = a.astype(dtype).reshape((*a.shape,) if a.ndim == 2 else (1, *a.shape)), b.astype(dtype)
    b = b if b.ndim == 2 else b[:, None]
    wide = accumulator(join(dtype, acc.dtype))
    total = acc.reshape((a.shape[0], b.shape[1])).astype(wide)
    in_a, in_b = _taking_part(a, [1]), _taking_part(b, [0])
    left, right = _skipping(a, in_a, 0), _skipping(b, in_b, 0)
    slack = unknown_where((left.slack > 0) @ in_b | in_a @ (right.slack > 0) | (total.slack > 0))
    if is_float(wide):
        values, error = _float_product(left.values, in_a, right.values, in_b, total.values)
        slack = slack + error
    else:
        values = total.values + left.values.astype(wide) @ right.values.astype(wide)
    product = Tile(values, [*total.gaps, *_surviving(a, (1,)), *_surviving(b, (0,))], slack)
    return product.astype(acc.dtype).reshape(acc.shape)


def _float_product(left, in_left, right, in_right, total):
    x, y = cast(left, F64), cast(right, F64)
    if np.isfinite(x).all() and np.isfinite(y).all():
        products = x @ y
    else:
        terms = (
            np.where(np.outer(p, q), np.outer(u, v), 0)
            for u, p, v, q in zip(x.T, in_left.T, y, in_right)
        )
        products = functools.reduce(operator.add, terms)
    size = finite_size(x) @ finite_size(y) + finite_size(total)
    unit = np.minimum(np.outer(quantum(x).min(1), quantum(y).min(0)), quantum(total))
    # Tensor cores line terms up and truncate, so leave them room.
    is_exact = always_fits(size, unit, total.dtype, spare_bits=2)
    error = np.where(is_exact, 0, ulps(2 * len(y) + 2, size, total.dtype))
    return cast(products + total, total.dtype), error
