"""Host functions for the kernels of `transformer`."""

import math
from collections.abc import Sequence

import tiledsl as tile

from .. import transformer as kernels
from .._private import planned
from .._tiling import pieces
from .arguments import (
    as_flag,
    as_float,
    as_integer,
    check,
    check_axes,
    check_rank,
    output,
    outputs,
    refuse,
)
from .arrays import Array
from .launch import elementwise
from .promotion import fractional

_EXACT_IN_F32 = 1 << 24


@planned
def scale(x: Array, factor: float, *, out: Array | None = None) -> Array:
    """`x` times a number."""
    return elementwise(kernels.scale, out, as_float("factor", factor), rule=fractional, x=x)


@planned
def silu(x: Array, *, out: Array | None = None) -> Array:
    """`x / (1 + exp(-x))`."""
    return elementwise(kernels.silu, out, rule=fractional, x=x)


@planned
def gelu(x: Array, erf: bool = False, *, out: Array | None = None) -> Array:
    """GELU in its tanh form, or with `erf` in its exact form."""
    return elementwise(kernels.gelu, out, as_flag("erf", erf), rule=fractional, x=x)


@planned
def swiglu(gate: Array, up: Array, *, out: Array | None = None) -> Array:
    """`silu(gate) * up`."""
    return elementwise(kernels.fused_swiglu, out, rule=fractional, gate=gate, up=up)


@planned
def rope(
    x: Array,
    start: int = 0,
    theta: float = 10000.0,
    interleaved: bool = False,
    *,
    out: Array | None = None,
) -> Array:
    """The rotary embedding of `x`, of shape (..., sequence, depth), from position `start`.

    It pairs the halves of each row, or with `interleaved` each even element with the next.
    """
    return _rope(x, start, theta, interleaved, out, backward=False)


@planned
def rope_backward(
    dy: Array,
    start: int = 0,
    theta: float = 10000.0,
    interleaved: bool = False,
    *,
    out: Array | None = None,
) -> Array:
    """The gradient of `rope`, which is also its inverse."""
    return _rope(dy, start, theta, interleaved, out, backward=True)


def _rope(
    x: Array, start: int, theta: float, interleaved: bool, out: Array | None, backward: bool
) -> Array:
    name = "dy" if backward else "x"
    dtype = check(name, x)
    check_rank(name, x, 2)
    if x.shape[-1] % 2 or not x.shape[-1]:
        raise refuse(name, f"has rows of {x.shape[-1]} elements, which do not make pairs")
    start = as_integer("start", start, 0, _EXACT_IN_F32)
    theta, interleaved = as_float("theta", theta), as_flag("interleaved", interleaved)
    if not 0 < theta < math.inf:
        raise refuse("theta", f"is {theta:g}, which is not positive and finite")
    out = output(out, x, x.shape, dtype)
    # A piece spans several heads, which share its sines and cosines.
    rows = pieces.ending_with(x.shape[-2:], x.shape[-1:], pieces.ELEMENTWISE)
    if math.prod(x.shape[:-2]) <= pieces.ENOUGH_BLOCKS:
        rows = pieces.usual(x.shape[-2:], rows, pieces.ELEMENTWISE)
    piece = pieces.ending_with(x.shape, rows, pieces.LOOPED)
    return kernels.rope(tile.partition(out, piece), x, start, theta, interleaved, backward)


@planned
def rope_qk(
    q: Array,
    k: Array,
    cos: Array,
    sin: Array,
    interleaved: bool = False,
    *,
    inverse: bool = False,
    out: Sequence[Array] | None = None,
) -> tuple[Array, ...]:
    """The rotary embeddings of `q` and `k`, of shape (batch, length, heads, depth).

    `cos` and `sin` are (length, pairs), or have a batch axis too. They turn the first `2 * pairs`
    elements of each head. `inverse` turns the other way, which gives the gradients.
    """
    forms = []
    for name, x in (("q", q), ("k", k)):
        dtype = check(name, x)
        check_axes(name, x, "batch", "length", "heads", "depth")
        if not x.shape[2]:
            raise refuse(name, "has no heads")
        forms.append((x.shape, dtype))
    batch, length, _, depth = q.shape
    check("k", k, shape=(batch, length, k.shape[2], depth))
    check("cos", cos)
    check_rank("cos", cos, 2)
    if cos.shape[:-1] not in ((length,), (1, length), (batch, length)):
        wanted = f"({length}, pairs) or ({batch}, {length}, pairs)"
        raise refuse("cos", f"has shape {tuple(cos.shape)}, not {wanted}")
    if not 0 < 2 * (pairs := cos.shape[-1]) <= depth:
        raise refuse("cos", f"has {pairs} pairs, but a depth of {depth} holds 1 to {depth // 2}")
    check("sin", sin, shape=cos.shape)
    flags = as_flag("interleaved", interleaved), as_flag("inverse", inverse)
    outs = outputs(out, q, *forms)
    tables = [table if table.ndim == 3 else table[None] for table in (cos, sin)]
    tokens = max(pieces.LOOPED // pieces.power_of_two(max(q.shape[2], k.shape[2]) * depth), 1)
    parts = tuple(tile.partition(x, (1, tokens, x.shape[2], depth)) for x in outs)
    kernels.rope_qk(parts, (q, k), *tables, pairs, *flags)
    return outs
