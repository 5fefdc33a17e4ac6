"""Default tiles of matrix products, found by timing on an H100.

A GPU with less shared memory than a config needs gets smaller tiles. Attention's for sm_100a and
sm_120a were chosen so that nothing spills, and have not been timed.
"""

import functools
import math
from typing import NamedTuple

import tiledsl as tile

from .._device.scores import Options
from .._private import Target, current_target, maximum, minimum, remembered
from .pieces import ENOUGH_BLOCKS, Shape, count_blocks, power_of_two

_MULTIPROCESSORS = 132
_WGMMA_SPEEDS = {
    (128, 256): 100,
    (128, 192): 95,
    (128, 128): 80,
    (64, 128): 55,
    (64, 64): 40,
    (64, 32): 25,
}
"""For each piece, its multiply-adds a second as a percentage of the best."""
_OTHER_SPEEDS = {(128, 128): 60, (64, 128): 50, (64, 64): 35, (64, 32): 20}
_F32_SPEEDS = {(64, 64): 6, (32, 32): 3}
_FEW_ROWS = 32
_SCRATCH_BYTES = 2048
"""Of shared memory, beside the factors."""
_SHORTEST_PART = 2048
_MERGING_COST = 16_000_000
"""The multiply-adds that a multiprocessor does in the time that it takes to merge parts."""


@functools.cache
def with_options(kernel: tile.Kernel, warps: int | None, stages: int | None = None) -> tile.Kernel:
    return kernel.options(num_warps=warps, stages=stages)


class Config(NamedTuple):
    """How to launch a kernel whose blocks walk along a summed axis: a depth, keys or queries."""

    piece: tuple[int, int]
    step: int
    """How much of that axis a trip takes."""
    parts: int = 1
    """How many blocks share that axis."""
    warps: int | None = None
    stages: int | None = None

    def applied_to(self, kernel: tile.Kernel) -> tile.Kernel:
        return with_options(kernel, self.warps, self.stages)


def _misses_tensor_cores(dtype: tile.DType, target: Target) -> bool:
    """Whether products are plain multiply-adds, as those of f32 always are."""
    is_newer = dtype is tile.bf16 or dtype is tile.tf32
    return dtype is tile.f32 or (is_newer and not target.has_wide_mma)


def _rings_feed_mma_sync(target: Target) -> bool:
    """As on sm_120a, where a factor's fragments take registers and rings have little room."""
    return "mma_sync" in target.tma_engines


def _at_most(extent: int, size: int, least: int = 16) -> int:
    return min(max(power_of_two(extent), least), size)


def _rows_for(length: int, most: int) -> int:
    """Of queries or keys. Only the few of a decoding step get fewer than a warpgroup's."""
    return min(most, 16) if length <= 16 else _at_most(length, most, least=64)


def for_matmul(shape: Shape, depth: int, dtype: tile.DType) -> Config:
    """For a result of `shape`. A batch of matrices is not split along the depth."""
    target = current_target()
    dtype = tile.f32 if _misses_tensor_cores(dtype, target) else dtype
    return _for_matmul(shape, depth, dtype, "wgmma" in target.engines, target.shared_bytes)


