"""What a kernel reaches only as `np.name` or as a method.

NumPy has these beyond the array API standard, or gives them other parameters than `tile` does.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import CompileError
from ..frontend import advice, ordering, reductions, shapes, weak
from ..frontend import functions as fn
from ..frontend import promotion as rules
from ..frontend.numpy_calls import implements, numpy_form
from ..frontend.reductions import Axes, as_floats
from ..frontend.tiles import Operand, Tile, number
from ..ir.dtypes import DType, boolean, f32, f64, i64, u64
from .creation import asarray, diagonals, eye
from .data_types import finfo
from .elementwise import add, isfinite, multiply, square
from .linalg import tensordot, vecdot
from .manipulation import moveaxis, ravel
from .statistics import count_nonzero, count_present, root_of_squares, std, var


def _accumulating(
    reduce: Callable[..., Tile], combine: Callable[..., Tile], identity: bool
) -> Callable[..., Tile]:
    def form(
        t: Tile,
        axis: Axes = None,
        dtype: DType | None = None,
        *,
        keepdims: bool = False,
        initial: Operand | None = None,
        where: Operand = True,
    ) -> Tile:
        result = reduce(_only(where, t, identity), axis, keepdims, dtype=dtype)
        return result if initial is None else combine(result, _like(result, initial))

    return form


def _extreme(reduce: Callable[..., Tile], pick: Callable[..., Tile]) -> Callable[..., Tile]:
    def form(
        t: Tile,
        axis: Axes = None,
        *,
        keepdims: bool = False,
        initial: Operand | None = None,
        where: Operand = True,
    ) -> Tile:
        t = asarray(t)
        if initial is not None:
            initial = _like(t, initial)
            return pick(reduce(_only(where, t, initial), axis, keepdims), initial)
        if where is not True:
            raise CompileError("with `where`, give an `initial`, which a result of nothing will be")
        return reduce(t, axis, keepdims)

    return form


def _testing(reduce: Callable[..., Tile], identity: bool) -> Callable[..., Tile]:
    def form(t: Tile, axis: Axes = None, *, keepdims: bool = False, where: Operand = True) -> Tile:
        return reduce(_only(where, t, identity), axis, keepdims)

    return form


def _only(where: Operand, t: Any, otherwise: Operand) -> Tile:
    t = asarray(t)
    return t if where is True else fn.where(asarray(where).broadcast(t.shape), t, otherwise)


def _like(t: Tile, initial: Operand) -> Operand:
    rules.expect_convertible(rules.as_scalar(initial, "`initial`"), t.dtype, "start from")
    return initial if rules.is_number(initial) else asarray(initial, t.dtype)


def _by_name(function: Callable[..., Tile], *positional: str) -> Callable[..., Tile]:
    """After the tile, NumPy takes these by position, where `function` has others."""

    def form(t: Tile, *args: Any, **kwargs: Any) -> Tile:
        if len(args) > len(positional):
            raise CompileError(f"give all but {' and '.join(positional)} by name")
        return function(asarray(t), **dict(zip(positional, args)), **kwargs)

    return form


def _sorting(function: Callable[..., Tile]) -> Callable[..., Tile]:
    def form(t: Tile, axis: int | None = -1, kind: Any = None, *, descending: bool = False) -> Tile:
        return function(*((ravel(t), 0) if axis is None else (t, axis)), descending)

    return form


def _eye(rows: int, columns: int | None = None, k: int = 0, dtype: DType | None = None) -> Tile:
    return eye(rows, columns, k, boolean) * 1.0 if dtype is None else eye(rows, columns, k, dtype)


_FORMS: dict[str, Callable[..., Any]] = {
    "array": lambda values, dtype=None: asarray(values, dtype),
    "copy": lambda t: t,
    "fabs": lambda x: fn.abs(x * 1.0),
    "rint": lambda x: fn.round(x * 1.0),
    # NumPy's are f64, so with no dtype these are weak.
    "eye": _eye,
    "identity": lambda n, dtype=None: _eye(n, dtype=dtype),
    "empty": lambda shape, dtype=None: shapes.full(shape, 0.0, dtype),
    "zeros": lambda shape, dtype=None: shapes.full(shape, 0.0, dtype),
    "ones": lambda shape, dtype=None: shapes.full(shape, 1.0, dtype),
    "dtype": lambda dtype: rules.as_dtype(dtype),
    "shape": lambda t: t.shape,
    "ndim": lambda t: t.ndim,
    "size": lambda t, axis=None: t.size if axis is None else t.shape[axis],
    "sum": _accumulating(reductions.sum, add, False),
    "prod": _accumulating(reductions.prod, multiply, True),
    "max": _extreme(reductions.max, fn.maximum),
    "amax": _extreme(reductions.max, fn.maximum),
    "min": _extreme(reductions.min, fn.minimum),
    "amin": _extreme(reductions.min, fn.minimum),
    "any": _testing(reductions.any, False),
    "all": _testing(reductions.all, True),
    "argmax": _by_name(ordering.argmax, "axis"),
    "argmin": _by_name(ordering.argmin, "axis"),
    "cumsum": _by_name(reductions.cumsum, "axis", "dtype"),
    "cumprod": _by_name(reductions.cumprod, "axis", "dtype"),
    "var": _by_name(var, "axis", "dtype"),
    "std": _by_name(std, "axis", "dtype"),
    "sort": _sorting(ordering.sort),
    "argsort": _sorting(ordering.argsort),
    # A sorted tile is partitioned at every place.
    "partition": lambda t, kth, axis=-1: _sorting(ordering.sort)(t, axis),
    "argpartition": lambda t, kth, axis=-1: _sorting(ordering.argsort)(t, axis),
    "array_equal": lambda a, b: (
        asarray(a).shape == asarray(b).shape and (asarray(a) == asarray(b)).all()
    ),
    "vdot": lambda a, b: vecdot(ravel(asarray(a)), ravel(asarray(b))),
}
for _name, _form in _FORMS.items():
    numpy_form(_name)(_form)


@numpy_form("mean")
def _mean(
    t: Tile,
    axis: Axes = None,
    dtype: DType | None = None,
    *,
    keepdims: bool = False,
    where: Operand = True,
) -> Tile:
    if where is True:
        return reductions.mean(asarray(t), axis, keepdims, dtype=dtype)
    terms = _only(where, as_floats(asarray(t), dtype), 0)
    counted = Tile(asarray(where, boolean).broadcast(terms.shape)._value, terms._gaps)
    count = count_nonzero(counted, axis, keepdims=keepdims)
    return reductions.converted(reductions.sum(terms, axis, keepdims) / count, dtype)


@numpy_form("median")
def _median(t: Tile, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    peak = reductions.max(t := as_floats(asarray(t)), axis, keepdims)
    axes = range(t.ndim) if axis is None else rules.as_axes(axis, t.ndim)
    rows = moveaxis(t, axes, range(-len(axes), 0))
    rows = ordering.sort(rows.reshape(*rows.shape[: t.ndim - len(axes)], -1))
    count = count_present(rows, -1, keepdims=True)
    is_middle = abs(2 * shapes.iota(rows.shape[-1]) - (count - 1)) <= 1
    return fn.where(fn.isnan(peak), peak, _mean(rows, -1, where=is_middle).reshape(peak.shape))


@implements("item")
def _item(t: Tile) -> Any:
    if t.size != 1:
        raise CompileError(f".item() takes one element, not {t}; index it first")
    scalar = rules.as_scalar(t.reshape(()), "this element")
    if t.dtype is u64:  # No Python number of a kernel holds it.
        return scalar
    return number(rules.coerce(scalar, (boolean, i64, f64)[rules.level(t.dtype)]))


@numpy_form("where")
def _where(condition: Any, *arms: Any) -> Tile:
    if not arms:
        raise CompileError(f"np.where cannot list positions: {advice.NONZERO}")
    return fn.where(*(asarray(o) if isinstance(o, tuple) else o for o in (condition, *arms)))


@numpy_form("round")
def _round(t: Tile, decimals: int = 0) -> Tile:
    (digits,) = rules.constant_ints((decimals,), "the number of decimals")
    if not digits or (digits > 0 and not t.dtype.is_float):
        return fn.round(t)
    wide, scale = as_floats(t) if t.dtype.is_float else t.astype(f64), 10.0 ** abs(digits)
    rounded = fn.round(wide * scale) / scale if digits > 0 else fn.round(wide / scale) * scale
    return weak.with_twin(rounded.astype(t.dtype), [t], lambda wide: _round(wide, digits))


numpy_form("around")(lambda t, decimals=0: _round(t, decimals))


@numpy_form("nan_to_num")
def _nan_to_num(t: Tile, *, nan: Operand = 0.0, posinf: Any = None, neginf: Any = None) -> Tile:
    if not t.dtype.is_float:
        return t
    high = finfo(t).max if posinf is None else posinf
    low = finfo(t).min if neginf is None else neginf
    finite = fn.where(t == math.inf, high, fn.where(t == -math.inf, low, t))
    result = fn.where(fn.isnan(t), nan, finite)
    return result if result.dtype is t.dtype else result.astype(t.dtype)


@numpy_form("isclose")
def _isclose(
    a: Operand, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tile:
    wide = f64 if (dtype := rules.promote([a, b])) is f64 or not dtype.is_float else f32
    a, b = asarray(a, wide), asarray(b, wide)
    close = (abs(a - b) <= atol + rtol * abs(b)) & isfinite(b) | (a == b)
    return close | fn.isnan(a) & fn.isnan(b) if equal_nan else close


@numpy_form("allclose")
def _allclose(*args: Any, **kwargs: Any) -> Tile:
    return reductions.all(_isclose(*args, **kwargs))


@numpy_form("linalg.norm")
def _norm(t: Tile, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Tile:
    t = asarray(t)
    axes = range(t.ndim) if axis is None else rules.as_axes(axis, t.ndim)
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return root_of_squares(reductions.sum(square(as_floats(t)), axes, keepdims))
    if len(axes) != 1 or not isinstance(ord, int | float):
        raise CompileError("`ord` is a constant number for a vector, and None for a matrix")
    sizes = abs(as_floats(t))
    if math.isinf(ord):
        return (reductions.max if ord > 0 else reductions.min)(sizes, axes, keepdims)
    if ord in (0, 1):
        return reductions.sum(sizes if ord else as_floats(sizes != 0, sizes.dtype), axes, keepdims)
    return reductions.sum(sizes**ord, axes, keepdims) ** (1 / ord)


@numpy_form("diagonal")
def _diagonal(t: Tile, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tile:
    return diagonals(moveaxis(t, (axis1, axis2), (-2, -1)), offset)


@numpy_form("trace")
def _trace(
    t: Tile, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DType | None = None
) -> Tile:
    return reductions.sum(_diagonal(t, offset, axis1, axis2), -1, dtype=dtype)


@numpy_form("cross")
def _cross(a: Any, b: Any, *, axis: int = -1) -> Tile:
    a, b = (moveaxis(asarray(each), axis, -1) for each in (a, b))
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise CompileError(f"np.cross takes vectors of 3, not of {a.shape[-1]} and {b.shape[-1]}")
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return shapes.stack(parts, axis)


@numpy_form("inner")
def _inner(a: Any, b: Any) -> Tile:
    a, b = asarray(a), asarray(b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@numpy_form("issubdtype")
def _issubdtype(dtype: Any, kind: Any) -> bool:
    """NumPy does not know that bf16 and fp8 are floats."""
    if isinstance(kind, DType):
        return bool(kind == dtype)
    if (dtype := rules.as_dtype(dtype)).is_float and kind in (np.floating, np.inexact, np.number):
        return True
    return np.issubdtype(dtype.numpy, kind)
