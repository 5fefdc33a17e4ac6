"""Updates of all of a model's parameters in one launch. Each list has a vector for each."""

from typing import NamedTuple

import tiledsl as tile


class Adam(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    maximize: bool


def _unbiased(beta: float, step: tile.Tile) -> tile.Tile:
    """`1 - beta ** step`, which f32 would lose if it took the power first."""
    return -tile.expm1(step * tile.log1p(tile.full((), beta - 1, tile.f32)))


@tile.entry
def adamw(
    params: list[tile.Mut],
    grads: list[tile.Tensor],
    means: list[tile.Mut],
    squares: list[tile.Mut],
    peaks: list[tile.Mut] | None,
    steps: list[tile.Tensor],
    s: Adam,
    size: tile.Const[int],
) -> None:
    """The grid's first axis picks a parameter, whose tiles the blocks along the second share."""
    i, first = tile.block_id(0), tile.block_id(1)
    ps, gs, ms, vs = [each[i].partition((size,)) for each in (params, grads, means, squares)]
    if first >= ps.count[0]:
        return
    step = steps[i][()].astype(tile.f32) + 1
    rate, root = s.lr / _unbiased(s.beta1, step), tile.rsqrt(_unbiased(s.beta2, step))
    for j in range(first, ps.count[0], tile.num_blocks(1)):
        p, g, m, v = [each.load((j,)).astype(tile.f32) for each in (ps, gs, ms, vs)]
        m = s.beta1 * m + (1 - s.beta1) * (-g if s.maximize else g)
        v = peak = s.beta2 * v + (1 - s.beta2) * g * g
        if peaks is not None:
            highest = peaks[i].partition((size,))
            highest.store((j,), peak := tile.maximum(highest.load((j,)), v))
        change = rate * m / (tile.sqrt(peak) * root + s.eps)
        ps.store((j,), p * (1 - s.lr * s.weight_decay) - change)
        ms.store((j,), m)
        vs.store((j,), v)


@tile.entry
def count_steps(steps: list[tile.Mut]) -> None:
    steps[tile.block_id(0)][()] += 1
