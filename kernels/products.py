"""Kernels built on matrix products."""

import math

import tiledsl as tile

from ._device.activations import Activation
from ._device.loads import as_f32
from ._device.mainloop import product, share


@tile.entry
def gemm(z: tile.Out, x: tile.Tensor, y: tile.Tensor, BK: tile.Const[int] = 64) -> None:
    assert x.shape[1] == y.shape[0]
    BM, BN = z.shape
    i, j = tile.block_id(0), tile.block_id(1)
    xs, ys = x.partition((BM, BK)), y.partition((BK, BN))
    acc = tile.zeros((BM, BN), tile.f32)
    for k in range(xs.count[1]):
        acc = tile.mma(xs.load((i, k)), ys.load((k, j)), acc)
    z.store(acc)


@tile.entry
def flash_attention(
    out: tile.Out,
    q: tile.Tensor,
    k: tile.Tensor,
    v: tile.Tensor,
    scale: float,
    BN: tile.Const[int] = 128,
) -> None:
    b, h = tile.block_id(0), tile.block_id(1)
    _, _, BM, D = out.shape
    tq = q.load_like(out).reshape((BM, D))
    ks, vs = k[b, h].partition((BN, D)), v[b, h].partition((BN, D))
    m, l = tile.full((BM, 1), -math.inf, tile.f32), tile.zeros((BM, 1), tile.f32)
    acc = tile.zeros((BM, D), tile.f32)
    for j in range(ks.count[0]):
        s = (tq @ ks.load((j, 0)).T) * scale
        top = tile.maximum(m, tile.max(s, axis=1, keepdims=True))
        p, alpha = tile.exp(s - top), tile.exp(m - top)
        l, m = l * alpha + tile.sum(p, axis=1, keepdims=True), top
        acc = tile.mma(p.astype(v.dtype), vs.load((j, 0)), acc * alpha)
    out.store(acc / l)


def _matrix_of_block(batch: tile.Tensor) -> tile.Tensor:
    """The matrix at this block's place along the leading axes, of which those of 1 broadcast."""
    for axis in tile.static_range(batch.ndim - 2):
        batch = batch[min(tile.block_id(axis), batch.shape[0] - 1)]
    return batch


def _finish(
    z: tile.Out,
    acc: tile.Tile,
    scale: tile.Tensor | None,
    bias: tile.Tensor | None,
    activation: Activation | None,
    residual: tile.Tensor | None,
) -> None:
    if scale is not None:
        acc *= as_f32(scale, z)
    if bias is not None:
        acc += as_f32(bias, z)
    if activation is not None:
        acc = activation(acc.astype(tile.f32))
    z.store(acc if residual is None else acc + as_f32(residual, z))


@tile.entry
def fused_gemm(
    z: tile.Out,
    x: tile.Tensor,
    y: tile.Tensor,
    scale: tile.Tensor | None = None,
    bias: tile.Tensor | None = None,
    activation: tile.Const[Activation | None] = None,
    tf32: tile.Const[bool] = False,
    BK: tile.Const[int] = 64,
    residual: tile.Tensor | None = None,
) -> None:
    """`activation(x @ y * scale + bias) + residual`, for batches of one rank.

    A piece lies in one matrix.
    """
    assert x.ndim == y.ndim == z.ndim and math.prod(z.shape[:-2]) == 1
    assert x.shape[-1] == y.shape[-2]
    i, j = tile.block_id(z.ndim - 2), tile.block_id(z.ndim - 1)
    acc = product(_matrix_of_block(x), _matrix_of_block(y), i, j, (*z.shape[-2:], BK), tf32)
    _finish(z, acc, scale, bias, activation, residual)


@tile.entry
def partial_gemm(
    z: tile.Out,
    x: tile.Tensor,
    y: tile.Tensor,
    tf32: tile.Const[bool] = False,
    BK: tile.Const[int] = 64,
) -> None:
    """The matrices along `z`'s first axis sum to `x @ y`. More blocks then share a small result."""
    assert x.shape[1] == y.shape[0] and z.shape[0] == 1
    i, j, sizes = tile.block_id(1), tile.block_id(2), (*z.shape[1:], BK)
    z.store(product(x, y, i, j, sizes, tf32, tile.block_id(0), tile.num_blocks(0)))