def _parts(shape: Shape, piece: Shape, blocks: int, most: int) -> int:
    """How many parts of the depth bring the launch up to `blocks`."""
    if len(shape) > 2:
        return 1
    return maximum(minimum(blocks // max(count_blocks(shape, piece), 1), most), 1)


def _for_skinny_f32(shape: Shape, depth: int) -> Config:
    """Multiply-adds are too slow to spend on padding, and need many warps."""
    rows, columns = shape[-2:]
    if min(rows, columns) <= 2:
        piece = (2, 16) if rows <= 2 else (16, 2)
        return Config(piece, 128, _parts(shape, piece, 2 * ENOUGH_BLOCKS, depth // 512), warps=1)
    piece = _at_most(rows, 64, least=4), _at_most(columns, 64, least=4)
    return Config(piece, 32, _parts(shape, piece, 4 * ENOUGH_BLOCKS, depth // 256), warps=2)


def _for_skinny(shape: Shape, depth: int, dtype: tile.DType) -> Config:
    """Memory bounds it: every multiprocessor needs a block, with many bytes on their way."""
    share = math.prod(shape[:-2]) * max(shape[-2:]) // ENOUGH_BLOCKS
    length = _at_most(share, 128)
    piece = _at_most(shape[-2], length), _at_most(shape[-1], length)
    step = _at_most(depth, min(16384 // dtype.itemsize // max(piece), 512), least=32)
    parts = _parts(shape, piece, _MULTIPROCESSORS, depth // _SHORTEST_PART)
    parts = parts if parts > 2 else 1
    is_alone = math.prod(shape[:-2]) * count_blocks(shape[-2:], piece) * parts <= _MULTIPROCESSORS
    return Config(piece, step, parts, stages=6 if is_alone else None)


@remembered
def _for_matmul(
    shape: Shape, depth: int, dtype: tile.DType, has_wgmma: bool, shared_bytes: int
) -> Config:
    config = _fastest_matmul(shape, depth, dtype, has_wgmma)
    itemsize = 2 if dtype.is_fp8 and not has_wgmma else dtype.itemsize  # Multiplied as f16.
    while sum(config.piece) * config.step * itemsize + _SCRATCH_BYTES > shared_bytes:
        config = config._replace(step=config.step // 2)
    return config


def _fastest_matmul(shape: Shape, depth: int, dtype: tile.DType, has_wgmma: bool) -> Config:
    batch, sides = math.prod(shape[:-2]), shape[-2:]
    if min(sides) <= _FEW_ROWS:
        return (
            _for_skinny_f32(shape, depth) if dtype is tile.f32 else _for_skinny(shape, depth, dtype)
        )
    most = depth // (256 if dtype is tile.f32 else _SHORTEST_PART)
    speeds = _F32_SPEEDS if dtype is tile.f32 else _WGMMA_SPEEDS if has_wgmma else _OTHER_SPEEDS

    def cost(piece: tuple[int, int], parts: int) -> int:
        waves: int = tile.cdiv(batch * count_blocks(sides, piece) * parts, _MULTIPROCESSORS)
        work = waves * math.prod(piece) * depth * 100 // (parts * speeds[piece])
        return work + minimum(parts - 1, 1) * _MERGING_COST

    choices = [
        (piece, parts)
        for piece in speeds
        for parts in (1, _parts(shape, piece, _MULTIPROCESSORS, most))
    ]
    # With no comparisons, a plan has a guard on the winner alone, and not on each that it beat.
    ranks = (cost(*choice) * len(choices) + place for place, choice in enumerate(choices))
    piece, parts = choices[functools.reduce(minimum, ranks) % len(choices)]
    if dtype is tile.f32:
        large, small = (
            tile.cdiv(batch * count_blocks(sides, each), _MULTIPROCESSORS)
            for each in ((128, 128), (64, 64))
        )
        # TMA feeds the large pieces, which are then a twelfth faster for their area.
        if has_wgmma and parts == 1 and 4 * 12 * large < 13 * small:
            return Config((128, 128), 16)
        is_full = batch * count_blocks(sides, piece) >= 8 * _MULTIPROCESSORS
        return Config(piece, 16, parts, 2) if is_full else Config(piece, 32, parts, 4)
    return Config(piece, (256 if piece[0] == 64 else 128) // dtype.itemsize, parts)


def for_int4(shape: Shape, depth: int, dtype: tile.DType) -> Config:
    (rows, columns), target = shape, current_target()
    if _misses_tensor_cores(dtype, target):
        return Config((_at_most(rows, 64), 64), 32)
    if rows > _FEW_ROWS:
        is_large = "wgmma" in target.engines and count_blocks(shape, (256, 128)) >= ENOUGH_BLOCKS
        return Config((_at_most(rows, 256 if is_large else 128), 128), 64)
    # Unpacking the weights bounds it, which takes several warps on each multiprocessor.
    parts = min(4 * ENOUGH_BLOCKS // max(tile.cdiv(columns, 32), 1), depth // 512)
    return Config((_at_most(rows, _FEW_ROWS), 32), 256, max(parts, 1), warps=2)


def for_attention(
    queries: int, depth: int, dtype: tile.DType, causal: bool, options: Options
) -> Config:
    target, depth = current_target(), max(options.depths or [depth])
    if _misses_tensor_cores(dtype, target):
        return _for_gradients(queries, depth, dtype, 1, target)
    if "wgmma" in target.engines:
        # More rows overlap exponentials with products better, but waste more on a diagonal.
        rows = 192 if depth <= 64 and not causal and queries >= 1536 else 128
        # A bias for each score is loaded ahead only where smaller tiles leave it room.
        is_crowded = depth > 128 or (options.bias is not None and options.bias.shape[2] != 1)
        return Config((_rows_for(queries, rows), depth), 64 if is_crowded else 128)
    if "tcgen05" in target.engines and depth <= 128:
        return Config((_rows_for(queries, 128), depth), 64)
    if depth > 128:
        return Config((_at_most(queries, 64), depth), 32, warps=4)
    stages = 2 if target.has_async_copies else None
    step = 32 if _rings_feed_mma_sync(target) and depth > 64 else 64
    return Config((_at_most(queries, 128), depth), step, warps=4, stages=stages)


def for_gradients(
    length: int, depth: int, dtype: tile.DType, options: Options, accumulators: int = 1
) -> Config:
    """A block takes some of `length` queries or keys, and walks along the others."""
    depth = max(options.depths or [depth])
    return _for_gradients(length, depth, dtype, accumulators, current_target())


def for_unordered_gradients(keys: int, depth: int, dtype: tile.DType) -> Config | None:
    """None unless five products are faster than seven.

    Few keys would not repay two more passes, and an edge among them would be masked in each trip.
    """
    is_tuned = "wgmma" in current_target().engines and dtype.bits == 16 and depth in (64, 128)
    return (
        Config((128, depth), 8192 // depth)
        if is_tuned and keys >= 2048 and keys % 128 == 0
        else None
    )


def for_packed_keys(keys: int, depth: int, dtype: tile.DType, options: Options) -> Config:
    """Of their gradients. Trips cost more where sequences end anywhere, so they are longer."""
    config, target = for_gradients(keys, depth, dtype, options, accumulators=2), current_target()
    has_room = "wgmma" in target.engines and not _misses_tensor_cores(dtype, target)
    return config._replace(step=max(config.step, 64)) if has_room else config


def for_derived_gradients(
    queries: int, keys: int, depth: int, dtype: tile.DType, options: Options
) -> Config:
    """Of the kernel that they are derived from. A block of theirs owns its piece or its step."""
    config = for_gradients(queries, depth, dtype, options)
    if _rings_feed_mma_sync(current_target()):  # The keys' kernel takes a piece in each trip.
        rows, width = config.piece
        config = config._replace(piece=(min(rows, 4096 // power_of_two(width)), width))
    return config._replace(step=for_gradients(keys, depth, dtype, options, 2).piece[0])


def _for_gradients(
    length: int, depth: int, dtype: tile.DType, accumulators: int, target: Target
) -> Config:
    if _misses_tensor_cores(dtype, target):
        rows, step = (32, 32) if depth <= 128 else (16, 16)
    elif _rings_feed_mma_sync(target) and depth > 64:
        rows, step = (64, 32) if depth <= 128 else (32, 32 // accumulators)
    elif "tcgen05" in target.engines and depth > 128 and accumulators * depth <= 384:
        rows, step = 64, 32  # The sums leave room in tensor memory for the scores.
    elif depth <= 128:
        has_registers = "wgmma" in target.engines and accumulators == 2 and depth <= 64
        rows, step = 128, 96 if has_registers else 64
    else:
        rows, step = 128 // accumulators if "wgmma" in target.engines else 32, 32
    # Two factors have `rows` rows, and two have `step`.
    while 2 * (rows + step) * depth * dtype.itemsize + _SCRATCH_BYTES > target.shared_bytes:
        rows, step = (rows // 2, step) if rows > step else (rows, step // 2)
    return Config((_rows_for(length, rows), depth), step)


@remembered
def for_decoding(q: Shape, k: Shape, pages: int, dtype: tile.DType, window: int = 0) -> Config:
    """A block takes heads of one group. If it has several warps, its trips gather from many pages.

    That suits small pages, and spares short sequences a second launch. But each trip waits longer
    for its indices, so long sequences of uneven lengths would take a fifth more time.
    """
    together = max(n for n in range(1, 17) if q[1] // k[1] % n == 0)
    blocks, piece = max(q[0] * q[1] // together, 1), (together, q[2])
    keys = min(16384 // (power_of_two(q[2]) * dtype.itemsize), 128)
    trips = tile.cdiv(minimum(pages * k[2], window) if window else pages * k[2], keys)
    if k[2] < 16 or (ENOUGH_BLOCKS <= blocks <= 3 * _MULTIPROCESSORS and trips <= 8):
        parts = max(min(2 * _MULTIPROCESSORS // blocks, trips // 8), 1)
        return Config(piece, keys, min(parts, 128), warps=4, stages=2)
    # One warp holds whole rows, and so shares nothing.
    keys = _at_most(k[2], 32 if q[2] * dtype.itemsize <= 256 else 16)
    trips = pages * tile.cdiv(k[2], keys)
    trips = minimum(trips, tile.cdiv(window, min(keys, k[2]))) if window else trips
    # Two stages of keys and values for each block fill shared memory once. A second wave would
    # leave much of the GPU idle.
    resident = min(200 * 1024 // (5 * keys * q[2] * dtype.itemsize), 18) * _MULTIPROCESSORS
    parts = max(min(resident // blocks, trips // 4, 128), 1)
    return Config(piece, keys, parts, warps=1, stages=2)
