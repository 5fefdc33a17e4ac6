"""Matrix products."""

from __future__ import annotations

from ..errors import CompileError
from ..ir.core import Constant
from ..ir.dtypes import DType, boolean
from . import gaps, shapes
from . import promotion as rules
from .context import builder, kernel_only
from .tiles import Tile


def _operands(a: Tile, b: Tile) -> tuple[Tile, Tile, tuple[int, ...]]:
    """Both as matrices of one dtype, and the shape of their product."""
    a, b = rules.as_tile(a), rules.as_tile(b)
    if a.ndim not in (1, 2) or b.ndim not in (1, 2):
        raise CompileError(
            f"cannot multiply shapes {a.shape} and {b.shape}: reshape each to a matrix or a vector"
        )
    if a.shape[-1] != b.shape[0]:
        raise CompileError(
            f"cannot multiply shapes {a.shape} and {b.shape}: {a.shape[-1]} columns meet"
            f" {b.shape[0]} rows; is a .T missing?"
        )
    dtype = rules.promote([a, b])
    if dtype is boolean:
        raise CompileError("cannot multiply bool matrices; convert them with .astype")
    left, right = a.reshape((-1, a.shape[-1])), b.reshape((b.shape[0], -1))
    return left.astype(dtype), right.astype(dtype), rules.as_shape(a.shape[:-1] + b.shape[1:])


def matmul(a: Tile, b: Tile) -> Tile:
    left, _, shape = _operands(a, b)
    return mma(a, b, shapes.zeros(shape, rules.accumulator_dtype(left.dtype)))


@kernel_only
def mma(a: Tile, b: Tile, acc: Tile) -> Tile:
    """`acc + a @ b`, in the dtype of `acc`. Products add up in at least 32 bits.

    f16 and bf16 run on the tensor cores, and f32 is true f32.
    """
    a, b, shape = _operands(a, b)
    acc = rules.as_tile(acc)
    if acc.shape != shape:
        raise CompileError(
            f"the accumulator must have the product's shape {shape}, not {acc.shape}"
        )
    if rules.level(acc.dtype) != rules.level(a.dtype):
        raise CompileError(f"cannot add products of {a.dtype} to {acc}; convert one with .astype")
    wide: DType = rules.accumulator_dtype(rules.join(a.dtype, acc.dtype))
    total = acc.reshape((a.shape[0], b.shape[1])).astype(wide)

    # A position that either side lacks is zeroed on both, lest it meet an infinity.
    a_skips, b_skips = gaps.crossing(a._gaps, [1]), gaps.crossing(b._gaps, [0])
    from_a = gaps.moved(tuple(gap for gap in a_skips if gap.axes == (1,)), {1: 0})
    from_b = gaps.moved(tuple(gap for gap in b_skips if gap.axes == (0,)), {0: 1})
    zero = Constant(0, a.dtype)
    left = gaps.filled(a._value, gaps.union(a_skips, from_b), zero)
    right = gaps.filled(b._value, gaps.union(b_skips, from_a), zero)

    value = builder().value("mma", [left, right, total._value], total._value.type)
    rows, columns = gaps.surviving(a._gaps, a.shape, [1]), gaps.surviving(b._gaps, b.shape, [0])
    product = Tile(value, gaps.union(total._gaps, rows, columns))
    return product.astype(acc.dtype).reshape(shape)
