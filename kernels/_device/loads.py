"""The load that most kernels begin with."""

import tiledsl as tile


def as_f32(x: tile.Tensor, out: tile.Out) -> tile.Tile:
    """The tile of `x` that lies where `out`'s piece lies, in f32."""
    return x.load_like(out).astype(tile.f32)
