"""How a `print` op shows its values. Every device formats on the host, so all agree."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .core import Op
from .dtypes import convert, f4e2m1, fp4_values, from_numpy


def format_print(op: Op, operands: Sequence[Any]) -> str:
    pieces = [op["text"][0]]
    for values, present, spec, text in zip(
        operands[::2], operands[1::2], op["formats"], op["text"][1:]
    ):
        values = np.asarray(values)
        pieces += [format_tile(values, np.broadcast_to(present, values.shape), spec), text]
    return "".join(pieces)


def format_tile(values: Any, present: Any, spec: str, most: int = 0, depth: int = 1) -> str:
    """With `most`, a longer axis shows only that many positions, from its ends."""
    if values.ndim == 0:
        return _format_number(values, spec) if present else "_"
    separator = ", " if values.ndim == 1 else ",\n" + " " * depth
    size = len(values)
    shown = [*range(most // 2), None, *range(-most // 2, 0)] if 0 < most < size else range(size)
    rows = (
        "..." if n is None else format_tile(values[n], present[n], spec, most, depth + 1)
        for n in shown
    )
    return f"[{separator.join(rows)}]"


def _format_number(value: Any, spec: str) -> str:
    dtype = from_numpy(value.dtype)
    if dtype is f4e2m1:
        return "({}, {})".format(
            *(_format_number(n, spec) for n in fp4_values(np.reshape(value, 1)))
        )
    if not dtype.is_float:
        return format(value.item(), spec)
    if spec or not np.isfinite(value):
        return format(float(value), spec)
    # Whole numbers show as they are; others get the fewest digits that read back the same.
    if float(value).is_integer() and abs(float(value)) < 1e16:
        return repr(float(value))
    candidates = (float(f"{float(value):.{digits}g}") for digits in range(1, 18))
    return repr(next(number for number in candidates if convert(number, dtype) == value))
