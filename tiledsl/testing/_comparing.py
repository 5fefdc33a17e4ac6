"""Checks generated code against the interpreter."""

from __future__ import annotations

import os
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np

from .. import device
from ..frontend.parameters import Parameter
from ..runtime.arrays import Array
from ..runtime.interop.libraries import is_torch
from ..runtime.kernel import Kernel
from ..runtime.launch.arguments import refuse
from ..runtime.launch.spreading import replace_arrays

_LEAST_TOLERANCES = {4: 1e-5, 8: 1e-12}
"""By a float's bytes. Sums in another order, and the hardware's `exp`, stay within these."""


def assert_matches_interpreter(
    kernel: Kernel,
    /,
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    **kwargs: Any,
) -> Any:
    """Launch `kernel`, and compare all that it may write with what the interpreter writes.

    If the current device is the interpreter itself, the launch goes to `sim`. Integers must be
    equal. For floats, `rtol` defaults to suit the dtype, and `atol` to `rtol` of a median one.
    Returns what the launch does.
    """
    __tracebackhide__ = True
    if not isinstance(kernel, Kernel):
        raise TypeError(f"expected a function marked @tile.entry, not {kernel!r}")
    definition, written = kernel._definition, []
    copies: dict[int, Any] = {}  # An array that is passed twice stays one array.

    def twin(parameter: Parameter, array: Any) -> Any:
        if not hasattr(array, "shape"):
            raise refuse(parameter, f"must be an array to be copied, not {array!r}")
        copy = copies.setdefault(id(array), _on_host(array))
        if parameter.is_written:
            written.append((parameter.name, array, copy))
        return copy

    twins = replace_arrays(definition.parameters, definition.bind(args, kwargs), twin)
    tested = "sim" if device.name() == "cpu" else device.name()
    with mock.patch.dict(os.environ, TILEDSL_DEVICE=tested):
        result = kernel(*args, **kwargs)
        device.synchronize()
    with mock.patch.dict(os.environ, TILEDSL_DEVICE="cpu"):
        args, kwargs = definition.unbind(twins)
        kernel(*args, **kwargs)
    for name, array, expected in written:
        if problem := _difference(_on_host(array), expected, rtol, atol):
            raise AssertionError(f"{kernel.name} on `{tested}`: `{name}` {problem}")
    return result


def _on_host(array: Any) -> Any:
    if isinstance(array, Array):
        return array.numpy()
    if is_torch(array):
        import torch

        # NumPy lacks some of PyTorch's dtypes, so the bits go across as integers.
        bits = array.detach().cpu().view(getattr(torch, f"int{8 * array.element_size()}"))
        return np.array(bits.numpy()).view(str(array.dtype).removeprefix("torch."))
    return np.array(array.get() if hasattr(array, "get") else array)  # CuPy wants to be asked.


def _difference(actual: Any, expected: Any, rtol: float | None, atol: float | None) -> str | None:
    if expected.dtype.kind in "biu":
        agrees, limits = actual == expected, ""
    else:
        if rtol is None:
            step = float(ml_dtypes.finfo(expected.dtype).eps)
            rtol = _LEAST_TOLERANCES.get(expected.itemsize, step)
        with np.errstate(invalid="ignore"):  # Unwritten elements may hold signalling NaNs.
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
            if atol is None:
                sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
                atol = rtol * float(np.median(sizes)) if sizes.size else 0
            agrees = np.isclose(actual, expected, rtol, atol, equal_nan=True)
        limits = f" (rtol={rtol:.3g}, atol={atol:.3g})"
    if agrees.all():
        return None
    first = tuple(np.argwhere(~agrees)[0].tolist())
    return (
        f"differs from the interpreter in {np.sum(~agrees)} of {agrees.size} elements{limits}."
        f" The first is at {first}: {actual[first]}, where the interpreter has {expected[first]}"
    )
