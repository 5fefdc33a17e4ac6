"""Products, written over `@`. They have its dtypes, and skip gaps along the summed axes."""

from __future__ import annotations

import math
from typing import Any

from ..errors import CompileError
from ..frontend import matrices, reductions, weak
from ..frontend import promotion as rules
from ..frontend.context import kernel_only
from ..frontend.tiles import Operand, Tile
from .elementwise import multiply
from .manipulation import moveaxis, ravel


@kernel_only
def matmul(a: Tile, b: Tile) -> Tile:
    """a @ b."""
    return matrices.matmul(a, b)


@kernel_only
def outer(a: Operand, b: Operand) -> Tile:
    """Every element of `a` times every element of `b`, as a matrix."""
    return ravel(a)[:, None] * ravel(b)


@kernel_only
def vecdot(a: Tile, b: Tile, *, axis: int = -1) -> Tile:
    """The sum of products along one axis. The other axes broadcast."""
    a, b = moveaxis(a, axis, -1), moveaxis(b, axis, -1)
    if a.shape[-1] != b.shape[-1]:
        raise CompileError(f"cannot multiply vectors of {a.shape[-1]} and {b.shape[-1]} elements")
    total = reductions.sum(a.astype(rules.accumulator_dtype(rules.promote([a, b]))) * b, -1)
    return weak.with_twin(total, [a, b], vecdot)


@kernel_only
def tensordot(a: Tile, b: Tile, axes: Any = 2) -> Tile:
    """Sum products over the last `axes` of `a` and the first of `b`, or over two lists of axes."""
    a, b = rules.as_tile(a), rules.as_tile(b)
    pair = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left, right = (rules.as_axes(each, t.ndim) for each, t in zip(pair, (a, b), strict=True))
    summed, others = [a.shape[n] for n in left], [b.shape[n] for n in right]
    if summed != others:
        raise CompileError(f"cannot sum over axes of sizes {summed} and {others} together")
    a, b = moveaxis(a, left, range(-len(left), 0)), moveaxis(b, right, range(len(right)))
    product = a.reshape(-1, math.prod(summed)) @ b.reshape(math.prod(summed), -1)
    return product.reshape(a.shape[: a.ndim - len(left)] + b.shape[len(right) :])


@kernel_only
def dot(a: Operand, b: Operand) -> Tile:
    """NumPy's `dot`: for vectors and matrices, `a @ b`."""
    if not rules.shape_of(a) or not rules.shape_of(b):
        return multiply(a, b)
    a, b = rules.as_tile(a), rules.as_tile(b)
    return a @ b if b.ndim <= 2 else tensordot(a, b, (-1, -2))
