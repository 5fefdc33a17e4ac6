"""Constants in JSON. Values that compile differently, such as 1, 1.0 and True, stay different."""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np

from ..ir.dtypes import DTYPES, spelled


def is_function(value: Any) -> bool:
    """`int` and `float` count as functions, but `np.int32` as a dtype."""
    is_numpys = isinstance(value, type) and issubclass(value, np.generic) and spelled(value)
    return callable(value) and hasattr(value, "__name__") and not is_numpys


def encode(value: Any) -> Any:
    """A function stands as its name. Raises `TypeError` for what has no plain form."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is float and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    if is_function(value):
        return value.__name__
    if dtype := spelled(value):
        return {"dtype": dtype.name}
    raise TypeError(f"a {type(value).__name__} cannot be saved in a file")


def decode(data: Any) -> Any:
    if isinstance(data, dict):
        return DTYPES[data["dtype"]] if "dtype" in data else float(data["float"])
    return tuple(map(decode, data)) if isinstance(data, list) else data


def spelling(data: Any) -> str:
    """For comparing encoded values, since Python holds 1, 1.0 and True equal."""
    return json.dumps(data, sort_keys=True)
