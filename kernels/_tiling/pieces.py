"""Default piece sizes. They come from few values, since each one is compiled apart."""

import math
from typing import TypeAlias

import tiledsl as tile

from .._private import current_target, remembered

Shape: TypeAlias = tuple[int, ...]

ELEMENTWISE = 1024
"""Elements of a piece: four warps, with 16 or 32 bytes of each array for a thread."""
LOOPED = 4096
"""Elements of a tile that a loop loads on each trip."""
LONGEST_ROW = 32768
"""The most elements that one block holds in registers without spilling them."""
_LARGEST_CLUSTER = 8
"""Where there are clusters, the compiler spreads a row over up to this many blocks."""
ENOUGH_BLOCKS = 128
"""About one for each multiprocessor of a large GPU."""


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def count_blocks(shape: Shape, piece: Shape) -> int:
    return math.prod(tile.cdiv(extent, size) for extent, size in zip(shape, piece))


@remembered
def fitted(shape: Shape, elements: int) -> Shape:
    """A piece of at most `elements`, as long as it can be along the last axes."""
    piece: Shape = ()
    for extent in reversed(shape):
        piece = min(power_of_two(extent), max(elements // math.prod(piece), 1)), *piece
    return piece


@remembered
def ending_with(shape: Shape, last: Shape, elements: int) -> Shape:
    """A piece whose last sizes are `last`, with leading sizes that bring it up to `elements`."""
    return *fitted(
        shape[: len(shape) - len(last)], elements // power_of_two(math.prod(last))
    ), *last


@remembered
def usual(shape: Shape, piece: Shape, elements: int) -> Shape:
    """The piece, grown along its first axis to hold `elements` if the launch is small anyway.

    Padding then costs nothing, and a few rows share the code of many.
    """
    rest = power_of_two(math.prod(piece[1:]))
    grown = replaced(piece, 0, max(elements // rest, 1))
    return grown if len(shape) > 1 and count_blocks(shape, grown) <= ENOUGH_BLOCKS else piece


def elementwise(shape: Shape) -> Shape:
    return usual(shape, fitted(shape, ELEMENTWISE), ELEMENTWISE)


@remembered
def whole_rows(shape: Shape) -> Shape:
    """A piece that holds whole rows, and overhangs a long one by under a quarter."""
    step = max(power_of_two(shape[-1]) // 8, 8)
    piece = ending_with(shape, (max(tile.cdiv(shape[-1], step), 1) * step,), 2 * ELEMENTWISE)
    return usual(shape, piece, 2 * ELEMENTWISE)


def for_rows(shape: Shape, held: int = 1) -> tuple[tuple[int | None, ...], int | None]:
    """The piece and the `chunk` for a matrix, if the kernel keeps `held` rows in registers."""
    blocks = tile.cdiv(shape[1] * held, LONGEST_ROW)
    if blocks <= 1 or (blocks <= _LARGEST_CLUSTER and current_target().has_clusters):
        return whole_rows(shape), None
    return (1, None), 2 * LOOPED


@remembered
def along(shape: Shape, axis: int) -> tuple[Shape, int]:
    """A tile for walking along `axis`, and how many tiles a block walks.

    Blocks share the axis only if the other axes give too few of them.
    """
    inner = fitted(shape[axis + 1 :], 128)
    depth = min(power_of_two(shape[axis]), LOOPED // math.prod(inner))
    piece = ending_with(shape, (depth, *inner), LOOPED)
    piece = usual(shape, piece, LOOPED)
    tiles = max(tile.cdiv(shape[axis], piece[axis]), 1)
    blocks = max(count_blocks(shape, piece) // tiles, 1)
    if blocks >= 2 * ENOUGH_BLOCKS:
        return piece, tiles
    return piece, max(power_of_two(tiles * blocks // (16 * ENOUGH_BLOCKS)), 8)


def replaced(sizes: Shape, axis: int, size: int) -> Shape:
    return *sizes[:axis], size, *sizes[axis + 1 :]
