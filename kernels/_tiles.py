"""Default tiles of matrix products. They fit the shared memory of every target."""

import tiledsl as tile

from ._arrays import Shape
from ._pieces import ENOUGH_BLOCKS, count_blocks, power_of_two

_TENSOR_CORE_PIECES = (128, 256), (128, 128), (64, 128), (64, 64)
_F32_PIECES = (128, 128), (64, 64), (32, 32)


def _at_most(extent: int, size: int) -> int:
    return min(max(power_of_two(extent), 16), size)


def for_matmul(shape: Shape, dtype: tile.DType) -> tuple[Shape, int]:
    """The largest piece that leaves enough blocks, and the depth of a trip."""
    for sides in _F32_PIECES if dtype is tile.f32 else _TENSOR_CORE_PIECES:
        piece = *(1 for _ in shape[:-2]), *map(_at_most, shape[-2:], sides)
        if count_blocks(shape, piece) >= ENOUGH_BLOCKS:
            break
    return piece, 16 if dtype is tile.f32 else 128 // dtype.itemsize


def for_attention(shape: Shape, dtype: tile.DType) -> tuple[int, int]:
    """How many queries a block takes, and how many keys a trip does."""
    if dtype is tile.f32:
        rows, keys = (32, 32) if shape[-1] <= 128 else (16, 16)
    else:
        rows, keys = (128, 128) if shape[-1] <= 128 else (64, 32)
    return _at_most(shape[-2], rows), keys


def for_query_gradient(shape: Shape, dtype: tile.DType) -> tuple[int, int]:
    """How many queries a block takes, and how many keys a trip does."""
    if dtype is tile.f32:
        rows, keys = (32, 32) if shape[-1] <= 128 else (16, 16)
    else:
        rows, keys = (128, 64) if shape[-1] <= 128 else (32, 32)
    return _at_most(shape[-2], rows), keys


def for_key_gradient(shape: Shape, dtype: tile.DType) -> tuple[int, int]:
    """How many keys a block takes, and how many queries a trip does."""
    return for_query_gradient(shape, dtype)


def for_decoding(q: Shape, k: Shape, pages: int, dtype: tile.DType) -> tuple[int, int, int]:
    """How many heads a block takes, how many keys a trip does, and how many blocks share keys."""
    together = max(n for n in range(1, 17) if q[1] // k[1] % n == 0)
    keys = _at_most(k[2], 32 if q[2] * dtype.itemsize <= 256 else 16)
    blocks, trips = max(q[0] * q[1] // together, 1), pages * tile.cdiv(k[2], keys)
    return together, keys, max(min(16 * ENOUGH_BLOCKS // blocks, trips // 4, 64), 1)


def for_int4(shape: Shape, dtype: tile.DType) -> tuple[Shape, int]:
    """The piece, and the depth of a trip."""
    if dtype is tile.f32:
        return (_at_most(shape[0], 64), 64), 32
    return ((_at_most(shape[0], 32), 32), 256) if shape[0] <= 32 else ((128, 128), 64)
