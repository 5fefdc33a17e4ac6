"""Kernels that treat each position alone."""

import tiledsl as tile


@tile.entry
def add(z: tile.Out, x: tile.Tensor, y: tile.Tensor) -> None:
    z.store(x.load_like(z) + y.load_like(z))
