"""Make arrays on the current device, and ask which that is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .ir.dtypes import DType, convert, f32, i64
from .runtime import devices
from .runtime.arrays import Array, as_dtype, as_shape
from .runtime.driver import Context

__all__ = ["arange", "asarray", "empty", "full", "name", "ones", "randn", "synchronize", "zeros"]


def name() -> str:
    """`cuda`, `cpu` or `sim`: `TILEDSL_DEVICE` if that is set, and else what this machine has."""
    return devices.current_name()


def _context() -> Context | None:
    return devices.context(0) if name() == "cuda" else None


def synchronize() -> None:
    """Wait until every launch on the first GPU has finished. On other devices they all have."""
    if context := _context():
        context.synchronize()


def asarray(values: Any, dtype: DType | None = None) -> Array:
    """A copy of a NumPy array or of nested lists. Python floats give f32."""
    if isinstance(values, Array):
        if dtype in (None, values.dtype) and values._context is _context():
            return values
        values = values.numpy()
    array = np.asarray(values)
    own = as_dtype(array.dtype)
    default = f32 if own.is_float and not hasattr(values, "dtype") else own
    return Array._holding(_context(), convert(array, as_dtype(dtype or default)))


def empty(shape: int | Sequence[int], dtype: DType = f32) -> Array:
    """An array whose elements are not set."""
    return Array._empty(_context(), as_shape(shape), as_dtype(dtype))


def full(shape: int | Sequence[int], value: float, dtype: DType = f32) -> Array:
    """An array with `value` everywhere."""
    return asarray(np.broadcast_to(convert(value, as_dtype(dtype)), as_shape(shape)))


def zeros(shape: int | Sequence[int], dtype: DType = f32) -> Array:
    """An array of zeros."""
    return full(shape, 0, dtype)


def ones(shape: int | Sequence[int], dtype: DType = f32) -> Array:
    """An array of ones."""
    return full(shape, 1, dtype)


def arange(n: int, dtype: DType = i64) -> Array:
    """0, 1, ..., n - 1."""
    return asarray(np.arange(n), dtype)


def randn(shape: int | Sequence[int], dtype: DType = f32, *, seed: int | None = None) -> Array:
    """Standard normal values. One seed gives the same values on every device."""
    return asarray(np.random.default_rng(seed).standard_normal(as_shape(shape)), dtype)
