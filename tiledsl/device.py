"""Make arrays on the current device, and ask which that is."""

from __future__ import annotations

import copyreg
from collections.abc import Sequence
from typing import Any

import numpy as np

from .errors import LaunchError
from .ir.dtypes import DType, f32, i64
from .runtime import devices, driver, settings
from .runtime.array_kernels import fill_with_indices
from .runtime.arrays import Array, memory
from .runtime.arrays.array import as_array
from .runtime.arrays.specs import as_dtype, as_shape
from .runtime.queues import streams

__all__ = [
    "arange",
    "asarray",
    "empty",
    "full",
    "name",
    "ones",
    "randn",
    "synchronize",
    "target",
    "zeros",
]

_MOST_UPLOADED = 1 << 22
"""To upload this many numbers takes less time than to compile a kernel that makes them."""


def name() -> str:
    """`cuda`, `cpu` or `sim`: `TILEDSL_DEVICE` if that is set, and else what this machine has."""
    return settings.device_name()


def target() -> str:
    """What launches are compiled for, such as `sm_90a`. On `cpu`, what `kernel.compile` uses."""
    return devices.current_target().name


def synchronize() -> None:
    """Wait for all work, on every stream of the current GPU and of any other that tiledsl uses."""
    if streams.current_context():
        for context in list(driver.contexts.values()):
            context.synchronize()
        memory.end_loans()


def asarray(values: Any, dtype: DType | None = None) -> Array:
    """Shares an array that is on a GPU, and copies values from the host. Python floats give f32."""
    return as_array(values, dtype)


# A copy or a pickle has the values, since two objects must not free one address.
copyreg.pickle(Array, lambda array: (asarray, (array.numpy(),)))


def empty(shape: int | Sequence[int], dtype: DType = f32) -> Array:
    """An array whose elements are not set."""
    return Array._empty(streams.current_context(), as_shape(shape), as_dtype(dtype))


def full(shape: int | Sequence[int], value: float, dtype: DType = f32) -> Array:
    """An array with `value` everywhere."""
    array = empty(shape, dtype)
    array[...] = value
    return array


def zeros(shape: int | Sequence[int], dtype: DType = f32) -> Array:
    """An array of zeros."""
    return full(shape, 0, dtype)


def ones(shape: int | Sequence[int], dtype: DType = f32) -> Array:
    """An array of ones."""
    return full(shape, 1, dtype)


def arange(n: int, dtype: DType = i64) -> Array:
    """0, 1, ..., n - 1."""
    if not isinstance(n, int | np.integer):
        raise LaunchError(f"arange takes an integer, not {n!r}")
    if name() != "cuda" or n <= _MOST_UPLOADED:
        return asarray(np.arange(n), dtype)
    fill_with_indices(array := empty(n, dtype))
    return array


def randn(shape: int | Sequence[int], dtype: DType = f32, *, seed: int | None = None) -> Array:
    """Standard normal values. One seed gives the same values on every device."""
    return asarray(np.random.default_rng(seed).standard_normal(as_shape(shape)), dtype)
