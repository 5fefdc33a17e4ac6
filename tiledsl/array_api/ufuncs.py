"""`reduce`, `accumulate` and `outer` of NumPy's ufuncs. The first two skip gaps."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..frontend import reductions, weak
from ..frontend.numpy_calls import counterpart, numpy_form
from ..frontend.reductions import Axes, as_floats
from ..frontend.tiles import Operand, Tile
from ..ir.dtypes import DType, boolean
from .creation import asarray

_REDUCE = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_ACCUMULATE = {"add": "cumsum", "multiply": "cumprod"}
_COMBINING = (
    "add multiply maximum minimum fmax fmin logaddexp"
    " logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor"
)
_OTHERS = (
    "subtract divide floor_divide remainder pow hypot atan2"
    " equal not_equal less less_equal greater greater_equal"
)


def _identity(name: str, dtype: DType) -> Operand:
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    if name in ("fmax", "fmin") and dtype.is_float:
        return math.nan
    if name.endswith("_and"):
        return -1 if dtype.kind == "signed" else high
    return 0 if name.endswith("or") else high if "min" in name else low


def _combined(name: str, run: Callable[..., Tile]) -> Callable[..., Tile]:
    @weak.preserved
    def combine(t: Tile, axis: Axes, *, dtype: DType | None = None, **options: Any) -> Tile:
        t = asarray(t, boolean if name.startswith("logical") else dtype)
        wide = as_floats(t) if name == "logaddexp" else t
        result = run(wide, axis, _identity(name, wide.dtype), counterpart(name), **options)
        return result.astype(t.dtype) if t.dtype.is_float else result

    return combine


def _reduce(name: str) -> Callable[..., Tile]:
    def form(t: Any, axis: Axes = 0, dtype: DType | None = None, **options: Any) -> Tile:
        if name not in _REDUCE:
            return _combined(name, reductions.reduce)(asarray(t), axis, dtype=dtype, **options)
        result = counterpart(_REDUCE[name])(asarray(t, dtype), axis, **options)
        return reductions.converted(result, dtype)

    return form


def _accumulate(name: str) -> Callable[..., Tile]:
    def form(t: Any, axis: int = 0, dtype: DType | None = None) -> Tile:
        own = name not in _ACCUMULATE
        function = _combined(name, reductions.scan) if own else counterpart(_ACCUMULATE[name])
        return function(asarray(t), axis, dtype=dtype)

    return form


def _outer(name: str) -> Callable[..., Tile]:
    def form(a: Any, b: Any) -> Any:
        a, b = (asarray(each) if isinstance(each, tuple) else each for each in (a, b))
        spread = a[(..., *[None] * getattr(b, "ndim", 0))] if getattr(a, "ndim", 0) else a
        return counterpart(name)(spread, b)

    return form


for _name in _COMBINING.split():
    numpy_form(f"{_name}.reduce")(_reduce(_name))
    numpy_form(f"{_name}.accumulate")(_accumulate(_name))
for _name in f"{_COMBINING} {_OTHERS}".split():
    numpy_form(f"{_name}.outer")(_outer(_name))
