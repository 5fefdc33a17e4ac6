"""New arrays of whichever library a caller uses."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ...ir.dtypes import DType
from ...ir.types import Shape
from ..interop.libraries import is_cupy, is_torch
from ..queues.streams import current_context
from .array import Array
from .specs import Spec


def empty(like: Any, shape: Shape, dtype: DType) -> Any:
    """A dense array of the same kind as `like`, or else a `tile.Array`."""
    if is_torch(like):
        return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype._long_name))
    if isinstance(like, np.ndarray):
        return np.empty(shape, dtype.numpy)
    if is_cupy(like):
        with like.device:
            return sys.modules["cupy"].empty(shape, dtype.numpy)
    return (
        Spec(shape, dtype) if type(like) is Spec else Array._empty(current_context(), shape, dtype)
    )
