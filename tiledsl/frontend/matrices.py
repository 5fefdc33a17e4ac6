"""Matrix products."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from ..errors import CompileError
from ..ir.core import Constant, Value
from ..ir.dtypes import boolean, f4e2m1, f8e8m0, f16, i64
from ..ir.types import Shape, TileType
from . import arithmetic, gaps, shapes, weak
from . import promotion as rules
from .context import builder, kernel_only
from .tiles import Tile

MAX_UNROLLED_BATCH = 64
SMALLEST_UNROLLED_PRODUCT = 2048


def _operands(a: Tile, b: Tile) -> tuple[Tile, Tile, Shape]:
    """Both as batches of matrices of one dtype, and the shape that NumPy gives their product."""
    a, b = rules.as_tile(a), rules.as_tile(b)
    fault = f"cannot multiply shapes {a.shape} and {b.shape}"
    if not a.ndim or not b.ndim:
        raise CompileError(f"{fault}: scale by a scalar with *")
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if left.shape[-1] != right.shape[-2]:
        meeting = f"{left.shape[-1]} columns meet {right.shape[-2]} rows"
        raise CompileError(f"{fault}: {meeting}; is a .T missing?")
    if packed := next((t.dtype for t in (a, b) if t.dtype in (f4e2m1, f8e8m0)), None):
        raise CompileError(f"{packed} is for block-scaled products; use tile.mma_scaled")
    dtype = (
        f16
        if a.dtype is not b.dtype and a.dtype.is_fp8 and b.dtype.is_fp8
        else rules.promote([a, b])
    )
    if dtype is boolean:
        raise CompileError("cannot multiply bool matrices; convert them with .astype")
    batch = rules.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape = rules.as_shape(batch + a.shape[-2:-1] + b.shape[-1:] * (b.ndim > 1))
    left, right = (t.astype(dtype).broadcast(batch + t.shape[-2:]) for t in (left, right))
    return left, right, shape


def matmul(a: Tile, b: Tile) -> Tile:
    left, _, shape = _operands(a, b)
    product = mma(a, b, shapes.zeros(shape, rules.accumulator_dtype(left.dtype)))
    return weak.with_twin(product, [a, b], matmul)


@kernel_only
def mma(a: Tile, b: Tile, acc: Tile) -> Tile:
    """`acc + a @ b`, in the dtype of `acc`. Leading axes are a batch, as in NumPy.

    f32 is true f32. f16, bf16, tf32, fp8 and 8-bit integers run on the tensor cores.
    """
    a, b, shape = _operands(a, b)
    acc = rules.as_tile(acc)
    if acc.shape != shape:
        raise CompileError(
            f"the accumulator must have the product's shape, not {acc.shape}; start from"
            f" tile.zeros({shape})"
        )
    if rules.level(acc.dtype) != rules.level(a.dtype):
        raise CompileError(f"cannot add products of {a.dtype} to {acc}; convert one with .astype")
    wide = rules.accumulator_dtype(rules.join(a.dtype, acc.dtype))
    total = acc.reshape(a.shape[:-1] + b.shape[-1:]).astype(wide)

    # A position that either side lacks is zeroed on both, lest it meet an infinity.
    row, column = a.ndim - 2, a.ndim - 1
    a_skips, b_skips = gaps.crossing(a._gaps, [column]), gaps.crossing(b._gaps, [row])
    swapped = [*range(row), column, row]
    from_a = gaps.moved(tuple(gap for gap in a_skips if row not in gap.axes), swapped)
    from_b = gaps.moved(tuple(gap for gap in b_skips if column not in gap.axes), swapped)
    zero = Constant(0, a.dtype)
    left = gaps.filled(a._value, gaps.union(a_skips, from_b), zero)
    right = gaps.filled(b._value, gaps.union(b_skips, from_a), zero)

    rows, columns = (
        gaps.surviving(a._gaps, a.shape, [column]),
        gaps.surviving(b._gaps, b.shape, [row]),
    )
    mixed = [g for g in a_skips if row in g.axes], [g for g in b_skips if column in g.axes]
    if any(mixed) and a.dtype.is_float:
        value = _multiply_around_holes((left, right), mixed, total._value)
    else:
        value = _multiply(left, right, total._value)
    product = Tile(value, gaps.union(total._gaps, rows, columns))
    return product.astype(acc.dtype).reshape(shape)


def _multiply_around_holes(
    factors: tuple[Value, Value], holes: Sequence[Sequence[gaps.Gap]], total: Value
) -> Value:
    """A hole in one factor spares only part of the other's row, so that row cannot be zeroed.

    The zero in the hole is harmless unless it meets an infinity or a NaN. If the other factor
    has one, the product is summed a term at a time, leaving out those that are missing.
    """
    build, wide = builder(), [Tile(factor).astype(total.dtype) for factor in factors]
    either = functools.partial(build.elementwise, "or")
    is_unsafe: Value = gaps.NEVER
    for other in (tile for tile, own in zip(wide[::-1], holes) if own):
        not_finite = (~(abs(other) < math.inf))._value
        for axis in range(other.ndim):
            not_finite = build.reduce(not_finite, axis, gaps.NEVER, either)
        is_unsafe = either(is_unsafe, build.reshape(not_finite, ()))

    def outer(pair: Sequence[Tile], k: Tile, kind: str) -> Tile:
        return arithmetic.binary(kind, pair[0][..., k][..., None], pair[1][..., k, :][..., None, :])

    with build.region() as term_by_term:
        masks = [Tile(gaps.present(h, t.shape)).broadcast(t.shape) for h, t in zip(holes, wide)]
        with build.region(Value(TileType(i64)), Value(total.type)) as trip:
            k, running = map(Tile, trip.arguments)
            term = arithmetic.select(outer(masks, k, "and"), outer(wide, k, "mul"), 0)
            build.finish([(running + term)._value])
        bounds = [Constant(bound, i64) for bound in (0, factors[0].shape[-1], 1)]
        build.finish(build.op("for", [*bounds, total], [total.type], [trip]).results)
    with build.region() as at_once:
        build.finish([_multiply(*factors, total)])
    return build.op("if", [is_unsafe], [total.type], [term_by_term, at_once]).result


def _multiply(a: Value, b: Value, total: Value) -> Value:
    build = builder()
    if a.rank == 2:
        return build.value("mma", [a, b, total], total.type)
    batch, each = math.prod(a.shape[:-2]), math.prod(a.shape[-2:]) * b.shape[-1]
    if batch > 1 and each < SMALLEST_UNROLLED_PRODUCT and batch * each <= rules.MAX_TILE_SIZE:
        # Small matrices are better spread over the threads than done one after another.
        terms = (
            Tile(a).astype(total.dtype)[..., None] * Tile(b).astype(total.dtype)[..., None, :, :]
        )
        sums = build.sum(terms._value, a.rank - 1)
        return build.elementwise("add", total, build.reshape(sums, total.shape))
    if batch > MAX_UNROLLED_BATCH:
        raise CompileError(f"a batch of {batch} products is past the limit of {MAX_UNROLLED_BATCH}")
    stacks = [Tile(value).reshape((batch, *value.shape[-2:])) for value in (a, b, total)]
    products = [Tile(_multiply(*(stack[n]._value for stack in stacks))) for n in range(batch)]
    return shapes.stack(products).reshape(total.shape)._value
