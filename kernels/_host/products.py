"""Host functions for the kernels of `products`."""

import math

import tiledsl as tile

from .. import products as kernels
from .._device.activations import BY_NAME, Activation
from .._private import planned
from .._tiling import configs, pieces
from .arguments import (
    FLOATS,
    as_flag,
    check,
    check_axes,
    check_broadcasts,
    check_offsets,
    check_rank,
    common_shape,
    output,
    refuse,
)
from .arrays import Array, empty, is_dense, swapped, with_new_axes
from .launch import matrix_shape, reshaped, writing_as
from .movement import with_dense_rows

_FP8: tuple[tile.DType, ...] = tile.f8e4m3, tile.f8e5m2
_WORTH_A_COPY = 128
"""How often each element of a factor must be used."""


def _as_activation(activation: str | Activation | None) -> Activation | None:
    if activation is None or callable(activation):
        return activation
    if not isinstance(activation, str) or activation not in BY_NAME:
        choices = ", ".join(map(repr, BY_NAME))
        raise refuse("activation", f"is {activation!r}, not a function or one of {choices}")
    return BY_NAME[activation]


def _result_dtypes(dtype: tile.DType, is_plain: bool) -> tuple[tile.DType, ...]:
    """Those that `out` may have, with the default first."""
    if dtype in FLOATS:
        return dtype, tile.f32
    return (tile.i32,) if dtype is tile.i8 and is_plain else (tile.bf16, *FLOATS)


