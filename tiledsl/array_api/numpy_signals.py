"""NumPy's functions of sampled signals: windows, convolution, interpolation and integration."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..errors import CompileError
from ..frontend import functions as fn
from ..frontend import limits, reductions
from ..frontend import promotion as rules
from ..frontend.numpy_calls import numpy_form
from ..frontend.reductions import as_floats
from ..frontend.tiles import Operand, Tile
from ..ir.dtypes import DType, f32, f64
from .creation import asarray, linspace
from .manipulation import moveaxis, pad
from .searching import searchsorted
from .statistics import count_present, diff


def _window(*weights: float) -> Callable[[int], Tile]:
    def form(M: int) -> Tile:
        angle = linspace(-math.pi, math.pi, M) if rules.as_shape((M,)) != (1,) else asarray((0.0,))
        terms = (weight * fn.cos(n * angle) for n, weight in enumerate(weights) if n)
        return sum(terms, asarray(weights[0]))

    return form


numpy_form("hanning")(_window(0.5, 0.5))
numpy_form("hamming")(_window(0.54, 0.46))
numpy_form("blackman")(_window(0.42, 0.5, 0.08))


@numpy_form("logspace")
def _logspace(
    start: float,
    stop: float,
    num: int = 50,
    endpoint: bool = True,
    base: float = 10.0,
    dtype: DType | None = None,
) -> Tile:
    return reductions.converted(base ** linspace(start, stop, num, endpoint), dtype)


def _row(values: Any, role: str) -> Tile:
    if (row := asarray(values)).ndim != 1:
        raise CompileError(f"{role} must have one axis, not be {row}")
    return row


@numpy_form("convolve")
def _convolve(a: Any, v: Any, mode: str = "full") -> Tile:
    """Gaps count as 0, as the positions past the ends do."""
    rows = (_row(each, "what is convolved").fill(False) for each in (a, v))
    taps, signal = sorted(rows, key=len)
    spare, count = len(taps) - 1, len(signal)
    parts = {
        "full": (0, count + spare),
        "same": (spare // 2, count),
        "valid": (spare, count - spare),
    }
    if mode not in parts:
        raise CompileError(f'the mode is "full", "same" or "valid", not {mode!r}')
    limits.spend(len(taps))
    start, size = parts[mode]
    wide = rules.accumulator_dtype(rules.promote([signal, taps]))
    padded = pad(signal if signal.dtype is wide else signal.astype(wide), spare)
    terms = [padded[start + n : start + n + size] * taps[spare - n] for n in range(len(taps))]
    return sum(terms[1:], terms[0])


@numpy_form("correlate")
def _correlate(a: Any, v: Any, mode: str = "valid") -> Tile:
    a, v = _row(a, "what is correlated"), _row(v, "what is correlated")
    return _convolve(a, v[::-1], mode) if len(a) >= len(v) else _convolve(v, a[::-1], mode)[::-1]


@numpy_form("digitize")
def _digitize(x: Any, bins: Any, right: bool = False) -> Tile:
    bins = _row(bins, "`bins`")
    below = searchsorted(bins, x, "left" if right else "right")
    falls = reductions.any(bins[1:] < bins[:-1]) if len(bins) > 1 else False
    return fn.where(falls, count_present(bins) - below, below)


@numpy_form("interp")
def _interp(
    x: Any, xp: Any, fp: Any, left: Operand | None = None, right: Operand | None = None
) -> Tile:
    """The table ends at its first gap."""
    x, xp, fp = asarray(x), _row(xp, "`xp`"), _row(fp, "`fp`")
    if xp.shape != fp.shape:
        raise CompileError(f"`xp` has {len(xp)} points, and `fp` has {len(fp)}")
    is_wide = f64 in (x.dtype, xp.dtype, fp.dtype)
    x, xp, fp = (
        each.astype(f64) if is_wide else each if each.dtype is f32 else as_floats(each)
        for each in (x, fn.where(True, xp, fp > 0), fp)
    )
    last = count_present(xp).fill(1) - 1
    low = fn.maximum(searchsorted(xp, x, "right") - 1, 0)
    high, xp, fp = fn.minimum(low + 1, last), xp.fill(0), fp.fill(0)
    x0, f0 = xp[low], fp[low]
    between = (fp[high] - f0) / (xp[high] - x0) * (x - x0) + f0
    inside = fn.where(x < xp[0], fp[0] if left is None else left, fn.where(x == x0, f0, between))
    return fn.where(x > xp[last], fp[last] if right is None else right, inside)


@numpy_form("trapezoid")
def _trapezoid(y: Any, x: Any = None, dx: Operand = 1.0, axis: int = -1) -> Tile:
    """An interval counts if both its ends are present."""
    y = moveaxis(as_floats(asarray(y)), axis, -1)
    if x is not None:
        dx = diff(x if (x := asarray(x)).ndim == 1 else moveaxis(x, axis, -1))
    return reductions.sum((y[..., 1:] + y[..., :-1]) * dx, -1) / 2
