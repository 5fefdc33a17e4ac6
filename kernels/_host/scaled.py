"""Host functions for the kernels of `scaled`."""

import tiledsl as tile

from .. import scaled as kernels
from .._private import planned
from .._tiling import configs
from .arguments import check, check_axes, check_rank, output, outputs, refuse
from .arrays import Array
from .launch import matrix_shape, reshaped, writing_as

# The dtypes of the values and of the scales, the numbers in a value, and those that share a scale.
_FORMATS: dict[str, tuple[tile.DType, tile.DType, int, int]] = {
    "mxfp8": (tile.f8e4m3, tile.f8e8m0, 1, 32),
    "mxfp4": (tile.f4e2m1, tile.f8e8m0, 2, 32),
    "nvfp4": (tile.f4e2m1, tile.f8e4m3, 2, 16),
}
_ROWS, _NUMBERS = 16, 256
"""Of a piece that is quantized."""


@planned
def quantize(x: Array, format: str, *, out: tuple[Array, Array] | None = None) -> Array:
    """`(values, scales)` of `x` in "mxfp8", "mxfp4" or "nvfp4", in groups along its last axis."""
    check("x", x)
    check_rank("x", x, 1)
    if not isinstance(format, str) or format not in _FORMATS:
        raise refuse("format", f"must be one of {', '.join(_FORMATS)}, not {format!r}")
    (element, scale, pair, group), (rows, depth) = _FORMATS[format], matrix_shape(x)
    if depth % group:
        raise refuse("x", f"has rows of {depth}, which is no multiple of {group}")
    forms = ((*x.shape[:-1], depth // pair), element), ((*x.shape[:-1], depth // group), scale)
    values, scales = outputs(out, x, *forms, x=x)
    with (
        writing_as(values, (rows, depth // pair)) as flat_values,
        writing_as(scales, (rows, depth // group)) as flat_scales,
    ):
        kernels.quantize(
            tile.partition(flat_values, (_ROWS, _NUMBERS // pair)),
            tile.partition(flat_scales, (_ROWS, _NUMBERS // group)),
            reshaped(x, (rows, depth)),
        )
    return values, scales


def _depth(name: str, values: Array, scales: Array) -> int:
    """How many numbers a row of a block-scaled array holds."""
    element = check(name, values, (tile.f8e4m3, tile.f8e5m2, tile.f4e2m1))
    check_rank(name, values, 1)
    is_fp4 = element is tile.f4e2m1
    scale = check(f"{name}_scale", scales, (tile.f8e8m0, tile.f8e4m3)[: 1 + is_fp4])
    depth, group = values.shape[-1] * (1 + is_fp4), 32 if scale is tile.f8e8m0 else 16
    if depth % group:
        raise refuse(name, f"has rows of {depth} numbers, which is no multiple of {group}")
    check(f"{name}_scale", scales, [scale], (*values.shape[:-1], depth // group))
    return depth  # type: ignore[no-any-return]


@planned
def scaled_matmul(
    a: Array, a_scale: Array | None, w: Array, w_scale: Array, *, out: Array | None = None
) -> Array:
    """`(a * a_scale) @ (w * w_scale).T`, of what `quantize` gives. With no scale, `a` is bf16."""
    if a_scale is None:
        check("a", a, [tile.bf16])
        check_rank("a", a, 1)
    depth = a.shape[-1] if a_scale is None else _depth("a", a, a_scale)
    if (numbers := _depth("w", w, w_scale)) != depth:
        raise refuse("w", f"has rows of {numbers} numbers, but `a` has {depth}")
    check_axes("w", w, "columns", "depth")
    rows, columns = matrix_shape(a)[0], w.shape[0]
    out = output(out, a, (*a.shape[:-1], columns), tile.bf16, tile.f16, tile.f32, a=a)
    config = configs.for_int4((rows, columns), depth, tile.bf16)
    if a_scale is not None:  # Blackwell's instructions take the scales of 128 numbers at once.
        a_scale = reshaped(a_scale, matrix_shape(a_scale))
        piece = min(config.piece[0], 128), config.piece[1]
        config = config._replace(piece=piece, step=max(config.step, 128))
    factors = reshaped(a, matrix_shape(a)), a_scale, w, w_scale
    with writing_as(out, (rows, columns)) as z:
        grid = config.parts, *map(tile.cdiv, z.shape, config.piece)
        config.applied_to(kernels.scaled_gemm)[grid](z, *factors, (*config.piece, config.step))
    return out
