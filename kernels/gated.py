"""The gated layer of a transformer's MLP, `activation(x @ gate.T) * (x @ up.T)`, and its gradient.

`g` and `u` are those two products.
"""

import tiledsl as tile

from ._device.activations import Activation
from ._device.loads import as_f32
from ._device.mainloop import product


@tile.entry
def gated_gemm(
    z: tile.Out,
    kept: tuple[tile.Out, ...],
    x: tile.Tensor,
    gate: tile.Tensor,
    up: tile.Tensor,
    activation: tile.Const[Activation],
    BK: tile.Const[int] = 64,
) -> None:
    """`kept` is empty, or receives `g` and `u`."""
    assert x.shape[1] == gate.shape[1] == up.shape[1]
    (BM, BN), i, j = z.shape, tile.block_id(0), tile.block_id(1)
    xs, gates, ups = x.partition((BM, BK)), gate.partition((BN, BK)), up.partition((BN, BK))
    g = u = tile.zeros((BM, BN))
    for k in range(xs.count[1]):
        rows = xs.load((i, k))
        g = tile.mma(rows, gates.load((j, k)).T, g)
        u = tile.mma(rows, ups.load((j, k)).T, u)
    for out, t in zip(kept, (g, u)):
        out.store(t)
    z.store(activation(g) * u)


@tile.entry
def gate_backward(
    dg: tile.Out,
    du: tile.Out,
    z: tile.Out | None,
    dy: tile.Tensor,
    down: tile.Tensor | None,
    g: tile.Tensor,
    u: tile.Tensor,
    activation: tile.Const[Activation],
    slope: tile.Const[Activation],
    BK: tile.Const[int] = 64,
) -> None:
    """The layer's result has the gradient `dy @ down`, or else `dy`. `z` gets that result again."""
    if down is None:
        dz = as_f32(dy, dg)
    else:
        assert dy.shape[1] == down.shape[0]
        dz = product(dy, down, tile.block_id(0), tile.block_id(1), (*dg.shape, BK))
    gs, us = as_f32(g, dg), as_f32(u, dg)
    if z is not None:
        z.store(activation(gs) * us)
    du.store(dz * activation(gs))
    dg.store(dz * us * slope(gs))


@tile.entry
def summed_gemm(
    z: tile.Out, xs: tuple[tile.Tensor, ...], ys: tuple[tile.Tensor, ...], BK: tile.Const[int] = 64
) -> None:
    """The sum of `x @ y` over pairs of one depth, in one accumulator."""
    (BM, BN), i, j = z.shape, tile.block_id(0), tile.block_id(1)
    depth, acc = xs[0].shape[1], tile.zeros((BM, BN))
    for x, y in zip(xs, ys):
        assert x.shape[1] == y.shape[0] == depth
    for k in range(xs[0].partition((BM, BK)).count[1]):
        for x, y in zip(xs, ys):
            left, right = x.partition((BM, BK)), y.partition((BK, BN))
            acc = tile.mma(left.load((i, k)), right.load((k, j)), acc)
    z.store(acc)
