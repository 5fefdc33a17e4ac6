"""Tensor maps in an encoding of the simulator's own, and the swizzles of shared memory."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from tiledsl.errors import LaunchError

from .values import Array

MAP_BYTES = 128
# TMA and wgmma move shared memory in pieces of this many bytes.
CHUNK = 16

_MAGIC = b"tmap"
_MOST_AXES = 5
_FORMAT = struct.Struct("<4s4BQ5Q5Q5H")
_ELEMENTS = None, "TFLOAT32", "FLOAT32"


@dataclass(frozen=True, slots=True)
class TensorMap:
    """Sequences are innermost first, and `byte_strides` has the innermost too."""

    address: int
    itemsize: int
    extents: Sequence[int]
    byte_strides: Sequence[int]
    box: Sequence[int]
    swizzle_bytes: int
    element: str | None
    """None for unsigned integers. With TFLOAT32, a load rounds f32s to nearest even."""


def encode_tensor_map(
    address: int,
    itemsize: int,
    extents: Sequence[int],
    byte_strides: Sequence[int],
    box: Sequence[int],
    swizzle_bytes: int,
    element: str | None = None,
) -> bytes:
    """The 128 bytes of a tiled map with zero fill, within the limits of cuTensorMapEncodeTiled.

    Sequences are innermost first, and `byte_strides` leaves out the innermost axis.
    """

    def require(condition: bool, rule: str, found: object) -> None:
        if not condition:
            raise LaunchError(f"a tensor map needs {rule}, but has {found}")

    rank = len(extents)
    require(1 <= rank <= _MOST_AXES, "1 to 5 axes", rank)
    require(len(box) == rank, f"{rank} box sides", box)
    require(len(byte_strides) == rank - 1, f"{rank - 1} strides", byte_strides)
    require(itemsize in (1, 2, 4, 8), "elements of 1, 2, 4 or 8 bytes", itemsize)
    require(address % 16 == 0, "an address that is a multiple of 16", hex(address))
    require(all(1 <= n <= 2**32 for n in extents), "extents from 1 to 2**32", extents)
    strides_fit = all(0 <= n < 2**40 and n % 16 == 0 for n in byte_strides)
    require(strides_fit, "strides that are multiples of 16 from 0 to 2**40", byte_strides)
    require(all(1 <= n <= 256 for n in box), "box sides from 1 to 256", box)
    require(swizzle_bytes in (0, 32, 64, 128), "a swizzle of 0, 32, 64 or 128", swizzle_bytes)
    row_bytes = box[0] * itemsize
    require(row_bytes % 16 == 0, "box rows of a multiple of 16 bytes", row_bytes)
    row_fits = not swizzle_bytes or row_bytes <= swizzle_bytes
    require(row_fits, f"box rows within its {swizzle_bytes}-byte swizzle", row_bytes)

    unused = [0] * (_MOST_AXES - rank)
    axes = [*extents, *unused, itemsize, *byte_strides, *unused, *box, *unused]
    kind = _ELEMENTS.index(element)
    encoded = _FORMAT.pack(_MAGIC, rank, itemsize, swizzle_bytes, kind, address, *axes)
    return encoded.ljust(MAP_BYTES, b"\0")


def decode_tensor_map(encoded: bytes) -> TensorMap | None:
    magic, rank, itemsize, swizzle_bytes, kind, address, *axes = _FORMAT.unpack_from(encoded)
    if magic != _MAGIC:
        return None
    extents, strides, box = (axes[start:][:rank] for start in range(0, len(axes), _MOST_AXES))
    return TensorMap(address, itemsize, extents, strides, box, swizzle_bytes, _ELEMENTS[kind])


def swizzle(addresses: Array, swizzle_bytes: int) -> Array:
    """Permutes the chunks of each span by the number of their 128-byte line."""
    if not swizzle_bytes:
        return addresses
    swizzled: Array = addresses ^ (addresses >> 7) % (swizzle_bytes // CHUNK) * CHUNK
    return swizzled
