"""Kernels that move elements and compute nothing."""

import tiledsl as tile


@tile.entry
def transpose(out: tile.Out, x: tile.Tensor) -> None:
    out.store(x.T.load_like(out))


@tile.entry
def batched_transpose(out: tile.Out, x: tile.Tensor) -> None:
    out.store(x.permute((*range(x.ndim - 2), -1, -2)).load_like(out))


@tile.entry
def copy(out: tile.Out, x: tile.Tensor) -> None:
    out.store(x.load_like(out))
