"""Products of block-scaled matrices."""

from __future__ import annotations

from ..errors import CompileError
from ..ir.dtypes import bf16, f4e2m1, f32
from ..ir.ops.scaled import GROUPS
from ..ir.types import TileType
from . import promotion as rules
from .context import builder, kernel_only
from .matrices import mma
from .tiles import Tile


@kernel_only
def mma_scaled(a: Tile, a_scale: Tile | None, b: Tile, b_scale: Tile | None, acc: Tile) -> Tile:
    """`acc + (a * a_scale) @ (b * b_scale)`, where each scale serves a run of the summed axis.

    A factor is MXFP8 or MXFP4, with an f8e8m0 for 32 numbers; NVFP4, with an f8e4m3 for 16; or
    bf16, with no scale. Missing positions of a scaled factor count as clear bits.
    """
    if (acc := rules.as_tile(acc)).dtype is not f32:
        raise CompileError(f"mma_scaled sums in f32, and cannot add to {acc}")
    return mma(_factor("a", a, a_scale, 1), _factor("b", b, b_scale, 0), acc)


def _factor(name: str, values: Tile, scales: Tile | None, summed: int) -> Tile:
    if (values := rules.as_tile(values)).ndim != 2:
        raise CompileError(f"mma_scaled multiplies matrices, and `{name}` is {values}")
    if scales is None and values.dtype is bf16:
        return values
    scales = None if scales is None else rules.as_tile(scales)
    if scales is None or (group := GROUPS.get((values.dtype, scales.dtype))) is None:
        known = "; ".join(f"{element} with {scale}" for element, scale in GROUPS)
        raise CompileError(
            f"`{name}` is {values.dtype} with {'no' if scales is None else scales.dtype} scales,"
            f" and mma_scaled takes {known}; or bf16 with None"
        )
    k, other = values.shape[summed] * (2 if values.dtype is f4e2m1 else 1), values.shape[1 - summed]
    if k % group:
        raise CompileError(f"`{name}` has {k} numbers to sum, which is no multiple of {group}")
    if scales.shape != (wanted := (other, k // group)[:: 1 if summed else -1]):
        raise CompileError(f"`{name}_scale` must have shape {wanted}, not {scales.shape}")
    operands = [(each.fill(0) if summed else each.fill(0).T)._value for each in (values, scales)]
    rows = Tile(builder().value("dequantise", operands, TileType(bf16, (other, k))))
    return rows if summed else rows.T
