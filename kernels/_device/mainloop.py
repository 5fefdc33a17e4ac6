"""The loop along the summed axis of a matrix product, for kernels with epilogues of their own."""

import tiledsl as tile


def share(trips: int, part: int, parts: int) -> tuple[int, int]:
    """The first trip of one of several even parts, and the trip after its last."""
    return trips * part // parts, trips * (part + 1) // parts


def product(
    x: tile.Tensor,
    y: tile.Tensor,
    i: int,
    j: int,
    sizes: tuple[int, ...],
    tf32: bool = False,
    part: int = 0,
    parts: int = 1,
) -> tile.Tile:
    """Tile `(i, j)` of `x @ y`, or what one part of the depth adds to it."""
    BM, BN, BK = sizes
    xs, ys = x.partition((BM, BK)), y.partition((BK, BN))
    acc = tile.zeros((BM, BN), tile.f32 if x.dtype.is_float else tile.i32)
    for k in range(*share(xs.count[1], part, parts)):
        a, b = [t.astype(tile.tf32) if tf32 else t for t in (xs.load((i, k)), ys.load((k, j)))]
        acc = tile.mma(a, b, acc)
    return acc
