"""Host functions for the kernels of `products`."""

import math

import tiledsl as tile

from . import products as kernels
from ._arguments import as_float, check, check_rank, common_shape, output, refuse
from ._arrays import Array, Shape, is_dense, with_new_axes
from ._pieces import ENOUGH_BLOCKS, count_blocks, power_of_two

_TENSOR_CORE_PIECES = (128, 256), (128, 128), (64, 128), (64, 64)
_F32_PIECES = (128, 128), (64, 64), (32, 32)
_DEEPEST_HEAD = 256


def matmul(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """`a @ b` as in NumPy: for vectors, matrices and batches that broadcast. `out` may be f32."""
    dtype = check("a", a)
    check("b", b, [dtype])
    check_rank("a", a, 1)
    check_rank("b", b, 1)
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    if a.shape[-1] != b.shape[-1 - len(columns)]:
        raise refuse(
            "b", f"has shape {tuple(b.shape)}, which `a` of {tuple(a.shape)} cannot multiply"
        )
    batch = common_shape(a=a.shape[:-2], b=b.shape[:-2])
    z = out = output(out, a, (*batch, *rows, *columns), dtype, tile.f32)
    if not columns:
        b, z = b[:, None], z[..., None]
    if not rows:
        a, z = a[None], z[..., None, :]
    if batch and b.ndim == 2 and is_dense(a) and is_dense(z):
        # One tall product fills its pieces better than many short ones.
        a, z = (each.reshape(math.prod(z.shape[:-1]), each.shape[-1]) for each in (a, z))
    a, b = (with_new_axes(each, tuple(range(z.ndim - each.ndim))) for each in (a, b))
    kernel = kernels.gemm if z.ndim == 2 else kernels.batched_gemm
    kernel(tile.partition(z, _product_piece(z.shape, dtype)), a, b, 16 if dtype is tile.f32 else 64)
    return out


def _product_piece(shape: Shape, dtype: tile.DType) -> Shape:
    """The largest piece that leaves enough blocks, cut down to a short or narrow result."""
    for sides in _F32_PIECES if dtype is tile.f32 else _TENSOR_CORE_PIECES:
        piece = *(1 for _ in shape[:-2]), *map(_at_most, shape[-2:], sides)
        if count_blocks(shape, piece) >= ENOUGH_BLOCKS:
            break
    return piece


def _at_most(extent: int, size: int) -> int:
    return min(max(power_of_two(extent), 16), size)


def attention(
    q: Array,
    k: Array,
    v: Array,
    causal: bool = False,
    scale: float | None = None,
    *,
    out: Array | None = None,
) -> Array:
    """`softmax(q @ k.mT * scale) @ v`, for arrays of shape (batch, heads, sequence, depth).

    `scale` defaults to `depth ** -0.5`. If `causal`, query `i` sees keys 0 to `i`.
    """
    dtype = check("q", q)
    for name, array in (("q", q), ("k", k)):
        check(name, array, [dtype])
        if array.ndim != 4:
            raise refuse(
                name, f"has shape {tuple(array.shape)}, not (batch, heads, sequence, depth)"
            )
    batch, heads, queries, depth = q.shape
    if not 1 <= depth <= _DEEPEST_HEAD:
        raise refuse("q", f"has a depth of {depth}, which is not from 1 to {_DEEPEST_HEAD}")
    check("k", k, shape=(batch, heads, k.shape[2], depth))
    check("v", v, [dtype], k.shape)
    if queries and not k.shape[2]:
        raise refuse("k", "has no keys to attend to")
    scale = depth**-0.5 if scale is None else as_float("scale", scale)
    out = output(out, q, q.shape, dtype)
    rows, keys = _attention_tiles(depth, dtype)
    pieces = tile.partition(out, (1, 1, _at_most(queries, rows), depth))
    kernel = kernels.causal_attention if causal else kernels.flash_attention
    return kernel(pieces, q, k, v, scale, keys)


def _attention_tiles(depth: int, dtype: tile.DType) -> tuple[int, int]:
    """How many queries and keys a trip takes. They fit the shared memory of every target."""
    if dtype is tile.f32:
        return (32, 32) if depth <= 128 else (16, 16)
    return (128, 128) if depth <= 128 else (64, 32)
