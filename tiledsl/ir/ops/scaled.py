"""Block-scaled numbers: narrow floats, of which each run along a row shares a scale."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core import Op
from ..dtypes import bf16, convert, f4e2m1, f8e4m3, f8e5m2, f8e8m0, f32, fp4_values
from .kinds import declare
from .signatures import expect

GROUPS = {(f8e4m3, f8e8m0): 32, (f8e5m2, f8e8m0): 32, (f4e2m1, f8e8m0): 32, (f4e2m1, f8e4m3): 16}
"""For the dtypes of the values and of the scales: how many numbers share a scale."""


def _dequantise_rule(op: Op) -> None:
    values, scales = op.operands
    expect((values.dtype, scales.dtype) in GROUPS, "has no such format")
    (rows, width), group = values.shape, GROUPS[values.dtype, scales.dtype]
    shape = rows, width * (2 if values.dtype is f4e2m1 else 1)
    expect((scales.shape[0], scales.shape[1] * group) == shape, "needs a scale for each group")
    expect((op.result.dtype, op.result.shape) == (bf16, shape), "gives a bf16 for each number")


@declare("dequantise", "values: tile, scales: tile", _dequantise_rule)
def _dequantise(_: object, op: Op, values: Any, scales: Any) -> Any:
    """Each number times its group's scale. An engine may instead take both for a product."""
    numbers = fp4_values(values) if op.operands[0].dtype is f4e2m1 else convert(values, f32)
    spread = np.repeat(convert(scales, f32), numbers.shape[1] // scales.shape[1], axis=1)
    return convert(numbers.astype(np.float64) * spread, bf16)
