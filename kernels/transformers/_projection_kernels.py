"""The products of a decoding step that have a norm folded into them."""

import tiledsl as tile


@tile.entry
def normed_gemms(
    zs: tuple[tile.Mut, ...],
    x: tile.Tensor,
    norm: tile.Tensor,
    weights: tuple[tile.Tensor, ...],
    eps: float,
    offset: float,
    sizes: tile.Const[tuple[int, ...]],
) -> None:
    """`rms_norm(x) @ weight.T` for each weight. A block has every row, and some columns of one.

    The rows are rounded before they are scaled, which f16 lacks the range for.
    """
    (BM, BN, BK), j = sizes, tile.block_id(0)
    assert x.shape[0] <= BM and x.dtype == tile.bf16
    xs, norms = x.partition((BM, BK)), norm.partition((BK,))
    for z, weight in zip(zs, weights):
        ws = weight.partition((BN, BK))
        if 0 <= j < ws.count[0]:
            acc, squares = tile.zeros((BN, BM)), tile.zeros((BM, BK))
            for k in range(xs.count[1]):
                rows = xs.load((0, k), pad=0).astype(tile.f32)
                weighted = rows * (norms.load((k,), pad=0).astype(tile.f32) + offset)
                acc = tile.mma(ws.load((j, k)), weighted.astype(x.dtype).T, acc)
                squares += rows * rows
            scale = tile.rsqrt(squares.sum(axis=1, keepdims=True) / x.shape[1] + eps)
            z.partition((BM, BN)).store((0, j), acc.T * scale)
        j -= ws.count[0]
