"""Block-scaled matrices, and the switch for the wider tests that CI has no time for."""

import os

import ml_dtypes
import numpy as np
import pytest

import tiledsl as tile
from support import whole

IS_WIDE = os.environ.get("TILEDSL_BLACKWELL") == "all"


def cases(names, always, wider):
    return pytest.mark.parametrize(names, always + wider * IS_WIDE)


def block_scaled(rows, k, name, seed):
    """Its elements, its scales, and the numbers that they mean, whose products sum exactly."""
    if name == "bf16":
        return (values := whole((rows, k), tile.bf16, seed)), None, values.astype(float)
    fp8 = {"mxfp8": tile.f8e4m3.numpy, "mxfp8e5m2": tile.f8e5m2.numpy}.get(name)
    values = (whole((rows, k), limit=12, seed=seed) / 2).astype(fp8 or ml_dtypes.float4_e2m1fn)
    codes, group = values.view(np.uint8), 16 if name == "nvfp4" else 32
    elements = values if fp8 else (codes[:, ::2] | codes[:, 1::2] << 4).view(tile.f4e2m1.numpy)
    steps = whole((rows, k // group), limit=2, seed=seed + 1)
    scales = (
        (steps + 3).astype(tile.f8e4m3.numpy)
        if group == 16
        else (2**steps).astype(tile.f8e8m0.numpy)
    )
    return elements, scales, values.astype(float) * scales.astype(float).repeat(group, 1)
