"""The kernel for a gradient that only autograd asks for."""

import tiledsl as tile


@tile.entry
def embedding_backward(
    dtable: tile.Mut, dy: tile.Tensor, indices: tile.Tensor, piece: tile.Const[tuple[int, ...]]
) -> None:
    i, j = tile.block_id(0), tile.block_id(1)
    rows = dtable[indices.partition(piece[:1]).load((i,))]
    rows.partition(piece).atomic_add((0, j), dy.partition(piece).load((i, j)))
