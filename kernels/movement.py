"""Kernels that move elements and compute nothing."""

import tiledsl as tile


@tile.entry
def transpose(out: tile.Out, x: tile.Tensor) -> None:
    out.store(x.T.load_like(out))


@tile.entry
def copy(out: tile.Out, x: tile.Tensor) -> None:
    out.store(x.load_like(out))
