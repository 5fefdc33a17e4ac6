"""The elementwise steps of a transformer, and its rotary embedding.

A `batched_` kernel is for a batch of rows with any stride between them, on a grid of two axes.
"""

import tiledsl as tile

from ._device import activations
from ._device.loads import as_f32, widened


@tile.entry
def residual_add(out: tile.Out, x: tile.Tensor, residual: tile.Tensor) -> None:
    out.store(as_f32(x, out) + as_f32(residual, out))


@tile.entry
def batched_residual_add(out: tile.Out, x: tile.Tensor, residual: tile.Tensor) -> None:
    assert out.ndim == 2, "`out` must be a batch of rows"
    out.store(as_f32(x, out) + as_f32(residual, out))


@tile.entry
def elementwise_mul(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    out.store(as_f32(a, out) * as_f32(b, out))


@tile.entry
def scale(out: tile.Out, x: tile.Tensor, factor: float) -> None:
    out.store(widened(out, x)[0] * factor)


@tile.entry
def batched_scale(out: tile.Out, x: tile.Tensor, factor: float) -> None:
    assert out.ndim == 2, "`out` must be a batch of rows"
    out.store(as_f32(x, out) * factor)


@tile.entry
def silu(out: tile.Out, x: tile.Tensor) -> None:
    out.store(activations.silu(*widened(out, x)))


@tile.entry
def gelu(out: tile.Out, x: tile.Tensor, erf: tile.Const[bool] = False) -> None:
    (t,) = widened(out, x)
    out.store(activations.gelu_erf(t) if erf else activations.gelu(t))


@tile.entry
def fused_swiglu(out: tile.Out, gate: tile.Tensor, up: tile.Tensor) -> None:
    g, u = widened(out, gate, up)
    out.store(activations.silu(g) * u)


@tile.entry
def batched_swiglu(out: tile.Out, gate: tile.Tensor, up: tile.Tensor) -> None:
    assert out.ndim == 2, "`out` must be a batch of rows"
    out.store(activations.silu(as_f32(gate, out)) * as_f32(up, out))


def _turned(t: tile.Tile, cos: tile.Tile, sin: tile.Tile, interleaved: bool) -> tile.Tile:
    pairs = t.shape[-1] // 2
    a, b = (t[..., 0::2], t[..., 1::2]) if interleaved else (t[..., :pairs], t[..., pairs:])
    turned = a * cos - b * sin, b * cos + a * sin
    return tile.stack(turned, axis=-1).reshape(t.shape) if interleaved else tile.cat(turned, -1)


@tile.entry
def rope(
    out: tile.Out,
    x: tile.Tensor,
    start: int = 0,
    theta: float = 10000.0,
    interleaved: tile.Const[bool] = False,
    backward: tile.Const[bool] = False,
) -> None:
    """Turns pair `i` of the row at position `p` by `p * theta ** (-i / pairs)` radians, or back."""
    rows, depth = out.shape[-2:]
    assert out.array_shape[-1] == depth and depth % 2 == 0, "a piece must be one even row wide"
    pairs = depth // 2
    position = (start + out.origin[-2] + tile.iota(rows)).astype(tile.f32)
    frequency = tile.exp2(tile.iota(pairs, tile.i32) * (-tile.log2(theta) / pairs))
    angle = position[:, None] * frequency
    cos, sin, t = tile.cos(angle), tile.sin(angle), as_f32(x, out)
    out.store(_turned(t, cos, -sin if backward else sin, interleaved))


@tile.entry
def rope_qk(
    outs: tuple[tile.Out, ...],
    xs: tuple[tile.Tensor, ...],
    cos: tile.Tensor,
    sin: tile.Tensor,
    pairs: tile.Const[int],
    interleaved: tile.Const[bool] = False,
    backward: tile.Const[bool] = False,
) -> None:
    """Turns the first `pairs` pairs of each head, in arrays of (batch, length, heads, depth).

    The tables are (batch or 1, length, pairs). A piece holds all the heads of some tokens.
    """
    tokens, depth = outs[0].shape[1], outs[0].shape[3]
    batch = min(tile.block_id(0), cos.shape[0] - 1)
    c, s = [
        table[batch].partition((tokens, pairs)).load((tile.block_id(1), 0)).astype(tile.f32)
        for table in (cos, sin)
    ]
    c, s = c[:, None], (-s if backward else s)[:, None]
    for out, x in zip(outs, xs):
        t = as_f32(x, out)
        turned = _turned(t[..., : 2 * pairs], c, s, interleaved)
        out.store(turned if 2 * pairs == depth else tile.cat((turned, t[..., 2 * pairs :]), -1))