@tile.entry
def merge_products(
    z: tile.Out,
    parts: tile.Tensor,
    scale: tile.Tensor | None = None,
    bias: tile.Tensor | None = None,
    activation: tile.Const[Activation | None] = None,
    residual: tile.Tensor | None = None,
) -> None:
    """`activation(sum(parts) * scale + bias) + residual`."""
    acc, block = tile.zeros(z.shape, parts.dtype), (tile.block_id(0), tile.block_id(1))
    for part in range(parts.shape[0]):
        acc += parts[part].partition(z.shape).load(block, pad=0)
    _finish(z, acc, scale, bias, activation, residual)


@tile.entry
def grouped_gemm(z: tile.Out, x: tile.Tensor, y: tile.Tensor, BK: tile.Const[int] = 64) -> None:
    """Multiplies the rows of `x` in each segment `g` of `z` by `y[g]`."""
    assert x.shape[1] == y.shape[1]
    (BM, BN), (i, j) = z.shape, z.origin
    acc = tile.zeros(z.shape, tile.f32 if x.dtype.is_float else tile.i32)
    for k in range(0, x.shape[1], BK):
        left, right = x[i : i + BM, k : k + BK], y[z.segment, k : k + BK, j : j + BN]
        acc = tile.mma(left.load(), right.load(), acc)
    z.store(acc)


def _dequantised(
    nibbles: tile.Tile, scale: tile.Tile, zero: tile.Tile | None, dtype: tile.DType
) -> tile.Tile:
    """`(nibbles - zero) * scale`, rounded once. The zero is 8 unless it is given."""
    if zero is None and scale.dtype is dtype and dtype.bits == 16:
        return (nibbles - 8).astype(dtype) * scale
    scale = scale.astype(tile.f32)
    # As the last bits of 2 ** 23 they need no conversion, which GPUs do slowly.
    wide = (nibbles | 0x4B000000).bitcast(tile.f32) - 2.0**23
    return (wide * scale - (8 if zero is None else zero) * scale).astype(dtype)


@tile.entry
def int4_gemm(
    z: tile.Sum,
    x: tile.Tensor,
    packed: tile.Tensor,
    scales: tile.Tensor,
    zeros: tile.Tensor | None,
    run: tile.Const[int],
    sizes: tile.Const[tuple[int, ...]],
) -> None:
    """`x @ ((nibbles - zeros) * scales).T`. The grid's first axis cuts the depth into parts.

    `run` divides both `BK` and the length of the group that shares a scale.
    """
    (BM, BN, BK), group = sizes, x.shape[1] // scales.shape[1]
    assert x.shape[1] == 8 * packed.shape[1] and group % run == 0 and BK % run == 0
    i, j = tile.block_id(1), tile.block_id(2)
    xs, ws = x.partition((BM, BK)), packed.partition((BN, BK // 8))
    rows = j * BN + tile.iota(BN)[:, None, None]
    # The product is transposed, since tensor cores take only their left factor from registers.
    acc = tile.zeros((BN, BM), tile.f32)
    for k in range(*share(xs.count[1], tile.block_id(0), tile.num_blocks(0))):
        at = rows, (k * BK + tile.iota(BK // run)[:, None] * run) // group
        nibbles = ws.load((j, k), pad=0)[..., None] >> 4 * tile.iota(8, tile.i32) & 15
        zero = None if zeros is None else zeros.gather(at, pad=0)
        w = _dequantised(nibbles.reshape((BN, -1, run)), scales.gather(at, pad=0), zero, x.dtype)
        acc = tile.mma(w.reshape((BN, BK)), xs.load((i, k)).T, acc)
    z.partition((BM, BN)).add((i, j), acc.T)
