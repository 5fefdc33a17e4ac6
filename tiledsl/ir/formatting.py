"""How a `print` op shows its values. Every device formats on the host, so all agree."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .core import Op
from .dtypes import FROM_NUMPY, convert


def format_print(op: Op, operands: Sequence[Any]) -> str:
    pieces = [op["text"][0]]
    for values, present, spec, text in zip(
        operands[::2], operands[1::2], op["formats"], op["text"][1:]
    ):
        values = np.asarray(values)
        pieces += [_format_tile(values, np.broadcast_to(present, values.shape), spec, 1), text]
    return "".join(pieces)


def _format_tile(values: Any, present: Any, spec: str, depth: int) -> str:
    if values.ndim == 0:
        return _format_number(values, spec) if present else "_"
    separator = ", " if values.ndim == 1 else ",\n" + " " * depth
    rows = (_format_tile(row, mask, spec, depth + 1) for row, mask in zip(values, present))
    return f"[{separator.join(rows)}]"


def _format_number(value: Any, spec: str) -> str:
    dtype = FROM_NUMPY[value.dtype]
    if not dtype.is_float:
        return format(value.item(), spec)
    if spec or not np.isfinite(value):
        return format(float(value), spec)
    # Whole numbers show as they are; others get the fewest digits that read back the same.
    if float(value).is_integer() and abs(float(value)) < 1e16:
        return repr(float(value))
    candidates = (float(f"{float(value):.{digits}g}") for digits in range(1, 18))
    return repr(next(number for number in candidates if convert(number, dtype) == value))