@planned
def matmul(
    a: Array,
    b: Array,
    *,
    scale: Array | None = None,
    bias: Array | None = None,
    activation: str | Activation | None = None,
    residual: Array | None = None,
    tf32: bool = False,
    out: Array | None = None,
) -> Array:
    """`activation(a @ b * scale + bias) + residual`, for vectors, matrices and batches as in NumPy.

    The three terms are float arrays that broadcast to the result. `activation` is "relu", "silu",
    "gelu", "gelu_erf" or a function of a tile. `tf32` rounds factors of f32 to tf32.
    """
    dtype = check("a", a, (*FLOATS, *_FP8, tile.i8))
    check("b", b, _FP8 if dtype in _FP8 else [dtype])
    check_rank("a", a, 1)
    check_rank("b", b, 1)
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    if a.shape[-1] != b.shape[-1 - len(columns)]:
        raise refuse(
            "b", f"has shape {tuple(b.shape)}, which `a` of {tuple(a.shape)} cannot multiply"
        )
    batch = common_shape(a=a.shape[:-2], b=b.shape[:-2])
    shape = *batch, *rows, *columns
    given = {"scale": scale, "bias": bias, "residual": residual}
    terms = {name: x for name, x in given.items() if x is not None}
    for name, term in terms.items():
        check(name, term)
        check_broadcasts(name, term, shape)
    activation, tf32 = _as_activation(activation), as_flag("tf32", tf32)
    dtypes = _result_dtypes(dtype, not terms and activation is None)
    z = out = output(out, a, shape, *dtypes, a=a, b=b)

    if not columns:
        b, z = b[:, None], z[..., None]
        terms = {name: term[..., None] for name, term in terms.items()}
    if not rows:
        a, z = a[None], z[..., None, :]
        terms = {name: x[..., None, :] if x.ndim > 1 else x for name, x in terms.items()}
    by_row = {name: term for name, term in terms.items() if term.ndim > 1}
    folds = all(term.shape == z.shape and is_dense(term) for term in (z, *by_row.values()))
    if batch and b.ndim == 2 and is_dense(a) and folds:
        # One tall product fills its pieces better than many short ones.
        a, z = _as_rows(a), _as_rows(z)
        terms |= {name: _as_rows(term) for name, term in by_row.items()}
    a, b = (with_new_axes(each, tuple(range(z.ndim - each.ndim))) for each in (a, b))
    dtype = tile.tf32 if tf32 and dtype is tile.f32 else dtype
    if dtype not in FLOATS:  # Tensor cores transpose only 16-bit factors by themselves.
        a, b = _along_the_depth(a, b)
    config, tf32 = configs.for_matmul(z.shape, a.shape[-1], dtype), dtype is tile.tf32
    last_steps = terms.get("scale"), terms.get("bias"), activation
    if config.parts == 1:
        partitions = tile.partition(z, (1,) * (z.ndim - 2) + config.piece)
        kernel = config.applied_to(kernels.fused_gemm)
        kernel(partitions, a, b, *last_steps, tf32, config.step, terms.get("residual"))
    else:
        parts = empty(z, (config.parts, *z.shape), tile.f32 if dtype.is_float else tile.i32)
        partitions = tile.partition(parts, (1, *config.piece))
        config.applied_to(kernels.partial_gemm)(partitions, a, b, tf32, config.step)
        piece = pieces.fitted(z.shape, pieces.ELEMENTWISE // 2)
        kernels.merge_products(tile.partition(z, piece), parts, *last_steps, terms.get("residual"))
    return out


def check_linear(x: Array, name: str, weight: Array) -> tile.DType:
    """Of a weight as `nn.Linear` stores it, and the rows that it multiplies."""
    dtype = check("x", x)
    check_rank("x", x, 1)
    check(name, weight, [dtype])
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        raise refuse(name, f"has shape {tuple(weight.shape)}, not (outputs, {x.shape[-1]})")
    return dtype


def _along_the_depth(a: Array, b: Array) -> tuple[Array, Array]:
    """The factors, contiguous along the summed axis where a copy is worth its time."""
    if b.shape[-1] >= _WORTH_A_COPY:
        a = with_dense_rows(a)
    if a.shape[-2] >= _WORTH_A_COPY:
        b = swapped(with_dense_rows(swapped(b)))
    return a, b


def _as_rows(dense: Array) -> Array:
    return dense.reshape(matrix_shape(dense))


@planned
def grouped_matmul(a: Array, b: Array, offsets: Array, *, out: Array | None = None) -> Array:
    """Rows `offsets[g]` to `offsets[g + 1]` of `a`, times `b[g]`, for each group `g`."""
    dtype = check("a", a)
    check("b", b, [dtype])
    check_axes("a", a, "rows", "depth")
    check_axes("b", b, "groups", "depth", "columns")
    (rows, depth), groups, columns = a.shape, b.shape[0], b.shape[2]
    check("b", b, shape=(groups, depth, columns))
    check_offsets("offsets", offsets, rows, (groups + 1,))
    out = output(out, a, (rows, columns), dtype, tile.f32, a=a, b=b)
    config = configs.for_matmul((groups, tile.cdiv(rows, max(groups, 1)), columns), depth, dtype)
    pieces = tile.partition(out, config.piece, offsets=offsets)
    config.applied_to(kernels.grouped_gemm)(pieces, a, b, config.step)
    return out


@planned
def int4_matmul(
    a: Array, packed: Array, scales: Array, zeros: Array | None = None, *, out: Array | None = None
) -> Array:
    """`a @ w.T`, where `w` is `(nibbles - zeros) * scales`, rounded to the dtype of `a`.

    Each i32 of `packed` holds eight neighbours of a row of nibbles, the first in its low bits.
    `scales` and `zeros` have an element for each equal group of a row. `zeros` defaults to 8.
    """
    dtype = check("a", a)
    check_rank("a", a, 1)
    check("packed", packed, [tile.i32])
    check_axes("packed", packed, "columns", "depth / 8")
    (rows, depth), columns = matrix_shape(a), packed.shape[0]
    if depth != 8 * packed.shape[1]:
        raise refuse("packed", f"has rows of {8 * packed.shape[1]} nibbles, but `a` has {depth}")
    check("scales", scales)
    check_axes("scales", scales, "columns", "groups")
    groups = scales.shape[1]
    check("scales", scales, shape=(columns, groups))
    if not 0 < groups <= depth or depth % groups:
        raise refuse("scales", f"has {groups} groups, which do not divide a depth of {depth}")
    if zeros is not None:
        check("zeros", zeros, shape=scales.shape)
    out = output(out, a, (*a.shape[:-1], columns), dtype, tile.f32, a=a)
    config, a = configs.for_int4((rows, columns), depth, dtype), reshaped(a, (rows, depth))
    kernel, run = config.applied_to(kernels.int4_gemm), math.gcd(depth // groups, config.step)
    with writing_as(out, (rows, columns)) as z:
        grid = config.parts, *map(tile.cdiv, z.shape, config.piece)
        kernel[grid](z, a, packed, scales, zeros, run, (*config.piece, config.step))
    return out
