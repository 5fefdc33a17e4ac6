"""The elements and the scales of the tensor cores' factors, from their bytes."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from .reports import Fault, Kind
from .values import TYPES, Array

_E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def factors(data: Array, name: str) -> Array:
    """In a dtype that can sum their products. A byte holds two of e2m1, the first one low."""
    if name == "e2m1":
        pairs = data.view(np.uint8)
        values: Array = _E2M1[np.stack([pairs & 15, pairs >> 4], axis=-1)]
        return values.reshape(*pairs.shape[:-1], -1)
    if name == "tf32":
        data = data.view(np.uint32) >> 13 << 13
    type_ = TYPES[name]
    return data.view(type_.dtype).astype(np.float32 if type_.is_float else np.int32)


def scaled(matrix: Array, scales: Array, name: str, thread: int) -> Array:
    """Each byte of `scales` serves an equal run of the last axis."""
    if name == "ue8m0":
        values = scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
    elif (scales >> 7).any():
        raise Fault(Kind.INVALID, "a scale of type ue4m3 has its top bit set", thread)
    else:
        values = scales.view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    product: Array = matrix * values.repeat(matrix.shape[-1] // scales.shape[-1], axis=-1)
    return product
