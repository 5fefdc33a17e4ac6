"""The kernels that a mixture of experts needs besides `grouped_gemm`."""

import tiledsl as tile

from .._device.activations import Activation


@tile.entry
def weighted_gate(
    out: tile.Out, gate_up: tile.Tensor, weights: tile.Tensor, activation: tile.Const[Activation]
) -> None:
    """`activation(gate) * up * weights`, where `gate_up` has the axes (rows, 2, columns)."""
    gate, up = gate_up[:, 0].load_like(out), gate_up[:, 1].load_like(out)
    weight = weights.partition((out.shape[0], 1)).load((tile.block_id(0), 0))
    out.store(activation(gate.astype(tile.f32)) * up * weight)


@tile.entry
def sum_rows(out: tile.Out, rows: tile.Tensor, places: tile.Tensor, count: tile.Const[int]) -> None:
    """`out[i] = sum(rows[places[i]])`, in a fixed order."""
    i, j = tile.block_id(0), tile.block_id(1)
    total = tile.zeros(out.shape, tile.f32)
    for choice in tile.static_range(count):
        chosen = rows[places[:, choice].partition(out.shape[:1]).load((i,))]
        total += chosen.partition(out.shape).load((0, j))
    out.store(total)


@tile.entry
def grouped_outer(
    z: tile.Out, x: tile.Tensor, y: tile.Tensor, offsets: tile.Tensor, BK: tile.Const[int]
) -> None:
    """`z[g] = x[rows].T @ y[rows]`, for the rows of each segment `g`."""
    (_, BM, BN), (g, i, j) = z.shape, z.origin
    first, end = offsets[g], offsets[g + 1]
    xs, ys = x[:end], y[:end]
    acc = tile.zeros((BM, BN), tile.f32)
    for k in range(first, end, BK):
        left, right = xs[k : k + BK, i : i + BM], ys[k : k + BK, j : j + BN]
        acc = tile.mma(left.load().T, right.load(), acc)
    z.store(acc.reshape(z.shape))
