"""Host functions for the kernels of `products`."""

import math

import tiledsl as tile

from . import _tiles
from . import products as kernels
from ._activations import BY_NAME, Activation
from ._arguments import FLOATS, check, check_broadcasts, check_rank, common_shape, output, refuse
from ._arrays import Array, is_dense, with_new_axes

_FP8: tuple[tile.DType, ...] = tile.f8e4m3, tile.f8e5m2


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


def matmul(
    a: Array,
    b: Array,
    *,
    scale: Array | None = None,
    bias: Array | None = None,
    activation: str | Activation | None = None,
    tf32: bool = False,
    out: Array | None = None,
) -> Array:
    """`activation(a @ b * scale + bias)`, for vectors, matrices and batches as in NumPy.

    `scale` and `bias` are float arrays that broadcast to the result. `activation` is "relu",
    "silu", "gelu", "gelu_erf" or a function of a tile. `tf32` rounds factors of f32 to tf32.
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
    terms = {name: x for name, x in (("scale", scale), ("bias", bias)) if x is not None}
    for name, term in terms.items():
        check(name, term)
        check_broadcasts(name, term, shape)
    activation = _as_activation(activation)
    z = out = output(out, a, shape, *_result_dtypes(dtype, not terms and activation is None))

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
    tf32 = bool(tf32) and dtype is tile.f32
    piece, depth = _tiles.for_matmul(z.shape, tile.tf32 if tf32 else dtype)
    pieces = tile.partition(z, piece)
    kernels.fused_gemm(pieces, a, b, terms.get("scale"), terms.get("bias"), activation, tf32, depth)
    return out


def _as_rows(dense: Array) -> Array:
    return dense.reshape(math.prod(dense.shape[:-1]), dense.shape[-1])
