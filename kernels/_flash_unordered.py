"""Attention's gradients in five products, where `_flash_backward` makes seven.

A block owns some keys, and adds its part of every query's gradient by atomics, in no set order.
`notes` and `sums` have their queries padded to whole tiles, so that no edge cuts those additions.
"""

import tiledsl as tile

from ._device.online_softmax import LOG2_E


@tile.entry
def prepare_queries(
    sums: tile.Out, notes: tile.Mut, dy: tile.Tensor, y: tile.Tensor, lse: tile.Tensor
) -> None:
    """Clears `sums`. `notes` gets each query's `lse` in base 2, and its sum of `dy * y`."""
    (b, h, first, _), (BM, D) = sums.origin, sums.shape[2:]
    rows = slice(first, first + BM)
    tdy, ty = [x[b, h, rows, :D].load(pad=0) for x in (dy, y)]
    notes[0, b, h, rows] = lse[b, h, rows].load(pad=0) * LOG2_E
    notes[1, b, h, rows] = tile.sum(tdy.astype(tile.f32) * ty, axis=1)
    sums.store(0)


@tile.entry
def attention_backward(
    dk: tile.Out,
    dv: tile.Out,
    sums: tile.Mut,
    dy: tile.Tensor,
    q: tile.Tensor,
    k: tile.Tensor,
    v: tile.Tensor,
    notes: tile.Tensor,
    scale: float,
    BM: tile.Const[int],
) -> None:
    """Adds `dq / scale` to `sums`. Scores are transposed, so that a row belongs to a key."""
    b, group, (BN, D) = tile.block_id(0), q.shape[1] // k.shape[1], dk.shape[2:]
    tk, tv = [x.load_like(dk).reshape((BN, D)) for x in (k, v)]
    sum_dk, sum_dv = tile.zeros((BN, D)), tile.zeros((BN, D))
    for h in range(tile.block_id(1) * group, (tile.block_id(1) + 1) * group):
        for i in range(tile.cdiv(q.shape[2], BM)):
            tq, tdy = [x[b, h].partition((BM, D)).load((i, 0), pad=0) for x in (q, dy)]
            s, dp = tk @ tq.T, tv @ tdy.T
            top, mean_dp = [notes[n, b, h].partition((BM,)).load((i,), pad=0) for n in (0, 1)]
            p = tile.exp2(s * (scale * LOG2_E) - top)
            ds = (p * (dp - mean_dp)).astype(q.dtype)
            # The part is sent under the products that follow it. Long trips free `p` sooner.
            if BM > D:
                sum_dv = tile.mma(p.astype(q.dtype), tdy, sum_dv)
            part = ds.T @ tk
            if BM <= D:
                sum_dv = tile.mma(p.astype(q.dtype), tdy, sum_dv)
            sum_dk = tile.mma(ds, tq, sum_dk)
            sums[b, h].atomic_add(((i * BM + tile.iota(BM))[:, None], tile.iota(D)), part)
    dk.store(sum_dk * scale)
    dv.store(sum_dv)
