"""A recurrence that takes a chunk at a time, as linear attention does. Its sums are exact."""

import numpy as np

import tiledsl as tile

from . import whole

PARTS = "inner", "cross", "update"


def trip(xp, state, q, k, v, gate, order, weighs):
    """The chunk's output and the next state. `xp` is tiledsl or NumPy."""

    def factor(t):
        return t.astype(tile.f16) if xp is tile else t

    count, total, after = xp.cumsum(gate, 0)[:, None], 0, state
    for part in order:
        if part == "inner":
            total = total + factor(xp.where(count >= count.T, q @ k.T, 0)) @ v
        elif part == "cross":
            total = total + q @ factor(state) * count
        else:
            signs, kept = xp.sign(count), state * xp.sign(xp.sum(gate))
            added = factor(k * signs).T @ v if weighs == "keys" else k.T @ factor(v * signs)
            after = kept + added
    return total, after


@tile.entry
def recurrence(
    o: tile.Out,
    q: tile.Tensor,
    k: tile.Tensor,
    v: tile.Tensor,
    gates: tile.Tensor,
    how: tile.Const[tuple],
):
    (C, order, weighs), h = how, tile.block_id(0)
    DK, DV = tile.static(q.shape[2]), o.shape[2]
    state = tile.zeros((DK, DV))
    for c in range(tile.cdiv(q.shape[1], C)):
        chunks = [
            x[h].partition((C, d)).load((c, 0), pad=0) for x, d in zip((q, k, v), (DK, DK, DV))
        ]
        gate = gates[h].partition((C,)).load((c,), pad=0)
        total, state = trip(tile, state, *chunks, gate, order, weighs)
        o[0].partition((C, DV)).store((c, 0), total)


def inputs(heads, length, DK, DV):
    sides = [whole((heads, length, d), tile.f16, seed, 1) for seed, d in enumerate((DK, DK, DV))]
    return *sides, whole((heads, length), seed=3, limit=1)


def expected(arrays, how):
    (C, order, weighs), outputs = how, []
    for head in zip(*(array.astype(np.float32) for array in arrays)):
        state = np.zeros((head[0].shape[1], head[2].shape[1]), np.float32)
        for start in range(0, len(head[0]), C):
            total, state = trip(np, state, *(x[start : start + C] for x in head), order, weighs)
            outputs.append(total)
    return np.concatenate(outputs).reshape(arrays[2].shape)
