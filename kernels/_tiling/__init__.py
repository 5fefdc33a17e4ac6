"""Default pieces, tiles, warps and stages, by the sizes of a call and the GPU."""
