"""Kernels for block-scaled numbers, in which each run of a row shares a scale."""

import tiledsl as tile

from ._device.mainloop import share

# Halfway between the sizes that fp4 has. A tie goes to the even code.
_FP4_TIES = 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0


def _fp4(groups: tile.Tile, scales: tile.Tile) -> tile.Tile:
    """Comparing with multiples of the scale is exact, where a quotient would round."""
    codes = (groups.bitcast(tile.u32) >> 28 & 8).astype(tile.i32)
    for code, tie in enumerate(_FP4_TIES):
        codes += abs(groups) >= tie * scales if code % 2 else abs(groups) > tie * scales
    return (codes[..., ::2] | codes[..., 1::2] << 4).astype(tile.u8).bitcast(tile.f4e2m1)


@tile.entry
def quantize(values: tile.Out, scales: tile.Out, x: tile.Tensor) -> None:
    """The outputs' dtypes give the format."""
    (rows, count), is_fp4 = scales.shape, values.dtype == tile.f4e2m1
    group = 32 if scales.dtype == tile.f8e8m0 else 16
    piece = x.partition((rows, count * group)).load((tile.block_id(0), tile.block_id(1)), pad=0)
    groups = piece.astype(tile.f32).reshape((rows, count, group))
    # As integers, sizes keep their order, and an infinity or a NaN is above them all.
    peak = tile.max(abs(groups).bitcast(tile.i32), axis=2, keepdims=True)
    if group == 32:
        exponent = tile.maximum((peak >> 23) - (2 if is_fp4 else 8), 0)
        scale = exponent.astype(tile.u8).bitcast(tile.f8e8m0).astype(tile.f32)
    else:
        least = tile.finfo(tile.f8e4m3).smallest_subnormal
        sixth = tile.maximum(peak.bitcast(tile.f32) * (1 / 6), least)
        scale = sixth.astype(tile.f8e4m3).astype(tile.f32)
    if is_fp4:
        values.store(_fp4(groups, scale).reshape(values.shape))
    else:
        inverse = (254 - exponent << 23).bitcast(tile.f32)
        values.store((groups * inverse).astype(values.dtype).reshape(values.shape))
    scales.store(tile.where(peak >> 23 == 255, tile.nan, scale).astype(scales.dtype)[..., 0])


def _factor(
    x: tile.Tensor, scales: tile.Tensor | None, sides: tuple[int, int], at: tuple[int, int]
) -> tuple[tile.Tile, tile.Tile | None]:
    """So many rows and numbers of a matrix, and their scales."""
    rows, numbers = sides
    values = x.partition((rows, numbers // (2 if x.dtype == tile.f4e2m1 else 1))).load(at, pad=0)
    if scales is None:
        return values, None
    group = 32 if scales.dtype == tile.f8e8m0 else 16
    return values, scales.partition((rows, numbers // group)).load(at)


@tile.entry
def scaled_gemm(
    z: tile.Sum,
    x: tile.Tensor,
    x_scales: tile.Tensor | None,
    w: tile.Tensor,
    w_scales: tile.Tensor,
    sizes: tile.Const[tuple[int, ...]],
) -> None:
    """`(x * x_scales) @ (w * w_scales).T`. The grid's first axis cuts the depth into parts."""
    (BM, BN, BK), i, j = sizes, tile.block_id(1), tile.block_id(2)
    trips = tile.cdiv(w.shape[1], BK // (2 if w.dtype == tile.f4e2m1 else 1))
    # The product is transposed, since tensor cores take only their left factor from registers.
    acc = tile.zeros((BN, BM), tile.f32)
    for k in range(*share(trips, tile.block_id(0), tile.num_blocks(0))):
        rows, scales = _factor(x, x_scales, (BM, BK), (i, k))
        weights = _factor(w, w_scales, (BN, BK), (j, k))
        acc = tile.mma_scaled(*weights, rows.T, None if scales is None else scales.T, acc)
    z.partition((BM, BN)).add((i, j), acc.T)
