"""NumPy's statistics, beyond the standard's. They skip gaps, and the `nan` ones skip NaN too."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..errors import CompileError
from ..frontend import functions as fn
from ..frontend import gaps, ordering, reductions, shapes, weak
from ..frontend import promotion as rules
from ..frontend.context import trace
from ..frontend.numpy_calls import counterpart, numpy_form
from ..frontend.reductions import Axes, as_floats
from ..frontend.subscripts import take_along_axis
from ..frontend.tiles import Tile
from ..ir.dtypes import boolean, f64, i64
from .creation import asarray, linspace
from .manipulation import moveaxis, ravel
from .statistics import count_nonzero, count_present


@numpy_form("ptp")
def _ptp(t: Any, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    t = asarray(t)
    return reductions.max(t, axis, keepdims) - reductions.min(t, axis, keepdims)


@numpy_form("average")
def _average(t: Any, axis: Axes = None, weights: Any = None, *, keepdims: bool = False) -> Tile:
    t = as_floats(asarray(t))
    if weights is None:
        return reductions.mean(t, axis, keepdims)
    if (weights := as_floats(asarray(weights))).shape != t.shape:
        axes = () if axis is None else rules.as_axes(axis, t.ndim)
        if not axes or weights.shape != tuple(t.shape[each] for each in axes):
            raise CompileError(f"the weights need the shape of {t}, or that of `axis` of it")
        weights = weights[(..., *[None] * (t.ndim - len(axes)))]
        weights = moveaxis(weights, range(len(axes)), axes)
    counted = fn.where(True, weights, t)  # A weight counts only where its value is present.
    return reductions.sum(t * weights, axis, keepdims) / reductions.sum(counted, axis, keepdims)


@numpy_form("quantile")
def _quantile(t: Any, q: Any, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    if isinstance(q, tuple) or rules.shape_of(q):
        items = q if isinstance(q, tuple) else [q[n] for n in range(len(q))]
        return shapes.stack([_quantile(t, each, axis, keepdims=keepdims) for each in items])
    is_share = (rules.as_scalar(q, "a quantile") >= 0) & (q <= 1)
    fault = ["a quantile lies from 0 to 1, and a percentile from 0 to 100"]
    trace().check(rules.coerce(is_share, boolean), fault, always=False)
    return _ranked(as_floats(asarray(t)), q, axis, keepdims)


@weak.preserved
def _ranked(t: Tile, share: Any, axis: Axes, keepdims: bool) -> Tile:
    axes = range(t.ndim) if axis is None else rules.as_axes(axis, t.ndim)
    peak, rows = reductions.max(t, axes, keepdims), moveaxis(t, axes, range(-len(axes), 0))
    rows = ordering.sort(rows.reshape(*rows.shape[: t.ndim - len(axes)], -1))
    place = (count_present(rows, -1, keepdims=True).fill(0) - 1).astype(f64) * share
    low, high = (
        take_along_axis(rows.fill(math.nan), side(place).astype(i64))
        for side in (fn.floor, fn.ceil)
    )
    between = low + (high - low) * (place - fn.floor(place)).astype(t.dtype)
    return fn.where(fn.isnan(peak), peak, fn.where(low == high, low, between).reshape(peak.shape))


@numpy_form("percentile")
def _percentile(t: Any, q: Any, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    shares = tuple(each / 100 for each in q) if isinstance(q, tuple) else q / 100
    return _quantile(t, shares, axis, keepdims=keepdims)


@numpy_form("histogram")
def _histogram(t: Any, bins: Any = 10, range: Any = None, *, weights: Any = None) -> Any:
    t = as_floats(asarray(t))
    if not isinstance(bins, tuple) and not rules.shape_of(bins):
        (count,) = rules.as_shape((bins,))
        ends: Any = range or (ravel(t).min(), ravel(t).max())
        low, high = (asarray(end, f64) for end in ends)
        margin = fn.where(low == high, 0.5, 0.0)
        bins = linspace(low - margin, high + margin, count + 1).astype(t.dtype)
    edges, values = asarray(bins), ravel(t)[:, None]
    is_last = shapes.iota(len(edges) - 1) == count_present(edges) - 2
    hits = (values >= edges[:-1]) & ((values < edges[1:]) | (values == edges[1:]) & is_last)
    if weights is not None and (weights := asarray(weights)).shape != t.shape:
        raise CompileError(f"the weights must have the shape {t.shape}, not {weights.shape}")
    terms = hits if weights is None else fn.where(hits, ravel(weights)[:, None], False)
    return count_nonzero(terms, 0) if weights is None else reductions.sum(terms, 0), edges


def _replacing_nan(name: str, identity: float) -> Callable[..., Tile]:
    def form(t: Any, *args: Any, **kwargs: Any) -> Any:
        t = asarray(t)
        known = fn.where(fn.isnan(t), identity, t) if t.dtype.is_float else t
        return counterpart(name)(known, *args, **kwargs)

    return form


def _skipping_nan(name: str) -> Callable[..., Tile]:
    """Each NaN becomes a gap. A result that has nothing else to go on is NaN."""

    @weak.preserved
    def skipping(t: Tile, axis: Axes, *args: Any, keepdims: bool = False, **kwargs: Any) -> Tile:
        is_known = ~fn.isnan(t)
        unknown = gaps.Gap(tuple(range(t.ndim)), is_known._value)
        marked = Tile(t._value, gaps.union(t._gaps, [unknown])) if t.dtype.is_float else t
        result = counterpart(name)(marked, axis, *args, keepdims=keepdims, **kwargs)
        if marked is t:
            return result  # type: ignore[no-any-return]
        return fn.where(reductions.any(is_known, axis, keepdims), result.fill(0), math.nan)

    return lambda t, axis=None, *args, **kwargs: skipping(asarray(t), axis, *args, **kwargs)


_IDENTITIES = {"sum": 0, "cumsum": 0, "prod": 1, "cumprod": 1, "argmax": -math.inf}
for _name, _identity in (_IDENTITIES | {"argmin": math.inf}).items():
    numpy_form(f"nan{_name}")(_replacing_nan(_name, _identity))
for _name in ("max", "min", "mean", "var", "std", "median"):
    numpy_form(f"nan{_name}")(_skipping_nan(_name))
