"""The kernels for gradients that only autograd asks for."""

import math

import tiledsl as tile

from .._device.loads import as_f32


def _silu_slope(x: tile.Tile) -> tile.Tile:
    s = tile.sigmoid(x)
    return s * (1 + x * (1 - s))


@tile.entry
def silu_backward(dx: tile.Out, dy: tile.Tensor, x: tile.Tensor) -> None:
    dx.store(as_f32(dy, dx) * _silu_slope(as_f32(x, dx)))


@tile.entry
def gelu_backward(dx: tile.Out, dy: tile.Tensor, x: tile.Tensor, erf: tile.Const[bool]) -> None:
    """GELU is `x` times a distribution function."""
    t = as_f32(x, dx)
    if erf:
        below = 0.5 * (1 + tile.erf(t * math.sqrt(0.5)))
        density = tile.exp(-0.5 * t * t) * (1 / math.sqrt(2 * math.pi))
    else:
        gain = math.sqrt(8 / math.pi)
        below = tile.sigmoid(gain * (t + 0.044715 * t * t * t))
        density = below * (1 - below) * gain * (1 + 3 * 0.044715 * t * t)
    dx.store(as_f32(dy, dx) * (below + t * density))


@tile.entry
def swiglu_backward(
    dgate: tile.Out, dup: tile.Out, dy: tile.Tensor, gate: tile.Tensor, up: tile.Tensor
) -> None:
    g, t = as_f32(dy, dgate), as_f32(gate, dgate)
    dgate.store(g * as_f32(up, dgate) * _silu_slope(t))
    dup.store(g * t * tile.sigmoid(t))


@tile.entry
def fmod_backward(db: tile.Out, dy: tile.Tensor, a: tile.Tensor, b: tile.Tensor) -> None:
    x, y = as_f32(a, db), as_f32(b, db)
    db.store(-as_f32(dy, db) * tile.round((x - tile.fmod(x, y)) / y))


@tile.entry
def embedding_backward(
    dtable: tile.Mut, dy: tile.Tensor, indices: tile.Tensor, piece: tile.Const[tuple[int, ...]]
) -> None:
    i, j = tile.block_id(0), tile.block_id(1)
    rows = dtable[indices.partition(piece[:1]).load((i,))]
    rows.partition(piece).atomic_add((0, j), dy.partition(piece).load((i, j)))
