"""Chooses the tiles of a backward kernel, for which the forward kernel's seldom do.

Its products sum along another axis, and a trip of attention holds twice as many tiles.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ...ir.core import Kernel, Op, Value
from ...ir.dtypes import DType, tf32
from ...ir.ops.control import Loop
from ..assumptions import Assumptions
from ..buffers import followed_indices
from ..terms import Term, product
from .retiling import retile, tile_size

ENOUGH_BLOCKS = 96
LIGHT_TILE = 8192
"""Elements, in a kernel with no products."""


class _Limits(NamedTuple):
    rows: int
    totals: int
    """The elements of all of a block's accumulators."""
    step: int


def _limits(factor: DType) -> _Limits:
    if factor.bits <= 16:
        return _Limits(128, 32768, 64)
    return _Limits(128, 16384, 32) if factor is tf32 else _Limits(64, 4096, 32)


def _product_loop(kernel: Kernel) -> Op | None:
    loops = [
        op for op in kernel.find("for") if any(each.kind == "mma" for each in op.regions[0].ops)
    ]
    return loops[0] if len(loops) == 1 and _totals(loops[0]) else None


def _totals(loop: Op) -> list[Value]:
    return [each for each in loop.results if each.rank == 2 and 1 not in each.shape]


def _index_along(axis: int) -> Callable[[Kernel], Value | None]:
    """Finds the block id that moves the accumulators along that axis."""

    def find(kernel: Kernel) -> Value | None:
        loop = _product_loop(kernel)
        followed = followed_indices(_totals(loop)[0], axis) if loop else set()
        return next((id for id in kernel.find("blocks")[0].results if id in followed), None)

    return find


def choose_sizes(kernel: Kernel, host: Assumptions) -> Kernel:
    if not kernel.find("mma"):
        return _lightened(kernel, host)
    if (loop := _product_loop(kernel)) is None:
        return kernel
    products, totals = [op for op in loop.regions[0].ops if op.kind == "mma"], _totals(loop)
    limits, finders = (
        _limits(products[0].operands[0].dtype),
        [_index_along(axis) for axis in (0, 1)],
    )
    step, width = limits.step, sum(each.shape[1] for each in totals)
    sizes = [
        min(limits.rows, max(1 << (limits.totals // width).bit_length() - 1, limits.rows // 2))
    ]
    if all(find(kernel) for find in finders):
        held = _tiles_held(loop, products, totals)
        sizes = _filling(kernel, [find(kernel) for find in finders], limits, held, host)
        step //= 2 if len(products) > len(totals) else 1  # A stage holds every factor.
    elif totals[0].shape[1] > 128:
        step //= 2
    counter = Loop.of(loop).counter
    if (tile_size(kernel, counter) or 0) > step:
        kernel = retile(kernel, counter, step, host)
    for find, size in zip(finders, sizes):
        if (index := find(kernel)) is not None:
            kernel = retile(kernel, index, size, host)
    return kernel


def _tiles_held(loop: Op, products: list[Op], totals: list[Value]) -> int:
    """Of the totals' shape. A product that is not added to one takes as many registers."""
    summed = list(loop.regions[0].yielded)
    for value in summed:
        if op := value.made_by("add", "mma"):
            summed += op.operands[2 * (op.kind == "mma") :]
    others = [op.result for op in products if op.result not in summed]
    return len(totals) + sum(each.shape == totals[0].shape for each in others)


def _filling(
    kernel: Kernel, ids: list[Value | None], limits: _Limits, count: int, host: Assumptions
) -> list[int]:
    """The largest tile of a plain product that still leaves enough blocks."""
    (blocks,), rows = kernel.find("blocks"), limits.rows
    columns = max(1 << (limits.totals // count // rows).bit_length() - 1, rows // 4)
    area = math.prod(tile_size(kernel, id) or 1 for id in ids if id)
    elements: Term = product(host.builder, blocks.operands) * area
    while columns > rows // 2 and not host.grants(elements >= ENOUGH_BLOCKS * rows * columns):
        columns //= 2
    return [rows if host.grants(elements >= ENOUGH_BLOCKS * rows * columns) else rows // 2, columns]


def _lightened(kernel: Kernel, host: Assumptions) -> Kernel:
    """An epilogue alone is bound by memory, and needs many blocks on each multiprocessor."""
    for axis in range(len(kernel.find("blocks")[0].results)):
        tiles = (v for op in kernel.body.walk() for v in op.results if v.is_tile)
        excess = max((math.prod(each.shape) for each in tiles), default=0) // LIGHT_TILE
        index = kernel.find("blocks")[0].results[axis]
        if excess > 1 and (size := tile_size(kernel, index)):
            kernel = retile(kernel, index, max(size // excess, 16), host)
    return kernel
